"""How much of this machine other programs are using."""

import os
from contextlib import suppress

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
