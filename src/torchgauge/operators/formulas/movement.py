"""Operators that only move data, and those that do not even do that."""

import math

from msgspec.structs import replace

from torchgauge.operators.formulas.calls import broadcast, in_place, short_name, total_bytes, written
from torchgauge.operators.formulas.elementwise import copy_out
from torchgauge.operators.table import Class, prices
from torchgauge.operators.work import NO_WORK, Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes, specs_in


@prices(
    Class.VIEW,
    "view _unsafe_view _reshape_alias view_as t transpose permute expand expand_as squeeze unsqueeze select \
    slice narrow split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unbind as_strided alias \
    detach unfold diagonal view_as_real view_as_complex _conj _neg_view lift_fresh set resize resize_as \
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor \
    is_same_size record_stream is_pinned _assert_async _assert_tensor_metadata resolve_conj resolve_neg \
    _has_compatible_shallow_copy_type _has_same_storage_numel _linalg_check_errors",
)
@prices(Class.COPY, "_local_scalar_dense")
def nothing(call: Call) -> Work:
    return NO_WORK


@prices(Class.COPY, "cat stack")
def concatenate(call: Call) -> Work:
    parts = specs_in(call.args[0])
    size, elements = total_bytes(parts), sum(part.numel for part in parts)
    whole = all(part.channels_last or part.steps == TensorSpec(part.shape, "").steps for part in parts)
    return Work(
        "copy",
        0.0,
        size,
        written(call, size),
        parts[0].dtype,
        elements,
        "join",
        "dense" if whole else "strided",
    )


@prices(Class.COPY, "_chunk_cat split_with_sizes_copy")
def regroup(call: Call) -> Work:
    """One kernel copies many tensors into one, or one into many."""
    sources = specs_in(call.args[0])
    size, targets = total_bytes(sources), call.inputs[len(sources) :] or call.outputs or sources
    elements = sum(spec.numel for spec in sources)
    return Work("copy", 0.0, size, total_bytes(targets), targets[0].dtype, elements, "join")


def _placed(call: Call) -> int:
    """The elements of the tensor that a padding or the backward pass of a view returns."""
    x, sizes = call.args[0], call.arg(1)
    if call.outputs:
        return call.outputs[0].numel
    if "pad" in call.name and "backward" not in call.name:
        added = [sum(sizes[at : at + 2]) for at in range(0, len(sizes), 2)] + [0] * len(x.shape)
        return math.prod(side + extra for side, extra in zip(reversed(x.shape), added, strict=False))
    if short_name(call) == "repeat":
        return x.numel * math.prod(sizes)
    return math.prod(sizes) if "backward" in call.name and isinstance(sizes, tuple) else x.numel


@prices(
    Class.COPY,
    "constant_pad_nd slice_backward select_backward diagonal_backward unfold_backward diag_embed",
)
@prices(Class.INDEXING, "slice_scatter select_scatter as_strided_scatter diagonal_scatter")
def fill_then_copy(call: Call) -> Work:
    x = call.args[0]
    if short_name(call) == "constant_pad_nd" and max(call.args[1], default=0) <= 0:
        return copy_out(call)  # There is nothing to fill.
    output = _placed(call) * item_bytes(x.dtype) + x.nbytes
    return Work(
        "copy", 0.0, x.nbytes, output, x.dtype, x.numel, "", "strided", x.shape[-1] if x.shape else 1, 2
    )


@prices(
    Class.COPY,
    "repeat flip pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im _pack_padded_sequence \
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d \
    replication_pad3d reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward \
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward \
    _transform_bias_rescale_qkv lu_unpack _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward",
)
def rearrange(call: Call) -> Work:
    x = call.args[0]
    elements = max(_placed(call), x.numel)
    output = written(call, elements * item_bytes(x.dtype))
    return Work(
        "copy", 0.0, x.nbytes, output, x.dtype, elements, "", "strided", x.shape[-1] if x.shape else 1
    )


@prices(
    Class.COPY,
    "alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy permute_copy select_copy slice_copy \
    squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy",
)
def copy_of_view(call: Call) -> Work:
    x = call.args[0]
    size = written(call, x.nbytes)
    return Work("copy", 0.0, min(size, x.nbytes), size, x.dtype, size // item_bytes(x.dtype), "", "strided")


@prices(Class.COPY, "roll")
def roll(call: Call) -> Work:
    """A pass for each dimension."""
    once, passes = rearrange(call), max(len(call.arg(2, ())), 1)
    return replace(
        once, read_bytes=passes * once.read_bytes, written_bytes=passes * once.written_bytes,
        elements=passes * once.elements, kernels=passes, scratch_bytes=call.args[0].nbytes * (passes - 1),
    )  # fmt: skip


def _indexed(table: TensorSpec, indices: tuple[TensorSpec | None, ...]) -> int:
    """The elements of `table[indices]`."""
    kept = (size for dim, size in enumerate(table.shape) if dim >= len(indices) or indices[dim] is None)
    return math.prod(kept) * math.prod(broadcast(specs_in(indices)))


def _gathered(call: Call) -> int:
    table, name = call.args[0], short_name(call)
    if call.outputs:
        return call.outputs[0].numel
    if name in ("index", "_unsafe_index"):
        return _indexed(table, call.args[1])
    index = call.inputs[1]
    if name in ("embedding", "index_select"):
        return index.numel * table.numel // table.shape[0 if name == "embedding" else call.args[1]]
    return index.numel


@prices(Class.INDEXING, "embedding index_select index _unsafe_index gather take masked_select")
@prices(Class.COPY, "repeat_interleave")
def gather(call: Call) -> Work:
    """Reads only the entries that it returns."""
    table, elements = call.args[0], _gathered(call)
    size = elements * item_bytes(table.dtype)
    style = "rows" if short_name(call) in ("embedding", "index_select") else ""
    return Work("index", 0.0, size + total_bytes(call.inputs[1:]), size, table.dtype, elements, style)


@prices(Class.INDEXING, "_embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: Call) -> Work:
    table, index, offsets = call.args[:3]
    row = table.shape[1] * item_bytes(table.dtype)
    elements = index.numel * table.shape[1]
    read = index.numel * row + index.nbytes
    return Work("index", float(elements), read, offsets.numel * row, table.dtype, elements, "rows")


@prices(Class.INDEXING, "embedding_renorm _embedding_bag_per_sample_weights_backward")
def visit_rows(call: Call) -> Work:
    """Sums over the table's row for each index."""
    table, index = call.args[:2] if "renorm" in call.name else call.args[1:3]
    elements = index.numel * table.shape[1]
    moved = elements * item_bytes(table.dtype)
    return Work("index", 2.0 * elements, moved + index.nbytes, moved, table.dtype, elements, "rows")


@prices(Class.INDEXING, "embedding_dense_backward _embedding_bag_dense_backward _embedding_bag_backward")
def embedding_backward(call: Call) -> Work:
    """Clears a gradient as large as the table, then adds a row per index."""
    grad, index = call.args[:2]
    row = grad.shape[-1] * item_bytes(grad.dtype)
    table = row * next(arg for arg in call.args if type(arg) is int)
    moved, elements = index.numel * row, index.numel * grad.shape[-1]
    kernels = 31 if index.numel > 3072 else 9 if "bag" in call.name else 2  # A GPU sorts that many indices.
    return Work(
        "index", float(elements), 2 * moved, table + moved, grad.dtype, elements, "rows", kernels=kernels
    )


def _scattered(call: Call) -> int:
    """The elements that are written. One index may stand for a whole slice, and one value may fill many."""
    target, name = call.args[0], short_name(call)
    if name.startswith("scatter"):
        return call.args[2].numel
    if name == "index_fill" and target.numel:
        return call.args[2].numel * target.numel // (target.shape or (1,))[call.args[1]]
    if name == "masked_scatter":
        return target.numel
    indices = specs_in(call.args[1]) if "index_put" in name else []
    if any(index.dtype in ("bool", "uint8") for index in indices):
        return target.numel if call.args[2].numel == 1 else max(call.args[2].numel, indices[0].numel)
    if indices:
        return _indexed(target, call.args[1])
    return max(spec.numel for spec in call.inputs[1:])


@prices(
    Class.INDEXING,
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce scatter \
    scatter_add scatter_reduce masked_scatter put max_unpool2d max_unpool3d",
)
def scatter(call: Call) -> Work:
    target, elements = call.args[0], _scattered(call)
    copied = 0 if in_place(call) else written(call, target.nbytes)
    # To add in a fixed order, a GPU first sorts the indices.
    sorting = 11 if "index_put" in call.name and call.arg(3) else 0
    return Work(
        "index", float(elements), copied + total_bytes(call.inputs[1:]),
        copied + elements * item_bytes(target.dtype), target.dtype, elements, "scatter",
        kernels=1 + bool(copied) + sorting,
    )  # fmt: skip


@prices(Class.INDEXING, "nonzero nonzero_static isin")
@prices(Class.REDUCTION, "bincount histc histogram")
def search(call: Call) -> Work:
    x = call.args[0]
    return Work("index", 0.0, total_bytes(call.inputs), written(call, 0), x.dtype, x.numel, kernels=2)


@prices(Class.REDUCTION, "nll_loss_forward nll_loss2d_forward")
def pick_targets(call: Call) -> Work:
    scores, targets = call.args[:2]
    read = targets.nbytes + targets.numel * item_bytes(scores.dtype)
    return Work("index", float(targets.numel), read, written(call, 0), scores.dtype, targets.numel)


@prices(Class.REDUCTION, "nll_loss_backward nll_loss2d_backward")
def pick_targets_backward(call: Call) -> Work:
    scores, targets = call.args[1:3]
    return Work("copy", 0.0, targets.nbytes, scores.nbytes, scores.dtype, scores.numel, "fill", kernels=2)
