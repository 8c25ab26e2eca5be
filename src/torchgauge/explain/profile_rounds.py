"""Timing and profiling a point's variants in the same turns.

The machine's speed drifts within seconds, so a capture can explain only a gap that was measured beside
it. Each round gives every variant two fresh processes: one that is timed and never sees a profiler, and
one that is profiled. All of them take short turns in random order.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torchgauge.explain.captures import Rehearsal, Turn
from torchgauge.measure.measurements import Load, Measured, Pilot
from torchgauge.measure.points import Progress, WorkerStage
from torchgauge.measure.rounds import current_cpu
from torchgauge.measure.stage import finish, recording_faults, recording_load, release
from torchgauge.measure.warmup import warm_up
from torchgauge.records.bench import Options
from torchgauge.records.profile import Detail, ProfileOptions
from torchgauge.workers.handle import Worker
from torchgauge.workers.load import usable_cpus
from torchgauge.workloads.sources import Case

_BUDGET_S, _ROUNDS, _SLOW_STEP_ROUNDS, _SLOW_STEP_S = 1.0, 5, 3, 1.0
_TURN_S, _LEAD_IN_S, _LONGEST_LEAD_IN_S, _SHORTEST_BLOCK_S = 0.003, 0.002, 0.1, 0.001
_MOST_TURNS, _MOST_STEPS_A_TURN, _MOST_EVENTS = 20, 20, 30_000


@dataclass
class Recording:
    """One round's capture of one variant. `worker` is alive while the recording is being read."""

    number: int
    detail: Detail
    path: Path
    worker: Worker
    rehearsal: Rehearsal
    turns: list[Turn] = field(default_factory=list)


class ProfileRounds:
    """Fills in the `rounds` of the timed cases, and passes each capture to `read` with its case.

    `profiled[i]` holds the fault, if any, that variant i met only under the profiler.
    """

    def __init__(
        self,
        stage: WorkerStage,
        cases: list[Case],
        options: Options,
        wanted: ProfileOptions,
        read: Callable[[int, Recording, Measured], None],
    ) -> None:
        self._stage, self._cases, self._options, self._wanted, self._read = (
            stage,
            cases,
            options,
            wanted,
            read,
        )
        self.profiled = [Measured() for _ in cases]
        self.together = True
        self._sizes: list[int] = []
        self._timers: dict[int, Worker] = {}
        self._sessions: dict[int, Worker] = {}
        self._recordings: dict[int, Recording] = {}

    def run(self, measured: list[Measured], progress: Progress) -> None:
        self._measured, self._load = measured, Load(len(usable_cpus()))
        for case in measured:
            case.load = self._load
        self._pilots: dict[int, Pilot] = {i: c.pilot for i, c in enumerate(measured) if c.running and c.pilot}
        if not self._pilots:
            return
        facts = [each.facts for each in self._pilots.values()]
        needed = 2 * sum(each.process_bytes for each in facts)
        fits = needed < 0.85 * self._stage.available_bytes() and 2 * sum(f.device_share for f in facts) < 0.85
        self.together = fits and not self._options.alternate
        self._slowest_s = max(each.wall_s for each in self._pilots.values())
        self._rounds = self._wanted.rounds or (
            _ROUNDS if self._slowest_s < _SLOW_STEP_S else _SLOW_STEP_ROUNDS
        )
        for number in range(self._rounds):
            running = [index for index in self._pilots if measured[index].running]
            random.shuffle(running)
            if self.together:
                self._round(number, running, running)
            else:
                for index in running:
                    self._round(number, [], [index])
                    self._round(number, [index], [])
            progress((number + 1) / self._rounds)

    def _round(self, number: int, timed: list[int], profiled: list[int]) -> None:
        # Only the first capture fills the tables. The others serve the explanation, and cost less plain.
        detail = Detail() if number else self._wanted.detail
        for index in timed:
            with recording_faults(self._measured[index]):
                self._timers[index] = worker = self._stage.open(index)
                warm_up(worker, self._pilots[index], self._options)
                worker.suspend()
                self._measured[index].rounds.append([])
        # A lone variant has nothing to be explained.
        for index in profiled if not number or len(self._pilots) > 1 else ():
            if self.profiled[index].running:
                with recording_faults(self.profiled[index]):
                    self._open_session(index, number, detail)
        self._drop_failed()
        self._sizes = self._sizes or self._plan_turns()

        self._cpu = current_cpu()
        with recording_load(self._stage, self._load):
            for size in self._sizes:
                players = [(self._time, i) for i in self._timers] + [
                    (self._record, i) for i in self._sessions
                ]
                random.shuffle(players)
                for play, index in players:
                    play(index, size)
                self._drop_failed()

        for index in list(self._timers):
            with recording_faults(case := self._measured[index]):
                if number == self._rounds - 1:
                    case.last_snapshot = self._timers[index].ask("snapshot", self._stage.folder)
                    case.last_facts = self._timers[index].ask("facts")
                finish(self._timers.pop(index))
        self._drop_failed()
        for index in list(self._sessions):
            with recording_faults(self.profiled[index]), self._recording(index) as recording:
                recording.worker.ask("save", str(recording.path))
                self._read(index, recording, self._measured[index])
                finish(self._sessions.pop(index))
        self._drop_failed()

    def _open_session(self, index: int, number: int, detail: Detail) -> None:
        case, device = self._cases[index], self._options.device
        self._sessions[index] = worker = self._stage.host("explain.recording.session:Session", case, device)
        warm_up(worker, self._pilots[index], self._options)
        rehearsal = worker.ask("rehearse", detail)
        self._stage.learn_from(worker)
        worker.ask("start")
        worker.suspend()
        path = Path(self._stage.folder, f"{index}.json")
        self._recordings[index] = Recording(number, detail, path, worker, rehearsal)

    @contextmanager
    def _recording(self, index: int) -> Iterator[Recording]:
        recording = self._recordings.pop(index)
        try:
            yield recording
        finally:
            recording.path.unlink(missing_ok=True)

    def _time(self, index: int, size: int) -> None:
        wall_s = self._pilots[index].wall_s
        with recording_faults(case := self._measured[index]):
            calls = max(size, round(_SHORTEST_BLOCK_S / wall_s))
            case.rounds[-1].append(self._timers[index].ask("block", calls, _lead_in(wall_s), self._cpu))
            self._timers[index].suspend()

    def _record(self, index: int, size: int) -> None:
        with recording_faults(self.profiled[index]):
            turn = self._sessions[index].ask("turn", size, _lead_in(self._pilots[index].wall_s), self._cpu)
            self._recordings[index].turns.append(turn)
            self._sessions[index].suspend()

    def _plan_turns(self) -> list[int]:
        """The steps in each turn, alike for every variant and round. It depends on costs alone."""
        events = max((each.rehearsal.events for each in self._recordings.values()), default=1)
        affordable = _MOST_EVENTS / max(events, 1)
        size = max(
            1, min(round(_TURN_S / self._slowest_s), _MOST_STEPS_A_TURN, int(affordable / _MOST_TURNS))
        )
        round_s = (self._wanted.budget_s or _BUDGET_S) / self._rounds
        turns = round_s / max(size * self._slowest_s, _TURN_S)
        if self._wanted.budget_s is None:
            turns = min(turns, _MOST_TURNS, affordable / size)
        steps = self._wanted.steps or size * max(round(turns), 4 if self._slowest_s < _SLOW_STEP_S else 2)
        count = math.ceil(steps / size)
        return [steps // count + (turn < steps % count) for turn in range(count)]

    def _drop_failed(self) -> None:
        for index in [index for index in self._timers if not self._measured[index].running]:
            release(self._timers.pop(index))
        for index in list(self._sessions):
            if not (self._measured[index].running and self.profiled[index].running):
                self._recordings.pop(index, None)
                release(self._sessions.pop(index))


def _lead_in(wall_s: float) -> int:
    """The untimed calls before a turn. A long step hardly notices a cold start."""
    return max(1, round(_LEAD_IN_S / wall_s)) if wall_s < _LONGEST_LEAD_IN_S else 0
