"""Taking luck out of a worker process, or making it vary so that the interval covers it."""

import os
import random
from contextlib import suppress
from pathlib import Path

import numpy
import torch

_LARGEST_ADAPTIVE_BLOCK = 32 * 2**20 - 2**14
_padding: list[bytearray] = []


def shuffle_heap() -> None:
    """Give this process a heap layout of its own.

    Forked workers would all repeat one layout, and its luck (alignment, cache conflicts) would pass
    for a property of the variant. See Curtsinger and Berger, "Stabilizer", ASPLOS 2013.
    """
    chance = random.SystemRandom()
    _padding.extend(bytearray(chance.randrange(600, 2**size)) for size in range(11, 18))


def settle_allocator() -> None:
    """Bring malloc to the state of a long-running program, by freeing one large block.

    glibc raises its mmap and trim thresholds to fit the largest block freed so far, up to 32 MiB. Below
    that, whether a step's temporaries go back to the kernel after every call depends on what happens to
    lie at the top of the heap, and identical processes differ by tens of percent.
    """
    numpy.empty(_LARGEST_ADAPTIVE_BLOCK, numpy.uint8)


class ThreadPlacement:
    """Keeps torch's threads on separate cores, when there is one for each and none to spare.

    A resumed process often wakes with two threads on one core, where each spins waiting for the other.
    `OMP_PROC_BIND` would cure that, but it pins the main thread too, and with it every thread and
    data-loader process that the workload starts. So only the pool is pinned, and the main thread is moved.
    """

    def __init__(self) -> None:
        self._home: set[int] = set()
        chosen = any(name in os.environ for name in ("OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"))
        with suppress(AttributeError, OSError, ValueError):  # only Linux has these
            cores = _cores()
            if not chosen and 1 < torch.get_num_threads() == len(cores):
                pool = _start_pool()
                if len(pool) == len(cores) - 1:
                    self._home = cores[0]
                    for thread, core in zip(pool, cores[1:], strict=True):
                        os.sched_setaffinity(thread, core)

    def go_home(self, cpu: int | None = None) -> None:
        """Move the main thread to its core, and leave it free again. A lone thread's core is `cpu`.

        Cores differ in speed from moment to moment, so the variants of a round all start on the same one.
        """
        home = {cpu} if cpu is not None and torch.get_num_threads() == 1 else self._home
        if home and home < (allowed := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, home)
            os.sched_setaffinity(0, allowed)


def _cores() -> list[set[int]]:
    """The CPUs that we may use, grouped by physical core."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        cores.setdefault(siblings, set()).add(cpu)
    return list(cores.values())


def _start_pool() -> list[int]:
    before = set(os.listdir("/proc/self/task"))
    torch.ones(2**16, dtype=torch.uint8)
    return sorted(map(int, set(os.listdir("/proc/self/task")) - before))
