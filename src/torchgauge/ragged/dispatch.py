"""Routes each torch call to its fast path, and keeps count of the calls that ran item by item."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

TorchOp = Callable[..., Any]
_Handler = TypeVar("_Handler", bound=TorchOp)

OTHERWISE: Any = object()
"""The key of the handler that takes what no other does."""

_handlers: dict[Any, TorchOp] = {}
followers: dict[Any, TorchOp] = {}
_counters: ContextVar[tuple[Counter[str], ...]] = ContextVar("ragged_fallbacks", default=())


def named(names: str, *spaces: Any) -> list[TorchOp]:
    """Every spelling that this torch has of some operators: as a function, as a method, and in place."""
    found = (
        getattr(space, name + suffix, None)
        for space in spaces or (torch, torch.Tensor, F)
        for name in names.split()
        for suffix in ("", "_")
    )
    return [function for function in found if callable(function)]


def handles(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Register a handler, which gets the function and then its arguments.

    A handler declines a call by returning `NotImplemented`, or by having no parameter for an argument.
    """

    def register(handler: _Handler) -> _Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


def follows(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Register what runs after these functions, and gets the result, the arguments and the keywords."""

    def register(follower: _Handler) -> _Handler:
        followers.update(dict.fromkeys(functions, follower))
        return follower

    return register


def call(func: TorchOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a torch function that has a `Ragged` or a `RaggedSize` among its arguments."""
    if kwargs:
        if not args and "input" in kwargs:
            args = (kwargs["input"],)
            kwargs = {key: value for key, value in kwargs.items() if key != "input"}
        if "axis" in kwargs:
            kwargs = {("dim" if key == "axis" else key): value for key, value in kwargs.items()}
        if "out" in kwargs:
            if kwargs["out"] is not None:
                return _handlers[OTHERWISE](func, *args, **kwargs)
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    handler = _handlers.get(func)
    if handler is not None:
        try:
            result = handler(func, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # The handler did start, so this is no mere mismatch of signatures.
        else:
            if result is not NotImplemented:
                return result
    return _handlers[OTHERWISE](func, *args, **kwargs)


def name_of(func: TorchOp) -> str:
    """What to call a function in messages and in `fallbacks`."""
    return str(getattr(func, "__name__", None) or getattr(func, "name", func))


@contextmanager
def fallbacks() -> Iterator[Counter[str]]:
    """Count, by name, the operations in this block that had no fast path and ran item by item.

    >>> from torchgauge.ragged import Ragged
    >>> with fallbacks() as slow:
    ...     _ = Ragged([torch.ones(2), torch.ones(3)]).sin().cumsum(1)
    >>> dict(slow)
    {'cumsum': 1}
    """
    counter: Counter[str] = Counter()
    token = _counters.set((*_counters.get(), counter))
    try:
        yield counter
    finally:
        _counters.reset(token)


def note_fallback(func: TorchOp) -> None:
    for counter in _counters.get():
        counter[name_of(func)] += 1
