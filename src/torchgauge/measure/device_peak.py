"""A step's peak memory by an accelerator's own counters."""

from typing import TYPE_CHECKING

import torch

from torchgauge.workers import machine

if TYPE_CHECKING:
    from torchgauge.measure.timing import Timer

# Compiled code warms up, then records its graphs, and only then replays them.
_MOST_CALLS = 3


def accelerator_peak(timer: "Timer") -> int | None:
    """The peak of one more call by the devices' own counters, where they have them."""
    devices = machine.devices_in_use(timer.device)
    module = torch.get_device_module(devices[0]) if devices else None
    if module is None or not hasattr(module, "max_memory_allocated"):
        return None
    for _ in range(_MOST_CALLS):
        before = [_private_pools(device)[0] for device in devices]
        for device in devices:
            module.reset_peak_memory_stats(device)
        timer.advance(1)
        pools = [_private_pools(device) for device in devices]
        if [held for held, _ in pools] == before:  # a call that records a graph would count its pool twice
            break
    peak = 0
    for device, (_, hidden) in zip(devices, pools, strict=True):
        allocated = module.max_memory_allocated(device)
        peak += min(allocated + hidden, module.max_memory_reserved(device)) if hidden else allocated
    return peak


def _private_pools(device: torch.device) -> tuple[int, int]:
    """The bytes that CUDA graphs hold, and the part of them that the allocator's counter leaves out.

    A graph's temporaries are freed when it is recorded. Their memory stays in the graph's pool, where
    every replay uses it without the allocator knowing.
    """
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return 0, 0
    torch.cuda.empty_cache()  # releases the pools of graphs that no longer exist
    index = torch.cuda.current_device() if device.index is None else device.index
    segments = [
        segment
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and any(segment["segment_pool_id"])
    ]
    held = sum(segment["total_size"] for segment in segments)
    return held, held - sum(segment["allocated_size"] for segment in segments)
