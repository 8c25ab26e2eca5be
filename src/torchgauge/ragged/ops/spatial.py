"""Pooling, padding and resampling: on buckets or tiles where that is exact, else on items of one size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import strips, tiles
from ..arguments import count_items, leaves, per_item
from ..batch import Ragged, from_dense, wrap
from ..dispatch import TorchOp, handles, name_of, named
from ..fallback import across
from ..pieces import split
from ..planning import equal_groups, seconds
from ..sizes import Dim, RaggedSize, each
from ..storage import Loose, is_planar
from . import positions
from .reductions import mean
from .rowwise import is_shared
from .windows import (
    Axes,
    as_in_loop,
    axes_of,
    channels_of,
    is_narrow,
    is_tracked,
    spatial_rank,
    tiled,
    window_counts,
    windowed,
)

# Stacking items of equal size saves calls and costs a copy, which pays up to this many elements each.
_STACKED_ELEMENTS = {"cpu": 8_192}
_STACKED_ELEMENTS_ELSEWHERE = 1 << 20


def _pooling(x: Ragged, rank: int, *settings: Any, ceil: bool = False) -> tuple[Axes, Sequence[Dim]] | None:
    """The window and the output sizes; None if they differ by item, or torch will refuse them."""
    axes = axes_of(rank, *settings)
    if axes is None or any(2 * axis.padding > axis.kernel for axis in axes):
        return None
    sizes = window_counts(x._data.dims[2:], axes, ceil)
    return None if sizes is None else (axes, sizes)


def _pooled(x: Ragged, op: Callable[..., Tensor], axes: Axes, sizes: Sequence[Dim], fill: float) -> Ragged:
    """`op` takes a tensor, a stride and a padding."""
    kernel, stride, padding, _ = zip(*axes, strict=True)
    if is_narrow(x):
        return as_in_loop(x, op, stride, padding)
    channels = channels_of(x)
    cell_s = seconds(x.device, copied=channels * math.prod(kernel))
    # Pooling makes no plans, so a few items are best left to the loop.
    if x._data.n > tiles.LAUNCHES:
        out = tiled(x, lambda block, step: op(block, step, 0), axes, sizes, cell_s, fill)
        if out is not None:
            return out
    return windowed(
        x, lambda block: op(block, stride, padding), sizes, channels=channels, cell_s=cell_s, fill=fill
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
    if (rank := spatial_rank(func, x)) is None or return_indices:
        return NotImplemented
    found = _pooling(x, rank, *settings, ceil=bool(ceil_mode))
    if found is None or not x.dtype.is_floating_point:
        return _by_equal_size(func, x, *settings, ceil_mode)
    axes, sizes = found
    if rank == 2 and not ceil_mode and is_narrow(x) and not is_tracked(x):
        return strips.max_pool(x, axes, sizes)
    return _pooled(
        x, lambda block, *moves: func(block, kernel_size, *moves, dilation, ceil_mode), axes, sizes, -math.inf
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
    if (rank := spatial_rank(func, x)) is None:
        return NotImplemented
    settings = (kernel_size, stride or kernel_size, padding)
    rest = (ceil_mode, count_include_pad, *args)
    found = _pooling(x, rank, *settings, 1) if is_shared(args, kwargs) else None
    # Where the divisor depends on the distance to the edge, the edge must be the item's own.
    if found is None or ceil_mode or (not count_include_pad and any(axis.padding for axis in found[0])):
        return _by_equal_size(func, x, *settings, *rest, **kwargs)
    return _pooled(x, lambda block, *moves: func(block, kernel_size, *moves, *rest, **kwargs), *found, 0)


@handles(F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
def _adaptive_avg_pool(func: TorchOp, x: Any, output_size: Any) -> Any:
    rank = spatial_rank(func, x)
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
    scale = kwargs.get("scale_factor") if func is F.interpolate else None
    if (
        isinstance(scale, int | float)
        and scale > 1
        and isinstance(x, Ragged)
        and is_planar(x._data.tensors[0])
    ):
        x = x._holding([part.contiguous() for part in x._data.tensors])  # Channels last repays this copy.
    return _by_equal_size(func, x, *args, **kwargs) if x.dim() >= lowest else NotImplemented


@handles(
    *named("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d lp_pool1d lp_pool2d lp_pool3d", F)
)
def _other_pool(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if spatial_rank(func, x) is None else _by_equal_size(func, x, *args, **kwargs)


def _by_equal_size(func: TorchOp, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For operators that no padding leaves exact: a bucket holds items of one size only."""
    if not isinstance(x, Ragged) or not x._is_plain():
        return NotImplemented
    stacking_pays = x.numel() < x._data.n * _STACKED_ELEMENTS.get(x.device.type, _STACKED_ELEMENTS_ELSEWHERE)
    if not stacking_pays and x.ragged_dims and is_shared(*args, *kwargs.values()):
        return wrap(Loose([func(part, *args, **kwargs) for part in x._data.slices()]), 0)
    options = list(leaves((args, kwargs)))
    if any(isinstance(leaf, Ragged) for leaf in options):
        return NotImplemented
    n = count_items(func, (x, options))
    varying = [leaf.values for leaf in options if isinstance(leaf, RaggedSize)]
    if not x.ragged_dims and not varying:
        return from_dense(func(x.to_dense(), *args, **kwargs), 0, n)
    keys = list(zip(*(each(size, n) for size in x._data.dims), *varying, strict=True))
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
