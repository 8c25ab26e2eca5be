"""A priced step as the result that users see."""

import itertools
import math
from collections import Counter, defaultdict

import numpy
from msgspec.structs import replace

from torchgauge.estimates import caveats
from torchgauge.estimates.gpu import attention_kernel
from torchgauge.estimates.intervals import interval
from torchgauge.estimates.memory import capacity_bytes, held_bytes
from torchgauge.estimates.steps import PricedStep, Timeline
from torchgauge.estimates.timing import limits
from torchgauge.records.estimate import Estimate, MemoryByRole, ModuleCost, OperatorCost
from torchgauge.records.oplog import PHASES, ROLES
from torchgauge.records.rows import module_totals

_CURVE_POINTS, _SHAPES_SHOWN = 200, 3


def summarize(step: PricedStep, blank: Estimate) -> Estimate:
    """Fill in `blank`, which names the case and the device."""
    log, device, timeline = step.log, step.device, step.timeline()
    step_s, counts = timeline.total_s, Counter(event.call for event in log.events)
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
    held = held_bytes(log, step.works, device)
    memory = dict(zip(ROLES, map(int, held[:, held.sum(0).argmax()]), strict=True))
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
        bound=max(bounds, key=bounds.__getitem__, default=None),
        items_per_s=log.items / step_s if log.items and step_s else None,
        flops=float(at_peak.total()),
        utilization=sum(flops / peak for peak, flops in at_peak.items()) / step_s if step_s else None,
        peak_flops_per_s=at_peak.most_common(1)[0][0] if at_peak else device.flops_per_s["vector"],
        peak_bytes_per_s=device.bytes_per_s,
        peak_bytes=sum(memory.values()),
        memory=memory,
        capacity_bytes=capacity_bytes(device),
        fits=sum(memory.values()) <= capacity_bytes(device),
        attention=_attention(step),
        unpriced=sorted(
            {call.name for call, work in zip(log.calls, step.works, strict=True) if work.kind == "unknown"}
        ),
        modules=_modules(step, timeline),
        module_order=log.module_order,
        operators=operators,
        memory_curve=_curve(held, timeline),
    )
    return replace(
        result, findings=[*blank.findings, *caveats.findings(step, timeline, result), *log.findings]
    )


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
            own[event.module][2] += step.works[event.call].matrix_flops
    totals = {name: sums.tolist() for name, sums in module_totals(own.items()).items()}
    return [
        ModuleCost(name, forward_s, backward_s, flops, step.log.module_classes.get(name, ""))
        for name, (forward_s, backward_s, flops) in totals.items()
    ]


def _operators(step: PricedStep, timeline: Timeline) -> list[OperatorCost]:
    calls, totals, waits = (Counter[int](), defaultdict[int, float](float), defaultdict[int, float](float))
    for event, seconds, host_s in zip(step.log.events, timeline.seconds, timeline.host_s, strict=True):
        calls[event.call] += 1
        totals[event.call] += seconds
        waits[event.call] += host_s
    rows: dict[tuple[str, str, str], OperatorCost] = {}
    for at, count in calls.items():
        call, work = step.log.calls[at], step.works[at]
        if work.kind == "view":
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
        if call.place == "transfer":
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
    return sorted(rows.values(), key=lambda row: -row.total_s)


def _curve(held: numpy.ndarray, timeline: Timeline) -> MemoryByRole:
    total, moments = held.sum(0), [0.0, *itertools.accumulate(timeline.seconds)]
    spans = numpy.array_split(numpy.arange(len(total)), min(_CURVE_POINTS, len(total)))
    kept = [span[total[span].argmax()] for span in spans]
    layers: dict[str, list[int]] = {
        role: [int(size) for size in row[kept]] for role, row in zip(ROLES, held, strict=True) if row.any()
    }
    return MemoryByRole([moments[at] for at in kept], layers)
