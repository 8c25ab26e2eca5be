"""Profiling one point: its variants' times, tables and explanations."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchgauge.launch.launcher import Launcher
from torchgauge.launch.points import Progress, WorkerStage, measure
from torchgauge.launch.profile_overhead import measure_overhead
from torchgauge.launch.profile_rounds import ProfileRounds, Recording
from torchgauge.launch.workers import WorkerError
from torchgauge.profiles import findings
from torchgauge.profiles.captures import Captured, Turn
from torchgauge.profiles.explaining import explain
from torchgauge.profiles.ledger import Entry, Ledger
from torchgauge.profiles.pricing import Amount
from torchgauge.profiles.sides import Side
from torchgauge.profiles.tables import Analysis, Pricing
from torchgauge.records.atomic import write_atomically
from torchgauge.records.base import Failure, name_variant
from torchgauge.records.bench import CaseResult, Options
from torchgauge.records.device import Device
from torchgauge.records.measurements import Measured
from torchgauge.records.profile import ProfileOptions, ProfileResult
from torchgauge.traces.model import load
from torchgauge.traces.steps import find_steps
from torchgauge.verdicts.results import point_results
from torchgauge.workloads.sources import Case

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


@dataclass
class _Read:
    """What has been read of one variant's captures."""

    result: ProfileResult
    rounds: list[tuple[Ledger, list[Turn]]] = field(default_factory=list)
    amounts: dict[Entry, Amount] = field(default_factory=dict)


def profile_point(
    launcher: Launcher,
    cases: list[Case],
    options: Options,
    wanted: ProfileOptions,
    limits: Device | None = None,
    traces: dict[int, Path] | None = None,
    progress: Progress = lambda _: None,
) -> list[ProfileResult]:
    launcher.preload(["torchgauge.runtime.profiling.overhead"])
    stage = WorkerStage(launcher, cases, options)
    reads = [
        _Read(ProfileResult(workload=c.workload, point=c.point, variant=c.variant, status="ok"))
        for c in cases
    ]
    measured: list[Measured] = []

    def read(index: int, recording: Recording) -> None:
        keep = (traces or {}).get(id(cases[index]))
        _read(recording, reads[index], measured[index], limits, keep)

    def timing(piloted: list[Measured], report: Progress) -> None:
        measured.extend(piloted)
        rounds.run(piloted, report)

    rounds = ProfileRounds(stage, cases, options, wanted, read)
    share = 0.5 if wanted.overhead else 1.0
    try:
        measure(stage, len(cases), options, lambda done: progress(share * done), timing)
    finally:
        shutil.rmtree(stage.folder, ignore_errors=True)
    timed = point_results(cases[0].workload, cases[0].point, [c.variant for c in cases], measured, options)
    results = [each.result for each in reads]
    for index, result in enumerate(results):
        results[index] = result = _with_times(result, timed[index], timed[0], rounds.profiled[index])
        if result.profiled_step_us is not None:
            result.distortion = _captures(reads[index], measured[index])[0].distortion
            if not rounds.together:
                result.findings.append(findings.unpaired())
            if index and result.speedup:
                _add_explanation(result, results[0], lambda at: (reads[at], measured[at]), index, wanted)
            result.findings += findings.about_result(result)
        pilot = measured[index].pilot
        if wanted.overhead and pilot and measured[index].running and result.status != "skipped":
            result.overhead = measure_overhead(stage, cases[index], pilot, options, result)
            progress(share + (1 - share) * (index + 1) / len(cases))
    return results


def _read(
    recording: Recording, read: _Read, measured: Measured, limits: Device | None, keep: Path | None
) -> None:
    trace = load(recording.path, inputs=recording.detail.shapes)
    steps = find_steps(trace, "ProfilerStep#") if trace.events.named("ProfilerStep#").any() else None
    analysis = Analysis(trace, steps, recording.rehearsal.costs) if steps else None
    if analysis is None or analysis.is_empty:
        raise WorkerError(Failure("exception", findings.EMPTY))
    marked = sum(turn.steps for turn in recording.turns)
    if trace.events.truncated or analysis.steps not in (marked, marked - 1):
        raise WorkerError(Failure("exception", f"the trace has only {analysis.steps} of {marked} steps"))
    if analysis.steps < marked:
        raise WorkerError(Failure("exception", "the step runs operators in some calls and none in others"))
    read.rounds.append((analysis.ledger, recording.turns))
    if recording.number:
        return
    if keep:
        write_atomically(keep, recording.path.read_bytes())
        read.result.trace_file = keep.name
    assert measured.pilot
    settings = measured.pilot.facts.settings
    prices = Pricing(lambda call: recording.worker.ask("declared_cost", call), limits, settings)
    captures = _captures(read, measured)
    read.amounts = analysis.fill(
        read.result, recording.detail, prices, captures[0].cost_factor if captures else 1
    )
    if not recording.rehearsal.tracks_modules:
        read.result.findings.append(findings.untracked_modules())
    elif analysis.ledger.regions and any(each.kind == "module" for each in read.result.modules):
        read.result.findings.append(findings.compiled_modules())


def _captures(read: _Read, measured: Measured) -> list[Captured]:
    return [
        Captured(ledger, turns, np.array([block.seconds * 1e6 for block in blocks]))
        for (ledger, turns), blocks in zip(read.rounds, measured.rounds, strict=False)
        if len(blocks) == len(turns)
    ]


def _with_times(
    result: ProfileResult, timed: CaseResult, baseline: CaseResult, profiled: Measured
) -> ProfileResult:
    """Join the tables to the unprofiled pass. A case that failed in either has no tables."""
    if timed.median_s is None or not profiled.running:
        result = ProfileResult(
            workload=result.workload, point=result.point, variant=result.variant, status="ok"
        )
    result.status, result.failure = timed.status, timed.failure
    result.verdict, result.speedup = timed.verdict, timed.speedup
    result.findings[:0] = [each for each in timed.findings if each.code not in _BENCH_ONLY]
    if timed.median_s is None:
        return result
    paired = timed.speedup and baseline.median_s and baseline.median_s / timed.speedup.value
    result.step_us = 1e6 * (paired or timed.median_s)
    if profiled.running:
        return result
    if failure := profiled.failure:
        if failure.message != findings.EMPTY:
            failure.message = f"under the profiler, {failure.message}"
        result.failure = failure
    result.findings.insert(0, findings.not_profiled(failure, profiled.skipped or ""))
    if result.status == "ok":
        result.status = "failed" if failure else "skipped"
    return result


def _add_explanation(
    result: ProfileResult,
    baseline: ProfileResult,
    evidence: Callable[[int], tuple[_Read, Measured]],
    index: int,
    wanted: ProfileOptions,
) -> None:
    if baseline.profiled_step_us is None:
        result.findings.append(findings.no_baseline_capture())
        return
    # Recording frames and allocations costs what no count of operators can correct.
    first = 1 if wanted.detail.stacks or wanted.detail.memory else 0

    def side(of: ProfileResult, read: _Read, measured: Measured) -> Side:
        assert of.step_us and measured.pilot
        facts = measured.last_facts or measured.pilot.facts
        faults = [block.page_faults / block.calls for blocks in measured.rounds for block in blocks]
        return Side(
            name_variant(of.variant),
            of.step_us,
            _captures(read, measured)[first:],
            read.amounts,
            compiled=facts.compile_requested,
            graph_breaks=facts.graph_breaks,
            page_faults=float(np.mean(faults)),
        )

    result.explanation = explain(side(baseline, *evidence(0)), side(result, *evidence(index)), result.verdict)
