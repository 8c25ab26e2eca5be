"""The result of `diff`. Times are microseconds per step, unless a name says otherwise."""

import msgspec

from torchgauge.records.base import Explanation, Labels, Record, Row, case_row
from torchgauge.records.bench import Agreement, Interval, Status, Verdict, speedup_columns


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


class CaseChange(msgspec.Struct, kw_only=True):
    """One case of two saved results. The times are as measured; `speedup` is corrected for `drift`.

    Attributes:
        before_s: The median, as in the result itself. So is `after_s`.
        before_mean_s: The geometric mean, with stalls capped. So is `after_mean_s`. Their ratio times
            `drift` is the speed-up; where the environments differ, their ratio alone is.
        agreement: That of the later run's case with its baseline.
        answer_change: How its answer differs from the earlier run's, if it does.
    """

    workload: str
    point: Labels
    variant: Labels
    status_before: Status
    status: Status
    before_s: float | None = None
    after_s: float | None = None
    before_mean_s: float | None = None
    after_mean_s: float | None = None
    before_peak_bytes: int | None = None
    after_peak_bytes: int | None = None
    drift: float | None = None
    speedup: Interval | None = None
    verdict: Verdict | None = None
    agreement: Agreement | None = None
    answer_change: str | None = None
    regressed: bool = False

    def row(self) -> Row:
        values = msgspec.structs.asdict(self)
        workload, point, variant, speedup = (
            values.pop(k) for k in ("workload", "point", "variant", "speedup")
        )
        return case_row(workload, point, variant, values | speedup_columns(speedup))


class DiffRecord(Record, tag="diff", kw_only=True):
    """What changed between two traces, or between the two saved results that `files` names.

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
    files: list[str] = msgspec.field(default_factory=list)
    results: list[CaseChange] = msgspec.field(default_factory=list)

    def __bool__(self) -> bool:
        """False if the gate failed, so that it fails an `assert`."""
        return self.passed

    def rows(self) -> list[Row]:
        """The cases of saved results, or the causes of the change between traces."""
        if self.files:
            return [change.row() for change in self.results]
        return [msgspec.to_builtins(cause) for cause in self.explanation.causes] if self.explanation else []
