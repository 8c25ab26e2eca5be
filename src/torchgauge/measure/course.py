"""Spending a script's steps, of which there are only so many.

Its pilot runs on until it has shown that there are enough, or has ended. No later process goes further. All
variants make the same steps, so that a turn compares them on the same batches.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torchgauge.measure.measurements import Measured, Pilot, TimedBlock
from torchgauge.measure.stage import Runner
from torchgauge.records.findings import Finding
from torchgauge.records.options import Options
from torchgauge.workers import remote
from torchgauge.workers.handle import OutOfSteps, Worker
from torchgauge.workloads.scripts.facts import Reach, ScriptFacts, short_script

if TYPE_CHECKING:
    from torchgauge.workloads.scripts import running
else:
    running = remote.module("torchgauge.workloads.scripts.running")

FEWEST_STEPS = 5
_SCOUTING_S, _REQUEST_S, _LOADER_BLOCK_S, _LONG_STEP_S = 1.0, 0.25, 0.1, 0.1
# Periods of a loader's workers: in a timed block; that catching up mostly takes; and in a process.
_TIMED_PERIODS, _CATCHING_UP_PERIODS, _PERIODS = 2, 2, 18
_LAST_STEPS, _LAST_STEPS_ON_DEVICE, _FEW_TIMED = 1, 4, 10


class Stepping(Protocol):
    def block(self, calls: int) -> TimedBlock: ...


def scout(timer: Stepping, script: ScriptFacts, made: int, start_s: float, options: Options) -> Reach:
    """Go on from the pilot's `made` steps, for as long as a process will be timed."""
    seconds = max(_SCOUTING_S, options.budget_s or 0.0, start_s / 2)
    steps, spent_s, size = 0, 0.0, script.period
    try:
        while spent_s < seconds or steps < max(_PERIODS * script.workers, FEWEST_STEPS):
            spent_s += size * timer.block(size).wall_s
            steps += size
            size = min(steps, math.ceil(_REQUEST_S * steps / spent_s / script.period) * script.period)
    except OutOfSteps as ending:
        return Reach(ending.steps, True, spent_s / steps if steps else None)
    return Reach(made + steps, False, spent_s / steps)


class Course:
    """What each process of these scripts does: `warm` steps, and then turns of `lead_in` and `calls` steps.

    `reserved` steps are left for the caller.
    """

    def __init__(self, pilots: Sequence[Pilot], options: Options, block_s: float, reserved: int) -> None:
        reaches = [each.reach for each in pilots if each.reach]
        self._wall_s = max(each.wall_s for each in pilots)
        workers = [each.facts.script.workers for each in pilots if each.facts.script]
        # Workers deliver in turn, so only whole rounds of them show the rate.
        self._workers, self.period = (
            max(workers),
            min(math.lcm(*filter(None, workers)), 2 * max(workers)) or 1,
        )
        on_device = any(each.facts.devices for each in pilots)
        most = min(each.steps for each in reaches)
        steps = max(most - 1 - reserved - (_LAST_STEPS_ON_DEVICE if on_device else _LAST_STEPS), 2)
        wanted = max(*(each.warmup_calls for each in pilots), (options.warmup_s or 0.0) / self._wall_s)
        self.warm = max(min(math.ceil(wanted), steps // 2), 1)
        self._spare = steps - self.warm
        calls = max(round(block_s / self._wall_s), 1)
        if self._workers:
            periods = max(_TIMED_PERIODS, math.ceil(_LOADER_BLOCK_S / self._wall_s / self.period))
            calls = self.period * min(periods, max(self._spare // (3 * self.period), 1))
        self.calls = max(min(calls, self._spare if self._workers else self._spare // 3), 1)
        # A turn begins with cold caches, which a long step hardly notices.
        self.lead_in = int(self._wall_s < _LONG_STEP_S and self._spare >= 3 * (self.calls + 1))

    def cut(self, turns: list[int], calls: int) -> list[int]:
        """Those of the turns that there are steps for, where a turn of size n has n times `calls`."""
        kept: list[int] = []
        catching_up = _CATCHING_UP_PERIODS * self._workers
        for size in turns:
            if kept and size * calls + self.lead_in + catching_up * (len(kept) + 1) > self._spare:
                break
            kept.append(max(min(size, (self._spare - self.lead_in) // calls), 1))
            self._spare -= kept[-1] * calls + self.lead_in
        return kept

    def warm_up(self, timer: Stepping) -> None:
        timer.block(1)
        _run(timer, self.warm - 1, self._wall_s)

    def catch_up(self, runner: Runner[Any]) -> None:
        """Before a turn, use up what a loader's workers gained while the others had theirs."""
        if self._workers and isinstance(runner, Worker):
            runner.call(running.catch_up, self._spare)


def course_of(pilots: Sequence[Pilot], options: Options, block_s: float, reserved: int = 0) -> Course | None:
    return Course(pilots, options, block_s, reserved) if pilots[0].reach else None


def about_script(case: Measured, baseline: Measured) -> Iterator[Finding]:
    if not (
        case.pilot and (script := case.pilot.facts.script) and (reach := case.pilot.reach) and case.rounds
    ):
        return
    theirs = baseline.pilot and baseline.pilot.facts.script
    if case is baseline or not theirs or theirs.rule != script.rule:
        yield script.finding()
    timed = sum(block.calls for block in case.rounds[0])
    if reach.ended and (timed < _FEW_TIMED or reach.steps < _PERIODS * script.workers):
        loader = ", and its loader may have got ahead between turns" * bool(script.workers)
        yield short_script(reach.steps, f"each process was timed for only {timed}{loader}")


def _run(timer: Stepping, steps: int, wall_s: float) -> None:
    """Each request stays short of any timeout."""
    size = max(1, int(_REQUEST_S / wall_s))
    for made in range(0, steps, size):
        timer.block(min(size, steps - made))
