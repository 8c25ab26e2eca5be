"""The result of `profile` and `tg.profiling`. Times are microseconds, and they and calls are per step."""

import math
from numbers import Real
from typing import Literal

import msgspec

from torchgauge.errors import InputError
from torchgauge.records.answer import Answer
from torchgauge.records.base import Explanation, Failure, Labels, Record, Row, case_row
from torchgauge.records.bench import Agreement, Interval, Status, Verdict
from torchgauge.records.environment import Environment
from torchgauge.records.findings import Code, Finding
from torchgauge.records.passing import GateMethod
from torchgauge.records.rows import KernelRow, MemoryCurve, ModuleRow, OperatorRow, PeakTensor, ShapeRow


class Detail(msgspec.Struct, frozen=True):
    """What a capture records besides operators and device work."""

    shapes: bool = False
    stacks: bool = False
    memory: bool = False


class ProfileOptions(msgspec.Struct, kw_only=True, frozen=True):
    """`tg.profile` documents each option; None means "chosen from the step's cost"."""

    detail: Detail = Detail(shapes=True)
    steps: int | None = None
    rounds: int | None = None
    budget_s: float | None = None
    overhead: bool = False

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)
        check_count("rounds", self.rounds, 2)
        if self.budget_s is not None and not (
            isinstance(self.budget_s, Real) and 0 < self.budget_s < math.inf
        ):
            raise InputError(f"budget must be a positive number of seconds, not {self.budget_s!r}")


def check_count(name: str, value: int | None, least: int) -> None:
    if value is not None and not (type(value) is int and value >= least):
        raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")


class EventCosts(msgspec.Struct, frozen=True):
    """What recording adds to a tight loop. `inside_us` of each falls within the event's own duration."""

    operator_us: float
    mark_us: float
    inside_us: float


class ProfiledOperator(OperatorRow):
    """All calls of one operator, as recorded. `flops` and `bytes` are those of its rows in `work`."""

    flops: float | None = None
    bytes: float | None = None
    allocated_bytes: float | None = None


class ProfiledKernel(KernelRow):
    """A device's kernel or a compiler's CPU kernel. A fused one `replaces` the operators in its name."""

    replaces: list[str] = []


class ProfiledModule(ModuleRow):
    """A module with its children. Rows without a dot in their name add up to the profiled step.

    `forward_us` and `backward_us` are host time, of which `operator_us` is inside operators.
    """

    operator_us: float = 0.0
    kind: Literal["module", "optimizer", "unattributed"] = "module"
    class_name: str | None = None


class WorkRow(ShapeRow, kw_only=True):
    """The calls of one operator with one set of shapes.

    `time_us` is device time if they launched any, else host time less the profiler's cost. `limit_us` is
    the time that the `bound` allows, and `of_limit` that over `time_us`.
    """

    time_us: float
    flops: float | None
    bytes: float
    flops_per_s: float | None
    bytes_per_s: float | None
    bound: Literal["compute", "memory", "overhead"] | None = None
    limit_us: float | None = None
    of_limit: float | None = None


class FunctionRow(msgspec.Struct):
    """The operators that one of the user's Python functions called, directly or through libraries."""

    name: str
    calls: float
    operator_us: float
    device_us: float


class OptionCost(msgspec.Struct, kw_only=True):
    """What one way of profiling costs. Intervals are 95%, over processes.

    Attributes:
        per_step_us: What recording adds to a step; `per_operator_us` divides it by the operators called.
        start_stop_us: A capture in which nothing runs.
        collect_us: What a recorded step adds to stopping.
        export_us: Writing a step to a Chrome trace.
        parse_us: Building a step's Python events, which `key_averages()` needs.
    """

    option: str
    status: Literal["ok", "failed", "skipped"] = "ok"
    reason: str = ""
    slowdown: Interval | None = None
    per_step_us: Interval | None = None
    per_operator_us: Interval | None = None
    start_stop_us: Interval | None = None
    collect_us: Interval | None = None
    export_us: Interval | None = None
    parse_us: Interval | None = None


class ProfileResult(msgspec.Struct, kw_only=True):
    """One variant at one point. What could not be measured is None.

    Attributes:
        step_us: The step without the profiler. A variant's is the baseline's over the paired speed-up.
        profiled_step_us: The mean marked step of the capture that the tables come from.
        distortion: `profiled_step_us` over `step_us`.
        paired_distortion: The same for steps that ran in one turn, which leaves out the machine's drift.
        operator_calls: Calls of operators that no other operator made.
        event_cost_us: What the profiler is taken to have added per event.
        coverage: The share of operator time that modules and the optimizer account for.
        answer: The largest avoidable cost. The others follow it in `findings`.
        peak_bytes: All tensor memory on the step's device at its peak, of which `peak_tensors` are the parts.
        growth_bytes: What each warm step leaves there. The device is full after about `overflow_steps`.
    """

    workload: str
    point: Labels
    variant: Labels
    status: Status
    verdict: Verdict | None = None
    agreement: Agreement | None = None
    speedup: Interval | None = None
    step_us: float | None = None
    profiled_step_us: float | None = None
    distortion: float | None = None
    paired_distortion: float | None = None
    steps: int = 0
    events: float = 0.0
    operator_calls: float = 0.0
    event_cost_us: float | None = None
    coverage: float | None = None
    answer: Answer | None = None
    explanation: Explanation | None = None
    failure: Failure | None = None
    findings: list[Finding] = []
    trace_file: str | None = None
    operators: list[ProfiledOperator] = []
    kernels: list[ProfiledKernel] = []
    modules: list[ProfiledModule] = []
    work: list[WorkRow] = []
    unpriced: list[str] = []
    functions: list[FunctionRow] = []
    memory: list[MemoryCurve] = []
    peak_bytes: int | None = None
    peak_tensors: list[PeakTensor] = []
    growth_bytes: int | None = None
    overflow_steps: int | None = None
    overhead: list[OptionCost] = []


class Limits(msgspec.Struct):
    """The device that rates are held against."""

    device: str
    flops_per_s: dict[str, float]
    bytes_per_s: float


class ProfileRecord(Record, tag="profile", kw_only=True):
    target: str
    environment: Environment
    options: ProfileOptions = ProfileOptions()
    limits: Limits | None = None
    results: list[ProfileResult]

    def points(self) -> list[list[ProfileResult]]:
        """The results of each point, with the baseline first."""
        grouped: dict[str, list[ProfileResult]] = {}
        for result in self.results:
            grouped.setdefault(repr((result.workload, result.point)), []).append(result)
        return list(grouped.values())

    @GateMethod
    def passed(self, strict: bool = False) -> bool:
        """Whether the command exits with 0."""
        if any(each.code == Code.REGRESSED for each in self.findings):
            return False
        statuses = {result.status for result in self.results}
        return self.complete and "ok" in statuses and not (strict and "failed" in statuses)

    def __bool__(self) -> bool:
        """False if a gate failed, so that it fails an `assert`."""
        return all(each.code != Code.REGRESSED for each in self.findings)

    def rows(self) -> list[Row]:
        """Every table of every case, told apart by the column `table`."""
        entries = [(result, values) for result in self.results for values in _tables(result)]
        # Each row has every column, so that an axis named like one is renamed in all of them.
        blank: Row = {name: None for _, values in entries for name in values}
        return [case_row(each.workload, each.point, each.variant, blank | values) for each, values in entries]


_CASE_COLUMNS = (
    "status", "verdict", "agreement", "step_us", "profiled_step_us", "distortion", "coverage",
    "peak_bytes", "growth_bytes",
)  # fmt: skip


def _tables(result: ProfileResult) -> list[Row]:
    case: Row = {"table": "cases", **{name: getattr(result, name) for name in _CASE_COLUMNS}}
    rows = [case | {"error": result.failure.message if result.failure else None}]
    tables = {
        name: getattr(result, name) for name in ("operators", "kernels", "modules", "work", "functions")
    }
    causes = result.explanation.causes if result.explanation else []
    tables |= {"overhead": result.overhead, "peak_tensors": result.peak_tensors}
    for table, items in {"answer": [result.answer] * bool(result.answer), "causes": causes, **tables}.items():
        rows += [{"table": table, **_flat(msgspec.to_builtins(item))} for item in items]
    return rows


def _flat(fields: dict[str, object]) -> Row:
    row: Row = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            row |= {name: value["value"], f"low_{name}": value["low"], f"high_{name}": value["high"]}
        else:
            row[name] = " ".join(map(str, value)) if isinstance(value, list) else value  # type: ignore[assignment]
    return row
