"""FlexAttention with no compiler: one kernel in compiled code, and torch's unfused version outside it."""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as interface

_hop = importlib.import_module("torch._higher_order_ops.flex_attention")
_MOST_SAMPLED_BLOCKS = 256

# The operators only give shapes. Their last argument is the share of the blocks of scores that is computed.
_library = torch.library.Library("torchgauge", "FRAGMENT")
_library.define(
    "_flex_attention(Tensor query, Tensor key, Tensor value, float density) -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "_flex_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor sums,"
    " float density) -> (Tensor, Tensor, Tensor)"
)


@torch.library.register_fake("torchgauge::_flex_attention", lib=_library)
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, density: float) -> tuple[Tensor, ...]:
    rows = query.shape[:-1]
    out = (
        torch.empty_like(query)
        if query.shape[-1] == value.shape[-1]
        else query.new_empty(*rows, value.shape[-1])
    )
    return out, query.new_empty(rows, dtype=torch.float32), query.new_empty(rows, dtype=torch.float32)


@torch.library.register_fake("torchgauge::_flex_attention_backward", lib=_library)
def _backward_shapes(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, args[:3]))


class _Flex(torch.autograd.Function):
    """`density` is None for the unfused version. Tensors that `score_mod` closes over get no gradient."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, density: float | None, *rest: Any
    ) -> Any:
        if density is None:
            results = _hop.sdpa_dense(query, key, value, *rest)
        else:
            results = torch.ops.torchgauge._flex_attention(query, key, value, density)
        ctx.save_for_backward(query, key, value, *results[:2])
        ctx.density, ctx.rest = density, rest
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        score_mod, *rest = ctx.rest
        if ctx.density is None:
            found = _hop.sdpa_dense_backward(
                *ctx.saved_tensors, *grads[:2], score_mod, _pass_back, *rest, (), ()
            )
        else:
            found = torch.ops.torchgauge._flex_attention_backward(grads[0], *ctx.saved_tensors, ctx.density)
        return *found[:3], *[None] * (1 + len(ctx.rest))


def _pass_back(score: Tensor, *indices_and_grad: Tensor) -> list[Tensor | None]:
    return [indices_and_grad[-1], None, None, None, None]


def _density(block_mask: tuple[Any, ...], has_values: Callable[[Tensor], bool]) -> float:
    """From the mask's lists of blocks. If it was too large to be computed, from a sample of its corners."""
    (queries, keys, partial, indices, full), (rows, columns, mask_mod) = block_mask[:5], block_mask[-3:]
    counts = [each for each in (partial, full) if each is not None]
    if all(map(has_values, counts)):
        return sum(sum(each.flatten().tolist()) for each in counts) / indices.numel()

    def corners(length: int, block: int) -> Tensor:
        starts = torch.arange(0, length, block * math.ceil(length / block / _MOST_SAMPLED_BLOCKS))
        return torch.stack([starts, (starts + block - 1).clamp(max=length - 1)], 1).flatten()

    first = torch.zeros(1, dtype=torch.int64)
    with TransformGetItemToIndex():
        kept = interface._vmap_for_bhqkv(mask_mod, prefix=())(
            first, first, corners(queries, rows), corners(keys, columns)
        )[0, 0]
    blocks = kept.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).any(3).any(1)
    return int(blocks.sum()) / blocks.numel() if has_values(blocks) else 1.0


@contextlib.contextmanager
def flex_attention(
    compiling: Callable[[], bool], has_values: Callable[[Tensor], bool],
    unlogged: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:  # fmt: skip
    def call(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
        operands, kind, density = [query, key, value], query.device.type, None
        if torch.is_autocast_enabled(kind):
            operands = [each.to(torch.get_autocast_dtype(kind)) for each in operands]
        if compiling():
            with unlogged():
                density = _density(rest[1], has_values)
        with torch.autocast(kind, enabled=False):
            return _Flex.apply(*operands, density, *rest)

    with mock.patch.object(_hop.FlexAttentionHOP, "__call__", call):
        yield
