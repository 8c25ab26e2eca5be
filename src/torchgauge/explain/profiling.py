"""Profiling one point: its variants' times, tables and explanations."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from torchgauge.explain import advising, findings
from torchgauge.explain.breakdown import Breakdown, Entry
from torchgauge.explain.captures import Captured, Turn
from torchgauge.explain.explaining import explain
from torchgauge.explain.pricing import Amount
from torchgauge.explain.profile_overhead import measure_overhead, overhead
from torchgauge.explain.profile_rounds import ProfileRounds, Recording
from torchgauge.explain.runs import Run
from torchgauge.explain.tables import Analysis, Pricing
from torchgauge.measure.measurements import Measured
from torchgauge.measure.points import measure_in_workers
from torchgauge.measure.results import point_results
from torchgauge.measure.stage import Progress
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.operators.classes import STEP_MARK
from torchgauge.records.atomic import write_atomically
from torchgauge.records.base import Failure, name_variant
from torchgauge.records.bench import CaseResult
from torchgauge.records.device import Device
from torchgauge.records.options import Options
from torchgauge.records.profile import ProfileOptions, ProfileResult
from torchgauge.traces.events import Kind
from torchgauge.traces.model import load
from torchgauge.traces.steps import Steps, find_steps
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import Case

LimitsOn = Callable[[str | None], Device | None]
"""The limits to hold rates against, given the accelerator that the step used."""

_LONGEST_STEM = 180
# Findings of `bench` about things that a profile does not show, or says in its own way.
_BENCH_ONLY = ("compile_cached", "random", "noisy", "page_faults")


def trace_paths(cases: list[Case], folder: Path) -> dict[int, Path]:
    """A file for each case, by its `id`: named by its labels, and distinct on any file system."""
    paths, taken = {}, set()
    for case in cases:
        labels = (f"{axis}={label}" for axis, label in (case.point | case.variant).items())
        stem = re.sub(r"[^\w.,=+-]+", "_", ",".join([case.workload, *labels]))
        stem = name = os.fsencode(stem)[:_LONGEST_STEM].decode(errors="ignore")
        for number in range(2, len(cases) + 2):
            if name.casefold() not in taken:
                break
            name = f"{stem}~{number}"
        taken.add(name.casefold())
        paths[id(case)] = folder / f"{name}.json"
    return paths


def profile_point(
    launcher: Launcher,
    cases: list[Case],
    options: Options,
    wanted: ProfileOptions,
    limits: LimitsOn = lambda _: None,
    traces: dict[int, Path] | None = None,
    progress: Progress = lambda _: None,
) -> list[ProfileResult]:
    launcher.preload(overhead.Meter)
    variants = [ResultMaker(case, limits, (traces or {}).get(id(case))) for case in cases]
    share = 0.5 if wanted.overhead else 1.0
    with WorkerStage(launcher, cases, options) as stage:
        rounds = ProfileRounds(stage, options, wanted, lambda at, case, each: variants[at].read(each, case))
        measured = measure_in_workers(stage, options, lambda done: progress(share * done), rounds.run)
    for each in measured:
        # Another answer still has a time to explain. The finding stays, and `bench` is the gate.
        each.check.mismatch = False
    timed = point_results(cases[0].workload, cases[0].point, [c.variant for c in cases], measured, options)

    baseline = variants[0]
    for index, variant in enumerate(variants):
        result = variant.join(measured[index], timed[index], timed[0], rounds.profiled[index])
        if result.profiled_step_us is not None:
            if launcher.job and launcher.job.ranks > 1 and result.distortion:
                result.findings.append(findings.first_rank_only(launcher.job.ranks, result.distortion))
            if not rounds.together:
                result.findings.append(findings.unpaired())
            if index and baseline.result.profiled_step_us is None:
                result.findings.append(findings.no_baseline_capture())
            elif index:
                before, after = baseline.side(measured[0], wanted), variant.side(measured[index], wanted)
                result.explanation = explain(before, after, result.verdict)
            result.findings += findings.about_result(result)
            variant.advise()
        if (
            wanted.overhead
            and result.step_us
            and result.status != "skipped"
            and (known := measured[index].pilot)
        ):
            result.overhead = measure_overhead(stage, cases[index], known, options, result)
            progress(share + (1 - share) * (index + 1) / len(cases))
    return [each.result for each in variants]


class ResultMaker:
    """Builds one case's result from its captures, as they arrive, and then from its unprofiled times."""

    def __init__(self, case: Case, limits: LimitsOn, keep: Path | None) -> None:
        self._case, self._limits, self._keep = case, limits, keep
        self._rounds: list[tuple[Breakdown, list[Turn]]] = []
        self._amounts: dict[Entry, Amount] = {}
        self.result = self._blank()

    def read(self, recording: Recording, measured: Measured) -> None:
        analysis = _analyse(recording)
        self._rounds.append((analysis.breakdown, recording.turns))
        if recording.number:
            return
        self._first = analysis, recording
        if self._keep:
            write_atomically(self._keep, recording.path.read_bytes())
            self.result.trace_file = self._keep.name
        assert measured.pilot
        facts, session = measured.pilot.facts, recording.session
        limits = self._limits(next(iter(facts.devices), None))
        prices = Pricing(session.declared_cost, session.argument_count, limits, facts.settings)
        factor = next((each.cost_factor for each in self._captures(measured)), 1.0)
        classes = recording.rehearsal.module_classes
        self._amounts = analysis.fill(self.result, recording.detail, prices, factor, classes)
        if not recording.rehearsal.tracks_modules:
            self.result.findings.append(findings.untracked_modules())
        elif analysis.breakdown.regions and any(each.kind == "module" for each in self.result.modules):
            self.result.findings.append(findings.compiled_modules())

    def join(
        self, measured: Measured, timed: CaseResult, baseline: CaseResult, profiled: Measured
    ) -> ProfileResult:
        """Add the unprofiled pass. A case that failed in either pass has no tables."""
        if timed.median_s is None or not profiled.running:
            self.result = self._blank()
        result = self.result
        result.status, result.failure = timed.status, timed.failure
        result.verdict, result.speedup, result.agreement = timed.verdict, timed.speedup, timed.agreement
        result.findings[:0] = [each for each in timed.findings if each.code not in _BENCH_ONLY]
        if timed.median_s is None:
            return result
        paired = timed.speedup and baseline.median_s and baseline.median_s / timed.speedup.value
        result.step_us = 1e6 * (paired or timed.median_s)
        if profiled.running:
            assert result.profiled_step_us
            result.distortion = result.profiled_step_us / result.step_us
            result.paired_distortion = self._captures(measured)[0].distortion
            return result
        result.status, result.failure = "failed" if profiled.failure else "skipped", profiled.failure
        if result.failure and result.failure.message != findings.EMPTY:
            result.failure.message = f"under the profiler, {result.failure.message}"
        result.findings.insert(0, findings.not_profiled(result.failure, profiled.skipped or ""))
        return result

    def advise(self) -> None:
        """Last of all, since it ranks the findings and needs the unprofiled time."""
        analysis, recording = self._first
        advising.advise(self.result, analysis, recording.inspection)

    def side(self, measured: Measured, wanted: ProfileOptions) -> Run:
        assert self.result.step_us and measured.pilot
        facts = measured.last_facts or measured.pilot.facts
        # Recording frames and allocations costs what no count of operators can correct.
        first = 1 if wanted.detail.stacks or wanted.detail.memory else 0
        return Run(
            name_variant(self._case.variant),
            self.result.step_us,
            self._captures(measured)[first:],
            self._amounts,
            compiled=facts.compile_requested,
            graph_breaks=facts.graph_breaks,
            page_faults=fmean(block.page_faults / block.calls for each in measured.rounds for block in each),
        )

    def _captures(self, measured: Measured) -> list[Captured]:
        return [
            Captured(breakdown, turns, np.array([block.seconds * 1e6 for block in blocks]))
            for (breakdown, turns), blocks in zip(self._rounds, measured.rounds, strict=False)
        ]

    def _blank(self) -> ProfileResult:
        case = self._case
        return ProfileResult(workload=case.workload, point=case.point, variant=case.variant, status="ok")


def some_steps(steps: Steps, places: Sequence[int]) -> Steps:
    columns = (steps.host_start_ns, steps.host_end_ns, steps.start_ns, steps.end_ns)
    names = [steps.names[at] for at in places]
    return Steps(steps.source, names, steps.thread, *(column[list(places)] for column in columns))


def _analyse(recording: Recording) -> Analysis:
    trace = load(recording.path, inputs=recording.detail.shapes)
    found = np.count_nonzero(trace.events.named(STEP_MARK) & trace.events.of_kind(Kind.ANNOTATION))
    marked = recording.kept[-1] + 1 if recording.kept else sum(turn.steps for turn in recording.turns)
    if trace.events.truncated or found < marked:
        raise WorkerError(Failure("exception", f"the trace is cut short, with {found} of {marked} steps"))
    steps = find_steps(trace, "ProfilerStep#" if recording.kept else None)
    if recording.kept:
        steps = some_steps(steps, [at for at in recording.kept if at < len(steps)])
    analysis = Analysis(trace, steps, recording.rehearsal.costs)
    if analysis.is_empty:
        raise WorkerError(Failure("exception", findings.EMPTY))
    return analysis
