"""New tensors of ragged sizes: `x.new_zeros(x.shape)`, `torch.ones((b, h, w))`, `token.expand(...)`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import count_items, cut, per_item, runs_along, sizes_given
from ..batch import Ragged, from_dense, wrap
from ..dispatch import TorchOp, handles
from ..sizes import RaggedSize, private, product, total
from ..storage import Loose, Packed, tail_of
from .views import expand

_FILLED_ALIKE = (torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn)


def _is_ragged(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, RaggedSize) for size in sizes)


def _create(make: TorchOp, sizes: Sequence[Any]) -> Any:
    """`make(shape)` for ragged sizes. A first size that is the number of items is taken to be the batch."""
    if not _is_ragged(sizes):
        return make(tuple(sizes))
    n = count_items(make, sizes)
    dims = [private(size) for size in sizes]
    batch = 0 if dims[0] == n else None
    if batch == 0:
        dims[0] = 1
    rows = tuple(dim for dim, size in enumerate(dims) if dim == batch or isinstance(size, tuple))
    shape = (total(product(dims[dim] for dim in rows), n), *(dims[dim] for dim in tail_of(len(dims), rows)))
    return wrap(Packed(make(shape), n, tuple(dims), rows), batch)


@handles(*_FILLED_ALIKE)
def _factory(func: TorchOp, *sizes: Any, size: Any = None, **options: Any) -> Any:
    return _create(lambda shape: func(shape, **options), sizes_given(sizes) if size is None else size)


@handles(torch.full)
def _full(func: TorchOp, size: Any, fill_value: Any, **options: Any) -> Any:
    if isinstance(fill_value, Ragged | RaggedSize):
        return NotImplemented
    return _create(lambda shape: func(shape, fill_value, **options), size)


@handles(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty)
def _new(func: TorchOp, x: Any, *sizes: Any, size: Any = None, **options: Any) -> Any:
    return _factory(lambda shape: func(_specimen(x), shape, **options), *sizes, size=size)


@handles(Tensor.new_full)
def _new_full(func: TorchOp, x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return _full(lambda shape, value: func(_specimen(x), shape, value, **options), size, fill_value)


@handles(Tensor.new_tensor)
def _new_tensor(func: TorchOp, x: Any, data: Any, **options: Any) -> Any:
    return func(_specimen(x), data, **options) if isinstance(x, Ragged) and x is not data else NotImplemented


def _specimen(x: Any) -> Any:
    return x._data.tensors[0] if isinstance(x, Ragged) else x


@handles(Tensor.expand, Tensor.broadcast_to, torch.broadcast_to)
def _expand(func: TorchOp, x: Any, *given: Any, size: Any = None) -> Any:
    sizes = list(sizes_given(given) if size is None else size)
    if isinstance(x, Ragged) and x._batch is not None:
        return expand(x, sizes)
    n = count_items(func, (x, sizes))
    x = x[(None,) * (len(sizes) - x.dim())]
    if private(sizes[0]) != n and not (private(sizes[0]) == -1 and private(x.shape[0]) == n):
        return NotImplemented
    return _expand_along(x, sizes, from_dense(torch.empty(n), 0, n), 0)


@handles(Tensor.expand_as)
def _expand_as(func: TorchOp, x: Any, other: Any) -> Any:
    if isinstance(x, Ragged) and x._batch is not None:
        return expand(x, other.shape)
    if not isinstance(other, Ragged) or other._batch is None or x.dim() > other.dim():
        return NotImplemented
    return _expand_along(x[(None,) * (other.dim() - x.dim())], other.shape, other, other._batch)


def _expand_along(x: Any, sizes: Sequence[Any], batch: Ragged, dim: int) -> Any:
    """Expand something that has no batch dimension, so that `dim` becomes that of `batch`."""
    if runs_along(x, dim, batch):
        return expand(cut(x, dim, batch), sizes)
    assert batch._batch is not None
    if private(x.shape[dim]) != 1 or batch._data.dims[batch._batch] != 1:
        return NotImplemented
    if isinstance(x, Ragged) and isinstance(x._data, Packed):
        rows = (dim, *x._rows(keep=[dim]))
        return expand(x._view(Packed(x._data.pack(rows), x._data.n, x._data.dims, rows), dim), sizes)
    return expand(wrap(Loose(per_item(x, batch._data.n)), dim), sizes)
