"""Measuring one point: all its variants, on one machine."""

import random
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from torchgauge.measure.checks import outputs
from torchgauge.measure.checks.checking import Checker
from torchgauge.measure.checks.witnessed import Conditions
from torchgauge.measure.measurements import Measured, Pilot
from torchgauge.measure.results import point_results
from torchgauge.measure.rounds import Rounds
from torchgauge.measure.stage import Runner, Stage, finish, recording_faults
from torchgauge.measure.warmup import pilot
from torchgauge.records.bench import CaseResult, Options
from torchgauge.records.findings import Code
from torchgauge.workers import load
from torchgauge.workers.handle import Worker, WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

Progress = Callable[[float], None]


def measure(
    stage: Stage,
    count: int,
    options: Options,
    progress: Progress,
    timing: Callable[[list[Measured], Progress], None] | None = None,
) -> list[Measured]:
    """Warm up, time and check `count` variants. The first is the baseline. `timing` replaces the rounds."""
    cases = [Measured() for _ in range(count)]
    for index, case in enumerate(cases):
        with recording_faults(case):
            case.pilot = pilot(stage, index, options)
        progress(0.25 * (index + 1) / count)
    keeps_answers = timing is None
    timing = timing or (lambda cases, report: Rounds(stage, cases, options, random.Random()).run(report))
    timing(cases, lambda done: progress(0.25 + 0.7 * done))
    checker = Checker(stage, cases, options)
    for index, case in enumerate(cases):
        if case.running and case.pilot:
            if index and cases[0].running:
                case.check = checker.check(index)
            weak = outputs.weak_evidence([*case.pilot.snapshots, *filter(None, [case.last_snapshot])])
            case.check.findings += [
                each for each in weak if each.code != Code.NO_OUTPUT or not checker.trains(index)
            ]
    for index, case in enumerate(cases):
        if keeps_answers and case.running and not case.check.mismatch:
            case.fingerprint = checker.fingerprint(index)
    return cases


def measure_point(
    launcher: Launcher, cases: list[Case], options: Options, progress: Progress = lambda _: None
) -> list[CaseResult]:
    stage = WorkerStage(launcher, cases, options)
    try:
        measured = measure(stage, len(cases), options, progress)
    finally:
        shutil.rmtree(stage.folder, ignore_errors=True)
    for index, each in enumerate(measured):
        if each.running and each.pilot:
            try:
                each.peak_bytes = stage.peak_bytes(index, each.pilot)
            except (WorkerError, Skip) as error:
                reason = error.failure.message if isinstance(error, WorkerError) else str(error)
                advice = "On the CPU it is read through torch's profiler, which the step must leave alone."
                message = f"Peak memory could not be measured: {reason}"
                each.check.findings.append(Code.NO_PEAK_MEMORY.info(message, advice))
    variants = [case.variant for case in cases]
    return point_results(cases[0].workload, cases[0].point, variants, measured, options)


class WorkerStage:
    """The stage on which every variant has a process of its own."""

    restarts = True
    clock = staticmethod(time.monotonic)
    others_cpu_s = staticmethod(load.others_cpu_s)

    def __init__(self, launcher: Launcher, cases: list[Case], options: Options) -> None:
        launcher.preload(
            [
                "torchgauge.measure.peak_memory",
                "torchgauge.measure.reference",
                "torchgauge.measure.checks.witness",
            ]
        )
        self._launcher, self._cases, self._options = launcher, cases, options
        self.folder = tempfile.mkdtemp(dir=launcher.scratch)

    def open(self, variant: int, untouched: bool = False) -> Worker:
        options, case = self._options, self._cases[variant]
        return self.host(
            "measure.timing:open_timer",
            case,
            options.device,
            options.cold,
            untouched or options.fresh_allocator,
        )

    def open_witness(
        self, variant: int, conditions: Conditions, trains: bool, compiled_draws: bool
    ) -> Worker:
        case, device = self._cases[variant], self._options.device
        return self.host(
            "measure.checks.witness:open_witness", case, device, conditions, trains, compiled_draws
        )

    def open_reference(self) -> Worker | None:
        with suppress(WorkerError):
            worker = self.host("measure.reference:Reference", self._options.device)
            worker.ask("times")
            worker.suspend()
            return worker
        return None

    def learn_from(self, runner: Runner) -> None:
        assert isinstance(runner, Worker)
        self._launcher.learn_imports(runner)

    def available_bytes(self) -> float:
        return min(psutil.virtual_memory().available, _cgroup_headroom())

    def peak_bytes(self, variant: int, known: Pilot) -> int | None:
        on_accelerator = bool(known.facts.devices)
        with self.host(
            "measure.peak_memory:PeakMeter", self._cases[variant], self._options.device, on_accelerator
        ) as worker:
            for _ in range(min(known.warmup_calls, 3)):
                worker.ask("warm")
            peak = worker.ask("measure")
            finish(worker)
        return peak

    def host(self, factory: str, *arguments: Any) -> Worker:
        worker = self._launcher.worker()
        try:
            worker.host(f"torchgauge.{factory}", *arguments)
        except Exception:
            worker.close()
            raise
        return worker


def _cgroup_headroom() -> float:
    """What a container or a batch scheduler still allows us, which the machine's free memory overstates."""
    least, root = float("inf"), Path("/sys/fs/cgroup")
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            top, limit, used = (root, "memory.max", "anon")
            if controllers:  # version 1
                top, limit, used = (root / controllers, "memory.limit_in_bytes", "total_rss")
            group = Path(path.lstrip("/"))
            for folder in (top / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError, KeyError):
                    counts = dict(each.split() for each in (folder / "memory.stat").read_text().splitlines())
                    least = min(least, int((folder / limit).read_text()) - int(counts[used]))
    return least
