"""The record of `tune`."""

from typing import Literal

import msgspec

from torchgauge.records.base import Labels, Record, Row, case_row
from torchgauge.records.bench import Interval
from torchgauge.records.environment import Environment
from torchgauge.records.findings import Finding

Fate = Literal[
    "best", "improved_on", "no_gain", "slower", "not_repeated", "mismatch", "unconfirmed", "failed",
    "out_of_memory", "over_limit", "out_of_time", "not_tried",
]  # fmt: skip


class Tried(msgspec.Struct, kw_only=True):
    """A candidate. `screened` is its rough speed-up over the baseline, from a race too short to quote."""

    changes: list[str]
    fate: Fate
    reason: str = ""
    screened: float | None = None
    peak_bytes: int | None = None


class Best(msgspec.Struct, kw_only=True):
    """The result: the baseline itself, if nothing helps.

    Attributes:
        speedup: Over the baseline, measured again in fresh processes.
        gains: For each change, the rough speed-up that it gave.
        output_error: How far the outputs moved, as a share of their scale.
        break_even_calls: The calls after which a slower first call has been repaid.
        fits: Whether `peak_bytes` is within the limit, where there is one.
    """

    changes: list[str] = []
    code: str = ""
    speedup: Interval = Interval(1.0, 1.0, 1.0)
    peak_bytes: int | None = None
    step_s: float | None = None
    gains: list[float | None] = []
    output_error: float | None = None
    break_even_calls: int | None = None
    fits: bool | None = None


class Tradeoff(msgspec.Struct):
    """One plan of checkpointing, with its time over that of the step without any."""

    plan: str
    peak_bytes: int
    slowdown: float


class Tuned(msgspec.Struct, kw_only=True):
    """One point. `variant` is its baseline, and `step_s` and `peak_bytes` are the baseline's."""

    workload: str
    point: Labels
    variant: Labels
    status: Literal["ok", "failed", "skipped"] = "ok"
    step_s: float | None = None
    peak_bytes: int | None = None
    limit_bytes: int | None = None
    best: Best = msgspec.field(default_factory=Best)
    tried: list[Tried] = []
    curve: list[Tradeoff] = []
    elapsed_s: float = 0.0
    findings: list[Finding] = []

    def row(self) -> Row:
        best, ran = self.best, self.status == "ok"
        values: Row = {
            "status": self.status,
            "changes": "; ".join(best.changes),
            "speedup": best.speedup.value if ran else None,
            "speedup_low": best.speedup.low if ran else None,
            "speedup_high": best.speedup.high if ran else None,
            "baseline_s": self.step_s,
            "step_s": best.step_s,
            "baseline_peak_bytes": self.peak_bytes,
            "peak_bytes": best.peak_bytes,
            "fits": best.fits,
            "output_error": best.output_error,
            "break_even_calls": best.break_even_calls,
            "findings": " ".join(dict.fromkeys(finding.code for finding in self.findings)),
        }
        return case_row(self.workload, self.point, self.variant, values)


class TuneRecord(Record, tag="tune", kw_only=True):
    """`estimated_for` names a GPU that was not here. Every figure is then an estimate."""

    target: str
    environment: Environment
    time_s: float
    exact: bool = False
    estimated_for: str | None = None
    results: list[Tuned] = []

    def rows(self) -> list[Row]:
        return [result.row() for result in self.results]

    def passed(self, strict: bool = False) -> bool:
        """Whether a point was tuned, and each is known to fit. With `strict`, none may have failed."""
        statuses = {each.status for each in self.results}
        fit = all(each.best.fits or each.limit_bytes is None or each.status != "ok" for each in self.results)
        return self.complete and "ok" in statuses and fit and not (strict and "failed" in statuses)
