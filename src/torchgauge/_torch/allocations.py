"""The allocators' own account of tensor memory, which torch gives only to a profiler."""

import gc
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile, record_function

_MARK = "torchgauge: peak from here"
_ACCUMULATION = "torch::autograd::AccumulateGrad"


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


class AllocatorHistory(NamedTuple):
    """In order of time. Each starts with a time, a device and an address.

    A change goes on with its bytes and the allocator's total. An operator's argument goes on with its shape,
    dtype and bytes, and whether it is a parameter's gradient.
    """

    changes: list[tuple[int, str, int, int, int]]
    arguments: list[tuple[int, str, int, list[int], str, int, bool]]


def history(profiler: torch.profiler.profile, mark: str, mark_ns: int) -> AllocatorHistory:
    """What a finished capture knows of addresses, on the clock by which its first `mark` is at `mark_ns`."""
    tree = profiler.profiler.kineto_results.experimental_event_tree()  # type: ignore[union-attr]
    events = sorted(_walk(tree), key=_start)
    ahead_ns = next(_start(each) for each in events if each.name == mark) - mark_ns
    found = AllocatorHistory([], [])
    for event in events:
        fields, time_ns = event.extra_fields, _start(event) - ahead_ns
        if event.name == "[memory]":
            found.changes.append(
                (time_ns, str(fields.device), fields.ptr, fields.alloc_size, fields.total_allocated)
            )
        for given in getattr(fields, "inputs", ()):
            for each in given if isinstance(given, list) else [given]:
                if address := getattr(each, "storage_data_ptr", None):
                    dtype, sizes = str(each.dtype).removeprefix("torch."), each.sizes
                    nbytes = math.prod(sizes) * getattr(torch, dtype).itemsize
                    place = time_ns, str(each.device), address
                    found.arguments.append((*place, sizes, dtype, nbytes, event.name == _ACCUMULATION))
    return found


def with_storages(tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, torch.UntypedStorage]]:
    """Those that have memory of their own, which sparse and opaque layouts, and wrappers, do not."""
    found = []
    with torch._C.DisableTorchFunction():
        for each in tensors:
            with suppress(RuntimeError):
                storage = each.untyped_storage()
                if storage.device.type != "meta" and storage.data_ptr():
                    found.append((each, storage))
    return found


def shape_and_dtype(tensor: torch.Tensor) -> tuple[list[int], str, int]:
    """With its bytes. A nested tensor counts as flat, and no subclass is asked."""
    with torch._C.DisableTorchFunction():
        shape = [tensor.numel()] if tensor.is_nested else [*tensor.size()]
        return shape, str(tensor.dtype).removeprefix("torch."), tensor.numel() * tensor.element_size()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard, if it is a `DTensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def nodes_held_by(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The sequence numbers of the autograd nodes that these tensors keep alive."""
    nodes: set[Any] = set()
    with torch._C.DisableTorchFunction():
        for each in tensors:
            with suppress(RuntimeError):  # a view whose base was changed without gradients refuses
                nodes.add(each.grad_fn)
    new = list(nodes := nodes - {None})
    while new:
        with suppress(RuntimeError):
            earlier = {node for node, _ in new.pop().next_functions if node is not None} - nodes
            nodes |= earlier
            new += earlier
    return [each._sequence_nr() for each in nodes if hasattr(each, "_sequence_nr")]


def _live_storages() -> list[range]:
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (storage for _, storage in with_storages(tensors) if storage.device.type == "cpu")
    return [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]


def _mapped_files() -> list[range]:
    """The addresses at which this process has files mapped. Only Linux tells."""
    spans = []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, _, _, _, inode, *_ = line.split()
            if int(inode):
                spans.append(range(*(int(each, 16) for each in addresses.split(b"-"))))
    return spans
