"""`len(x[0])` in a model. It means each item's length there, but Python makes it one number: the first's.

Reading it does no harm, and is how one looks at an item. So what raises is to go on computing with a batch,
in a function that was given one and has read such a size.
"""

import dis
import inspect
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.nests import map_tensors, tensors

from .errors import RaggedError

reader: ContextVar[FrameType | None] = ContextVar("ragged_size_reader", default=None)
"""The call that has read a ragged size of the first item."""

_LOOKS_ONLY = frozenset(["__get__", "allclose", "backward", "equal", "grad", "tolist", "unbind"])


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_library(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(("torch.", f"{__package__}."))


def _caller() -> FrameType:
    return next(frame for frame in _frames() if not _is_library(frame))


def _is_batch(value: Any) -> bool:
    return hasattr(type(value), "ragged_dims")


def _was_given_a_batch(frame: FrameType) -> bool:
    code = frame.f_code
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    for value in map(frame.f_locals.get, names) if names else ():
        parts = (
            list(value.values()) if isinstance(value, dict) else value if type(value) is tuple else [value]
        )
        if any(map(_is_batch, parts[:16])):
            return True
    return False


def _model_call() -> FrameType | None:
    """The innermost call that was given a batch, or its caller, as long as that was given one too."""
    found = None
    for frame in _frames():
        if _is_library(frame):
            continue
        if _was_given_a_batch(frame):
            found = frame
        elif found is not None and not frame.f_code.co_name.startswith("<"):
            break
    return found


def watched(item: Tensor, ragged: Sequence[int]) -> Tensor:
    """The first item, which inside a model notes when the size of a `ragged` dimension is read."""
    return FirstItem.of(item, ragged) if ragged and _model_call() else item


def note_sample(sample: Any, batch: Any) -> None:
    """`x[:1]` is a batch of its own. But to the call that cut it, its item still stands for all of them."""
    if batch.ragged_dims and _model_call():
        sample._sampled = (id(_caller()), batch._data.dims)


def sizes_meant(x: Any) -> Sequence[Any]:
    """The dimensions of a batch, or if the caller has just cut it as `x[:1]`, those of `x`."""
    frame, dims = x._sampled or (None, ())
    return dims if frame is not None and frame == id(_caller()) else x._data.dims


def shape_of_sample(x: Any, shape: Sequence[int]) -> Any:
    """The shape of `x[:1]`, which notes when a model reads a size that another item would not have."""
    ragged = [dim for dim, size in enumerate(sizes_meant(x)) if isinstance(size, tuple)]
    frames = (frame for frame in _frames() if frame.f_globals is not globals())
    asker = next(frame for frame in frames if frame.f_code.co_name not in ("shape", "size", "method"))
    return _WatchedShape.of(shape, ragged) if ragged and not _is_library(asker) else shape


def iterated(items: Sequence[Any], ragged: Sequence[int]) -> Iterator[Any]:
    """For `next(iter(x))`, which is `x[0]`. A loop over all items is no such thing."""
    if not ragged or "next" not in _caller().f_code.co_names:
        return iter(items)

    def one_by_one() -> Iterator[Any]:
        asker = _caller()
        called = dis.opname[asker.f_code.co_code[asker.f_lasti]] not in ("FOR_ITER", "UNPACK_SEQUENCE")
        yield watched(items[0], ragged) if called else items[0]
        reader.set(None)
        yield from items[1:]

    return one_by_one()


def check_reader(name: str, args: Sequence[Any]) -> None:
    """Raise if the call that read such a size is still running, and now computes with a batch."""
    if name in _LOOKS_ONLY:
        return
    index = args[1] if name == "__getitem__" else None
    if type(index) is int and index in (0, -1):
        return
    frame = reader.get()
    reader.set(None)
    # Code that asks for another item knows that there are several.
    if type(index) is not int and frame is not None and frame in _frames():
        raise RaggedError(
            f"{name} follows a reading of a ragged size of x[0] in {frame.f_code.co_name}(), "
            "as by len(x[0]), which is that of the first item alone. Write x.size(1) for the size of each "
            "item, or x.unbind()[0] if the first item is meant."
        )


class FirstItem(Tensor):
    """What `x[0]` gives inside a model, and what is computed from that and keeps a ragged size."""

    _tensor: Tensor
    _ragged: Sequence[int]  # The dimensions that would have another size for another item.

    @staticmethod
    def of(tensor: Tensor, ragged: Sequence[int]) -> Tensor:
        if not ragged:
            return tensor
        item = tensor.as_subclass(FirstItem)
        item._tensor, item._ragged = tensor, ragged
        return item

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "ragged_dims") for kind in types):
            return NotImplemented
        call = (args, kwargs or {})
        if (
            not kwargs
            and isinstance(args[0], FirstItem)
            and not any(isinstance(x, Tensor | list | tuple) for x in args[1:])
        ):
            item, args, kwargs = args[0], (args[0]._tensor, *args[1:]), {}  # The usual case, kept short.
        else:
            item = next(x for x in tensors(call) if isinstance(x, FirstItem))
            args, kwargs = map_tensors(lambda x: x._tensor if isinstance(x, FirstItem) else x, call)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if isinstance(result, torch.Size):
            return _WatchedShape.of(result, item._ragged) if _asked_by_model() else result
        if name in ("__len__", "size", "numel", "nelement") and _asked_by_model():
            asked = [0] if name == "__len__" else [*args[1:], *kwargs.values()] or item._ragged
            _note([dim % item._tensor.dim() for dim in asked], item._ragged)
        if result is item._tensor:
            return item
        dense = type(result) is Tensor and result.layout == torch.strided and not result.is_nested
        return FirstItem.of(result, item._inherited(result.shape)) if dense else result

    def _inherited(self, shape: Sequence[int]) -> Sequence[int]:
        """The dimensions of a result that have one of the ragged sizes, or a multiple, as after `flatten`."""
        sizes = self._tensor.shape
        if shape == sizes:
            return self._ragged
        ragged = [sizes[dim] for dim in self._ragged]
        return [
            dim
            for dim, size in enumerate(shape)
            if size in ragged or (size not in sizes and any(own > 1 and size % own == 0 for own in ragged))
        ]


def _note(dims: Sequence[int], ragged: Sequence[int]) -> None:
    if any(dim in ragged for dim in dims):
        reader.set(_model_call())


def _asked_by_model() -> bool:
    """torch's own Python code, which prints and compares tensors, asks for sizes too."""
    frames = (frame for frame in _frames() if frame.f_globals is not globals())
    # `len` is written in Python, and reaches its override through `handle_torch_function`.
    asker = next(
        frame for frame in frames if frame.f_code.co_name not in ("handle_torch_function", "__len__")
    )
    return not _is_library(asker)


class _WatchedShape(tuple[int, ...]):
    """Stands for a `torch.Size`, which allows no subclass. Printing it or comparing it reads no size."""

    _ragged: Sequence[int]

    @staticmethod
    def of(shape: Sequence[int], ragged: Sequence[int]) -> "_WatchedShape":
        watched = _WatchedShape(shape)
        watched._ragged = ragged
        return watched

    def __getitem__(self, index: Any) -> Any:
        found, dims = super().__getitem__(index), range(len(self))[index]
        _note(dims if isinstance(index, slice) else [dims], self._ragged)
        return torch.Size(found) if isinstance(index, slice) else found

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def numel(self) -> int:
        return math.prod(self)

    def __repr__(self) -> str:
        return f"torch.Size({list(super().__iter__())})"
