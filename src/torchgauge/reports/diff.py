"""The document of a diff."""

import re

from torchgauge.records.diff import Change, DiffRecord, Side
from torchgauge.reports import explanation, gate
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


def document(record: DiffRecord, view: View) -> Document:
    return gate.document(record) if record.files else _of_traces(record, view)


def _of_traces(record: DiffRecord, view: View) -> Document:
    before, after = record.before, record.after
    assert before and after and record.explanation
    operators = [change for change in record.operators if not re.match(r"ProfilerStep#\d", change.name)]
    blocks: list[Block] = [
        Findings([("", finding) for finding in record.findings]),
        *explanation.blocks(record.explanation, view, "Causes, per step"),
        _table("Where a step goes", "Part", record.parts, None, PART_TITLES),
        _table("Kernels by name, per step", "Kernel", record.kernels, view.limit, {}),
        _table("Operators by name, self time per step", "Operator", operators, view.limit, {}),
    ]
    if min(len(before.steps_us), len(after.steps_us)) > 1:
        blocks.append(
            Distributions("Step time", "us", [("before", before.steps_us), ("after", after.steps_us)])
        )
    summary = [*gate.outcome(record), record.explanation.summary]
    context = f"before: {_describe(before)}; after: {_describe(after)}"
    return Document(f"{before.file} → {after.file}", summary, blocks, context, not record.passed)


def _describe(side: Side) -> str:
    devices = f" on {', '.join(side.devices)}" if side.devices else ""
    return describe_steps(len(side.steps_us), side.step_source) + devices


def _table(
    title: str, subject: str, changes: list[Change], limit: int | None, titles: dict[str, str]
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
    return explanation.without_empty_columns(Table(title, columns, rows, limit))
