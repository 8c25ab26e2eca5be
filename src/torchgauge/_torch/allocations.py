"""The CPU allocator's own account of tensor memory, which torch gives only to a profiler."""

import gc
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

_MARK = "torchgauge: peak from here"


class Allocations:
    """Tracks every CPU tensor allocation, including those inside compiled code and kernels."""

    peak_bytes: int | None = None

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """On leaving, `peak_bytes` is the most that was alive since `start_peak`."""
        with profile(profile_memory=True, use_kineto=True) as profiler:
            torch.autograd._enable_record_function(False)  # operators are not wanted, and compiling runs many
            try:
                yield
                storages, files = _live_storages(), _mapped_files()
            finally:
                torch.autograd._enable_record_function(True)
        tree = profiler.kineto_results.experimental_event_tree()  # type: ignore[union-attr]
        changes: list[tuple[int, int]] = []
        mark = None
        for event in sorted(_walk(tree), key=_start):
            if event.name == _MARK:
                mark = len(changes)
            elif event.name == "[memory]" and event.extra_fields.device.type == "cpu":
                changes.append((event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0)))
        self.peak_bytes = None if mark is None else peak_bytes(changes, mark, storages, files)

    def start_peak(self) -> None:
        torch.autograd._enable_record_function(True)
        with record_function(_MARK):
            pass
        torch.autograd._enable_record_function(False)


def peak_bytes(changes: list[tuple[int, int]], mark: int, storages: list[range], files: list[range]) -> int:
    """The most bytes alive from `changes[mark]` on, counting once what several storages share.

    Args:
        changes: An address and the size allocated there, or 0 when it is freed, in order of time.
        storages: The addresses of the tensors that are alive after the last change.
        files: The addresses of mapped files.
    """
    sizes, kept = [size for _, size in changes], []
    used, mapped = _Addresses(storages), _Addresses(files)
    for address, last in {address: at for at, (address, _) in enumerate(changes)}.items():
        kept.append(span := range(address, address + sizes[last]))
        # torch reports a mapped checkpoint as one allocation, however little of it the tensors take.
        if mapped.within(span):
            sizes[last] = used.within(span) or len(span)
    # Tensors made at import, on another thread or over a NumPy array never passed the profiler.
    seen = _Addresses(kept)
    totals = [sum(len(span) - seen.within(span) for span in used.spans)]
    alive: dict[int, int] = {}
    for (address, _), size in zip(changes, sizes, strict=True):
        totals.append(totals[-1] + size - alive.get(address, 0))
        alive[address] = size
    return max(totals[mark:])


class _Addresses:
    """The union of ranges of addresses."""

    def __init__(self, spans: list[range]) -> None:
        self.spans: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if self.spans and span.start <= self.spans[-1].stop:
                self.spans[-1] = range(self.spans[-1].start, max(self.spans[-1].stop, span.stop))
            else:
                self.spans.append(span)

    def within(self, span: range) -> int:
        """How many of them lie in `span`."""
        first = bisect_right(self.spans, span.start, key=lambda each: each.stop)
        end = bisect_left(self.spans, span.stop, key=lambda each: each.start)
        return sum(min(each.stop, span.stop) - max(each.start, span.start) for each in self.spans[first:end])


def _start(event: Any) -> int:
    return event.start_time_ns


def _walk(events: list[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _walk(event.children)


def _live_storages() -> list[range]:
    spans = []
    with torch._C.DisableTorchFunction():
        for each in gc.get_objects():
            if issubclass(type(each), torch.Tensor):
                with suppress(RuntimeError):  # sparse and opaque layouts, and wrappers, have no storage
                    storage = each.untyped_storage()
                    if storage.device.type == "cpu" and (address := storage.data_ptr()):
                        spans.append(range(address, address + storage.nbytes()))
    return spans


def _mapped_files() -> list[range]:
    """The addresses at which this process has files mapped. Only Linux tells."""
    spans = []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, _, _, _, inode, *_ = line.split()
            if int(inode):
                spans.append(range(*(int(each, 16) for each in addresses.split(b"-"))))
    return spans
