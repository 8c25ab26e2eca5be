"""What the checks of a trace share: its times by step, and the words for them."""

from functools import cached_property
from typing import Any

import numpy as np

from torchgauge import units
from torchgauge.records.findings import Code, Finding, Severity
from torchgauge.traces.budget import Budget, blocking_calls
from torchgauge.traces.events import Ints, Kind, Mask
from torchgauge.traces.intervals import TimeSet, union
from torchgauge.traces.model import Trace
from torchgauge.traces.steps import WHOLE_TRACE

NOTABLE = 0.05
"""The share of a step at which most findings fire."""
_SHORT_GAP_NS = 200_000  # a longer pause is the host doing something else than launching


class Evidence:
    """A trace and its budget."""

    def __init__(self, trace: Trace, budget: Budget) -> None:
        self.trace, self.events, self.budget = trace, trace.events, budget
        self.parts = budget.by_step.sum(axis=0)
        self.total = int(self.parts.sum())
        self.windows = TimeSet(budget.steps.start_ns, budget.steps.end_ns)
        self.on_device = len(trace.work) > 0
        self.on_cpu = not self.on_device and not self.events.named(r"(cuda|cu|hip)\w*Launch").any()

    @cached_property
    def busy(self) -> TimeSet:
        return union(self.events, self.trace.work)

    @cached_property
    def spent(self) -> Ints:
        """The time of the steps that went to each row."""
        sums = np.zeros(len(self.events) + 1, np.int64)  # the spare entry takes NONE
        np.add.at(sums, self.budget.row, self.budget.ns)
        return sums[:-1]

    @cached_property
    def blocking(self) -> tuple[Ints, Ints]:
        """The calls by which the steps wait for the device, and the time that each blocks them."""
        events, trace = self.events, self.trace
        calls = np.flatnonzero(blocking_calls(trace, self.budget.steps) & events.timed)
        if len(calls):
            # The profiler itself synchronises as it stops; a wait that nothing follows holds nothing up.
            launched = events.of_kind(Kind.RUNTIME) & events.named(r"\w*Launch")
            followed = events.start_ns[calls] < events.start_ns[launched].max(initial=np.iinfo(np.int64).min)
            calls = calls[followed | (trace.operator[calls] >= 0)]
        blocked = self.windows.within(events.start_ns[calls], events.end_ns[calls])
        return calls[blocked > 0], blocked[blocked > 0]

    @cached_property
    def dry_ns(self) -> Ints:
        """Of the idle time after each stretch of device work, the part that a blocking call caused.

        Without the call, and the `.item()` around it, the host would have been ahead by at most their length.
        """
        events, calls = self.events, self.blocking[0]
        gaps = np.append(self.windows.within(self.busy.end[:-1], self.busy.start[1:]), 0)
        if not len(calls):
            return np.zeros_like(gaps)
        reads = self.trace.enclosing(events.named("aten::_local_scalar_dense"))[calls]
        whole = np.where(reads >= 0, reads, calls)
        lost = self.windows.within(events.start_ns[whole], events.end_ns[whole])
        done = np.searchsorted(self.busy.start, events.end_ns[calls], "right") - 1
        return np.minimum(gaps, np.bincount(np.maximum(done, 0), lost * (done >= 0), len(gaps))).astype(
            np.int64
        )

    @cached_property
    def starved(self) -> tuple[int, Ints]:
        """The time in short gaps that a late launch ended and no blocking call caused, and those kernels."""
        events, work = self.events, self.trace.work
        launch = self.trace.launch[work]
        after = np.searchsorted(self.busy.start, events.start_ns[work], "right") - 1
        start, end = self.busy.end[after - 1], self.busy.start[after]
        late = (after > 0) & (events.start_ns[work] == end) & (end - start < _SHORT_GAP_NS)
        late &= (launch >= 0) & (events.end_ns[launch] > start) & (events.kind[work] != Kind.MEMCPY)
        gaps = np.flatnonzero(late)[np.unique(after[late], return_index=True)[1]]
        idle = self.windows.within(start[gaps], end[gaps]) - self.dry_ns[after[gaps] - 1]
        return int(idle.sum()), work[gaps]

    def per_step(self, ns: float) -> float:
        return float(ns) / 1000 / len(self.budget.steps)

    def cost(self, ns: float) -> str:
        """Such as `12.0 ms a step (8.5%)`."""
        per = "" if self.budget.steps.source == WHOLE_TRACE else " a step"
        return f"{units.microseconds(self.per_step(ns))}{per} ({units.share(ns / self.total)})"

    def largest(self, rows: Ints, ns: Ints, by_operator: bool = True) -> dict[str, float]:
        """The three names with the most time, per step. Calls and kernels may go by their operator."""
        operator = self.trace.operator[rows]
        sums = np.bincount(self.events.name[np.where(by_operator & (operator >= 0), operator, rows)], ns)
        top = np.argsort(-sums, kind="stable")[:3]
        return {self.events.names[name]: self.per_step(sums[name]) for name in top if sums[name]}

    def largest_in(self, chosen: Mask) -> dict[str, float]:
        """`largest` of some slices of the budget."""
        chosen = chosen & (self.budget.row >= 0)
        return self.largest(self.budget.row[chosen], self.budget.ns[chosen])

    def mostly(self, largest: dict[str, float], ns: float) -> str:
        """Such as `, 4.00 ms of it in aten::copy_`."""
        if not largest:
            return ""
        name, micros = next(iter(largest.items()))
        amount = "all" if micros >= 0.995 * self.per_step(ns) else units.microseconds(micros)
        return f", {amount} of it in {name if len(name) <= 80 else name[:79] + '…'}"

    def finding(
        self, code: Code, ns: float, message: str, advice: str, severity: Severity = "warning", **more: Any
    ) -> Finding:
        evidence = {"at_stake_us": self.per_step(ns), "share": float(ns) / self.total, **more}
        return code.finding(severity, message, advice, evidence)
