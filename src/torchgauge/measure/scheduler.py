"""Rounds: every player gets a new process, and all take turns in random order.

Processes start and end side by side, several rounds' worth where there are cores, and never while a turn is
being timed.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from torchgauge.measure import gpus
from torchgauge.measure.measurements import Load, Measured, Pilot
from torchgauge.measure.stage import (
    MOST_AT_ONCE,
    SPARE_ROOM,
    Progress,
    Runner,
    Stage,
    finish,
    fit,
    recording_faults,
    recording_load,
    release,
    width,
)
from torchgauge.workers.load import current_cpu, usable_cpus


class Player(Protocol):
    """One seat in each round: a variant that is timed, one that is profiled, or the reference kernels."""

    outcome: Measured
    """Takes the fault that ends its part."""
    pilot: Pilot | None

    def plays(self, number: int) -> bool: ...
    def open(self, number: int) -> Runner[Any]: ...
    def warm(self, runner: Runner[Any], number: int) -> None: ...
    def begin(self, runner: Runner[Any], number: int) -> None:
        """Its round has come. Unlike `open` and `warm`, this never runs beside anything."""

    def turn(self, runner: Runner[Any], size: int, cpu: int | None) -> None: ...
    def end(self, runner: Runner[Any], number: int, last: bool) -> None: ...


Seat = tuple[int, Player]


class Pace(Protocol):
    """How much to measure."""

    rounds: int

    def turns(self, starting_s: float, started: int) -> list[int]:
        """Each turn's size, given what a round took to start. It may lower `rounds`, down to `started`."""


class Scheduler:
    """With `alternate`, one process is in memory at a time, and the first round keeps the players' order.

    `after_round` may take players out, or raise the pace's `rounds`.
    """

    def __init__(
        self,
        stage: Stage,
        players: Sequence[Player],
        pace: Pace,
        alternate: bool = False,
        after_round: Callable[[int], None] = lambda done: None,
        chance: random.Random | None = None,
    ) -> None:
        self._stage, self._players, self._pace, self._alternate = stage, list(players), pace, alternate
        self._after_round, self._chance = after_round, chance or random.Random()
        self._pilots = [each.pilot for each in players if each.pilot]
        self._opening = 1 if alternate else width(stage, self._pilots, calling=False)
        self._warming = 1 if alternate else width(stage, self._pilots)
        self._runners: dict[Seat, Runner[Any]] = {}
        self._turns: list[int] = []
        self._starting_s, self._shown = 0.0, 0.0
        self._gpus = gpus.Monitor({uuid for each in self._pilots for uuid in each.facts.gpus})
        self.load = Load(len(usable_cpus()))

    def run(self, progress: Progress) -> None:
        done = 0
        while done < self._pace.rounds and (players := self._playing(done)) and any(p.pilot for p in players):
            batch = range(done, min(done + self._rounds_at_once(), self._pace.rounds))
            for group in (
                [[each] for each in (players if done else self._players)]
                if self._alternate
                else [self._players]
            ):
                while not self._start([(n, each) for n in batch for each in group if each.plays(n)], batch):
                    self._opening = self._warming = 1
                    self._end_processes(counts=False)
                    batch = batch[:1]
                for number in batch:
                    self._round(number, batch.stop)
                    if not self._alternate:
                        self._finished(number + 1, progress)
                self._end_processes()
            done = batch.stop
            if self._alternate:
                self._finished(done, progress)
        self._gpus.report(self.load)

    def _finished(self, done: int, progress: Progress) -> None:
        self._after_round(done)
        self._shown = max(self._shown, done / self._pace.rounds)
        progress(self._shown)

    def _playing(self, number: int) -> list[Player]:
        playing = [each for each in self._players if each.plays(number)]
        self._chance.shuffle(playing)
        return playing

    def _rounds_at_once(self) -> int:
        """Enough to keep the cores busy, which one slow starter in each round would not."""
        if any(each.facts.cleans_up for each in self._pilots):
            return 1
        starts = [each.start_s + 1e-9 for each in self._pilots]
        count = min(round(self._warming * max(starts) / sum(starts)), MOST_AT_ONCE // len(starts))
        while count > 1 and not fit(self._stage, self._pilots * count, SPARE_ROOM):
            count -= 1
        return max(count, 1)

    def _start(self, seats: list[Seat], batch: range) -> bool:
        """False if a process failed in company, which may be no fault of its own."""
        began, crowded = self._stage.clock(), list[Seat]()
        self._chance.shuffle(seats)
        seats.sort(key=lambda seat: -round(seat[1].pilot.start_s) if seat[1].pilot else 0)

        def start(seat: Seat, alone: bool, warms: bool) -> None:
            (number, player), outcome = seat, seat[1].outcome if alone else Measured()
            with recording_faults(outcome):
                runner = self._runners[seat] = self._runners.get(seat) or player.open(number)
                if warms:
                    player.warm(runner, number)
                runner.suspend()
            if not outcome.running and seat in self._runners:
                release(self._runners.pop(seat))
            if not outcome.running and not alone:
                crowded.append(seat)

        # Setups can run together even where calls, which may each use every core, cannot.
        if self._opening > self._warming:
            self._stage.side_by_side([partial(start, seat, False, False) for seat in seats], self._opening)
        tasks = [partial(start, seat, self._opening == 1, True) for seat in seats if seat not in crowded]
        self._stage.side_by_side(tasks, self._warming)
        if crowded:
            return False
        self._starting_s = (
            (self._stage.clock() - began) * (len(self._pilots) if self._alternate else 1) / len(batch)
        )
        return True

    def _round(self, number: int, started: int) -> None:
        def each_player(act: Callable[[Player, Runner[Any]], None]) -> None:
            for player in self._playing(number):
                if runner := self._runners.get((number, player)):
                    with recording_faults(player.outcome):
                        act(player, runner)
                    runner.suspend()

        each_player(lambda player, runner: player.begin(runner, number))
        self._turns = self._turns or self._pace.turns(self._starting_s, started)
        cpu = current_cpu()
        with recording_load(self._stage, self.load):
            for size in self._turns:
                each_player(partial(_turn, size, cpu))
                self._gpus.sample()
        each_player(lambda player, runner: player.end(runner, number, number == self._pace.rounds - 1))

    def _end_processes(self, counts: bool = True) -> None:
        def end(player: Player, runner: Runner[Any]) -> None:
            with recording_faults(player.outcome if counts and player.outcome.running else Measured()):
                finish(runner)

        tasks = [partial(end, player, runner) for (_, player), runner in self._runners.items()]
        self._runners.clear()
        self._stage.side_by_side(tasks, self._opening)


def _turn(size: int, cpu: int | None, player: Player, runner: Runner[Any]) -> None:
    player.turn(runner, size, cpu)
