"""Running a dense operator on buckets of items of similar size, each padded to its largest item."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batch import Ragged, from_dense, wrap
from .planning import Buckets, is_accelerator
from .sizes import Dim, each
from .storage import Loose, Packed, inverse, tail_of
from .uploads import upload

# Copying an item by itself costs about 5 microseconds on any device. Items of few rows move by row index
# instead, which on the way back takes one more pass over them.
_INDEXED_ROWS = 256
_INDEXED_ELEMENTS = 16_384
_INDEXED_ROWS_ELSEWHERE = 16_384


class _RowMap(NamedTuple):
    sources: Sequence[Tensor]  # Per bucket, the packed row for each of its rows,
    holes: Sequence[Tensor]  # and the padding among them.
    back: Tensor  # For each packed row, its place in the buckets put end to end.


class BucketLayout:
    """Where each packed row lies in the padded buckets. `spread` and `collect` are each other's adjoints."""

    def __init__(
        self, sizes: tuple[Dim, ...], buckets: Buckets, extents: tuple[tuple[int, ...], ...]
    ) -> None:
        self.groups = groups = buckets.groups
        self.slots = buckets.slots or tuple(map(len, groups))
        n = sum(map(len, groups))
        self.extents = extents
        self.shapes = list(zip(*(each(size, n) for size in sizes), strict=True)) if sizes else [()] * n
        self.offsets = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        self._exact = [
            len(group) == slots and all(self.shapes[item] == extent for item in group)
            for group, slots, extent in zip(groups, self.slots, extents, strict=True)
        ]
        self._biases: dict[tuple[torch.device, torch.dtype], list[Tensor | None]] = {}
        self._indices: dict[torch.device, _RowMap] = {}

    def spread(self, values: Tensor, fill: float | None) -> Iterator[Tensor]:
        """Packed rows to one tensor (items, *extents, *tail) per bucket, each made when it is asked for.

        With no `fill`, padding holds zeros or other rows of the same item, whichever is cheaper.
        """
        tail = values.shape[1:]
        indexed = self._has_few_rows(values.device)
        if indexed:
            values = values.contiguous()
        for bucket, (group, extent) in enumerate(zip(self.groups, self.extents, strict=True)):
            shape = (self.slots[bucket], *extent, *tail)
            exact = self._exact[bucket]
            if exact and len(group) == 1:
                yield self._item(values, group[0]).unsqueeze(0)
            elif indexed:
                index = self._index(values.device)
                rows = values.index_select(0, index.sources[bucket])
                if not exact and fill is not None:
                    rows.index_fill_(0, index.holes[bucket], fill)
                yield rows.view(shape)
            else:
                block = values.new_empty(shape) if exact else values.new_full(shape, fill or 0)
                for slot, item in enumerate(group):
                    self._corner(block, slot, item).copy_(self._item(values, item))
                yield block

    def collect(self, blocks: list[Tensor]) -> Tensor:
        """The real rows of the buckets, packed. This may empty the list, to free them early."""
        tail = blocks[0].shape[1 + len(self.extents[0]) :]
        device = blocks[0].device
        elements = self.offsets[-1] * math.prod(tail) / len(self.shapes)
        if self._has_few_rows(device) and (elements <= _INDEXED_ELEMENTS or is_accelerator(device)):
            blocks[:] = [block.flatten(0, len(self.extents[0])) for block in blocks]
            joined = torch.cat(blocks) if len(blocks) > 1 else blocks[0].contiguous()
            blocks.clear()
            return joined.index_select(0, self._index(device).back)
        values = blocks[0].new_empty((self.offsets[-1], *tail))
        for group, block in zip(self.groups, blocks, strict=True):
            for slot, item in enumerate(group):
                self._item(values, item).copy_(self._corner(block, slot, item))
        return values

    def bias(self, bucket: int, like: Tensor) -> Tensor | None:
        """For rows of one dimension, (slots, 1, 1, extent): -inf for an item's padding, and else 0."""
        key = (like.device, like.dtype)
        biases = self._biases.get(key)
        if biases is None:
            hidden = [~mask for mask in self._masks]
            for one, group in zip(hidden, self.groups, strict=True):
                one[len(group) :] = False  # A spare slot with nothing to attend to would give NaN.
            with torch.inference_mode(False):  # Autograd may have to save these for a later call.
                whole = upload(np.where(np.concatenate(hidden, None), -np.inf, 0), *key)
                parts = whole.split_with_sizes([one.size for one in hidden])
                if is_accelerator(like.device):  # The efficient kernel reads a bias 16 bytes at a time.
                    parts = tuple(part.clone() if part.storage_offset() % 8 else part for part in parts)
                biases = [
                    part.view(len(one), 1, 1, -1) if one.any() else None
                    for part, one in zip(parts, hidden, strict=True)
                ]
            if type(like) is Tensor:
                self._biases[key] = biases
        return biases[bucket]

    def _item(self, values: Tensor, item: int) -> Tensor:
        rows = values[self.offsets[item] : self.offsets[item + 1]]
        return rows.view((*self.shapes[item], *values.shape[1:]))

    def _corner(self, block: Tensor, slot: int, item: int) -> Tensor:
        corner: list[int | slice] = [slot, *(slice(size) for size in self.shapes[item])]
        return block[tuple(corner)]

    def _has_few_rows(self, device: torch.device) -> bool:
        rows = self.offsets[-1] / len(self.shapes)
        return 0 < rows <= (_INDEXED_ROWS_ELSEWHERE if is_accelerator(device) else _INDEXED_ROWS)

    @functools.cached_property
    def _masks(self) -> list[np.ndarray]:
        masks = []
        for group, slots, extent in zip(self.groups, self.slots, self.extents, strict=True):
            sizes = np.array(
                [self.shapes[item] for item in group] + [[0] * len(extent)] * (slots - len(group))
            )
            mask = np.arange(slots) < len(group)
            for axis, length in enumerate(extent):
                inside = np.arange(length) < sizes[:, axis, None]
                mask = mask[..., None] & inside.reshape(slots, *[1] * axis, length)
            masks.append(mask)
        return masks

    def _index(self, device: torch.device) -> _RowMap:
        if device in self._indices:
            return self._indices[device]
        order = np.concatenate(self.groups)
        offsets = np.array(self.offsets)
        counts = np.diff(offsets)[order]
        rows = np.repeat(offsets[order] - (np.cumsum(counts) - counts), counts) + np.arange(offsets[-1])
        real = np.concatenate([mask.ravel() for mask in self._masks])
        source = rows[np.cumsum(real) - 1]  # Padding repeats the last real row before it.
        back = np.empty(len(rows), dtype=np.int64)
        back[rows] = np.flatnonzero(real)
        holes = [np.flatnonzero(~mask) for mask in self._masks]
        lengths = [len(back), *(mask.size for mask in self._masks), *map(len, holes)]
        with torch.inference_mode(False):  # Autograd may have to save these for a later call.
            parts = upload(np.concatenate([back, source, *holes]), device).split_with_sizes(lengths)
        index = _RowMap(parts[1 : 1 + len(holes)], parts[1 + len(holes) :], parts[0])
        if type(index.back) is Tensor:  # A fake tensor must not outlive its mode.
            self._indices[device] = index
        return index


_tiling = functools.lru_cache(maxsize=256)(BucketLayout)


@functools.lru_cache(maxsize=256)
def tiling(sizes: tuple[Dim, ...], buckets: Buckets) -> BucketLayout:
    """The places of rows of these sizes."""
    return _tiling(
        sizes, buckets, tuple(tuple(buckets.side(size, group) for size in sizes) for group in buckets.groups)
    )


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: BucketLayout, fill: float | None, values: Tensor) -> tuple[Tensor, ...]:
        ctx.tiles = tiles
        return tuple(tiles.spread(values, fill))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _collect(ctx.tiles, list(grads))


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: BucketLayout, *blocks: Tensor) -> Tensor:
        ctx.tiles = tiles
        return tiles.collect(list(blocks))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_spread(ctx.tiles, grads[0], 0)


def _spread(tiles: BucketLayout, values: Tensor, fill: float | None) -> Iterable[Tensor]:
    if values.requires_grad and torch.is_grad_enabled():
        return _Spread.apply(tiles, fill, values)
    return tiles.spread(values, fill)


def _collect(tiles: BucketLayout, blocks: list[Tensor]) -> Tensor:
    if blocks[0].requires_grad and torch.is_grad_enabled():
        return _Collect.apply(tiles, *blocks)
    return tiles.collect(blocks)


def by_bucket(
    op: Callable[..., Tensor | tuple[Tensor, ...]],
    operands: Sequence[Ragged],
    buckets: Buckets,
    results: Sequence[dict[int, Dim]],
    fill: float | None = 0,
) -> list[Ragged]:
    """Call `op(bucket, *padded operands)` for each group, and keep the real part of what it returns.

    The operands must be plain batches. `results` gives, for each tensor returned, the per-item sizes of the
    dimensions that become its rows, which must include the ragged ones. `bucket` is the group's position, or
    None where nothing is padded. `fill` is None if `op` hides the padding itself.
    """
    n = operands[0]._data.n
    if not any(operand.ragged_dims for operand in operands):
        return [from_dense(out, 0, n) for out in _several(op(None, *(x.to_dense() for x in operands)))]
    if buckets.is_loop:
        slices = zip(*(operand._data.slices() for operand in operands), strict=True)
        outputs = [_several(op(None, *parts)) for parts in slices]
        return [wrap(Loose(column), 0) for column in zip(*outputs, strict=True)]
    padded = zip(*(_padded(operand, buckets, fill) for operand in operands), strict=True)
    outputs = [_several(op(bucket, *blocks)) for bucket, blocks in enumerate(padded)]
    columns = list(map(list, zip(*outputs, strict=True)))
    del outputs  # So that each column is freed once it is joined.
    return [_real_part(column, buckets, sizes, n) for column, sizes in zip(columns, results, strict=True)]


def _several(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _padded(x: Ragged, buckets: Buckets, fill: float | None) -> Iterable[Tensor]:
    data = x._data
    rows = (0, *(dim for dim in x._rows() if dim))
    blocks = _spread(tiling(tuple(data.dims[dim] for dim in rows[1:]), buckets), data.pack(rows), fill)
    back = inverse((*rows, *tail_of(x.dim(), rows)))
    return blocks if back == sorted(back) else (block.permute(back) for block in blocks)


def _real_part(blocks: list[Tensor], buckets: Buckets, sizes: dict[int, Dim], n: int) -> Ragged:
    rows = (0, *sizes)
    order = [*rows, *tail_of(blocks[0].dim(), rows)]
    dims = (1, *(sizes.get(dim, blocks[0].shape[dim]) for dim in range(1, len(order))))
    if order != sorted(order):
        blocks[:] = [block.permute(order) for block in blocks]
    extents = tuple(tuple(block.shape[1 : len(rows)]) for block in blocks)
    return wrap(Packed(_collect(_tiling(tuple(sizes.values()), buckets, extents), blocks), n, dims, rows), 0)
