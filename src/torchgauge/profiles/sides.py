"""Two variants side by side, turn by turn."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from torchgauge import stats
from torchgauge.profiles.captures import Captured
from torchgauge.profiles.ledger import Entry, Floats
from torchgauge.profiles.pricing import Amount
from torchgauge.profiles.roles import Role
from torchgauge.records.bench import Interval

Weights = dict[Entry, float]
_NO_AMOUNT = Amount()


@dataclass(eq=False)
class Side:
    """A variant's captures, one per round, and what else is known of it."""

    name: str
    step_us: float
    captures: list[Captured]
    amounts: dict[Entry, Amount] = field(default_factory=dict)
    compiled: bool = False
    graph_breaks: list[str] = field(default_factory=list)
    page_faults: float = 0.0

    def __post_init__(self) -> None:
        self.times = [each.corrected() for each in self.captures]
        self._calls: dict[Entry, float] = {}
        for ledger in (each.ledger for each in self.captures):
            for entry, calls in zip(ledger.entries, ledger.calls.tolist(), strict=True):
                self._calls[entry] = self._calls.get(entry, 0.0) + calls / len(self.captures)
        self.regions = fmean(each.ledger.regions for each in self.captures)
        self.on_device = any(each.ledger.on_device for each in self.captures)
        self.profiled_page_faults = fmean(turn.page_faults for each in self.captures for turn in each.turns)

    def calls(self, entries: Iterable[Entry]) -> float:
        return round(sum(self._calls.get(entry, 0.0) for entry in entries), 6)

    def total(self, entries: Iterable[Entry], what: str) -> float:
        """The sum of a field of the entries' `Amount`s."""
        return sum(getattr(self.amounts.get(entry, _NO_AMOUNT), what) for entry in entries)

    def dtype(self, entries: Iterable[Entry]) -> str | None:
        """The type in which most of the entries' work was done."""
        sizes = sum((self.amounts.get(entry, _NO_AMOUNT).dtypes for entry in entries), Counter[str]())
        return sizes.most_common(1)[0][0] if sizes else None

    def signatures(self, entries: Iterable[Entry]) -> set[tuple[str, str]]:
        """The operators and shapes that the entries ran; only their names where shapes were not recorded."""
        found: set[tuple[str, str]] = set()
        for entry in entries:
            if self.calls([entry]):
                found.update(self.amounts.get(entry, _NO_AMOUNT).calls or [(entry.name, "")])
        return found


class Pair:
    """Differences between two sides, by the estimator that gives their unprofiled gap.

    Within a turn the machine runs at one speed, which the baseline's unprofiled time gives. Each round
    is reduced to its median turn, and rounds are averaged.
    """

    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        self._scales = [before.step_us / each.unprofiled_us for each in before.captures]
        self.entries = list(dict.fromkeys(e for side in (before, after) for each in side.times for e in each))

    def of_role(self, *roles: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role in roles]

    def extra_calls(self, entries: Iterable[Entry]) -> float:
        entries = list(entries)
        return self.after.calls(entries) - self.before.calls(entries)

    def us(self, side: Side, entries: Iterable[Entry]) -> float:
        turns = self._turns(side, dict.fromkeys(entries, 1.0))
        return max(0.0, fmean(float(np.median(each)) for each in turns))

    def delta(self, entries: Iterable[Entry]) -> float:
        return fmean(self._rounds(dict.fromkeys(entries, 1.0)))

    def interval(self, weights: Weights) -> Interval:
        rounds = self._rounds(weights)
        return stats.mean_interval(rounds) if len(rounds) > 1 else Interval(rounds[0], -np.inf, np.inf)

    def _rounds(self, weights: Weights) -> list[float]:
        pairs = zip(self._turns(self.before, weights), self._turns(self.after, weights), strict=True)
        return [float(np.median(new - old)) for old, new in pairs]

    def _turns(self, side: Side, weights: Weights) -> list[Floats]:
        return [
            scale * sum(weight * times[entry] for entry, weight in weights.items() if entry in times)
            for times, scale in zip(side.times, self._scales, strict=True)
        ]
