"""A point's raw measurements as results."""

import math
from statistics import fmean, stdev

from torchgauge.measure import course, findings, stats
from torchgauge.measure.measurements import Measured
from torchgauge.records.base import Labels
from torchgauge.records.bench import CaseResult, Interval
from torchgauge.records.findings import Code, Finding
from torchgauge.records.options import Options


def point_results(
    workload: str, point: Labels, variants: list[Labels], cases: list[Measured], options: Options
) -> list[CaseResult]:
    """The first case is the baseline."""
    results = [CaseResult(workload=workload, point=point, variant=each, status="ok") for each in variants]
    for result, case in zip(results, cases, strict=True):
        _summarise(result, case, options)
        result.findings += course.about_script(case, cases[0])
    baseline = results[0]
    if baseline.status == "ok":
        baseline.verdict, baseline.speedup = "baseline", Interval(1.0, 1.0, 1.0)
        baseline.findings += [*findings.about_load(cases[0]), *findings.about_gpu(cases[0])]
    rivals = [pair for pair in zip(results[1:], cases[1:], strict=True) if pair[0].status == "ok"]
    margin = options.margin_percent / 100
    for result, case in rivals:
        if baseline.status != "ok":
            result.findings.append(findings.no_baseline())
            continue
        assert case.pilot and cases[0].pilot
        result.speedup = speedup_of(case, cases[0], len(rivals))
        result.verdict = stats.verdict(result.speedup, margin)
        result.break_even_calls = _break_even(baseline, result)
        result.findings += findings.about_verdict(result, margin, on_device=bool(case.pilot.facts.devices))
        result.findings += findings.about_settings(case.pilot.facts, cases[0].pilot.facts)
        if result.break_even_calls and case.pilot.facts.compile_cache_hits:
            result.findings.append(_cached_compilation())
    return results


def speedup_of(case: Measured, baseline: Measured, rivals: int) -> Interval:
    return stats.speedup(baseline.samples_s, case.samples_s, rivals / case.risk_share)


def _summarise(result: CaseResult, case: Measured, options: Options) -> None:
    if case.failure:
        result.status, result.failure, result.findings = "failed", case.failure, [case.failure.finding()]
        return
    if case.skipped is not None:
        result.status, result.findings = "skipped", [findings.skipped(case.skipped)]
        return
    assert case.pilot
    facts, blocks = case.pilot.facts, [block for process in case.rounds for block in process]
    result.status = "mismatch" if case.check.mismatch else "ok"
    result.samples_s = case.samples_s
    time = stats.time_interval(result.samples_s)
    result.median_s, result.low_s, result.high_s = time.value, time.low, time.high
    result.mean_s = fmean(block.seconds for block in blocks)
    result.stdev_s = stdev(block.seconds for block in blocks)
    result.calls_per_sample = blocks[0].calls
    result.first_call_s = case.pilot.first_call_s
    result.page_faults_per_call = fmean(block.page_faults / block.calls for block in blocks)
    result.peak_bytes, result.process_bytes = case.peak_bytes, facts.process_bytes
    result.items, result.items_per_s = facts.items, facts.items / time.value if facts.items else None
    result.differs, result.notes, result.settings = facts.differs, facts.notes, facts.settings
    result.output_error, result.agreement = case.check.error, case.check.agreement
    result.fingerprint = case.fingerprint
    if len(case.reference_s) == len(case.rounds):
        result.reference_s = {name: [each[name] for each in case.reference_s] for name in case.reference_s[0]}

    later = case.last_facts
    compiled = later if later and later.fallbacks else facts
    result.findings = [
        *case.check.findings,
        *findings.about_compilation(compiled, sum(block.compiles for block in blocks)),
        *findings.about_steadiness(case, result),
        *findings.about_page_faults(case, result),
        *findings.about_device(facts, options.device),
    ]
    if case.pilot.snapshots[-1].draws and all(each.code != Code.RANDOM for each in result.findings):
        result.findings.append(findings.random_step())
    if case.alternated:
        result.findings.append(findings.alternated())


def _break_even(baseline: CaseResult, result: CaseResult) -> int | None:
    """The number of calls after which a faster variant has made up for its slower first call."""
    if result.verdict != "faster":
        return None
    assert baseline.median_s and baseline.first_call_s and result.first_call_s and result.speedup
    saved_s = baseline.median_s * (1 - 1 / result.speedup.value)
    behind_s = result.first_call_s - baseline.first_call_s
    return 1 + math.ceil(behind_s / saved_s) if behind_s > 0 else None


def _cached_compilation() -> Finding:
    message = "The first call used Inductor's cache on disk. With an empty cache it takes longer to repay."
    return Code.COMPILE_CACHED.info(message, "Set TORCHINDUCTOR_CACHE_DIR to an empty folder to see.")
