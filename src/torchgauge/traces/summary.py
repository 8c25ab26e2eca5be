"""One trace as a result."""

import numpy as np

from torchgauge.operators.classes import Class
from torchgauge.records.answer import answer_among, at_line
from torchgauge.records.findings import Code
from torchgauge.records.trace import TraceResult
from torchgauge.traces import tables
from torchgauge.traces.budget import make_budget
from torchgauge.traces.collectives import collective_rows, find_calls
from torchgauge.traces.diagnosis import diagnose
from torchgauge.traces.events import GPU_WORK, Kind
from torchgauge.traces.intervals import union
from torchgauge.traces.lines import line_of, lines_of_frames
from torchgauge.traces.matching import RankCalls, rank_calls
from torchgauge.traces.memory import memory_curves
from torchgauge.traces.model import Trace
from torchgauge.traces.modules import module_rows
from torchgauge.traces.soundness import soundness
from torchgauge.traces.steps import find_steps, unmarked


def summarise(
    trace: Trace,
    file: str,
    *,
    step: str | None = None,
    by_shape: bool = False,
    job: list[RankCalls] | None = None,
) -> TraceResult:
    """Make every table and finding. `by_shape` needs a trace loaded with its inputs.

    A `job` is given this trace's collectives, to be matched with those of other ranks.
    """
    events = trace.events
    steps = find_steps(trace, step, file)
    calls = find_calls(trace)
    budget = make_budget(trace, steps, with_starts=bool(calls) and job is not None)
    if job is not None:
        job.append(rank_calls(trace, file, budget, calls))
    count = max(len(steps), 1)
    first, last = trace.span_ns
    costs = diagnose(trace, budget)
    if costs and (lines := lines_of_frames(trace, steps)):
        costs = [at_line(each, line_of(each.code, trace, steps, lines)) for each in costs]
    findings = soundness(trace) + costs + unmarked(trace, steps)
    if by_shape and not any(each.dims for each in events.input_sets):
        by_shape = False
        findings.append(
            Code.NO_SHAPES.info("The trace records no shapes.", "Profile with record_shapes=True.")
        )
    collectives = trace.work[trace.op_class[trace.work] == Class.COMMUNICATION]
    if not len(collectives):
        collectives = np.flatnonzero((trace.own_class == int(Class.COMMUNICATION)) & events.timed)
    collective_ns = union(events, collectives).within(steps.start_ns, steps.end_ns)
    return TraceResult(
        file=file,
        rank=events.rank,
        world_size=events.world_size,
        truncated=events.truncated,
        repairs=sum(events.repairs.values()),
        repair_kinds=events.repairs,
        events=events.count,
        categories=events.categories,
        span_us=(last - first) / 1000,
        step_source=steps.source,
        step_us=int(budget.ns.sum()) / count / 1000,
        parts_us=tables.parts_by_label((budget.by_step.sum(axis=0) / count).tolist()),
        collective_us=int(collective_ns.sum()) / count / 1000,
        kernel_time_us=int(events.duration_ns[events.of_kind(Kind.KERNEL)].sum()) / 1000,
        unlinked_device_events=int(np.count_nonzero(trace.launch[trace.work] < 0)),
        devices=tables.device_rows(trace, *GPU_WORK),
        accelerators=tables.device_rows(trace, Kind.ACCELERATOR),
        answer=answer_among(costs),
        findings=findings,
        steps=tables.step_rows(budget, first, collective_ns),
        classes=tables.class_rows(trace),
        operators=tables.operator_rows(trace),
        operator_shapes=tables.operator_rows(trace, by_shape=True) if by_shape else [],
        kernels=tables.kernel_rows(trace),
        copies=tables.kernel_rows(trace, kinds=(Kind.MEMCPY, Kind.MEMSET)),
        accelerator_work=tables.kernel_rows(trace, kinds=(Kind.ACCELERATOR,)),
        collectives=collective_rows(trace, calls),
        annotations=tables.range_rows(trace, Kind.ANNOTATION),
        runtime_calls=tables.range_rows(trace, Kind.RUNTIME),
        modules=module_rows(trace),
        memory=memory_curves(events.allocations, first),
    )
