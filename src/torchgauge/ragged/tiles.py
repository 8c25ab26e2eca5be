"""Convolution and pooling on a GPU, on tiles whose shape depends on the layer alone.

cuDNN makes a plan for each shape that it has not seen, and buckets that follow the items bring new ones with
every batch. So each item's result is cut into tiles of one size, the input of each tile is gathered with the
border that it needs, and the operator runs on a fixed number of tiles at a time, with no padding of its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batch import Ragged, wrap
from .planning import LAUNCH_S, seconds
from .sizes import Dim, each
from .storage import Packed, inverse
from .uploads import kept, upload

LAUNCHES = 5
"""Gathering, filling the borders, the operator, joining, and gathering again."""

# The side of a tile's input, by rank, from 1, 32 and 256 channels on. With few channels the time is in
# copies, which small tiles repeat at their borders. With many it is in arithmetic, which large tiles waste.
_SIDES = {1: (256, 64, 16), 2: (32, 8, 4), 3: (8, 4, 4)}
_MOST_WIDENING = 8
_MOST_TILES = 1 << 15  # Some kernels put the batch in a dimension of their grid that ends at 65,535.


class WindowAxis(NamedTuple):
    """How a window moves along one dimension."""

    kernel: int
    stride: int
    padding: int  # Before the first element.
    dilation: int

    @property
    def border(self) -> int:
        return max(self.dilation * (self.kernel - 1) + 1 - self.stride, 0)

    @property
    def stride_in_tile(self) -> int:
        """What a kernel of 1 would skip is not gathered."""
        return self.stride if self.kernel > 1 else 1

    def reads(self, side: int) -> np.ndarray:
        """The positions that the first `side` results need."""
        span = (side - 1) * self.stride + self.dilation * (self.kernel - 1) + 1
        return np.arange(0, span, self.stride // self.stride_in_tile) - self.padding


class _TileMap(NamedTuple):
    sources: Tensor  # For each position of each tile, a packed row of the input,
    outside: Tensor | None  # and whether it lies past its item's edge.
    back: Tensor  # For each packed row of the result, its place in the tiles' results.


@functools.cache
def sides_for(axes: tuple[WindowAxis, ...], channels: int) -> tuple[int, ...] | None:
    """The size of a tile's result; None for windows so wide that tiles would be mostly border."""
    usual = _SIDES[len(axes)][(channels >= 32) + (channels >= 256)]
    if any(axis.border > _MOST_WIDENING * usual for axis in axes):
        return None
    return tuple(-(-max(usual, axis.border) // axis.stride) for axis in axes)


def by_tile(
    op: Callable[[Tensor, list[int]], Tensor],
    x: Ragged,
    axes: tuple[WindowAxis, ...],
    sides: tuple[int, ...],
    sizes: Sequence[Dim],
    cell_s: float,
    fill: float,
) -> Ragged:
    """Run `op(tiles, stride)`, which takes `cell_s` per position of its result. `sizes` are the result's."""
    data, rank = x._data, len(axes)
    rows = (0, *range(2, 2 + rank))
    values = data.pack(rows)
    device, channels = values.device, values.shape[1]
    spans = [len(axis.reads(side)) for axis, side in zip(axes, sides, strict=True)]
    tile_s = math.prod(sides) * cell_s + seconds(device, copied=3 * channels * math.prod(spans))
    # Enough for a call to outlast its launch, so the spare tiles of the last call cost about one launch.
    count = min(1 << max(round(math.log2(2 * LAUNCH_S / tile_s)), 0), _MOST_TILES)
    found = kept(_tile_map, device, data.n, data.dims[2:], tuple(sizes), axes, sides, count)
    tiles = values.index_select(0, found.sources)
    if found.outside is not None:
        tiles.masked_fill_(found.outside, fill)
    order, strides = (*rows, 1), [axis.stride_in_tile for axis in axes]
    blocks = tiles.view(-1, *spans, channels).split(count)
    outs = [op(block.permute(inverse(order)), strides).permute(order).flatten(0, rank) for block in blocks]
    del tiles, blocks
    out = (torch.cat(outs) if len(outs) > 1 else outs[0]).index_select(0, found.back)
    return wrap(Packed(out, data.n, (1, out.shape[1], *sizes), rows), 0)


def _tile_map(
    device: torch.device,
    n: int,
    inputs: tuple[Dim, ...],
    outputs: tuple[Dim, ...],
    axes: tuple[WindowAxis, ...],
    sides: tuple[int, ...],
    count: int,
) -> _TileMap:
    """The host works per tile and side. Only the device goes through the pixels."""
    before, after = (np.array([each(size, n) for size in sizes]) for sizes in (inputs, outputs))
    grids = -(-after // np.array(sides)[:, None])
    numbers = grids.prod(0)
    real, results = int(numbers.sum()), int(after.prod(0).sum())
    tile = np.arange(-(-real // count) * count) % real  # Spare tiles repeat real ones, and are dropped.
    item = np.repeat(np.arange(n), numbers)[tile]
    within = tile - _starts(numbers)[item]
    sources, outside, targets = [], [], []
    for at, (axis, side) in enumerate(zip(axes, sides, strict=True)):
        first = (within // grids[at + 1 :].prod(0)[item] % grids[at, item] * side)[:, None]
        reads, writes = first * axis.stride + axis.reads(side), first[:real] + np.arange(side)
        inside = reads.clip(0, before[at, item, None] - 1)
        sources.append(inside * before[at + 1 :].prod(0)[item, None])
        outside.append(inside != reads)
        steps = after[at + 1 :].prod(0)[item[:real], None]
        targets.append(np.where(writes < after[at, item[:real], None], writes * steps, results))
    sources[0] += _starts(before.prod(0))[item, None]
    targets[0] += _starts(after.prod(0))[item[:real], None]
    places = _outer(torch.add, targets, device).clamp_(max=results)  # Past an edge: one spare row.
    back = places.new_empty(results + 1).scatter_(0, places, torch.arange(len(places), device=device))
    reads_border = any(axis.kernel > 1 or axis.padding for axis in axes)
    hidden = _outer(torch.logical_or, outside, device)[:, None] if reads_border else None
    return _TileMap(_outer(torch.add, sources, device), hidden, back[:results])


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _outer(join: Callable[..., Tensor], parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """From a (tiles, side) for each axis, a value for each position of each tile."""
    out = upload(parts[0], device)
    for part in parts[1:]:
        out = join(out.unsqueeze(2), upload(part, device).unsqueeze(1)).flatten(1)
    return out.flatten()
