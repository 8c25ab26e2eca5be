"""The result of `diff`. Times are microseconds per step, unless a name says otherwise."""

import msgspec

from torchgauge.records.base import Explanation, Record, Row


class Side(msgspec.Struct):
    """One of the two traces. `kernel_time_us` is over the whole trace."""

    file: str
    step_source: str
    step_us: float
    steps_us: list[float]
    kernel_time_us: float
    devices: list[str]


class Change(msgspec.Struct):
    """One name on both sides. Its `status` is `added`, `removed` or `common`."""

    name: str
    status: str
    before_us: float
    after_us: float
    delta_us: float
    beyond_noise: bool | None
    before_calls: float | None = None
    after_calls: float | None = None
    before_whole_trace_us: float | None = None
    after_whole_trace_us: float | None = None
    short_name: str | None = None


class DiffRecord(Record, tag="diff", kw_only=True):
    """What changed between two traces.

    `parts` adds up to the change, as the explanation does. `operators` (self time) and `kernels` are
    matched by exact name and include time that overlaps, so they do not.
    """

    before: Side | None = None
    after: Side | None = None
    change_percent: float | None = None
    beyond_noise: bool | None = None
    fail_above_percent: float | None = None
    passed: bool = True
    explanation: Explanation | None = None
    parts: list[Change] = msgspec.field(default_factory=list)
    operators: list[Change] = msgspec.field(default_factory=list)
    kernels: list[Change] = msgspec.field(default_factory=list)

    def rows(self) -> list[Row]:
        """The causes of the change."""
        return [msgspec.to_builtins(cause) for cause in self.explanation.causes] if self.explanation else []
