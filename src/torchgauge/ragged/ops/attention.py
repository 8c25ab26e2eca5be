"""Attention and products of two batches, on buckets of items of similar length."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Ragged, is_ordinary
from ..buckets import by_bucket, tiling
from ..dispatch import TorchOp, handles
from ..fallback import item_by_item
from ..planning import Bins, plan, seconds
from ..sizes import Dim, each
from .rowwise import is_shared, linear, times_matrix
from .views import spellings

# Some of the work grows with the length, and the rest with its square; they are equal at about this length.
_LINEAR_WORK = 24
# The CPU kernel is faster on short sequences when no keys are left over from its vectors, and GPU kernels
# would copy a mask whose rows are not aligned.
_CPU_STEP = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def _step(x: Tensor) -> int:
    return _CPU_STEP if x.is_cpu else 16


def _plan(x: Ragged, queries: Dim, keys: Dim, width: int) -> Bins:
    cell_s = seconds(x.device, flops=4 * width, copied=8)
    return plan([queries, keys], x._data.n, cell_s, copy_s=0, margin=_LINEAR_WORK, step=_step(x))


def _masking(groups: Bins, queries: Dim, keys: Dim, causal: bool, step: int) -> Callable[..., Tensor | None]:
    """A function from a bucket and its padded queries to the bias, if any, that hides its padded keys."""
    n = sum(map(len, groups))
    # A causal query sees no key past its own position, so it meets no padding unless it outlasts the keys.
    unneeded = causal and all(q <= k for q, k in zip(each(queries, n), each(keys, n), strict=True))
    tiles = None if unneeded or len(groups) == n else tiling((keys,), groups, step)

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
    if attn_mask is not None or length < 1 or not is_shared(options):
        return NotImplemented
    if not _are_sequences([query, key, value], length) or key._data.dims[length] != value._data.dims[length]:
        return NotImplemented
    queries, keys = query._data.dims[length], key._data.dims[length]
    groups = _plan(query, queries, keys, math.prod(query.shape[1:length]) * query.shape[-1])
    masking = _masking(groups, queries, keys, is_causal, _step(query))

    def attend(bucket: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = masking(bucket, q)
        return func(q, k, v, mask, dropout_p, is_causal and mask is None, **options)

    operands = [x._by_rows((0, length)) for x in (query, key, value)]
    return by_bucket(attend, operands, groups, [{length: queries}], None, _step(query))[0]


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
    groups = _plan(query, queries, keys, width)
    masking = _masking(groups, queries, keys, causal, _step(query))
    dropout = dropout if options["training"] else 0.0
    need_weights, average = options["need_weights"], options["average_attn_weights"]

    def attend(bucket: int | None, *blocks: Tensor) -> tuple[Tensor, ...]:
        if len(blocks) == 1:
            q, k, v = blocks[0].unflatten(2, (3, heads, width // heads)).permute(2, 0, 3, 1, 4).unbind()
        else:
            q, k, v = (block.unflatten(2, (heads, width // heads)).transpose(1, 2) for block in blocks)
        bias = masking(bucket, q)
        if not need_weights:
            out = F.scaled_dot_product_attention(q, k, v, bias, dropout, causal and bias is None)
            return (out.transpose(1, 2).flatten(2),)
        if causal and bias is None:
            bias = _causal_bias(q, k.shape[2])
        weights = _attention_weights(q, k, bias, dropout)
        return (weights @ v).transpose(1, 2).flatten(2), weights.mean(1) if average else weights

    results = [{1: queries}, {1: queries, 2: keys} if average else {2: queries, 3: keys}]
    mixed, *weights = by_bucket(attend, projected, groups, results[: 1 + need_weights], None, _step(query))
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
    groups = plan(sizes, left._data.n, cell_s, copy_s=cell_s)
    rows = {
        dim: size for dim, size in ((rank - 2, sizes[0]), (rank - 1, sizes[2])) if isinstance(size, tuple)
    }
    return by_bucket(lambda _, a, b: func(a, b), [left, other], groups, [rows])[0]  # type: ignore[list-item]
