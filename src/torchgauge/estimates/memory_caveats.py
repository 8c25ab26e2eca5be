"""Why a step runs out of memory, or comes close."""

from collections.abc import Iterator
from dataclasses import replace

from torchgauge import units
from torchgauge.estimates.memory import Footprint
from torchgauge.estimates.peak import described
from torchgauge.records.estimate import Estimate
from torchgauge.records.findings import Code, Finding
from torchgauge.records.rows import PeakTensor

_TIGHT, _DISTANT_STEPS = 0.9, 10**6
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def findings(memory: Footprint, result: Estimate, steps: int) -> Iterator[Finding]:
    """`steps` is how often the step has to run."""
    peak, reserved, capacity = memory.peak_bytes, memory.reserved_bytes, result.capacity_bytes or 0
    evidence = {"peak_bytes": peak, "reserved_bytes": reserved, "capacity_bytes": capacity}
    sizes = f"The step peaks at {units.size(peak)}"
    if units.size(reserved) != units.size(peak):
        sizes += f" and reserves {units.size(reserved)}"
    sizes += f", and {result.device_name} has about {units.size(capacity)} for tensors"
    if reserved > memory.limit:
        yield Code.DOES_NOT_FIT.warning(f"{sizes}.", _way_out(memory, result), evidence)
    elif not result.fits:
        message = f"{sizes}, but it runs out in about step {memory.overflow_step:,} of {steps:,}."
        yield Code.DOES_NOT_FIT.warning(message, "Stop the growth.", evidence)
    elif reserved > _TIGHT * capacity and memory.limit == capacity:
        releasing = " The allocator has to give back its cache to make room." * bool(memory.releases)
        advice = "Leave some room" + (f", or set {_EXPANDABLE}." if _could_expand(memory) else ".")
        yield Code.TIGHT_FIT.info(f"{sizes}, which is close.{releasing}", advice, evidence)
    if memory.log.growth_bytes:
        yield _growth(memory, steps)


def _could_expand(memory: Footprint) -> bool:
    return memory.requests is not None and not memory.requests.settings.expandable


def _way_out(memory: Footprint, result: Estimate) -> str:
    lasting = sum(result.memory[role] for role in ("parameters", "gradients", "optimizer_state"))
    if lasting > memory.limit:
        return (
            "Parameters, gradients and optimizer state alone are too large: shard them, or use lower "
            "precision."
        )
    if memory.peak_bytes <= memory.limit and (requests := memory.requests):
        if replace(requests, settings=replace(requests.settings, expandable=True)).replay(memory.limit):
            return (
                f"The tensors would fit, but the allocator's cache is in pieces. It fits with {_EXPANDABLE}."
            )
        if replace(requests, step=[]).replay(memory.limit) is None:
            return (
                f"It is the setup that runs out, as it reserves {units.size(memory.setup_bytes)}. Build the "
                "model in its final dtype, or on the CPU, and prepare large inputs in parts."
            )
    return "Use a smaller batch (--fit finds the largest), checkpointing or lower precision."


def _growth(memory: Footprint, steps: int) -> Finding:
    growth, overflow, kept = memory.log.growth_bytes, memory.overflow_step, _largest_kept(memory)
    message = f"Memory grows by {units.size(growth)} a step"
    message += f", and is full in about step {overflow:,}." if overflow else "."
    if kept and kept.line:
        maker = f"{kept.module} at {kept.line}" if kept.module else kept.line
        shape = (
            "" if kept.shape is None else f"{'x'.join(map(str, kept.shape)) or 'a scalar of'} {kept.dtype}, "
        )
        message += f" The largest tensor that a step leaves behind is {shape}made by {maker}."
    near = not overflow or overflow <= max(steps, _DISTANT_STEPS)
    return (Code.MEMORY_GROWS.warning if near else Code.MEMORY_GROWS.info)(
        message,
        "Keep numbers instead of tensors, move them to the CPU, or clear what holds them. A cache with a "
        "limit that we did not reach looks the same.",
        {"growth_bytes": growth, "overflow_step": overflow, "line": kept.line if kept else None},
    )


def _largest_kept(memory: Footprint) -> PeakTensor | None:
    """What outlives the step, unless it only replaces what the same line made before."""
    end, storages = len(memory.log.events), memory.log.storages
    replaced = {(each.line, each.nbytes) for each in storages if each.born < 0 and each.died <= end}
    kept = [
        ((each.line, each.nbytes) not in replaced, memory.sizes[at], at)
        for at, each in enumerate(storages)
        if each.born >= 0 and each.died > end and memory.sizes[at]
    ]
    return described(memory, max(kept)[-1]) if kept else None
