"""Timing operators one at a time on real tensors, rebuilt from their calls."""

import ctypes
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from torchgauge._torch.fakes import schema_of
from torchgauge.cost.steps import SMALL_CALL_BYTES
from torchgauge.records.oplog import Call, Constant, TensorSpec
from torchgauge.runtime import machine
from torchgauge.runtime.capture.calls import tensors_in

# Operators take turns in groups of about this size, so that none finds the caches as its last run left them.
_GROUP_BYTES = 192 * 2**20
_ROUNDS, _ENOUGH_S = 5, 0.4
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
# name -> the position of its indices, and the size of what they index
_INDEXED: dict[str, tuple[int, Callable[[Any], int]]] = {
    "aten::embedding": (1, lambda args: args[0].shape[0]),
    "aten::_embedding_bag": (1, lambda args: args[0].shape[0]),
    "aten::embedding_dense_backward": (1, lambda args: args[2]),
    "aten::index_select": (2, lambda args: args[0].shape[args[1]]),
    "aten::gather": (2, lambda args: args[0].shape[args[1]]),
    "aten::index_add": (2, lambda args: args[0].shape[args[1]]),
    "aten::scatter_add": (2, lambda args: args[0].shape[args[1]]),
}


def footprint(call: Call) -> int:
    return sum(spec.nbytes for spec in (*call.inputs, *(call.outputs or ())))


def keep_freed_memory() -> None:
    """Stop glibc returning memory, so that no timing includes page faults: those depend on the whole step."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            tune = ctypes.CDLL(None).mallopt
            tune(_TRIM_THRESHOLD, 2**31 - 1)
            tune(_MMAP_MAX, 0)


def time_calls(calls: Sequence[Call], device_name: str, rounds: int = _ROUNDS) -> list[float | str]:
    """The median seconds of each call with its inputs freshly used, or why it could not be run."""
    device = machine.find_device(device_name)
    keep_freed_memory()
    results: list[float | str] = [""] * len(calls)
    order = list(range(len(calls)))
    random.Random(0).shuffle(order)  # The machine's drift then favours no kind of operator.
    with torch.no_grad():
        for group in _groups(calls, order):
            for at, result in zip(
                group, _time_group([calls[at] for at in group], device, rounds), strict=True
            ):
                results[at] = result
    return results


def _groups(calls: Sequence[Call], order: list[int]) -> Iterator[list[int]]:
    group, held = list[int](), 0
    for at in order:
        size = sum(spec.nbytes for spec in calls[at].inputs)
        if group and held + size > _GROUP_BYTES:
            yield group
            group, held = [], 0
        group.append(at)
        held += size
    yield group


def _time_group(calls: list[Call], device: torch.device, rounds: int) -> list[float | str]:
    trials: list[_Trial | str] = []
    for call in calls:
        try:
            trials.append(_Trial(call, device))
        except Exception as error:
            trials.append(f"{type(error).__name__}: {error}".partition("\n")[0][:200])
    for _ in range(rounds):
        for trial in trials:
            if not isinstance(trial, str) and sum(trial.samples) < _ENOUGH_S:
                trial.sample()
    return [trial if isinstance(trial, str) else statistics.median(trial.samples) for trial in trials]


class _Trial:
    """A call with real arguments, run once already."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.samples: list[float] = []
        self._call, self._device = call, device
        namespace, _, name = call.name.partition("::")
        operator = getattr(getattr(getattr(torch.ops, namespace), name), call.overload or "default")
        values = [_build(arg, device) for arg in call.args]
        if call.name in _INDEXED:
            at, bound = _INDEXED[call.name]
            values[at].copy_(torch.randint(bound(call.args), values[at].shape))
        _restore_forward_state(call, values)
        named = list(zip(schema_of(operator).arguments, values, strict=False))
        args = [value for argument, value in named if not argument.kwarg_only]
        kwargs = {argument.name: value for argument, value in named if argument.kwarg_only}
        self._run = functools.partial(operator, *args, **kwargs)
        self._small = footprint(call) < SMALL_CALL_BYTES or call.tag == "view"
        self._bytes = [
            torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage())
            for tensor in tensors_in(values)
        ]
        self.sample()
        # A first call builds plans and faults pages in, which matters unless the call is very long.
        self.samples = [seconds for seconds in self.samples if seconds > 10 * _ENOUGH_S]

    def sample(self) -> None:
        if self._device.type != "cpu":
            self.samples.append(self._on_accelerator())
            return
        if self._small:
            self._run()
        else:
            for data in self._bytes:
                data[: len(data) // 4 * 4].view(torch.float32).sum()
        start = time.perf_counter()
        self._run()
        self.samples.append(time.perf_counter() - start)

    def _on_accelerator(self) -> float:
        """The kernels' own time: they are queued behind a long one, so the device never waits for a launch."""
        setting = "tf32" if self._call.tf32 else "ieee"
        torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = setting  # type: ignore[attr-defined]
        repeats = 10 if self.samples and self.samples[-1] < 1e-4 else 1
        start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        _ballast(self._device).cos_()
        start.record()
        for _ in range(repeats):
            self._run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    return torch.zeros(2**27, device=device)


@functools.cache
def _noise(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Values in the domain of roots and logarithms, that neither overflow nor turn subnormal in a few rounds."""
    return (torch.rand(2**16, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1).to(device, dtype)


def _build(arg: Any, device: torch.device) -> Any:
    if isinstance(arg, tuple):
        return [_build(item, device) for item in arg]
    if isinstance(arg, Constant):
        return device if arg.name == "device" else getattr(torch, arg.name)
    if not isinstance(arg, TensorSpec):
        return arg
    dtype = getattr(torch, arg.dtype)
    span = (
        1 + sum((size - 1) * step for size, step in zip(arg.shape, arg.steps, strict=True))
        if arg.numel
        else 0
    )
    if dtype.is_floating_point or dtype.is_complex:
        noise = _noise(dtype, device)
        data = noise[:span].clone() if span <= len(noise) else noise.repeat(-(-span // len(noise)))
    else:
        # Zero is a valid index into anything, and a mask of ones selects as much as the capture assumed.
        data = torch.full((span,), dtype == torch.bool, dtype=dtype, device=device)
    return data.as_strided(arg.shape, arg.steps)


def _restore_forward_state(call: Call, values: list[Any]) -> None:
    """A fused recurrent kernel's backward pass reads a buffer that only its forward pass can size and fill."""
    if call.name == "aten::mkldnn_rnn_layer_backward":
        reverse, mode, hidden, layers, biases, train, both, sizes, batch_first = values[13:22]
        with torch.enable_grad():
            values[22] = torch.ops.aten.mkldnn_rnn_layer(
                *values[:7], reverse, sizes, mode, hidden, layers, biases, both, batch_first, train
            )[3]
    elif call.name == "aten::_cudnn_rnn_backward":
        results = torch.ops.aten._cudnn_rnn(*values[:3], None, *values[4:6], *values[10:20])
        values[20], values[3] = results[3:]
