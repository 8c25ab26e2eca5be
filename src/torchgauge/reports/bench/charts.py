"""The charts of a `bench` record."""

from collections.abc import Callable, Iterator

from torchgauge.measure import sweeps
from torchgauge.records.base import Labels
from torchgauge.records.bench import BenchRecord, CaseResult, Crossover
from torchgauge.reports.bench.cases import (
    Point,
    PointNames,
    claimed_name,
    label_cell,
    name_of,
    speedup_of,
    verdict_of,
    winners_of,
)
from torchgauge.reports.document import Block, Curves, Distributions, Intervals, Range

MOST_CHARTS = 12

Line = tuple[str, Labels, list[Point]]


def point_charts(point: Point, where: str, note: str) -> Iterator[Block]:
    if len(compared := [(each, each.speedup) for each in point if each.speedup]) > 1:
        speedups = [
            (_charted_name(each), Range(found.value, found.low, found.high)) for each, found in compared
        ]
        tones = [verdict_of(each).tone for each, _ in compared]
        yield Intervals(f"Speed-up over {name_of(point[0])}{where}", "times", speedups, 1.0, tones)
    samples = [(_charted_name(each), [s for process in each.samples_s for s in process]) for each in point]
    yield Distributions(f"Time per call, every sample{where}", "s", samples, note=note)


def sweep_charts(record: BenchRecord, points: list[Point], names: PointNames) -> Iterator[Block]:
    def time(each: CaseResult) -> Range | None:
        timed = each.status == "ok" and each.median_s
        return Range(each.median_s or 0, each.low_s or 0, each.high_s or 0) if timed else None

    lines = _worth_drawing(list(sweeps.lines(points)), record.crossovers)
    for number, (axis, others, line) in enumerate(lines[:MOST_CHARTS], 1):
        workload, labels = line[0][0].workload, [point[0].point[axis] for point in line]
        marks = [
            (labels.index(each.before), labels.index(each.after), _takeover(each, record))
            for each in record.crossovers
            if (each.workload, each.axis, each.others) == (workload, axis, others)
            and {each.before, each.after} <= {*labels}
        ]
        numbers = [float(label) for label in map(label_cell, labels) if not isinstance(label, str)]
        x = numbers if len(numbers) == len(labels) else list(map(str, labels))
        held = f" ({words})" if (words := names.of(workload, others)) else ""
        note = f"The last of {number} drawn; the sweep has {len(lines)}." * (
            number == MOST_CHARTS < len(lines)
        )
        yield Curves(f"Time per call by {axis}{held}", axis, x, "s", _along(line, time), marks, note=note)
        # On a scale that holds every size, times that differ by a fifth lie on top of each other.
        if len(lines) <= MOST_CHARTS // 2:
            title = f"Speed-up over {name_of(line[0][0])} by {axis}{held}"
            yield Curves(title, axis, x, "times", _along(line, speedup_of), marks, reference=1.0)


def _takeover(change: Crossover, record: BenchRecord) -> str:
    name, doubted = winners_of(change, record)[1]
    return f"{name} takes over" + " (unconfirmed)" * doubted


def _worth_drawing(lines: list[Line], crossovers: list[Crossover]) -> list[Line]:
    """The lines along each workload's longest axis, and then any other on which the winner changes."""

    def merit(line: Line) -> tuple[int, bool]:
        axis, _, points = line
        return len(points), not isinstance(label_cell(points[0][0].point[axis]), str)

    longest = {points[0][0].workload: axis for axis, _, points in sorted(lines, key=merit)}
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


def _charted_name(result: CaseResult) -> str:
    """A chart has no column of verdicts, so the name says if the answer is another, or may be."""
    return claimed_name(result) + (
        " (mismatch)" if result.status == "mismatch" else " (differs)" * bool(result.differs)
    )
