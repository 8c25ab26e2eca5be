"""A convolution that keeps the sizes, from few channels to few, on a CPU and with no gradients.

It works on the packed planes as they lie. The rows above and below a pixel become further channels. One
product gives what each column of the kernel contributes, and those are added up, each shifted along the row.
That moves far less memory than the loop's patches do, and pads no image to another's width.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .batch import Ragged, wrap
from .sizes import each
from .storage import Packed
from .tiles import WindowAxis

_MOST_ELEMENTS = 1 << 20  # In the operands of one product, unless one image needs more.
_ROWS = (0, 2, 3)


def suits(axis: WindowAxis) -> bool:
    """Whether the window has a middle, and that visits every pixel."""
    return axis.stride == axis.kernel % 2 == 1 and 2 * axis.padding == axis.border


def by_shifts(x: Ragged, weight: Tensor, bias: Tensor | None, axes: Sequence[WindowAxis]) -> Ragged:
    (down, across), data = axes, x._data
    outputs, channels, _, _ = weight.shape
    heights, widths = each(data.dims[2], data.n), each(data.dims[3], data.n)
    counts = list(map(operator.mul, heights, widths))
    starts, planes = [0, *itertools.accumulate(counts)], data.pack(_ROWS).T
    stacks = _stacks(planes, counts, widths, down)
    matrix = weight.permute(3, 0, 1, 2).reshape(across.kernel * outputs, channels * down.kernel)
    out = planes.new_empty(outputs, starts[-1])
    for run in _runs(counts, _MOST_ELEMENTS // sum(matrix.shape)):
        own = out[:, starts[run.start] : starts[run.stop]]
        parts = torch.mm(matrix, torch.cat(stacks[run], 2).flatten(0, 1))
        _add_up(parts, bias, np.repeat(widths[run], heights[run]).cumsum(), across, own)
    return wrap(Packed(out.T, data.n, (1, outputs, *data.dims[2:]), _ROWS), 0)


def _stacks(planes: Tensor, counts: Sequence[int], widths: Sequence[int], down: WindowAxis) -> list[Tensor]:
    """For each image a view (channels, the kernel's rows, pixels), with zeros past its top and bottom."""
    channels, gap = planes.shape[0], down.padding * max(widths)
    pieces = [planes.new_zeros(channels, gap)] * (2 * len(counts) + 1)
    pieces[1::2] = planes.split_with_sizes(counts, 1)
    spaced, stacks, start = torch.cat(pieces, 1), [], gap
    line = spaced.stride(0)
    for count, width in zip(counts, widths, strict=True):
        steps = (line, down.dilation * width, 1)
        stacks.append(spaced.as_strided((channels, down.kernel, count), steps, start - down.padding * width))
        start += count + gap
    return stacks


def _runs(counts: Sequence[int], most: int) -> Iterator[slice]:
    """Neighbouring images that have at most so many pixels together, or a single one."""
    first = pixels = 0
    for item, count in enumerate(counts):
        if pixels and pixels + count > most:
            yield slice(first, item)
            first, pixels = item, 0
        pixels += count
    yield slice(first, len(counts))


def _add_up(parts: Tensor, bias: Tensor | None, ends: np.ndarray, across: WindowAxis, out: Tensor) -> None:
    """`parts` has the rows of `out` once for each column of the kernel. The images' rows stop at `ends`."""
    (outputs, size), middle = out.shape, across.kernel // 2

    def part(column: int, start: int, length: int) -> Tensor:
        return parts.as_strided((outputs, length), (size, 1), column * outputs * size + start)

    if bias is None:
        out.copy_(part(middle, 0, size))
    else:
        torch.add(part(middle, 0, size), bias.unsqueeze(1), out=out)
    for away in range(1, middle + 1):
        shift = away * across.dilation
        if (length := size - shift) <= 0:
            break
        # These pixels lie in another row than the one that comes `shift` after them.
        apart = (ends[:, None] - np.arange(1, shift + 1)).ravel()
        strays = torch.from_numpy(apart[(apart >= 0) & (apart < length)])
        out.narrow(1, 0, length).add_(part(middle + away, shift, length).index_fill_(1, strays, 0))
        out.narrow(1, shift, length).add_(part(middle - away, 0, length).index_fill_(1, strays, 0))
