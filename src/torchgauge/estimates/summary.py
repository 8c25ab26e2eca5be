"""A priced step as the result that users see."""

import itertools
import math
from collections import Counter, defaultdict

import numpy
from msgspec.structs import replace

from torchgauge.estimates import caveats, memory_caveats
from torchgauge.estimates.demand import USUAL_STEPS
from torchgauge.estimates.gpu import attention_kernel
from torchgauge.estimates.intervals import interval
from torchgauge.estimates.memory import capacity_bytes, footprint
from torchgauge.estimates.parallel.collectives import collective_of
from torchgauge.estimates.parallel.costs import with_communication
from torchgauge.estimates.peak import peak_tensors
from torchgauge.estimates.steps import PricedStep, Timeline
from torchgauge.estimates.timing import limits
from torchgauge.records.estimate import Estimate, MemoryByRole, ModuleCost, OperatorCost
from torchgauge.records.oplog import PARALLEL_ROLES, PHASES, ROLES, OpLog
from torchgauge.records.rows import module_totals

_CURVE_POINTS, _SHAPES_SHOWN = 200, 3


def summarize(step: PricedStep, blank: Estimate, steps: int = USUAL_STEPS, margin: float = 0.0) -> Estimate:
    """Fill in `blank`, which names the case and the device.

    The step fits if it can run `steps` times with the share `margin` of the memory left free.
    """
    log, device, timeline = step.log, step.device, step.timeline()
    step_s, counts, on_gpu = timeline.total_s, _counts(log), device.backend == "gpu"
    phases = dict.fromkeys(PHASES, 0.0)
    for event, seconds in zip(log.events, timeline.seconds, strict=True):
        phases[event.phase] += seconds
    matrices = [
        (at, work)
        for at, work in enumerate(step.works)
        if work.matrix_flops and log.calls[at].place != "host"
    ]
    at_peak: Counter[float] = Counter()
    for at, work in matrices:
        peak = device.peak_flops_per_s(work.dtype, log.calls[at].tf32) or device.flops_per_s["fp32"]
        at_peak[peak] += round(work.flops * counts[at])
    memory = footprint(log, step.works, device, margin)
    roles = zip(ROLES, map(int, memory.held[:, memory.peak_at]), strict=True)
    operators = _operators(step, timeline)
    bounds: dict[str, float] = defaultdict(float)
    for operator in operators:
        bounds[operator.bound] += operator.total_s
    low_s, high_s = interval(step, step_s)
    result = replace(
        blank,
        device_name=device.name,
        step_s=step_s,
        low_s=low_s,
        high_s=high_s,
        forward_s=phases["forward"],
        backward_s=phases["backward"],
        optimizer_s=phases["optimizer"],
        host_s=math.fsum(timeline.host_s),
        device_s=step.device_s if on_gpu else None,
        launches=step.launches if on_gpu else None,
        period=log.period,
        uncompiled_s=_uncompiled_s(step),
        bound=max(bounds, key=bounds.__getitem__, default=None),
        items_per_s=log.items / step_s if log.items and step_s else None,
        flops=float(at_peak.total()),
        utilization=sum(flops / peak for peak, flops in at_peak.items()) / step_s if step_s else None,
        peak_flops_per_s=at_peak.most_common(1)[0][0] if at_peak else device.flops_per_s["vector"],
        peak_bytes_per_s=device.bytes_per_s,
        peak_bytes=memory.peak_bytes,
        reserved_bytes=memory.reserved_bytes,
        growth_bytes=log.growth_bytes,
        overflow_step=memory.overflow_step,
        memory={role: size for role, size in roles if size or role not in PARALLEL_ROLES},
        peak_tensors=peak_tensors(memory),
        capacity_bytes=capacity_bytes(device),
        fits=memory.fits(steps),
        attention=_attention(step),
        unpriced=sorted(
            {call.name for call, work in zip(log.calls, step.works, strict=True) if work.kind == "unknown"}
        ),
        modules=_modules(step, timeline),
        module_order=log.module_order,
        operators=operators,
        memory_curve=_curve(memory.held, timeline, log.period),
    )
    if log.generated:
        result.first_token_s, result.per_token_s = _token_times(log, timeline)
        result.tokens = round(sum(log.generated) / len(log.generated))
    found = *memory_caveats.findings(memory, result, steps), *caveats.findings(step, timeline, result)
    return with_communication(step, replace(result, findings=[*blank.findings, *found, *log.findings]))


def _counts(log: OpLog) -> dict[int, float]:
    """How often a step makes each call."""
    counts: dict[int, float] = defaultdict(float)
    for event in log.events:
        counts[event.call] += event.weight
    return counts


def _uncompiled_s(step: PricedStep) -> float | None:
    """None with measured times, which the compiled calls have and the others would lack."""
    if step.log.uncompiled is None or step.measured:
        return None
    return PricedStep(step.log.uncompiled, step.device).timeline().total_s


def _token_times(log: OpLog, timeline: Timeline) -> tuple[float, float | None]:
    """The mean time to a generation's first token, and that of each later one."""
    spans = [(event.token, seconds) for event, seconds in zip(log.events, timeline.seconds, strict=True)]
    first = math.fsum(seconds for token, seconds in spans if token == 1) * log.period
    later = math.fsum(seconds for token, seconds in spans if token > 1) * log.period
    count = sum(log.generated) - len(log.generated)
    return first / len(log.generated), later / count if count else None


def _attention(step: PricedStep) -> list[str]:
    kernels = set()
    for call, work in zip(step.log.calls, step.works, strict=True):
        if work.kind == "attention":
            kernels.add(attention_kernel(work, step.device) if step.device.backend == "gpu" else "flash")
        elif call.name == "aten::_safe_softmax":  # Only the unfused path of attention calls it.
            kernels.add("math")
    return sorted(kernels)


def _modules(step: PricedStep, timeline: Timeline) -> list[ModuleCost]:
    own = defaultdict(
        lambda: numpy.zeros(3), {name: numpy.zeros(3) for name in step.log.module_order.forward_pre}
    )
    for event, seconds in zip(step.log.events, timeline.seconds, strict=True):
        if event.module:
            own[event.module][int(event.phase == "backward")] += seconds
            own[event.module][2] += step.works[event.call].matrix_flops * event.weight
    totals = {name: sums.tolist() for name, sums in module_totals(own.items()).items()}
    return [
        ModuleCost(name, forward_s, backward_s, flops, step.log.module_classes.get(name, ""))
        for name, (forward_s, backward_s, flops) in totals.items()
    ]


def _operators(step: PricedStep, timeline: Timeline) -> list[OperatorCost]:
    totals, waits = defaultdict[int, float](float), defaultdict[int, float](float)
    for event, seconds, host_s in zip(step.log.events, timeline.seconds, timeline.host_s, strict=True):
        totals[event.call] += seconds
        waits[event.call] += host_s
    rows: dict[tuple[str, str, str], OperatorCost] = {}
    for at, count in _counts(step.log).items():
        call, work = step.log.calls[at], step.works[at]
        if collective := collective_of(call):
            key = call.name, f"{collective.ranks} ranks", ""
        elif work.kind == "view":
            key = "views and other bookkeeping", "", ""
        elif work.tensors > 1:
            key = call.name, f"{work.tensors} tensors", work.dtype
        else:
            key = (
                call.name,
                " ".join(map(str, (call.inputs or call.outputs or ())[:_SHAPES_SHOWN])),
                work.dtype,
            )
        bound: str = limits(work, step.device, call.tf32)._replace(overhead_s=0.0).bound
        if collective:
            bound = "communication" if totals[at] > 2 * waits[at] else "host"
        elif call.place == "transfer":
            bound = "transfer"
        elif (
            work.kind == "view"
            or call.place == "host"
            or (step.device.backend == "gpu" and waits[at] > totals[at] / 2)
            or (step.device.backend == "cpu" and limits(work, step.device).bound == "overhead")
        ):
            bound = "host"
        row = rows.setdefault(key, OperatorCost(*key, 0, 0.0, 0.0, 0.0, bound))
        row.calls += count
        row.total_s += totals[at]
        row.flops += work.flops * count
        row.bytes += work.bytes * count
    for row in rows.values():
        row.calls = round(row.calls) if math.isclose(row.calls, round(row.calls)) else row.calls
    return sorted(rows.values(), key=lambda row: -row.total_s)


def _curve(held: numpy.ndarray, timeline: Timeline, period: int) -> MemoryByRole:
    total, moments = held.sum(0), [0.0, *itertools.accumulate(each * period for each in timeline.seconds)]
    spans = numpy.array_split(numpy.arange(len(total)), min(_CURVE_POINTS, len(total)))
    kept = [span[total[span].argmax()] for span in spans]
    layers: dict[str, list[int]] = {
        role: [int(size) for size in row[kept]] for role, row in zip(ROLES, held, strict=True) if row.any()
    }
    return MemoryByRole([moments[at] for at in kept], layers)
