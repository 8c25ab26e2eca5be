"""Convolution, pooling and resampling, on buckets of items of similar size, or on a GPU on tiles.

Each operator pads its own buckets afresh from the packed rows, so nothing computed from padding ever
reaches the next one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import patches, planning, storage, strips, tiles
from ..arguments import count_items, leaves, per_item
from ..batch import Ragged, from_dense, from_rows, wrap
from ..buckets import by_bucket
from ..dispatch import TorchOp, handles, name_of, named
from ..fallback import across
from ..pieces import split
from ..planning import equal_groups, plan, seconds
from ..products import autocast_dtype, rows_times
from ..sizes import Dim, RaggedSize, each, has_empty, product, total, transform
from ..storage import FEW_CHANNELS, Loose, is_planar
from ..tiles import WindowAxis
from . import positions
from .pointwise import has_large_items, prefers_items
from .reductions import mean
from .rowwise import is_shared

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Stacking items of equal size saves calls and costs a copy, which pays up to this many elements each.
_STACKED_ELEMENTS = {"cpu": 8_192}
_STACKED_ELEMENTS_ELSEWHERE = 1 << 20
_WIDE_KERNEL = 49
_ONEDNN_ELEMENTS = 20_480  # For a larger image the loop too gets oneDNN.
_MANY_PIXELS = 512  # Enough for one item's product with a weight to run at full speed.


def _spatial_rank(func: TorchOp, x: Any) -> int | None:
    """The 2 of `conv2d`, if `x` is a batch of images for it with even channels and no empty item."""
    rank = _rank_in_name(func)
    if not isinstance(x, Ragged) or len(dims := x._data.dims) != rank + 2:
        return None
    return rank if x._is_plain() and isinstance(dims[1], int) and not has_empty(dims) else None


@functools.cache
def _rank_in_name(func: TorchOp) -> int:
    return next(int(letter) for letter in name_of(func) if letter.isdigit())


def _channels(x: Ragged) -> int:
    """`x.shape[1]`, without the cost of a `Shape`."""
    return cast(int, x._data.dims[1])


def _per_axis(value: Any, rank: int) -> Sequence[int]:
    """Python's own ints, as sizes are made of them and cached. Empty for what torch will refuse."""
    try:
        values = list(map(operator.index, value if isinstance(value, (list, tuple)) else (value,)))
    except TypeError:
        return []
    return values * rank if len(values) == 1 else values


def _window_counts(x: Ragged, *settings: Any, ceil: bool = False) -> list[Dim] | None:
    """The output sizes for a kernel, stride, padding and dilation; None if some item is too small."""
    sides = x._data.dims[2:]
    axes = [_per_axis(setting, len(sides)) for setting in settings]
    if any(len(axis) != len(sides) for axis in axes) or min(axes[1]) < 1:
        return None
    sizes = [_counts_along(*axis, ceil) for axis in zip(sides, *axes, strict=True)]
    return sizes if all(min(each(size, 1)) > 0 for size in sizes) else None


@functools.lru_cache(maxsize=256, typed=True)
def _counts_along(size: Dim, kernel: int, stride: int, padding: int, dilation: int, ceil: bool) -> Dim:
    return transform(size, lambda own: _windows(own, kernel, stride, padding, dilation, ceil))


def _windows(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil: bool) -> int:
    count = (size + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * ceil) // stride + 1
    return count - (ceil and (count - 1) * stride >= size + padding)


def _axes(x: Ragged, *settings: Any) -> tuple[WindowAxis, ...]:
    """From a kernel, a stride, a padding and a dilation."""
    return tuple(map(WindowAxis, *(_per_axis(setting, x.dim() - 2) for setting in settings)))


def _is_narrow(x: Ragged, outputs: int) -> bool:
    """Whether these are large images of few channels, on which no call beats the loop's own."""
    data, channels = x._data, _channels(x)
    if max(channels, outputs) >= FEW_CHANNELS or planning.is_accelerator(x.device):
        return False
    return tuple in map(type, data.dims) and total(product(data.dims[2:]), data.n) >= storage.PLANE * data.n


def _takes_strips(x: Ragged, outputs: int, *others: Any) -> bool:
    tracked = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in (x, *others))
    return x.dim() == 4 and _is_narrow(x, outputs) and not tracked


def _takes_patches(x: Ragged, weight: Tensor, bias: Tensor | None) -> bool:
    """A network's first layer, on images for which the loop too would cut patches."""
    small = _is_narrow(x, 1) and x.numel() <= _ONEDNN_ELEMENTS * x._data.n
    return small and patches.can_run(x, weight, bias)


def _as_in_loop(x: Ragged, op: Callable[[Tensor], Tensor]) -> Ragged:
    return wrap(Loose([op(part.contiguous()) for part in x._data.slices()]), 0)


def _tiled(
    x: Ragged,
    op: Callable[[Tensor, list[int]], Tensor],
    axes: tuple[WindowAxis, ...],
    sizes: Sequence[Dim],
    cell_s: float,
    fill: float = 0,
) -> Ragged | None:
    """The result by tiles, where those are the way."""
    sides = planning.is_accelerator(x.device) and x.ragged_dims and tiles.sides_for(axes, x._data.dims[1])
    return tiles.by_tile(op, x, axes, sides, sizes, cell_s, fill) if sides else None


def _windowed(
    x: Ragged,
    op: Callable[[Tensor], Tensor],
    sizes: Sequence[Dim],
    *,
    channels: int,
    cell_s: float,
    setup_s: float = 0,
    fill: float = 0,
) -> Ragged:
    """Run `op` by bucket. `cell_s` is its time per output position, and `channels` those of the output.

    `setup_s` is what a convolution spends before each call. On a GPU that is a plan for each new shape.
    """
    data, device = x._data, x.device
    positions = total(product(sizes), data.n)
    if setup_s and planning.is_accelerator(device):
        inputs = data.dims[2:]
        buckets = planning.ladder(inputs, data.n, cell_s * positions / total(product(inputs), data.n))
    else:
        copy_s = seconds(device, copied=1.5 * (x.numel() / positions + channels))
        buckets = plan(device, sizes, data.n, cell_s, copy_s, setup_s)
    x = x._by_rows((0, *range(2, x.dim())))
    return by_bucket(lambda _, block: op(block), [x], buckets, [dict(enumerate(sizes, 2))], fill)[0]


def _as_stored(weight: Tensor, x: Ragged) -> Tensor:
    """The weight in the dtype and the order that torch would otherwise convert it to for every bucket."""
    if x.ragged_dims and weight.dim() in _CHANNELS_LAST:
        weight = weight.to(autocast_dtype(weight.device, weight.dtype))
        return weight.contiguous(memory_format=_CHANNELS_LAST[weight.dim()])
    return weight


def _keeps_pixels(rank: int, stride: Any, padding: Any, dilation: Any) -> bool:
    """Whether a kernel of one tap, with these settings, maps each pixel to itself."""
    unpadded = padding in ("same", "valid") or _per_axis(padding, rank) == [0] * rank
    return unpadded and _per_axis(stride, rank) == [1] * rank == _per_axis(dilation, rank)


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
    rank = _spatial_rank(func, x)
    if rank is None or not is_shared(weight, bias, stride, padding, dilation) or weight.dim() != rank + 2:
        return NotImplemented
    if not x.ragged_dims:
        return from_dense(func(x.to_dense(), weight, bias, stride, padding, dilation, groups), 0, x._data.n)
    shape = weight.shape
    kernel = shape[2:]
    taps = kernel.numel()
    if (
        taps == groups == 1
        and shape[1] == x._data.dims[1]
        and (bias is None or bias.shape == (shape[0],))
        and _keeps_pixels(rank, stride, padding, dilation)
    ):
        return _of_pixels(x, weight.flatten(1), bias)
    # On a small plain kernel the loop's own call is faster than strips.
    spread = taps >= _WIDE_KERNEL or max(_per_axis(dilation, 1), default=1) > 1
    if (
        spread
        and groups == 1
        and not isinstance(padding, str)
        and _takes_strips(x, len(weight), weight, bias)
    ):
        settings = kernel, stride, padding, dilation
        counts = _window_counts(x, *settings)
        pays = taps >= _WIDE_KERNEL or x.numel() <= _ONEDNN_ELEMENTS * x._data.n
        if counts and pays and min(_per_axis(padding, 2)) >= 0:
            stored = _as_stored(weight, x)
            return strips.by_strip(
                lambda strip: func(strip, stored, bias, stride, 0, dilation),
                x,
                _axes(x, *settings),
                counts,
                0,
            )
    # With channels last, oneDNN is also slower on wide kernels, where a copy of the input hardly counts.
    wide = taps >= _WIDE_KERNEL and x.is_cpu and groups == 1 and weight.shape[1] >= FEW_CHANNELS
    if (wide and has_large_items(x)) or (_is_narrow(x, len(weight)) and taps > 1):
        return _as_in_loop(x, lambda part: func(part, weight, bias, stride, padding, dilation, groups))
    if padding == "same":
        sizes = list(x._data.dims[2:])
    else:
        sizes = _window_counts(x, kernel, stride, 0 if padding == "valid" else padding, dilation)  # type: ignore[assignment]
    if sizes is None:
        return NotImplemented
    if rank == 2 and groups == 1 and padding != "same" and _takes_patches(x, weight, bias):
        axes = _axes(x, kernel, stride, 0 if padding == "valid" else padding, dilation)
        if all(axis.padding >= 0 and min(axis.kernel, axis.dilation) > 0 for axis in axes):
            return patches.by_patches(x, weight, bias, axes, sizes)
    weight = _as_stored(weight, x)
    cell_s = seconds(x.device, flops=1.2 * weight.numel(), copied=len(weight))
    axes = _axes(x, kernel, stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        if len(axes) != rank or any(axis.stride != 1 for axis in axes):
            return NotImplemented
        axes = tuple(axis._replace(padding=axis.border // 2) for axis in axes)
    out = _tiled(
        x, lambda block, step: func(block, weight, bias, step, 0, dilation, groups), axes, sizes, cell_s
    )
    if out is not None:
        return out
    return _windowed(
        x,
        lambda block: func(block, weight, bias, stride, padding, dilation, groups),
        sizes,
        channels=len(weight),
        cell_s=cell_s,
        setup_s=seconds(x.device, copied=2 * weight.numel())
        + 4e-5,  # The kernel reorders the weight each call.
    )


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
    rank = _spatial_rank(func, x)
    settings = (stride, padding, output_padding, dilation)
    if rank is None or not is_shared(weight, bias, settings) or weight.dim() != rank + 2:
        return NotImplemented
    axes = zip(
        x._data.dims[2:], weight.shape[2:], *(_per_axis(value, rank) for value in settings), strict=False
    )
    sizes = [
        transform(size, lambda k, s=s, border=d * (kernel - 1) + extra + 1 - 2 * p: (k - 1) * s + border)  # type: ignore[misc]
        for size, kernel, s, p, extra, d in axes
    ]
    if len(sizes) != rank or any(min(each(size, 1)) < 1 for size in sizes):
        return NotImplemented
    weight = _as_stored(weight, x)
    return _windowed(
        x,
        lambda block: func(block, weight, bias, stride, padding, output_padding, groups, dilation),
        sizes,
        channels=weight.shape[1] * groups,
        cell_s=seconds(x.device, flops=2 * weight.numel() / math.prod(_per_axis(stride, rank))),
        setup_s=seconds(x.device, copied=2 * weight.numel()) + 4e-5,
    )


def _pooled(
    x: Ragged, op: Callable[..., Tensor], sizes: Sequence[Dim], settings: Sequence[Any], fill: float
) -> Ragged:
    """`op` takes a tensor, a stride and a padding. `settings` are the kernel, those two, and the dilation."""
    channels = _channels(x)
    if _is_narrow(x, channels):
        return _as_in_loop(x, lambda part: op(part, *settings[1:3]))
    axes = _axes(x, *settings)
    cell_s = seconds(x.device, copied=channels * math.prod(axis.kernel for axis in axes))
    # Pooling makes no plans, so a few items are best left to the loop. So is a padding that torch refuses.
    if x._data.n > tiles.LAUNCHES and all(2 * axis.padding <= axis.kernel for axis in axes):
        out = _tiled(x, lambda block, step: op(block, step, 0), axes, sizes, cell_s, fill)
        if out is not None:
            return out
    return _windowed(
        x, lambda block: op(block, *settings[1:3]), sizes, channels=channels, cell_s=cell_s, fill=fill
    )


@handles(F.max_pool1d, F.max_pool2d, F.max_pool3d)
def _max_pool(
    func: TorchOp,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    settings = (kernel_size, stride or kernel_size, padding, dilation)
    if _spatial_rank(func, x) is None or return_indices:
        return NotImplemented
    sizes = _window_counts(x, *settings, ceil=ceil_mode) if is_shared(settings) else None
    if sizes is None or not x.dtype.is_floating_point:
        return _by_equal_size(func, x, *settings, ceil_mode)
    if _takes_strips(x, _channels(x)) and not ceil_mode:
        axes = _axes(x, *settings)
        if all(0 <= 2 * axis.padding <= axis.kernel and min(axis.kernel, axis.dilation) > 0 for axis in axes):
            return strips.by_strip(lambda strip: strips.window_maxima(strip, axes), x, axes, sizes, -math.inf)
    return _pooled(
        x,
        lambda block, *moves: func(block, kernel_size, *moves, dilation, ceil_mode),
        sizes,
        settings,
        -math.inf,
    )


@handles(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
def _avg_pool(
    func: TorchOp,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if _spatial_rank(func, x) is None:
        return NotImplemented
    settings = (kernel_size, stride or kernel_size, padding)
    rest = (ceil_mode, count_include_pad, *args)
    sizes = _window_counts(x, *settings, 1) if is_shared(settings, args, kwargs) else None
    # Where the divisor depends on the distance to the edge, the edge must be the item's own.
    if sizes is None or ceil_mode or (not count_include_pad and any(_per_axis(padding, 1))):
        return _by_equal_size(func, x, *settings, *rest, **kwargs)
    return _pooled(
        x, lambda block, *moves: func(block, kernel_size, *moves, *rest, **kwargs), sizes, (*settings, 1), 0
    )


@handles(F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
def _adaptive_avg_pool(func: TorchOp, x: Any, output_size: Any) -> Any:
    rank = _spatial_rank(func, x)
    if rank is None:
        return NotImplemented
    if x.ragged_dims and is_shared(output_size) and output_size in (1, (1,) * rank, [1] * rank):
        return mean(x, list(range(2, x.dim())), keepdim=True)
    return _by_equal_size(func, x, output_size)


@handles(F.pad)
def _pad(func: TorchOp, x: Any, pad: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Ragged) or len(pad) // 2 >= x.dim():
        return NotImplemented
    out = positions.padded(x, pad, *args, **kwargs)
    return _by_equal_size(func, x, pad, *args, **kwargs) if out is NotImplemented else out


@handles(F.instance_norm)
def _instance_norm(
    func: TorchOp, x: Any, running_mean: Any = None, running_var: Any = None, **options: Any
) -> Any:
    def normalize(part: Tensor, *running: Any, **options: Any) -> Tensor:
        # With one spatial dimension, since the CPU's backward is wrong for one image with channels last.
        return func(part.flatten(2), *running, **options).view(part.shape)

    if not isinstance(x, Ragged) or x._batch is None or not is_shared(running_mean, running_var, options):
        return NotImplemented
    tracks = running_mean is not None and running_var is not None and options.get("use_input_stats", True)
    if not x._is_plain() or x.dim() < 3:
        return across(func, (x, running_mean, running_var), options) if tracks else NotImplemented
    if not tracks:
        return _by_equal_size(normalize, x, running_mean, running_var, **options)
    # The running statistics move once, by the mean of the items' statistics, as for a plain batch.
    means, variances = (running.repeat(x._data.n, 1) for running in (running_mean, running_var))
    calls = zip(x._data.slices(), means, variances, strict=True)
    out = wrap(Loose([normalize(part, mean.data, var.data, **options) for part, mean, var in calls]), 0)
    running_mean.data.copy_(means.mean(0))
    running_var.data.copy_(variances.mean(0))
    return out


@handles(*named("group_norm interpolate local_response_norm pixel_shuffle pixel_unshuffle unfold", F))
def _on_images(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    lowest = 4 if name_of(func) in ("pixel_shuffle", "pixel_unshuffle", "unfold") else 2
    if func is F.interpolate and isinstance(x, Ragged) and is_planar(x._data.tensors[0]):
        x = x._holding([part.contiguous() for part in x._data.tensors])  # It is faster with channels last.
    return _by_equal_size(func, x, *args, **kwargs) if x.dim() >= lowest else NotImplemented


@handles(
    *named("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d lp_pool1d lp_pool2d lp_pool3d", F)
)
def _other_pool(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if _spatial_rank(func, x) is None else _by_equal_size(func, x, *args, **kwargs)


def _by_equal_size(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For operators that no padding leaves exact: a bucket holds items of one size only."""
    options = list(leaves((args, kwargs)))
    if not isinstance(x, Ragged) or not x._is_plain() or any(isinstance(leaf, Ragged) for leaf in options):
        return NotImplemented
    n = count_items(func, (x, options))
    varying = [leaf.values for leaf in options if isinstance(leaf, RaggedSize)]
    if not x.ragged_dims and not varying:
        return from_dense(func(x.to_dense(), *args, **kwargs), 0, n)
    keys = list(zip(*(each(size, n) for size in x._data.dims), *varying, strict=True))
    stacking_pays = x.numel() < n * _STACKED_ELEMENTS.get(x.device.type, _STACKED_ELEMENTS_ELSEWHERE)
    groups = equal_groups(keys).values() if stacking_pays else [[item] for item in range(n)]
    slices, calls = x._data.slices(), per_item((args, kwargs), n)
    outs: list[Any] = [None] * n
    for group in groups:
        own_args, own_kwargs = calls[group[0]]
        if len(group) == 1:
            outs[group[0]] = func(slices[group[0]], *own_args, **own_kwargs)
            continue
        out = func(torch.cat([slices[item] for item in group]), *own_args, **own_kwargs)
        for item, part in zip(group, split(out, [1] * len(group)), strict=True):
            outs[item] = part
    result = wrap(Loose(outs), 0)
    return wrap(result._packed(), 0) if stacking_pays else result
