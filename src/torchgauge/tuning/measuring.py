"""Judging candidates by running them here."""

import math
import time
from contextlib import ExitStack, suppress
from statistics import median
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchgauge.estimates import devices
from torchgauge.estimates.capturing import captured
from torchgauge.measure.checks.checking import Checker
from torchgauge.measure.measurements import Measured
from torchgauge.measure.points import metered_peak
from torchgauge.measure.results import point_results
from torchgauge.measure.rounds import time_rounds
from torchgauge.measure.stage import recording_faults
from torchgauge.measure.warmup import pilot
from torchgauge.records.bench import Interval
from torchgauge.records.device import Device
from torchgauge.records.environment import Environment
from torchgauge.records.oplog import OpLog
from torchgauge.records.options import Options
from torchgauge.tuning.deadlines import LimitedStage, timeout_until
from torchgauge.tuning.judging import LEAST_GAIN, Candidate, Confirmed, earns
from torchgauge.tuning.survey import Survey
from torchgauge.workers import remote
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

if TYPE_CHECKING:
    from torchgauge.tuning import watching
else:
    watching = remote.module("torchgauge.tuning.watching")

# The search may take this much of the time. The rest is kept for checking and measuring its winner.
_SEARCH_SHARE = 0.7
# Pilots run one after another, so the machine's drift alone can part them by half.
_HOPELESS = 2.0
_PILOT_S, _RACE_S, _LONGER_RACE_S = 0.2, 0.4, 1.6
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 8
# What a round takes beyond its processes, and what checking an answer does, in rounds.
_TIMING_S, _CHECK_ROUNDS = 0.4, 1


class Measuring:
    """A `Judge`. Each candidate gets one pilot, whose outputs `kept` holds until the point is done."""

    runs = True

    def __init__(
        self,
        launcher: Launcher,
        case: Case,
        options: Options,
        environment: Environment,
        time_s: float,
        kept: ExitStack,
    ) -> None:
        launcher.preload(watching.survey)
        self._launcher, self._case, self._options, self._kept = launcher, case, options, kept
        self._brief = replace(options, warmup_s=_PILOT_S)
        self._timeout_s, now = launcher.timeout_s, time.monotonic()
        self._search_ends, self._ends = now + _SEARCH_SHARE * time_s, now + time_s
        self._measured: dict[Candidate, Measured] = {}
        self._checked: set[Candidate] = set()
        self._round_s: dict[Candidate, float] = {}
        self._metered: set[Candidate] = set()
        self._environment, self._on_gpu = environment, environment.device != "cpu"
        kept.callback(setattr, launcher, "timeout_s", launcher.timeout_s)

    @property
    def device(self) -> Device:
        """Plans need only relative costs, and their peaks are corrected by measurements."""
        if self._on_gpu:
            return devices.find("a100-sxm-80")
        here = self._environment
        rates = dict.fromkeys(("fp32", "vector"), 5e10 * here.threads)
        return Device(
            key="cpu", name=here.cpu, backend="cpu", memory_bytes=here.memory_bytes, bytes_per_s=1e10,
            flops_per_s=rates, units=here.threads, cache_bytes=2**25,
        )  # fmt: skip

    def spare_s(self) -> float:
        return self._search_ends - time.monotonic()

    def start(self, baseline: Candidate) -> Survey | None:
        self._baseline = baseline
        if not (known := self._pilot(baseline, self._ends).pilot):
            return None
        with recording_faults(outcome := Measured()):
            self._limit(self._ends)
            with self._launcher.worker() as worker:
                found = worker.call(watching.survey, self._case_of(baseline), self._options.device)
        if not self._survives(baseline, outcome, self._ends):
            return None
        self._on_gpu = found.device != "cpu"
        compiled = known.facts.compile_requested or known.facts.graphs > 0
        threads = found.threads if self._launcher.threads is None else []
        return replace(found, trains=found.trains or known.differentiates, compiled=compiled, threads=threads)

    def race(self, leader: Candidate, rivals: list[Candidate]) -> dict[Candidate, Interval]:
        ours, gains, field = self._measured[leader].pilot, {}, list[Candidate]()
        assert ours
        ends = self._deadline(leader)
        for rival in rivals:
            # Better to judge a few than to start them all and judge none.
            owed_s = 2 * self._process_s(leader) * (len(field) + 2 + _CHECK_ROUNDS) * bool(field)
            known = self._pilot(rival, min(self._search_ends, ends - owed_s))
            if (theirs := known.pilot) and not rival.fault:
                ratio = ours.step_s / theirs.step_s
                # A new process takes page faults by luck, which the races' processes are spared.
                if ratio * _HOPELESS < 1 - theirs.kernel_share and ours.levelled and theirs.levelled:
                    gains[rival] = Interval(ratio, ratio / _HOPELESS, ratio * _HOPELESS)
                else:
                    field.append(rival)
        gains |= self._heat(leader, field, _RACE_S)
        unsure = [each for each in field if each in gains and gains[each].low < 1.01 < gains[each].value]
        if any(map(earns, gains.values())):
            unsure = []  # They will race again on top of the winner.
        again_s = 2 * (len(unsure) + 1 + _CHECK_ROUNDS) * (self._process_s(leader) + _LONGER_RACE_S / 2)
        if unsure and min(self.spare_s(), ends - time.monotonic()) > again_s:
            gains |= self._heat(
                leader, [each for each in unsure if gains[each].high > LEAST_GAIN], _LONGER_RACE_S
            )
        return {rival: gain for rival, gain in gains.items() if not rival.fault}

    def approve(self, candidate: Candidate) -> bool:
        if candidate not in self._checked:
            self._checked.add(candidate)
            pair, ends = [self._baseline, candidate], self._deadline(candidate)
            cases = [self._measured[each] for each in pair]
            check = cases[1].check = Checker(self._stage(pair, ends), cases, self._options).check(1)
            if check.agreement == "confirmed":
                return True
            doubts = [each for each in check.findings if each.severity != "info"] or check.findings
            reason = doubts[0].message if doubts else "the answers could not be compared"
            if time.monotonic() > ends:
                candidate.refuse("out_of_time", "the time ran out before its answer was checked")
            else:
                candidate.refuse("mismatch" if check.mismatch else "unconfirmed", reason)
        return self._measured[candidate].check.agreement == "confirmed"

    def peak(self, candidate: Candidate) -> int | None:
        known = self._pilot(candidate, self._deadline(self._baseline))
        if known.pilot and candidate not in self._metered:
            self._metered.add(candidate)
            with suppress(WorkerError, Skip):
                stage = self._stage([candidate], self._ends + 0.1 * (self._ends - self._search_ends))
                candidate.peak_bytes = known.peak_bytes or metered_peak(stage, 0, known)
        return candidate.peak_bytes

    def log(self, candidate: Candidate) -> OpLog | None:
        try:
            self._limit(self._deadline(self._baseline))
            return captured(self._launcher, self._case_of(candidate), self.device)
        except (WorkerError, Skip):
            return None

    def confirm(self, winner: Candidate) -> Confirmed | None:
        baseline = self._measured[self._baseline]
        assert baseline.pilot
        if winner is self._baseline:
            times = [seconds for each in baseline.samples_s for seconds in each]
            return Confirmed(Interval(1.0, 1.0, 1.0), False, median(times or [baseline.pilot.step_s]))
        pair = [self._baseline, winner]
        affordable = math.floor((self._ends - time.monotonic()) / self._last_round_s(winner))
        rounds = None if affordable > 2 * _MOST_ROUNDS else min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
        options = replace(self._options, rounds=rounds)
        cases = self._play(pair, options, math.inf)
        if not self._finishes(winner, cases[1], cases[0], math.inf):
            return None
        cases[1].check = self._measured[winner].check
        before, after = point_results("", {}, [{}, {}], cases, options)
        assert after.speedup
        return Confirmed(
            after.speedup,
            after.verdict == "faster",
            before.median_s,
            after.output_error,
            after.break_even_calls,
            [*before.findings, *(each for each in after.findings if each not in before.findings)],
        )

    def _process_s(self, candidate: Candidate) -> float:
        """What it takes to have one more process of it play a round."""
        known = self._measured[candidate].pilot
        guess_s = known.start_s + (known.warmup_calls + 1) * known.wall_s if known else 0.0
        return self._round_s.get(candidate, guess_s)

    def _last_round_s(self, winner: Candidate) -> float:
        return _TIMING_S + self._process_s(self._baseline) + self._process_s(winner)

    def _deadline(self, winner: Candidate) -> float:
        """When all else must end, if there is to be time to measure this again."""
        return self._ends - _FEWEST_ROUNDS * self._last_round_s(winner)

    def _heat(self, leader: Candidate, rivals: list[Candidate], budget_s: float) -> dict[Candidate, Interval]:
        if not rivals:
            return {}
        field, began, ends = [leader, *rivals], time.monotonic(), self._deadline(leader)
        options = replace(self._options, rounds=2, budget_s=budget_s)
        first, *others = cases = self._play(field, options, ends)
        timed_s = sum(block.calls * block.wall_s for case in cases for each in case.rounds for block in each)
        if all(case.running for case in cases):
            # A process that compiles takes far more of a round than one that does not.
            costs = list(map(self._process_s, field))
            for each, cost in zip(field, costs, strict=True):
                self._round_s[each] = (time.monotonic() - began - timed_s / 2) / 2 * cost / sum(costs)
        elif not first.running and leader is not self._baseline and time.monotonic() < ends:
            self._survives(leader, first, ends)
            return {}
        return {
            rival: _rough_gain(first, case)
            for rival, case in zip(rivals, others, strict=True)
            if self._finishes(rival, case, first, ends)
        }

    def _finishes(self, rival: Candidate, case: Measured, beside: Measured, ends: float) -> bool:
        if beside.running or not case.running:
            return self._survives(rival, case, ends)
        self._survives(rival, beside, ends)
        if rival.fault != "out_of_time":
            rival.reason = f"the baseline failed beside it: {rival.reason}"
        return False

    def _play(self, field: list[Candidate], options: Options, ends: float) -> list[Measured]:
        """Rounds among these. A fault in them leaves what was known of each as it was."""
        cases = [Measured(pilot=self._measured[each].pilot) for each in field]
        time_rounds(self._stage(field, ends), cases, options)
        for each, case in zip(field, cases, strict=True):
            if case.running:
                case.check = self._measured[each].check
                self._measured[each] = case
        return cases

    def _pilot(self, candidate: Candidate, ends: float) -> Measured:
        if candidate not in self._measured:
            self._measured[candidate] = case = Measured()
            with recording_faults(case):
                case.pilot = pilot(self._stage([candidate], ends), 0, self._brief)
            self._survives(candidate, case, ends)
            if candidate.compiles and case.pilot and not case.pilot.facts.graphs:
                candidate.refuse("failed", "the compiler captured no graph")
        return self._measured[candidate]

    @staticmethod
    def _survives(candidate: Candidate, case: Measured, ends: float) -> bool:
        if case.skipped is not None:
            candidate.refuse("not_tried", case.skipped)
        elif failure := case.failure:
            if failure.cause == "timeout" and time.monotonic() >= ends:
                candidate.refuse("out_of_time", "the time ran out")
            else:
                candidate.refuse(
                    "out_of_memory" if failure.cause == "out_of_memory" else "failed", failure.message
                )
                candidate.findings = [failure.finding()]
        return case.running

    def _case_of(self, candidate: Candidate) -> Case:
        return replace(self._case, transforms=candidate.transforms)

    def _stage(self, field: list[Candidate], ends: float) -> LimitedStage:
        stage = LimitedStage(self._launcher, list(map(self._case_of, field)), self._options)
        stage.ends, stage.usual_s = ends, self._timeout_s
        return self._kept.enter_context(stage)

    def _limit(self, ends: float) -> None:
        self._launcher.timeout_s = timeout_until(ends, self._timeout_s)


def _rough_gain(leader: Measured, rival: Measured) -> Interval:
    """The median over all turns, as if they were independent. Only the winner's last rounds are quoted."""
    rounds = zip(leader.samples_s, rival.samples_s, strict=True)
    logs = [math.log(ours / theirs) for each in rounds for ours, theirs in zip(*each, strict=True)]
    centre = median(logs)
    # Two standard errors of a median, from the median absolute deviation.
    half = 2 * 1.86 * median(abs(each - centre) for each in logs) / math.sqrt(len(logs))
    return Interval(math.exp(centre), math.exp(centre - half), math.exp(centre + half))
