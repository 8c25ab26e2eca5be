"""Max pooling of images of few channels on a CPU, with no gradients: on a strip of several images at once.

The images lie one below the other, plane by plane, with their padding between them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .batch import Ragged, wrap
from .sizes import Dim, each
from .storage import Loose
from .tiles import WindowAxis

_MOST_PIXELS = 1 << 15  # A strip and its result stay in the cache.
_MOST_WIDENING = 1.5


def max_pool(x: Ragged, axes: Sequence[WindowAxis], sizes: Sequence[Dim]) -> Ragged:
    """`sizes` are the result's."""
    (down, across), parts = axes, list(x._data.slices())
    like = parts[0]
    heights, widths = (each(size, len(parts)) for size in x._data.dims[2:])
    rows, columns = (each(size, len(parts)) for size in sizes)
    for group in _groups(heights, widths):
        # Each image starts on a step of the window.
        steps = [-(-(heights[item] + down.padding) // down.stride) for item in group]
        starts = [0, *itertools.accumulate(steps)]
        height = starts[-1] * down.stride + down.padding
        width = widths[group[-1]] + 2 * across.padding
        strip = like.new_full((1, like.shape[1], height, width), -math.inf)
        for item, start in zip(group, starts, strict=False):
            corner = start * down.stride + down.padding, across.padding
            _box(strip, *corner, heights[item], widths[item]).copy_(parts[item])
        out = _window_maxima(strip, axes)
        for item, start in zip(group, starts, strict=False):
            parts[item] = _box(out, start, 0, rows[item], columns[item]).clone()
    return wrap(Loose(parts), 0)


def _box(strip: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """`strip[:, :, top : top + height, left : left + width]`, in one call."""
    steps = strip.stride()
    start = strip.storage_offset() + top * steps[2] + left * steps[3]
    return strip.as_strided((1, strip.shape[1], height, width), steps, start)


def _groups(heights: Sequence[int], widths: Sequence[int]) -> Iterator[list[int]]:
    """Items of like width, the widest last."""
    group: list[int] = []
    rows = 0
    for item in sorted(range(len(widths)), key=widths.__getitem__):
        rows += heights[item]
        if group and (rows * widths[item] > _MOST_PIXELS or widths[item] > _MOST_WIDENING * widths[group[0]]):
            yield group
            group, rows = [], heights[item]
        group.append(item)
    yield group


def _window_maxima(strip: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """One axis after the other. torch's kernel takes longer, since it also finds the indices."""
    for dim, axis in enumerate(axes, 2):
        windows = strip.unfold(dim, axis.dilation * (axis.kernel - 1) + 1, axis.stride)
        strip = functools.reduce(torch.maximum, windows.unbind(-1)[:: axis.dilation])
    return strip
