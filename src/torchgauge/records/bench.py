"""The result of `bench` and `compare`."""

import math
from numbers import Real
from typing import Literal

import msgspec

from torchgauge.errors import InputError
from torchgauge.records.base import Failure, Label, Labels, Record, Row, case_row
from torchgauge.records.environment import Environment, check_threads
from torchgauge.records.findings import Finding
from torchgauge.records.fingerprint import Fingerprint

Status = Literal["ok", "mismatch", "failed", "skipped"]
Verdict = Literal["baseline", "faster", "slower", "same", "undecided"]
Agreement = Literal["confirmed", "unconfirmed"]


class Interval(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float


class Options(msgspec.Struct, kw_only=True, frozen=True):
    """How a run measures. `tg.bench` documents each option; None means "chosen from the step's cost"."""

    device: str = "cpu"
    threads: int | None = None
    budget_s: float | None = None
    rounds: int | None = None
    warmup_s: float | None = None
    max_warmup_s: float = 5.0
    margin_percent: float = 2.0
    rtol: float | None = None
    atol: float | None = None
    cold: bool = False
    alternate: bool = False
    fresh_allocator: bool = False
    seed: int = 0
    preset: str | None = None

    def __post_init__(self) -> None:
        for name in ("budget_s", "warmup_s", "max_warmup_s", "margin_percent", "rtol", "atol"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(
                    f"{name.removesuffix('_s').removesuffix('_percent')} must be 0 or more, not {value!r}"
                )
        if self.budget_s == 0:
            raise InputError("budget must be more than 0 seconds")
        if self.rounds is not None and not (isinstance(self.rounds, int) and self.rounds >= 2):
            raise InputError(f"rounds must be 2 or more, since an interval needs two, not {self.rounds!r}")
        check_threads(self.threads)
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**32):
            raise InputError(f"seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}")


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
    """`complete` is false while a sweep is under way, and in what an interrupted one leaves."""

    target: str
    environment: Environment
    options: Options = Options()
    complete: bool = True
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

    def passed(self, strict: bool = False) -> bool:
        """Whether the command exits with 0."""
        statuses = {result.status for result in self.results}
        refused = {"mismatch", "failed"} if strict else {"mismatch"}
        return self.complete and "ok" in statuses and not statuses & refused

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
