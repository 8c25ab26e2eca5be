"""Deciding whether a variant gives the baseline's answer: which runs to compare, and what that shows.

Runs are compared at equal call counts. A plain step is judged by what its timed processes returned. One that
trains or draws random numbers is run again in a checking process, which watches its parameters, and which
keeps dropout's masks whole if the variants draw them differently.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from torchgauge.measure.checks import agreement, fingerprints, outputs, training
from torchgauge.measure.checks.excuses import Excuses, Runs
from torchgauge.measure.checks.outputs import Tolerance, agree, differences
from torchgauge.measure.checks.reruns import Reruns
from torchgauge.measure.checks.witnessed import Conditions, Snapshot
from torchgauge.measure.measurements import Checked, Measured, Pilot
from torchgauge.measure.stage import Stage
from torchgauge.records.fingerprint import Fingerprint
from torchgauge.records.options import Options

_LONGEST_REPLAY_S, _MOST_REPLAY_CALLS = 10.0, 20_000
_FIRST_CALLS, _LATER_CALLS = [1, 2, 3], (10, 25, 100)
_AWAITED_CALLS = (9, 33)
# For the later calls; and for an update that has not come yet, of which a schedule gets a sixth.
_LATER_CALLS_S, _AWAITING_S = 0.3, 60.0
_KEPT = Conditions(masks_kept=True)
_COARSE = 1e-2


class Checker:
    """Checks the variants of a point against its baseline, which is the first case."""

    def __init__(self, stage: Stage, cases: list[Measured], options: Options) -> None:
        self._stage, self._cases, self._options = stage, cases, options
        self._reruns = Reruns(stage, cases)
        self._calls: list[int] = []
        self._steadiness: dict[int, bool] = {}

    def first_runs(self) -> list[Callable[[], None]]:
        """The checking processes that are sure to be needed, as tasks that may run side by side."""
        running = [at for at, case in enumerate(self._cases) if case.running and case.pilot]
        if running[:1] != [0] or not running[1:] or not self._stage.restarts or self._pilot(0).facts.differs:
            return []
        wanted = [at for at in running[1:] if self._is_watched(at) and not self._pilot(at).facts.differs]
        return [partial(self._reruns.ahead, at, self._affordable_calls()) for at in wanted and [0, *wanted]]

    def check(self, index: int) -> Checked:
        baseline, variant = self._pilot(0), self._pilot(index)
        both = zip(baseline.snapshots, variant.snapshots, strict=False)
        early = list(takewhile(lambda pair: pair[0].call == pair[1].call, both))
        if reason := variant.facts.differs or baseline.facts.differs:
            found = differences(*early[0], self._tolerance(index))
            return agreement.declared(reason, found, ours=bool(variant.facts.differs))

        check = Checked(agreement="confirmed", error=0.0)
        piloted = Runs([pair[0] for pair in early], [pair[1] for pair in early])
        watched = self._is_watched(index)
        runs = self._watched(index) if watched else None
        if watched and not runs:
            self._doubt(check, "the step could not be run again from its start, to be watched")
        result = self._judge(runs or piloted, index, check)
        if not (watched and runs):
            self._judge_late(index, len(early), check)
        elif not self._draws(0) and not self._draws(index) and not any(map(_updates, runs.ours)):
            self._judge(piloted, index, check)
            self._judge_late(index, len(early), check)
        if (
            runs
            and runs.ours[-1].scheduled
            and not runs.theirs[-1].scheduled
            and not check.mismatch
            and not training.rate_changes(runs.ours)
        ):
            self._doubt(
                check,
                "only the baseline steps a scheduler, which has not yet changed the rate",
                "Step it in every variant, or in none.",
            )
        if not check.mismatch:
            self._weigh((runs or piloted).ours[0], result, index, check)
        check.agreement = None if check.mismatch else check.agreement
        check.error = check.error if early[0][0].outputs or result.gradients else None
        return check

    def fingerprint(self, index: int) -> Fingerprint | None:
        """Other variants are tied to the baseline by their check, so only it is run again for this."""
        run: list[Snapshot] | None = None
        if not index and self._draws(0):
            run = self._reruns.get(0, _FIRST_CALLS, _KEPT)
        elif self._reruns.trains and not self._draws(index):
            run = self._reruns.get(index, _FIRST_CALLS)
        # Masks that were drawn move with the memory layout, which a commit may change.
        repeats = self._repeats(index) and bool(run or not self._draws(index))
        run = run or self._pilot(index).snapshots[:1]
        return fingerprints.fingerprint(run, self._tolerance(index, index), repeats)

    def trains(self, index: int) -> bool:
        """Whether the step was seen to make gradients or updates."""
        run = self._reruns.get(index, _FIRST_CALLS) if self._reruns.trains else None
        return any(state.gradient or state.update for each in run or () for state in each.parameters)

    def _pilot(self, index: int) -> Pilot:
        pilot = self._cases[index].pilot
        assert pilot
        return pilot

    def _history(self, index: int) -> list[Snapshot]:
        return [*self._pilot(index).snapshots, *filter(None, [self._cases[index].last_snapshot])]

    def _draws(self, index: int) -> bool:
        return any(each.draws for each in self._history(index))

    def _steady(self, index: int) -> bool:
        if index not in self._steadiness:
            first, *later = self._history(index)
            self._steadiness[index] = all(agree(first, each, Tolerance()) for each in later)
        return self._steadiness[index]

    def _repeats(self, index: int) -> bool:
        """Whether a second process is known to have given the same first answer."""
        again, first = self._cases[index].first_snapshot, self._pilot(index).snapshots[0]
        return agree(first, again, Tolerance()) if again else self._steady(index)

    def _tolerance(self, index: int, other: int = 0) -> Tolerance:
        """The command's options come first, then the variant's `Step`, then the baseline's."""
        sources = (self._options, self._pilot(index).facts, self._pilot(other).facts)
        rtol, atol = (
            next((value for each in sources if (value := getattr(each, name)) is not None), None)
            for name in ("rtol", "atol")
        )
        return Tolerance(rtol, atol, (*self._pilot(other).precisions, *self._pilot(index).precisions))

    def _is_watched(self, index: int) -> bool:
        return self._reruns.trains or self._draws(0) or self._draws(index)

    def _affordable_calls(self) -> list[int]:
        return _FIRST_CALLS + [
            call for call in _LATER_CALLS if call * self._pilot(0).wall_s <= _LATER_CALLS_S
        ]

    def _watched_calls(self) -> list[int]:
        if not self._calls:
            self._calls = self._affordable_calls()
            run = self._reruns.get(0, self._calls) or []
            most = _AWAITING_S / self._pilot(0).wall_s
            if any(state.held and state.gradient for each in run for state in each.parameters):
                # Gradients may be accumulated over calls, and then each call up to the update matters.
                for last in _AWAITED_CALLS:
                    if last <= most and not any(
                        _updates(each) for at, each in enumerate(run, 1) if each.call == at
                    ):
                        self._calls = sorted({*self._calls, *range(1, last + 1)})
                        run = self._reruns.get(0, self._calls) or []
            if run and run[-1].scheduled:
                self._calls = sorted({*self._calls, *(call for call in _LATER_CALLS if call <= most / 6)})
        return self._calls

    def _pair(self, index: int, conditions: Conditions) -> Runs | None:
        self._reruns.together([(0, conditions), (index, conditions)], self._watched_calls())
        ours = self._reruns.get(0, self._watched_calls(), conditions)
        theirs = ours and self._reruns.get(index, self._watched_calls(), conditions)
        return Runs(ours, theirs, conditions) if ours and theirs else None

    def _watched(self, index: int) -> Runs | None:
        """Both steps in checking processes: with the same seeds, or else with dropout's masks kept."""
        if not (seeded := self._pair(index, Conditions())):
            return None
        if not self._stage.restarts:
            starts = (
                (self._pilot(0).snapshots[0], seeded.ours[0]),
                (self._pilot(index).snapshots[0], seeded.theirs[0]),
            )
            if not all(agree(*pair, Tolerance()) for pair in starts):
                return None
        if not (self._draws(0) and self._draws(index)):
            return seeded
        tolerance = self._tolerance(index)
        found = training.compare(seeded.ours, seeded.theirs, tolerance).calls
        # In a low precision, other masks can pass for rounding. They would then be excused as such.
        if all(each.agrees for call in found for each in call.values()) or not (
            kept := self._pair(index, _KEPT)
        ):
            return seeded
        if kept.ours[0].draws != kept.theirs[0].draws and not (kept.ours[0].draws and kept.theirs[0].draws):
            return seeded  # only one of them draws its masks as torch's dropout does
        same_masks = seeded.ours[0].outputs and not differences(seeded.ours[0], seeded.theirs[0], tolerance)
        masks_matter = differences(seeded.ours[0], kept.ours[0], tolerance)
        if same_masks and masks_matter and not all(each.agrees for each in found[0].values()):
            # The forward passes drew alike, so the backward passes should too.
            return seeded._replace(drew_alike=True)
        return kept

    def _judge(self, runs: Runs, index: int, check: Checked, start: int = 0) -> training.Comparison:
        tolerance = self._tolerance(index)
        result = training.compare(runs.ours, runs.theirs, tolerance)
        faults = []
        for at, found in enumerate(result.calls[start:], start):
            for each in found.values():
                if (
                    each.kind in ("output", "integers")
                    and math.isfinite(each.error)
                    and not (at and result.gradients)
                ):
                    check.error = max(check.error or 0.0, each.error)
                if not each.agrees:
                    faults.append(agreement.Fault(runs.theirs[at].call, at, each))
        if not faults or check.mismatch:
            return result
        # With no way back to the start, a rerun measures how far the state moves, whatever its jitter.
        moves_on = not (self._stage.restarts or self._steady(0) or runs.ours[0].parameters)
        if moves_on and (faults[0].call == 1 or self._draws(0)):
            check.findings.append(agreement.changing_state(faults))
            check.agreement = "unconfirmed"
            return result
        excuses = Excuses(self._reruns, runs, result, index, tolerance, check)
        random = (
            bool(runs.ours[0].draws)
            and (bool(runs.theirs[0].draws) or not (self._steady(index) or result.gradients))
        ) or not self._repeats(0)
        if left := excuses.apply(
            faults, self._rounding(runs, result, index), random, self._steady(0) and not result.gradients
        ):
            check.mismatch = True
            check.findings.insert(0, agreement.mismatch(left))
        return result

    def _rounding(self, runs: Runs, result: training.Comparison, index: int) -> str:
        """The rounding that the baseline must be given, to be as exact as the variant and no more."""
        ours, theirs = (
            [*self._pilot(at).precisions, *training.precisions(run), *(each.dtype for each in run[0].outputs)]
            for at, run in ((0, runs.ours), (index, runs.theirs))
        )
        returned = {name: each for name, each in result.calls[0].items() if name.startswith("output")}
        fit = agreement.roughly_right(len(runs.ours[0].outputs), returned)
        return (outputs.coarser(ours, theirs) if fit else None) or "rounding"

    def _judge_late(self, index: int, early: int, check: Checked) -> None:
        """The calls after warm-up and after timing, which the baseline made at other counts."""
        histories = [(self._pilot(index).snapshots, early)]
        if self._steady(0) and (last := self._cases[index].last_snapshot):
            histories.append(([last], 0))
        for history, start in histories:
            # Once a changing state has drifted apart, later calls have nothing to add.
            if history[start:] and not check.mismatch and (self._steady(0) or not check.findings):
                if partners := self._partners(history, start, self._tolerance(index)):
                    self._judge(Runs(partners, history), index, check, start)
                else:
                    check.findings.append(agreement.checked_only_to(history[start - 1].call))

    def _partners(self, history: list[Snapshot], start: int, tolerance: Tolerance) -> list[Snapshot] | None:
        nearest, steady = self._history(0)[-1], self._steady(0)
        if steady and all(agree(nearest, each, tolerance) for each in history[start:]):
            return [nearest] * len(history)
        calls = history[-1].call
        affordable = calls <= _MOST_REPLAY_CALLS and calls * self._pilot(0).wall_s <= _LONGEST_REPLAY_S
        if (
            self._stage.restarts
            and affordable
            and (replay := self._reruns.get(0, [each.call for each in history]))
        ):
            return [_outputs_alone(each) for each in replay]
        return [nearest] * len(history) if steady else None

    def _weigh(self, first: Snapshot, result: training.Comparison, index: int, check: Checked) -> None:
        """Could the check have caught a wrong variant?"""
        numbers = sum(math.prod(each.shape) for each in first.outputs)
        tolerance = self._tolerance(index)
        dtypes = [each.dtype for at in (0, index) for each in self._pilot(at).snapshots[0].outputs]
        if result.unseen:
            self._doubt(check, result.unseen, "Return the gradients or the new parameters from the step.")
        elif result.gradients:
            return
        elif unread := first.unreadable or self._pilot(index).snapshots[0].unreadable:
            self._doubt(check, f"{unread[0]} could not be compared")
        elif outputs.proves_nothing(first):
            self._doubt(
                check, "the step returns nothing but zeros, or nothing to compare, and trains nothing"
            )
        elif (
            numbers <= fingerprints.FEW_NUMBERS
            and check.error
            and tolerance.rtol is None
            and tolerance.relative(*dtypes) >= _COARSE
        ):
            reason = "so few numbers, in so low a precision, would agree even if much of the work were wrong"
            self._doubt(check, reason, "Return the scores that the loss comes from too, or set --rtol.")

    @staticmethod
    def _doubt(
        check: Checked, reason: str, advice: str = "Return the tensors that matter from the step."
    ) -> None:
        if check.agreement == "confirmed":
            check.agreement = "unconfirmed"
            check.findings.append(agreement.unconfirmed(reason, advice))


def _updates(snapshot: Snapshot) -> bool:
    return any(each.update for each in snapshot.parameters)


def _outputs_alone(snapshot: Snapshot) -> Snapshot:
    return Snapshot(snapshot.call, snapshot.seconds, snapshot.outputs, snapshot.draws)
