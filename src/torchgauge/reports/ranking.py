"""Which device an estimate finds fastest, in sentences."""

from collections import Counter, defaultdict
from collections.abc import Callable

from torchgauge.records.base import name_labels
from torchgauge.records.bench import point_key
from torchgauge.records.estimate import Estimate
from torchgauge.reports.cells import cell_text
from torchgauge.reports.document import Range

_MOST_RANKED = 3


def fastest_devices(priced: list[Estimate], name: Callable[[Estimate], str]) -> list[str]:
    """A sentence for each of a few cases, or a tally of many. One device has nothing to be compared with."""
    cases: dict[str, list[Estimate]] = defaultdict(list)
    for each in priced:
        labels = {axis: label for axis, label in (each.point | each.variant).items() if axis != _sized(each)}
        cases[point_key(each.workload, labels)].append(each)
    compared = [results for results in cases.values() if results[1:]]
    if len(compared) > _MOST_RANKED:
        wins = Counter(map(_winner, compared))
        counts = ", ".join(f"{words} in {count}" for words, count in wins.most_common())
        return [f"Fastest device over {len(compared)} cases{_measure(priced[0])}: {counts}."]
    sentences = []
    for results in compared:
        first, subject = results[0], name(results[0])
        if axis := _sized(first):
            labels = {key: label for key, label in (first.point | first.variant).items() if key != axis}
            subject = f"{first.workload} {name_labels(labels)}".strip()
        sentences.append(f"{subject}: " * (len(cases) > 1) + f"{_ranking(results)}{_measure(first)}.")
    return sentences


def _sized(result: Estimate) -> str | None:
    """The axis along which each device has its own size."""
    return result.fit.axis if result.fit else None


def _measure(result: Estimate) -> str:
    if not (axis := _sized(result)):
        return ""
    return (
        f" (per {'item' if result.items_per_s else f'unit of {axis}'}, at the largest {axis} that fits each)"
    )


def _time(result: Estimate) -> Range:
    """The time for equal work. Steps of different sizes cannot be compared as they are."""
    step_s, work = result.step_s or 0.0, 1.0
    if result.fit:
        work = step_s * (result.items_per_s or 0) or result.fit.largest or 1
    return Range(step_s / work, (result.low_s or 0.0) / work, (result.high_s or 0.0) / work)


def _ranked(results: list[Estimate]) -> list[Estimate]:
    """The devices on which the case can run, fastest first."""
    return sorted((each for each in results if each.fits), key=_time)


def _overlap(best: Estimate, second: Estimate) -> bool:
    return _time(best).high >= _time(second).low


def _winner(results: list[Estimate]) -> str:
    if not (ranked := _ranked(results)):
        return "none with enough memory"
    return ranked[0].device + " (intervals overlap)" * bool(ranked[1:] and _overlap(*ranked[:2]))


def _ranking(results: list[Estimate]) -> str:
    quickest, ranked = min(results, key=_time), _ranked(results)
    if not ranked:
        return f"{quickest.device} would be fastest, but the step fits on none of the devices"
    best, time = ranked[0], _time(ranked[0]).value
    beaten = _time(quickest).value < time
    fastest = "fastest" + " of the devices that fit" * beaten
    if tied := [each.device for each in ranked[1:] if _time(each).value == time]:
        text = f"{', '.join(tied)} and {best.device} tie for {fastest}"
    elif ranked[1:]:
        ratio = cell_text(_time(ranked[1]).value / (time or 1), "times")
        text = f"{best.device} is {fastest}, at about {ratio} the speed of {ranked[1].device}"
        text += ", though their intervals overlap" * _overlap(best, ranked[1])
    else:
        text = f"{best.device} is {'fastest, and ' * (not beaten)}the only device on which the step fits"
    return text + f"; {quickest.device} would be faster, but has too little memory" * beaten
