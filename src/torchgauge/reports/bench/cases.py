"""How the parts of a `bench` report name a point and show a case."""

from torchgauge.records.base import Label, Labels, name_labels, name_variant
from torchgauge.records.bench import Agreement, BenchRecord, CaseResult, Crossover
from torchgauge.reports.document import Marked, Range, Tone

TONES: dict[str, Tone] = {
    "faster": "good", "slower": "bad", "mismatch": "bad", "failed": "bad", "undecided": "warn",
}  # fmt: skip
# Up to this many points get a sentence and a table each.
MOST_POINTS = 8

Point = list[CaseResult]


class PointNames:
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


def name_of(result: CaseResult) -> str:
    return name_variant(result.variant) or result.workload


def unconfirmed(result: CaseResult) -> bool:
    return result.agreement == "unconfirmed"


def claimed_name(result: CaseResult) -> str:
    """The name for wherever a case may be taken for a winner, with no verdict beside it."""
    return name_of(result) + " (unconfirmed)" * unconfirmed(result)


def verdict_of(result: CaseResult) -> Marked:
    word = result.verdict or ("no baseline" if result.status == "ok" else result.status)
    return Marked(f"{word}, differs", "warn") if result.differs else marked_verdict(word, result.agreement)


def marked_verdict(word: str, agreement: Agreement | None) -> Marked:
    """An unconfirmed case never has the colour of a win."""
    if agreement == "unconfirmed":
        return Marked(f"{word}, unconfirmed", "bad" if TONES.get(word) == "bad" else "warn")
    return Marked(word, TONES.get(word, "muted"))


def winners_of(change: Crossover, record: BenchRecord) -> list[tuple[str, bool]]:
    """The winners before and after a crossover, each with whether it is unconfirmed at its point."""
    doubted = {each.key for each in record.results if unconfirmed(each)}
    winners = []
    for label, variant in ((change.before, change.winner_before), (change.after, change.winner_after)):
        point = change.others | {change.axis: label}
        case = CaseResult(workload=change.workload, point=point, variant=variant, status="ok")
        winners.append((name_variant(variant), case.key in doubted))
    return winners


def speedup_of(result: CaseResult) -> Range | None:
    found = result.speedup
    return Range(found.value, found.low, found.high) if found and result.verdict != "baseline" else None


def label_cell(label: Label) -> str | float:
    """A number stays one, so that it sorts and plots as one."""
    return label if isinstance(label, int | float) and not isinstance(label, bool) else str(label)
