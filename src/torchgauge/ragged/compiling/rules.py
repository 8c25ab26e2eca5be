"""The operations that a graph can hold. Dynamo traces this code, so it must never read a length.

A rule gets the function, the first operand and its stream, and the other arguments. It returns
`NotImplemented` to end the graph.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchgauge._torch.tracing import constant, tracing_custom_function

from .. import products, varlen
from ..arguments import written_by
from ..batch import Ragged
from ..dispatch import TorchOp, named
from ..ops.pointwise import POINTWISE
from ..ops.views import spellings
from ..sizes import RaggedSize
from . import operators
from .streams import RuledSize, Stream, batch_of, stream_of

_rules: list[TorchOp] = []
_numbers: dict[TorchOp, int] = {}


def has_rule(func: TorchOp) -> bool:
    return func in _numbers


def _rule(*functions: TorchOp) -> Callable[[TorchOp], TorchOp]:
    def register(rule: TorchOp) -> TorchOp:
        _numbers.update(dict.fromkeys(functions, len(_rules)))
        _rules.append(rule)
        return rule

    return register


@constant
def _rule_for(func: TorchOp, count: int, names: tuple[str, ...]) -> int:
    """The number of the rule that takes this call, or -1. An eager call raises inside a custom function."""
    if func not in _numbers or "out" in names or tracing_custom_function():
        return -1
    try:
        inspect.signature(_rules[_numbers[func]]).bind(*[None] * (count + 2), **dict.fromkeys(names))
    except TypeError:
        return -1
    return _numbers[func]


def traced(func: TorchOp, args: Any, kwargs: dict[str, Any]) -> Any:
    number = _rule_for(func, len(args), tuple(kwargs))
    if number < 0 or not args:
        return NotImplemented
    rule = _rules[number]
    stream = stream_of(args[0]) if isinstance(args[0], Ragged) else None
    if stream is None and rule is not _pointwise and rule is not _cat:
        return NotImplemented
    return rule(func, args[0], stream, *args[1:], **kwargs)


def _is_shared(*values: Any) -> bool:
    return all(
        _is_shared(*value)
        if isinstance(value, (list, tuple))
        else not isinstance(value, (Ragged, RaggedSize))
        for value in values
    )


def _is_even(stream: Stream, *dims: Any) -> bool:
    """Whether these dimensions exist, and are neither the batch nor the length."""
    rank = stream.values.dim() + 1
    return all(
        isinstance(dim, int) and -rank <= dim < rank and dim % rank not in (stream.batch, stream.length)
        for dim in dims
    )


def _same_lengths(one: Stream, other: Stream) -> bool:
    return one.ruler.offsets is other.ruler.offsets


def _like(whole: Tensor, stream: Stream, base: Ragged | None = None) -> Ragged:
    return batch_of(whole, stream.ruler, stream.batch, stream.length, base)


def _without(whole: Tensor, stream: Stream, dims: list[int], base: Ragged | None = None) -> Ragged:
    """The batch of a result that has lost these dimensions."""
    dims = [dim % (stream.values.dim() + 1) for dim in dims]
    batch, length = (at - len([dim for dim in dims if dim < at]) for at in (stream.batch, stream.length))
    return batch_of(whole, stream.ruler, batch, length, base)


@constant
def _writes(func: TorchOp, inplace: bool) -> bool:
    return written_by(func, [True], {"inplace": inplace}) is not None


_OPERATORS = "add sub mul truediv radd rmul iadd isub imul itruediv lt le gt ge neg abs"
_CONVERSIONS = "bfloat16 bool clone contiguous detach double float half int long to ones_like zeros_like"


@_rule(*POINTWISE, *named(_CONVERSIONS, torch, Tensor), torch.where)
@_rule(*(getattr(Tensor, f"__{name}__") for name in _OPERATORS.split()))
def _pointwise(func: TorchOp, first: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = [first, *args, *kwargs.values()]
    streams = [stream_of(x) for x in operands if isinstance(x, Ragged)]
    lead = streams[0] if streams else None
    if lead is None or (func is torch.where and len(operands) == 1):
        return NotImplemented
    # Counted from the end, as broadcasting does.
    places = [at - lead.values.dim() - 1 for at in (lead.batch, lead.length)]
    values = []
    for x in operands:
        if isinstance(x, Ragged):
            own = stream_of(x)
            if own is None or not _same_lengths(own, lead):
                return NotImplemented
            if [at - own.values.dim() - 1 for at in (own.batch, own.length)] != places:
                return NotImplemented
            x = own.whole()
        elif isinstance(x, RaggedSize) or (
            isinstance(x, Tensor) and any(-at <= x.dim() and x.shape[at] != 1 for at in places)
        ):
            return NotImplemented
        values.append(x)
    writes = _writes(func, bool(kwargs.get("inplace")))
    if (writes or func is Tensor.to) and not isinstance(first, Ragged):
        return NotImplemented
    out = func(*values[: 1 + len(args)], **dict(zip(kwargs, values[1 + len(args) :], strict=True)))
    if writes or out is values[0]:
        return first
    if out.device != lead.values.device or out.dim() <= lead.values.dim():
        return NotImplemented
    base = first if func is Tensor.detach else None
    return batch_of(out, lead.ruler, out.dim() + places[0], out.dim() + places[1], base)


@_rule(Tensor.type_as)
def _type_as(func: TorchOp, x: Ragged, stream: Stream, other: Tensor) -> Any:
    return _pointwise(Tensor.to, x, stream, other.device, other.dtype)


_mkl_is_slow = constant(lambda: products.mkl_is_slow())


def _times(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        rows.is_cpu
        and rows.dtype == torch.float32
        and _mkl_is_slow()
        and not torch.is_autocast_enabled("cpu")
    ):
        return operators.linear(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    return F.linear(rows, weight, bias)


@_rule(F.linear)
def _linear(func: TorchOp, x: Ragged, stream: Stream, weight: Any, bias: Any = None) -> Any:
    if not (_is_shared(weight, bias) and _is_even(stream, -1)) or weight.dim() != 2:
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    return _like(_times(stream.whole(), weight, bias), stream)


@_rule(*spellings("matmul"), Tensor.__matmul__)
def _matmul(func: TorchOp, x: Ragged, stream: Stream, other: Any) -> Any:
    return _linear(func, x, stream, other.T) if _is_shared(other) and other.dim() == 2 else NotImplemented


@_rule(F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm)
def _layer_norm(func: TorchOp, x: Ragged, stream: Stream, shape: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_shared(shape, args, list(kwargs.values())) or not _is_even(stream, *range(-len(shape), 0)):
        return NotImplemented
    return _like(func(stream.whole(), shape, *args, **kwargs), stream)


@_rule(F.embedding)
def _embedding(func: TorchOp, x: Ragged, stream: Stream, weight: Any, *args: Any, **kwargs: Any) -> Any:
    by_frequency = args[3] if len(args) > 3 else kwargs.get("scale_grad_by_freq")
    if not _is_shared(weight) or by_frequency:
        return NotImplemented
    return _like(func(stream.whole(), weight, *args, **kwargs), stream)


@_rule(F.softmax, F.log_softmax, F.glu, *spellings("softmax", "log_softmax", "cumsum"))
def _along(func: TorchOp, x: Ragged, stream: Stream, dim: Any, *args: Any, **kwargs: Any) -> Any:
    return (
        _like(func(stream.whole(), dim, *args, **kwargs), stream) if _is_even(stream, dim) else NotImplemented
    )


@_rule(*spellings("sum", "mean", "amax", "amin"))
def _reduce(func: TorchOp, x: Ragged, stream: Stream, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None and not keepdim:
        return func(stream.values)
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    if not dims or not _is_even(stream, *dims):
        return NotImplemented
    return _without(func(stream.whole(), dims, keepdim), stream, [] if keepdim else dims)


def _listed(sizes: tuple[Any, ...]) -> list[Any]:
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes)


@_rule(*spellings("permute"))
def _permute(func: TorchOp, x: Ragged, stream: Stream, *order: Any) -> Any:
    whole = stream.whole().permute(_listed(order))
    dims = [dim % whole.dim() for dim in _listed(order)]
    return batch_of(whole, stream.ruler, dims.index(stream.batch), dims.index(stream.length), x)


@_rule(*spellings("transpose"))
def _transpose(func: TorchOp, x: Ragged, stream: Stream, dim0: int, dim1: int) -> Any:
    order = list(range(stream.values.dim() + 1))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(func, x, stream, order)


@_rule(*spellings("unsqueeze"))
def _unsqueeze(func: TorchOp, x: Ragged, stream: Stream, dim: int) -> Any:
    whole = stream.whole().unsqueeze(dim)
    batch, length = (at + 1 if dim % whole.dim() <= at else at for at in (stream.batch, stream.length))
    return batch_of(whole, stream.ruler, batch, length, x)


def _reshaped(x: Ragged, stream: Stream, tail: list[Any]) -> Any:
    """With new sizes after the first two dimensions, which are the batch and the length."""
    whole = stream.whole()
    out = whole.reshape(*whole.shape[:2], *tail)
    return _like(out, stream, x if whole.is_contiguous() else None)


@_rule(Tensor.view, *spellings("reshape"))
def _reshape(func: TorchOp, x: Ragged, stream: Stream, *given: Any) -> Any:
    sizes = _listed(given)
    if len(sizes) < 2 or stream.batch + stream.length != 1 or not _is_shared(sizes[2:], sizes[stream.batch]):
        return NotImplemented
    count, length, tail = sizes[stream.batch], sizes[stream.length], sizes[2:]
    if isinstance(length, RaggedSize):
        fits = isinstance(length, RuledSize) and length.ruler.offsets is stream.ruler.offsets
    else:
        fits = length == -1 or (isinstance(stream.ruler.size, int) and length == stream.ruler.size)
    fits = fits and (count == -1 or count == stream.ruler.offsets.shape[0] - 1)
    left_open = count == -1 or (not isinstance(length, RaggedSize) and length == -1)
    if not fits or ((left_open or -1 not in tail) and math.prod(tail) != math.prod(stream.values.shape[1:])):
        return NotImplemented
    return _reshaped(x, stream, tail)


@_rule(*spellings("flatten"))
def _flatten(func: TorchOp, x: Ragged, stream: Stream, start_dim: int, end_dim: int = -1) -> Any:
    if stream.batch + stream.length != 1 or not _is_even(stream, start_dim, end_dim):
        return NotImplemented
    return _reshaped(x, stream, list(stream.whole().flatten(start_dim, end_dim).shape[2:]))


@_rule(*spellings("unflatten"))
def _unflatten(func: TorchOp, x: Ragged, stream: Stream, dim: int, sizes: Any) -> Any:
    if stream.batch + stream.length != 1 or not (_is_even(stream, dim) and _is_shared(sizes)):
        return NotImplemented
    return _like(stream.whole().unflatten(dim, sizes), stream, x)


@_rule(*spellings("chunk", "split"))
def _split(func: TorchOp, x: Ragged, stream: Stream, how: Any, dim: int = 0) -> Any:
    if not (_is_even(stream, dim) and _is_shared(how)):
        return NotImplemented
    return tuple([_like(part, stream, x) for part in func(stream.whole(), how, dim)])


@_rule(*spellings("unbind"))
def _unbind(func: TorchOp, x: Ragged, stream: Stream, dim: int = 0) -> Any:
    if not _is_even(stream, dim):
        return NotImplemented
    return tuple([_without(part, stream, [dim], x) for part in stream.whole().unbind(dim)])


@_rule(Tensor.__getitem__)
def _getitem(func: TorchOp, x: Ragged, stream: Stream, index: Any) -> Any:
    """`x[..., a:b]`, and `x[i]` along an even dimension."""
    if isinstance(index, int) and not isinstance(index, bool) and _is_even(stream, 0):
        return _without(stream.whole()[index], stream, [0], x)
    if not (isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis and _is_even(stream, -1)):
        return NotImplemented
    if not (isinstance(index[1], slice) and _is_shared(index[1].start, index[1].stop, index[1].step)):
        return NotImplemented
    return _like(stream.whole()[index], stream, x)


@_rule(torch.cat)
def _cat(func: TorchOp, tensors: Any, _: Any, dim: int = 0) -> Any:
    streams: list[Any] = [stream_of(x) if isinstance(x, Ragged) else None for x in tensors]
    lead = streams[0]
    for own in streams:
        if (
            own is None
            or (own.batch, own.length) != (lead.batch, lead.length)
            or not _same_lengths(own, lead)
        ):
            return NotImplemented
    return (
        _like(torch.cat([own.whole() for own in streams], dim), lead)
        if _is_even(lead, dim)
        else NotImplemented
    )


_choose = constant(lambda *args: varlen.choose(*args))


def _attend(
    operands: list[Tensor], queries: Stream, keys: Stream, dropout: float, causal: bool, scale: Any
) -> Tensor:
    """On (rows, heads, width)."""
    query, key, value = (x.to(products.autocast_dtype(x.device, x.dtype)) for x in operands)
    rulers = queries.ruler, keys.ruler
    # Under `dynamic=True` these are symbols, and a constant function needs their values.
    widths = tuple([range(x.shape[2]).stop for x in (key, value)])
    drops = True if dropout > 0 else False  # noqa: SIM210
    kernel = _choose(query.device, query.dtype, widths, drops, causal and not _same_lengths(queries, keys))
    if kernel is not None and dropout < 1:
        offsets, bounds = [one.device_offsets for one in rulers], [one.bound.shape[0] for one in rulers]
        return varlen.attend(kernel, [query, key, value], offsets, bounds, dropout, causal, scale)
    seed = torch.randint(1 << 62, (), device="cpu") if drops else None
    return operators.attention(
        query, key, value, rulers[0].offsets, rulers[1].offsets, seed, dropout, causal, scale
    )


def _memory(query: Stream, key: Any, value: Any) -> Any:
    """The streams of the keys and the values, if they go with each other and with the queries."""
    streams: list[Any] = [stream_of(x) if isinstance(x, Ragged) else None for x in (key, value)]
    for own in streams:
        if own is None or (own.batch, own.length, own.values.dim()) != (
            query.batch,
            query.length,
            query.values.dim(),
        ):
            return None
    same_count = streams[0].ruler.offsets.shape[0] == query.ruler.offsets.shape[0]
    return streams if same_count and _same_lengths(*streams) else None


@_rule(F.scaled_dot_product_attention)
def _attention(
    func: TorchOp,
    x: Ragged,
    query: Stream,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    memory = _memory(query, key, value)
    if memory is None or attn_mask is not None or not _is_shared(scale):
        return NotImplemented
    if (query.batch, query.length, query.values.dim()) != (0, 2, 3):
        return NotImplemented
    q, k, v = query.values, memory[0].values, memory[1].values
    heads_fit = q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0)
    if not heads_fit or k.shape[1] != v.shape[1] or q.shape[2] != k.shape[2]:
        return NotImplemented
    out = _attend([q, k, v], query, memory[0], dropout_p, is_causal, scale)
    return _like(out.transpose(0, 1).unsqueeze(0), query)


@_rule(F.multi_head_attention_forward)
def _multi_head_attention(
    func: TorchOp, x: Ragged, query: Stream, key: Any, value: Any, *args: Any, **options: Any
) -> Any:
    """As `nn.MultiheadAttention` calls it, with `need_weights=False`, and no mask but a causal one."""
    memory = _memory(query, key, value)
    if memory is None or len(args) != 10 or (query.batch, query.length, query.values.dim()) != (1, 0, 2):
        return NotImplemented
    width, heads, in_weight, in_bias, bias_k, _, zero_attn, dropout, out_weight, out_bias = args
    causal, extras = options.get("is_causal", False), ("key_padding_mask", "static_k", "static_v")
    if options.get("need_weights", True) or zero_attn or bias_k is not None:
        return NotImplemented
    if any(options.get(name) is not None for name in extras) or (
        options.get("attn_mask") is not None and not causal
    ):
        return NotImplemented
    if options.get("use_separate_proj_weight"):
        weights = [options["q_proj_weight"], options["k_proj_weight"], options["v_proj_weight"]]
    else:
        weights = in_weight.chunk(3)
    if query is memory[0] and query is memory[1] and not options.get("use_separate_proj_weight"):
        projected = list(_times(query.values, in_weight, in_bias).chunk(3, 1))
    else:
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        projected = [_times(own.values, weights[at], biases[at]) for at, own in enumerate([query, *memory])]
    operands = [rows.unflatten(1, (heads, width // heads)) for rows in projected]
    mixed = _attend(
        operands, query, memory[0], dropout if options.get("training", True) else 0.0, causal, None
    )
    return _like(_times(mixed.flatten(1), out_weight, out_bias).unsqueeze(1), query), None
