"""The document of one or more traces."""

import re
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean

from torchgauge import units
from torchgauge.records.answer import weight
from torchgauge.records.findings import Code
from torchgauge.records.rows import KernelRow, OperatorRow
from torchgauge.records.trace import DeviceRow, StepRow, TraceRecord, TraceResult
from torchgauge.reports import answer, collectives
from torchgauge.reports.blocks import (
    Fields,
    kernel_fields,
    memory_chart,
    module_fields,
    module_times,
    module_tree,
    operator_fields,
    table,
)
from torchgauge.reports.document import Bars, Block, Document, Findings, Heading, Marked, Table, View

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
        findings += [("", finding) for finding in answer.others(result.findings, result.answer)]
        summary = [*answer.sentences(result.answer), *_summary(result)]
        return Document(result.file, summary, [Findings(findings), *_details(result, view)], _context(result))
    # In a job's ranks the same finding recurs, so its advice is given once.
    shown = next((each for each in results if each.file == record.straggler), results[0])
    # The advice about communication is to pass all ranks' traces, which has been done.
    said = None if shown.answer and shown.answer.code == Code.EXPOSED_COMMUNICATION else shown.answer
    findings += [
        (result.file, finding)
        for result in results
        for finding in answer.others(result.findings, said if result is shown else None)
        if result is shown or not weight(finding)
    ]
    blocks: list[Block] = [_files(record), Findings(findings), *collectives.across_ranks(record, view)]
    blocks.append(Heading(f"{shown.file} in detail"))
    blocks += _details(shown, view)
    ranks = {result.rank for result in results if result.step_us and not result.truncated} - {None}
    one_job = len(ranks) == len(results) and len({result.world_size for result in results}) == 1
    about_ranks = (Code.STRAGGLER, Code.STRAGGLER_UNCLEAR, Code.UNRELATED_RANKS)
    summary = [finding.message for finding in record.findings if finding.code in about_ranks]
    if one_job and not summary:
        size = results[0].world_size or 0
        among = f" among the {len(ranks)} of {size} ranks given" if len(ranks) < size else ""
        summary.append(f"No rank stands out as the straggler{among}.")
    summary += answer.sentences(said, f"{shown.file}: ")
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


def _files(record: TraceRecord) -> Table:
    def row(each: TraceResult) -> Fields:
        straggler = each.file == record.straggler
        return [
            ("File", "text", Marked(f"{each.file} (straggler)", "warn") if straggler else each.file),
            ("Rank", "text", None if each.rank is None else str(each.rank)),
            ("Steps", "count", len(each.steps)),
            ("Step", "us", each.step_us),
            ("Device compute", "us", each.parts_us.get("compute")),
            ("Exposed communication", "us", each.parts_us.get("communication")),
            ("All collectives", "us", each.collective_us),
            ("Own time", "us", each.own_us),
            ("Findings", "text", ", ".join(finding.code for finding in each.findings)),
        ]

    note = (
        "Means. All collectives include those that compute hides. "
        "Own time is the step without exposed communication."
    )
    return table("Per step", map(row, record.results), note=note)


def _details(result: TraceResult, view: View) -> list[Block]:
    work = result.kernels + result.copies + result.accelerator_work
    sort = view.sort or ("device" if any(row.device_us for row in result.operators) else "self")
    return [
        *_steps(result, view),
        _devices(result),
        collectives.of_trace(result, view),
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
    rows: list[Fields] = [
        [("Part", "text", parts[part]), ("Time", "us", time), ("Share", "share", time / result.step_us)]
        for part, time in result.parts_us.items()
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
    blocks: list[Block] = [table(title, rows, note=note)]
    if len(steps := result.steps) > 1:
        charted = steps[:_CHART_STEPS]
        layers = [(name, [step.parts_us.get(part, 0.0) for step in charted]) for part, name in parts.items()]
        main = [part for part in parts if result.parts_us[part] >= 0.02 * result.step_us]

        def row(step: StepRow) -> Fields:
            times: Fields = [(_capitalised(parts[part]), "us", step.parts_us.get(part, 0.0)) for part in main]
            return [("Step", "text", step.name), ("Time", "us", step.duration_us), *times]

        blocks += [
            Bars("Steps", "us", [s.name for s in charted], layers),
            table("Steps", map(row, steps), view.limit),
        ]
    return blocks


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _devices(result: TraceResult) -> Table:
    def row(key: str, each: DeviceRow) -> Fields:
        return [
            ("Device", "text", f"{key} {each.name}".strip()),
            ("Span", "us", each.span_us),
            ("Busy", "us", each.busy_us),
            ("Idle", "us", each.idle_us),
            ("Busy share", "share", each.busy_us / each.span_us if each.span_us else None),
            ("Communication", "us", each.communication_us),
            ("Exposed", "us", each.exposed_communication_us),
            ("Streams", "count", each.streams),
        ]

    rows = [row(*each) for each in (*result.devices.items(), *result.accelerators.items())]
    unlinked = result.unlinked_device_events
    note = f"{unlinked:,} device events have no launch in the file; they are counted." if unlinked else ""
    return table("Devices, whole trace", rows, note=note)


def _classes(result: TraceResult) -> Table:
    rows: list[Fields] = [
        [
            ("Class", "text", each.name),
            ("Device", "us", each.device_us),
            ("Device calls", "count", each.device_calls),
            ("Host self", "us", each.host_us),
            ("Operator calls", "count", each.operator_calls),
        ]
        for each in result.classes
    ]
    return table("Classes, whole trace", rows)


def _operators(title: str, operators: list[OperatorRow], sort: str, view: View) -> Table:
    ordered = sorted(operators, key=_OPERATOR_ORDERS.get(sort, _OPERATOR_ORDERS["self"]))
    rows = [operator_fields(each) for each in ordered if not re.match(r"ProfilerStep#\d", each.name)]
    return table(f"{title}, whole trace", rows, view.limit)


def _kernels(kernels: list[KernelRow], sort: str, view: View) -> Table:
    ordered = sorted(kernels, key=lambda row: -row.total_us)
    if sort in ("calls", "name"):
        ordered.sort(key=lambda row: -row.calls if sort == "calls" else row.short_name)
    return table("Kernels and copies, whole trace", map(kernel_fields, ordered), view.limit)


def _modules(result: TraceResult, view: View) -> list[Block]:
    times = module_times(result.modules, any(each.device_us for each in result.modules))
    rows = {each.name: module_fields(each) for each in result.modules}
    return module_tree("Modules, whole trace", times, "us", rows.__getitem__, view, most=view.limit)


def _memory(result: TraceResult) -> list[Block]:
    rows: list[Fields] = [
        [
            ("Device", "text", each.device),
            ("Peak", "bytes", each.peak_bytes),
            ("At", "us", each.peak_at_us),
            ("Peak reserved", "bytes", each.peak_reserved_bytes),
        ]
        for each in result.memory
    ]
    relative = any(curve.relative for curve in result.memory)
    note = "The trace has no totals, so these count from the start of the capture." if relative else ""
    charts = [memory_chart(f"Memory on {each.device}", each) for each in result.memory]
    return [table("Memory", rows, note=note), *charts]
