"""Allocated memory over time, from the events recorded under `profile_memory`."""

from collections.abc import Iterator

import numpy as np

from torchgauge.records.rows import MemoryCurve
from torchgauge.traces.events import Ints, MemoryEvents, distinct

_BUCKETS = 250
# c10::DeviceType
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps", 14: "meta", 15: "hpu", 19: "mtia"}


def memory_curves(allocations: MemoryEvents, origin_ns: int) -> list[MemoryCurve]:
    """One curve per device, with times counted from `origin_ns`."""
    return [_curve(device, events, origin_ns) for device, events in by_device(allocations)]


def by_device(allocations: MemoryEvents) -> Iterator[tuple[str, MemoryEvents]]:
    """Each device's events, in order of time."""
    for kind in distinct(allocations.device_type):
        of_type = allocations.device_type == kind
        for number in distinct(allocations.device_id[of_type]):
            rows = np.flatnonzero(of_type & (allocations.device_id == number))
            rows = rows[np.argsort(allocations.time_ns[rows], kind="stable")]
            device = _DEVICE_TYPES.get(kind, f"device type {kind}") + (f":{number}" if number >= 0 else "")
            yield device, MemoryEvents(*(column[rows] for column in allocations))


def _curve(device: str, events: MemoryEvents, origin_ns: int) -> MemoryCurve:
    relative = bool((events.allocated_bytes < 0).any())
    level = np.cumsum(events.change_bytes) if relative else events.allocated_bytes
    time_us = (events.time_ns - origin_ns) / 1000
    peak, reserved, kept = level.argmax(), int(events.reserved_bytes.max()), _thin(level)
    return MemoryCurve(
        device=device,
        peak_bytes=int(level[peak]),
        peak_at_us=float(time_us[peak]),
        peak_reserved_bytes=reserved if reserved > 0 else None,
        relative=relative,
        time_us=time_us[kept].tolist(),
        allocated_bytes=level[kept].tolist(),
    )


def _thin(level: Ints) -> list[int]:
    """Keep both ends, and the lowest and highest point of each stretch."""
    size = -(-len(level) // _BUCKETS)
    kept = {0, len(level) - 1}
    for start in range(0, len(level), size):
        stretch = level[start : start + size]
        kept |= {start + int(stretch.argmin()), start + int(stretch.argmax())}
    return sorted(kept)
