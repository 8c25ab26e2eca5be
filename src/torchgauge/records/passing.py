"""Making `assert record.passed` mean what it says, where `passed` is a method."""

import functools
from collections.abc import Callable
from typing import Any


class Passed(functools.partial[bool]):
    """A record's `passed`, which is as true as calling it would be. Any other method is always true."""

    def __bool__(self) -> bool:
        return self()

    def __repr__(self) -> str:
        return f"<passed: {self()}>"


class GateMethod:
    """Decorates `passed`. The class goes on showing the plain function."""

    def __init__(self, method: Callable[..., bool]) -> None:
        self._method = method

    def __get__(self, record: object, _: type | None = None) -> Callable[..., Any]:
        return self._method if record is None else Passed(self._method, record)
