"""The document of one or more traces."""

import re
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean

from torchgauge import units
from torchgauge.records.trace import KernelRow, OperatorRow, TraceRecord, TraceResult
from torchgauge.reports.document import (
    Areas,
    Bars,
    Block,
    Cell,
    Column,
    Document,
    Findings,
    Heading,
    Icicle,
    Marked,
    Named,
    Table,
    Unit,
    View,
)
from torchgauge.reports.explanation import without_empty_columns

PART_TITLES = {
    "compute": "device compute",
    "communication": "exposed communication",
    "transfer": "exposed transfers",
    "input": "waiting for input",
    "compilation": "compilation",
    "synchronisation": "host: synchronisation",
    "runtime": "host: launches and runtime calls",
    "operators": "host: operators",
    "python": "host: Python and untraced",
}
_WHOLE_TRACE = "whole trace"
_LONGEST_NAME = 100
_CHART_STEPS = 200
_UNEVEN = 1.5
_OPERATOR_ORDERS: dict[str, Callable[[OperatorRow], float | str]] = {
    "self": lambda row: -row.self_us,
    "total": lambda row: -row.total_us,
    "device": lambda row: -row.device_us,
    "calls": lambda row: -row.calls,
    "name": lambda row: row.name,
}


def document(record: TraceRecord, view: View) -> Document:
    results = record.results
    findings = [("", finding) for finding in record.findings]
    if len(results) == 1:
        result = results[0]
        findings += [("", finding) for finding in result.findings]
        return Document(
            result.file, _summary(result), [Findings(findings), *_details(result, view)], _context(result)
        )
    # In a job's ranks the same finding recurs, so its advice is given once.
    shown = next((each for each in results if each.file == record.straggler), results[0])
    findings += [
        (result.file, finding)
        for result in results
        for finding in result.findings
        if result is shown or "at_stake_us" not in finding.evidence
    ]
    blocks: list[Block] = [_files(record), Findings(findings), Heading(f"{shown.file} in detail")]
    blocks += _details(shown, view)
    ranks = {result.rank for result in results if result.step_us and not result.truncated} - {None}
    one_job = len(ranks) == len(results) and len({result.world_size for result in results}) == 1
    summary = [finding.message for finding in record.findings if finding.code.startswith("straggler")]
    if one_job and not summary:
        size = results[0].world_size or 0
        among = f" among the {len(ranks)} of {size} ranks given" if len(ranks) < size else ""
        summary.append(f"No rank stands out as the straggler{among}.")
    summary += [f"{shown.file}: {sentence}" for sentence in _summary(shown)]
    layers = [
        (name, [each.parts_us.get(part, 0.0) for each in results]) for part, name in PART_TITLES.items()
    ]
    blocks.insert(0, Bars("Where a step goes", "us", [each.file for each in results], layers))
    return Document(f"{len(results)} traces", summary, blocks, "Pass one file alone to see its tables.")


def describe_steps(count: int, source: str) -> str:
    """Such as `6 steps (ProfilerStep)`."""
    return "no marked steps" if source == _WHOLE_TRACE else f"{count:,} step{'s' * (count != 1)} ({source})"


def _context(result: TraceResult) -> str:
    names = dict.fromkeys(row.name for row in (result.devices | result.accelerators).values() if row.name)
    facts = [
        f"{result.events:,} events"
        + (f" over {units.microseconds(result.span_us)}" if result.span_us else ""),
        describe_steps(len(result.steps), result.step_source),
        *names,
    ]
    if result.rank is not None:
        facts.append(f"rank {result.rank}" + (f" of {result.world_size}" if result.world_size else ""))
    return "; ".join(facts)


def _summary(result: TraceResult) -> list[str]:
    if not result.step_us:
        return []
    subject = "The trace" if result.step_source == _WHOLE_TRACE else "A step"
    parts = sorted(result.parts_us.items(), key=lambda item: -item[1])[:3]
    shares = ", ".join(
        f"{time / result.step_us:.0%} {PART_TITLES.get(part, part).replace(':', '')}"
        for part, time in parts
        if time >= 0.05 * result.step_us
    )
    summary = [f"{subject} takes {units.microseconds(result.step_us)} under the profiler: {shares}."]
    times = [step.duration_us for step in result.steps]
    if times and max(times) > _UNEVEN * min(times):
        low, high = units.microseconds(min(times)), units.microseconds(max(times))
        summary.append(f"That is the mean of {len(times):,} steps, which take from {low} to {high}.")
    return summary


def _table(
    title: str, columns: dict[str, Unit], rows: list[list[Cell]], limit: int | None, note: str = ""
) -> Table:
    return without_empty_columns(
        Table(title, [Column(*each) for each in columns.items()], rows, limit, note=note)
    )


def _clip(name: str | None) -> Cell:
    if name is None or len(name) <= _LONGEST_NAME:
        return name
    return Named(name[: _LONGEST_NAME - 1] + "…", name)


def _files(record: TraceRecord) -> Table:
    columns: dict[str, Unit] = {
        "File": "text",
        "Rank": "text",
        "Steps": "count",
        "Step": "us",
        "Device compute": "us",
        "Exposed communication": "us",
        "All collectives": "us",
        "Own time": "us",
        "Findings": "text",
    }
    rows: list[list[Cell]] = [
        [
            Marked(f"{each.file} (straggler)", "warn") if each.file == record.straggler else each.file,
            None if each.rank is None else str(each.rank),
            len(each.steps),
            each.step_us,
            each.parts_us.get("compute"),
            each.parts_us.get("communication"),
            each.collective_us,
            each.own_us,
            ", ".join(finding.code for finding in each.findings),
        ]
        for each in record.results
    ]
    note = (
        "Means. All collectives include those that compute hides. "
        "Own time is the step without exposed communication."
    )
    return _table("Per step", columns, rows, None, note)


def _details(result: TraceResult, view: View) -> list[Block]:
    work = result.kernels + result.copies + result.accelerator_work
    sort = view.sort or ("device" if any(row.device_us for row in result.operators) else "self")
    return [
        *_steps(result, view),
        _devices(result),
        _classes(result),
        _operators("Operators", result.operators, sort, view),
        _operators("Operators by shape", result.operator_shapes, sort, view),
        _kernels(work, sort, view),
        *_modules(result, view),
        *_memory(result),
    ]


def _steps(result: TraceResult, view: View) -> list[Block]:
    if not result.step_us:
        return []
    parts = {part: PART_TITLES.get(part, part) for part in result.parts_us}
    rows: list[list[Cell]] = [
        [parts[part], time, time / result.step_us] for part, time in result.parts_us.items()
    ]
    note = (
        "Host time counts only while every device is idle." if result.devices or result.accelerators else ""
    )
    marked_us = sum(step.host_us for step in result.steps) / max(len(result.steps), 1)
    if abs(marked_us - result.step_us) > 0.05 * result.step_us:
        note += (
            f" The host's mark lasts {units.microseconds(marked_us)}, but a step runs from when the device "
            "has finished earlier work until it has finished the step's."
        )
    between = [b.start_us - a.start_us - a.duration_us for a, b in pairwise(result.steps)]
    if between and fmean(between) > 0.05 * result.step_us:
        note += (
            f" Between two steps lie {units.microseconds(fmean(between))} on average, which count in neither."
        )
    title = "Where the time goes" if result.step_source == _WHOLE_TRACE else "Where a step goes"
    blocks: list[Block] = [_table(title, {"Part": "text", "Time": "us", "Share": "share"}, rows, None, note)]
    if len(steps := result.steps) > 1:
        charted = steps[:_CHART_STEPS]
        layers = [(name, [step.parts_us.get(part, 0.0) for step in charted]) for part, name in parts.items()]
        main = [part for part in parts if result.parts_us[part] >= 0.02 * result.step_us]
        columns: dict[str, Unit] = {"Step": "text", "Time": "us"}
        columns |= {parts[part]: "us" for part in main}
        rows = [[s.name, s.duration_us, *(s.parts_us.get(part, 0.0) for part in main)] for s in steps]
        blocks += [
            Bars("Steps", "us", [s.name for s in charted], layers),
            _table("Steps", columns, rows, view.limit),
        ]
    return blocks


def _devices(result: TraceResult) -> Table:
    columns: dict[str, Unit] = {
        "Device": "text",
        "Span": "us",
        "Busy": "us",
        "Idle": "us",
        "Busy share": "share",
        "Communication": "us",
        "Exposed": "us",
        "Streams": "count",
    }
    rows: list[list[Cell]] = [
        [
            f"{key} {row.name}".strip(),
            row.span_us,
            row.busy_us,
            row.idle_us,
            row.busy_us / row.span_us if row.span_us else None,
            row.communication_us,
            row.exposed_communication_us,
            row.streams,
        ]
        for key, row in (*result.devices.items(), *result.accelerators.items())
    ]
    unlinked = result.unlinked_device_events
    note = f"{unlinked:,} device events have no launch in the file; they are counted." if unlinked else ""
    return _table("Devices, whole trace", columns, rows, None, note)


def _classes(result: TraceResult) -> Table:
    columns: dict[str, Unit] = {
        "Class": "text",
        "Device": "us",
        "Device calls": "count",
        "Host self": "us",
        "Operator calls": "count",
    }
    rows: list[list[Cell]] = [
        [row.name, row.device_us, row.device_calls, row.host_us, row.operator_calls] for row in result.classes
    ]
    return _table("Classes, whole trace", columns, rows, None)


def _operators(title: str, operators: list[OperatorRow], sort: str, view: View) -> Table:
    columns: dict[str, Unit] = {
        "Operator": "text",
        "Shapes": "text",
        "Class": "text",
        "Calls": "count",
        "Self": "us",
        "Total": "us",
        "Device": "us",
        "Device total": "us",
    }
    rows: list[list[Cell]] = [
        [
            _clip(r.name),
            _clip(r.shapes),
            r.op_class,
            r.calls,
            r.self_us,
            r.total_us,
            r.device_us,
            r.device_total_us,
        ]
        for r in sorted(operators, key=_OPERATOR_ORDERS.get(sort, _OPERATOR_ORDERS["self"]))
        if not re.match(r"ProfilerStep#\d", r.name)
    ]
    return _table(f"{title}, whole trace", columns, rows, view.limit)


def _kernels(kernels: list[KernelRow], sort: str, view: View) -> Table:
    columns: dict[str, Unit] = {
        "Kernel": "text",
        "Class": "text",
        "Calls": "count",
        "Total": "us",
        "Mean": "us",
        "Operator": "text",
    }
    ordered = sorted(kernels, key=lambda row: -row.total_us)
    if sort in ("calls", "name"):
        ordered.sort(key=lambda row: -row.calls if sort == "calls" else row.short_name)
    rows: list[list[Cell]] = [
        [
            Named(row.short_name, row.name),
            row.op_class,
            row.calls,
            row.total_us,
            row.total_us / max(row.calls, 1),
            _clip(row.operator),
        ]
        for row in ordered
    ]
    return _table("Kernels and copies, whole trace", columns, rows, view.limit)


def _modules(result: TraceResult, view: View) -> list[Block]:
    modules = [row for row in result.modules if view.depth is None or row.name.count(".") < view.depth]
    if not modules:
        return []
    on_device = any(row.device_forward_us for row in modules)
    times = {
        row.name: row.device_forward_us + row.device_backward_us
        if on_device
        else row.forward_us + row.backward_us
        for row in result.modules
    }
    note = ""
    if view.limit is not None and len(modules) > view.limit:
        # A parent has at least its children's time and sorts before them, so the tree stays whole.
        largest = {row.name for row in sorted(modules, key=lambda row: -times[row.name])[: view.limit]}
        note = f"The {view.limit} largest of {len(modules):,} modules."
        modules = [row for row in modules if row.name in largest]
    columns: dict[str, Unit] = {
        "Module": "text",
        "Calls": "count",
        "Forward": "us",
        "Backward": "us",
        "Device forward": "us",
        "Device backward": "us",
    }
    rows: list[list[Cell]] = [
        [
            Named(r.name.rpartition(".")[2], r.name),
            r.calls,
            r.forward_us,
            r.backward_us,
            r.device_forward_us,
            r.device_backward_us,
        ]
        for r in modules
    ]
    table = _table("Modules, whole trace", columns, rows, None, note)
    table.indents = [row.name.count(".") for row in modules]
    return [Icicle("Modules", "us", list(times.items())), table]


def _memory(result: TraceResult) -> list[Block]:
    columns: dict[str, Unit] = {"Device": "text", "Peak": "bytes", "At": "us", "Peak reserved": "bytes"}
    rows: list[list[Cell]] = [
        [m.device, m.peak_bytes, m.peak_at_us, m.peak_reserved_bytes] for m in result.memory
    ]
    relative = any(curve.relative for curve in result.memory)
    note = "The trace has no totals, so these count from the start of the capture." if relative else ""
    charts = [
        Areas(
            f"Memory on {m.device}",
            "Time",
            "us",
            m.time_us,
            "bytes",
            [("allocated", [*map(float, m.allocated_bytes)])],
        )
        for m in result.memory
    ]
    return [_table("Memory", columns, rows, None, note), *charts]
