"""Attention and products of two batches: on the packed rows where a kernel can, and else by bucket."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import planning, varlen
from ..batch import Ragged, from_rows, is_ordinary, wrap
from ..buckets import by_bucket, tiling
from ..dispatch import TorchOp, handles
from ..fallback import item_by_item
from ..planning import Buckets, plan, seconds
from ..products import autocast_dtype
from ..sizes import Dim, each, has_empty
from ..storage import CPU_VECTOR
from .rowwise import is_shared, linear, times_matrix
from .views import spellings

# Some of the work grows with the length, and the rest with its square; they are equal at about this length.
_LINEAR_WORK = 24


def _plan(x: Ragged, queries: Dim, keys: Dim, width: int, by_matmul: bool = False) -> Buckets:
    """`by_matmul` is attention that is spelled out, which neither cuDNN nor `sdpa_kernel` has a say in."""
    device, n, switches = x.device, x._data.n, torch.backends.cuda
    cell_s = seconds(device, flops=4 * width, copied=8)
    if not planning.is_accelerator(device):
        # The CPU kernel is faster on short sequences when no keys are left over from its vectors.
        return plan(device, [queries, keys], n, cell_s, copy_s=0, margin=_LINEAR_WORK, step=CPU_VECTOR)
    if by_matmul or has_empty([queries, keys]):
        return plan(device, [queries, keys], n, cell_s, copy_s=0, margin=_LINEAR_WORK, step=16)
    if switches.math_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled():
        return planning.ladder([queries, keys], n, cell_s)
    return planning.loop(n)  # Flash takes no mask to hide the padding.


def _kernel(
    like: Tensor, queries: Dim, keys: Dim, widths: tuple[int, int], dropout: float, causal: bool
) -> varlen.RowKernel | None:
    """The kernel that takes these items as packed rows, if any."""
    if isinstance(queries, int) and isinstance(keys, int):
        return None
    kernel = varlen.choose(like.device, like.dtype, widths, dropout > 0, causal and queries != keys)
    # An item that has neither queries nor keys is simply left out of the offsets.
    whole = (
        kernel
        and 0 <= dropout < 1
        and 0 not in widths
        and (queries == keys or not has_empty([queries, keys]))
    )
    return kernel if whole else None


def _on_rows(
    kernel: varlen.RowKernel, operands: Sequence[Tensor], n: int, sizes: Sequence[Dim], *options: Any
) -> Tensor:
    lengths = [tuple(filter(None, each(size, n))) for size in sizes]
    offsets = [varlen.offsets_on(operands[0].device, own) for own in lengths]
    return varlen.attend(kernel, operands, offsets, list(map(varlen.bound, lengths)), *options)


def _masking(buckets: Buckets, queries: Dim, keys: Dim, causal: bool) -> Callable[..., Tensor | None]:
    """A function from a bucket and its padded queries to the bias, if any, that hides its padded keys."""
    n = sum(map(len, buckets.groups))
    # A causal query sees no key past its own position, so it meets no padding unless it outlasts the keys.
    unneeded = causal and all(q <= k for q, k in zip(each(queries, n), each(keys, n), strict=True))
    tiles = None if unneeded or buckets.is_loop else tiling((keys,), buckets)

    def mask(bucket: int | None, query: Tensor) -> Tensor | None:
        bias = None if bucket is None or tiles is None else tiles.bias(bucket, query)
        if bias is None:
            return None
        if query.dim() != 4:
            bias = bias.view(len(bias), *[1] * (query.dim() - 2), -1)
        return bias + _causal_bias(query, bias.shape[-1]) if causal else bias

    return mask


def _causal_bias(query: Tensor, keys: int) -> Tensor:
    return query.new_full((query.shape[-2], keys), -math.inf).triu(1)


def _is_causal(mask: Any) -> bool:
    """Whether a mask hides the later positions, and does nothing else."""
    parts = mask._data.slices() if isinstance(mask, Ragged) else [mask]
    hidden = True if mask.dtype == torch.bool else -math.inf
    return all(torch.equal(part, torch.full_like(part, hidden).triu(1)) for part in parts)


def _are_sequences(batches: Sequence[Any], length_dim: int) -> bool:
    """Whether these are plain batches of equal rank and count, ragged in one dimension at most."""
    first = batches[0]
    return all(
        isinstance(x, Ragged)
        and x._is_plain()
        and (x.dim(), x._data.n) == (first.dim(), first._data.n)
        and x.ragged_dims in ((), (length_dim,))
        for x in batches
    )


@handles(F.scaled_dot_product_attention)
def _attention(
    func: TorchOp,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    length = query.dim() - 2
    if length < 1 or not is_shared(options):
        return NotImplemented
    if not _are_sequences([query, key, value], length) or key._data.dims[length] != value._data.dims[length]:
        return NotImplemented
    queries, keys = query._data.dims[length], key._data.dims[length]
    masks: list[Any] = [] if attn_mask is None else [None if is_causal else _as_bias(attn_mask, query, keys)]
    if any(mask is None for mask in masks):
        return NotImplemented
    n, rows = query._data.n, (0, length)
    widths = (key._data.dims[-1], value._data.dims[-1])
    kernel = None if masks else _kernel(query, queries, keys, widths, dropout_p, is_causal)
    if kernel and _heads_agree([query, key, value], options.get("enable_gqa", False)):
        packed = [x._data.pack(rows) for x in (query, key, value)]
        packed = [x.unsqueeze(1) for x in packed] if length == 1 else packed
        out = _on_rows(kernel, packed, n, (queries, keys), dropout_p, is_causal, options.get("scale"))
        return from_rows(out.squeeze(1) if length == 1 else out, query, rows)
    buckets = _plan(query, queries, keys, math.prod(query._data.dims[1:length]) * query._data.dims[-1])
    masking = _masking(buckets, queries, keys, is_causal)

    def attend(bucket: int | None, q: Tensor, k: Tensor, v: Tensor, given: Tensor | None = None) -> Tensor:
        mask = masking(bucket, q)
        if given is not None:
            mask = given if mask is None else given + mask
        return func(q, k, v, mask, dropout_p, is_causal and mask is None, **options)

    operands = [x._by_rows(rows) for x in (query, key, value)]
    # A mask is padded with zeros, lest a padded query have nothing to attend to.
    return by_bucket(attend, [*operands, *masks], buckets, [{length: queries}], 0 if masks else None)[0]


def _as_bias(mask: Any, query: Ragged, keys: Dim) -> Any:
    """A mask of each item's own size as a plain batch to add to the scores; None for any other mask."""
    rank, (*_, queries, _) = query.dim(), query._data.dims
    if not isinstance(mask, Ragged) or not 2 <= mask.dim() <= rank or mask._data.n != query._data.n:
        return None
    if mask._batch is not None and (mask._batch != 0 or mask.dim() != rank):
        return None
    mask = mask[(None,) * (rank - mask.dim())]
    first, *heads, rows, columns = mask._data.dims
    if (
        first != 1
        or rows not in (1, queries)
        or columns != keys
        or not all(isinstance(k, int) for k in heads)
    ):
        return None
    mask = wrap(mask._data, 0)
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    same = autocast_dtype(mask.device, mask.dtype) == autocast_dtype(query.device, query.dtype)
    return mask if same else None


def _heads_agree(operands: Sequence[Ragged], grouped: bool) -> bool:
    """Whether these are (batch, heads, length, width), or that without heads, and nothing is broadcast."""
    query, key, _ = operands
    if query.dim() > 4 or len({autocast_dtype(x.device, x.dtype) for x in operands}) > 1:
        return False
    ours, theirs, others = (x.shape[1] if x.dim() == 4 else 1 for x in operands)
    shared = ours == theirs or (grouped and theirs and ours % theirs == 0)
    return bool(ours and shared and theirs == others and query._data.dims[-1] == key._data.dims[-1])


@handles(F.multi_head_attention_forward)
def _multi_head_attention(func: TorchOp, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    """The batch is dimension 1 here: `nn.MultiheadAttention` has already transposed a batch-first one."""
    width, heads, in_weight, in_bias, bias_k, _, zero_attn, dropout, out_weight, out_bias = args
    mask, causal = options["attn_mask"], options["is_causal"]
    if query.dim() != 3 or key.dim() != 3 or value.dim() != 3:
        return NotImplemented
    sources = [x.transpose(0, 1) for x in ([query] if query is key is value else [query, key, value])]
    if not _are_sequences(sources, 1):
        return NotImplemented
    queries, keys = sources[0]._data.dims[1], sources[-1]._data.dims[1]
    if mask is not None:
        # torch goes by the hint alone where it can, and else by the mask.
        trusted = not options["need_weights"] and options["key_padding_mask"] is None
        if not (causal and any(x.ragged_dims for x in sources) and (trusted or _is_causal(mask))):
            return NotImplemented
    extras = [options[name] for name in ("key_padding_mask", "static_k", "static_v")]
    if zero_attn or any(extra is not None for extra in (bias_k, *extras)):
        if causal:
            options["attn_mask"] = torch.ones(
                (query.shape[0], key.shape[0]), dtype=torch.bool, device=query.device
            ).triu(1)
        return item_by_item(func, query, key, value, *args, **options)
    if query.shape[-1] != width or (len(sources) == 3 and sources[1]._data.dims[1] != keys):
        return NotImplemented

    if len(sources) == 1 and not options["use_separate_proj_weight"]:
        projected = [linear(F.linear, sources[0], in_weight, in_bias)]
    else:
        separate = [options[f"{name}_proj_weight"] for name in "qkv"]
        weights = separate if options["use_separate_proj_weight"] else in_weight.chunk(3)
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        projected = [
            linear(F.linear, *parts) for parts in zip((sources * 3)[:3], weights, biases, strict=True)
        ]
    dropout = dropout if options["training"] else 0.0
    need_weights, average = options["need_weights"], options["average_attn_weights"]
    head = width // heads
    if not need_weights and (kernel := _kernel(projected[0], queries, keys, (head, head), dropout, causal)):
        packed = [x._data.pack((0, 1)).unflatten(1, (-1, heads, head)) for x in projected]
        operands = packed[0].unbind(1) if len(packed) == 1 else [x.squeeze(1) for x in packed]
        out = _on_rows(kernel, operands, query._data.n, (queries, keys), dropout, causal, None)
        mixed = from_rows(out.flatten(1), sources[0], (0, 1))
        return linear(F.linear, mixed, out_weight, out_bias).transpose(0, 1), None
    buckets = _plan(query, queries, keys, width, by_matmul=need_weights)
    masking = _masking(buckets, queries, keys, causal)

    def attend(bucket: int | None, *blocks: Tensor) -> tuple[Tensor, ...]:
        if len(blocks) == 1:
            q, k, v = blocks[0].unflatten(2, (3, heads, head)).permute(2, 0, 3, 1, 4).unbind()
        else:
            q, k, v = (block.unflatten(2, (heads, head)).transpose(1, 2) for block in blocks)
        bias = masking(bucket, q)
        if not need_weights:
            out = F.scaled_dot_product_attention(q, k, v, bias, dropout, causal and bias is None)
            return (out.transpose(1, 2).flatten(2),)
        if causal and bias is None:
            bias = _causal_bias(q, k.shape[2])
        weights = _attention_weights(q, k, bias, dropout)
        return (weights @ v).transpose(1, 2).flatten(2), weights.mean(1) if average else weights

    results = [{1: queries}, {1: queries, 2: keys} if average else {2: queries, 3: keys}]
    mixed, *weights = by_bucket(attend, projected, buckets, results[: 1 + need_weights], None)
    return linear(F.linear, mixed, out_weight, out_bias).transpose(0, 1), weights[0] if weights else None


def _attention_weights(q: Tensor, k: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if bias is not None:
        scores += bias
    return F.dropout(scores.softmax(-1), dropout)


@handles(*spellings("matmul", "bmm"), torch.linalg.matmul)
def _matmul(func: TorchOp, left: Any, other: Any) -> Any:
    if is_ordinary(other):
        shared = 1 <= other.dim() <= 2 and func not in (torch.bmm, Tensor.bmm)
        return times_matrix(left, other) if shared else NotImplemented
    if not isinstance(left, Ragged) or not isinstance(other, Ragged):
        return NotImplemented
    rank, ours, theirs = left.dim(), left._data.dims, other._data.dims
    if rank < 3 or other.dim() != rank or not (left._is_plain() and other._is_plain()):
        return NotImplemented
    if (
        left._data.n != other._data.n
        or ours[-1] != theirs[-2]
        or min((*left.ragged_dims, *other.ragged_dims, rank)) < rank - 2
    ):
        return NotImplemented
    # Zeros in the padding add nothing to any sum.
    sizes = [ours[-2], ours[-1], theirs[-1]]
    cell_s = seconds(left.device, flops=6 * math.prod(left.shape[1:-2]))
    buckets = plan(left.device, sizes, left._data.n, cell_s, copy_s=cell_s)
    rows = {
        dim: size for dim, size in ((rank - 2, sizes[0]), (rank - 1, sizes[2])) if isinstance(size, tuple)
    }
    return by_bucket(lambda _, a, b: func(a, b), [left, other], buckets, [rows])[0]  # type: ignore[list-item]
