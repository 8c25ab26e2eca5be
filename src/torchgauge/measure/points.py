"""Measuring one point: all its variants, on one machine."""

from collections.abc import Callable
from functools import partial

from torchgauge.measure.checks import outputs
from torchgauge.measure.checks.checking import Checker
from torchgauge.measure.measurements import Measured
from torchgauge.measure.results import point_results
from torchgauge.measure.rounds import time_rounds
from torchgauge.measure.stage import Progress, Stage, ending, recording_faults, width
from torchgauge.measure.warmup import pilot
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.bench import CaseResult
from torchgauge.records.findings import Code
from torchgauge.records.options import Options
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import Case

Timing = Callable[[list[Measured], Progress], None]


def measure(
    stage: Stage,
    count: int,
    options: Options,
    progress: Progress = lambda _: None,
    timing: Timing | None = None,
) -> list[Measured]:
    """Warm up, time and check `count` variants, of which the first is the baseline.

    `timing` replaces `bench`'s rounds, and leaves out what only `bench` reports.
    """
    cases = [Measured() for _ in range(count)]
    for index, case in enumerate(cases):
        with recording_faults(case):
            case.pilot = pilot(stage, index, options)
        progress(0.25 * (index + 1) / count)
    (timing or (lambda cases, report: time_rounds(stage, cases, options, report)))(
        cases, lambda done: progress(0.25 + 0.7 * done)
    )

    running = {index: case.pilot for index, case in enumerate(cases) if case.running and case.pilot}
    checker = Checker(stage, cases, options)
    unmetered = [
        index for index in running if cases[index].peak_bytes is None and stage.restarts and not timing
    ]
    tasks: list[Callable[[], object]] = [*checker.first_runs()]
    tasks += [partial(_meter, stage, index, cases[index]) for index in unmetered]
    stage.side_by_side(tasks, width(stage, [*running.values()]))
    for index, known in running.items():
        case = cases[index]
        if index and cases[0].running:
            case.check = checker.check(index)
        weak = outputs.weak_evidence([*known.snapshots, *filter(None, [case.last_snapshot])])
        case.check.findings += [
            each for each in weak if each.code != Code.NO_OUTPUT or not checker.trains(index)
        ]
        if not timing and not case.check.mismatch:
            case.fingerprint = checker.fingerprint(index)
        if index in unmetered and case.peak_bytes is None and (reason := _meter(stage, index, case)):
            advice = "On the CPU it is read through torch's profiler, which the step must leave alone."
            case.check.findings.append(
                Code.NO_PEAK_MEMORY.info(f"Peak memory could not be measured: {reason}", advice)
            )
    return cases


def measure_in_workers(
    stage: WorkerStage, options: Options, progress: Progress, timing: Timing | None = None
) -> list[Measured]:
    measured = measure(stage, len(stage.cases), options, progress, timing)
    for index, case in enumerate(measured):
        case.failure = case.failure and stage.located(index, case.failure)
    return measured


def measure_point(
    launcher: Launcher, cases: list[Case], options: Options, progress: Progress = lambda _: None
) -> list[CaseResult]:
    with WorkerStage(launcher, cases, options) as stage:
        measured = measure_in_workers(stage, options, progress)
    return point_results(
        cases[0].workload, cases[0].point, [case.variant for case in cases], measured, options
    )


def metered_peak(stage: Stage, index: int, case: Measured) -> int | None:
    assert case.pilot
    with ending(stage.open_meter(index, bool(case.pilot.facts.devices))) as meter:
        for _ in range(min(case.pilot.warmup_calls, 3)):
            meter.warm()
        return meter.measure()


def _meter(stage: Stage, index: int, case: Measured) -> str | None:
    """Fill in the peak, or say why not."""
    with recording_faults(outcome := Measured()):
        case.peak_bytes = metered_peak(stage, index, case)
    if case.peak_bytes is not None:
        return None
    return outcome.failure.message if outcome.failure else outcome.skipped or "no allocation was recorded"
