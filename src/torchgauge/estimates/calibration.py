"""Measuring the local CPU or GPU, and fitting the cost model to it."""

import functools
import math
import mmap
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import psutil
import torch
from msgspec.structs import replace
from torch import nn

from torchgauge.estimates import devices
from torchgauge.estimates.calibration_probes import probe_calls
from torchgauge.estimates.fitting import Observation, adjusted, fit_additive
from torchgauge.estimates.hosts import host_speed_from
from torchgauge.estimates.replay import sample_calls
from torchgauge.estimates.timing import kernel_seconds, terms_of
from torchgauge.measure import resources
from torchgauge.operators.formulas import work_of
from torchgauge.operators.work import Work
from torchgauge.records.device import Device, precision_of
from torchgauge.records.oplog import Call
from torchgauge.workers import machine

_ARCHITECTURES = {6: "pascal", 7: "volta", 8: "ampere", 9: "hopper", 10: "blackwell", 12: "blackwell-rtx"}
_CLASSES = [
    f"{kind}.{width}"
    for kind in ("matmul", "convolution", "attention", "recurrent")
    for width in ("fp32", "tf32", "half")
]
# A GPU starts from coefficients fitted to real steps, which count for more than a probe run by itself.
_TRUST = {"cpu": 1.0, "gpu": 0.4}


class Calibration:
    """Hosted by a worker, and run a part at a time so that the caller can show progress."""

    def __init__(self, device_name: str, parts: int) -> None:
        self._name, self._parts, self._torch_device = device_name, parts, machine.find_device(device_name)
        self._device = self._blank()
        self._calls = [call for call in probe_calls(self._device) if (work := work_of(call)) and work.bytes]
        self._samples: dict[Call, list[float]] = defaultdict(list)
        self._host: dict[str, list[float]] = defaultdict(list)

    def measure(self, part: int) -> None:
        """Time one slice of the probes. Going round them several times averages out the machine's drift."""
        size = math.ceil(len(self._calls) / self._parts)
        calls = self._calls[part * size : (part + 1) * size]
        for call, samples in zip(calls, sample_calls(calls, self._name), strict=True):
            if not isinstance(samples, str):
                self._samples[call] += samples
        costs = _host_costs(self._torch_device)
        if self._device.backend == "cpu":
            costs |= _memory_costs(self._device.cache_bytes)
        for name, seconds in costs.items():
            self._host[name].append(seconds)

    def finish(self) -> tuple[Device, int, dict[str, float]]:
        """The device, the number of probes, and the fit's median error per kind of operator."""
        device = self._with_rates(self._device)
        observations = [
            # A step's time is in its longer operators, so those count for more.
            Observation(
                "",
                [(terms_of(work, device, call.tf32), 1)],
                seconds,
                min(1.0, max(0.1, seconds / 1e-3) ** 0.5) * _TRUST[device.backend],
            )
            for call, work, seconds in self._timed
        ]
        host = {name: max(0.0, statistics.median(values)) for name, values in self._host.items()}
        if device.backend == "cpu":
            fitted = fit_additive(observations) | host
        else:
            # A tight loop is quicker than a model's code, so the probes only give the host's speed.
            fitted = adjusted(device.coefficients, observations) | {"host.transfer": host["host.transfer"]}
        device = replace(device, coefficients=fitted, host_speed=host_speed_from(host))
        errors = defaultdict(list)
        for call, work, seconds in self._timed:
            errors[work.kind].append(abs(kernel_seconds(work, device, call.tf32) / seconds - 1))
        return device, len(self._timed), {kind: statistics.median(each) for kind, each in errors.items()}

    @functools.cached_property
    def _timed(self) -> list[tuple[Call, Work, float]]:
        return [
            (call, work, statistics.median(each))
            for call, each in self._samples.items()
            if (work := work_of(call))
        ]

    def _blank(self) -> Device:
        """What is known before measuring."""
        if self._torch_device.type == "cpu":
            return Device(
                key="",
                name="",
                backend="cpu",
                memory_bytes=psutil.virtual_memory().total,
                bytes_per_s=0,
                flops_per_s={},
                units=torch.get_num_threads(),
                cache_bytes=resources.cache_bytes(self._torch_device),
            )
        found = torch.cuda.get_device_properties(self._torch_device)
        known = devices.built_in_named(found.name)
        architecture = {(7, 5): "turing", (8, 9): "ada"}.get(
            (found.major, found.minor), _ARCHITECTURES.get(found.major, "")
        )
        return replace(known, memory_bytes=found.total_memory, usable_share=1.0) if known else Device(
            key="", name=found.name, backend="gpu", architecture="" if torch.version.hip else architecture,
            memory_bytes=found.total_memory, bytes_per_s=0,
            flops_per_s={"bf16": 0.0} if torch.cuda.is_bf16_supported(including_emulation=False) else {},
            units=found.multi_processor_count, cache_bytes=resources.cache_bytes(self._torch_device),
            coefficients=devices.coefficients_at_measured_rates(),
        )  # fmt: skip

    def _with_rates(self, device: Device) -> Device:
        """Where no datasheet gives the peaks, the best rates measured stand for them."""
        device = replace(device, origin="calibration", measured=[*_CLASSES, "streaming"], assumed=[])
        if device.bytes_per_s:
            return device
        rates: dict[str, float] = defaultdict(float)
        for call, work, seconds in self._timed:
            if work.matrix_flops:
                precision = precision_of(
                    work.dtype, call.tf32 and device.architecture not in ("pascal", "volta", "turing")
                )
                rates[precision] = max(rates[precision], work.executed_flops / seconds)
        streams = [
            (work.bytes, work.bytes / seconds) for _, work, seconds in self._timed if work.kind == "pointwise"
        ]
        bandwidth = max(rate for _, rate in sorted(streams)[-2:])
        return replace(device, flops_per_s={**rates, "vector": rates["fp32"]}, bytes_per_s=bandwidth)


def _seconds(
    run: Callable[[], object], before: Callable[[], object] = lambda: None, repeats: int = 9
) -> float:
    samples = []
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _host_costs(device: torch.device) -> dict[str, float]:
    """Python's and the dispatcher's share, from tensors too small to take any time themselves."""
    x = torch.ones(8, 8, device=device, requires_grad=True)
    weight, image = x.detach(), torch.ones(1, 8, 4, 4, device=device)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def chain(function: Callable[[torch.Tensor], torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        for _ in range(50):
            y = function(y)
        return y

    def each(function: Callable[[torch.Tensor], torch.Tensor], y: torch.Tensor = weight) -> float:
        return _seconds(lambda: chain(function, y), wait) / 50

    plain = each(torch.neg)
    costs = {
        "host.view": each(torch.t),
        "host.module": each(nn.Sequential(nn.ReLU())) / 2 - each(torch.relu) / 2,
        # Each node is made once and run once, beside one operator each time.
        "host.node": _seconds(lambda: chain(torch.neg, x).backward(weight), wait) / 100 - plain,
    }
    with torch.no_grad():
        if device.type == "cuda":
            kernel, host = weight.view(8, 8, 1, 1), torch.ones(2**22)
            return costs | {
                "host.operator": plain,
                "host.matmul": each(lambda y: torch.addmm(y, y, weight)),
                "host.convolution": each(lambda y: torch.conv2d(y, kernel), image),
                "host.norm": each(lambda y: torch.layer_norm(y, [8])),
                "host.transfer": _seconds(lambda: host.to(device), wait) / host.nbytes,
            }
        block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())
        evict = torch.zeros(2**20 * torch.get_num_threads())
        cold = _seconds(lambda: block(weight), lambda: evict.add_(1)) - _seconds(lambda: block(weight))
        return costs | {"host.cold": cold / 8}  # four modules and four operators


def _memory_costs(cache_bytes: int) -> dict[str, float]:
    """Seconds per byte to fault pages in and give them back, and to read from memory instead of a cache."""
    size = 2**24
    resident = torch.zeros(size, dtype=torch.uint8)

    def touch_fresh() -> None:
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as pages:
            torch.frombuffer(pages, dtype=torch.uint8).fill_(1)

    fresh = _seconds(touch_fresh, repeats=3) - _seconds(lambda: resident.fill_(1), repeats=3)
    data, evict = torch.ones(min(cache_bytes, size) // 16), torch.zeros(min(cache_bytes, 2**27) // 2)
    cold = _seconds(data.sum, lambda: evict.add_(1), 3) - _seconds(data.sum)
    return {"bytes.fresh": fresh / size, "bytes.cold": cold / data.nbytes}
