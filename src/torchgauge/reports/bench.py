"""A `bench` record as a document."""

from collections.abc import Callable, Iterator
from functools import partial

from torchgauge import units
from torchgauge.records.base import Finding, Label, Labels, name_labels, name_variant
from torchgauge.records.bench import BenchRecord, CaseResult, Crossover
from torchgauge.reports.cells import cell_text, interval_text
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
# Up to this many points get a sentence and a table each.
_MOST_POINTS = 8
_MOST_CHARTS = 12
_SEVERITIES = ("error", "warning", "info")

Point = list[CaseResult]
Line = tuple[str, Labels, list[Point]]


def document(record: BenchRecord, view: View) -> Document:
    points, margin = record.points(), record.options.margin_percent / 100
    names = _PointNames(record)
    blocks: list[Block] = list(_sweep_charts(record, points, names))
    summary = [_counts(record)]
    if len(points) <= _MOST_POINTS:
        summary += [_conclusion(names.short(point[0]), point, margin) for point in points]
        for point in points:
            blocks += [_table(names.title(point[0]), point, []), *_point_charts(point, "", "")]
    else:
        summary.append(_tally(points, margin))
        for workload in dict.fromkeys(each.workload for each in record.results):
            cases = [each for point in points for each in point if each.workload == workload]
            blocks.append(_table(names.shared(cases[0]), cases, names.varied(workload)))
        for number, point in enumerate(points[:_MOST_CHARTS], 1):
            last = number == _MOST_CHARTS < len(points)
            note = f"The last of the {number} points that are drawn." if last else ""
            blocks += _point_charts(point, f" ({names.short(point[0])})", note)
    blocks.append(Findings([("", each) for each in record.findings] + _findings(record, names)))

    summary += [_crossover(each, names) for each in record.crossovers[:_MOST_POINTS]]
    if more := len(record.crossovers[_MOST_POINTS:]):
        summary.append(f"The winner changes in {more} more place{'s' * (more > 1)}.")
    where = "; ".join(dict.fromkeys(map(str, record.machines.values()))) or str(record.environment)
    cold = ", cold caches" if record.options.cold else ""
    context = f"{where}{cold}. Speed-up is baseline time over variant time, with a 95% interval."
    return Document(f"bench {record.target}", list(filter(None, summary)), blocks, context, bool(summary[0]))


class _PointNames:
    """Names for points that leave out what all of them share."""

    def __init__(self, record: BenchRecord) -> None:
        self._several = len({each.workload for each in record.results}) > 1
        self._values: dict[tuple[str, str], set[str]] = {}
        for each in record.results:
            for axis in each.point:
                self._values[each.workload, axis] = set()
        # In an irregular grid, a point may lack an axis.
        for (workload, axis), seen in self._values.items():
            seen.update(repr(each.point.get(axis)) for each in record.results if each.workload == workload)

    def title(self, result: CaseResult) -> str:
        machine = f" on {result.machine}" if result.machine else ""
        return ": ".join(filter(None, [result.workload, name_labels(result.point)])) + machine

    def varied(self, workload: str) -> list[str]:
        return [axis for (owner, axis), seen in self._values.items() if owner == workload and len(seen) > 1]

    def shared(self, result: CaseResult) -> str:
        varied = self.varied(result.workload)
        labels = {axis: label for axis, label in result.point.items() if axis not in varied}
        return ": ".join(filter(None, [result.workload, name_labels(labels)]))

    def short(self, result: CaseResult) -> str:
        return self.of(result.workload, result.point)

    def of(self, workload: str, labels: Labels) -> str:
        varied = {axis: label for axis, label in labels.items() if axis in self.varied(workload)}
        return " ".join(filter(None, [workload if self._several else "", name_labels(varied)]))


def _name(result: CaseResult) -> str:
    return name_variant(result.variant) or result.workload


def _counts(record: BenchRecord) -> str:
    """What went wrong, if anything did."""
    parts = [] if record.complete else ["The run is not complete: some points are missing."]
    for status, words in (("mismatch", "gave another answer than the baseline"), ("failed", "failed")):
        if cases := [each for each in record.results if each.status == status]:
            names = list(dict.fromkeys(map(_name, cases)))
            who = "; ".join(names[:3]) + (f"; {len(names) - 3} more" if names[3:] else "")
            total = len(record.results)
            parts.append(f"{len(cases)} of {total} case{'s' * (total > 1)} {words} ({who}).")
    if all(each.median_s is None for each in record.results):
        parts.append("Nothing could be measured.")
    return " ".join(parts)


def _conclusion(where: str, point: Point, margin: float) -> str:
    baseline, leaders = point[0], sweeps.leaders(point, margin)
    rivals = [each for each in point[1:] if each.speedup and not each.differs]
    if baseline.median_s is None:
        return ""
    if not rivals or not leaders:
        sentence = f"{_name(baseline)} takes {units.seconds(baseline.median_s)} a call"
    elif (best := leaders[0]).verdict == "faster":
        tied = f"; it is not clearly ahead of {_list(leaders[1:])}" if leaders[1:] else ""
        sentence = f"{_name(best)} is fastest, at {_ratio(best, baseline)}{tied}"
    elif faster := [each for each in rivals if each.verdict == "faster"]:
        sure = max(faster, key=lambda each: _speedup(each) or ())
        sentence = f"{_name(sure)} runs at {_ratio(sure, baseline)}; {_name(best)} may be faster still"
    elif all(each.verdict == "slower" for each in rivals):
        sentence = f"{_name(baseline)}, the baseline, is fastest"
    elif undecided := [each for each in rivals if each.verdict == "undecided"]:
        sentence = f"{_name(baseline)} could not be told apart from {_list(undecided)}"
    else:
        same = [each for each in rivals if each.verdict == "same"]
        sentence = f"{_list([baseline, *same])} run at the same speed, within {100 * margin:g}%"
    return f"{where}: {sentence}." if where else f"{sentence}."


def _ratio(result: CaseResult, baseline: CaseResult) -> str:
    found = _speedup(result)
    assert found
    return f"{cell_text(found.value, 'times')} the speed of {_name(baseline)} {interval_text(found, 'times')}"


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


def _table(title: str, cases: list[CaseResult], axes: list[str]) -> Table:
    """One point's cases, or with a column for each of `axes`, many points'."""

    def label(axis: str, each: CaseResult) -> Cell:
        return None if axis not in each.point else _label(each.point[axis])

    def note(name: str, each: CaseResult) -> Cell:
        return None if each.notes.get(name) is None else _label(each.notes[name])

    def faults(each: CaseResult) -> Cell:
        return None if each.page_faults_per_call is None else round(each.page_faults_per_call)

    cells: list[tuple[Column, Callable[[CaseResult], Cell]]] = [
        *((Column(axis), partial(label, axis)) for axis in axes),
        (Column("variant"), _name),
        (Column("median", "s"), lambda each: each.median_s),
        (Column("speed-up", "times"), _speedup),
        (Column("verdict"), _verdict),
        (Column("first call", "s"), lambda each: each.first_call_s),
        (Column("calls to repay", "count"), lambda each: each.break_even_calls),
        (Column("peak memory", "bytes"), lambda each: each.peak_bytes),
        (Column("page faults", "count"), faults),
        (Column("items", "per_s"), lambda each: each.items_per_s),
        (Column("machine"), lambda each: each.machine if axes else None),
    ]
    notes = dict.fromkeys(name for each in cases for name in each.notes)
    if notes:
        cells.append(
            (Column("per item", "s"), lambda each: 1 / each.items_per_s if each.items_per_s else None)
        )
    cells += [(Column(name, "number"), partial(note, name)) for name in notes]
    shown = [(column, cell) for column, cell in cells if any(cell(each) for each in cases)]
    rows = [[cell(each) for _, cell in shown] for each in cases]
    paired = "A speed-up compares samples taken side by side, so it can differ from the ratio of the medians."
    return Table(title, [column for column, _ in shown], rows, note=paired * _medians_disagree(cases))


def _medians_disagree(cases: list[CaseResult]) -> bool:
    """Whether a reader who divides the medians lands well outside an interval."""
    baselines = {each.point_key: each.median_s for each in cases if each.verdict == "baseline"}
    return any(
        not 0.95 * found.low <= baseline_s / each.median_s <= 1.05 * found.high
        for each in cases
        if (found := _speedup(each)) and each.median_s and (baseline_s := baselines.get(each.point_key))
    )


def _label(label: Label) -> str | float:
    """A number stays one, so that it sorts and plots as one."""
    return label if isinstance(label, int | float) and not isinstance(label, bool) else str(label)


def _charted_name(result: CaseResult) -> str:
    """A chart has no column of verdicts, so the name says if the answer is another."""
    return _name(result) + (
        " (mismatch)" if result.status == "mismatch" else " (differs)" * bool(result.differs)
    )


def _point_charts(point: Point, where: str, note: str) -> Iterator[Block]:
    if len(compared := [(each, each.speedup) for each in point if each.speedup]) > 1:
        speedups = [
            (_charted_name(each), Range(found.value, found.low, found.high)) for each, found in compared
        ]
        tones = [_verdict(each).tone for each, _ in compared]
        yield Intervals(f"Speed-up over {_name(point[0])}{where}", "times", speedups, 1.0, tones)
    samples = [(_charted_name(each), [s for process in each.samples_s for s in process]) for each in point]
    yield Distributions(f"Time per call, every sample{where}", "s", samples, note=note)


def _sweep_charts(record: BenchRecord, points: list[Point], names: _PointNames) -> Iterator[Block]:
    def time(each: CaseResult) -> Range | None:
        timed = each.status == "ok" and each.median_s
        return Range(each.median_s or 0, each.low_s or 0, each.high_s or 0) if timed else None

    lines = _worth_drawing(list(sweeps.lines(points)), record.crossovers)
    for number, (axis, others, line) in enumerate(lines[:_MOST_CHARTS], 1):
        workload, labels = line[0][0].workload, [point[0].point[axis] for point in line]
        marks = [
            (
                labels.index(each.before),
                labels.index(each.after),
                f"{name_variant(each.winner_after)} takes over",
            )
            for each in record.crossovers
            if (each.workload, each.axis, each.others) == (workload, axis, others)
            and {each.before, each.after} <= {*labels}
        ]
        numbers = [float(label) for label in map(_label, labels) if not isinstance(label, str)]
        x = numbers if len(numbers) == len(labels) else list(map(str, labels))
        held = f" ({words})" if (words := names.of(workload, others)) else ""
        note = f"The last of {number} drawn; the sweep has {len(lines)}." * (
            number == _MOST_CHARTS < len(lines)
        )
        yield Curves(f"Time per call by {axis}{held}", axis, x, "s", _along(line, time), marks, note=note)
        # On a scale that holds every size, times that differ by a fifth lie on top of each other.
        if len(lines) <= _MOST_CHARTS // 2:
            title = f"Speed-up over {_name(line[0][0])} by {axis}{held}"
            yield Curves(title, axis, x, "times", _along(line, _speedup), marks, reference=1.0)


def _worth_drawing(lines: list[Line], crossovers: list[Crossover]) -> list[Line]:
    """The lines along each workload's longest axis, and then any other on which the winner changes."""

    def merit(line: Line) -> tuple[int, bool]:
        axis, _, points = line
        return len(points), not isinstance(_label(points[0][0].point[axis]), str)

    longest = {points[0][0].workload: axis for axis, _, points in sorted(reversed(lines), key=merit)}
    crossed = [(each.workload, each.axis, each.others) for each in crossovers]
    main, rest = [], []
    for axis, others, points in lines:
        if longest[points[0][0].workload] == axis:
            main.append((axis, others, points))
        elif (points[0][0].workload, axis, others) in crossed:
            rest.append((axis, others, points))
    return main + rest


def _along(
    line: list[Point], measure: Callable[[CaseResult], Range | None]
) -> list[tuple[str, list[Range | None]]]:
    """Each variant's values along a line of points."""
    found: dict[str, list[Range | None]] = {}
    for at, point in enumerate(line):
        for each in point:
            if value := measure(each):
                found.setdefault(_charted_name(each), [None] * len(line))[at] = value
    return list(found.items())


def _findings(record: BenchRecord, names: _PointNames) -> list[tuple[str, Finding]]:
    """The worst first. A finding that many cases share appears once, with the first case's figures."""
    grouped: dict[tuple[str, ...], list[tuple[CaseResult, Finding]]] = {}
    for result in record.results:
        for finding in result.findings:
            own_words = finding.code in ("failed", "skipped", "graph_breaks", "eager_fallback")
            words = finding.message if own_words else str(finding.evidence.get("reason", ""))
            # Each variant is wrong in its own way, and usually in that way at every point.
            words = f"{result.workload} {_name(result)}" if finding.code == "mismatch" else words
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
