"""Which variant wins a point, and where along a sweep that changes."""

from collections.abc import Iterator

from torchgauge.measure import stats
from torchgauge.records.base import Labels
from torchgauge.records.bench import CaseResult, Crossover


def leaders(point: list[CaseResult], margin: float) -> list[CaseResult]:
    """The fastest variant that gives the right answer, then any that it does not clearly beat."""
    valid = [each for each in point if each.speedup and not each.differs]
    if not valid:
        return []
    best = max(valid, key=lambda each: each.speedup.value if each.speedup else 0.0)
    return [best, *(each for each in valid if each is not best and not _beats(best, each, point, margin))]


def _beats(best: CaseResult, other: CaseResult, point: list[CaseResult], margin: float) -> bool:
    if other is point[0] or best is point[0]:
        return best.verdict == "faster" or other.verdict == "slower"
    return stats.verdict(stats.speedup(other.samples_s, best.samples_s, len(point) - 1), margin) == "faster"


def lines(points: list[list[CaseResult]]) -> Iterator[tuple[str, Labels, list[list[CaseResult]]]]:
    """Every run of points along one axis: the axis, the other axes' labels, and the points in order."""
    found: dict[str, tuple[str, Labels, list[list[CaseResult]]]] = {}
    for point in points:
        labels = point[0].point
        for axis in labels:
            others = {name: label for name, label in labels.items() if name != axis}
            found.setdefault(repr((point[0].workload, axis, others)), (axis, others, []))[2].append(point)
    for axis, others, line in found.values():
        if all(type(point[0].point[axis]) in (int, float) for point in line):
            line.sort(key=lambda point: point[0].point[axis])  # type: ignore[arg-type, return-value]
        if len(line) > 1:
            yield axis, others, line


def crossovers(points: list[list[CaseResult]], margin: float) -> list[Crossover]:
    """A change counts only where the old winners are clearly beaten, so that noise makes none."""
    found = []
    for axis, others, line in lines(points):
        reigning: list[CaseResult] = []
        for point in line:
            if not (now := leaders(point, margin)):
                continue
            if staying := [each for each in now if any(each.variant == old.variant for old in reigning)]:
                # A tie keeps the range open: the change lies after the last point that they won alone.
                reigning = staying if len(staying) == len(now) else _still_in(reigning, staying)
                continue
            if reigning:
                old, new = reigning[0], now[0]
                found.append(
                    Crossover(
                        workload=new.workload,
                        axis=axis,
                        others=others,
                        before=old.point[axis],
                        after=new.point[axis],
                        winner_before=old.variant,
                        winner_after=new.variant,
                    )
                )
            reigning = now
    return found


def _still_in(reigning: list[CaseResult], staying: list[CaseResult]) -> list[CaseResult]:
    return [old for old in reigning if any(each.variant == old.variant for each in staying)]
