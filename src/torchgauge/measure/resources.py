"""This process's use of memory, caches and the kernel."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_FALLBACK_CACHE_BYTES = 64 * 2**20
_CUDA_CONTEXT_BYTES = 600 * 2**20

if sys.platform == "win32":

    def usage() -> tuple[int, float]:
        return psutil.Process().memory_info().num_page_faults, os.times().system

else:
    import resource

    def usage() -> tuple[int, float]:
        """Page faults so far, and seconds spent in the kernel."""
        used = resource.getrusage(resource.RUSAGE_SELF)
        return used.ru_minflt + used.ru_majflt, used.ru_stime


def process_peak_bytes() -> int:
    """The most memory that this process has held, without the libraries that it shares with others."""
    memory = psutil.Process().memory_info()
    if sys.platform != "linux":
        return memory.rss
    return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, memory.rss) - memory.shared


def written_bytes() -> float:
    """A counter of what this process has written, other than by printing. NaN where the system keeps none."""
    try:
        return psutil.Process().io_counters().write_chars - os.fstat(1).st_size
    except (AttributeError, OSError, psutil.Error):
        return math.nan


def claims() -> set[object]:
    """The ports that this process has bound, and the files that it holds open to write or lock."""
    with suppress(psutil.Error):
        me = psutil.Process()
        files = {each.path for each in me.open_files() if getattr(each, "mode", "w") != "r"}
        return files | {each.laddr for each in me.net_connections("inet")}
    return set()


def device_share(device: torch.device) -> float:
    """This process's share of the device memory that other programs leave free."""
    if device.type != "cuda":
        return 0.0
    free, _ = torch.cuda.mem_get_info(device)
    ours = torch.cuda.memory_reserved(device) + _CUDA_CONTEXT_BYTES
    return (torch.cuda.max_memory_reserved(device) + _CUDA_CONTEXT_BYTES) / (free + ours)


class CacheFlush:
    """Evicts the last-level cache by passing a buffer of twice its size through it."""

    def __init__(self) -> None:
        self._buffers: dict[torch.device, torch.Tensor] = {}

    def __call__(self, device: torch.device) -> None:
        if device not in self._buffers:
            self._buffers[device] = torch.zeros(cache_bytes(device) // 2, dtype=torch.int32, device=device)
        self._buffers[device].add_(1)


def cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size or _FALLBACK_CACHE_BYTES
    with suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(size.read_text().strip().removesuffix("K")) for size in sizes) * 1024
    return _FALLBACK_CACHE_BYTES
