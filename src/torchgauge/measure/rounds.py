"""`bench`'s rounds: who plays in them, and for how long."""

import math
import random
from typing import TYPE_CHECKING, Any

from torchgauge.measure import stats
from torchgauge.measure.course import Course, course_of
from torchgauge.measure.measurements import Measured, Pilot
from torchgauge.measure.results import speedup_of
from torchgauge.measure.scheduler import Player, Scheduler
from torchgauge.measure.stage import Progress, Runner, Stage, fit, release
from torchgauge.measure.warmup import BLOCK_S, lead_in, warm_up
from torchgauge.records.options import Options

if TYPE_CHECKING:
    from torchgauge.measure.reference import Reference
    from torchgauge.measure.timing import Timer

_BUDGET_S = 0.75
_ROUNDS, _FEWEST_ROUNDS, _SLOW_STEP_ROUNDS = 8, 6, 3
_LONGEST_BLOCK_S = 0.05
# Looking twice gives chance two tries, so the two looks share the allowed rate of false alarms.
_FIRST_LOOK_SHARE = 0.8


class Timed:
    """A variant whose blocks are timed. A turn of size n is n times `calls`, and at least `fewest`."""

    def __init__(
        self,
        stage: Stage,
        index: int,
        case: Measured,
        options: Options,
        calls: int,
        fewest: int = 1,
        course: Course | None = None,
    ) -> None:
        assert case.pilot
        self.outcome, self._known = case, case.pilot
        self.pilot: Pilot | None = case.pilot
        self.course = course
        self._stage, self._index, self._options, self.calls, self._fewest = (
            stage,
            index,
            options,
            calls,
            fewest,
        )

    def plays(self, number: int) -> bool:
        return self.outcome.running

    def open(self, number: int) -> "Runner[Timer]":
        return self._stage.open(self._index)

    def warm(self, runner: "Runner[Timer]", number: int) -> None:
        if not number and self._stage.restarts:
            self.outcome.first_snapshot = runner.remote.snapshot(self._stage.folder)
        if self.course:
            self.course.warm_up(runner.remote)
        else:
            warm_up(runner.remote, self._known, self._options)

    def begin(self, runner: "Runner[Timer]", number: int) -> None:
        self.outcome.rounds.append([])

    def turn(self, runner: "Runner[Timer]", size: int, cpu: int | None) -> None:
        calls = max(size * self.calls, self._fewest)
        if self.course:
            self.course.catch_up(runner)
        untimed = self.course.lead_in if self.course else lead_in(self._known.wall_s)
        self.outcome.rounds[-1].append(runner.remote.block(calls, untimed, cpu))

    def end(self, runner: "Runner[Timer]", number: int, last: bool) -> None:
        if last:
            self.outcome.last_snapshot = runner.remote.snapshot(self._stage.folder)
            self.outcome.last_facts = runner.remote.facts()
            # A device keeps its own count, so its peak needs no process of its own.
            if self._stage.restarts and self._known.facts.devices and not self._options.cold:
                self.outcome.peak_bytes = runner.remote.accelerator_peak()


class _Kernels:
    """The reference kernels, for comparisons between runs. One process serves every round."""

    pilot: Pilot | None = None

    def __init__(self, runner: "Runner[Reference]", cases: list[Measured]) -> None:
        self.outcome, self._runner, self._cases = Measured(), runner, cases
        self._times: list[dict[str, float]] = []

    def plays(self, number: int) -> bool:
        return self.outcome.running

    def open(self, number: int) -> Runner[Any]:
        return _Lent(self._runner)

    def warm(self, runner: Runner[Any], number: int) -> None:
        """It was warmed when it was opened."""

    def begin(self, runner: Runner[Any], number: int) -> None:
        self._times = []

    def turn(self, runner: Runner[Any], size: int, cpu: int | None) -> None:
        self._times.append(self._runner.remote.times(cpu))

    def end(self, runner: Runner[Any], number: int, last: bool) -> None:
        for case in self._cases:
            if len(case.rounds) > number:
                case.reference_s.append(
                    {name: [each[name] for each in self._times] for name in self._times[0]}
                )


class _Lent:
    """A runner that outlives the round."""

    def __init__(self, runner: Runner[Any]) -> None:
        self.remote, self.suspend = self, runner.suspend

    def finish(self) -> None: ...
    def close(self) -> None: ...


class _Budget:
    def __init__(self, players: list[Timed], options: Options) -> None:
        pilots = [each.pilot for each in players if each.pilot]
        self._options, self._slowest_s = options, max(each.wall_s for each in pilots)
        self._budget_s = (options.budget_s or _BUDGET_S) * len(pilots)
        self._turn_s = sum(
            (p.calls + lead_in(k.wall_s)) * k.wall_s for p, k in zip(players, pilots, strict=True)
        )
        self._course = players[0].course
        self.rounds = options.rounds or (_ROUNDS if self._slowest_s < 5 else _SLOW_STEP_ROUNDS)

    def turns(self, starting_s: float, started: int) -> list[int]:
        if not self._options.rounds:  # where processes are dear, use fewer
            affordable = math.floor(1.5 * self._budget_s / max(starting_s, 1e-9))
            self.rounds = min(self.rounds, max(affordable, _FEWEST_ROUNDS, started))
        # Unless told otherwise, time for at least a quarter as long as it took to get ready.
        seconds = max(self._budget_s / self.rounds, 0.0 if self._options.budget_s else starting_s / 4)
        turns = [1] * max(round(seconds / self._turn_s), 3 if self._slowest_s < 0.5 else 1)
        return self._course.cut(turns, self._course.calls) if self._course else turns


def _in_doubt(cases: list[Measured], options: Options) -> bool:
    """Whether a variant seems to differ by more than the margin, but may not."""
    baseline, margin = cases[0], options.margin_percent / 100
    rivals = [each for each in cases[1:] if each.running and baseline.running]
    speedups = [speedup_of(each, baseline, len(rivals)) for each in rivals]
    return any(
        stats.verdict(each, margin) == "undecided" and max(each.value, 1 / each.value) > 1 + margin
        for each in speedups
    )


def time_rounds(
    stage: Stage,
    cases: list[Measured],
    options: Options,
    progress: Progress = lambda done: None,
    chance: random.Random | None = None,
) -> None:
    """Fill in the `rounds` of every case that has had its pilot and is still running."""
    pilots = {at: case.pilot for at, case in enumerate(cases) if case.running and case.pilot}
    if not pilots:
        return
    block_s = min(max(BLOCK_S, *(each.wall_s for each in pilots.values())), _LONGEST_BLOCK_S)

    def run(alternate: bool) -> None:
        course = course_of([*pilots.values()], options, block_s)
        calls = {at: max(1, math.ceil(block_s / each.wall_s - 0.2)) for at, each in pilots.items()}
        timed = [
            Timed(stage, at, cases[at], options, course.calls if course else calls[at], course=course)
            for at in pilots
        ]
        (chance or random).shuffle(timed)
        device = next((name for each in pilots.values() for name in each.facts.devices), options.device)
        reference = None if alternate else stage.open_reference(device)
        players: list[Player] = [*timed, *([_Kernels(reference, cases)] if reference else [])]
        budget = _Budget(timed, options)
        looks_twice = not (options.rounds or options.budget_s or budget.rounds == _SLOW_STEP_ROUNDS)

        def after_round(done: int) -> None:
            if (
                done == budget.rounds
                and cases[0].risk_share == _FIRST_LOOK_SHARE
                and _in_doubt(cases, options)
            ):
                budget.rounds *= 2
                for case in cases:
                    case.risk_share = 1 - _FIRST_LOOK_SHARE

        scheduler = Scheduler(stage, players, budget, alternate, after_round, chance)
        for case in map(cases.__getitem__, pilots):
            case.rounds, case.reference_s, case.alternated, case.load = [], [], alternate, scheduler.load
            case.risk_share = _FIRST_LOOK_SHARE if looks_twice else 1.0
        scheduler.run(progress)
        if reference:
            release(reference)

    crowd = len(pilots) > 1 and stage.restarts
    alternate = options.alternate or (crowd and not fit(stage, [*pilots.values()]))
    run(alternate)
    starved = [
        cases[at] for at in pilots if (failure := cases[at].failure) and failure.cause == "out_of_memory"
    ]
    if starved and crowd and not alternate:
        # Each of these ran alone in its pilot, so it was the company that did not fit.
        for case in starved:
            case.failure = None
        run(True)
