"""Deciding whether a variant gives the baseline's answer, running the baseline again where that helps.

Outputs are compared at equal call counts, since a training step changes its state. A difference past the
tolerance is a mismatch unless the baseline differs as much from itself: given other random numbers, or
with its rounding errors changed, and made as large as the variant's if that computes in a lower precision.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from torchgauge.launch.stage import Stage, opened
from torchgauge.launch.workers import WorkerError
from torchgauge.records.bench import Options
from torchgauge.records.measurements import Check, Measured, Pilot, Snapshot
from torchgauge.verdicts import agreement
from torchgauge.verdicts.agreement import Fault
from torchgauge.verdicts.outputs import Difference, Tolerance, agree, coarser, differences
from torchgauge.workloads import Skip

_LONGEST_REPLAY_S, _MOST_REPLAY_CALLS = 10.0, 20_000
_PROBES = 5


class _Pair(NamedTuple):
    ours: Snapshot
    theirs: Snapshot


def _faults(pairs: list[_Pair], start: int, tolerance: Tolerance, check: Check) -> list[Fault]:
    """The outputs past the tolerance. `check` takes the largest error, past it or not."""
    faults = []
    for at, pair in enumerate(pairs[start:], start):
        for difference in differences(*pair, tolerance).values():
            if math.isfinite(difference.error):
                check.error = max(check.error or 0.0, difference.error)
            if not difference.agrees:
                faults.append(Fault(pair.theirs.call, at, difference))
    return faults


class Checker:
    """Checks variants against one baseline, and shares the baseline's reruns between them."""

    def __init__(self, stage: Stage, baseline: Measured, options: Options) -> None:
        assert baseline.pilot
        self._stage, self._options, self._baseline = stage, options, baseline.pilot
        self._history = [*baseline.pilot.snapshots, *filter(None, [baseline.last_snapshot])]
        self._steady = all(agree(self._history[0], each, Tolerance()) for each in self._history[1:])
        self._reruns: dict[tuple[object, ...], list[Snapshot] | None] = {}
        self._hidden: dict[int, list[str]] = {}

    def check(self, variant: Measured, index: int) -> Check:
        """`index` is the variant's place on the stage."""
        assert variant.pilot
        facts, snapshots = variant.pilot.facts, variant.pilot.snapshots
        tolerance = self._tolerance(variant.pilot)
        both = map(_Pair, self._baseline.snapshots, snapshots)
        early = list(takewhile(lambda pair: pair.ours.call == pair.theirs.call, both))
        if reason := facts.differs or self._baseline.facts.differs:
            return agreement.declared(reason, differences(*early[0], tolerance), ours=bool(facts.differs))
        if not self._history[0].outputs and not snapshots[0].outputs:
            return Check()

        check = Check(error=0.0)
        self._judge(early, variant.pilot, index, check)
        histories = [(snapshots, len(early))]
        if self._steady and variant.last_snapshot:
            histories.append(([variant.last_snapshot], 0))
        for history, start in histories:
            # Once a changing state has drifted apart, later calls have nothing to add.
            if history[start:] and not check.mismatch and (self._steady or not check.findings):
                if late := self._pair_late(history, start, tolerance):
                    self._judge(late, variant.pilot, index, check, start)
                else:
                    check.findings.append(agreement.checked_only_to(early[-1].theirs.call))
        return check

    def _allowance(self, variant: Pilot, index: int) -> tuple[Tolerance, str]:
        """The tolerance for the precisions that the steps turn out to use, and the rounding to test with."""
        tolerance, first = self._tolerance(variant), _Pair(self._history[0], variant.snapshots[0])
        found = differences(*first, tolerance)
        hidden = [
            [*filter(None, [pilot.facts.reduced_precision]), *self._hidden_precisions(at)]
            for at, pilot in ((0, self._baseline), (index, variant))
        ]
        ours, theirs = (
            [*names, *(output.dtype for output in each.outputs)]
            for names, each in zip(hidden, first, strict=True)
        )
        lower = coarser(ours, theirs) if agreement.roughly_right(len(first.ours.outputs), found) else None
        return replace(tolerance, precisions=(*hidden[0], *hidden[1])), lower or "rounding"

    def _hidden_precisions(self, index: int) -> list[str]:
        if index not in self._hidden:
            self._hidden[index] = []
            with suppress(WorkerError, Skip), opened(self._stage, index) as runner:
                self._hidden[index] = runner.ask("precisions")
                self._stage.learn_from(runner)
        return self._hidden[index]

    def _tolerance(self, variant: Pilot) -> Tolerance:
        """The command's options come first, then the variant's `Step`, then the baseline's."""
        sources = (self._options, variant.facts, self._baseline.facts)
        rtol, atol = (
            next((value for each in sources if (value := getattr(each, name)) is not None), None)
            for name in ("rtol", "atol")
        )
        reduced = (variant.facts.reduced_precision, self._baseline.facts.reduced_precision)
        return Tolerance(rtol, atol, tuple(filter(None, reduced)))

    def _pair_late(self, history: list[Snapshot], start: int, tolerance: Tolerance) -> list[_Pair]:
        """Partners for a process's snapshots, where those from `start` on have none at the same count."""
        nearest = [_Pair(self._history[-1], theirs) for theirs in history]
        if self._steady and all(agree(*pair, tolerance) for pair in nearest[start:]):
            return nearest
        calls = history[-1].call
        affordable = calls <= _MOST_REPLAY_CALLS and calls * self._baseline.wall_s <= _LONGEST_REPLAY_S
        if self._stage.restarts and affordable and (replay := self._rerun([each.call for each in history])):
            return list(map(_Pair, replay, history))
        return nearest if self._steady else []

    def _judge(self, pairs: list[_Pair], variant: Pilot, index: int, check: Check, start: int = 0) -> None:
        tolerance, rounding = self._tolerance(variant), "rounding"
        faults = _faults(pairs, start, tolerance, check)
        if faults and tolerance.rtol is None:
            wider, rounding = self._allowance(variant, index)
            faults = faults if wider == tolerance else _faults(pairs, start, wider, check)
        if not faults:
            return
        # With no way back to the start, a rerun measures how far the state moves, whatever its jitter.
        moves_on, drew_random = not self._stage.restarts and not self._steady, self._history[0].drew_random
        if moves_on and faults[0].call == 1:
            check.findings.append(agreement.changing_state(faults))
            return
        calls = [pair.theirs.call for pair in pairs[: faults[-1].place + 1]]
        # A tolerance that the user chose is not ours to widen.
        for jitter in ("random", rounding) if tolerance.rtol is None else ("random",):
            left = faults
            for noise in self._noise(jitter, [1] if self._steady or not self._stage.restarts else calls):
                if not (left := [each for each in left if not agreement.within_noise(each, noise, jitter)]):
                    break
            if excused := list(set(faults) - set(left)):
                finding = agreement.excused(jitter, excused, drew_random)
                finding = agreement.changing_state(excused) if moves_on and not drew_random else finding
                if all(finding.code != each.code for each in check.findings):
                    check.findings.append(finding)
            if not (faults := left):
                return
        check.mismatch = True
        check.findings.insert(0, agreement.mismatch(faults))

    def _noise(self, jitter: str, calls: list[int]) -> Iterator[list[dict[str, Difference]]]:
        """How one jittered run of the baseline after another differs from the first, at each call.

        The first is jittered too, since jitter makes compiled code run eagerly.
        """
        first = self._rerun(calls, jitter, 1)
        for probe in range(2, 2 + _PROBES):
            if not first or not (other := self._rerun(calls, jitter, probe)):
                return
            noise = [differences(*pair, Tolerance()) for pair in zip(first, other, strict=True)]
            if not any(noise) and not self._history[0].drew_random and probe > 2:
                return
            yield noise

    def _rerun(self, calls: list[int], jitter: str | None = None, probe: int = 0) -> list[Snapshot] | None:
        """The baseline's outputs at those calls, or None if it cannot be run that way."""
        key = (*calls, jitter, probe)
        if key not in self._reruns:
            self._reruns[key] = None
            with suppress(WorkerError, Skip), opened(self._stage, 0) as runner:
                made, snapshots = 0, []
                most = max(1, int((0.01 if jitter else 0.1) / self._baseline.wall_s))
                for call in calls:
                    while made < call - 1:
                        runner.ask("advance", size := min(most, call - 1 - made), jitter, probe)
                        made += size
                    snapshots.append(runner.ask("snapshot", self._stage.folder, jitter, probe))
                    made += 1
                self._stage.learn_from(runner)
                self._reruns[key] = snapshots
        return self._reruns[key]
