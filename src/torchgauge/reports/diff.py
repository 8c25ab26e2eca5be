"""The document of a diff."""

import re
from statistics import fmean, median

from torchgauge import units
from torchgauge.records.diff import Change, DiffRecord, Side
from torchgauge.reports import explanation, gate
from torchgauge.reports.blocks import without_empty_columns
from torchgauge.reports.document import (
    Block,
    Cell,
    Column,
    Distributions,
    Document,
    Findings,
    Named,
    Table,
    View,
)
from torchgauge.reports.trace import PART_TITLES, describe_steps

_KERNELS_NOTE = "Whole durations, over all operators. A cause counts time in which kernels overlap only once."
_OPERATORS_NOTE = "Time on the host. A cause that names an operator is the time of its kernels."


def document(record: DiffRecord, view: View) -> Document:
    return gate.document(record) if record.files else _of_traces(record, view)


def _of_traces(record: DiffRecord, view: View) -> Document:
    before, after = record.before, record.after
    assert before and after and record.explanation
    operators = [change for change in record.operators if not re.match(r"ProfilerStep#\d", change.name)]
    operators_note = _OPERATORS_NOTE if before.devices or after.devices else ""
    blocks: list[Block] = [
        Findings([("", finding) for finding in record.findings]),
        *explanation.blocks(record.explanation, view, "Causes, per step"),
        _table("Where a step goes", "Part", record.parts, None, PART_TITLES),
        _table("Kernels by name, per step", "Kernel", record.kernels, view.limit, {}, _KERNELS_NOTE),
        _table(
            "Operators by name, self time per step", "Operator", operators, view.limit, {}, operators_note
        ),
        *_steps({"before": before.steps_us, "after": after.steps_us}),
    ]
    summary = [*gate.outcome(record), record.explanation.summary]
    context = f"before: {_describe(before)}; after: {_describe(after)}"
    return Document(f"{before.file} → {after.file}", summary, blocks, context, not record.passed)


def _steps(sides: dict[str, list[float]]) -> list[Block]:
    """The chart marks medians and all else is a mean, so give both."""
    if max(map(len, sides.values())) < 2:
        return []
    titles = ("Mean", "Median", "Shortest", "Longest")
    columns = [Column("Trace"), Column("Steps", "count"), *(Column(title, "us") for title in titles)]
    rows: list[list[Cell]] = [
        [name, len(us), fmean(us), median(us), min(us), max(us)] for name, us in sides.items()
    ]
    note = "The summary and the other tables compare means, because means add up."
    blocks: list[Block] = [Table("Step time", columns, rows, note=note)]
    if min(map(len, sides.values())) > 1:
        means = " and ".join(units.microseconds(fmean(us)) for us in sides.values())
        note = f"The figures here are medians. The summary compares the means, {means}."
        blocks.append(Distributions("Every step, and the median", "us", list(sides.items()), note=note))
    return blocks


def _describe(side: Side) -> str:
    devices = f" on {', '.join(side.devices)}" if side.devices else ""
    return describe_steps(len(side.steps_us), side.step_source) + devices


def _table(
    title: str, subject: str, changes: list[Change], limit: int | None, titles: dict[str, str], note: str = ""
) -> Table:
    columns = [
        Column(subject),
        Column("Before", "us"),
        Column("After", "us"),
        Column("Change", "delta_us"),
        Column("Noise"),
        Column("Calls before", "count"),
        Column("Calls after", "count"),
    ]
    rows: list[list[Cell]] = [
        [
            Named(change.short_name, change.name)
            if change.short_name
            else titles.get(change.name, change.name),
            change.before_us,
            change.after_us,
            change.delta_us,
            explanation.noise_cell(change.beyond_noise),
            change.before_calls,
            change.after_calls,
        ]
        for change in changes
    ]
    return without_empty_columns(Table(title, columns, rows, limit, note=note))
