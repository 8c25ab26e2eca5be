"""`profile`'s rounds, which time and profile a point's variants in the same turns.

The machine's speed drifts within seconds, so a capture can explain only a gap that was measured beside
it. Each round gives every variant two fresh processes: one that is timed and never sees a profiler, and
one that is profiled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torchgauge.explain import advising
from torchgauge.explain.captures import Rehearsal, Turn
from torchgauge.explain.inspection import Inspection
from torchgauge.measure.course import Course, course_of
from torchgauge.measure.measurements import Measured, Pilot
from torchgauge.measure.rounds import Timed
from torchgauge.measure.scheduler import Scheduler
from torchgauge.measure.stage import Progress, Runner, fit
from torchgauge.measure.warmup import lead_in, warm_up
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.options import Options
from torchgauge.records.profile import Detail, ProfileOptions
from torchgauge.workers import remote

if TYPE_CHECKING:
    from torchgauge.explain.recording import session
else:
    session = remote.module("torchgauge.explain.recording.session")

_BUDGET_S, _ROUNDS, _SLOW_STEP_ROUNDS, _SLOW_STEP_S = 1.0, 5, 3, 1.0
_TURN_S, _SHORTEST_BLOCK_S = 0.003, 0.001
_REHEARSED_STEPS = 4
_MOST_TURNS, _MOST_STEPS_A_TURN, _MOST_EVENTS = 20, 20, 30_000


@dataclass
class Recording:
    """One round's capture of one variant. Its `session` is alive while the recording is being read."""

    number: int
    detail: Detail
    path: Path
    session: "session.Session"
    rehearsal: Rehearsal
    turns: list[Turn] = field(default_factory=list)
    kept: list[int] | None = None
    """The places of the marked steps that count, if not all do."""
    inspection: Inspection | None = None


@dataclass(eq=False)
class _Profiled:
    """A variant under the profiler. `outcome` has the fault, if any, that it met only there."""

    stage: WorkerStage
    index: int
    case: Measured
    outcome: Measured
    pilot: Pilot | None
    options: Options
    detail: Detail
    alone: bool
    read: Callable[[Recording], None]
    course: Course | None
    rehearsals: dict[int, Rehearsal] = field(default_factory=dict)

    def plays(self, number: int) -> bool:
        """A lone variant has nothing to be explained, so one capture will do."""
        return self.case.running and self.outcome.running and not (number and self.alone)

    def open(self, number: int) -> "Runner[session.Session]":
        return self.stage.launcher.host(session.Session, self.stage.cases[self.index], self.options.device)

    def warm(self, runner: "Runner[session.Session]", number: int) -> None:
        assert self.pilot
        if self.course:
            self.course.warm_up(runner.remote)
        else:
            warm_up(runner.remote, self.pilot, self.options)

    def begin(self, runner: "Runner[session.Session]", number: int) -> None:
        # Only the first capture fills the tables. The others serve the explanation, and cost less plain.
        detail = Detail() if number else self.detail
        self.rehearsals[number] = runner.remote.rehearse(detail)  # this times events, so it runs alone
        self.stage.learn_from(runner)
        if self.course:  # A script's step can end inside a range, which must close outside any capture.
            runner.remote.block(1)
        runner.remote.start()
        path = Path(self.stage.folder, f"{self.index}.json")
        self._recording = Recording(number, detail, path, runner.remote, self.rehearsals[number])

    def turn(self, runner: "Runner[session.Session]", size: int, cpu: int | None) -> None:
        assert self.pilot
        if self.course:
            self.course.catch_up(runner)
        untimed = self.course.lead_in if self.course else lead_in(self.pilot.wall_s)
        self._recording.turns.append(runner.remote.turn(size, untimed, cpu))

    def end(self, runner: "Runner[session.Session]", number: int, last: bool) -> None:
        try:
            runner.remote.save(str(self._recording.path))
            self.read(self._recording)
            if not number and self.pilot:
                self._recording.inspection = advising.inspect(runner.remote, self.pilot.wall_s)
        finally:
            self._recording.path.unlink(missing_ok=True)


class _Steps:
    def __init__(self, wanted: ProfileOptions, slowest_s: float, players: list[_Profiled]) -> None:
        self._wanted, self._slowest_s, self._players = wanted, slowest_s, players
        self.rounds = wanted.rounds or (_ROUNDS if slowest_s < _SLOW_STEP_S else _SLOW_STEP_ROUNDS)

    def turns(self, starting_s: float, started: int) -> list[int]:
        """The steps in each turn, alike for every variant and round."""
        wanted, slowest_s = self._wanted, self._slowest_s
        events = max(
            (each.events for player in self._players for each in player.rehearsals.values()), default=1
        )
        affordable = _MOST_EVENTS / max(events, 1)
        size = max(1, min(round(_TURN_S / slowest_s), _MOST_STEPS_A_TURN, int(affordable / _MOST_TURNS)))
        turns = (wanted.budget_s or _BUDGET_S) / self.rounds / max(size * slowest_s, _TURN_S)
        if wanted.budget_s is None:
            turns = min(turns, _MOST_TURNS, affordable / size)
        steps = wanted.steps or size * max(round(turns), 4 if slowest_s < _SLOW_STEP_S else 2)
        course = self._players[0].course
        if course and course.period > 1:
            return course.cut([course.period] * max(math.ceil(steps / course.period), 2), 1)
        count = math.ceil(steps / size)
        sizes = [steps // count + (turn < steps % count) for turn in range(count)]
        return course.cut(sizes, 1) if course else sizes


class ProfileRounds:
    """Fills in the `rounds` of the timed cases, and passes each capture to `read` with its case.

    `profiled[i]` holds the fault, if any, that variant i met only under the profiler.
    """

    def __init__(
        self,
        stage: WorkerStage,
        options: Options,
        wanted: ProfileOptions,
        read: Callable[[int, Measured, Recording], None],
    ) -> None:
        self._stage, self._options, self._wanted, self._read = stage, options, wanted, read
        self.profiled = [Measured() for _ in stage.cases]
        self.together = True

    def run(self, cases: list[Measured], progress: Progress) -> None:
        stage, options = self._stage, self._options
        pilots = {at: case.pilot for at, case in enumerate(cases) if case.running and case.pilot}
        if not pilots:
            return
        self.together = fit(stage, [*pilots.values()] * 2) and not options.alternate
        detail, alone = self._wanted.detail, len(pilots) == 1
        slowest_s = max(each.wall_s for each in pilots.values())
        course = course_of([*pilots.values()], options, slowest_s, _REHEARSED_STEPS)
        profiled = [
            _Profiled(
                stage, at, cases[at], self.profiled[at], pilot, options, detail, alone,
                partial(self._read, at, cases[at]), course,
            )
            for at, pilot in pilots.items()
        ]  # fmt: skip
        timed = [
            Timed(
                stage,
                at,
                cases[at],
                options,
                1,
                1 if course else round(_SHORTEST_BLOCK_S / each.wall_s),
                course,
            )
            for at, each in pilots.items()
        ]
        pace = _Steps(self._wanted, slowest_s, profiled)
        scheduler = Scheduler(stage, [*profiled, *timed], pace, alternate=not self.together)
        for case in cases:
            case.load = scheduler.load
        scheduler.run(progress)
