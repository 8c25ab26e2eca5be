"""Convolution of images of few channels on a CPU, as a product of their patches with the weight.

The loop's kernel does the same for each image. Here one product serves several, and writes packed rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .batch import Ragged, wrap
from .sizes import Dim, each
from .storage import Packed
from .tiles import WindowAxis

_MOST_ELEMENTS = 1 << 17  # The patches of one product stay in the cache.


def by_patches(
    x: Ragged, weight: Tensor, bias: Tensor | None, axes: Sequence[WindowAxis], sizes: Sequence[Dim]
) -> Ragged:
    """The images get no gradient. `sizes` are the result's."""
    n, matrix = x._data.n, weight.flatten(1)
    if bias is not None:
        matrix = torch.cat([matrix, bias[:, None]], 1)
    shapes = list(zip(*(each(size, n) for size in sizes), strict=True))
    images = x._data.slices()
    if matrix.requires_grad and torch.is_grad_enabled():
        values = _Product.apply(matrix, axes, shapes, *images)
    else:
        values = _product(matrix, axes, shapes, images)
    return wrap(Packed(values, n, (1, len(weight), *sizes), (0, 2, 3)), 0)


def _product(
    matrix: Tensor, axes: Sequence[WindowAxis], shapes: Sequence[tuple[int, ...]], images: Sequence[Tensor]
) -> Tensor:
    out = matrix.new_empty(sum(rows * columns for rows, columns in shapes), len(matrix))
    for start, count, patches in _patches(matrix.shape[1], axes, shapes, images):
        torch.mm(patches.T, matrix.T, out=out.narrow(0, start, count))
    return out


def _patches(
    depth: int, axes: Sequence[WindowAxis], shapes: Sequence[tuple[int, ...]], images: Sequence[Tensor]
) -> Iterator[tuple[int, int, Tensor]]:
    """For each run of output pixels, its start, its length, and its patches as columns over a row of ones.

    Each is valid until the next is asked for.
    """
    (down, across), like = axes, images[0]
    channels, taps = like.shape[1], down.kernel * across.kernel
    room = max(_MOST_ELEMENTS // depth, *(columns for _, columns in shapes))
    patches = like.new_empty(depth, room)
    patches[channels * taps :] = 1
    start = filled = 0
    margins = (across.padding, across.padding, down.padding, down.padding)
    for image, (rows, columns) in zip(images, shapes, strict=True):
        padded = torch.constant_pad_nd(image, margins) if any(margins) else image
        first = padded.storage_offset()
        _, plane, line, step = padded.stride()
        source = (
            plane,
            line * down.dilation,
            step * across.dilation,
            line * down.stride,
            step * across.stride,
        )
        target = (taps * room, across.kernel * room, room, columns, 1)
        done = 0
        while done < rows:
            if not (some := min(rows - done, (room - filled) // columns)):
                yield start, filled, patches[:, :filled]
                start, filled = start + filled, 0
                continue
            shape = (channels, down.kernel, across.kernel, some, columns)
            patches.as_strided(shape, target, filled).copy_(
                padded.as_strided(shape, source, first + done * source[3])
            )
            done, filled = done + some, filled + some * columns
    yield start, filled, patches[:, :filled]


class _Product(torch.autograd.Function):
    """The patches are many times the images' size, so the backward pass cuts them again."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, axes: Any, shapes: Any, *images: Tensor) -> Tensor:
        ctx.save_for_backward(*images)
        ctx.depth, ctx.axes, ctx.shapes = matrix.shape[1], axes, shapes
        return _product(matrix, axes, shapes, images)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), images = grads, ctx.saved_tensors
        total = grad.new_zeros(ctx.depth, grad.shape[1])
        for start, count, patches in _patches(ctx.depth, ctx.axes, ctx.shapes, images):
            # A second derivative would keep them.
            total.addmm_(patches.clone() if grad.requires_grad else patches, grad.narrow(0, start, count))
        return total.T, None, None, *itertools.repeat(None, len(images))
