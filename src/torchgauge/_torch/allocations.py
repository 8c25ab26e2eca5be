"""The CPU allocator's own account of tensor memory, which torch gives only to a profiler."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
                storages = _live_storages()
            finally:
                torch.autograd._enable_record_function(True)
        alive: dict[int, int] = {}
        total, peak = 0, None
        for event in sorted(_walk(profiler.kineto_results.experimental_event_tree()), key=_start):  # type: ignore[union-attr]
            if event.name == _MARK:
                peak = total
            elif event.name == "[memory]" and event.extra_fields.device.type == "cpu":
                address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
                total += max(size, 0) - alive.pop(address, 0)
                if size > 0:
                    alive[address] = size
                peak = None if peak is None else max(peak, total)
        # Tensors made at import, over a NumPy array or over a mapped file never passed the profiler.
        unseen = sum(size for address, size in storages.items() if address not in alive)
        self.peak_bytes = None if peak is None else peak + unseen

    def start_peak(self) -> None:
        torch.autograd._enable_record_function(True)
        with record_function(_MARK):
            pass
        torch.autograd._enable_record_function(False)


def _start(event: Any) -> int:
    return event.start_time_ns


def _walk(events: list[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _walk(event.children)


def _live_storages() -> dict[int, int]:
    sizes = {}
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.device.type == "cpu":
            with suppress(RuntimeError):  # sparse and opaque layouts have no storage
                sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    return sizes
