"""What a GPU's host spends on each event of a step, as counts of things with a cost each."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from torchgauge.operators.attention import kernel_on
from torchgauge.operators.work import Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, Event, OpLog

Counts = dict[str, float]

# Operators whose library has a cost of its own, for finding a plan or checking arguments.
_OWN_COST = frozenset({"matmul", "convolution", "attention", "recurrent", "norm", "copy"})
# Views that other operators make, with no call from Python.
_INNER_VIEWS = frozenset(
    f"aten::{name}" for name in ("t", "_unsafe_view", "detach", "alias", "empty", "as_strided")
)
# What the probes of `calibrate` took on the host of speed 1. A CPU's calibration runs only the first two.
_PROBED = {"host.view": 1.09e-6, "host.module": 1.91e-6, "host.operator": 7.48e-6, "host.matmul": 22.4e-6,
           "host.convolution": 12.8e-6, "host.norm": 11.2e-6}  # fmt: skip


def host_speed_from(probed: Mapping[str, float]) -> float | None:
    """The speed of a host on which the probes took these times."""
    ratios = [seconds / probed[name] for name, seconds in _PROBED.items() if probed.get(name)]
    return round(statistics.geometric_mean(ratios), 3) if ratios else None


def host_counts(
    log: OpLog, works: Sequence[Work], launches: Sequence[float], device: Device
) -> Iterator[Counts]:
    """One entry per event. `works` and `launches` are by call, and events that are alike share an entry."""
    known: dict[tuple[object, ...], Counts] = {}
    phase = log.events[-1].phase if log.events else ""
    for event in log.events:
        turns, phase = event.phase != phase, event.phase
        key = event.call, event.issued, phase, event.grad_enabled, event.entered, event.nodes, turns
        if key not in known:
            call, work = log.calls[event.call], works[event.call]
            issue = _eager if event.issued == "eager" else _compiled
            counts = issue(event, call, work, launches[event.call])
            counts |= {
                "module": min(event.entered, 1),
                "node": event.nodes,
                "phase": turns,
                "wait": call.waits,
            }
            # A module that calls another is more often the model's own, with more Python than torch's layers.
            counts["module.outer"] = max(event.entered - 1, 0)
            if work.kind == "attention" and event.issued != "graph":
                counts["attention.cudnn"] = kernel_on(work, device.architecture) == "cudnn"
            known[key] = {f"host.{name}": float(count) for name, count in counts.items() if count}
        yield known[key]


def _eager(event: Event, call: Call, work: Work, launches: float) -> Counts:
    if work.kind == "view":
        inner = call.name in _INNER_VIEWS or (event.phase == "backward" and not event.grad_enabled)
        return {"view.inner" if inner else "view": 1}
    if call.place == "host":
        return {"local": work.tensors}
    name: str = work.kind if work.kind in _OWN_COST else "operator"
    if name == "operator" and work.in_place:
        name = "operator.in_place"
    counts: Counts = {"launch": max(0.0, launches - 1)}
    if work.tensors > 1:
        counts["tensor" if call.name.endswith("_") else "tensor.new"] = work.tensors - 1
    if event.phase == "backward" and not event.grad_enabled:
        # The autograd engine calls these without Python.
        return counts | {f"backward.{name}": 1}
    # Checkpointing passes each saved tensor through Python hooks: when saved, recomputed and used.
    return counts | {name: 1, "recorded": event.grad_enabled, "recomputed": event.phase == "backward"}


def _compiled(event: Event, call: Call, work: Work, launches: float) -> Counts:
    if call.name == "inductor::region":
        return {f"{event.issued}.region": 1, f"{event.issued}.input": len(call.inputs)}
    if event.issued == "graph":
        return {"graph.launch": launches}
    if work.kind == "view":
        return {}
    if work.style == "generated":
        return {"compiled.generated": 1, "compiled.operand": len(call.inputs) + len(call.outputs or ())}
    # Compiled code calls a library's operator from Python, as eager code does.
    name = work.kind if work.kind in _OWN_COST else "operator"
    backward = "backward." * call.name.endswith("backward")
    return {f"{backward}{name}": 1, "launch": max(0.0, launches - 1), "compiled.call": 1}
