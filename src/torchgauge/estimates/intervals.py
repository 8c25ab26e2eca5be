"""How far a step's real time may lie from its estimate, going by the errors met in validation."""

import functools
from importlib import resources

import msgspec

from torchgauge.estimates.steps import PricedStep
from torchgauge.operators.work import Work
from torchgauge.records.device import Device, precision_of
from torchgauge.records.oplog import Call

Span = tuple[float, float]

# A second Xeon server took up to 2.1 times as long as the built-in host. We assume that a fast one halves it.
_ANY_HOST: Span = (0.5, 2.3)
# These two were chosen, and `benchmarks/estimate_h100.py` checks how many steps they cover.
_KNOWN_HOST: Span = (0.8, 1.25)
_GENERATED: Span = (0.75, 1.3)
# Nothing validates this, so it is wide by choice.
_UNPRICED: Span = (0.7, 4.0)
_TIERS = ("gpu.models", "gpu.operators", "gpu.none")


@functools.cache
def validated_spans() -> dict[str, Span]:
    """Measured over estimated time, 5th and 95th percentile, as the validation scripts saved them."""
    path = resources.files("torchgauge.estimates") / "data" / "errors.json"
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Span])


def evidence_for(call: Call, work: Work, device: Device) -> str:
    """Which kind of measurement stands behind the price of this call on a GPU."""
    precision = precision_of(work.dtype, call.tf32 and "tf32" in device.flops_per_s)
    width = {"fp32": "fp32", "fp16": "half", "bf16": "half"}.get(precision, precision)
    if not work.matrix_flops:
        if any(each.startswith("model.") for each in device.measured):
            return "gpu.models"
        return "gpu.operators" if "streaming" in device.measured else "gpu.none"
    if f"{work.kind}.{width}" not in device.measured or device.peak_flops_per_s(work.dtype) is None:
        return "gpu.none"
    return "gpu.models" if f"model.{width}" in device.measured else "gpu.operators"


def interval(step: PricedStep, step_s: float) -> Span:
    """The step with every operator at the low end of its span, and at the high end."""
    spans, gpu = validated_spans(), step.device.backend == "gpu"

    def span(at: int) -> Span:
        work = step.works[at]
        if at in step.measured:
            return spans["gpu.operators" if gpu else "cpu.operators"]
        if work.kind == "unknown":
            return _UNPRICED
        if not gpu:
            return spans["cpu.model"]
        # Less evidence never earns a narrower span, whatever a small sample of errors says.
        tiers = _TIERS[: _TIERS.index(evidence_for(step.log.calls[at], work, step.device)) + 1]
        ends = [spans[tier] for tier in tiers] + [_GENERATED] * (work.style == "generated")
        return min(low for low, _ in ends), max(high for _, high in ends)

    by_call = [span(at) for at in range(len(step.works))]
    if gpu:
        host = _ANY_HOST if step.device.host_speed is None else _KNOWN_HOST
    else:
        host = spans["cpu.operators" if step.measured else "cpu.model"]
    low = step.timeline(lambda at: by_call[at][0], host[0]).total_s
    high = step.timeline(lambda at: by_call[at][1], host[1]).total_s
    return min(low, step_s), max(high, step_s)
