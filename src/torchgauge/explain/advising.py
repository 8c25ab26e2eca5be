"""A profile's avoidable costs, at the scale of the step without the profiler, with the largest first."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from torchgauge import units
from torchgauge.errors import InputError
from torchgauge.explain.breakdown import recording_cost_ns
from torchgauge.explain.inspection import Growth, Inspection, Padding, Recompiles
from torchgauge.explain.padding import padded_ns
from torchgauge.explain.tables import Analysis
from torchgauge.records.answer import answer_among, at_line, weight
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import ProfileResult
from torchgauge.traces.budget import Budget, Part
from torchgauge.traces.diagnosis import HOST_PARTS, diagnose
from torchgauge.traces.evidence import NOTABLE, Evidence
from torchgauge.traces.growth import growth
from torchgauge.traces.lines import line_of, lines_of_frames
from torchgauge.traces.pauses import pauses
from torchgauge.workers.handle import WorkerError
from torchgauge.workloads import Skip

if TYPE_CHECKING:
    from torchgauge.explain.recording.session import Session

_FEWEST_STEPS, _MOST_STEPS, _INSPECTING_S = 5, 12, 1.0
# The least share of the step for each of `trace`'s findings. Healthy models have some copies and chains too.
_FROM_TRACE: dict[str, float] = {
    Code.INPUT_WAIT: 0.0,
    Code.SYNCHRONISATION: 0.0,
    Code.UNFUSED_OPTIMIZER: 0.0,
    Code.EXPOSED_COMMUNICATION: 0.0,
    Code.MISALIGNED_MATMUL: 0.0,
    Code.LAYOUT_TRANSPOSES: 0.0,
    Code.COPIES: 0.25,
    Code.UNFUSED_POINTWISE: 0.25,
}
_LONG_PAUSES, _LONG_IDLE, _MOSTLY = 0.15, 0.3, 0.5
_MANY_KERNELS, _LARGE_OPERATORS_US = 10, 50
_MOST_COST = 0.9
# The share of recompiles depends on how many steps were run, so their rank has limits.
_SETTLED_WEIGHT, _LASTING_WEIGHT = 0.3, 0.5
_SMALLEST_KEPT_BYTES = 1024
_SHAPE_GUARD = re.compile(r"size mismatch|stride mismatch|\.size\(\)|\.shape\b|rank mismatch")


def steps_to_inspect(step_s: float) -> int:
    return int(np.clip(_INSPECTING_S / step_s, _FEWEST_STEPS, _MOST_STEPS))


def inspect(session: "Session", step_s: float) -> Inspection | None:
    """A fault here costs only what the inspection would have added, since the capture is in."""
    with suppress(WorkerError, Skip, InputError):
        return session.inspect(steps_to_inspect(step_s))
    return None


def advise(result: ProfileResult, analysis: Analysis, inspection: Inspection | None = None) -> None:
    """Give a filled and timed result its answer, and put the findings about costs after its errors."""
    seen = inspection or Inspection()
    e = Evidence(analysis.trace, _unprofiled(analysis, result))
    if not e.total:
        return
    costs = [each for each in diagnose(e.trace, e.budget) if _holds(each, e, result, seen)]
    costs += _pauses(e, analysis.budget)
    if result.step_us:
        costs += _host_bound(e, costs)
    costs = [_located(each, analysis, seen) for each in costs]
    if seen.padding:
        costs += _padding(e, seen.padding, has_shapes=bool(result.work))
    costs += [found for each in seen.growth for found in _growth(each, result.step_us)]
    costs += _recompiles(seen, e)

    recompiles = any(each.code == Code.MANY_RECOMPILES for each in costs)
    said_better = (Code.COMPILATION, Code.RECOMPILED) if recompiles else ()
    rest = [each for each in result.findings if each.code not in said_better]
    errors = [each for each in rest if each.severity == "error"]
    costs.sort(key=lambda each: (each.severity != "warning", -weight(each)))
    result.findings = [*errors, *costs, *(each for each in rest if each.severity != "error")]
    result.answer = answer_among(costs)
    result.peak_bytes, result.peak_tensors = seen.peak_bytes, seen.peak_tensors
    if seen.growth:
        result.growth_bytes, result.overflow_steps = seen.growth[0].bytes, seen.growth[0].overflow_steps


def _unprofiled(analysis: Analysis, result: ProfileResult) -> Budget:
    """The budget without the profiler's cost, and as long as the step that was timed.

    The profiler hardly slows kernels or a loader. So with a device, only the rest of the host's time shrinks.
    """
    trace, budget, costs = analysis.trace, analysis.budget, analysis.costs
    factor = (result.event_cost_us or 0.0) / (costs.operator_us or 1.0)
    cost = np.minimum(recording_cost_ns(trace, costs) * factor / np.maximum(trace.self_ns, 1), _MOST_COST)
    ns = budget.ns * (1 - np.append(cost, 0.0)[budget.row])
    if result.step_us:
        wanted = 1000 * result.step_us * len(budget.steps)
        if len(trace.work):
            host = np.isin(budget.part, [*HOST_PARTS, Part.SYNCHRONISATION])
            ns[host] *= np.clip((wanted - ns[~host].sum()) / (ns[host].sum() or 1.0), 0.0, 1.0)
        else:
            ns *= wanted / (ns.sum() or 1.0)
    return dataclasses.replace(budget, ns=np.rint(ns).astype(np.int64))


def _holds(finding: Finding, e: Evidence, result: ProfileResult, seen: Inspection) -> bool:
    if finding.code == Code.MEMORY_GROWTH:
        return not seen.growth
    if (least := _FROM_TRACE.get(finding.code)) is None:
        return False
    if finding.code == Code.COPIES and e.parts[Part.TRANSFER] >= NOTABLE * e.total:
        return True
    # On the CPU, the time of small operators is dispatch, and compiled code has as much of its own.
    if least and not e.on_device and e.per_step(e.total) < _LARGE_OPERATORS_US * result.operator_calls:
        return False
    return bool(finding.evidence["share"] >= least)


def _pauses(e: Evidence, recorded: Budget) -> Iterator[Finding]:
    steps = e.budget.steps
    ns = min(pauses(e.trace, steps)[1].sum() * len(steps), recorded.by_step[:, Part.PYTHON].sum())
    ns = min(ns, e.parts[Part.PYTHON])
    if len(steps) > 1 and ns >= _LONG_PAUSES * e.total:
        yield e.finding(
            Code.PYTHON_PAUSES,
            ns,
            f"Python code outside any operator takes {e.cost(ns)}{', with the device idle' * e.on_device}.",
            "If it loads or prepares input data, move it into a DataLoader with num_workers above 0. "
            "If it logs, saves or sleeps, do that less often or in another process.",
        )


def _host_bound(e: Evidence, known: list[Finding]) -> Iterator[Finding]:
    """The device's idle time that nothing else accounts for."""
    steps = len(e.budget.steps)
    idling = (Code.SYNCHRONISATION, Code.PYTHON_PAUSES)
    ns = e.parts[HOST_PARTS].sum() - sum(weight(each) for each in known if each.code in idling) * e.total
    kernels = np.count_nonzero(e.budget.steps.of(e.trace)[e.trace.work] >= 0) / steps
    if kernels >= _MANY_KERNELS and ns >= _LONG_IDLE * e.total:
        yield e.finding(
            Code.LAUNCH_BOUND,
            ns,
            f"Launch-bound: the device waits {e.cost(ns)} for the host to launch its {kernels:,.0f} kernels.",
            'Launch fewer, larger kernels: use a larger batch, or torch.compile with mode="reduce-overhead".',
            kernels=kernels,
        )


def _located(finding: Finding, analysis: Analysis, seen: Inspection) -> Finding:
    trace, steps = analysis.trace, analysis.budget.steps
    line = seen.lines.get(finding.code)
    if not line and (frames := lines_of_frames(trace, steps)):
        line = line_of(finding.code, trace, steps, frames)
    finding = at_line(finding, line)
    if finding.code == Code.INPUT_WAIT and seen.loading_line not in (None, line):
        message = f"{finding.message} The loader's dearest line is {seen.loading_line}."
        finding = replace(finding, message=message, evidence=finding.evidence | {"inner": seen.loading_line})
    kind = "DataLoader" if finding.code == Code.INPUT_WAIT else finding.evidence.get("optimizer")
    if made_at := seen.made_at.get(kind or ""):
        advice = f"{finding.advice} The {kind} is made at {made_at}."
        finding = replace(finding, advice=advice, evidence=finding.evidence | {"made_at": made_at})
    return finding


def _padding(e: Evidence, padding: Padding, has_shapes: bool) -> Iterator[Finding]:
    if (
        padding.share <= _MOSTLY
        or (ns := padded_ns(e, padding, has_shapes) * padding.share) < NOTABLE * e.total
    ):
        return
    advice = "Batch items of like length together, or pack them into one sequence or a torchgauge Ragged."
    if padding.needed_share < padding.share - 0.1:
        advice = (
            f"Pad each batch only to its longest item, which leaves {padding.needed_share:.0%} padding. "
            "Batching items of like length, or packing them, removes the rest."
        )
    found = e.finding(
        Code.MOSTLY_PADDING,
        ns,
        f"The batches are {padding.share:.0%} padding, and computing on it takes about {e.cost(ns)}.",
        advice,
        padding_share=padding.share,
        shape=padding.shape,
        batches=padding.batches,
    )
    yield at_line(found, padding.line)


def _growth(kept: Growth, step_us: float | None) -> Iterator[Finding]:
    tensor, large = kept.largest, kept.bytes >= _SMALLEST_KEPT_BYTES
    if not large and not kept.graph_nodes:
        return
    made_at = tensor.line if tensor else None
    line = kept.kept_at or made_at
    graph = f"its autograd graph of {kept.graph_nodes:,} nodes"
    if large:
        message = f"Memory on {kept.device} grows by {units.size(kept.bytes)} a step"
        if kept.overflow_steps is not None:
            time = f" ({_duration(kept.overflow_steps * step_us / 1e6)})" if step_us else ""
            message += f", and will run out after about {_rounded(kept.overflow_steps):,} steps{time}"
        what = f"a {tensor.dtype} tensor of {tensor.shape}" if tensor and tensor.shape else "tensors"
        made = f" from {made_at}" if made_at and line != made_at else ""
        message += f". Each step keeps {what}{made}{f', and {graph}' * bool(kept.graph_nodes)}."
    else:
        message = f"Memory grows on the host, since each step keeps {graph}."
    advice = "Keep only the numbers that you need, such as loss.item(), or empty the list that holds them."
    if kept.graph_nodes:
        advice = "Call .item() or .detach() on a loss or an output before you add it up or store it."
    found = growth(
        message, advice, kept.bytes, kept.overflow_steps, bool(kept.graph_nodes), step_us,
        device=kept.device, graph_nodes=kept.graph_nodes, made_at=made_at,
    )  # fmt: skip
    yield at_line(found, line)


def _rounded(count: int) -> int:
    return int(float(f"{count:.2g}"))


def _duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return units.seconds(seconds)


def _is_many(each: Recompiles) -> bool:
    """A size becomes dynamic at its first change, so a healthy run compiles again once or twice."""
    return each.count >= (2 if each.ongoing else 3)


def _recompiles(seen: Inspection, e: Evidence) -> Iterator[Finding]:
    if not (many := sorted(filter(_is_many, seen.recompiles), key=lambda each: -each.seconds)):
        return
    first, seconds = many[0], sum(each.seconds for each in many)
    steps_s = e.per_step(e.total - e.parts[Part.COMPILATION]) * seen.steps / 1e6
    share = seconds / (seconds + steps_s)
    of_shapes = bool(_SHAPE_GUARD.search(first.reason))
    if gave_up := any(each.gave_up for each in many):
        then = "The compiler then gave up, so that new cases run eagerly."
    elif first.ongoing:
        then = "It is still going on."
    else:
        then = "It has stopped since, so a long run pays for it once."
    if of_shapes:
        advice = "Compile with dynamic=True, or pad the batches to a few fixed sizes."
    else:
        advice = "Pass the value that changes as a tensor, or keep it out of the compiled code."
    found = Code.MANY_RECOMPILES.warning(
        f"Changing {'shapes' if of_shapes else 'values'} made {first.function} recompile {first.count} times "
        f"in the first {seen.steps:,} steps, which took {units.seconds(seconds)} ({share:.0%} of their "
        f"time). {then} The last reason: {first.reason}.",
        advice,
        {
            "at_stake_us": 1e6 * seconds / seen.steps,
            "share": share,
            "weight": max(share, _LASTING_WEIGHT)
            if first.ongoing or gave_up
            else min(share, _SETTLED_WEIGHT),
            "recompiles": first.count,
            "recompiling_s": seconds,
            "reason": first.reason,
            "gave_up": gave_up,
        },
    )
    yield at_line(found, first.line or seen.lines.get(Code.MANY_RECOMPILES))
