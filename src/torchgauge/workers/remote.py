"""Naming code that only a worker may import, in a way that the type checker follows.

    if TYPE_CHECKING:
        from torchgauge.measure import timing
    else:
        timing = remote.module("torchgauge.measure.timing")

`launcher.host(timing.open_timer, case, "cpu")` then has its arguments checked, and gives a `Worker[Timer]`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple


class Name(NamedTuple):
    """A function or class, by where to import it from."""

    module: str
    attribute: str

    def find(self) -> Any:
        return getattr(import_module(self.module), self.attribute)


class Attributes:
    """Each attribute is what `make` makes of its name."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._make(name)


def module(name: str) -> Any:
    return Attributes(lambda attribute: Name(name, attribute))


def name_of(function: Any) -> Name:
    return function if isinstance(function, Name) else Name(function.__module__, function.__name__)
