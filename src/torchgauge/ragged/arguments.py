"""Reading the arguments of a torch call: what varies by item, the dimensions it names, what it writes to."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from torchgauge._torch.ragged import operator_signatures

from .batch import Ragged, is_ordinary, wrap
from .dispatch import TorchOp, name_of
from .errors import RaggedError
from .sizes import RaggedSize, each, product
from .storage import Loose

NESTS = (list, tuple, dict, slice)
_DIM_PARAMETERS = frozenset(["dim", "dims", "dim0", "dim1", "dim2", "dimension"])


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested lists, tuples, dicts and slices."""
    if isinstance(value, NESTS):
        for part in parts_of(value):
            if isinstance(part, NESTS):
                yield from leaves(part)
            else:
                yield part
    else:
        yield value


def parts_of(nest: Any) -> Iterable[Any]:
    if isinstance(nest, dict):
        return nest.values()
    return (nest.start, nest.stop, nest.step) if isinstance(nest, slice) else nest


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of a nest with every leaf replaced, in the order of `leaves`."""
    if isinstance(value, list | tuple):
        return rebuild(value, [substitute(part, replace) for part in value])
    if isinstance(value, dict):
        return {key: substitute(part, replace) for key, part in value.items()}
    if isinstance(value, slice):
        return slice(replace(value.start), replace(value.stop), replace(value.step))
    return replace(value)


def rebuild(like: Any, parts: list[Any]) -> Any:
    """A list, a tuple or a named tuple like another."""
    if isinstance(like, list):
        return parts
    if hasattr(like, "_make"):
        return like._make(parts)
    return type(like)(parts) if hasattr(like, "n_fields") else tuple(parts)


def count_items(func: TorchOp, operands: Any) -> int:
    """The number of items, on which all batches and ragged sizes among the operands must agree."""
    counts = {
        leaf._data.n if isinstance(leaf, Ragged) else len(leaf.values)
        for leaf in leaves(operands)
        if isinstance(leaf, Ragged | RaggedSize)
    }
    if len(counts) > 1:
        raise RaggedError(f"{name_of(func)} got batches of {' and '.join(map(str, sorted(counts)))} items")
    return counts.pop()


def per_item(value: Any, n: int, written: Any = None) -> Sequence[Any]:
    """What a nest of arguments is for each of the `n` items. The batch `written` gives writable slices."""
    if isinstance(value, Ragged):
        return value._data.slices(writable=value is written)
    if isinstance(value, RaggedSize):
        return value.values
    if not any(isinstance(leaf, Ragged | RaggedSize) for leaf in leaves(value)):
        return [value] * n
    if isinstance(value, slice):
        return [slice(*parts) for parts in per_item((value.start, value.stop, value.step), n)]
    if isinstance(value, dict):
        return [dict(zip(value, parts, strict=True)) for parts in per_item(tuple(value.values()), n, written)]
    rows = zip(*(per_item(part, n, written) for part in value), strict=True)
    return list(map(list, rows)) if isinstance(value, list) else list(rows)


def written_by(func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The argument that a call changes in place, if any."""
    if kwargs and kwargs.get("out") is not None:
        return kwargs["out"]
    return args[0] if args and (kwargs.get("inplace") or _is_in_place(func)) else None


@functools.lru_cache(maxsize=4096)
def _is_in_place(func: TorchOp) -> bool:
    name = name_of(func).split(".")[0]
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    return name.endswith("_")


_NOT_IN_PLACE = frozenset(["__int__", "__index__", "__invert__", "__iter__"])


def named_dims(func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """The dimensions that a call works along, whether given or by default, as written (negative ones too)."""
    given: list[Any] = [value for name, value in kwargs.items() if name in _DIM_PARAMETERS]
    defaults: list[Any] = []
    for position, name, default in _dim_parameters(func):
        if position < len(args):
            given.append(args[position:] if name == "dims" else args[position])
        elif name not in kwargs:
            defaults.append(default)
    dims = [dim for dim in leaves(given) if type(dim) is int]
    return dims or [dim for dim in leaves(defaults) if type(dim) is int]


@functools.lru_cache(maxsize=4096)
def _dim_parameters(func: TorchOp) -> list[tuple[int, str, Any]]:
    signatures = operator_signatures(name_of(func).split(".")[0])
    if inspect.isfunction(func):
        parameters = inspect.signature(func).parameters.values()
        if not any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
            signatures = [[(parameter.name, parameter.default) for parameter in parameters]]
    return [
        (position, name, default)
        for signature in signatures
        for position, (name, default) in enumerate(signature)
        if name in _DIM_PARAMETERS
    ]


def cut(operand: Tensor | Ragged, dim: int, batch: Ragged) -> Ragged:
    """Give each item its own part of an operand whose dimension `dim` runs along the batch."""
    if not isinstance(operand, Ragged):
        return batch._split_like(operand, dim)
    assert batch._batch is not None
    extents = each(batch._data.dims[batch._batch], batch._data.n)
    pairs = enumerate(zip(operand._data.slices(), extents, strict=True))
    return wrap(Loose([part.narrow(dim, item * extent, extent) for item, (part, extent) in pairs]), dim)


def runs_along(operand: Any, dim: int, batch: Ragged) -> bool:
    """Whether a dimension of an operand without a batch dimension is as long as the batch."""
    if is_ordinary(operand):
        return batch._fits(operand, dim)
    assert batch._batch is not None
    return bool(operand._data.dims[dim] == product([batch._data.dims[batch._batch], batch._data.n]))


def normalized(dim: Any, rank: int) -> int:
    """A dimension counted from the front."""
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in [{-rank}, {rank - 1}], but got {dim})")
    return int(dim) % rank


def sizes_given(sizes: Sequence[Any]) -> Sequence[Any]:
    """The sizes (or dimensions) of a call that takes either `f(2, 3)` or `f((2, 3))`."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
