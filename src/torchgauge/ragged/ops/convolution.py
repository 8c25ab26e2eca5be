"""Convolution on buckets of items of similar size, or on a GPU on tiles. Few channels have other ways."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchgauge._torch.ragged import runs_plainly

from .. import patches, shifts
from ..batch import Ragged, from_dense, from_rows, wrap
from ..dispatch import TorchOp, handles
from ..planning import seconds
from ..products import autocast_dtype, rows_times
from ..sizes import each, product, total, transform
from ..storage import FEW_CHANNELS, Loose, is_planar
from ..tiles import WindowAxis
from .pointwise import has_large_items, prefers_items
from .rowwise import is_shared
from .windows import (
    Axes,
    as_in_loop,
    axes_of,
    channels_of,
    is_narrow,
    is_tracked,
    per_axis,
    spatial_rank,
    tiled,
    window_counts,
    windowed,
)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ONE_PIXEL = WindowAxis(1, 1, 0, 1)
_WIDE_KERNEL = 49
_ONEDNN_ELEMENTS = 20_480  # For a larger image the loop too gets oneDNN.
_MOST_SHIFTED_CHANNELS, _MOST_SHIFTED_ELEMENTS = 4, 1 << 18  # Past these, oneDNN catches up.
_MANY_PIXELS = 512  # Enough for one item's product with a weight to run at full speed.


def _as_stored(weight: Tensor, x: Ragged) -> Tensor:
    """The weight in the dtype and the order that torch would otherwise convert it to for every bucket."""
    if x.ragged_dims and weight.dim() in _CHANNELS_LAST:
        weight = weight.to(autocast_dtype(weight.device, weight.dtype))
        return weight.contiguous(memory_format=_CHANNELS_LAST[weight.dim()])
    return weight


def _of_pixels(x: Ragged, weight: Tensor, bias: Tensor | None) -> Ragged:
    """A kernel that sees no neighbours is a linear map of the pixels."""
    outputs, inputs = weight.shape
    if x.numel() >= _MANY_PIXELS * inputs * x._data.n and prefers_items(x, outputs / inputs):
        parts = [rows_times(part.movedim(1, -1), weight, bias) for part in x._data.slices()]
        return wrap(Loose([part.movedim(-1, 1) for part in parts]), 0)
    rows = (0, *range(2, x.dim()))
    values = x._data.pack(rows)
    if outputs < FEW_CHANNELS and is_planar(values):
        planes = weight @ values.T if bias is None else torch.addmm(bias[:, None], weight, values.T)
        return from_rows(planes.T, x, rows)
    return from_rows(rows_times(values, weight, bias), x, rows)


def _of_planes(x: Ragged, weight: Tensor, bias: Tensor | None, axes: Axes) -> Ragged | None:
    """For narrow images in two dimensions: the result by a way that beats the loop's kernel, if any does."""
    data, (outputs, channels, _, _) = x._data, weight.shape
    elements = total(product(data.dims), data.n) / data.n
    small = elements <= _ONEDNN_ELEMENTS
    if outputs < FEW_CHANNELS:
        pays = small or (outputs <= channels <= _MOST_SHIFTED_CHANNELS and elements <= _MOST_SHIFTED_ELEMENTS)
        if (
            pays
            and all(map(shifts.suits, axes))
            and _are_plain(x, weight, bias)
            and not is_tracked(weight, bias)
        ):
            return shifts.by_shifts(x, weight, bias, axes)
        return None
    # On small images oneDNN does not repay compiling for each size. Patches that do not overlap are cheap.
    pays = small or not any(axis.border for axis in axes)
    if pays and _are_plain(x, weight, bias) and (sizes := window_counts(data.dims[2:], axes)):
        return patches.by_patches(x, weight, bias, axes, sizes)
    return None


def _are_plain(x: Ragged, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are ordinary operands of one type, and the images need no gradient."""
    images = x._data.tensors
    dtype = images[0].dtype
    for one in (weight,) if bias is None else (weight, bias):
        if type(one) not in (Tensor, torch.nn.Parameter) or not one.is_cpu or one.dtype != dtype:
            return False
    return (
        dtype in (torch.float32, torch.float64)
        and not is_tracked(*images)
        and not torch.is_autocast_enabled("cpu")
        and runs_plainly()
    )


@handles(F.conv1d, F.conv2d, F.conv3d)
def _convolution(
    func: TorchOp,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    rank = spatial_rank(func, x)
    if rank is None or not is_shared(weight, bias) or len(shape := weight.shape) != rank + 2:
        return NotImplemented
    mode = padding if isinstance(padding, str) else None
    axes = axes_of(rank, shape[2:], stride, 0 if mode else padding, dilation)
    if axes is None or mode not in (None, "valid", "same"):
        return NotImplemented
    dims, arguments = x._data.dims, (bias, stride, padding, dilation, groups)
    if tuple not in map(type, dims):
        return from_dense(func(x.to_dense(), weight, *arguments), 0, x._data.n)
    fits = groups == 1 and shape[1] == dims[1] and (bias is None or bias.shape == shape[:1])
    if fits and axes.count(_ONE_PIXEL) == rank:
        return _of_pixels(x, weight.flatten(1), bias)
    taps = shape[2:].numel()
    if mode == "same":
        if any(axis.stride != 1 for axis in axes):
            return NotImplemented
        axes = tuple(axis._replace(padding=axis.border // 2) for axis in axes)
    lopsided = mode == "same" and any(axis.border % 2 for axis in axes)
    if is_narrow(x):
        if fits and rank == 2 and not lopsided and (out := _of_planes(x, weight, bias, axes)) is not None:
            return out
        if shape[0] < FEW_CHANNELS and taps > 1:
            return as_in_loop(x, func, weight, *arguments)
    # With channels last, oneDNN is slower on wide kernels, where a copy of the input hardly counts.
    # A first layer takes that loss, since the layers after it gain more.
    wide = taps >= _WIDE_KERNEL and x.is_cpu and groups == 1 and channels_of(x) >= FEW_CHANNELS
    if wide and has_large_items(x):
        return as_in_loop(x, func, weight, *arguments)
    if (sizes := dims[2:] if lopsided else window_counts(dims[2:], axes)) is None:
        return NotImplemented
    weight = _as_stored(weight, x)
    cell_s = seconds(x.device, flops=1.2 * weight.numel(), copied=shape[0])
    out = tiled(
        x, lambda block, step: func(block, weight, bias, step, 0, dilation, groups), axes, sizes, cell_s
    )
    if out is not None:
        return out
    return windowed(
        x,
        lambda block: func(block, weight, *arguments),
        sizes,
        channels=shape[0],
        cell_s=cell_s,
        setup_s=_setup_s(weight),
    )


def _setup_s(weight: Tensor) -> float:
    """The kernel reorders the weight on each call."""
    return seconds(weight.device, copied=2 * weight.numel()) + 4e-5


@handles(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _transposed_convolution(
    func: TorchOp,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    rank = spatial_rank(func, x)
    settings = (stride, padding, output_padding, dilation)
    if rank is None or not is_shared(weight, bias, settings) or weight.dim() != rank + 2:
        return NotImplemented
    axes = zip(
        x._data.dims[2:], weight.shape[2:], *(per_axis(value, rank) for value in settings), strict=False
    )
    sizes = [
        transform(size, lambda k, s=s, border=d * (kernel - 1) + extra + 1 - 2 * p: (k - 1) * s + border)  # type: ignore[misc]
        for size, kernel, s, p, extra, d in axes
    ]
    if len(sizes) != rank or any(min(each(size, 1)) < 1 for size in sizes):
        return NotImplemented
    weight = _as_stored(weight, x)
    return windowed(
        x,
        lambda block: func(block, weight, bias, stride, padding, output_padding, groups, dilation),
        sizes,
        channels=weight.shape[1] * groups,
        cell_s=seconds(x.device, flops=2 * weight.numel() / math.prod(per_axis(stride, rank))),
        setup_s=_setup_s(weight),
    )
