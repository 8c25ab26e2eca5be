"""Two runs side by side, and how the difference between them is measured."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from torchgauge.explain.breakdown import Entry, Floats
from torchgauge.explain.captures import WAITING, Captured
from torchgauge.explain.noise import beyond_noise
from torchgauge.explain.pricing import Amount
from torchgauge.explain.roles import Role
from torchgauge.measure import stats

Weights = dict[Entry, float]
_NO_AMOUNT = Amount()
_MOST_STRETCH = 2.0


@dataclass(eq=False)
class Run:
    """A variant's captures, one per round, or a single trace; and what else is known of it."""

    name: str
    step_us: float
    captures: list[Captured]
    amounts: dict[Entry, Amount] = field(default_factory=dict)
    compiled: bool = False
    graph_breaks: list[str] = field(default_factory=list)
    page_faults: float = 0.0

    def __post_init__(self) -> None:
        self._calls: dict[Entry, float] = defaultdict(float)
        self.waits: dict[str, Floats] = {}
        for breakdown in (each.breakdown for each in self.captures):
            for entry, calls in zip(breakdown.entries, breakdown.calls.tolist(), strict=True):
                self._calls[entry] += calls / len(self.captures)
            for name, waits in breakdown.waits.items():
                self.waits[name] = self.waits.get(name, 0.0) + waits / len(self.captures)
        self.regions = fmean(each.breakdown.regions for each in self.captures)
        self.on_device = any(each.breakdown.on_device for each in self.captures)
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
    """Differences between two runs. Weights say how much of each entry a difference takes in.

    Two traces are compared by their mean steps, as recorded, so that the differences add up exactly.

    Variants that took turns are `paired`, and use the estimator that gives their unprofiled gap. Within a
    turn the machine runs at one speed, which the baseline's unprofiled time gives. Each round is reduced
    to its median turn, and rounds are averaged without the highest and the lowest.
    """

    def __init__(self, before: Run, after: Run, paired: bool = True) -> None:
        self.before, self.after, self.paired = before, after, paired
        self._times = {
            side: [each.corrected(beside) for each, beside in zip(side.captures, other.captures, strict=True)]
            for side, other in ((before, after), (after, before))
        }
        self.on_device = before.on_device and after.on_device
        self._scales = [before.step_us / each.unprofiled_us if paired else 1.0 for each in before.captures]
        stretched = paired and not (before.on_device or after.on_device)
        self._stretches = [self._stretch(number) if stretched else 1.0 for number in range(len(self._scales))]
        found = dict.fromkeys(e for times in self._times.values() for each in times for e in each)
        self.entries = [entry for entry in found if not entry.kernel]
        self.kernels: dict[Entry, list[Entry]] = defaultdict(list)
        for entry in (each for each in found if each.kernel):
            self.kernels[entry._replace(kernel="")].append(entry)

    def of_role(self, *roles: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role in roles]

    def extra_calls(self, entries: Iterable[Entry]) -> float:
        entries = list(entries)
        return self.after.calls(entries) - self.before.calls(entries)

    def extra_waits(self) -> dict[str, Floats]:
        """The change in number and length of the waits whose number moved as the total did, most first."""
        old, new = self.before.waits, self.after.waits
        moves = {name: np.round(new.get(name, 0.0) - old.get(name, 0.0), 6) for name in old | new}
        total = round(sum(calls for calls, _ in moves.values()), 4)
        names = sorted(moves, key=lambda name: -abs(moves[name][0]))
        return {name: moves[name] for name in names if moves[name][0] * total > 0}

    def us(self, side: Run, entries: Iterable[Entry]) -> float:
        middle = np.median if self.paired else np.mean
        turns = self._turns(side, dict.fromkeys(entries, 1.0))
        return max(0.0, _trimmed_mean([float(middle(each)) for each in turns]))

    def delta(self, entries: Iterable[Entry]) -> float:
        return round(_trimmed_mean(self._rounds(dict.fromkeys(entries, 1.0))), 7)

    def change(self, weights: Weights) -> tuple[float, bool | None]:
        """The difference, and whether the rounds agree that there is one; of two traces, the steps."""
        rounds = self._rounds(weights)
        if not self.paired:
            old, new = (self._turns(side, weights)[0] for side in (self.before, self.after))
            return rounds[0], beyond_noise(old, new)
        interval = stats.mean_interval(rounds) if len(rounds) > 1 else None
        return _trimmed_mean(rounds), None if interval is None else not interval.low <= 0 <= interval.high

    def _stretch(self, number: int) -> float:
        """How much slower than unprofiled both sides of a round still work once events are paid for.

        The profiler also evicts their data from caches. One factor serves both sides, so it cannot turn
        a difference that the captures missed into one that they show.
        """
        profiled = unprofiled = 0.0
        for side in (self.before, self.after):
            times = self._times[side][number]
            waiting = times.get(WAITING, 0.0)
            profiled += float(np.median(sum(times.values()) - waiting))
            unprofiled += float(np.median(side.captures[number].unprofiled_us - waiting))
        return (
            float(np.clip(profiled / unprofiled, 1 / _MOST_STRETCH, _MOST_STRETCH)) if unprofiled > 0 else 1.0
        )

    def _rounds(self, weights: Weights) -> list[float]:
        pairs = zip(self._turns(self.before, weights), self._turns(self.after, weights), strict=True)
        return [float(np.median(new - old) if self.paired else new.mean() - old.mean()) for old, new in pairs]

    def _turns(self, side: Run, weights: Weights) -> list[Floats]:
        found = []
        for times, scale, stretch in zip(self._times[side], self._scales, self._stretches, strict=True):
            parts = (
                times[entry] * (weight if entry == WAITING else weight / stretch)
                for entry, weight in weights.items()
                if entry in times
            )
            found.append(scale * sum(parts, np.zeros_like(next(iter(times.values())))))
        return found


def _trimmed_mean(values: list[float]) -> float:
    return fmean(sorted(values)[1:-1] or values)
