"""What convolution and pooling share: reading a window's settings, and the ways to run it over a batch.

Each operator pads its own buckets or tiles afresh from the packed rows, so nothing computed from padding ever
reaches the next one.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import planning, storage, tiles
from ..batch import Ragged, wrap
from ..buckets import by_bucket
from ..dispatch import TorchOp, name_of
from ..planning import plan, seconds
from ..sizes import Dim, each, has_empty, product, total, transform
from ..storage import FEW_CHANNELS, Loose
from ..tiles import WindowAxis
from .rowwise import is_shared

Axes = tuple[WindowAxis, ...]

_TUPLES = (tuple, torch.Size)


def spatial_rank(func: TorchOp, x: Any) -> int | None:
    """The 2 of `conv2d`, if `x` is a batch of images for it with even channels and no empty item."""
    rank = _rank_in_name(func)
    if not isinstance(x, Ragged) or len(dims := x._data.dims) != rank + 2:
        return None
    return rank if x._is_plain() and isinstance(dims[1], int) and not has_empty(dims) else None


@functools.cache
def _rank_in_name(func: TorchOp) -> int:
    return next(int(letter) for letter in name_of(func) if letter.isdigit())


def channels_of(x: Ragged) -> int:
    """`x.shape[1]`, without the cost of a `Shape`."""
    return x._data.dims[1]  # type: ignore[return-value]


def per_axis(value: Any, rank: int) -> tuple[int, ...]:
    """Python's own ints, as sizes are made of them and cached. Empty for what torch will refuse."""
    try:
        values = tuple(map(operator.index, value if isinstance(value, (list, tuple)) else (value,)))
    except TypeError:
        return ()
    return values * rank if len(values) == 1 else values


def axes_of(rank: int, *settings: Any) -> Axes | None:
    """From a kernel, a stride, a padding and a dilation. None if they differ by item, or are wrong."""
    given = [setting if type(setting) in _TUPLES else (setting,) for setting in settings]
    if {*map(type, itertools.chain(*given))} == {int}:
        return _axes(rank, *given)
    return _axes(rank, *(per_axis(setting, rank) for setting in settings)) if is_shared(settings) else None


@functools.lru_cache(maxsize=256)
def _axes(rank: int, *settings: tuple[int, ...]) -> Axes | None:
    whole = [per_axis(setting, rank) for setting in settings]
    if any(len(setting) != rank for setting in whole):
        return None
    axes = tuple(map(WindowAxis, *whole))
    return (
        axes if all(min(one.kernel, one.stride, one.padding + 1, one.dilation) > 0 for one in axes) else None
    )


@functools.lru_cache(maxsize=256)
def window_counts(sides: tuple[Dim, ...], axes: Axes, ceil: bool = False) -> tuple[Dim, ...] | None:
    """The output sizes; None if some item is too small."""
    sizes = tuple(
        transform(side, functools.partial(_count, axis, ceil)) for side, axis in zip(sides, axes, strict=True)
    )
    return sizes if all(min(each(size, 1)) > 0 for size in sizes) else None


def _count(axis: WindowAxis, ceil: bool, size: int) -> int:
    kernel, stride, padding, dilation = axis
    count = (size + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * ceil) // stride + 1
    return count - (ceil and (count - 1) * stride >= size + padding)


def is_narrow(x: Ragged) -> bool:
    """Whether these are large images of few channels on a CPU, which are stored as in the loop."""
    data = x._data
    if len(data.dims) < 3 or not isinstance(channels := data.dims[1], int) or channels >= FEW_CHANNELS:
        return False
    if planning.is_accelerator(data.tensors[0].device):
        return False
    return tuple in map(type, data.dims) and total(product(data.dims[2:]), data.n) >= storage.PLANE * data.n


def is_tracked(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in operands)


def as_in_loop(x: Ragged, op: Callable[..., Tensor], *args: Any) -> Ragged:
    return wrap(Loose([op(part.contiguous(), *args) for part in x._data.slices()]), 0)


def tiled(
    x: Ragged,
    op: Callable[[Tensor, list[int]], Tensor],
    axes: Axes,
    sizes: Sequence[Dim],
    cell_s: float,
    fill: float = 0,
) -> Ragged | None:
    """The result by tiles, where those are the way."""
    sides = planning.is_accelerator(x.device) and x.ragged_dims and tiles.sides_for(axes, channels_of(x))
    return tiles.by_tile(op, x, axes, sides, sizes, cell_s, fill) if sides else None


def windowed(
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
