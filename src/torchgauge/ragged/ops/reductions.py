"""Reductions and softmax. Those that include the batch dimension pool the real elements of all items."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchgauge._torch.ragged import VALIDATIONS

from ..arguments import normalized, rebuild
from ..batch import Ragged, from_rows, is_ordinary, wrap
from ..buckets import by_bucket
from ..dispatch import TorchOp, handles, name_of
from ..fallback import across
from ..planning import Buckets, loop, plan, seconds
from ..sizes import each, has_empty, product
from ..storage import FEW_CLASSES, Loose, tail_of
from ..uploads import upload
from .pointwise import pointwise
from .rowwise import along_even_dim, is_shared
from .views import spellings
from .windows import is_narrow

# Padding with these leaves the result as it is.
_NEUTRAL = {"sum": 0, "mean": 0, "nansum": 0, "amax": -math.inf, "amin": math.inf, "any": 0, "all": 1}
_OF_DIMS = "logsumexp nanmean prod std var std_mean var_mean count_nonzero median nanmedian argmax argmin"

_Reduce = Callable[[Tensor, Any], Any]
"""A reduction with all its options, as a function of a tensor and its dimension or dimensions."""


@handles(*spellings(*_NEUTRAL, *_OF_DIMS.split()))
def _reduction(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _reduce(func, x, args, kwargs, position=0)


@handles(*VALIDATIONS)
def _validation(func: TorchOp, x: Ragged) -> Any:
    return func(x._packed().values)


@handles(torch.norm, Tensor.norm, torch.linalg.vector_norm)
def _norm(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    if (args[0] if args else kwargs.get("p")) == "nuc":
        return NotImplemented
    return _reduce(func, x, args, kwargs, position=1)


@handles(*spellings("max", "min"))
def _extreme(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0] if args else kwargs.get("other"), Tensor):
        return pointwise(func, x, *args, **kwargs)
    return _reduce(func, x, args, kwargs, position=0)


def _reduce(func: TorchOp, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any], position: int) -> Any:
    """`position` is that of the dimension among the arguments after the input."""
    if not isinstance(x, Ragged) or not x.dim() or not is_shared(args, kwargs):
        return NotImplemented
    positional = position < len(args) and not isinstance(args[position], bool)  # Not `std(x, unbiased)`.
    given = args[position] if positional else kwargs.get("dim")
    several = isinstance(given, list | tuple)

    def reduce(values: Tensor, dims: Sequence[int]) -> Any:
        dim = tuple(dims) if several or len(dims) > 1 else dims[0]
        if positional:
            return func(values, *args[:position], dim, *args[position + 1 :], **kwargs)
        return func(values, *args, **{**kwargs, "dim": dim})

    if given is None:
        if x._batch is None:
            return NotImplemented
        if name_of(func) in ("argmax", "argmin"):
            return across(func, (x, *args), kwargs)
        out = func(x._packed().values, *args, **kwargs)
        return _each(out, lambda part: part.reshape([1] * x.dim()) if part.dim() else part)
    dims = sorted({normalized(dim, x.dim()) for dim in (given if several else [given])})
    if len(dims) != (len(given) if several else 1) or not dims:
        return NotImplemented
    if x._batch in dims:
        if set(x.ragged_dims) <= set(dims):
            return _pooled(x, dims, reduce)
        return across(func, (x, *args), kwargs)
    if x._is_uniform(dims):
        rows = x._rows(keep=dims)
        values, tail = x._data.pack(rows), tail_of(x.dim(), rows)
        out = reduce(values, [1 + tail.index(dim) for dim in dims])
        return _each(out, lambda part: from_rows(part, x, rows, dims if part.dim() < values.dim() else ()))
    keepdim = bool(args[1] if len(args) > 1 else kwargs.get("keepdim", kwargs.get("keepdims")))
    if name_of(func) == "mean":
        return mean(x, dims, keepdim, kwargs.get("dtype"))
    return _padded(x, dims, keepdim, reduce, name_of(func))


def _each(out: Any, convert: Callable[[Tensor], Any]) -> Any:
    return convert(out) if is_ordinary(out) else rebuild(out, [convert(part) for part in out])


def _pooled(x: Ragged, dims: Sequence[int], reduce: _Reduce) -> Any:
    """Over the batch and every ragged dimension, which leaves a plain tensor."""
    rows = x._fewest_rows()
    values, tail = x._data.pack(rows), tail_of(x.dim(), rows)
    out = reduce(values, [0, *(1 + tail.index(dim) for dim in dims if dim in tail)])
    kept = [1 if dim in dims else size for dim, size in enumerate(x._data.dims)]
    return _each(out, lambda part: part.reshape(kept) if part.dim() == values.dim() else part)  # type: ignore[arg-type]


def _groups(x: Ragged, passes: int) -> Buckets:
    """Buckets for an operation that goes over the elements this many times."""
    data = x._data
    if is_narrow(x):
        return loop(data.n)
    width = math.prod(size for size in data.dims if isinstance(size, int))
    once = seconds(x.device, copied=width)
    return plan(x.device, [data.dims[dim] for dim in x.ragged_dims], data.n, passes * once, 2 * once)


def _padded(x: Ragged, dims: Sequence[int], keepdim: bool, reduce: _Reduce, name: str) -> Any:
    """Over ragged dimensions of each item."""
    if (
        name in ("argmax", "argmin")
        and x._is_plain()
        and x.dtype != torch.bool
        and not has_empty(x._data.dims)
    ):
        # Of equal values the first is taken, so padding loses even a tie.
        highest = math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).max
        lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        fill = lowest if name == "argmax" else highest
    elif name in _NEUTRAL and x._is_plain():
        fill = _NEUTRAL[name]
    else:
        return NotImplemented
    if name in ("amax", "amin") and not x.dtype.is_floating_point:
        return NotImplemented
    left = list(range(x.dim())) if keepdim else tail_of(x.dim(), tuple(dims))
    sizes = {left.index(dim): x._data.dims[dim] for dim in x.ragged_dims if dim not in dims}
    return by_bucket(lambda _, block: reduce(block, dims), [x], _groups(x, 1), [sizes], fill)[0]


def mean(x: Ragged, dims: Sequence[int], keepdim: bool, dtype: torch.dtype | None = None) -> Any:
    """The mean of each item over some dimensions, ragged or not."""
    dtype = dtype or x.dtype
    if not dtype.is_floating_point or not x._is_plain():
        return NotImplemented
    if is_narrow(x):
        return wrap(Loose([part.mean(tuple(dims), keepdim, dtype=dtype) for part in x._data.slices()]), 0)
    wide = torch.promote_types(dtype, torch.float32)  # A sum can overflow where the mean does not.
    sums = _padded(x, dims, keepdim, lambda block, at: block.sum(at, keepdim, dtype=wide), "sum")
    counts = each(product(x._data.dims[dim] for dim in dims), x._data.n)
    divisor = upload(counts, x.device, wide).view(-1, *[1] * (sums.dim() - 1))
    return (sums / divisor).to(dtype)


@handles(F.softmax, F.log_softmax, *spellings("softmax", "log_softmax"), torch.special.softmax)
def _softmax(func: TorchOp, x: Ragged, dim: int | None = None, *args: Any, **kwargs: Any) -> Any:
    if not x.dim():
        return NotImplemented
    if dim is None:
        dim = 0 if x.dim() in (1, 3) else 1  # torch's own, deprecated, choice.
    dim = normalized(dim, x.dim())
    if dim == x._batch:
        return across(func, (x, dim, *args), kwargs)
    if x._is_uniform([dim]):
        return along_even_dim(x, dim, lambda values, at: func(values, at, *args, **kwargs), FEW_CLASSES)
    if not x._is_plain() or not x.dtype.is_floating_point or has_empty(x._data.dims):
        return NotImplemented
    sizes = {row: x._data.dims[row] for row in x._rows() if row}
    # Rows that are all padding come out as NaN. They are dropped, and so are their gradients.
    return by_bucket(
        lambda _, block: func(block, dim, *args, **kwargs), [x], _groups(x, 4), [sizes], -math.inf
    )[0]
