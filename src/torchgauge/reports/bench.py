"""A `bench` record as a document."""

from collections.abc import Callable, Iterator

from torchgauge import units
from torchgauge.records.base import Finding, Labels, name_labels, name_variant
from torchgauge.records.bench import BenchRecord, CaseResult, Crossover
from torchgauge.reports.document import (
    Block,
    Cell,
    Column,
    Curves,
    Distributions,
    Document,
    Findings,
    Intervals,
    Marked,
    Range,
    Table,
    Tone,
    View,
)
from torchgauge.verdicts import sweeps

TONES: dict[str, Tone] = {
    "faster": "good", "slower": "bad", "mismatch": "bad", "failed": "bad", "undecided": "warn",
}  # fmt: skip
_MOST_SENTENCES = 8
_MOST_CHARTS = 12
_SEVERITIES = ("error", "warning", "info")

Point = list[CaseResult]


def document(record: BenchRecord, view: View) -> Document:
    points, margin = record.points(), record.options.margin_percent / 100
    names = _PointNames(record)
    blocks: list[Block] = [*_curves(record, points, names)]
    for number, point in enumerate(points):
        blocks.append(_table(names.title(point[0]), point))
        if number < _MOST_CHARTS:
            blocks += _charts(names.title(point[0]), point)
    blocks.append(Findings([("", each) for each in record.findings] + _findings(record, names)))

    summary = [_counts(record)] if not record.passed(strict=True) or not record.complete else []
    if len(points) <= _MOST_SENTENCES:
        summary += [_conclusion(names.short(point[0]), point, margin) for point in points]
    else:
        summary.append(_tally(points, margin))
    summary += [_crossover(each, names) for each in record.crossovers[:_MOST_SENTENCES]]
    if len(record.crossovers) > _MOST_SENTENCES:
        summary.append(f"The winner changes in {len(record.crossovers) - _MOST_SENTENCES} more places.")
    where = "; ".join(dict.fromkeys(map(str, record.machines.values()))) or str(record.environment)
    cold = ", cold caches" if record.options.cold else ""
    context = f"{where}{cold}. Speed-up is baseline time over variant time, with a 95% interval."
    return Document(f"bench {record.target}", list(filter(None, summary)), blocks, context)


class _PointNames:
    """Names for points that leave out what all of them share."""

    def __init__(self, record: BenchRecord) -> None:
        self._several = len({each.workload for each in record.results}) > 1
        self._values: dict[tuple[str, str], set[str]] = {}
        for each in record.results:
            for axis, label in each.point.items():
                self._values.setdefault((each.workload, axis), set()).add(repr(label))

    def title(self, result: CaseResult) -> str:
        machine = f" on {result.machine}" if result.machine else ""
        return ": ".join(filter(None, [result.workload, name_labels(result.point)])) + machine

    def short(self, result: CaseResult) -> str:
        return self.of(result.workload, result.point)

    def of(self, workload: str, labels: Labels) -> str:
        varied = {axis: label for axis, label in labels.items() if len(self._values[workload, axis]) > 1}
        return " ".join(filter(None, [workload if self._several else "", name_labels(varied)]))


def _name(result: CaseResult) -> str:
    return name_variant(result.variant) or result.workload


def _counts(record: BenchRecord) -> str:
    statuses = [each.status for each in record.results]
    parts = [] if record.complete else ["The run is not complete: some points are missing."]
    if wrong := statuses.count("mismatch"):
        parts.append(f"{wrong} of {len(statuses)} cases gave another answer than the baseline.")
    if failed := statuses.count("failed"):
        parts.append(f"{failed} of {len(statuses)} cases failed.")
    if not {"ok", "mismatch"} & set(statuses):
        parts.append("Nothing could be measured.")
    return " ".join(parts)


def _conclusion(where: str, point: Point, margin: float) -> str:
    baseline, leaders = point[0], sweeps.leaders(point, margin)
    rivals = [each for each in point[1:] if each.speedup and not each.differs]
    if baseline.median_s is None:
        return ""
    if not rivals or not leaders:
        sentence = f"{_name(baseline)} takes {units.seconds(baseline.median_s)} a call"
    elif (best := leaders[0]).verdict == "faster" and best.speedup:
        ends = f"{units.number(best.speedup.low)} to {units.number(best.speedup.high)}"
        ratio = f"{units.number(best.speedup.value)}× the speed of {_name(baseline)} ({ends})"
        tied = f"; it is not clearly ahead of {_list(leaders[1:])}" if leaders[1:] else ""
        sentence = f"{_name(best)} is fastest, at {ratio}{tied}"
    elif all(each.verdict == "slower" for each in rivals):
        sentence = f"{_name(baseline)}, the baseline, is fastest"
    elif undecided := [each for each in rivals if each.verdict == "undecided"]:
        sentence = f"{_name(baseline)} could not be told apart from {_list(undecided)}"
    else:
        same = [each for each in rivals if each.verdict == "same"]
        sentence = f"{_list([baseline, *same])} run at the same speed, within {100 * margin:g}%"
    return f"{where}: {sentence}." if where else f"{sentence}."


def _list(results: list[CaseResult]) -> str:
    *first, last = map(_name, results)
    return f"{', '.join(first)} and {last}" if first else last


def _tally(points: list[Point], margin: float) -> str:
    winners = [_name(found[0]) for point in points if len(found := sweeps.leaders(point, margin)) == 1]
    wins = [
        f"{name} at {winners.count(name)}"
        for name in sorted({*winners}, key=lambda n: (-winners.count(n), n))
    ]
    if rest := len(points) - len(winners):
        wins.append(f"no clear winner at {rest}")
    return f"Fastest over {len(points)} points: {', '.join(wins)}."


def _crossover(change: Crossover, names: _PointNames) -> str:
    held = names.of(change.workload, change.others)
    before = f"{name_variant(change.winner_before)} at {change.axis}={change.before}"
    after = f"{name_variant(change.winner_after)} at {change.axis}={change.after}"
    return f"The winner changes from {before} to {after}{f' ({held})' if held else ''}."


def _verdict(result: CaseResult) -> Marked:
    word = result.verdict or ("no baseline" if result.status == "ok" else result.status)
    return Marked(f"{word}, differs", "warn") if result.differs else Marked(word, TONES.get(word, "muted"))


def _speedup(result: CaseResult) -> Range | None:
    found = result.speedup
    return Range(found.value, found.low, found.high) if found and result.verdict != "baseline" else None


def _table(title: str, point: Point) -> Table:
    def faults(each: CaseResult) -> Cell:
        return None if each.page_faults_per_call is None else round(each.page_faults_per_call)

    cells: list[tuple[Column, Callable[[CaseResult], Cell]]] = [
        (Column("variant"), _name),
        (Column("median", "s"), lambda each: each.median_s),
        (Column("speed-up", "times"), _speedup),
        (Column("verdict"), _verdict),
        (Column("first call", "s"), lambda each: each.first_call_s),
        (Column("calls to repay", "count"), lambda each: each.break_even_calls),
        (Column("peak memory", "bytes"), lambda each: each.peak_bytes),
        (Column("page faults", "count"), faults),
        (Column("items", "per_s"), lambda each: each.items_per_s),
    ]
    notes = dict.fromkeys(name for each in point for name in each.notes)
    if notes:
        cells.append(
            (Column("per item", "s"), lambda each: 1 / each.items_per_s if each.items_per_s else None)
        )
    for name in notes:
        cells.append((Column(name, "number"), lambda each, name=name: each.notes.get(name)))  # type: ignore[misc]
    shown = [(column, cell) for column, cell in cells if any(cell(each) for each in point)]
    return Table(
        title, [column for column, _ in shown], [[cell(each) for _, cell in shown] for each in point]
    )


def _charts(title: str, point: Point) -> Iterator[Block]:
    if speedups := [(_name(each), found) for each in point if (found := _speedup(each))]:
        yield Intervals(f"Speed-up over {_name(point[0])}", "times", speedups, reference=1.0)
    samples = [(_name(each), [s for process in each.samples_s for s in process]) for each in point]
    if samples := [pair for pair in samples if pair[1]]:
        yield Distributions("Time per call, every sample", "s", samples)


def _curves(record: BenchRecord, points: list[Point], names: _PointNames) -> Iterator[Block]:
    for axis, others, line in list(sweeps.lines(points))[:_MOST_CHARTS]:
        workload, labels = line[0][0].workload, [point[0].point[axis] for point in line]
        times: dict[str, list[Range | None]] = {}
        for at, point in enumerate(line):
            for each in point:
                if each.status == "ok" and each.median_s and each.low_s and each.high_s:
                    name = _name(each) + (" (differs)" if each.differs else "")
                    times.setdefault(name, [None] * len(line))[at] = Range(
                        each.median_s, each.low_s, each.high_s
                    )
        marks = [
            (labels.index(each.after) - 1, f"{name_variant(each.winner_after)} takes over")
            for each in record.crossovers
            if (each.workload, each.axis, each.others) == (workload, axis, others) and each.after in labels
        ]
        numbers = [
            float(label) for label in labels if isinstance(label, int | float) and type(label) is not bool
        ]
        x = numbers if len(numbers) == len(labels) else list(map(str, labels))
        held = names.of(workload, others)
        if times:
            yield Curves(
                f"Time per call by {axis}{f' ({held})' if held else ''}",
                axis,
                x,
                "s",
                list(times.items()),
                marks,
            )


def _findings(record: BenchRecord, names: _PointNames) -> list[tuple[str, Finding]]:
    """The worst first. A finding that many cases share appears once, with the first case's figures."""
    grouped: dict[tuple[str, ...], list[tuple[CaseResult, Finding]]] = {}
    for result in record.results:
        for finding in result.findings:
            own_words = finding.code in ("failed", "mismatch", "skipped", "graph_breaks", "eager_fallback")
            words = finding.message if own_words else finding.evidence.get("reason", "")
            grouped.setdefault((finding.severity, finding.code, words), []).append((result, finding))
    items = []
    for group in sorted(grouped.values(), key=lambda group: _SEVERITIES.index(group[0][1].severity)):
        cases = [" at ".join(filter(None, [_name(result), names.short(result)])) for result, _ in group]
        alike = len({finding.message for _, finding in group}) == 1
        others = "; ".join(cases[1:4]) + (f"; {len(cases) - 4} more" if len(cases) > 4 else "")
        subject = f"{cases[0]} ({'also' if alike else 'similarly'} {others})" if others else cases[0]
        items.append(
            ("every case" if alike and 1 < len(group) == len(record.results) else subject, group[0][1])
        )
    return items
