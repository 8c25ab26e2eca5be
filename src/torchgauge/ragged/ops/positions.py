"""Work along the one ragged dimension of sequences, as language models do around their layers.

Each of these picks rows by an index that the host computes from the lengths, so it is one call for all items.
The handlers of `indexing`, `rowwise` and `spatial` try the ones that share a function with them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import normalized
from ..batch import Ragged, from_rows, is_ordinary, wrap
from ..dispatch import TorchOp, handles
from ..sizes import RaggedSize, dim_of, each
from ..storage import Packed, Rows, tail_of
from ..uploads import upload
from .pointwise import has_large_items
from .views import spellings


def _rows(x: Any, dim: int) -> Rows | None:
    """The row dimensions, if this is a batch of sequences along `dim` that is worth one call."""
    if not isinstance(x, Ragged) or dim == x._batch or not set(x.ragged_dims) <= {dim}:
        return None
    if (x._batch is not None and x._data.dims[x._batch] != 1) or (x.is_cpu and has_large_items(x)):
        return None
    return (dim,) if x._batch is None else (x._batch, dim)


def _lengths(x: Ragged, dim: int) -> np.ndarray:
    return np.array(each(x._data.dims[dim], x._data.n))


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.repeat(starts - _starts(lengths), lengths) + np.arange(lengths.sum())


def _picked(values: Tensor, index: np.ndarray) -> Tensor:
    return values.index_select(0, upload(index, values.device))


def _resized(values: Tensor, like: Ragged, rows: Rows, lengths: np.ndarray) -> Ragged:
    dims = list(like._data.dims)
    dims[rows[-1]] = dim_of(lengths.tolist())
    return wrap(Packed(values, like._data.n, tuple(dims), rows), like._batch)


@handles(torch.arange)
def _arange(func: TorchOp, *bounds: Any, device: Any = None, dtype: Any = None) -> Any:
    sizes = [bound.values for bound in bounds if isinstance(bound, RaggedSize)]
    if len(bounds) > 2 or len(set(map(len, sizes))) != 1:
        return NotImplemented
    if not all(isinstance(bound, int | RaggedSize) for bound in bounds):
        return NotImplemented
    n = len(sizes[0])
    first, last = (np.array(each(getattr(bound, "values", bound), n)) for bound in (0, *bounds)[-2:])
    if first.dtype.kind != "i" or last.dtype.kind != "i" or (last < first).any():
        return NotImplemented
    place = torch.empty(0, device=device).device
    values = upload(_runs(first, last - first), place, dtype)
    return wrap(Packed(values, n, (dim_of((last - first).tolist()),), (0,)), None)


def joined(parts: Sequence[Any], dim: int) -> Any:
    """`torch.cat` along a ragged dimension, of batches that agree in all others."""
    lead = parts[0]
    rows = _rows(lead, dim)
    if rows is None or any(_rows(x, dim) != rows for x in parts):
        return NotImplemented
    lengths = np.array([_lengths(x, dim) for x in parts])
    starts = _starts(lengths.ravel()).reshape(lengths.shape)
    values = torch.cat([x._data.pack(rows) for x in parts])
    return _resized(_picked(values, _runs(starts.T.ravel(), lengths.T.ravel())), lead, rows, lengths.sum(0))


def padded(x: Ragged, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """`F.pad` of the ragged dimension alone, as by which labels are shifted."""
    dim = x.dim() - len(pad) // 2
    if len(pad) < 2 or len(pad) % 2 or not all(type(one) is int and one >= 0 for one in pad) or any(pad[:-2]):
        return NotImplemented
    rows = _rows(x, dim)
    if rows is None or mode != "constant" or not x.ragged_dims or isinstance(value, Tensor | RaggedSize):
        return NotImplemented
    lengths, values = _lengths(x, dim), x._data.pack(rows)
    longer = lengths + pad[-2] + pad[-1]
    index = np.full(longer.sum(), len(values))
    index[_runs(_starts(longer) + pad[-2], lengths)] = np.arange(len(values))
    filled = torch.nn.functional.pad(values, (0, 0) * (values.dim() - 1) + (0, 1), value=value)
    return _resized(_picked(filled, index), x, rows, longer)


def at_positions(x: Ragged, dim: int, positions: Tensor) -> Any:
    """`x[:, positions]`, for a list of positions that all items have."""
    rows = _rows(x, dim)
    if rows is None or positions.dim() != 1 or not positions.is_cpu:
        return NotImplemented
    lengths, wanted = _lengths(x, dim)[:, None], np.array(positions.tolist(), dtype=np.int64)
    if ((wanted < -lengths) | (wanted >= lengths)).any():
        return NotImplemented
    index = _starts(lengths[:, 0])[:, None] + np.where(wanted < 0, wanted + lengths, wanted)
    return _resized(_picked(x._data.pack(rows), index.ravel()), x, rows, np.full(len(lengths), len(wanted)))


def at_own_positions(x: Ragged, positions: Any) -> Any:
    """`x[torch.arange(len(x)), positions]`, as by which a classifier takes each item's last token."""
    rows, n = _rows(x, 1), x._data.n
    if isinstance(positions, Ragged) and positions._is_dense():
        positions = positions.to_dense()
    if (
        rows != (0, 1)
        or not is_ordinary(positions)
        or (positions.shape, positions.dtype) != ((n,), torch.long)
    ):
        return NotImplemented
    lengths, values = _lengths(x, 1), x._data.pack(rows)
    first, length = upload(np.stack([_starts(lengths), lengths]), values.device)
    own = positions.to(values.device)
    own = torch.where(own < 0, own + length, own)
    # A position outside its item gets a row that does not exist, for which torch raises.
    out = values[torch.where((own >= 0) & (own < length), first + own, len(values))]
    return wrap(Packed(out, n, (1, *out.shape[1:]), (0,)), 0)


def running_count(x: Ragged, dim: int, dtype: torch.dtype | None = None) -> Any:
    """`cumsum` of integers, for which one sum through all items, less each item's start, is exact."""
    rows = _rows(x, dim)
    if rows is None or any(kind.is_floating_point or kind.is_complex for kind in (x.dtype, dtype or x.dtype)):
        return NotImplemented
    if dtype == torch.bool:
        return NotImplemented
    lengths, values = _lengths(x, dim), x._data.pack(rows)
    sums = values.cumsum(0, dtype=dtype)
    return from_rows(
        sums - _picked(sums - values.to(sums.dtype), np.repeat(_starts(lengths), lengths)), x, rows
    )


@handles(*spellings("diff"))
def _diff(func: TorchOp, x: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    parts = [part for part in (prepend, x, append) if part is not None]
    if n != 1 or not all(isinstance(part, Ragged) and part.dim() for part in parts):
        return NotImplemented
    dim = normalized(dim, x.dim())
    if dim not in x.ragged_dims or any(_rows(part, dim) is None for part in parts):
        return NotImplemented
    whole: Any = torch.cat(parts, dim) if len(parts) > 1 else x
    rows = _rows(whole, dim)
    if rows is None:
        return NotImplemented
    lengths = _lengths(whole, dim)
    shorter = np.maximum(lengths - 1, 0)
    values, index = whole._data.pack(rows), _runs(_starts(lengths), shorter)
    return _resized(_picked(values.diff(dim=0), index), whole, rows, shorter)


@handles(*spellings("gather"))
def _gather(func: TorchOp, table: Any, dim: int, index: Any) -> Any:
    """From a plain table that is the same for all items, as BERT reads its token types."""
    if not is_ordinary(table) or not isinstance(index, Ragged) or not 0 < table.dim() == index.dim():
        return NotImplemented
    dim = normalized(dim, table.dim())
    rows = _rows(index, dim)
    if rows is None:
        return NotImplemented
    if (batch := index._batch) is not None:
        expanded = table.stride(batch) == 0 and not table.requires_grad
        if table.shape[batch] != index._data.n or not expanded:
            return NotImplemented
        table = table.narrow(batch, 0, 1)
    entries = table.permute(*rows, *tail_of(table.dim(), rows)).flatten(0, len(rows) - 1)
    return from_rows(entries.gather(0, index._data.pack(rows)), index, rows)
