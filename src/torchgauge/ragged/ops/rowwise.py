"""Operations that treat each row by itself: linear maps, embeddings, norms, work along an even dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import NESTS, normalized, parts_of, rebuild
from ..batch import Ragged, from_rows, is_ordinary, wrap
from ..dispatch import TorchOp, handles
from ..fallback import across
from ..products import rows_times
from ..sizes import RaggedSize, product, total
from ..storage import Loose, Packed, is_planar, tail_of
from . import positions
from .pointwise import prefers_items
from .views import spellings

_PER_ITEM = (Ragged, RaggedSize)
_PLAIN = frozenset([torch.nn.Parameter, Tensor, bool, int, float, type(None)])


def is_shared(*values: Any) -> bool:
    """Whether these arguments are the same for all items."""
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, _PER_ITEM) or (isinstance(value, NESTS) and not is_shared(*parts_of(value))):
            return False
    return True


def on_last_dims(x: Any, count: int, op: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function of the last `count` dimensions, which may resize them, to all rows at once."""
    if not isinstance(x, Ragged):
        return NotImplemented
    data = x._data
    first = len(data.dims) - count
    if isinstance(data, Packed) and first > max((x._batch or 0, *data.rows)):  # The usual case, kept short.
        values = op(data.values)
        return wrap(Packed(values, data.n, (*data.dims[:first], *values.shape[-count:]), data.rows), x._batch)
    last = range(first, x.dim())
    if not x._is_uniform(last):
        return NotImplemented
    rows = x._rows(keep=last)
    return from_rows(op(x._data.pack(rows)), x, rows)


@handles(F.linear)
def linear(func: TorchOp, x: Any, weight: Any, bias: Any = None) -> Any:
    if not is_shared(weight, bias) or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return NotImplemented
    return on_last_dims(x, 1, lambda values: rows_times(values, weight, bias))


def times_matrix(x: Any, matrix: Tensor) -> Any:
    """`x @ matrix`, for a matrix or a vector that all items share."""
    if matrix.dim() == 2:
        return on_last_dims(x, 1, lambda values: rows_times(values, matrix.T))
    out = on_last_dims(x, 1, lambda values: values @ matrix[:, None])
    return out if out is NotImplemented else out.squeeze(-1)


@handles(*spellings("mm"))
def _mm(func: TorchOp, x: Any, mat2: Any) -> Any:
    return times_matrix(x, mat2) if is_shared(mat2) and x.dim() == mat2.dim() == 2 else NotImplemented


@handles(*spellings("addmm"))
def _addmm(func: TorchOp, bias: Any, mat1: Any, mat2: Any, **scales: Any) -> Any:
    if not is_shared(bias, mat2, scales) or bias.dim() > 1 or mat1.dim() != 2:
        return NotImplemented
    if not scales and mat2.dim() == 2:
        return on_last_dims(mat1, 1, lambda values: rows_times(values, mat2.T, bias))
    return on_last_dims(
        mat1,
        1,
        lambda values: func(bias, values.flatten(0, -2), mat2, **scales).unflatten(0, values.shape[:-1]),
    )


@handles(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm)
def _layer_norm(func: TorchOp, x: Any, normalized_shape: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not is_shared(normalized_shape, args, kwargs):
        return NotImplemented
    return on_last_dims(
        x, len(normalized_shape), lambda values: func(values, normalized_shape, *args, **kwargs)
    )


@handles(F.embedding)
def _embedding(func: TorchOp, x: Any, weight: Any, **options: Any) -> Any:
    # Frequencies would be counted over the batch, and the loop counts them per item.
    if not is_shared(weight) or options.get("scale_grad_by_freq"):
        return NotImplemented
    return _with_new_last_dim(x, lambda values: func(values, weight, **options))


@handles(F.one_hot)
def _one_hot(func: TorchOp, x: Ragged, num_classes: int = -1) -> Any:
    if num_classes == -1 or not is_shared(num_classes):
        return NotImplemented
    return _with_new_last_dim(x, lambda values: func(values, num_classes))


def _with_new_last_dim(x: Ragged, op: Callable[[Tensor], Tensor]) -> Ragged:
    data = x._packed()
    values = op(data.values)
    return wrap(Packed(values, data.n, (*data.dims, values.shape[-1]), data.rows), x._batch)


def _per_channel(x: Ragged, op: Callable[[Tensor], Tensor], pooled: bool) -> Any:
    """Apply a function of (rows, channels) to a batch whose channels are dimension 1."""
    if not x._is_uniform([1]):
        return NotImplemented
    # On the CPU, batch norm's backward is wrong for a single image whose gradient has other strides than it.
    # Rows by channels are safe, and so are several images.
    if not (pooled or torch.is_grad_enabled()) and prefers_items(x):
        return wrap(Loose([op(part) for part in x._data.slices()], x._data.dims), x._batch)
    rows = x._rows(keep=[1])
    if total(product(x._data.dims[dim] for dim in rows), x._data.n) == 1:
        rows = (0, *range(2, x.dim()))
    values = x._data.pack(rows)
    if is_planar(values):
        return from_rows(op(values.T[None]).squeeze(0).T, x, rows)
    if values.dim() == 2:
        return from_rows(op(values), x, rows)
    channels = 1 + tail_of(x.dim(), rows).index(1)
    return from_rows(op(values.movedim(channels, 1)).movedim(1, channels), x, rows)


@handles(F.batch_norm)
def _batch_norm(func: TorchOp, x: Any, *args: Any, training: bool = False, **options: Any) -> Any:
    if not isinstance(x, Ragged) or not is_shared(args, options):
        return NotImplemented
    out = _per_channel(x, lambda values: func(values, *args, training=training, **options), pooled=training)
    if out is NotImplemented and training and x._batch is not None:
        return across(func, (x, *args), {"training": training, **options})
    return out


@handles(torch.batch_norm)
def _native_batch_norm(
    func: TorchOp,
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Any:
    options = {"weight": weight, "bias": bias, "momentum": momentum, "eps": eps}
    return _batch_norm(F.batch_norm, x, mean, var, training=training, **options)


@handles(*spellings("prelu"))
def _prelu(func: TorchOp, x: Any, weight: Any) -> Any:
    if not is_shared(weight):
        return NotImplemented
    if weight.numel() == 1:
        return x._holding([func(tensor, weight) for tensor in x._data.tensors])
    return _per_channel(x, lambda values: func(values, weight), pooled=False)


def along_even_dim(x: Ragged, dim: int, op: Callable[[Tensor, int], Any], shortest: int = 0) -> Any:
    """Apply `op(values, dim)`, which keeps the rank, along a dimension that has one size for all items.

    Channels go to `op` as planes if they lie so, or if a CPU's rows of them would be under `shortest`.
    """
    if not x._is_uniform([dim]):
        return NotImplemented
    rows = x._rows(keep=[dim])
    values = x._data.pack(rows)
    channels = values.is_cpu and values.dim() == 2 and dim < max(rows, default=0)
    turned = channels and (is_planar(values) or values.shape[1] < shortest)
    out = op(values.T, 0) if turned else op(values, 1 + tail_of(x.dim(), rows).index(dim))
    parts = [from_rows(part.T if turned else part, x, rows) for part in ([out] if is_ordinary(out) else out)]
    return parts[0] if is_ordinary(out) else rebuild(out, parts)


def _along(default: int | None) -> TorchOp:
    """A handler for functions whose first argument after the input is the dimension."""

    def handler(func: TorchOp, x: Any, dim: Any = default, **options: Any) -> Any:
        if not isinstance(x, Ragged) or type(dim) is not int or not x.dim() or not is_shared(options):
            return NotImplemented
        return along_even_dim(x, normalized(dim, x.dim()), lambda values, at: func(values, dim=at, **options))

    return handler


@handles(*spellings("cumsum"))
def _cumsum(func: TorchOp, x: Any, dim: int, *, dtype: Any = None) -> Any:
    if type(dim) is int and x.dim() and normalized(dim, x.dim()) in x.ragged_dims:
        return positions.running_count(x, normalized(dim, x.dim()), dtype)
    return _along(None)(func, x, dim, dtype=dtype)


handles(*spellings("cumprod", "logcumsumexp", "cummax", "cummin"))(_along(None))
handles(F.glu, *spellings("sort", "argsort"))(_along(-1))
handles(F.normalize)(_along(1))


@handles(*spellings("topk"))
def _topk(func: TorchOp, x: Any, k: Any, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    if not is_shared(k) or not x.dim():
        return NotImplemented
    return along_even_dim(
        x, normalized(dim, x.dim()), lambda values, at: func(values, k, at, *args, **kwargs)
    )
