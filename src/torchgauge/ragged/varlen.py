"""Attention on CUDA as one call on the packed rows, by the two kernels that take offsets."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from torchgauge._torch.ragged import attention_priority, efficient_on_rows, flash_on_rows

from .planning import rung
from .products import autocast_dtype
from .uploads import kept, upload

RowKernel = Literal["flash", "efficient"]

_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8  # In elements. Both kernels read 16 bytes at a time.
# A block past an item's end returns at once. Up to here there are few of them, so the rungs can be far apart.
_LOW_BOUNDS = (256, 1024)


def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU; None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else (8, 0)


def choose(
    device: torch.device, dtype: torch.dtype, widths: tuple[int, int], drops: bool, askew: bool
) -> RowKernel | None:
    """The kernel that `sdpa_kernel` allows and that gives the loop's answer, if there is one.

    `widths` are those of a key's and a value's head. `askew` is causal attention with more queries than keys,
    or fewer, where flash aligns the mask at the last key and `scaled_dot_product_attention` at the first.
    """
    level = capability(device)
    if level is None:
        return None
    dtype, switches = autocast_dtype(device, dtype), torch.backends.cuda
    widest = 256 if level in ((8, 0), (9, 0), (10, 0)) else 192  # The others lack the shared memory.
    flash = dtype in _HALVES and level >= (8, 0) and widths[0] == widths[1] <= widest and not askew
    flash = flash and (switches.is_flash_attention_available() or not switches.is_built())
    # With offsets, this kernel's forward and backward are not known to draw the same dropout mask.
    efficient = not drops and (
        dtype in (torch.float16, torch.float32) or (dtype in _HALVES and level >= (8, 0))
    )
    for backend in attention_priority():
        if backend == SDPBackend.FLASH_ATTENTION.value and flash and switches.flash_sdp_enabled():
            return "flash"
        if (
            backend == SDPBackend.EFFICIENT_ATTENTION.value
            and efficient
            and switches.mem_efficient_sdp_enabled()
        ):
            return "efficient"
        if backend == SDPBackend.MATH.value and switches.math_sdp_enabled():
            break
    return None


def offsets_on(device: torch.device, lengths: tuple[int, ...]) -> Tensor:
    return kept(_offsets, device, lengths)


def _offsets(device: torch.device, lengths: tuple[int, ...]) -> Tensor:
    return upload([0, *itertools.accumulate(lengths)], device, torch.int32)


def bound(lengths: Sequence[int]) -> int:
    """What the kernels get for the longest length. It only sizes their grid, and may not exceed the rows."""
    longest = max(lengths)
    return min(next((side for side in _LOW_BOUNDS if longest <= side), rung(longest)), sum(lengths))


def attend(
    kernel: RowKernel,
    operands: Sequence[Tensor],
    offsets: Sequence[Tensor],
    bounds: Sequence[int],
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """The operands are (rows, heads, width). Offsets and bounds are the queries', and then the keys'."""
    query, key, value = (x.to(autocast_dtype(x.device, x.dtype)) for x in operands)
    width = value.shape[2]
    if scale is None and query.shape[2] % _ALIGNMENT:
        scale = query.shape[2] ** -0.5
    if kernel == "efficient" and key.shape[1] != query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    operands = [_aligned(x) for x in (query, key, value)]
    if kernel == "flash":
        out = flash_on_rows(operands, offsets, bounds, dropout, causal, scale)
    else:
        out = efficient_on_rows(operands, offsets, bounds, causal, scale)
    return out[..., :width].contiguous() if width % _ALIGNMENT else out


def _aligned(x: Tensor) -> Tensor:
    if x.shape[2] % _ALIGNMENT:
        return F.pad(x, (0, -x.shape[2] % _ALIGNMENT)).contiguous()
    start = 0 if torch.compiler.is_compiling() else x.storage_offset()
    steps = x.stride()
    if (
        steps[2] == 1
        and all(step > 0 and step % _ALIGNMENT == 0 for step in steps[:2])
        and start % _ALIGNMENT == 0
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)
