"""What `Ragged` needs to know about operators and autograd, and torch does not tell in public."""

from collections.abc import Sequence
from typing import Any

import torch

UNCHECKED = ("linalg_ldl_solve", *(["lu_unpack"] if torch.__version__ < "2.14" else []))
"""Public operators that trust the shape of their pivots, and corrupt memory if it is wrong."""

VALIDATIONS = [torch._is_all_true, torch._is_any_true, torch.Tensor._is_all_true, torch.Tensor._is_any_true]
"""How `torch.distributions` checks its arguments."""


def inside_custom_function() -> bool:
    """Whether this runs in the `forward` of a `torch.autograd.Function`.

    Only that and inference mode turn off both kinds of differentiation; `no_grad` leaves forward mode on.
    """
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def operator_signatures(name: str) -> list[list[tuple[str, Any]]]:
    """The parameters, as (name, default or None), of each overload of the ATen operator of this name."""
    return [
        [(argument.name, argument.default_value) for argument in schema.arguments]
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    ]


def is_foreign_operator(func: Any) -> bool:
    """Whether this is an operator of `torch.ops` from outside ATen."""
    if isinstance(func, torch._ops.OpOverload):
        func = func.overloadpacket
    return isinstance(func, torch._ops.OpOverloadPacket) and not func._qualified_op_name.startswith("aten::")


def hollow_tensor(cls: type) -> Any:
    """An instance of a tensor subclass with no data. Even asking its size goes to `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(cls, (), dispatch_sizes_strides_policy="sizes")


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been written to; None where inference mode keeps no count."""
    return None if tensor.is_inference() else tensor._version


def write_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose `write_count` goes on following that of another."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return write_counter(tensor)
    counter = tensor.detach()
    counter.data = counter.new_empty(0)
    return counter


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes this one to be a view of."""
    return tensor._base


def runs_plainly() -> bool:
    """Whether operators go straight to their kernels, with no mode, transform or compiler watching."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` by oneDNN on ordinary CPU tensors, without autograd."""
    with torch.no_grad():
        return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def state_of_dispatch_mode() -> dict[str, Any] | None:
    """A place for what must not outlive the innermost dispatch mode, if one is on: its fake tensors."""
    modes = torch._C._len_torch_dispatch_stack()
    return vars(torch._C._get_dispatch_stack_at(modes - 1)) if modes else None


def attention_priority() -> list[int]:
    """The values of `SDPBackend`, in the order in which torch tries them."""
    return list(torch._C._get_sdp_priority_order())


def flash_on_rows(
    operands: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor],
    longest: Sequence[int],
    dropout: float,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """The kernel behind `torch.nn.attention.varlen`, on (rows, heads, width), with autograd.

    That wrapper has no dropout and does not ask `sdpa_kernel`. On an H100 it may also pass the call to cuDNN,
    whose plan for each new shape is what packing is to avoid.
    """
    kernel = torch.ops.aten._flash_attention_forward.default
    return kernel(*operands, *offsets, *longest, dropout, causal, False, scale=scale)[0]


def efficient_on_rows(
    operands: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor],
    longest: Sequence[int],
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """The memory-efficient kernel on (rows, heads, width), with autograd, as `torch.nested` calls it."""
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    kernel = torch.ops.aten._efficient_attention_forward.default
    batched = [x.unsqueeze(0) for x in operands]
    return kernel(*batched, None, *offsets, *longest, 0.0, int(causal), tracked, scale=scale)[0].squeeze(0)
