"""Timing a point's variants: in turns, in random order, in processes that are replaced every round."""

import math
import random
import sys
from collections.abc import Callable

import psutil

from torchgauge.measure.measurements import Load, Measured, Pilot
from torchgauge.measure.stage import Runner, Stage, finish, recording_faults, recording_load, release
from torchgauge.measure.warmup import BLOCK_S, warm_up
from torchgauge.records.bench import Options
from torchgauge.workers.load import usable_cpus

_BUDGET_S = 1.3
_ROUNDS, _FEWEST_ROUNDS, _SLOW_STEP_ROUNDS = 10, 6, 3
_LONGEST_BLOCK_S = 0.05
_LEAD_IN_S = 0.002


class Rounds:
    """Fills in the `rounds` of every case that is still running.

    How much to measure is decided from costs alone. Stopping once a result looked significant would
    inflate false alarms.
    """

    def __init__(self, stage: Stage, cases: list[Measured], options: Options, chance: random.Random) -> None:
        self._stage, self._cases, self._options, self._chance = stage, cases, options, chance
        self._pilots: dict[int, Pilot] = {i: c.pilot for i, c in enumerate(cases) if c.running and c.pilot}
        self._slowest_s = max((each.wall_s for each in self._pilots.values()), default=0.0)
        self._runners: dict[int, Runner] = {}
        self._reference: Runner | None = None
        self._starting_s = 0.0
        self._load = Load(len(usable_cpus()))

    def run(self, progress: Callable[[float], None]) -> None:
        alternate = self._options.alternate or not self._fit_together()
        self._run(alternate, progress)
        starved = [c for c in map(self._cases.__getitem__, self._pilots) if _out_of_memory(c)]
        if starved and not alternate and len(self._pilots) > 1:
            # Each of these ran alone in its pilot, so it was the company that did not fit.
            for case in starved:
                case.failure = None
            self._run(True, progress)

    def _fit_together(self) -> bool:
        facts = [each.facts for each in self._pilots.values()]
        needed = sum(each.process_bytes for each in facts)
        fits = needed < 0.85 * self._stage.available_bytes() and sum(f.device_share for f in facts) < 0.85
        return fits or len(facts) < 2 or not self._stage.restarts

    def _run(self, alternate: bool, progress: Callable[[float], None]) -> None:
        for index in self._pilots:
            case = self._cases[index]
            case.rounds, case.reference_s, case.alternated, case.load = [], [], alternate, self._load
        if not self._running():
            return
        self._reference = None if alternate else self._stage.open_reference()
        budget_s = (self._options.budget_s or _BUDGET_S) * len(self._pilots)
        rounds = self._options.rounds or (_ROUNDS if self._slowest_s < 5 else _SLOW_STEP_ROUNDS)
        turns, done = self._turns(budget_s / rounds), 0
        while done < rounds and (running := self._running()):
            self._chance.shuffle(running)
            self._starting_s = 0.0
            for group in [[index] for index in running] if alternate else [running]:
                self._round(group, turns, last=done == rounds - 1)
            done += 1
            if done == 1:
                if not self._options.rounds:  # where processes are dear, use fewer
                    affordable = math.floor(3 * budget_s / max(self._starting_s, 1e-9))
                    rounds = min(rounds, max(affordable, _FEWEST_ROUNDS))
                # Unless told otherwise, time for at least half as long as it took to get ready.
                least_s = 0.0 if self._options.budget_s else self._starting_s / 2
                turns = self._turns(max(budget_s / rounds, least_s))
            progress(done / rounds)
        if self._reference:
            self._reference.close()

    def _round(self, group: list[int], turns: int, last: bool) -> None:
        began = self._stage.clock()
        for index in group:
            with recording_faults(self._cases[index]):
                self._runners[index] = runner = self._stage.open(index)
                if self._stage.restarts and not self._cases[index].first_snapshot:
                    self._cases[index].first_snapshot = runner.ask("snapshot", self._stage.folder)
                warm_up(runner, self._pilots[index], self._options)
                runner.suspend()
                self._cases[index].rounds.append([])
        self._starting_s += self._stage.clock() - began

        references, cpu = [], current_cpu()
        with recording_load(self._stage, self._load):
            for _ in range(turns):
                playing = self._drop_failed()
                self._chance.shuffle(playing)
                for index in playing:
                    with recording_faults(self._cases[index]):
                        block = self._runners[index].ask("block", *self._block(index), cpu)
                        self._runners[index].suspend()
                        self._cases[index].rounds[-1].append(block)
                if self._reference:
                    with recording_faults(Measured()):  # without it, only comparisons between runs suffer
                        references.append(self._reference.ask("times", cpu))
                        self._reference.suspend()

        for index in self._drop_failed():
            case = self._cases[index]
            if len(references) == turns:
                case.reference_s.append({name: [each[name] for each in references] for name in references[0]})
            with recording_faults(case):
                if last:
                    case.last_snapshot = self._runners[index].ask("snapshot", self._stage.folder)
                    case.last_facts = self._runners[index].ask("facts")
                finish(self._runners.pop(index))
        self._drop_failed()

    def _running(self) -> list[int]:
        return [index for index in self._pilots if self._cases[index].running]

    def _drop_failed(self) -> list[int]:
        for index in [index for index in self._runners if not self._cases[index].running]:
            release(self._runners.pop(index))
        return list(self._runners)

    def _block(self, index: int) -> tuple[int, int]:
        """Timed calls, and the untimed ones before them. A long step hardly notices a cold start."""
        wall_s = self._pilots[index].wall_s
        calls = max(1, round(min(max(BLOCK_S, self._slowest_s), _LONGEST_BLOCK_S) / wall_s))
        return calls, max(1, round(_LEAD_IN_S / wall_s)) if wall_s < 2 * _LONGEST_BLOCK_S else 0

    def _turns(self, seconds: float) -> int:
        turn_s = sum(sum(self._block(index)) * each.wall_s for index, each in self._pilots.items())
        return max(round(seconds / turn_s), 3 if self._slowest_s < 0.5 else 1)


def current_cpu() -> int | None:
    """A CPU that will be free while we wait for a worker."""
    return psutil.Process().cpu_num() if sys.platform == "linux" else None


def _out_of_memory(case: Measured) -> bool:
    return case.failure is not None and case.failure.cause == "out_of_memory"
