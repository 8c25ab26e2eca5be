"""What Inductor makes of each operator that it does not spell out in others."""

from typing import Literal

from torchgauge.records.oplog import Call

Treatment = Literal["nothing", "empty", "pointwise", "gather", "window", "reduction", "scatter", "library"]

# They read no tensor, whichever they are given.
_FILLS = """arange fill full full_like iota new_full new_ones new_zeros ones ones_like scalar_tensor zero
    zeros zeros_like"""
_RANDOM = "bernoulli normal rand rand_like randint randint_like randn randn_like uniform"
FILLS, RANDOM = frozenset(_FILLS.split()), frozenset(_RANDOM.split())
SCANS = frozenset(("cumsum", "cumprod", "logcumsumexp"))
_NAMES: dict[Treatment, str] = {
    "nothing": "_assert_async _assert_scalar _assert_tensor_metadata",
    "empty": "empty empty_like empty_permuted empty_strided new_empty new_empty_strided lift_fresh_copy",
    "pointwise": f"""{_FILLS} {_RANDOM} _to_copy clone copy convert_element_type copy_to where __and__ __or__
        __xor__ __iand__ __ior__ __lshift__ __rshift__ floor_divide""",
    # Each element of the result is one element of an operand.
    "gather": """_unsafe_index _unsafe_masked_index as_strided_scatter cat constant_pad_nd diagonal_scatter
        embedding flip gather index repeat rev select_scatter slice_scatter""",
    # Each element of the result takes several.
    "window": """_adaptive_avg_pool2d avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward glu
        max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
        upsample_nearest2d_backward""",
    "reduction": f"amax amin any argmax argmin max mean min prod sum var var_mean {' '.join(SCANS)}",
    "scatter": """_index_put_impl _unsafe_index_put _unsafe_masked_index_put_accumulate index_put scatter
        scatter_add scatter_reduce""",
}
_TREATMENTS = {name: treatment for treatment, names in _NAMES.items() for name in names.split()}
# The backward pass may compute any other pointwise value again, and a reduction that shrinks little.
NEVER_RECOMPUTED = RANDOM | SCANS | {*f"{_NAMES['gather']} {_NAMES['window']}".split()} - {"gather", "index"}


def bare_name(name: str) -> str:
    """`add` for `aten::add_` and for `prims::add`."""
    name = name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def listed(name: str) -> Treatment | None:
    return _TREATMENTS.get(bare_name(name)) if name.startswith(("aten::", "prims::")) else None


def treatment_of(call: Call) -> Treatment:
    tensors = (*call.inputs, *(call.outputs or ()))
    if call.tag == "view":
        return "nothing"
    if any(spec.dtype.startswith("complex") for spec in tensors):
        return "library"
    if treatment := listed(call.name):
        return treatment
    simple = (call.tag == "pointwise" and call.name.startswith("aten::")) or call.name.startswith("prims::")
    return "pointwise" if simple and call.outputs and not call.waits else "library"
