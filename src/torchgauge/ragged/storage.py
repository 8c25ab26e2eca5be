"""The two ways in which a batch holds its items.

Both hold one *slice* per item: the tensor that the per-item loop would have at this point of the model,
batch dimension and all. Neither knows which dimension that is.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchgauge._torch.ragged import write_count

from .pieces import split, unbind
from .sizes import Dim, dim_of, dims_of, each, product, total

Rows = tuple[int, ...]

FEW_CHANNELS = 8
"""Rows of fewer channels do not fill a CPU's vector, and kernels take several times as long on them."""

CPU_VECTOR = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""The float32 values in one of the CPU's vectors."""

FEW_CLASSES = CPU_VECTOR
"""A CPU's softmax takes over ten times as long on shorter rows, which do not fill a vector, as on planes."""

PLANE = 512
"""From this many pixels an image, few channels are stored and run plane by plane, as in the loop."""


@functools.cache
def tail_of(rank: int, rows: Rows) -> tuple[int, ...]:
    """The dimensions that are not flattened into rows."""
    return tuple(dim for dim in range(rank) if dim not in rows)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def memory_of(tensor: Tensor) -> int:
    """A number that is the same for a tensor and for all of its aliases, while one of them lives."""
    return id(tensor.untyped_storage())


def is_planar(values: Tensor) -> bool:
    """Whether rows by channels lie channel by channel, as a single channel does."""
    return values.dim() == 2 and values.stride(0) == 1 <= values.stride(1) and values.is_cpu


def _pack_slices(slices: Sequence[Tensor], dims: tuple[Dim, ...], rows: Rows) -> Tensor:
    tail = tail_of(len(dims), rows)
    sizes = [slices[0].shape[dim] for dim in tail]
    counts = each(product(dims[dim] for dim in rows), len(slices))
    order = (*rows, *tail)
    narrow = len(tail) == 1 and 1 < sizes[0] < FEW_CHANNELS and tail[0] < max(rows, default=0)
    if narrow and slices[0].is_cpu and sum(counts) >= PLANE * len(slices):
        return torch.cat([part.permute(*tail, *rows).flatten(1) for part in slices], 1).T
    if order != tuple(range(len(dims))):
        slices = [part.permute(order) for part in slices]
    return torch.cat([part.reshape(count, *sizes) for part, count in zip(slices, counts, strict=True)])


class Packed:
    """All slices in one tensor, `values`, of shape (rows of all items, *other dimensions).

    The dimensions `rows` of each slice, which include every ragged one, are flattened in that order. A batch
    of images is thus (pixels, channels), and a transpose only changes the labels.
    """

    __slots__ = ("_counts", "_offsets", "dims", "n", "rows", "values")

    def __init__(self, values: Tensor, n: int, dims: tuple[Dim, ...], rows: Rows) -> None:
        self.values = values
        self.n = n
        self.dims = dims
        self.rows = rows
        self._counts: tuple[int, ...] | None = None
        self._offsets: list[int] | None = None

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.values,)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of rows of each item."""
        if self._counts is None:
            self._counts = each(product(self.dims[dim] for dim in self.rows), self.n)
        return self._counts

    @property
    def offsets(self) -> list[int]:
        """The first row of each item, and the end."""
        if self._offsets is None:
            self._offsets = [0, *itertools.accumulate(self.counts)]
        return self._offsets

    def holding(self, tensors: Sequence[Tensor]) -> "Packed":
        """The same arrangement of other tensors."""
        other = Packed(tensors[0], self.n, self.dims, self.rows)
        other._counts, other._offsets = self._counts, self._offsets
        return other

    def slices(self, writable: bool = False) -> Sequence[Tensor]:
        """A view of each item. Those of `split` have the cheaper backward, but autograd bars writing them."""
        counts = self.counts
        if writable:
            return self._shaped([self.values[start:end] for start, end in itertools.pairwise(self.offsets)])
        if self.rows == (0, 1) and self.dims[0] == 1:
            return split(self.values.unsqueeze(0), counts, 1)
        if self.rows == (0, *range(2, len(self.dims))) and self.dims[0] == 1 and is_planar(self.values):
            shapes = zip(*(each(size, self.n) for size in self.dims), strict=True)
            return list(map(Tensor.view, split(self.values.T, counts, 1), shapes))
        return self._shaped(split(self.values, counts))

    def items(self) -> Sequence[Tensor]:
        """The slices without their first dimension, which must have size 1."""
        if self.rows == (0, 1):
            return split(self.values, self.counts)
        if self.rows == (0,):
            return unbind(self.values)
        rows = tuple(dim - 1 for dim in self.rows if dim)
        values = self.values if 0 in self.rows else self.values.squeeze(1)
        return Packed(values, self.n, self.dims[1:], rows).slices()

    def item(self, item: int) -> Tensor:
        """One slice without its first dimension, which must have size 1. It can be written to."""
        rows = self.values[self.offsets[item] : self.offsets[item + 1]]
        if self.rows == (0, 1):
            return rows
        order = (*self.rows, *tail_of(len(self.dims), self.rows))
        sizes = [size if isinstance(size, int) else size[item] for size in map(self.dims.__getitem__, order)]
        return rows.view(sizes).permute(inverse(order))[0]

    def subset(self, start: int, stop: int) -> "Packed":
        """A view of some neighbouring items."""
        return self._part(self.values[self.offsets[start] : self.offsets[stop]], start, stop)

    def subsets(self, bounds: Sequence[int]) -> Sequence["Packed"]:
        """Views of the runs of items between these bounds, which start at 0 and end at `n`."""
        runs = list(itertools.pairwise(bounds))
        parts = split(self.values, [self.offsets[stop] - self.offsets[start] for start, stop in runs])
        return [self._part(part, *run) for part, run in zip(parts, runs, strict=True)]

    def _part(self, values: Tensor, start: int, stop: int) -> "Packed":
        dims = tuple(dim_of(dim[start:stop]) if isinstance(dim, tuple) else dim for dim in self.dims)
        return Packed(values, stop - start, dims, self.rows)

    def _shaped(self, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(self.rows) == 1 and self.rows[0] == 0:
            return pieces
        order = (*self.rows, *tail_of(len(self.dims), self.rows))
        if not order:
            return [piece.view(()) for piece in pieces]
        shapes = zip(*(each(self.dims[dim], self.n) for dim in order), strict=True)
        pieces = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        back = inverse(order)
        return pieces if back == sorted(back) else [piece.permute(back) for piece in pieces]

    def pack(self, rows: Rows) -> Tensor:
        """The values with other dimensions as rows: a view where strides allow, else a copy."""
        if rows == self.rows:
            return self.values
        way = _repacking(self.n, self.dims, self.rows, rows)
        if way is None:
            return _pack_slices(self.slices(), self.dims, rows)
        unfolded, order, shape = way
        return (self.values.view(unfolded).permute(order) if order else self.values).reshape(shape)


@functools.lru_cache(maxsize=256)
def _repacking(n: int, dims: tuple[Dim, ...], was: Rows, rows: Rows) -> tuple[tuple[int, ...], ...] | None:
    """A shape to view the values as, an order if it changes, and the new shape; None if items must move."""
    old = [dim for dim in was if dims[dim] != 1]
    new = [dim for dim in rows if dims[dim] != 1]
    while old and new and old[0] == new[0]:
        del old[0], new[0]
    if any(isinstance(dims[dim], tuple) for dim in old):
        return None
    # What is left to rearrange has one size for all items, so it can be done for all at once.
    size: dict[int, int] = {dim: k for dim, k in enumerate(dims) if isinstance(k, int)}
    before = old + [dim for dim in tail_of(len(dims), was) if dims[dim] != 1]
    tail = tail_of(len(dims), rows)
    after = new + [dim for dim in tail if dims[dim] != 1]
    shared = total(product(dims[dim] for dim in was if dim not in old), n)
    order = () if before == after else (0, *(1 + before.index(dim) for dim in after))
    count = total(product(dims[dim] for dim in rows), n)
    return (shared, *(size[dim] for dim in before)), order, (count, *(size[dim] for dim in tail))


class Loose:
    """A tensor per item, as operations that ran item by item leave them. Packing it makes a copy."""

    __slots__ = ("_dims", "_tensors", "_writable", "_writes", "bare", "n", "rederive")

    def __init__(
        self,
        tensors: Sequence[Tensor],
        dims: tuple[Dim, ...] | None = None,
        *,
        bare: bool = False,
        rederive: Callable[[bool], Sequence[Tensor]] | None = None,
    ) -> None:
        """`bare` tensors lack a leading dimension of size 1. `rederive` makes views anew, maybe writable."""
        self._tensors = tensors
        # Views outside autograd only enter it by a write to all of them, which the first one shows.
        self._writes = (
            list(map(write_count, tensors if tensors[0].requires_grad else tensors[:1])) if rederive else []
        )
        self._writable: Sequence[Tensor] | None = None
        self.n = len(tensors)
        self.bare = bare
        self.rederive = rederive
        self._dims = dims

    @property
    def tensors(self) -> Sequence[Tensor]:
        # Autograd also bars reading the views of `split` once their base has been written to.
        if self.rederive is not None and self._tensors[0].requires_grad:
            writes = list(map(write_count, self._tensors))
            if writes[: len(self._writes)] != self._writes:
                with torch.enable_grad():
                    self._tensors, self._writes = self.rederive(False), writes
        return self._tensors

    @property
    def dims(self) -> tuple[Dim, ...]:
        if self._dims is None:
            self._dims = (1,) * self.bare + dims_of([tensor.shape for tensor in self._tensors])
        return self._dims

    def holding(self, tensors: Sequence[Tensor]) -> "Loose":
        """The same arrangement of other tensors."""
        return Loose(tensors, self._dims, bare=self.bare)

    def slices(self, writable: bool = False) -> Sequence[Tensor]:
        if writable and self.rederive is not None:
            if self._writable is None:
                with torch.enable_grad():
                    self._writable = self.rederive(True)
            return self._writable
        return [tensor.unsqueeze(0) for tensor in self.tensors] if self.bare else self.tensors

    def items(self) -> Sequence[Tensor]:
        """The slices without their first dimension, which must have size 1."""
        return self.tensors if self.bare else [tensor.squeeze(0) for tensor in self.tensors]

    def subset(self, start: int, stop: int) -> "Loose":
        """A view of some neighbouring items."""
        rederive = self.rederive and (lambda writable: self.slices(writable)[start:stop])
        return Loose(self.tensors[start:stop], bare=self.bare, rederive=rederive)

    def subsets(self, bounds: Sequence[int]) -> Sequence["Loose"]:
        """Views of the runs of items between these bounds."""
        return [self.subset(start, stop) for start, stop in itertools.pairwise(bounds)]

    def pack(self, rows: Rows) -> Tensor:
        dims = self.dims
        if not self.bare:
            if rows == (0, 1) and dims[0] == 1:
                return torch.cat(list(self.tensors), 1).squeeze(0)
            return _pack_slices(self.tensors, dims, rows)
        if rows == (0, 1):
            return torch.cat(list(self.tensors))
        if rows == (0,):
            return torch.stack(list(self.tensors))
        values = _pack_slices(self.tensors, dims[1:], tuple(dim - 1 for dim in rows if dim))
        return values if 0 in rows else values.unsqueeze(1)


Storage = Packed | Loose
