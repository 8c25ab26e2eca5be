"""`contiguous`, and the order in memory that each fast path's result would have in the loop."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Ragged
from ..dispatch import TorchOp, follows, handles, named
from ..sizes import Dim
from ..strides import Strides, largest, remembered
from .pointwise import CONVERSIONS, POINTWISE

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_remembered = remembered(Strides.contiguous_items)
_ON_IMAGES = """
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d
    batch_norm cat concat concatenate conv2d conv3d conv_transpose2d conv_transpose3d group_norm interpolate
    lp_pool2d lp_pool3d max_pool2d max_pool3d pad pixel_shuffle pixel_unshuffle
"""


def _in_format(dims: tuple[Dim, ...], memory_format: torch.memory_format) -> Strides | None:
    if memory_format == torch.contiguous_format:
        return None
    torch.empty([0] * len(dims), memory_format=memory_format)  # torch says which ranks a format takes.
    return Strides(dims, (0, *range(2, len(dims)), 1))


def _contiguous_items(x: Ragged, memory_format: torch.memory_format) -> dict[int, bool]:
    """Whether the largest item is contiguous in the loop, and then, whether the likely exceptions are."""
    if x._placement is None and memory_format == torch.contiguous_format:
        return {0: True}
    return _remembered(x._placement or Strides(x._data.dims), x._data.dims, memory_format)


@handles(Tensor.is_contiguous)
def _is_contiguous(func: TorchOp, x: Ragged, memory_format: Any = torch.contiguous_format) -> bool:
    return all(_contiguous_items(x, memory_format).values())


@handles(Tensor.contiguous)
def _contiguous(func: TorchOp, x: Ragged, memory_format: Any = torch.contiguous_format) -> Ragged:
    """The layout stays ours, but this copies where the loop does."""
    kept = _contiguous_items(x, memory_format)
    if all(kept.values()):
        return x
    out = x._holding([tensor.clone(memory_format=torch.contiguous_format) for tensor in x._data.tensors])
    out._placement = _in_format(x._data.dims, memory_format)
    if any(kept.values()):
        x._note_copy(out, [item for item in kept if kept[item]])
    return out


def _new_batches(result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Ragged]:
    """Those among the results that have memory of their own, whose order is not known yet."""
    if (args and result is args[0]) or kwargs.get("out") is not None:
        return []
    outs = result if isinstance(result, tuple) else (result,)
    return [x for x in outs if isinstance(x, Ragged) and x._root is None and x._placement is None]


@follows(*set(POINTWISE) - set(named("masked_fill")), *CONVERSIONS)
@follows(*named("argsort max min normalize prelu scaled_dot_product_attention sort where"))
def _keep_order(result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """The dimensions lie in the order of those of the first operand that is not broadcast."""
    if kwargs and kwargs.get("memory_format") not in (None, torch.preserve_format):
        for out in _new_batches(result, args, kwargs):
            out._placement = _in_format(out._data.dims, kwargs["memory_format"])
        return
    for x in args:
        if isinstance(x, Ragged) and x._placement is not None:
            break
    else:
        return
    for out in _new_batches(result, args, kwargs):
        dims = out._data.dims
        lead = next((x for x in args if isinstance(x, Ragged) and x._data.dims == dims), None)
        if lead is not None and lead._placement is not None:
            out._placement = lead._placement.copied(dims)


@follows(*named(_ON_IMAGES, torch, F))
def _keep_channels_last(result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """An image or a weight with its channels last passes that on; joined images do if they all agree."""
    if not args:
        return
    joined = isinstance(args[0], list | tuple)
    if all(map(_is_channels_last, args[0])) if joined else any(map(_is_channels_last, args[:2])):
        for out in _new_batches(result, args, kwargs):
            if out.dim() in _CHANNELS_LAST:
                out._placement = _in_format(out._data.dims, _CHANNELS_LAST[out.dim()])


@remembered
def _lies_channels_last(placement: Strides, dims: tuple[Dim, ...]) -> bool:
    return _is_channels_last(placement.shadow(largest(dims)))


def _is_channels_last(x: Any) -> bool:
    if isinstance(x, Ragged):
        if x._placement is None or x.dim() not in _CHANNELS_LAST:
            return False
        return _lies_channels_last(x._placement, x._data.dims)
    if not isinstance(x, Tensor) or x.dim() not in _CHANNELS_LAST:
        return False
    channels, *sides = x.stride()[1:]
    return bool(channels < sides[-1] and sides == sorted(sides, reverse=True))
