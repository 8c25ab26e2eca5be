"""The per-step tables of one capture."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

import numpy as np

from torchgauge.explain import pricing
from torchgauge.explain.breakdown import Breakdown, Entry, break_down, recording_cost_ns
from torchgauge.explain.roles import find_roles, outermost, real_operators
from torchgauge.operators.classes import FUSED_KERNEL, Class, replaced_operators
from torchgauge.records.base import Labels
from torchgauge.records.device import Device
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import (
    Detail,
    EventCosts,
    FunctionRow,
    ProfiledKernel,
    ProfiledModule,
    ProfiledOperator,
    ProfileResult,
)
from torchgauge.records.rows import MemoryCurve, module_totals, per_step
from torchgauge.traces import tables
from torchgauge.traces.budget import make_budget
from torchgauge.traces.diagnosis import diagnose
from torchgauge.traces.events import DEVICE_WORK, HOST, NONE, Kind, Mask, MemoryEvents
from torchgauge.traces.memory import memory_curves
from torchgauge.traces.model import Trace
from torchgauge.traces.modules import attribute, backward_nodes, module_rows
from torchgauge.traces.nesting import follow, nearest, nest
from torchgauge.traces.soundness import soundness
from torchgauge.traces.steps import Steps

_FRAME = re.compile(r"(.*\.py|<[^>]*>)\((\d+)\): (.*)")
_LIBRARY = re.compile(r"(^|/)(torch|torchgauge/(runtime|_torch|api)|contextlib\.py)(/|$)|^<frozen ")
# What casts doubt on a capture. `advising` has the findings about costs, which need the unprofiled time.
_DIAGNOSES = (Code.COMPILATION, Code.UNRECORDED_DEVICE_WORK)


@dataclass
class Pricing:
    """How to price calls: users' formulas, torch's schemas and settings, and the device that sets limits."""

    declared: pricing.DeclaredCost
    arity: pricing.Arity
    device: Device | None = None
    settings: Labels = field(default_factory=dict)


class Analysis:
    """The marked steps of a trace."""

    def __init__(self, trace: Trace, steps: Steps, costs: EventCosts) -> None:
        self.trace, self.costs, self.steps = trace, costs, len(steps)
        self.inside = steps.of(trace) >= 0
        self.budget = make_budget(trace, steps)
        self.roles = find_roles(trace)

    @property
    def is_empty(self) -> bool:
        return ran_nothing(self.trace, self.inside)

    @cached_property
    def breakdown(self) -> Breakdown:
        return break_down(self.trace, self.budget, self.roles, self.costs)

    def fill(
        self,
        result: ProfileResult,
        detail: Detail,
        prices: Pricing,
        cost_factor: float = 1.0,
        module_classes: dict[str, str] | None = None,
    ) -> dict[Entry, pricing.Amount]:
        """Put the tables into a result, and give the work behind each entry of the breakdown."""
        trace, steps = self.trace, self.steps
        result.steps, result.events = steps, self.breakdown.events
        result.profiled_step_us = float(self.budget.ns.sum()) / 1000 / steps
        result.event_cost_us = self.costs.operator_us * cost_factor
        result.operator_calls = int((outermost(trace, real_operators(trace)) & self.inside).sum()) / steps
        rows = tables.operator_rows(trace, self.inside)
        result.operators = [per_step(ProfiledOperator, each, steps) for each in rows]
        result.kernels = self._kernels()
        result.modules, result.coverage = self._modules(result.profiled_step_us)
        for module in result.modules:
            module.class_name = (module_classes or {}).get(module.name)
        result.findings += self._findings()
        if detail.stacks:
            result.functions = self._functions()
        if detail.memory:
            result.memory = self._memory()
            self._add_allocations(result.operators)
        if not detail.shapes:
            return {}
        priced, result.unpriced = pricing.price(trace, self.inside, prices.declared, prices.arity)
        cost_ns = recording_cost_ns(trace, self.costs) * cost_factor
        result.work = pricing.work_rows(trace, priced, cost_ns, steps, prices.device, prices.settings)
        operators = {each.name: each for each in result.operators}
        for row in result.work:
            operator = operators[row.name]
            operator.bytes = (operator.bytes or 0.0) + row.bytes
            operator.flops = None if row.flops is None else (operator.flops or 0.0) + row.flops
        return pricing.amounts(trace, self.roles, priced, steps)

    def _findings(self) -> list[Finding]:
        found = [each for each in diagnose(self.trace, self.budget) if each.code in _DIAGNOSES]
        return soundness(self.trace) + found

    def _kernels(self) -> list[ProfiledKernel]:
        trace, n = self.trace, self.steps
        rows = tables.kernel_rows(trace, self.inside, DEVICE_WORK)
        if not len(trace.work):
            rows = tables.kernel_rows(trace, self.inside & trace.events.named(FUSED_KERNEL), (Kind.OPERATOR,))
        for row in rows:
            row.operator = None if row.operator == row.name else row.operator
        return [per_step(ProfiledKernel, row, n, replaces=replaced_operators(row.name)) for row in rows]

    def _modules(self, step_us: float) -> tuple[list[ProfiledModule], float | None]:
        trace, events, n = self.trace, self.trace.events, self.steps
        stepping = events.of_kind(Kind.ANNOTATION) & (trace.own_class == int(Class.OPTIMIZER))
        optimizer = self.inside & (
            (trace.op_class == int(Class.OPTIMIZER)) | (trace.enclosing(stepping) >= 0)
        )
        found = attribute(trace)
        owned = self.inside & (found.module >= 0) if found else np.zeros(len(events), bool)
        # An optimizer that calls a closure has the model inside its step.
        optimizer &= ~owned
        rest = self.inside & ~owned & ~optimizer
        operator_ns = trace.self_ns * events.of_kind(Kind.OPERATOR)
        device_ns = events.duration_ns * events.of_kind(*DEVICE_WORK)
        backward = trace.enclosing(backward_nodes(events)) >= 0

        def mean_us(ns: np.ndarray, chosen: np.ndarray) -> float:
            return float(ns[chosen].sum()) / 1000 / n

        own: dict[str, float] = {}
        if found:
            sums = np.bincount(found.module[owned], operator_ns[owned], len(found.paths)) / 1000 / n
            own = module_totals(zip(found.paths, sums.tolist(), strict=True))
        rows = [
            per_step(ProfiledModule, row, n, operator_us=own[row.name])
            for row in module_rows(trace, self.inside)
        ]
        for kind, chosen in (("optimizer", optimizer), ("unattributed", rest)):
            host, device = (
                [mean_us(ns, chosen & side) for side in (~backward, backward)]
                for ns in (trace.self_ns, device_ns)
            )
            rows.append(ProfiledModule(kind, 0.0, *host, *device, mean_us(operator_ns, chosen), kind))  # type: ignore[arg-type, call-arg]
        # Threads overlap: the loop's waits while another runs the backward pass.
        others = sum(row.forward_us + row.backward_us for row in rows[:-1] if "." not in row.name)
        rows[-1].forward_us = max(step_us - others - rows[-1].backward_us, 0.0)
        weight = device_ns if len(trace.work) else operator_ns
        total = mean_us(weight, self.inside)
        return rows, 1 - mean_us(weight, rest) / total if total else None

    def _functions(self) -> list[FunctionRow]:
        """Give each operator to the innermost Python frame that is not torch's or ours."""
        trace, events, n = self.trace, self.trace.events, self.steps
        frames = [_FRAME.fullmatch(name) for name in events.names]
        users = np.array([bool(frame and not _LIBRARY.search(frame[1])) for frame in frames], bool)
        chosen = events.of_kind(Kind.PYTHON) & users[events.name]
        forest = nest(events, chosen | events.of_kind(*HOST))
        parent = np.full(len(events), NONE, np.int32)
        parent[forest.rows] = follow(forest.rows, forest.parent)
        name = follow(events.name, nearest(parent, chosen))
        rows = np.flatnonzero(self.inside & events.of_kind(Kind.OPERATOR) & (name >= 0))
        groups = tables.Groups(rows, name[rows])
        calls = np.bincount(events.name[chosen & self.inside], minlength=len(frames))
        table = []
        columns = groups.keys.tolist(), groups.micros(trace.self_ns), groups.micros(trace.device_ns)
        for key, host_us, device_us in zip(*columns, strict=True):
            frame = frames[key]
            assert frame
            file, line, function = frame.groups()
            label = f"{function} ({PurePath(file).name}:{line})"
            table.append(FunctionRow(label, int(calls[key]) / n, host_us / n, device_us / n))
        return sorted(table, key=lambda row: (-row.device_us, -row.operator_us))

    def _memory(self) -> list[MemoryCurve]:
        """Each device's curve over the step in which it peaks."""
        made, steps = self.trace.events.allocations, self.budget.steps
        highest: dict[str, MemoryCurve] = {}
        for start, end in zip(steps.start_ns.tolist(), steps.end_ns.tolist(), strict=True):
            rows = np.flatnonzero((start <= made.time_ns) & (made.time_ns <= end))
            for curve in memory_curves(MemoryEvents(*(column[rows] for column in made)), start):
                if curve.peak_bytes >= highest.get(curve.device, curve).peak_bytes:
                    highest[curve.device] = curve
        return list(highest.values())

    def _add_allocations(self, operators: list[ProfiledOperator]) -> None:
        """Charge each allocation to the innermost operator, but not to an `aten::empty` that one calls."""
        trace, events, made = self.trace, self.trace.events, self.trace.events.allocations
        asked = nearest(trace.parent, real_operators(trace) & (trace.own_class != int(Class.VIEW)))
        asked = np.where(asked >= 0, asked, self.roles.owner)
        times, running = nest(events, events.of_kind(*HOST), by_thread=False).segments()
        grew = made.change_bytes > 0
        row = follow(running, np.searchsorted(times, made.time_ns[grew], "right") - 1)
        counted = (row >= 0) & self.inside.take(row)
        name = follow(events.name, asked[row[counted]])
        sums = np.bincount(name + 1, made.change_bytes[grew][counted], len(events.names) + 1)[1:]
        by_name = dict(zip(events.names, sums.tolist(), strict=True))
        for operator in operators:
            operator.allocated_bytes = by_name[operator.name] / self.steps


def ran_nothing(trace: Trace, chosen: Mask) -> bool:
    return not (chosen & trace.events.of_kind(Kind.OPERATOR, *DEVICE_WORK)).any()
