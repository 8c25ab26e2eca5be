"""Reasons to doubt a timing: code that did not run as labelled, and conditions that blur a verdict."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchgauge import units
from torchgauge.measure import stats
from torchgauge.measure.measurements import Measured, StepFacts, kernel_share
from torchgauge.records.bench import CaseResult
from torchgauge.records.findings import Code, Finding

_DRIFT = 1.1
_UNEVEN = 1.25
_FAULT_SHARE = 0.1
_SLOWEST_FAULT_S = 5e-6
_CROWDING_CPUS, _BUSY_GPU, _THROTTLED = 0.3, 0.1, 0.2
_SHORTEST_LOAD_S = 1.0  # the kernel counts CPU time in ticks


def about_compilation(facts: StepFacts, compiles_while_timed: int) -> Iterator[Finding]:
    if facts.fallbacks or (facts.compile_requested and not facts.graphs):
        reason = " and ".join(facts.fallbacks) or "no graph was captured"
        message = f"Code that was meant to be compiled fell back to eager: {reason}."
        advice = "Run with TORCH_LOGS=recompiles,graph_breaks and --verbose, or compile with fullgraph=True."
        yield Code.EAGER_FALLBACK.warning(message, advice, {"graphs": facts.graphs})
    if breaks := facts.graph_breaks:
        message = f"Graph breaks left part of the compiled code eager: {'; '.join(breaks[:3])}."
        advice = "Compile with fullgraph=True to get the details of each break as an error."
        yield Code.GRAPH_BREAKS.warning(message, advice, {"reasons": breaks, "graphs": facts.graphs})
    if compiles_while_timed:
        message = "The step recompiled during timing, so some samples include compilation."
        advice = "Keep shapes and Python values fixed, compile with dynamic=True, or raise --warmup."
        yield Code.RECOMPILED.warning(message, advice)


def about_steadiness(measured: Measured, result: CaseResult) -> Iterator[Finding]:
    assert measured.pilot and result.median_s and result.mean_s
    change = stats.trend(result.samples_s)
    drifts = change is not None and (
        (change.low > 1 and change.value > _DRIFT) or (change.high < 1 and change.value < 1 / _DRIFT)
    )
    if drifts or not measured.pilot.levelled:
        message = "Times never levelled off during warm-up"
        if change and drifts:
            message += f": late calls in a process take {change.value:.2f} times as long as early ones"
        advice = "Raise --warmup or --max-warmup. If the step changes its own cost, give tg.Step a `reset`."
        evidence = {"late_over_early": change.value if change else None}
        yield Code.NEVER_LEVELLED.warning(f"{message}.", advice, evidence)
    if result.mean_s > _UNEVEN * result.median_s:
        message = (
            f"A few slow samples put the mean ({units.seconds(result.mean_s)}) well above the median "
            f"({units.seconds(result.median_s)}), which is what verdicts compare."
        )
        advice = (
            "If the step does periodic work, make one call cover a whole period. If not, it is the machine."
        )
        yield Code.UNEVEN.warning(message, advice, {"mean_s": result.mean_s})


def about_page_faults(measured: Measured, result: CaseResult) -> Iterator[Finding]:
    assert measured.pilot and result.mean_s
    pilot, faults = measured.pilot, result.page_faults_per_call or 0.0
    share = kernel_share([block for process in measured.rounds for block in process])
    evidence = {"per_call": faults, "per_call_in_fresh_process": pilot.page_faults}
    if _faults_matter(faults, share, result.mean_s):
        message = (
            f"{faults:,.0f} page faults a call, with {share:.0%} of the time in the kernel: "
            "part of this time is the allocator's and not the computation's."
        )
        advice = (
            "To see the rest alone, rerun with MALLOC_MMAP_THRESHOLD_=4000000000 "
            "MALLOC_TRIM_THRESHOLD_=4000000000 (glibc)."
        )
        yield Code.PAGE_FAULTS.info(message, advice, evidence)
    elif (
        _faults_matter(pilot.page_faults, pilot.kernel_share, pilot.step_s) and pilot.page_faults > 2 * faults
    ):
        message = (
            f"In a fresh process this took {pilot.page_faults:,.0f} page faults a call, with "
            f"{pilot.kernel_share:.0%} of the time in the kernel. It was timed with malloc as a "
            f"long-running program has it, and took {faults:,.0f}."
        )
        advice = "A short script may therefore be slower than this. --fresh-allocator times it that way."
        yield Code.PAGE_FAULTS.info(message, advice, evidence)


def _faults_matter(per_call: float, share_in_kernel: float, step_s: float) -> bool:
    # The kernel's time has other causes too, so it counts only where the faults could account for it.
    return share_in_kernel >= _FAULT_SHARE and per_call * _SLOWEST_FAULT_S >= _FAULT_SHARE * step_s


def about_verdict(result: CaseResult, margin: float, on_device: bool = False) -> Iterator[Finding]:
    speedup = result.speedup
    if speedup and result.verdict == "undecided" and speedup.high / speedup.low > (1 + margin) ** 2:
        message = (
            f"The machine was too noisy to decide: the speed-up lies between {speedup.low:#.4g} and "
            f"{speedup.high:#.4g}, and the margin for the same is {100 * margin:g}%."
        )
        last = "lock the GPU's clocks (nvidia-smi -lgc)" if on_device else "try --threads 1"
        advice = f"Raise --rounds and --budget, close other programs, or {last}."
        yield Code.NOISY.warning(message, advice, {"low": speedup.low, "high": speedup.high})


def about_load(measured: Measured) -> Iterator[Finding]:
    """Pairing cancels a slower machine, but not threads that wait for each other's turn on a core."""
    assert measured.pilot
    load, threads = measured.load, measured.pilot.facts.settings.get("threads")
    if load is None or load.seconds < _SHORTEST_LOAD_S or not isinstance(threads, int):
        return
    others = load.others_s / load.seconds
    threads = 1 if measured.pilot.facts.devices else threads  # one thread feeds a GPU
    if others - max(load.cpus - threads, 0) > _CROWDING_CPUS:
        message = (
            f"Other programs kept {others:.1f} of {load.cpus} CPUs busy, so the step had to wait for them. "
            "On an idle machine the times, and even the ranking, may differ."
        )
        advice = "Close the other programs" + (", or use fewer --threads." if threads > 1 else ".")
        yield Code.BUSY_MACHINE.warning(message, advice, {"others_cpus": others, "cpus": load.cpus})


def about_gpu(measured: Measured) -> Iterator[Finding]:
    if (load := measured.load) is None:
        return
    if load.others_on_gpu >= _BUSY_GPU:
        message = (
            f"Another program kept the GPU busy for {load.others_on_gpu:.0%} of the time, so the step had to "
            "share it. On an idle GPU the times, and even the ranking, may differ."
        )
        advice = "Find that program with nvidia-smi, or choose a free GPU with --device cuda:N."
        yield Code.BUSY_DEVICE.warning(message, advice, {"share": load.others_on_gpu})
    if load.throttled_share >= _THROTTLED:
        causes = " and ".join(load.throttled_by)
        message = (
            f"In {load.throttled_share:.0%} of the turns the GPU was throttled by {causes}, "
            f"to as little as {load.clock_share:.0%} of its clock. Steps that are bound by compute lose most."
        )
        advice = (
            "A long run may be throttled alike. For steady times, lock a lower clock with nvidia-smi -lgc."
        )
        yield Code.THROTTLED.warning(
            message, advice, {"share": load.throttled_share, "clock": load.clock_share}
        )


def about_settings(ours: StepFacts, baseline: StepFacts) -> Iterator[Finding]:
    if changed := {
        name: value for name, value in ours.settings.items() if baseline.settings.get(name) != value
    }:
        message = (
            f"Ran with other settings than the baseline: {', '.join(f'{k}={v}' for k, v in changed.items())}."
        )
        yield Code.SETTINGS_DIFFER.info(message, "Check that this is intended.", {"settings": changed})


def about_threads(baseline: CaseResult, stated: int) -> Iterator[Finding]:
    if (threads := baseline.settings.get("threads", stated)) != stated:
        message = f"The workload set its own number of threads, and ran with {threads} and not {stated}."
        advice = "Check that this is intended, or leave the choice to --threads."
        yield Code.SETTINGS_DIFFER.info(message, advice, {"settings": {"threads": threads}})


def about_device(facts: StepFacts, chosen: str) -> Iterator[Finding]:
    if chosen == "cpu" and facts.devices:
        message = (
            f"The workload put itself on {', '.join(facts.devices)}, which was synchronised and measured."
        )
        yield Code.OTHER_DEVICE.info(
            message,
            "Give setup a `device` parameter, to choose it with --device.",
            {"devices": facts.devices},
        )
    elif chosen != "cpu" and facts.device_idle:
        message = f"Nothing was allocated on {chosen}, so this is the time of the CPU."
        yield Code.DEVICE_UNUSED.warning(message, "Give setup a `device` parameter, and use it.")


def own_device(results: Sequence[Any]) -> str | None:
    """The accelerator that these cases put themselves on, if they did."""
    named = (
        each.evidence.get("devices", ())
        for result in results
        for each in result.findings
        if each.code == Code.OTHER_DEVICE
    )
    return next((name for names in named for name in names), None)


def random_step() -> Finding:
    message = "The step draws random numbers. They are made equal, or dropout's are left out, to check it."
    return Code.RANDOM.info(message, "The timed calls draw them as usual.")


def alternated() -> Finding:
    message = "The variants ran in alternating rounds, one in memory at a time, so intervals are wider."
    advice = "This happens when they do not fit in memory together. More --rounds narrow the intervals."
    return Code.ALTERNATING_ROUNDS.info(message, advice)


def no_baseline() -> Finding:
    message = "The baseline gave no result, so this variant is unchecked and has no verdict."
    return Code.NO_BASELINE.warning(message, "Fix the baseline, or put another variant first with --set.")


def skipped(reason: str) -> Finding:
    return Code.SKIPPED.info(f"Skipped: {reason}" if reason else "Skipped.", "", {"reason": reason})
