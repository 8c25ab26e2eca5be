"""`view`, `reshape` and their relatives.

Sizes are read as the caller meant them, for a whole batch: each item is reshaped as if the batch were `n`
copies of it, and the dimension in which the batch lands is then divided by `n`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import normalized, sizes_given
from ..batch import Ragged, from_dense, is_ordinary
from ..dispatch import TorchOp, handles, name_of
from ..errors import RaggedError
from ..fallback import across
from ..sizes import Dim, RaggedSize, dim_of, each, has_empty, private, product, public, total, transform
from ..storage import Packed, Rows, memory_of, tail_of
from ..strides import ByItem, Strides, largest, remembered, sizes_of
from .views import spellings, view_each


@handles(Tensor.view, *spellings("reshape"))
def reshape(func: TorchOp, x: Any, *sizes: Any, shape: Any = None, size: Any = None) -> Any:
    sizes = tuple(shape or size or sizes_given(sizes))
    if not isinstance(x, Ragged) or not all(isinstance(one, (int, RaggedSize)) for one in sizes):
        return NotImplemented
    data = x._data
    wanted = tuple([one if type(one) is int else private(one) for one in sizes])
    dims, batch = _target(func, data.n, data.dims, x._batch, wanted)
    if x._batch is not None and batch is None and (x._is_dense() or dims is not None):
        return across(Tensor.reshape, (x, sizes), {})
    if dims is None:
        raise RaggedError(f"{name_of(func)}: the shape {list(sizes)} does not fit every item of {x.shape}")
    return _reshaped(func, x, dims, batch)


@functools.lru_cache(maxsize=256)
def _target(
    func: TorchOp, n: int, was: tuple[Dim, ...], batch: int | None, sizes: tuple[Dim, ...]
) -> tuple[tuple[Dim, ...] | None, int | None]:
    """The new dimensions, if the sizes fit, and the place of the batch, if it has one among them."""
    dims = _resolved(func, n, was, list(sizes), 1 if batch is None else n)
    if dims is None:
        return None, None
    place = None if batch is None else _batch_place(was[:batch], was[batch], dims, n)
    if place is not None:
        dims[place] = transform(dims[place], lambda whole: whole // n)
    return tuple(dims), place


def _resolved(func: TorchOp, n: int, was: tuple[Dim, ...], dims: list[Dim], copies: int) -> list[Dim] | None:
    """The sizes with -1 worked out; None if they do not fit."""
    if any(isinstance(dim, tuple) and len(dim) != n for dim in dims):
        raise RaggedError(f"{name_of(func)} got the sizes of a batch with another number of items than {n}")
    elements = product([*was, copies])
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


def _reshaped(func: TorchOp, x: Ragged, dims: tuple[Dim, ...], batch: int | None) -> Ragged:
    data = x._data
    if isinstance(data, Packed) and (matched := _rows_after(data.n, data.dims, data.rows, dims, batch)):
        old_rows, rows, tail = matched
        values = data.pack(old_rows)
        values = values.reshape(values.shape[0], *tail)
        out = x._view(Packed(values, data.n, dims, rows), batch)
        if x._placement is not None:
            sizes = tuple([ByItem(size) if isinstance(size, tuple) else size for size in dims])
            out._placement = x._placement.then(Tensor.reshape, (sizes,))
        copies = [not x._shares_memory(values)]
    else:
        out = view_each(x, Tensor.reshape, batch, tuple(map(public, dims)))
        sources = set(map(memory_of, data.tensors))
        copies = [tensor.numel() > 0 and memory_of(tensor) not in sources for tensor in out._data.tensors]
    viewed = _viewed_items(func, x, dims)
    if all(viewed.values()) and not any(copies):
        return out
    # Where only some items were copied, a write must not reach the others either.
    parts = zip(out._data.tensors, copies, strict=True)
    copy = out._holding([part if copied else part.clone() for part, copied in parts])
    if any(viewed.values()):
        certain = all(viewed.values()) and (func is Tensor.view or (x._root is None and x._placement is None))
        x._note_copy(copy, [item for item in viewed if viewed[item]], refuse_writes=certain)
        copy._placement = out._placement
    return copy


def _viewed_items(func: TorchOp, x: Ragged, dims: tuple[Dim, ...]) -> dict[int, bool]:
    """Whether the loop reshapes the largest item without a copy, and then, the likely exceptions."""
    if x._placement is None or func is Tensor.view:
        return {0: True}
    return _viewed(x._placement, x._data.dims, dims)


@remembered
def _viewed(placement: Strides, was: tuple[Dim, ...], dims: tuple[Dim, ...]) -> dict[int, bool]:
    item = largest(was)
    old, new = (set(itertools.accumulate(sizes_of(sizes, item), operator.mul)) for sizes in (was, dims))
    if old <= new | {1}:  # No dimensions are merged.
        return {item: True}
    return {
        item: _is_viewable(placement.shadow(item), sizes_of(dims, item))
        for item in placement.telling_items(was)
    }


@functools.lru_cache(maxsize=256)
def _is_viewable(shadow: Tensor, sizes: tuple[int, ...]) -> bool:
    reshaped = shadow.reshape(sizes)
    return memory_of(reshaped) == memory_of(shadow)


@functools.lru_cache(maxsize=256)
def _rows_after(
    n: int, was: tuple[Dim, ...], rows: Rows, dims: tuple[Dim, ...], batch: int | None
) -> tuple[Rows, Rows, tuple[Any, ...]] | None:
    """Row dimensions of the old and the new shape that flatten to the same rows, and the other new sizes."""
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
    after_all = (*leading, *(dim for run in runs for dim in run[2]))
    tail = tuple(dims[dim] for dim in tail_of(len(dims), after_all))
    return tuple(dim for run in runs for dim in run[1]), after_all, tail


@handles(Tensor.view_as, Tensor.reshape_as)
def _reshape_as(func: TorchOp, x: Any, other: Any) -> Any:
    if is_ordinary(x):
        if not other._is_dense():
            return across(func, (x, other), {})
        extent = other._data.dims[other._batch]
        return from_dense(x.reshape(other.to_dense().shape), other._batch, other._data.n, extent)
    return reshape(Tensor.view if func is Tensor.view_as else Tensor.reshape, x, other.shape)


@handles(*spellings("flatten", "ravel"))
def _flatten(func: TorchOp, x: Ragged, start_dim: int = 0, end_dim: int = -1) -> Any:
    if x.dim() == 0:
        return NotImplemented
    start, end = normalized(start_dim, x.dim()), normalized(end_dim, x.dim())
    dims, batch = x._data.dims, x._batch
    if start > end:
        raise RaggedError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if batch is not None and start < batch <= end and product(dims[start:batch]) != 1:
        return across(Tensor.flatten, (x, start, end), {})
    if batch is not None and batch > start:
        batch = max(start, batch - (end - start))
    return _reshaped(func, x, (*dims[:start], product(dims[start : end + 1]), *dims[end + 1 :]), batch)


@handles(torch.unflatten, Tensor.unflatten)
def _unflatten(func: TorchOp, x: Any, dim: int, sizes: Sequence[Any]) -> Any:
    if not isinstance(x, Ragged):
        return NotImplemented
    dim = normalized(dim, x.dim())
    shape = x.shape
    if any(private(size) == -1 for size in sizes) and not has_empty(known := [private(k) for k in sizes]):
        rest = shape[dim] // -public(product(known))
        sizes = [rest if size == -1 else public(size) for size in known]
    return reshape(Tensor.view, x, (*shape[:dim], *sizes, *shape[dim + 1 :]))
