"""The rates at which a GPU's parts work, which turn amounts of work into the terms of `gpu.py`."""

import functools
import math
from typing import NamedTuple

from torchgauge.estimates.terms import Terms
from torchgauge.records.device import Device, precision_of

# Output tiles that GEMM libraries offer, and the share of the largest's rate that each reaches.
_TILES = ((128, 128, 1.0), (128, 64, 0.9), (64, 128, 0.9), (64, 64, 0.75), (128, 32, 0.65), (32, 128, 0.65),
          (32, 32, 0.4), (16, 64, 0.35), (64, 16, 0.35))  # fmt: skip
# Kernels written for Ampere run on later data-centre chips, but without the instructions behind their peaks.
_AMPERE_KERNELS = {"hopper": 0.62, "blackwell": 0.3}
_CACHE_BYTES_PER_UNIT_S = 5e10
# About the instruction slots that an element takes, over the slowdown of the same kernel's bytes.
_USUAL_SLOTS = {"strided": 130, "reduction.outer": 35, "transposed.staged": 300, "transposed.regroup": 300}


class Tiling(NamedTuple):
    """`flops` is what the tiles occupy the device for, and `outputs` their summed size."""

    flops: float
    outputs: float
    split: bool


def round_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step


def matrix_unit(dtype: str, device: Device, tf32: bool) -> tuple[str, float]:
    """The resource that multiplies matrices of `dtype`, `tensor` or `fp32`, and its peak rate."""
    peak = device.peak_flops_per_s(dtype, tf32)
    wide = precision_of(dtype, tf32 and "tf32" in device.flops_per_s) in ("fp32", "fp64")
    vector = wide or peak is None or device.architecture == "pascal"
    return ("fp32" if vector else "tensor"), peak or device.flops_per_s["fp32"]


def ampere_share(device: Device) -> float:
    """The share of the tensor cores' peak that is open to kernels written for Ampere."""
    return _AMPERE_KERNELS.get(device.architecture, 1.0)


def issue_rate(device: Device) -> float:
    # Parts with 64 float lanes a unit issue integer instructions beside them, which their FLOP rate omits.
    return max(device.flops_per_s["vector"], device.units * 3.3e11)


def cache_rate(device: Device) -> float:
    return max(device.units * _CACHE_BYTES_PER_UNIT_S, 1.5 * device.bytes_per_s)


def add_traffic(terms: Terms, name: str, device: Device, warm: float, cold: float = 0.0) -> None:
    """What the last kernels touched is still in the L2 cache if it is small. Weights, the `cold`, are not."""
    cached = warm / (1 + (warm / (0.6 * device.cache_bytes)) ** 3)
    terms.memory[f"memory.{name}"] = (warm - cached + cold) / device.bytes_per_s
    terms.memory[f"cache.{name}"] = cached / cache_rate(device)


def add_kernel(terms: Terms, name: str, elements: float, moved: float, device: Device) -> None:
    """Another kernel inside the operator, of a family that is bound by instructions or else by its bytes."""
    issuing, moving = elements / issue_rate(device), moved / device.bytes_per_s
    term, amount = ("issue", issuing) if _USUAL_SLOTS[name] * issuing > moving else ("memory", moving)
    terms.serial[f"{term}.{name}"] = terms.serial.get(f"{term}.{name}", 0.0) + amount
    terms.launches += 1


@functools.lru_cache(4096)
def tiled(batch: int, m: int, n: int, k: int, units: int) -> Tiling:
    """The best tiling of a product.

    Tiles are padded, the last wave of them leaves units idle, and a long k is split if tiles are few.
    """
    best = Tiling(math.inf, 0.0, False)
    for rows, columns, rate in _TILES:
        tiles = max(1, batch * math.ceil(m / rows) * math.ceil(n / columns))
        for split in {1, max(1, min(units // tiles, k // 256)), *(n for n in (2, 3, 4, 8) if k >= 2048 * n)}:
            outputs = round_up(tiles * split, units) * rows * columns
            flops = 2.0 * outputs * round_up(k / split, 16) / rate * (1.1 if split > 1 else 1.0)
            best = min(best, Tiling(flops, outputs, split > 1))
    return best
