"""Elementwise operations and conversions: one call on the packed values, broadcasting as on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import dispatch
from ..arguments import count_items, cut, runs_along, written_by
from ..batch import Ragged, from_rows, is_ordinary, wrap
from ..dispatch import TorchOp, handles, named
from ..fallback import across, run_each
from ..sizes import Dim, RaggedSize, each, product
from ..storage import Loose, Packed, Rows
from ..strides import Strides, every_other, largest
from ..uploads import upload
from .views import unsqueeze

LARGE_ITEM = 32_768
"""From this many elements per item, a call for each costs less than a copy that would save those calls."""

# glibc never reuses a block of this size, and faulting in a new one takes several times as long as a ReLU.
_UNREUSED_BYTES = 32 << 20

_ARITHMETIC = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil clamp clamp_max clamp_min clip conj_physical copy copysign cos cosh deg2rad digamma div
    divide eq erf erfc erfinv exp exp2 expm1 fill fix float_power floor floor_divide fmax fmin fmod frac ge
    greater greater_equal gt heaviside hypot i0 isclose isfinite isinf isnan isneginf isposinf ldexp le lerp
    less less_equal lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or
    logical_xor logit lt masked_fill maximum minimum mul multiply nan_to_num ne neg negative nextafter
    not_equal polar complex positive pow rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign
    signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc xlogy zero __and__ __or__
    __xor__ __rand__ __ror__ __rxor__ __iand__ __ior__ __ixor__ __invert__ __eq__ __ne__ __floordiv__ __mod__
    __pow__ __ipow__ __rfloordiv__ __rmod__ __rpow__ __rsub__ __rtruediv__
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu
    silu softplus softshrink softsign tanhshrink threshold
"""
_RANDOM = "alpha_dropout bernoulli cauchy dropout exponential geometric log_normal poisson random uniform"
_SPECIAL = """
    entr erf erfc erfcx erfinv exp2 expit expm1 gammaln log1p log_ndtr logit ndtr ndtri xlog1py xlogy
"""
_CONVERSIONS = """
    bfloat16 bool byte cdouble cfloat char clone conj cpu cuda detach double float half int long pin_memory
    real imag resolve_conj short to type type_as xpu share_memory empty_like full_like ones_like rand_like
    randint_like randn_like zeros_like
"""
POINTWISE = [*named(_ARITHMETIC + _ACTIVATIONS + _RANDOM), *named(_SPECIAL, torch.special), Tensor.normal_]
CONVERSIONS = named(_CONVERSIONS, torch, Tensor)

_SCALARS = frozenset([bool, int, float, str, type(None)])


def has_large_items(x: Ragged) -> bool:
    return x.numel() >= LARGE_ITEM * x._data.n


def prefers_items(x: Ragged, growth: float = 1) -> bool:
    """Whether a call per item beats one call, for a new result `growth` times the size of the batch."""
    data = x._data
    if isinstance(data, Loose):
        return has_large_items(x)
    values = data.values
    unreused = _UNREUSED_BYTES <= values.nbytes * growth < _UNREUSED_BYTES * data.n
    return unreused and values.is_cpu and has_large_items(x)


@handles(*POINTWISE)
def pointwise(func: TorchOp, /, *args: Any, **kwargs: Any) -> Any:
    written = written_by(func, args, kwargs)
    if written is not None:
        if not isinstance(written, Ragged):
            return across(func, args, kwargs)
        written._check_writable(func)
    lead = args[0] if args else None
    if not isinstance(lead, Ragged) and len(args) > 1:
        lead = args[1]  # As in `weight * x`.
    if not isinstance(lead, Ragged) or not isinstance(data := lead._data, Packed):
        return _broadcast(func, args, kwargs, written)
    if written is None and data.values.nbytes >= _UNREUSED_BYTES and prefers_items(lead):
        return _broadcast(func, args, kwargs, written)
    if (len(args) == 1 and not kwargs) or _SCALARS.issuperset(map(type, (*args[1:], *kwargs.values()))):
        out = func(data.values, *args[1:], **kwargs)
    elif values := _aligned_values(lead, data, (*args, *kwargs.values())):
        out = func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    else:
        return _broadcast(func, args, kwargs, written)
    if out is NotImplemented:  # As from `batch == None`.
        return out
    return lead if out is data.values else wrap(data.holding((out,)), lead._batch)


@handles(F.dropout)
def _dropout(func: TorchOp, x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if type(p) in (int, float) and (p == 0 or (0 <= p <= 1 and not training)):
        return x
    return pointwise(func, x, p=p, training=training, inplace=inplace)


def _aligned_values(lead: Ragged, data: Packed, operands: Sequence[Any]) -> list[Any] | None:
    """The usual case: batches packed alike, numbers, and plain tensors that span no row dimension."""
    values = []
    for operand in operands:
        if operand is lead:
            operand = data.values
        elif type(operand) in _SCALARS:
            pass
        elif isinstance(operand, Ragged):
            other = operand._data
            if (
                not isinstance(other, Packed)
                or other.n != data.n
                or operand._batch not in (lead._batch, None)
            ):
                return None
            if other.rows == data.rows and other.dims == data.dims:
                operand = other.values
            elif _broadcasts_in_rows(other.dims, data.dims, data.rows):
                operand = other.pack(data.rows)
            else:
                return None
        elif is_ordinary(operand) and operand.dim():
            first = len(data.dims) - operand.dim()
            if first <= max((*data.rows, lead._batch or 0)) or operand.shape != data.dims[first:]:
                return None
        elif isinstance(operand, RaggedSize):
            return None
        values.append(operand)
    return values


def _broadcasts_in_rows(own: tuple[Dim, ...], dims: tuple[Dim, ...], rows: Rows) -> bool:
    """Whether an operand has the same rows, and in the other dimensions the same size or 1."""
    if len(own) != len(dims):
        return False
    return all(not (size != dims[dim] and (size != 1 or dim in rows)) for dim, size in enumerate(own))


def _broadcast(func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any], written: Ragged | None) -> Any:
    operands = [*args, *kwargs.values()]
    rank = max(operand.dim() if isinstance(operand, Tensor) else 0 for operand in operands)
    batches = [operand for operand in operands if isinstance(operand, Ragged) and operand._batch is not None]
    if not batches and written is None:
        return _without_batch(func, operands, list(kwargs), rank)
    if not batches or (written is not None and (written.dim() != rank or written._batch is None)):
        return NotImplemented
    places = {x._batch + rank - x.dim() for x in batches if x._batch is not None}
    if len({x._data.n for x in batches}) > 1:
        return NotImplemented
    if len(places) > 1:
        return across(func, args, kwargs)
    batch, n = places.pop(), count_items(func, operands)
    for position, operand in enumerate(operands):
        if isinstance(operand, Tensor) and operand.dim():
            operands[position] = _beside(operand, batches[0], batch, rank)
            if operands[position] is None:
                return across(func, args, kwargs)
    out = _on_rows(func, operands, list(kwargs), written)
    if out is None:
        named_operands = dict(zip(kwargs, operands[len(args) :], strict=True))
        results = run_each(func, operands[: len(args)], named_operands, n)
        if not any(has_large_items(x) or isinstance(x._data, Loose) for x in batches):
            dispatch.note_fallback(func)
        out = wrap(Loose(results), batch)
    return out if written is None else written


def _without_batch(func: TorchOp, operands: list[Any], names: list[str], rank: int) -> Any:
    """For what differs by item and has no batch dimension, as positions and the angles made of them."""
    if not any(isinstance(operand, Ragged) for operand in operands):
        return NotImplemented
    count_items(func, operands)
    raised = [_at_rank(x, rank) if isinstance(x, Tensor) and x.dim() else x for x in operands]
    out = _on_rows(func, raised, names, None)
    return NotImplemented if out is None else out


def _at_rank(operand: Any, rank: int) -> Any:
    while operand.dim() < rank:
        operand = operand[None] if is_ordinary(operand) else unsqueeze(Tensor.unsqueeze, operand, 0)
    return operand


def _beside(operand: Any, x: Ragged, batch: int, rank: int) -> Ragged | Tensor | None:
    """An operand at the result's rank, cut by item if it runs along the batch; None if it cannot be."""
    operand = _at_rank(operand, rank)
    assert x._batch is not None
    if isinstance(operand, Ragged) and operand._batch is not None:
        return operand if operand._data.dims[batch] == x._data.dims[x._batch] else None
    if (operand.shape if is_ordinary(operand) else operand._data.dims)[batch] == 1:
        return operand
    return cut(operand, batch, x) if runs_along(operand, batch, x) else None


def _on_rows(func: TorchOp, operands: list[Any], names: list[str], written: Ragged | None) -> Ragged | None:
    """One call for all items, if every operand is either whole or constant over the row dimensions."""
    batches = [operand for operand in operands if isinstance(operand, Ragged)]
    if any(isinstance(operand, RaggedSize) for operand in operands) or not all(x.dim() for x in batches):
        return None
    lead = written if written is not None else max(batches, key=lambda x: (x._batch is not None, x.numel()))
    if prefers_items(lead) if written is None else isinstance(lead._data, Loose):
        return None
    for rows in [lead._rows()] if written is not None else [lead._rows(), lead._fewest_rows()]:
        if all(_spans(operand, lead, rows) for operand in operands):
            break
    else:
        return None
    values = [_rows_of(operand, lead, rows) for operand in operands]
    split = len(values) - len(names)
    return from_rows(func(*values[:split], **dict(zip(names, values[split:], strict=True))), lead, rows)


def _sizes(dims: Sequence[Dim], rows: Rows) -> list[Dim]:
    return [dims[dim] for dim in rows]


def _spans(operand: Any, lead: Ragged, rows: Rows) -> bool:
    """Whether an operand can be brought into the lead's rows at little cost."""
    if is_ordinary(operand):
        return operand.dim() == 0 or all(operand.shape[dim] == 1 for dim in rows)
    if not isinstance(operand, Ragged):
        return True
    own = _sizes(operand._data.dims, rows)
    if not set(operand.ragged_dims) <= set(rows):
        return False
    # Repeating a value per item sums its gradient one row at a time, which half precision cannot bear.
    repeatable = not has_large_items(lead) and not (operand.requires_grad and operand.dtype.itemsize < 4)
    return own == _sizes(lead._data.dims, rows) or (repeatable and all(size == 1 for size in own))


def _rows_of(operand: Any, lead: Ragged, rows: Rows) -> Any:
    if is_ordinary(operand):
        # Still of rank 1 or more, which matters to type promotion.
        return operand.squeeze(rows).unsqueeze(0) if operand.dim() else operand
    if not isinstance(operand, Ragged):
        return operand
    values = operand._data.pack(rows)
    sizes = _sizes(lead._data.dims, rows)
    if _sizes(operand._data.dims, rows) == sizes:
        return values
    counts = each(product(sizes), lead._data.n)
    return values.repeat_interleave(upload(counts, values.device), 0, output_size=sum(counts))


@handles(torch.where, Tensor.where)
def _where(func: TorchOp, first: Any, *args: Any, **kwargs: Any) -> Any:
    return pointwise(func, first, *args, **kwargs) if args or kwargs else NotImplemented


@handles(*CONVERSIONS)
def _convert(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The same function of each stored tensor; another batch among the arguments only lends its type."""
    if not kwargs and isinstance(x, Ragged) and len(args) == 1 and func is Tensor.to and args[0] is x.dtype:
        return x
    if any(isinstance(value, RaggedSize) for value in (*args, *kwargs.values())):
        return NotImplemented
    args = tuple(_specimen(arg) for arg in args)
    kwargs = {name: _specimen(value) for name, value in kwargs.items()}
    if not isinstance(x, Ragged):
        return func(x, *args, **kwargs)
    memory_format = kwargs.pop("memory_format", None)
    if func is Tensor.type and not args and not kwargs:
        return func(x._data.tensors[0])
    tensors = [func(tensor, *args, **kwargs) for tensor in x._data.tensors]
    if all(new is old for new, old in zip(tensors, x._data.tensors, strict=True)):
        if memory_format is None:
            return x
        shadow = (x._placement or Strides(x._data.dims)).shadow(largest(x._data.dims))
        return x if shadow.to(memory_format=memory_format) is shadow else x.clone(memory_format=memory_format)
    if dispatch.name_of(func) in ("real", "imag"):
        return x._view(x._data.holding(tensors), x._batch, every_other)
    if dispatch.name_of(func) in ("detach", "conj"):
        return x._view(x._data.holding(tensors), x._batch)
    return x._holding(tensors)


def _specimen(value: Any) -> Any:
    return value._data.tensors[0] if isinstance(value, Ragged) else value
