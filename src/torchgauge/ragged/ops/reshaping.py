"""`view`, `reshape` and their relatives.

Sizes are read as the caller meant them, for a whole batch: each item is reshaped as if the batch were `n`
copies of it, and the dimension in which the batch lands is then divided by `n`.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.ragged import view_base

from ..arguments import normalized, sizes_given
from ..batch import Ragged, from_dense, is_ordinary
from ..dispatch import Function, handles, name_of
from ..errors import RaggedError
from ..fallback import across
from ..sizes import Dim, RaggedSize, dim_of, each, has_empty, private, product, public, total, transform
from ..storage import Packed, Rows, inverse, tail_of
from .views import spellings, view_each


@handles(Tensor.view, *spellings("reshape"))
def reshape(func: Function, x: Any, *sizes: Any, shape: Any = None, size: Any = None) -> Any:
    sizes = tuple(shape or size or sizes_given(sizes))
    if not isinstance(x, Ragged) or not all(isinstance(one, int | RaggedSize) for one in sizes):
        return NotImplemented
    data = x._data
    copies = 1 if x._batch is None else data.n
    dims = _resolved(func, x, [private(one) for one in sizes], copies)
    batch = None
    if x._batch is not None:
        batch = (
            None if dims is None else _batch_place(data.dims[: x._batch], data.dims[x._batch], dims, copies)
        )
        if dims is None or batch is None:
            if x._is_dense() or dims is not None:
                return across(Tensor.reshape, (x, sizes), {})
        else:
            dims[batch] = transform(dims[batch], lambda whole: whole // copies)
    if dims is None:
        raise RaggedError(f"{name_of(func)}: the shape {list(sizes)} does not fit every item of {x.shape}")
    return _reshaped(func, x, tuple(dims), batch)


def _resolved(func: Function, x: Ragged, dims: list[Dim], copies: int) -> list[Dim] | None:
    """The sizes with -1 worked out; None if they do not fit."""
    n = x._data.n
    if any(isinstance(dim, tuple) and len(dim) != n for dim in dims):
        raise RaggedError(f"{name_of(func)} got the sizes of a batch with another number of items than {n}")
    elements = product([*x._data.dims, copies])
    if dims.count(-1) == 1:
        known = product(dim for dim in dims if dim != -1)
        pairs = list(zip(each(elements, n), each(known, n), strict=True))
        # An empty item may leave -1 open. It then follows the others.
        default = next((whole // part for whole, part in pairs if part), 0)
        dims[dims.index(-1)] = dim_of(whole // part if part else default for whole, part in pairs)
    negative = any(min(each(dim, 1)) < 0 for dim in dims)
    return None if negative or product(dims) != elements else dims


def _batch_place(before: Sequence[Dim], extent: Dim, dims: Sequence[Dim], n: int) -> int | None:
    """The new dimension that starts with the batch: it has as many elements before it, and `n` divides it."""
    outer = product(before)
    places = [
        place
        for place in range(len(dims))
        if product(dims[:place]) == outer and not any(size % n for size in each(dims[place], 1))
    ]
    if n == 1 and len(places) > 1:
        # One item's batch dimension looks like any other of size 1: keep its place, if that is one of them.
        return len(before) if len(before) in places and dims[len(before)] == extent else places[0]
    return places[0] if places else None


def _reshaped(func: Function, x: Ragged, dims: tuple[Dim, ...], batch: int | None) -> Ragged:
    data = x._data
    out: Ragged
    if isinstance(data, Packed) and (matched := _rows_after(data.n, data.dims, data.rows, dims, batch)):
        old_rows, rows = matched
        tail: list[Any] = [dims[dim] for dim in tail_of(len(dims), rows)]
        values = data.pack(old_rows)
        out = x._view(Packed(values.reshape(len(values), *tail), data.n, dims, rows), batch)
        copied = _storage(out._data.tensors[0]) != _storage(data.values)
    else:
        out = view_each(x, Tensor.reshape, batch, tuple(map(public, dims)))
        sources = set(map(_storage, data.tensors))
        copied = any(tensor.numel() and _storage(tensor) not in sources for tensor in out._data.tensors)
    if not copied and func is not Tensor.view and _loop_copies(x, dims):
        return out._holding([tensor.clone() for tensor in out._data.tensors])
    if x._order is not None and dims != data.dims:
        out._order = ()
    if copied:
        out._root = out._order = None
        if not isinstance(out._data, Packed):
            out._data.rederive = None
        # In the loop this would share memory: for certain after `view`, and as a rule after `reshape` of
        # something that is no view itself. Writing to either one is refused while the other lives.
        if func is Tensor.view or x._root is None:
            root = x if x._root is None else x._root
            out._twins = (weakref.ref(root),)
            root._twins = (*(twin for twin in root._twins if twin() is not None), weakref.ref(out))
    return out


def _loop_copies(x: Ragged, dims: tuple[Dim, ...]) -> bool:
    """Whether reshaping a permuted view makes a copy in the loop, so that a write must not reach the base."""
    if x._order is None:
        return False
    old, new = ([each(size, 1)[0] for size in sizes] for sizes in (x._data.dims, dims))
    if not x._order:
        return len(new) < len(old)
    return view_base(torch.empty_permuted(old, inverse(x._order), device="meta").reshape(new)) is None


def _storage(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


@functools.lru_cache(maxsize=256)
def _rows_after(
    n: int, was: tuple[Dim, ...], rows: Rows, dims: tuple[Dim, ...], batch: int | None
) -> tuple[Rows, Rows] | None:
    """Row dimensions of the old and of the new shape that flatten to the same rows."""
    if has_empty(was) and total(product(was), n) == 0:
        return None
    old = [dim for dim, size in enumerate(was) if size != 1]
    new = [dim for dim, size in enumerate(dims) if size != 1]
    runs = []
    while old and new:
        # The shortest runs of old and of new dimensions that hold the same elements.
        before, after = [old.pop(0)], [new.pop(0)]
        while (left := product(was[d] for d in before)) != (right := product(dims[d] for d in after)):
            source, run = (old, before) if total(left, n) < total(right, n) else (new, after)
            if not source:
                return None
            run.append(source.pop(0))
        if any(dim in rows for dim in before) or any(isinstance(dims[dim], tuple) for dim in after):
            runs.append((min(rows.index(d) if d in rows else math.inf for d in before), before, after))
    if old or new:
        return None
    runs.sort()
    leading = [batch] if batch is not None and dims[batch] == 1 else []
    return tuple(dim for run in runs for dim in run[1]), (*leading, *(dim for run in runs for dim in run[2]))


@handles(Tensor.view_as, Tensor.reshape_as)
def _reshape_as(func: Function, x: Any, other: Any) -> Any:
    if is_ordinary(x):
        if not other._is_dense():
            return across(func, (x, other), {})
        extent = other._data.dims[other._batch]
        return from_dense(x.reshape(other.to_dense().shape), other._batch, other._data.n, extent)
    return reshape(Tensor.view if func is Tensor.view_as else Tensor.reshape, x, other.shape)


@handles(*spellings("flatten", "ravel"))
def _flatten(func: Function, x: Ragged, start_dim: int = 0, end_dim: int = -1) -> Any:
    if x.dim() == 0:
        return NotImplemented
    start, end = normalized(start_dim, x.dim()), normalized(end_dim, x.dim())
    dims, batch = x._data.dims, x._batch
    if start > end:
        raise RaggedError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if batch is not None and start < batch <= end and product(dims[start:batch]) != 1:
        return across(func, (x, start, end), {})
    if batch is not None and batch > start:
        batch = max(start, batch - (end - start))
    return _reshaped(func, x, (*dims[:start], product(dims[start : end + 1]), *dims[end + 1 :]), batch)


@handles(torch.unflatten, Tensor.unflatten)
def _unflatten(func: Function, x: Any, dim: int, sizes: Sequence[Any]) -> Any:
    if not isinstance(x, Ragged):
        return NotImplemented
    dim = normalized(dim, x.dim())
    shape = x.shape
    if any(private(size) == -1 for size in sizes) and not has_empty(known := [private(k) for k in sizes]):
        rest = shape[dim] // -public(product(known))
        sizes = [rest if size == -1 else public(size) for size in known]
    return reshape(Tensor.view, x, (*shape[:dim], *sizes, *shape[dim + 1 :]))
