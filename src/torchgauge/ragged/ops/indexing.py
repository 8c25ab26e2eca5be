"""Indexing, splitting and joining. Along the batch dimension these pick or gather items."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import first_item
from ..arguments import count_items, leaves, normalized, per_item
from ..batch import Ragged, from_rows, is_ordinary, wrap
from ..dispatch import TorchOp, handles, name_of
from ..errors import RaggedError
from ..fallback import across, item_by_item
from ..sizes import Dim, RaggedSize
from ..storage import Loose, Packed, tail_of
from ..strides import placed_like
from . import positions
from .pointwise import has_large_items
from .views import spellings, unsqueeze, view_each

_ALL = slice(None)
# Parts that are cut one by one can be written to under autograd, but each gets a gradient of the whole size.
_FEW_PARTS = 16


@handles(Tensor.__getitem__)
def _getitem(func: TorchOp, x: Any, index: Any) -> Any:
    if not isinstance(x, Ragged):
        return _cut_to_size(x, index)
    data = x._data
    if type(index) is int and isinstance(data, Packed) and x._is_plain() and -data.n <= index < data.n:
        part = data.item(index % data.n)
        if index not in (0, -1):
            return part
        sizes = first_item.sizes_meant(x)[1:]
        return first_item.watched(part, [dim for dim, size in enumerate(sizes) if isinstance(size, tuple)])
    if (
        type(index) is tuple
        and len(index) == 2
        and index[0] is Ellipsis
        and (out := _of_last(x, index[1])) is not None
    ):
        return out
    entries = _entries(x, index)
    at = _batch_entry(x, entries)
    if at is not None and _pairs_items(x, entries, at):
        if at == 0 and entries[0].dim() == 1 and all(map(_is_whole, entries[2:])):
            out = positions.at_own_positions(x, entries[1])
            if out is not NotImplemented:
                return out
        return _paired(func, x, entries, at)
    if at is not None and (own := _own_rows(x, entries, at)) is not None:
        entries[at] = own
    elif at is not None:
        return _pick(x, entries, at)
    if not all(map(_is_basic, entries)):
        (dim, entry), *others = (pair for pair in enumerate(entries) if not _is_whole(pair[1]))
        listed = not others and is_ordinary(entry) and entry.dtype == torch.long
        out = positions.at_positions(x, dim, entry) if listed else NotImplemented
        return item_by_item(func, x, tuple(entries)) if out is NotImplemented else out
    batch = None if at is None else sum(not _is_integer(entry) for entry in entries[:at])
    return _basic(x, entries, batch)


def _of_last(x: Ragged, entry: Any) -> Ragged | None:
    """`x[..., a:b]` where that dimension is no row: twice for each rotary embedding, so kept short."""
    data = x._data
    last = len(data.dims) - 1
    if (
        type(entry) is not slice
        or not isinstance(data, Packed)
        or last in data.rows
        or last in (x._batch, -1)
    ):
        return None
    if entry.step is not None or not {type(entry.start), type(entry.stop)} <= {int, type(None)}:
        return None
    values = data.values[..., entry]
    start, length = entry.indices(data.values.shape[-1])[0], values.shape[-1]
    part = Packed(values, data.n, (*data.dims[:-1], length), data.rows)
    return x._view(part, x._batch, Tensor.narrow, last, start, length)


def _cut_to_size(table: Tensor, index: Any) -> Any:
    """`table[:, :x.size(1)]`: a view for each item."""
    entries = index if isinstance(index, tuple) else (index,)
    if not all(_is_basic(entry) or entry is Ellipsis for entry in entries):
        return NotImplemented
    if any(isinstance(leaf, Tensor) for leaf in leaves(entries)):
        return NotImplemented
    n = count_items(Tensor.__getitem__, entries)
    parts = [table[own] for own in per_item(entries, n)]
    out = wrap(Loose(parts), None)
    out._placement = placed_like(parts[0], out._data.dims)
    return out


@handles(Tensor.__setitem__)
def _setitem(func: TorchOp, x: Any, index: Any, value: Any) -> Any:
    if not isinstance(x, Ragged):
        return NotImplemented
    entries = _entries(x, index)
    at = _batch_entry(x, entries)
    if all(map(_is_basic, entries)):
        plain = x._data.dims[x._batch or 0] == 1
        if at is not None and _is_integer(entries[at]) and (plain or _has_folded_items(x)):
            x._check_writable(func)
            target = _pick(x, entries, at, writable=True)
        else:
            target = _getitem(Tensor.__getitem__, x, index)
            if is_ordinary(target) and at is not None and not plain:
                del target  # It may be a copy, and no write is allowed while that lives.
                return across(func, (x, index, value), {})
        while isinstance(value, Tensor) and value.dim() > target.dim() and value.shape[0] == 1:
            value = value[0]
        target.copy_(value) if isinstance(value, Tensor) else target.fill_(value)
        return None
    if at is not None:
        if _pairs_items(x, entries, at):
            return _paired(func, x, entries, at, value)
        own = _own_rows(x, entries, at)
        if own is None:
            return across(func, (x, index, value), {})
        entries[at] = own
    return item_by_item(func, x, tuple(entries), value)


def _has_folded_items(x: Ragged) -> bool:
    """Whether dimension 0 holds several rows of each item, and no plain tensor can stand for them."""
    return x._is_folded() and not x._is_dense()


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, int | RaggedSize) and not isinstance(entry, bool)


def _is_basic(entry: Any) -> bool:
    return entry is None or _is_integer(entry) or isinstance(entry, slice)


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start is None and entry.stop is None and entry.step is None


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)


def _consumed(entry: Any) -> int:
    """How many dimensions an entry of an index stands for."""
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    return int(entry.dim()) if _is_mask(entry) else 1


def _entries(x: Ragged, index: Any) -> list[Any]:
    """An index with an entry for every dimension, and its lists and array scalars made tensors and ints."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for position, entry in enumerate(entries):
        if not (_is_basic(entry) or entry is Ellipsis or isinstance(entry, Ragged | bool)):
            entry = torch.as_tensor(
                entry, dtype=torch.long if isinstance(entry, list) and not entry else None
            )
            entries[position] = operator.index(entry) if entry.dim() == 0 and not _is_mask(entry) else entry
    missing = x.dim() - sum(map(_consumed, entries))
    if missing < 0:
        raise IndexError(f"too many indices for a Ragged of dimension {x.dim()}")
    at = next((position for position, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries[at : at + 1] = [_ALL] * missing
    return entries


def _batch_entry(x: Ragged, entries: Sequence[Any]) -> int | None:
    if x._batch is None:
        return None
    ends = itertools.accumulate(map(_consumed, entries))
    return next(position for position, end in enumerate(ends) if end > x._batch)


def _own_rows(x: Ragged, entries: Sequence[Any], at: int) -> Any:
    """If the entry for the batch leaves each item to itself, what stands for it per item; else None."""
    entry, n = entries[at], x._data.n
    assert x._batch is not None
    plain = x._data.dims[x._batch] == 1
    if isinstance(entry, slice):
        fixed = not any(isinstance(leaf, RaggedSize | Ragged) for leaf in leaves(entry))
        return _ALL if _is_whole(entry) or (plain and fixed and range(n)[entry] == range(n)) else None
    if _is_mask(entry):
        return entry if entry.dim() > 1 or (isinstance(entry, Ragged) and not plain) else None
    return None


def _pairs_items(x: Ragged, entries: Sequence[Any], at: int) -> bool:
    """Whether the index is of the kind `x[torch.arange(len(x)), positions]`."""
    entry, n = entries[at], x._data.n
    if not is_ordinary(entry) or _is_mask(entry) or sum(not _is_basic(one) for one in entries) < 2:
        return False
    return (
        x._data.dims[x._batch or 0] == 1 and n in entry.shape and entry.flatten().tolist() == list(range(n))
    )


def _paired(func: TorchOp, x: Ragged, entries: Sequence[Any], at: int, *value: Any) -> Any:
    shape = [1] * entries[at].dim()
    shape[entries[at].shape.index(x._data.n)] = -1

    def index(part: Tensor, before: Sequence[Any], after: Sequence[Any], *value: Any) -> Any:
        rows = torch.arange(part.shape[x._batch or 0], device=part.device).view(shape)
        return func(part, (*before, rows, *after), *value)

    index.__name__ = name_of(func)
    return item_by_item(index, x, entries[:at], entries[at + 1 :], *value)


def _basic(x: Ragged, entries: Sequence[Any], batch: int | None) -> Ragged:
    data = x._data
    along = [entry for entry in entries if entry is not None]
    varies = any(isinstance(leaf, RaggedSize | Ragged) for leaf in leaves(entries))
    if varies:
        count_items(Tensor.__getitem__, (x, entries))
    if varies or not isinstance(data, Packed) or not all(_is_whole(along[dim]) for dim in data.rows):
        return view_each(x, operator.getitem, batch, tuple(entries))
    values = data.values[(_ALL, *(along[dim] for dim in tail_of(x.dim(), data.rows)))]
    dropped = [dim for dim, entry in enumerate(along) if _is_integer(entry)]
    out = from_rows(values, x, data.rows, dropped)
    for dim, entry in enumerate(entry for entry in entries if not _is_integer(entry)):
        if entry is None:
            out = unsqueeze(Tensor.unsqueeze, out, dim)
    return x._view(out._data, batch, operator.getitem, tuple(entries))


def _pick(x: Ragged, entries: list[Any], at: int, writable: bool = False) -> Any:
    """One item as a plain tensor, or several as a batch."""
    entry, data = entries[at], x._data
    assert x._batch is not None
    rest = [*entries[:at], _ALL, *entries[at + 1 :]]
    if isinstance(entry, Ragged) and entry._is_dense():
        entry = entry.to_dense()
    varies = any(isinstance(leaf, RaggedSize | Ragged) for leaf in leaves(entry))
    rows: Any = data.dims[x._batch]
    folded = rows != 1 and _has_folded_items(x)
    if folded and is_ordinary(entry) and all(map(_is_whole, rest)):
        return _pick(x._view(x._plain("indexing"), 0), entries, at)
    separable = rows == 1 or (folded and isinstance(entry, int))
    if varies or not separable or not all(map(_is_basic, rest)) or getattr(entry, "ndim", 1) != 1:
        return across(Tensor.__getitem__, (x, tuple(entries)), {})
    if isinstance(entry, int):
        count = data.n * rows
        if not -count <= entry < count:
            raise IndexError(f"index {entry} is out of range for a batch of {count} items")
        item, row = divmod(entry % count, rows)
        (part,) = data.subset(item, item + 1).slices(writable=writable or isinstance(data, Packed))
        own = (*entries[:at], row, *entries[at + 1 :])
        if not all(type(one) is int or _is_whole(one) for one in own):
            own = per_item(own, data.n)[item]
        if not -rows <= entry < rows or writable:  # The loop has no such row.
            return part[own]
        along = iter(first_item.sizes_meant(x))
        sizes = [1 if one is None else next(along) for one in own]
        kept = [(one, size) for one, size in zip(own, sizes, strict=True) if not _is_integer(one)]
        return first_item.watched(part[own], [dim for dim, pair in enumerate(kept) if _stays_ragged(*pair)])
    if any(isinstance(leaf, RaggedSize) for leaf in leaves(rest)):
        return _getitem(Tensor.__getitem__, x, tuple(rest))[
            (*[_ALL] * sum(not _is_integer(other) for other in entries[:at]), entry)
        ]
    chosen = range(data.n)[entry] if isinstance(entry, slice) else torch.arange(data.n)[entry.cpu()].tolist()
    if not chosen and x._is_dense():
        return across(Tensor.__getitem__, (x, tuple(entries)), {})
    if not chosen:
        raise RaggedError("the index selects no item, and a Ragged cannot be empty")
    if isinstance(chosen, range) and chosen.step == 1:
        subset = x._view_of_items(data.subset(chosen.start, chosen.stop), chosen)
        if len(chosen) == 1 and (entry.start, entry.stop) in ((None, 1), (0, 1), (-1, None)):
            first_item.note_sample(subset, x)
    else:

        def take(writable: bool) -> list[Tensor]:
            slices = data.slices(writable)
            return [slices[item] for item in chosen]

        subset = x._view_of_items(
            Loose(take(False), rederive=take if torch.is_grad_enabled() else None), chosen
        )
        if not isinstance(entry, slice):
            subset = wrap(subset._packed(), x._batch)  # A copy, as from any indexing by a tensor.
    return subset if all(map(_is_whole, rest)) else _getitem(Tensor.__getitem__, subset, tuple(rest))


def _stays_ragged(entry: Any, size: Dim) -> bool:
    if not isinstance(size, tuple) or _is_whole(entry):
        return isinstance(size, tuple)
    return any(isinstance(leaf, Tensor | RaggedSize) for leaf in leaves(entry)) or (
        len(range(min(size))[entry]) != len(range(max(size))[entry])
    )


def _along(x: Ragged, dim: int, entry: Any) -> Any:
    return _getitem(Tensor.__getitem__, x, (*[_ALL] * normalized(dim, x.dim()), entry))


@handles(*spellings("select"))
def _select(func: TorchOp, x: Any, dim: int, index: Any) -> Any:
    return _along(x, dim, index) if isinstance(x, Ragged) else NotImplemented


@handles(*spellings("index_select"))
def _index_select(func: TorchOp, x: Any, dim: int, index: Any) -> Any:
    if not isinstance(x, Ragged) or not is_ordinary(index) or normalized(dim, x.dim()) != x._batch:
        return NotImplemented
    if x._is_dense() or not (x._data.dims[x._batch] == 1 or x._is_folded()):
        return NotImplemented
    return _along(x, dim, torch.arange(x.shape[dim], device="cpu").index_select(0, index.cpu()))


@handles(*spellings("repeat_interleave"))
def _repeat_interleave(
    func: TorchOp, x: Any, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> Any:
    """With a count per item, every copy is an item of its own. One count for all folds into the batch."""
    if not isinstance(x, Ragged) or dim is None or normalized(dim, x.dim()) != x._batch:
        return NotImplemented
    if isinstance(repeats, Ragged) and repeats._is_dense():
        repeats = repeats.to_dense()
    if x._is_dense() or not is_ordinary(repeats) or repeats.numel() == 1:
        return NotImplemented
    if x._data.dims[x._batch] != 1 and not x._is_folded():
        return NotImplemented
    return _along(
        x,
        dim,
        torch.arange(x.shape[dim], device="cpu").repeat_interleave(repeats.cpu(), output_size=output_size),
    )


@handles(*spellings("narrow"))
def _narrow(func: TorchOp, x: Any, dim: int, start: Any, length: Any) -> Any:
    if not isinstance(x, Ragged) or not (_is_integer(start) and _is_integer(length)):
        return NotImplemented
    if normalized(dim, x.dim()) != x._batch:
        return view_each(x, Tensor.narrow, x._batch, dim, start, length)
    if x._data.dims[x._batch] != 1:
        return across(func, (x, dim, start, length), {})
    chosen = torch.arange(x._data.n).narrow(0, start, length).tolist()
    return _along(x, dim, slice(chosen[0], chosen[-1] + 1) if chosen else slice(0))


@handles(*spellings("unbind"))
def _unbind(func: TorchOp, x: Ragged, dim: int = 0) -> Any:
    data = x._data
    if dim == 0 and x._batch == 0 and isinstance(data, Loose) and data.bare:
        return tuple(data.tensors)
    dim = normalized(dim, x.dim())
    if dim == x._batch:
        if isinstance(data.dims[dim], tuple):
            raise RaggedError(
                f"unbind: a ragged dimension was folded into the batch ({x.shape}); reshape it back first"
            )
        if data.dims[dim] != 1:
            return tuple(row for part in data.slices() for row in part.unbind(dim))
        return tuple(data.items() if dim == 0 else (part.squeeze(dim) for part in data.slices()))
    size = data.dims[dim]
    if isinstance(size, tuple):
        raise RaggedError(
            f"unbind: dimension {dim} of {x.shape} is ragged; the batch is dimension {x._batch}"
        )
    if not isinstance(data, Packed) or dim in data.rows:
        return tuple(_along(x, dim, position) for position in range(size))
    parts = data.values.unbind(1 + tail_of(x.dim(), data.rows).index(dim))
    outs = [from_rows(part, x, data.rows, [dim]) for part in parts]
    return tuple(x._view(out._data, out._batch, Tensor.select, dim, at) for at, out in enumerate(outs))


@handles(*spellings("chunk", "split", "split_with_sizes", "tensor_split"))
def _split(func: TorchOp, x: Any, how: Any, dim: int = 0) -> Any:
    if not isinstance(x, Ragged) or not all(isinstance(leaf, int) for leaf in leaves(how)):
        return NotImplemented
    data, dim = x._data, normalized(dim, x.dim())
    if isinstance(data.dims[dim], tuple) or (dim == x._batch and data.dims[dim] != 1):
        return NotImplemented
    if name_of(func) == "tensor_split" and not isinstance(how, int):
        return NotImplemented  # Its pieces may overlap.
    if not isinstance(data, Packed) or dim in data.rows or dim == x._batch:
        ends = itertools.accumulate(map(len, func(torch.empty(x.shape[dim]), how, 0)))
        bounds = [0, *ends]
        if dim == x._batch and len(set(bounds)) == len(bounds) and len(bounds) > _FEW_PARTS:
            return tuple(map(x._view_of_items, data.subsets(bounds), map(range, bounds, bounds[1:])))
        return tuple(_along(x, dim, slice(start, end)) for start, end in itertools.pairwise(bounds))
    at = 1 + tail_of(x.dim(), data.rows).index(dim)
    views, start = [], 0
    for part in func(data.values, how, at):
        length = part.shape[at]
        views.append(
            x._view(from_rows(part, x, data.rows)._data, x._batch, Tensor.narrow, dim, start, length)
        )
        start += length
    return tuple(views)


@handles(torch.cat, torch.concat, torch.concatenate)
def _cat(func: TorchOp, tensors: Sequence[Any], dim: int = 0) -> Any:
    kept = [x for x in tensors if isinstance(x, Ragged) or x.shape != (0,)]
    # torch skips an empty vector, which is how a cache of keys starts.
    if len(kept) < len(tensors) and kept and all(x.dtype == kept[0].dtype for x in tensors):
        tensors = kept
    lead = tensors[0]
    if not all(isinstance(x, Ragged) and (x._batch, x.dim()) == (lead._batch, lead.dim()) for x in tensors):
        return NotImplemented
    dim = normalized(dim, lead.dim())
    if dim == lead._batch:
        if any(x._data.dims[dim] != 1 for x in tensors):
            return across(func, (tensors, dim), {})
        dtype = torch.cat([x._data.tensors[0].new_empty(0) for x in tensors]).dtype
        joined = wrap(Loose([part.to(dtype) for x in tensors for part in x._data.slices()]), dim)
        return wrap(joined._packed(), dim)
    others = [(x._data.n, x._data.dims[:dim], x._data.dims[dim + 1 :]) for x in tensors]
    if others.count(others[0]) != len(others):
        return NotImplemented
    if len(tensors) == 1:
        return lead._holding([tensor.clone() for tensor in lead._data.tensors])
    if not all(x._is_uniform([dim]) for x in tensors):
        return positions.joined(tensors, dim)
    if any(isinstance(x._data, Loose) for x in tensors) and has_large_items(lead):
        columns = zip(*(x._data.slices() for x in tensors), strict=True)
        return wrap(Loose([torch.cat(parts, dim) for parts in columns]), lead._batch)
    rows = lead._rows(keep=[dim])
    values = torch.cat([x._data.pack(rows) for x in tensors], 1 + tail_of(lead.dim(), rows).index(dim))
    return from_rows(values, lead, rows)


@handles(torch.stack)
def _stack(func: TorchOp, tensors: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(x, Ragged) for x in tensors):
        return NotImplemented
    if len({(x._data.dims, x._data.n) for x in tensors}) > 1:
        raise RaggedError(f"{name_of(func)} needs batches of equal sizes, got {[x.shape for x in tensors]}")
    return torch.cat([unsqueeze(func, x, dim) for x in tensors], dim)  # type: ignore[misc]
