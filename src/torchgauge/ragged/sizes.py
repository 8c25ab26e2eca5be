"""Sizes that differ from item to item: `Dim` inside the package, `RaggedSize` and `Shape` for users."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from . import dispatch, shortcuts
from .errors import RaggedError

Dim = int | tuple[int, ...]
"""The size of one dimension: an int where all items agree, else one size per item."""


def dim_of(sizes: Iterable[int]) -> Dim:
    sizes = tuple(sizes)
    return sizes[0] if sizes.count(sizes[0]) == len(sizes) else sizes


def dims_of(shapes: Iterable[Sequence[int]]) -> tuple[Dim, ...]:
    """The dimensions of items that have these shapes."""
    return tuple(map(dim_of, zip(*shapes, strict=True)))


def each(dim: Dim, n: int) -> tuple[int, ...]:
    """The size of each of the `n` items."""
    return dim if isinstance(dim, tuple) else (dim,) * n


def total(dim: Dim, n: int) -> int:
    return sum(dim) if isinstance(dim, tuple) else dim * n


def product(dims: Iterable[Dim]) -> Dim:
    return _product(*dims)


@functools.lru_cache(maxsize=32)
def _product(*dims: Dim) -> Dim:
    factor = 1
    varying: tuple[int, ...] | None = None
    for dim in dims:
        if isinstance(dim, tuple):
            varying = dim if varying is None else tuple(map(operator.mul, varying, dim))
        else:
            factor *= dim
    if varying is None:
        return factor
    return dim_of(varying if factor == 1 else (size * factor for size in varying))


def transform(dim: Dim, function: Callable[[int], int]) -> Dim:
    return dim_of(map(function, dim)) if isinstance(dim, tuple) else function(dim)


def has_empty(dims: Iterable[Dim]) -> bool:
    """Whether some item has no elements."""
    return any(0 in dim if isinstance(dim, tuple) else dim == 0 for dim in dims)


def describe(values: Any) -> str:
    return f"{min(values)}..{max(values)}" if isinstance(values, tuple) else str(values)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "RaggedSize", other: Any) -> Any:
        if isinstance(other, RaggedSize):
            others = other.values
            if len(others) != len(self.values):
                raise RaggedError(f"cannot combine sizes of {len(self.values)} and of {len(others)} items")
        elif isinstance(other, int | float):
            others = (other,) * len(self.values)
        else:
            return NotImplemented
        operands = (others, self.values) if reflected else (self.values, others)
        return size_of(map(function, *operands))

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: size_of(function(value, *args) for value in self.values)


class RaggedSize:
    """The size of a ragged dimension, or a number computed from one: a value per item.

    It supports arithmetic, and goes into `view`, `reshape`, `interpolate` and the like. A result on which
    all items agree is a plain number, so `h > 0` is `True`.
    """

    __slots__ = ("is_dim", "values")

    def __init__(self, values: Iterable[Any], is_dim: bool = False) -> None:
        self.values = tuple(values)
        self.is_dim = is_dim  # Whether this is a batch's own size, and so known to be integers.

    def tolist(self) -> list[Any]:
        """The value for each item."""
        return list(self.values)

    def __repr__(self) -> str:
        return describe(self.values)

    def __hash__(self) -> NoReturn:
        self._refuse("a key of a dictionary, a set or a cache")

    def __len__(self) -> NoReturn:
        raise RaggedError(
            f"a ragged size ({self!r}) is neither one number nor a sequence. "
            "For a tensor with a value per item, write torch.tensor(size.tolist())."
        )

    def __getitem__(self, index: Any) -> NoReturn:
        self.__len__()  # With this method `torch.tensor` asks for a length, and so gives that message.

    def _refuse(self, use: str) -> NoReturn:
        raise RaggedError(
            f"{use} needs one number, but this ragged size is {self!r}, depending on the item. "
            "Run this code on each item with Ragged.map, or, if the size slices a plain tensor, "
            "inside `with torchgauge.ragged.ragged_slices():`."
        )

    def __int__(self) -> NoReturn:
        self._refuse("int()")

    def __float__(self) -> NoReturn:
        self._refuse("float()")

    def __index__(self) -> NoReturn:
        self._refuse("an index, a slice or range()")

    def __bool__(self) -> bool:
        if any(self.values) and not all(self.values):
            answer = shortcuts.general_branch(self.values, sys._getframe(1))
            if answer is None:
                self._refuse("bool(), as in `if`, `min` or `max`,")
            return answer
        return bool(self.values[0])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "ragged_dims") for kind in types):
            return NotImplemented  # A Ragged among the arguments knows better.
        return dispatch.call(func, args, kwargs or {})

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __lshift__, __rshift__ = _arithmetic(operator.lshift), _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_), _arithmetic(operator.and_, True)
    __or__, __ror__ = _arithmetic(operator.or_), _arithmetic(operator.or_, True)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(abs)
    __floor__, __ceil__ = _unary(math.floor), _unary(math.ceil)
    __trunc__, __round__ = _unary(math.trunc), _unary(round)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


def size_of(values: Iterable[Any]) -> Any:
    """A plain number if all items agree, else a `RaggedSize`."""
    size = dim_of(values)
    return RaggedSize(size) if isinstance(size, tuple) else size


def public(dim: Dim) -> Any:
    return RaggedSize(dim, True) if isinstance(dim, tuple) else dim


def private(size: Any) -> Dim:
    """The `Dim` for a size that a caller gave."""
    if isinstance(size, RaggedSize):
        return size.values if size.is_dim else tuple(map(operator.index, size.values))
    return operator.index(size)


class Shape(tuple[Any, ...]):
    """Like `torch.Size`, but with a `RaggedSize` for each ragged dimension."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> "Shape":
        return Shape(super().__add__(other))  # Else a `torch.Size` on the right would try to make one of it.

    def numel(self) -> Any:
        return math.prod(self)

    def __repr__(self) -> str:
        return f"Shape({list(self)})"
