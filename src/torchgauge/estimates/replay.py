"""Timing operators one at a time on real tensors, rebuilt from their calls."""

import ctypes
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil
import torch
from msgspec.structs import replace

from torchgauge._torch.cuda_kernels import cudnn_rnn
from torchgauge._torch.fakes import schema_of
from torchgauge._torch.spinning import spin
from torchgauge.estimates.capture.calls import tensors_in
from torchgauge.estimates.device_timing import queued_seconds
from torchgauge.estimates.steps import SMALL_CALL_BYTES
from torchgauge.measure import steadying
from torchgauge.operators.formulas.calls import total_bytes
from torchgauge.records.oplog import Call, Constant, TensorSpec
from torchgauge.workers import machine

# The inputs of about this many bytes' worth of calls exist at a time.
_GROUP_BYTES = 192 * 2**20
_ROUNDS, _ENOUGH_S = 2, 0.4
_PASSES, _LEAST_S, _BUDGET_S = 3, 0.5, 6.0
_OVER_LISTS = ("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd", "aten::_amp_foreach_")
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


def keep_freed_memory() -> None:
    """Stop glibc returning memory, so that no timing includes page faults: those depend on the whole step."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            tune = ctypes.CDLL(None).mallopt
            tune(_TRIM_THRESHOLD, 2**31 - 1)
            tune(_MMAP_MAX, 0)


@functools.cache
def _placement() -> steadying.ThreadPlacement:
    return steadying.ThreadPlacement()


def time_calls(calls: Sequence[Call], device_name: str) -> list[float | str]:
    """The median seconds of each call with its inputs freshly used, or why it could not be run.

    The machine's speed drifts, so all the calls are passed over several times while that takes little time.
    """
    began, passes = time.monotonic(), [sample_calls(calls, device_name)]
    while (spent := time.monotonic() - began) < _LEAST_S or (
        len(passes) < _PASSES and spent * (1 + 1 / len(passes)) < _BUDGET_S
    ):
        passes.append(sample_calls(calls, device_name))
    return [
        next((each for each in found if isinstance(each, str)), None)
        or statistics.median(itertools.chain(*found))
        for found in zip(*passes, strict=True)
    ]


def sample_calls(calls: Sequence[Call], device_name: str) -> list[Any]:
    """A few timings of each call, or why it could not be run.

    Calls take turns in the order given, which leaves code and data about as warm as a real step does. Back
    to back, repeats of one call run up to a quarter faster than that.
    """
    device = machine.find_device(device_name)
    keep_freed_memory()
    _placement().go_home()
    shortened = list(map(_shortened, calls))
    with torch.no_grad():
        found = [
            each
            for group in _groups([call for call, _ in shortened])
            for each in _sample_group(group, device)
        ]
    return [
        samples if isinstance(samples, str) else [seconds * factor for seconds in samples]
        for samples, (_, factor) in zip(found, shortened, strict=True)
    ]


def _shortened(call: Call) -> tuple[Call, float]:
    """An optimizer's call over every parameter is timed on some of them, and scaled up by the factor."""
    if not call.name.startswith(_OVER_LISTS) or (whole := total_bytes(call.inputs)) <= _GROUP_BYTES:
        return call, 1.0
    count, stride = len(call.args[0]), math.ceil(whole / _GROUP_BYTES)
    args = tuple(
        arg[stride // 2 % count :: stride] if isinstance(arg, tuple) and len(arg) == count else arg
        for arg in call.args
    )
    part = replace(call, args=args, outputs=None)
    return part, whole / max(total_bytes(part.inputs), 1)


def _groups(calls: Sequence[Call]) -> Iterator[list[Call]]:
    group, held = list[Call](), 0
    for call in calls:
        size = total_bytes(call.inputs)
        if group and held + size > _GROUP_BYTES:
            yield group
            group, held = [], 0
        group.append(call)
        held += size
    yield group


def _sample_group(calls: list[Call], device: torch.device) -> list[list[float] | str]:
    trials: dict[int, _Trial] = {}
    faults: dict[int, str] = {}

    def attempt(at: int, action: Callable[[int], object]) -> None:
        try:
            action(at)
        except Exception as error:
            faults[at] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            trials.pop(at, None)

    for at in range(len(calls)):
        attempt(at, lambda at: trials.setdefault(at, _Trial(calls[at], device)))
    # Only once all the inputs exist does a first round leave the heap as large as later ones need it.
    for action in (lambda at: trials[at].warm_up(), *[lambda at: trials[at].sample()] * _ROUNDS):
        for at in list(trials):
            attempt(at, action)
    return [faults.get(at) or trials[at].samples for at in range(len(calls))]


class _Trial:
    """A call with real arguments."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.samples: list[float] = []
        self._device, self._tf32 = device, call.tf32
        footprint = total_bytes((*call.inputs, *(call.outputs or ())))
        if device.type == "cpu" and footprint > psutil.virtual_memory().available / 2:
            raise MemoryError("its tensors need more than half of the free memory")
        namespace, _, name = call.name.partition("::")
        operator = getattr(getattr(getattr(torch.ops, namespace), name), call.overload or "default")
        values = [_build(arg, device) for arg in call.args]
        if call.name in _INDEXED:
            at, bound = _INDEXED[call.name]
            values[at] = torch.randint(bound(call.args), values[at].shape).to(values[at])
        _make_consistent(call, values)
        named = list(zip(schema_of(operator).arguments, values, strict=False))
        args = [value for argument, value in named if not argument.kwarg_only]
        kwargs = {argument.name: value for argument, value in named if argument.kwarg_only}
        self._run = functools.partial(operator, *args, **kwargs)
        self._small = footprint < SMALL_CALL_BYTES
        self._bytes = [
            torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage())
            for tensor in tensors_in(values)
        ]

    def warm_up(self) -> None:
        self.sample()
        # A first call builds plans and faults pages in, which matters unless the call is very long.
        self.samples = [seconds for seconds in self.samples if seconds > 10 * _ENOUGH_S]

    def sample(self) -> None:
        if sum(self.samples) > _ENOUGH_S:
            return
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
        cudnn: Any = torch.backends.cudnn
        for library in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            library.fp32_precision = "tf32" if self._tf32 else "ieee"
        hold = spin if self._device.type == "cuda" else lambda _: _ballast(self._device).cos_()
        return queued_seconds(self._run, hold, self._mark)

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    return torch.zeros(2**27, device=device)


@functools.cache
def _noise(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Values in the domain of roots and logarithms, that stay normal numbers for a few rounds."""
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


def _make_consistent(call: Call, values: list[Any]) -> None:
    """Arguments that noise cannot stand for: what a recurrent kernel kept for backward, and groups' ends."""
    if call.name == "aten::mkldnn_rnn_layer_backward":
        reverse, mode, hidden, layers, biases, train, both, sizes, batch_first = values[13:22]
        with torch.enable_grad():
            values[22] = torch.ops.aten.mkldnn_rnn_layer(
                *values[:7], reverse, sizes, mode, hidden, layers, biases, both, batch_first, train
            )[3]
    elif call.name == "aten::_grouped_mm" and values[2] is not None:
        left, right, ends = values[:3]
        shared = left.shape[0] if right.dim() == 3 else right.shape[1] if left.dim() == 3 else left.shape[1]
        ends.copy_(torch.arange(1, len(ends) + 1) * shared // len(ends))
    elif call.name == "aten::_cudnn_rnn_backward":
        results = cudnn_rnn(*values[:3], None, *values[4:6], *values[10:20])
        values[20], values[3] = results[3:]
