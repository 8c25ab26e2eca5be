"""Measuring what each profiler option costs on one case, in several processes."""

import random
from typing import TYPE_CHECKING

from torchgauge.explain.overhead import OPTIONS, Trial, option_cost
from torchgauge.measure.measurements import Measured, Pilot
from torchgauge.measure.stage import finish, recording_faults, release
from torchgauge.measure.warmup import warm_up
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.options import Options
from torchgauge.records.profile import OptionCost, ProfileResult
from torchgauge.workers import remote
from torchgauge.workloads.sources import Case

if TYPE_CHECKING:
    from torchgauge.explain.recording import overhead
else:
    overhead = remote.module("torchgauge.explain.recording.overhead")

_PROCESSES, _TRIALS, _SLOW_STEP_S = 5, 3, 0.2
_BLOCK_S, _MOST_EVENTS = 0.005, 1000


def measure_overhead(
    stage: WorkerStage, case: Case, pilot: Pilot, options: Options, result: ProfileResult
) -> list[OptionCost]:
    """An option that crashes or raises is a row that says so, and the others carry on in a new process."""
    calls = max(1, min(round(_BLOCK_S / pilot.wall_s), int(_MOST_EVENTS / max(result.events, 1))))
    repeats = _TRIALS if pilot.wall_s < _SLOW_STEP_S else 1
    outcomes = {option: Measured() for option in OPTIONS}
    trials: dict[str, list[list[Trial]]] = {option: [] for option in OPTIONS}
    for _ in range(options.rounds or _PROCESSES):
        worker = None
        for option in random.sample(list(OPTIONS), len(OPTIONS)):
            if not (outcome := outcomes[option]).running:
                continue
            with recording_faults(outcome):
                if worker is None:
                    worker = stage.launcher.host(overhead.Meter, case, options.device)
                    warm_up(worker.remote, pilot, options)
                worker.remote.prepare(option)
                trials[option].append([worker.remote.trial(option, calls, n == 0) for n in range(repeats)])
            if outcome.failure and worker:
                release(worker)
                worker = None
        if worker:
            with recording_faults(Measured()):  # every trial is in, so a fault in cleaning up loses nothing
                finish(worker)
    return [_row(option, outcomes[option], trials[option], result.operator_calls) for option in OPTIONS]


def _row(option: str, outcome: Measured, trials: list[list[Trial]], operator_calls: float) -> OptionCost:
    if outcome.failure:
        return OptionCost(option=option, status="failed", reason=outcome.failure.message)
    if outcome.skipped is not None:
        return OptionCost(option=option, status="skipped", reason=outcome.skipped)
    return option_cost(option, trials, operator_calls)
