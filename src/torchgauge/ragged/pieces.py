"""Reading and writing many views of one tensor, with a backward pass that is linear in their number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.ragged import view_base

# For each gradient that reaches a node, autograd goes through all of that node's outputs in search of a
# stream. So many pieces are cut in stages, with this many outputs to a node.
_MOST_OUTPUTS = 128


def _needs_stages(values: Tensor, n: int) -> bool:
    """A stage costs one more copy of the gradient, which for a few large pieces is more than it saves."""
    tracked = n > _MOST_OUTPUTS and values.requires_grad and torch.is_grad_enabled()
    return tracked and 4 * n * n > values.numel()


def split(values: Tensor, counts: Sequence[int], dim: int = 0) -> Sequence[Tensor]:
    """`Tensor.split_with_sizes`."""
    if not _needs_stages(values, len(counts)):
        return values.split_with_sizes(counts, dim)
    runs = [counts[start : start + _MOST_OUTPUTS] for start in range(0, len(counts), _MOST_OUTPUTS)]
    blocks = zip(split(values, list(map(sum, runs)), dim), runs, strict=True)
    return [piece for block, run in blocks for piece in block.split_with_sizes(run, dim)]


def unbind(values: Tensor) -> Sequence[Tensor]:
    """`Tensor.unbind`."""
    if not _needs_stages(values, len(values)):
        return values.unbind()
    runs = [min(_MOST_OUTPUTS, left) for left in range(len(values), 0, -_MOST_OUTPUTS)]
    return [piece for block in split(values, runs) for piece in block.unbind()]


def write_together(views: Sequence[Tensor], contents: Sequence[Tensor]) -> bool:
    """Copy into views of one tensor as one step for autograd. False, with nothing written, for any others.

    The backward pass of a write to a single view copies the gradient of the whole tensor.
    """
    base = view_base(views[0])
    if base is None or not all(view_base(view) is base for view in views):
        return False
    alike = (base.dtype, base.requires_grad) == (views[0].dtype, views[0].requires_grad)
    if not alike or views[0].is_conj() or (base.requires_grad and base.is_leaf):
        return False
    places = [(view.shape, view.stride(), view.storage_offset() - base.storage_offset()) for view in views]
    _Write.apply(base, places, *contents)
    return True


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, places: Sequence[Any], *contents: Tensor) -> Tensor:
        ctx.places, ctx.strides = places, base.stride()
        for (shape, strides, offset), content in zip(places, contents, strict=True):
            base.as_strided(shape, strides, base.storage_offset() + offset).copy_(content)
        ctx.mark_dirty(base)
        return base

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rest = grads[0].new_empty_strided(grads[0].shape, ctx.strides).copy_(grads[0])
        of_contents = []
        for place in reversed(ctx.places):
            region = rest.as_strided(*place)
            of_contents.append(region.clone())
            region.zero_()
        return rest, None, *reversed(of_contents)
