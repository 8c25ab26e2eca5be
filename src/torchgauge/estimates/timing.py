"""How long one operator takes on a device, and what holds it back."""

from typing import Literal, NamedTuple

from torchgauge.estimates.cpu import cpu_terms
from torchgauge.estimates.gpu import gpu_terms
from torchgauge.estimates.terms import GPU_OVERLAP, Terms, coefficient, weigh
from torchgauge.operators.work import Work
from torchgauge.records.device import Device

Bound = Literal["compute", "memory", "overhead"]


class LeastTimes(NamedTuple):
    """The seconds that each of three things would take alone. No run can beat the largest."""

    compute_s: float
    memory_s: float
    overhead_s: float

    @property
    def seconds(self) -> float:
        return max(self)

    @property
    def bound(self) -> Bound:
        bounds: tuple[Bound, ...] = ("compute", "memory", "overhead")
        return bounds[self.index(max(self))]


def limits(work: Work, device: Device, tf32: bool = False) -> LeastTimes:
    """The roofline: the work at the device's peak rates, and the least that a call costs.

    `bytes_per_s` is main memory's, so a call whose operands are in a cache can beat its memory limit.
    """
    peak = device.peak_flops_per_s(work.dtype, tf32) if work.matrix_flops else device.flops_per_s["vector"]
    overhead = host_seconds(work, device) or coefficient(f"call.{work.kind}", device.coefficients)
    compute = work.executed_flops / (peak or device.flops_per_s["fp32"])
    return LeastTimes(compute, work.bytes / device.bytes_per_s, overhead)


def terms_of(work: Work, device: Device, tf32: bool = False) -> Terms:
    if work.kind == "view" or not (work.bytes or work.flops):
        return Terms()
    return gpu_terms(work, device, tf32) if device.backend == "gpu" else cpu_terms(work, device)


def kernel_seconds(work: Work, device: Device, tf32: bool = False) -> float:
    """The cost model's time for the call's kernels. That includes dispatch on a CPU, and gaps on a GPU."""
    return seconds_of(terms_of(work, device, tf32), device)


def seconds_of(terms: Terms, device: Device) -> float:
    compute, memory, serial = (
        weigh(part, device.coefficients) for part in (terms.compute, terms.memory, terms.serial)
    )
    overlap = GPU_OVERLAP if device.backend == "gpu" else 1.0
    return (compute**overlap + memory**overlap) ** (1 / overlap) + serial


def host_seconds(work: Work, device: Device) -> float:
    """What the call costs the host besides `kernel_seconds`: dispatch, and on a GPU the launches."""
    costs = device.coefficients
    if work.kind == "view":
        return costs["host.view"]
    if device.backend == "cpu":
        return 0.0
    first = costs.get(f"host.{work.kind}", costs["host.operator"])
    return first + (work.kernels - 1) * costs["host.launch"] + (work.tensors - 1) * costs["host.tensor"]
