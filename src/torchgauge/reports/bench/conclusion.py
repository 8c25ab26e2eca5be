"""What a `bench` record shows, in sentences."""

from torchgauge import units
from torchgauge.measure import sweeps
from torchgauge.records.bench import BenchRecord, CaseResult, Crossover
from torchgauge.records.findings import Code
from torchgauge.reports.bench.cases import (
    MOST_POINTS,
    Point,
    PointNames,
    claimed_name,
    name_of,
    speedup_of,
    unconfirmed,
    winners_of,
)
from torchgauge.reports.cells import cell_text, interval_text


def sentences(record: BenchRecord, points: list[Point], names: PointNames) -> list[str]:
    """What went wrong, who wins, and where that changes."""
    gate = [each.message for each in record.findings if each.code in (Code.REGRESSED, Code.GATE_PASSED)]
    margin, found = record.options.margin_percent / 100, [*gate, trouble(record)]
    if len(points) <= MOST_POINTS:
        found += [_conclusion(names.short(point[0]), point, margin) for point in points]
    elif any(point[1:] for point in points):
        found.append(_tally(points, margin))
    else:
        found.append(_span(record, names))
    found += [_crossover(each, record, names) for each in record.crossovers[:MOST_POINTS]]
    if more := len(record.crossovers[MOST_POINTS:]):
        found.append(f"The winner changes in {more} more place{'s' * (more > 1)}.")
    return list(filter(None, found))


def trouble(record: BenchRecord) -> str:
    """What went wrong, if anything did."""
    parts = []
    for status, words in (("mismatch", "gave another answer than the baseline"), ("failed", "failed")):
        if cases := [each for each in record.results if each.status == status]:
            names = list(dict.fromkeys(map(name_of, cases)))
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
        sentence = f"{name_of(baseline)} takes {units.seconds(baseline.median_s)} a call"
    elif (best := leaders[0]).verdict == "faster":
        tied = f"; it is not clearly ahead of {_list(leaders[1:])}" if leaders[1:] else ""
        sentence = f"{name_of(best)} is fastest, at {_ratio(best, baseline)}{tied}"
        sentence += _caveat(leaders) + _fallback(best, rivals, baseline)
    elif faster := [each for each in rivals if each.verdict == "faster"]:
        sure = max(faster, key=lambda each: speedup_of(each) or ())
        sentence = f"{name_of(sure)} runs at {_ratio(sure, baseline)}; {name_of(best)} may be faster still"
        sentence += _caveat([sure, best])
    elif all(each.verdict == "slower" for each in rivals):
        sentence = f"{name_of(baseline)}, the baseline, is fastest"
    elif undecided := [each for each in rivals if each.verdict == "undecided"]:
        sentence = f"{name_of(baseline)} could not be told apart from {_list(undecided)}"
        sentence += _caveat(undecided)
    else:
        same = [each for each in rivals if each.verdict == "same"]
        sentence = f"{_list([baseline, *same])} run at the same speed, within {100 * margin:g}%"
        sentence += _caveat(same)
    return f"{where}: {sentence}." if where else f"{sentence}."


def _caveat(named: list[CaseResult]) -> str:
    """What a sentence that names these cases must add."""
    doubted = list(filter(unconfirmed, named))
    if not doubted:
        return ""
    whose = "answers of {} are" if doubted[1:] else "answer of {} is"
    return f", but the {whose.format(_list(doubted))} unconfirmed"


def _fallback(best: CaseResult, rivals: list[CaseResult], baseline: CaseResult) -> str:
    """Beside an unconfirmed winner, the most that a confirmed variant gains."""
    sound = [each for each in rivals if each.agreement == "confirmed" and each.verdict == "faster"]
    if not (unconfirmed(best) and sound):
        return ""
    found = max(sound, key=lambda each: speedup_of(each) or ())
    return f". Of the confirmed variants, {name_of(found)} leads, at {_ratio(found, baseline)}"


def _ratio(result: CaseResult, baseline: CaseResult) -> str:
    found = speedup_of(result)
    assert found
    return (
        f"{cell_text(found.value, 'times')} the speed of {name_of(baseline)} {interval_text(found, 'times')}"
    )


def _list(results: list[CaseResult]) -> str:
    *first, last = map(name_of, results)
    return f"{', '.join(first)} and {last}" if first else last


def _tally(points: list[Point], margin: float) -> str:
    winners = [claimed_name(found[0]) for point in points if len(found := sweeps.leaders(point, margin)) == 1]
    wins = [
        f"{name} at {winners.count(name)}"
        for name in sorted({*winners}, key=lambda n: (-winners.count(n), n))
    ]
    if rest := len(points) - len(winners):
        wins.append(f"no clear winner at {rest}")
    return f"Fastest over {len(points)} points: {', '.join(wins)}."


def _span(record: BenchRecord, names: PointNames) -> str:
    """With nothing to compare, the two ends of a sweep."""
    timed = sorted((each.median_s, names.short(each)) for each in record.results if each.median_s)
    ends = [f"{units.seconds(time)} ({where})" for time, where in timed[:1] + timed[-1:]]
    return f"A call takes from {' to '.join(ends)}." if ends else ""


def _crossover(change: Crossover, record: BenchRecord, names: PointNames) -> str:
    held = names.of(change.workload, change.others)
    old, new = (name + " (unconfirmed)" * doubted for name, doubted in winners_of(change, record))
    before, after = f"{old} at {change.axis}={change.before}", f"{new} at {change.axis}={change.after}"
    return f"The winner changes from {before} to {after}{f' ({held})' if held else ''}."
