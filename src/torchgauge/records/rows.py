"""The rows that records share. A trace counts them over the whole file, and the others per step."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

DEEPEST_PATH = 100

Shared = TypeVar("Shared", bound=msgspec.Struct)


class PeakTensor(msgspec.Struct):
    """A tensor that is alive at the peak of memory.

    `line` is the user's line that made it, and `made_by` the operator, or the library whose workspace it is.
    """

    bytes: int
    shape: list[int] | None = None
    dtype: str | None = None
    role: str | None = None
    module: str | None = None
    line: str | None = None
    made_by: str | None = None


class RangeRow(msgspec.Struct):
    """All calls of one annotation or runtime function."""

    name: str
    calls: int | float
    self_us: float
    total_us: float


class OperatorRow(RangeRow):
    """All calls of one operator, or those with one set of input `shapes`.

    `self_us` leaves out operators, annotations and runtime calls inside it. `total_us` includes them,
    and counts a call inside another of the same name once.
    """

    self_with_runtime_us: float | None = None
    """Self time when only other operators are left out."""
    device_us: float = 0.0
    device_total_us: float | None = None
    op_class: str = msgspec.field(default="other", name="class")
    shapes: str | None = None


class KernelRow(msgspec.Struct):
    """All runs of one kernel or kind of copy. `operator` launched the most of its time."""

    name: str
    calls: int | float
    total_us: float
    short_name: str = ""
    op_class: str = msgspec.field(default="other", name="class")
    operator: str | None = None


class ShapeRow(msgspec.Struct):
    """All calls of one operator on one set of input shapes."""

    name: str
    shapes: str
    dtype: str
    calls: int | float


class ModuleRow(msgspec.Struct):
    """One module with its children: host time in operators and annotations, then device time."""

    name: str
    calls: int | float
    forward_us: float
    backward_us: float
    device_forward_us: float = 0.0
    device_backward_us: float = 0.0

    @property
    def device_us(self) -> float:
        return self.device_forward_us + self.device_backward_us


class MemoryCurve(msgspec.Struct):
    """Allocated memory of one device, thinned so that peaks survive.

    It is `relative` to the start of the capture if the trace has no totals.
    """

    device: str
    peak_bytes: int
    peak_at_us: float
    peak_reserved_bytes: int | None
    relative: bool
    time_us: list[float]
    allocated_bytes: list[int]


def per_step(kind: type[Shared], row: msgspec.Struct, steps: int, **more: Any) -> Shared:
    """A trace's row with its calls and times divided by `steps`, as a kind of row that has `more`."""
    values = msgspec.structs.asdict(row)
    divided = {name: value / steps for name, value in values.items() if name.endswith(("calls", "_us"))}
    return kind(**values | divided | more)


def module_totals(own: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Add each module's amount to those that contain it, such as a `ModuleList` that is never called.

    Parents come before their children, and siblings in the order given.
    """
    totals: dict[tuple[str, ...], Any] = {}
    for path, amount in own:
        parts = tuple(path.split(".", DEEPEST_PATH))
        for depth in range(1, len(parts) + 1):
            totals[parts[:depth]] = totals.get(parts[:depth], 0) + amount
    seen = {parts: at for at, parts in enumerate(totals)}
    tree = sorted(totals, key=lambda parts: [seen[parts[: at + 1]] for at in range(len(parts))])
    return {".".join(parts): totals[parts] for parts in tree}
