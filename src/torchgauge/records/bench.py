"""The result of `bench` and `compare`."""

import math
from typing import Literal

import msgspec

from torchgauge.records.base import Failure, Label, Labels, Record, Row, case_row
from torchgauge.records.environment import Environment
from torchgauge.records.findings import Code, Finding
from torchgauge.records.fingerprint import Fingerprint
from torchgauge.records.options import Options
from torchgauge.records.passing import GateMethod

Status = Literal["ok", "mismatch", "failed", "skipped"]
Verdict = Literal["baseline", "faster", "slower", "same", "undecided"]
Agreement = Literal["confirmed", "unconfirmed"]


class Interval(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float


def point_key(workload: str, point: Labels) -> str:
    """The same for all variants of a point, in this run or another."""
    return repr((workload, sorted(point.items())))


class CaseResult(msgspec.Struct, kw_only=True):
    """One variant at one point. What could not be measured is None."""

    workload: str
    point: Labels
    variant: Labels
    status: Status
    verdict: Verdict | None = None
    agreement: Agreement | None = None
    speedup: Interval | None = None
    median_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    mean_s: float | None = None
    stdev_s: float | None = None
    first_call_s: float | None = None
    break_even_calls: int | None = None
    peak_bytes: int | None = None
    process_bytes: int | None = None
    page_faults_per_call: float | None = None
    items: float | None = None
    items_per_s: float | None = None
    output_error: float | None = None
    fingerprint: Fingerprint | None = None
    differs: str | None = None
    notes: Labels = {}
    failure: Failure | None = None
    findings: list[Finding] = []
    settings: Labels = {}
    machine: str | None = None
    calls_per_sample: int | None = None
    samples_s: list[list[float]] = []
    reference_s: dict[str, list[list[float]]] = {}

    def __post_init__(self) -> None:
        times = [*self.samples_s, *(each for kernel in self.reference_s.values() for each in kernel)]
        if not all(each and min(each) > 0 and max(each) < math.inf for each in times):
            raise ValueError("samples must be positive times")
        if self.median_s is not None and len(self.samples_s) < 2:
            raise ValueError("a timed case needs the samples of two processes or more")
        if any([*map(len, each)] != [*map(len, self.samples_s)] for each in self.reference_s.values()):
            raise ValueError("reference times must be one per sample")

    @property
    def point_key(self) -> str:
        return point_key(self.workload, self.point)

    @property
    def key(self) -> str:
        return repr((self.point_key, sorted(self.variant.items())))


class Crossover(msgspec.Struct, kw_only=True):
    """Between two values of `axis`, with the `others` held, the fastest variant changes."""

    workload: str
    axis: str
    others: Labels
    before: Label
    after: Label
    winner_before: Labels
    winner_after: Labels


class BenchRecord(Record, tag="bench", kw_only=True):
    target: str
    environment: Environment
    options: Options = Options()
    source_digest: str | None = None
    machines: dict[str, Environment] = {}
    crossovers: list[Crossover] = []
    results: list[CaseResult]

    def points(self) -> list[list[CaseResult]]:
        """The results of each point, with the baseline first."""
        grouped: dict[str, list[CaseResult]] = {}
        for result in self.results:
            grouped.setdefault(result.point_key, []).append(result)
        return list(grouped.values())

    @GateMethod
    def passed(self, strict: bool = False) -> bool:
        """Whether the command exits with 0."""
        if any(each.code == Code.REGRESSED for each in self.findings):
            return False
        statuses = {result.status for result in self.results}
        refused = {"mismatch", "failed"} if strict else {"mismatch"}
        return self.complete and "ok" in statuses and not statuses & refused

    def __bool__(self) -> bool:
        """False if it has failed, so that it fails an `assert`. One that is under way has not yet."""
        if self.complete or any(each.code == Code.REGRESSED for each in self.findings):
            return self.passed()
        return all(each.status != "mismatch" for each in self.results)

    def rows(self) -> list[Row]:
        return [case_row(each.workload, each.point, each.variant, _values(each)) for each in self.results]


_COLUMNS = (
    "median_s", "low_s", "high_s", "mean_s", "stdev_s", "first_call_s", "break_even_calls", "peak_bytes",
    "page_faults_per_call", "items_per_s", "output_error", "differs", "machine",
)  # fmt: skip


def speedup_columns(speedup: Interval | None) -> Row:
    ends = (speedup.value, speedup.low, speedup.high) if speedup else (None, None, None)
    return dict(zip(("speedup", "speedup_low", "speedup_high"), ends, strict=True))


def _values(result: CaseResult) -> Row:
    return {
        "status": result.status,
        "verdict": result.verdict,
        "agreement": result.agreement,
        **speedup_columns(result.speedup),
        **{name: getattr(result, name) for name in _COLUMNS},
        **{f"note_{name}": value for name, value in result.notes.items()},
        "findings": " ".join(finding.code for finding in result.findings),
        "error": result.failure.message if result.failure else None,
    }
