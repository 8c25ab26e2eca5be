"""How much of this machine is ours to use."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def others_cpu_s() -> float:
    """A counter of the time that our CPUs have given to anything but this process and its descendants.

    Only a difference means anything, and only while none of the descendants is orphaned.
    """
    per_cpu, me = psutil.cpu_times(percpu=True), psutil.Process()
    ours = (per_cpu[cpu] for cpu in usable_cpus() if cpu < len(per_cpu))
    seconds = sum(each.user + each.system + getattr(each, "nice", 0.0) for each in ours)
    for process in (me, *me.children(recursive=True)):
        with suppress(psutil.Error):
            seconds -= sum(process.cpu_times()[:4])  # its own, and that of its children that have ended
    return seconds


def current_cpu() -> int | None:
    """A CPU that will be free while we wait for a worker."""
    return psutil.Process().cpu_num() if sys.platform == "linux" else None


def available_bytes() -> float:
    return min(psutil.virtual_memory().available, _cgroup_headroom())


def _cgroup_headroom() -> float:
    """What a container or a batch scheduler still allows us, which the machine's free memory overstates."""
    least, root = float("inf"), Path("/sys/fs/cgroup")
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            top, limit, used = (root, "memory.max", "anon")
            if controllers:  # version 1
                top, limit, used = (root / controllers, "memory.limit_in_bytes", "total_rss")
            group = Path(path.lstrip("/"))
            for folder in (top / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError, KeyError):
                    counts = dict(each.split() for each in (folder / "memory.stat").read_text().splitlines())
                    least = min(least, int((folder / limit).read_text()) - int(counts[used]))
    return least
