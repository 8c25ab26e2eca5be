"""The product of packed rows with a weight, which is most of a ragged model's time.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also part of
torch, uses it, but only pays on many rows: just what packing provides. It is twice as fast where the vector
units are 512 bits wide. On Zen 4 they are half that, and it gains about a tenth.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchgauge._torch.ragged import has_onednn_linear, onednn_linear, runs_plainly

_FEWEST_PRODUCTS, _FEWEST_ON_ZEN_4 = 1 << 23, 1 << 27
_SHORTEST_SIDE = 32


def rows_times(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the faster library."""
    slow = mkl_is_slow() or (_mkl_lags() and rows.numel() * len(weight) >= _FEWEST_ON_ZEN_4)
    if not (slow and _onednn_pays(rows, weight, bias)):
        return F.linear(rows, weight, bias)
    flat = rows if rows.dim() == 2 else rows.flatten(0, -2)
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (rows, weight, bias))
    out = _Linear.apply(flat, weight, bias) if tracked else _forward(flat, weight, bias)
    return out if rows.dim() == 2 else out.unflatten(0, rows.shape[:-1])


def autocast_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a product takes a tensor."""
    kind = device.type
    casts = dtype.is_floating_point and dtype != torch.float64 and kind != "meta"
    return torch.get_autocast_dtype(kind) if casts and torch.is_autocast_enabled(kind) else dtype


@functools.cache
def mkl_is_slow() -> bool:
    """Whether it runs at half speed. Zen 5 brought both the wide units and AVX-VNNI."""
    return _mkl_lags() and bool(torch.cpu.get_capabilities().get("avx_vnni"))


@functools.cache
def _mkl_lags() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in name and wide and torch.backends.mkl.is_available() and has_onednn_linear()


def _onednn_pays(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    outputs, inputs = weight.shape
    if not rows.is_cpu or rows.numel() * outputs < _FEWEST_PRODUCTS or rows.shape[-1] != inputs:
        return False
    if min(outputs, inputs, rows.numel() // inputs) < _SHORTEST_SIDE:
        return False
    if bias is not None and not (bias.shape == (outputs,) and bias.is_contiguous()):
        return False
    ordinary = all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and (x.dtype, x.layout) == (torch.float32, torch.strided)
        for x in (rows, weight, bias)
        if x is not None
    )
    whole = ordinary and (weight.is_contiguous() or weight.T.is_contiguous())
    return (
        whole
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and runs_plainly()
    )


def _forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN takes a millisecond to compile a kernel for each new number of rows, and every batch brings one.
    # Rounding to one of 16 numbers per doubling makes them recur. Large products can afford a new kernel.
    (count, inputs), outputs = rows.shape, len(weight)
    step = 1 << count.bit_length() - 5
    if count % step == 0 or count * inputs * outputs >= 128 * _FEWEST_PRODUCTS:
        return onednn_linear(rows.contiguous(), weight, bias)
    # Either way of rounding copies a matrix: take the narrower one.
    if outputs < inputs:
        most, rest = rows.split_with_sizes([count - count % step, count % step])
        return torch.cat([onednn_linear(most.contiguous(), weight, bias), F.linear(rest, weight, bias)])
    padded = torch.cat([rows, rows.new_zeros(-count % step, inputs)])
    return onednn_linear(padded, weight, bias).resize_(count, outputs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight if rows.requires_grad else None)
        return _forward(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        rows, weight = ctx.saved_tensors
        of_rows, of_weight, of_bias = ctx.needs_input_grad
        return (
            rows_times(grad, weight.T) if of_rows else None,
            grad.T @ rows if of_weight else None,
            grad.sum(0) if of_bias else None,
        )
