"""What a setup function gives back."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from torchgauge.errors import InputError


class Skip(Exception):
    """Raise in setup to drop a case: `raise tg.Skip("needs a GPU")`."""


@dataclass(frozen=True)
class Step:
    """The long form of a step.

    Args:
        run: The call that is timed.
        result: Turns what `run` returns into tensors and numbers to compare. Untimed.
        reset: Restores what `run` mutated, between calls. Untimed.
        items: How many items (images, tokens) a call handles, which gives throughput.
        differs: Why this variant is known to give another answer. It is timed and marked.
        notes: Facts about the case, shown as extra columns: `{"padding": 0.86}`.
        rtol: The error allowed in an output, as a share of its scale. The default follows the dtype.
        atol: Absolute error allowed on top of that.
    """

    run: Callable[[], Any]
    result: Callable[[Any], Any] | None = None
    reset: Callable[[], Any] | None = None
    items: float | None = None
    differs: str | None = None
    _: KW_ONLY
    notes: Mapping[str, str | float] | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name in ("run", "result", "reset"):
            value = getattr(self, name)
            if not callable(value) and (name == "run" or value is not None):
                raise InputError(f"Step's `{name}` must be a function, not {type(value).__name__}")
        for name in ("items", "rtol", "atol"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(f"Step's `{name}` must be a number from 0 up, not {value!r}")
        if self.differs is not None and not isinstance(self.differs, str):
            raise InputError(f"Step's `differs` must be the reason as text, not {self.differs!r}")
