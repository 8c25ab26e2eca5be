"""Whether a difference past the tolerance is one that the baseline has from itself.

It is run again with other rounding errors, made as large as the variant's if that computes in a lower
precision. That can confirm an answer. Other random numbers can only leave it unconfirmed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchgauge.measure.checks import agreement, outputs, ties, training
from torchgauge.measure.checks.agreement import Fault
from torchgauge.measure.checks.outputs import Difference, Tolerance
from torchgauge.measure.checks.reruns import Reruns
from torchgauge.measure.checks.witnessed import Conditions, Snapshot
from torchgauge.measure.measurements import Checked
from torchgauge.records.findings import Finding

# One ReLU that tips stands out from a step's own rounding. Larger jitter tips many, and is steadier.
_PROBES, _GROSS, _GROSS_IN_OWN_ROUNDING = 5, 10, 100
Noise = list[dict[str, Difference]]


class Runs(NamedTuple):
    """The baseline's calls and a variant's. `drew_alike`: they are known to have used the same draws."""

    ours: list[Snapshot]
    theirs: list[Snapshot]
    conditions: Conditions = Conditions()
    drew_alike: bool = False


class Excuses:
    """Tries each excuse on the faults of one comparison, and notes in `check` those that it takes."""

    def __init__(
        self,
        reruns: Reruns,
        runs: Runs,
        result: training.Comparison,
        variant: int,
        tolerance: Tolerance,
        check: Checked,
    ) -> None:
        self._reruns, self._runs, self._result = reruns, runs, result
        self._variant, self._tolerance, self._check = variant, tolerance, check
        self._steady = False

    def apply(self, faults: list[Fault], rounding: str, random: bool, steady: bool) -> list[Fault]:
        """The faults that stand. `steady`: the baseline's first call can speak for all."""
        self._steady = steady
        # The first call is the cheapest to run again, and usually settles the matter.
        for place in sorted({min(each.place, training.CLOSELY_CHECKED_CALLS) for each in faults}):
            group = [each for each in faults if min(each.place, training.CLOSELY_CHECKED_CALLS) == place]
            if left := self._apply(group, rounding, random and not self._runs.drew_alike):
                return left
            if self._check.agreement != "confirmed":
                break
        return []

    def _apply(self, faults: list[Fault], rounding: str, random: bool) -> list[Fault]:
        if random:
            faults = self._by_other_draws(faults)
        # A tolerance that the user chose is not ours to widen.
        fixed = [each for each in faults if self._tolerance.rtol is not None and not each.difference.local]
        absent = [
            each
            for each in faults
            if each.difference.problem and not each.difference.name.startswith("output")
        ]
        if fixed or absent or not faults:
            return fixed or (faults if absent else [])
        faults, refused = self._by_ties(faults, rounding)
        if refused:
            return refused
        faults = self._by_rounding(faults, rounding, 0)
        if (
            rounding == "rounding"
            and faults
            and all(each.difference.kind in ("gradient", "norm", "update") for each in faults)
        ):
            faults = self._by_rounding(faults, "kinks", 0)
        # The variant's own formula may be the less exact one, as a root of a difference is near zero.
        if faults and all(
            each.difference.error <= math.sqrt(each.difference.allowed) <= 0.1
            and each.difference.spread <= 3 * each.difference.allowed
            for each in faults
        ):
            faults = self._by_rounding(faults, "rounding", self._variant)
        return faults

    def _by_other_draws(self, faults: list[Fault]) -> list[Fault]:
        ours, theirs = self._runs.ours[0], self._runs.theirs[0]
        if self._result.gradients and ours.drawn and (ours.draws, ours.drawn) == (theirs.draws, theirs.drawn):
            return faults  # a training step that drew the very same batch and noise
        left = faults
        for noise in self._noise(faults, "random", 0):
            if (
                ours.draws
                and ours.draws == theirs.draws
                and agreement.drew_alike(self._result.calls[0], noise[0])
            ):
                return faults
            if not (left := [each for each in left if not agreement.within_noise(each, noise)]):
                break
        if excused := [each for each in faults if each not in left]:
            self._check.agreement = "unconfirmed"
            self._note(agreement.excused("random", excused, bool(ours.draws)))
        return left

    def _by_rounding(self, faults: list[Fault], rounding: str, whose: int) -> list[Fault]:
        left = faults
        for probe, noise in enumerate(self._noise(faults, rounding, whose) if faults else (), 1):
            imitated = rounding in ("bfloat16", "float16")
            left = [each for each in left if not agreement.within_noise(each, noise, imitated)]
            factor = _GROSS_IN_OWN_ROUNDING if rounding == "rounding" else _GROSS
            if not left or (probe > 1 and any(_gross(each, noise, factor) for each in left)):
                break
        standing = set(left)
        if excused := [each for each in faults if each not in standing]:
            self._note(agreement.excused(rounding, excused, drew_random=False))
            elements = self._result.gradients + sum(
                math.prod(each.shape) for each in self._runs.ours[0].outputs
            )
            if agreement.mostly_lost(excused, elements):
                self._doubt("rounding alone changes most of the baseline's values by over half their size")
            elif not self._result.gradients and (
                unexplained := [each for each in excused if each.difference.kind == "integers"]
            ):
                self._doubt(f"the scores behind {unexplained[0].difference.name} were not found")
        return left

    def _by_ties(self, faults: list[Fault], rounding: str) -> tuple[list[Fault], list[Fault]]:
        """The faults that are no matter of ties, and those with elements that no tie explains."""
        others, tied, refused = [], [], []
        for fault in faults:
            count = self._untied(fault, rounding) if fault.difference.kind == "integers" else None
            if count is None:
                others.append(fault)
            elif count:
                refused.append(fault._replace(difference=replace(fault.difference, wrong=count)))
            else:
                tied.append(fault)
        if tied and not refused:
            self._note(agreement.near_ties(tied))
        return others, refused

    def _untied(self, fault: Fault, rounding: str) -> int | None:
        name = fault.difference.name
        runs = [self._jittered([fault], rounding, 0, probe) for probe in (1, 2)]
        scores = [run[-1].scores[name] for run in runs if run and name in run[-1].scores]
        if len(scores) < len(runs):
            return None
        first, second = (Snapshot(1, 0, [each.values]) for each in scores)
        own = outputs.differences(first, second, Tolerance())
        rtol = self._tolerance.relative(
            scores[0].values.dtype, *([rounding] if rounding != "rounding" else [])
        )
        share = min(max([rtol, *(2 * each.error for each in own.values())]), 0.5)
        pairs = outputs.paired(self._runs.ours[fault.place], self._runs.theirs[fault.place])
        ours, theirs = next((left, right) for left, right in pairs if left and right and left.name == name)
        return ties.untied(ours, theirs, scores[0], share)

    def _jittered(self, faults: list[Fault], jitter: str, whose: int, probe: int) -> list[Snapshot] | None:
        calls = [each.call for each in self._runs.theirs[: max(each.place for each in faults) + 1]]
        conditions = Conditions(kept := self._runs.conditions.masks_kept, jitter, probe)
        # The first calls come together, so that each does not need processes of its own.
        early = [each.call for each in self._runs.theirs[: training.CLOSELY_CHECKED_CALLS]]
        wanted = [1] if self._steady else max(calls, early, key=len)
        if probe == 1:  # one alone says nothing
            self._reruns.together([(whose, conditions), (whose, Conditions(kept, jitter, 2))], wanted)
        run = self._reruns.get(whose, wanted, conditions)
        return run and run[: len(calls)]

    def _noise(self, faults: list[Fault], jitter: str, whose: int) -> Iterator[Noise]:
        """How each jittered run differs from the first of them. Jitter makes compiled code run eagerly."""
        first = self._jittered(faults, jitter, whose, 1)
        for probe in range(2, 2 + _PROBES):
            if not first or not (other := self._jittered(faults, jitter, whose, probe)):
                return
            noise = training.compare(first, other, self._tolerance).calls
            if not any(noise) and probe > 2:
                return
            yield noise

    def _note(self, finding: Finding) -> None:
        if all(finding.code != each.code for each in self._check.findings):
            self._check.findings.append(finding)

    def _doubt(self, reason: str) -> None:
        self._check.agreement = "unconfirmed"
        self._note(agreement.unconfirmed(reason, "Check a size or a start at which rounding matters less."))


def _gross(fault: Fault, noise: Noise, factor: float) -> bool:
    """So far beyond the noise that more probes would not reach it."""
    seen = fault.difference
    own = [each[seen.name].spread for each in noise if seen.name in each]
    return seen.elements >= agreement.MANY_ELEMENTS and seen.spread > factor * max(own, default=0.0)
