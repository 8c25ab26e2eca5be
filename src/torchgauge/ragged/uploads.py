"""Sizes and indices on their way to the device: without waiting for it, and once per batch."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchgauge._torch.ragged import state_of_dispatch_mode

_Kept = TypeVar("_Kept")
_MOST_KEPT = 24  # A ResNet needs 12 for a batch.
_kept: dict[Hashable, tuple[Any, int]] = {}
_in_graphs: dict[int, Any] = {}  # A CUDA graph reads these at every replay.
_lock = threading.Lock()


def _is_live_gpu(device: torch.device) -> bool:
    """Fake tensors can name a GPU on a machine that has none."""
    return device.type == "cuda" and torch.cuda.is_available()


def upload(numbers: np.ndarray | Sequence[int], device: torch.device, dtype: Any = None) -> Tensor:
    """`torch.tensor(numbers, device=device)`, which would wait for all the work in the device's queue."""
    host = torch.as_tensor(numbers, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if _is_live_gpu(device) else host.to(device)


def kept(make: Callable[..., _Kept], device: torch.device, *args: Hashable) -> _Kept:
    """`make(device, *args)`, whose tensors serve every layer that asks for the same."""
    state = state_of_dispatch_mode()
    store = _kept if state is None else state.setdefault("kept_for_ragged", {})
    on_gpu = _is_live_gpu(device)
    stream = torch.cuda.current_stream(device).cuda_stream if on_gpu else 0
    recording = on_gpu and torch.cuda.is_current_stream_capturing()
    key = (make, device, args)
    entry = store.get(key)
    # Another stream could run ahead of the copy. Recording a graph starts by waiting for all of them.
    if entry is None or (entry[1] != stream and not recording):
        with torch.inference_mode(False):  # Autograd may have to save these for a later call.
            entry = make(device, *args), stream
    if recording:
        _in_graphs[id(entry[0])] = entry[0]
        return entry[0]
    with _lock:
        store.pop(key, None)
        store[key] = entry
        if len(store) > _MOST_KEPT:
            del store[next(iter(store))]
    return entry[0]
