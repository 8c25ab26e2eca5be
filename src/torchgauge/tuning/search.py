"""The search: add what earns its place, fit the memory, and take out what has stopped earning it."""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from torchgauge.records import transforms as kinds
from torchgauge.records.bench import Interval
from torchgauge.records.transforms import Transform
from torchgauge.tuning.judging import LEAST_GAIN, Candidate, Judge, earns
from torchgauge.tuning.moves import Moves
from torchgauge.workloads import recipes

# Compiled code may do these by itself, or may make them pay where they did not.
_COMPILER_CHANGES = (kinds.ChannelsLast, kinds.AttentionBackend, kinds.InferenceMode)
# A GPU's fastest kernels for these take only 16-bit types.
_PAYS_IN_16_BITS = (kinds.ChannelsLast, kinds.AttentionBackend)
_PAYS_ONCE_COMPILED = (kinds.Autocasting, kinds.Tf32, kinds.ChannelsLast)


class Search:
    """Climbs from the baseline. `best` has always been approved, so it can be used after an interrupt.

    `gains` has what each of its changes gave, and `too_large` what those would give that did not fit.
    """

    def __init__(
        self, judge: Judge, baseline: Candidate, limit: int | None, report: Callable[[str], None]
    ) -> None:
        self.judge, self.baseline, self.best, self.limit, self.report = (
            judge,
            baseline,
            baseline,
            limit,
            report,
        )
        self.candidates = {baseline.transforms: baseline}
        self.gains: dict[Transform, float] = {}
        self.too_large: dict[Transform, float] = {}
        self._leaders: list[Candidate] = []
        self._kept_s = 0.0
        baseline.screened = 1.0

    def candidate(self, add: Iterable[Transform] = (), drop: type | None = None) -> Candidate:
        """The best so far, with these changes in place of any of their type."""
        added = {type(each): each for each in add}
        kept = [each for each in self.best.transforms if type(each) not in (*added, drop)]
        transforms = recipes.ordered([*kept, *added.values()])
        return self.candidates.setdefault(transforms, Candidate(transforms))

    def switches(self, moves: Moves) -> None:
        """A step that does not fit keeps half of the time for that."""
        self._kept_s = 0.0 if self.fits(self.best) else max(self.judge.spare_s(), 0.0) / 2
        self._climb(moves.switches, moves)
        if self._uses(kinds.Autocasting):
            self._climb(self._untried(c for c in moves.switches if isinstance(c, _PAYS_IN_16_BITS)), moves)
            if self._uses(kinds.Tf32):
                self.prune(kinds.Tf32)
        self._kept_s = 0.0

    def compilers(self, moves: Moves) -> None:
        for change in moves.compilers:
            self._climb([change], moves)
        # Graphs can pay where compiling alone does not, since they remove the host's work.
        ran = [each for each in moves.compilers if not self._has_fault(each)]
        chosen = [each for each in self.best.transforms if isinstance(each, kinds.Compiling)]
        whole = [each for each in ran if not any(place.parts for place in each.places)]
        for mode in moves.modes:
            bases = (whole[:1] or chosen) if mode == "reduce-overhead" else chosen
            self._climb([replace(each, mode=mode) for each in bases], moves)
        if not self._uses(kinds.Compiling):
            return
        for kind in filter(self._uses, _COMPILER_CHANGES):
            self.prune(kind)
        again = [each for each in moves.switches if isinstance(each, _PAYS_ONCE_COMPILED)]
        self._climb([each for each in self._untried(again) if not self._has_fault(each)], moves)

    def prune(self, kind: type) -> None:
        """Take a change out, unless the step is then slower or no longer fits."""
        change, without = (
            next(c for c in self.best.transforms if isinstance(c, kind)),
            self.candidate(drop=kind),
        )
        gain = self.race([without]).get(without)
        if gain and earns(lost := Interval(1 / gain.value, 1 / gain.high, 1 / gain.low)):
            self.gains[change] = lost.value
        elif gain and self._allowed(without):
            self.adopt(without, f"as fast without {recipes.phrase(change)}")

    def race(self, rivals: Sequence[Candidate]) -> dict[Candidate, Interval]:
        rivals = [each for each in dict.fromkeys(rivals) if not each.fault and each is not self.best]
        if self.judge.spare_s() <= self._kept_s:
            for each in rivals:
                if each.screened is None:
                    each.refuse("out_of_time", "the time ran out")
            return {}
        if rivals:
            news = (
                recipes.phrase(c) for each in rivals for c in each.transforms if c not in self.best.transforms
            )
            self.report(f"trying {', '.join(news) or 'fewer changes'}")
        gains = self.judge.race(self.best, rivals) if rivals else {}
        if self.best.fault and self.best is not self.baseline:
            self.retreat()
            return {}
        for rival, gain in gains.items():
            if rival is not self.baseline:
                rival.screened = gain.value * (self.best.screened or 1.0)
                rival.fate = (
                    "slower" if gain.high < 1 / LEAST_GAIN else "improved_on" if earns(gain) else "no_gain"
                )
                rival.reason = f"{gain.value:.2f} times the speed of {self._leader}"
        return gains

    def adopt(self, candidate: Candidate, why: str = "") -> None:
        self.best.fate = "improved_on"
        self.best.reason = why or self.best.reason
        self._leaders.append(self.best)
        self.best = candidate

    def retreat(self) -> None:
        """The best has failed after all, so the one before it leads again."""
        self.best = next((each for each in reversed(self._leaders) if not each.fault), self.baseline)

    def fits(self, candidate: Candidate) -> bool:
        return self.limit is None or (self.judge.peak(candidate) or math.inf) <= self.limit

    @property
    def _leader(self) -> str:
        return "the baseline" if self.best is self.baseline else " + ".join(self.best.changes)

    def _climb(self, changes: Sequence[Transform], moves: Moves) -> None:
        """Race the changes singly, keep the best that is allowed, and race the hopeful on top of it."""
        while changes:
            rivals = {self.candidate([each]): each for each in changes}
            gains = self.race(list(rivals))
            if not self.fits(self.best) and any(isinstance(each, kinds.Compiling) for each in changes):
                winners = [each for each in gains if self.fits(each) or earns(gains[each])]
            else:
                winners = [each for each in gains if earns(gains[each])]
            winners.sort(key=lambda each: -gains[each].value)
            if first := next(filter(self._allowed, winners), None):
                # It was raced against the change that it replaces, and so gives that one's gain too.
                replaced = [self.gains.get(c, 1.0) for c in self.best.transforms if c not in first.transforms]
                self.gains[rivals[first]] = gains[first].value * math.prod(replaced)
                self.adopt(first)
            self.too_large |= {rivals[c]: gains[c].value for c in winners if c.fault == "over_limit"}
            refused = [change for each, change in rivals.items() if each.fault in ("mismatch", "failed")]
            # A judge spends no more time on a doubtful gain while there is a sure one.
            hopeful = [each for each in gains if each in winners or _may_earn(gains[each])] if winners else []
            left = [rivals[each] for each in hopeful if not each.fault]
            changes = [
                *(each for each in left if not first or type(each) is not type(rivals[first])),
                *(moves.fallbacks[each] for each in refused if each in moves.fallbacks),
            ]

    def _allowed(self, candidate: Candidate) -> bool:
        if candidate is self.baseline:
            return self.fits(candidate)
        if not self.fits(candidate):
            peak, least = self.judge.peak(candidate), self.judge.peak(self.best)
            # While nothing fits, a change may stay if it makes that no worse.
            if peak is None or (least is not None and peak > 1.01 * least) or self.fits(self.best):
                candidate.refuse(
                    "over_limit", "its peak is over the limit" if peak else "its peak is not known"
                )
                return False
        self.report(f"checking {', '.join(candidate.changes)}")
        return self.judge.approve(candidate)

    def _untried(self, changes: Iterable[Transform]) -> list[Transform]:
        """Those that have not raced on top of the best so far."""
        return [c for c in changes if not self._uses(type(c)) and self.candidate([c]).screened is None]

    def _uses(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self.best.transforms)

    def _has_fault(self, change: Transform) -> bool:
        tried = [each for each in self.candidates.values() if change in each.transforms]
        return all(each.fault for each in tried)


def _may_earn(gain: Interval) -> bool:
    return gain.value > 1.01 and gain.high > LEAST_GAIN
