"""Views that move, add, drop or broadcast dimensions. On packed values most of them only change labels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import normalized, per_item, sizes_given
from ..batch import Ragged, from_rows
from ..dispatch import TorchOp, handles, name_of
from ..errors import RaggedError
from ..fallback import across
from ..sizes import Dim, private
from ..storage import Loose, Packed, Rows, tail_of


def spellings(*names: str) -> list[TorchOp]:
    """The function and the method of each name, without the in-place forms."""
    return [getattr(space, name) for name in names for space in (torch, Tensor) if hasattr(space, name)]


def view_each(x: Ragged, view: Callable[..., Tensor], batch: int | None, *args: Any) -> Ragged:
    """`view(slice, *args)` for each item, with ragged sizes in `args` resolved."""
    data = x._data
    columns = per_item(args, data.n)

    def derive(writable: bool) -> list[Tensor]:
        return [view(part, *own) for part, own in zip(data.slices(writable), columns, strict=True)]

    views = Loose(derive(False), rederive=derive if torch.is_grad_enabled() else None)
    return x._view(views, batch, view, *args)


@handles(*spellings("permute"))
def permute(func: TorchOp, x: Ragged, *order: Any, dims: Sequence[int] | None = None) -> Ragged:
    rank = x.dim()
    order = tuple(normalized(dim, rank) for dim in (sizes_given(order) if dims is None else dims))
    if sorted(order) != list(range(rank)):
        raise RaggedError(f"permute: {order} is not an order of the {rank} dimensions of {x.shape}")
    return _permuted(x, order)


def _permuted(x: Ragged, order: tuple[int, ...]) -> Ragged:
    batch = None if x._batch is None else order.index(x._batch)
    data = x._data
    if not isinstance(data, Packed):
        return view_each(x, Tensor.permute, batch, order)
    rows, of_values = _moves(order, data.rows)
    # Even if nothing moves this is a new tensor, since `requires_grad_` of a view must not reach its base.
    values = data.values.permute(of_values)
    sizes = tuple([data.dims[dim] for dim in order])
    return x._view(Packed(values, data.n, sizes, rows), batch, Tensor.permute, order)


@functools.cache
def _moves(order: tuple[int, ...], rows: Rows) -> tuple[Rows, tuple[int, ...]]:
    """Where a permutation takes the row dimensions, and what it is for the packed values."""
    tail = tail_of(len(order), rows)
    return tuple(map(order.index, rows)), (0, *[1 + tail.index(dim) for dim in order if dim in tail])


@handles(*spellings("transpose", "swapaxes", "swapdims"))
def _transpose(func: TorchOp, x: Ragged, dim0: int, dim1: int) -> Ragged:
    order = list(range(len(x._data.dims)))
    first, second = normalized(dim0, len(order)), normalized(dim1, len(order))
    order[first], order[second] = second, first
    return _permuted(x, tuple(order))


@handles(*spellings("t"))
def _t(func: TorchOp, x: Ragged) -> Any:
    return _transpose(func, x, 0, -1) if 0 < x.dim() <= 2 else NotImplemented


@handles(*spellings("movedim", "moveaxis"))
def _movedim(func: TorchOp, x: Ragged, source: Any, destination: Any) -> Ragged:
    # A tensor whose sizes are its dimensions' numbers shows the new order, and torch checks the arguments.
    return permute(func, x, torch.empty(()).expand(tuple(range(x.dim()))).movedim(source, destination).shape)


@handles(*spellings("unsqueeze"))
def unsqueeze(func: TorchOp, x: Ragged, dim: int) -> Ragged:
    dim = normalized(dim, x.dim() + 1)
    batch = None if x._batch is None else x._batch + (dim <= x._batch)
    data = x._data
    if not isinstance(data, Packed):
        return view_each(x, Tensor.unsqueeze, batch, dim)
    values = data.values.unsqueeze(1 + len(tail_of(dim, data.rows)))
    rows = tuple(row + (dim <= row) for row in data.rows)
    dims = (*data.dims[:dim], 1, *data.dims[dim:])
    return x._view(Packed(values, data.n, dims, rows), batch, x._placement and Tensor.unsqueeze, dim)


@handles(*spellings("squeeze"))
def squeeze(func: TorchOp, x: Ragged, *given: Any, dim: Any = None) -> Any:
    data = x._data
    if given or dim is not None:
        dims = [normalized(one, x.dim()) for one in sizes_given(given or (dim,))]
    else:
        dims = [one for one in range(x.dim()) if one != x._batch]
    if x._batch in dims:
        return across(func, (x, tuple(dims)), {})
    for one in dims:
        if isinstance(size := data.dims[one], tuple) and 1 in size:
            raise RaggedError(
                f"squeeze would drop dimension {one} of item {size.index(1)}, and not of all items"
            )
    dims = [one for one in dims if data.dims[one] == 1]
    batch = None if x._batch is None else x._batch - sum(one < x._batch for one in dims)
    if not isinstance(data, Packed):
        return view_each(x, Tensor.squeeze, batch, tuple(dims))
    tail = tail_of(x.dim(), data.rows)
    values = data.values.squeeze(tuple(1 + tail.index(one) for one in dims if one in tail))
    out = from_rows(values, x, x._rows(keep=dims), dims)
    return x._view(out._data, batch, x._placement and Tensor.squeeze, tuple(dims))


@handles(Tensor.unsqueeze_, Tensor.squeeze_, Tensor.transpose_, Tensor.t_, Tensor.swapaxes_, Tensor.swapdims_)
def _relabel_in_place(func: TorchOp, x: Ragged, *args: Any, **kwargs: Any) -> Ragged:
    view = getattr(x, name_of(func)[:-1])(*args, **kwargs)
    if not isinstance(view, Ragged):
        raise RaggedError(f"{name_of(func)} cannot drop the batch dimension in place")
    x._data, x._batch, x._placement = view._data, view._batch, view._placement
    return x


def expand(x: Ragged, sizes: Sequence[Any]) -> Any:
    """`Tensor.expand` of a batch."""
    while x.dim() < len(sizes):
        x = unsqueeze(Tensor.unsqueeze, x, 0)
    if x.dim() != len(sizes) or x._batch is None:
        return NotImplemented
    data = x._data
    wanted: list[Dim] = [
        own if size == -1 else size for size, own in zip(map(private, sizes), data.dims, strict=True)
    ]
    if private(sizes[x._batch]) not in (-1, private(x.shape[x._batch])):
        return across(Tensor.expand, (x, sizes), {})
    wanted[x._batch] = data.dims[x._batch]
    changed = [dim for dim, size in enumerate(wanted) if size != data.dims[dim]]
    own = tuple([-1 if dim == x._batch else size for dim, size in enumerate(sizes)])
    if isinstance(data, Packed) and all(
        data.dims[dim] == 1 and isinstance(wanted[dim], int) for dim in changed
    ):
        rows = x._rows(keep=changed)
        tail: list[Any] = [wanted[dim] for dim in tail_of(x.dim(), rows)]
        expanded = Packed(data.pack(rows).expand(-1, *tail), data.n, tuple(wanted), rows)
        return x._view(expanded, x._batch, Tensor.expand, own)
    return view_each(x, Tensor.expand, x._batch, own)


@handles(*spellings("repeat", "tile"))
def _repeat(func: TorchOp, x: Any, *repeats: Any) -> Any:
    """Tiling the batch dimension interleaves the items, which a trial on copies of one item cannot notice."""
    given = sizes_given(repeats)
    if isinstance(x, Ragged) and x._batch is not None:
        position = x._batch - x.dim()
        if -position <= len(given) and private(given[position]) != 1:
            return across(func, (x, *repeats), {})
    return NotImplemented
