"""A `bench` record as a document."""

from collections.abc import Callable
from functools import partial

from torchgauge.records.bench import BenchRecord, CaseResult
from torchgauge.records.findings import Code, Finding
from torchgauge.reports.bench.cases import (
    MOST_POINTS,
    PointNames,
    label_cell,
    name_of,
    speedup_of,
    verdict_of,
)
from torchgauge.reports.bench.charts import MOST_CHARTS, point_charts, sweep_charts
from torchgauge.reports.bench.conclusion import sentences, trouble
from torchgauge.reports.document import Block, Cell, Column, Document, Findings, Table, View

_SEVERITIES = ("error", "warning", "info")


def document(record: BenchRecord, view: View) -> Document:
    points, names = record.points(), PointNames(record)
    blocks: list[Block] = list(sweep_charts(record, points, names))
    if len(points) <= MOST_POINTS:
        for point in points:
            blocks += [_table(names.title(point[0]), point, []), *point_charts(point, "", "")]
    else:
        for workload in dict.fromkeys(each.workload for each in record.results):
            cases = [each for point in points for each in point if each.workload == workload]
            blocks.append(_table(names.shared(cases[0]), cases, names.varied(workload)))
        for number, point in enumerate(points[:MOST_CHARTS], 1):
            note = f"The last of the {number} points that are drawn." * (number == MOST_CHARTS < len(points))
            blocks += point_charts(point, f" ({names.short(point[0]) or point[0].workload})", note)
    blocks.append(Findings([("", each) for each in record.findings] + _findings(record, names)))

    where = "; ".join(dict.fromkeys(map(str, record.machines.values()))) or str(record.environment)
    cold = ", cold caches" if record.options.cold else ""
    context = f"{where}{cold}. Speed-up is baseline time over variant time, with a 95% interval."
    summary = sentences(record, points, names)
    return Document(
        f"bench {record.target}",
        summary,
        blocks,
        context,
        failed=not record.passed() or bool(trouble(record)),
    )


def _table(title: str, cases: list[CaseResult], axes: list[str]) -> Table:
    """One point's cases, or with a column for each of `axes`, many points'."""

    def label(axis: str, each: CaseResult) -> Cell:
        return None if axis not in each.point else label_cell(each.point[axis])

    def note(name: str, each: CaseResult) -> Cell:
        return None if each.notes.get(name) is None else label_cell(each.notes[name])

    def faults(each: CaseResult) -> Cell:
        return None if each.page_faults_per_call is None else round(each.page_faults_per_call)

    cells: list[tuple[Column, Callable[[CaseResult], Cell]]] = [
        *((Column(axis), partial(label, axis)) for axis in axes),
        (Column("Variant"), name_of),
        (Column("Median", "s"), lambda each: each.median_s),
        (Column("Speed-up", "times"), speedup_of),
        (Column("Verdict"), verdict_of),
        (Column("First call", "s"), lambda each: each.first_call_s),
        (Column("Calls to repay", "count"), lambda each: each.break_even_calls),
        (Column("Peak memory", "bytes"), lambda each: each.peak_bytes),
        (Column("Page faults", "count"), faults),
        (Column("Items", "per_s"), lambda each: each.items_per_s),
        (Column("Machine"), lambda each: each.machine if axes else None),
    ]
    notes = dict.fromkeys(name for each in cases for name in each.notes)
    if notes:
        cells.append(
            (Column("Per item", "s"), lambda each: 1 / each.items_per_s if each.items_per_s else None)
        )
    cells += [(Column(name, "number"), partial(note, name)) for name in notes]
    shown = [(column, cell) for column, cell in cells if any(cell(each) for each in cases)]
    rows = [[cell(each) for _, cell in shown] for each in cases]
    paired = "A speed-up compares samples taken side by side, so it can differ from the ratio of the medians."
    return Table(title, [column for column, _ in shown], rows, note=paired * _medians_disagree(cases))


def _medians_disagree(cases: list[CaseResult]) -> bool:
    """Whether a reader who divides the medians does not get a speed-up, give or take the rounding."""
    baselines = {each.point_key: each.median_s for each in cases if each.verdict == "baseline"}
    return any(
        not 0.99 <= baseline_s / each.median_s / found.value <= 1.01
        for each in cases
        if (found := speedup_of(each)) and each.median_s and (baseline_s := baselines.get(each.point_key))
    )


def _findings(record: BenchRecord, names: PointNames) -> list[tuple[str, Finding]]:
    """The worst first. A finding that many cases share appears once, with the first case's figures."""
    grouped: dict[tuple[str, ...], list[tuple[CaseResult, Finding]]] = {}
    for result in record.results:
        for finding in result.findings:
            own_words = finding.code in ("failed", "skipped", "graph_breaks", "eager_fallback")
            words = finding.message if own_words else str(finding.evidence.get("reason", ""))
            # Each variant is wrong in its own way, and usually in that way at every point.
            words = f"{result.workload} {name_of(result)}" if finding.code == Code.MISMATCH else words
            grouped.setdefault((finding.severity, finding.code, words), []).append((result, finding))
    items = []
    for group in sorted(grouped.values(), key=lambda group: _SEVERITIES.index(group[0][1].severity)):
        cases = [" at ".join(filter(None, [name_of(result), names.short(result)])) for result, _ in group]
        alike = len({finding.message for _, finding in group}) == 1
        others = "; ".join(cases[1:4]) + (f"; {len(cases) - 4} more" if len(cases) > 4 else "")
        subject = f"{cases[0]} ({'also' if alike else 'similarly'} {others})" if others else cases[0]
        items.append(
            ("every case" if alike and 1 < len(group) == len(record.results) else subject, group[0][1])
        )
    return items
