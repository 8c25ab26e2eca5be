"""A batch of sequences as traced code sees it, and the ways there and back."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.ragged import inside_custom_function
from torchgauge._torch.tracing import opaque_property, traced_hollow_tensor, with_varying_length

from .. import varlen
from ..batch import Ragged
from ..sizes import RaggedSize, dim_of, each, has_empty
from ..storage import Packed, tail_of
from ..strides import Strides, every_other, largest, placed_like


class RuledSize(RaggedSize):
    """A length that traced code can recognise without reading it."""

    __slots__ = ("ruler",)
    ruler: "Ruler"


class Ruler:
    """The lengths of a batch, as tensors. Equal lengths have one ruler, which traced code can compare."""

    def __init__(self, lengths: tuple[int, ...], device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.size: Any = dim_of(lengths)
        if isinstance(self.size, tuple):
            self.size = RuledSize(lengths)
            self.size.ruler = self
        with torch.inference_mode(False):
            self.offsets = with_varying_length(
                torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
            )
            # A number would be a constant of the graph, and a size is not. Sizes below 2 are constants too.
            self.bound = with_varying_length(torch.empty(varlen.bound(lengths), 0, device=device))

    device_offsets = opaque_property(
        lambda self: with_varying_length(varlen.offsets_on(self.device, self.lengths))
    )


_ruler = functools.lru_cache(maxsize=64)(Ruler)


class Stream:
    """Packed rows, and the places of the batch and of the length among the dimensions."""

    def __init__(self, values: Tensor, ruler: Ruler, batch: int, length: int) -> None:
        self.values, self.ruler, self.batch, self.length = values, ruler, batch, length

    def whole(self) -> Tensor:
        """The items end to end in a batch of one, which has the strides that an item has in the loop."""
        return self.values.unsqueeze(0).movedim((0, 1), (self.batch, self.length))

    def shape(self) -> list[Any]:
        sizes: list[Any] = list(self.whole().shape)
        sizes[self.batch], sizes[self.length] = self.ruler.offsets.shape[0] - 1, self.ruler.size
        return sizes

    def storage(self) -> Packed:
        rank, rows, lengths = self.values.dim() + 1, (self.batch, self.length), self.ruler.lengths
        sizes = dict(
            zip((*rows, *tail_of(rank, rows)), (1, dim_of(lengths), *self.values.shape[1:]), strict=True)
        )
        return Packed(self.values, len(lengths), tuple(sizes[dim] for dim in range(rank)), rows)

    def placement(self) -> Strides | None:
        whole, dims = self.whole(), self.storage().dims
        if whole.is_contiguous():
            return None
        placement = placed_like(whole, dims) or Strides(dims)
        return placement if _arrangement(whole)[1] else placement.then(every_other, ())


def _arrangement(tensor: Tensor) -> tuple[list[int], bool]:
    """The order of the dimensions in memory, and whether they leave no gaps."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return [dim for dim in order if tensor.shape[dim] > 1], tensor.permute(order).is_contiguous()


def _given(x: Ragged) -> Stream | bool:
    """A batch from outside the graph; False if it is no stream. Dynamo asks several times for each call."""
    state = vars(x)
    if "_data" not in state and "_made" not in state:
        return True  # Dynamo's stand-in for a batch of this graph, whose attributes it keeps elsewhere.
    if "_data" not in state:
        stream = x._made
    else:
        if state.get("_described", (None,))[0] is not x._data or x._described[1] != x.requires_grad:
            x._described = x._data, x.requires_grad, _describe(x)
        stream = x._described[2]
    root = x if x._root is None else x._root
    if stream is None or root._links or inside_custom_function():
        return False
    with_varying_length(stream.values)
    return stream


def _describe(x: Ragged) -> Stream | None:
    data, batch = x._data, x._batch
    if type(x) is not Ragged or not isinstance(data, Packed) or batch is None or data.dims[batch] != 1:
        return None
    values, rows = data.values, data.rows
    if rows == (batch,) and len(data.dims) > 1 + values.is_floating_point() and values.is_contiguous():
        with torch.enable_grad():  # Sequences that happen to be equally long.
            values, rows = values.flatten(0, 1), (batch, tail_of(len(data.dims), rows)[0])
    if len(rows) != 2 or rows[0] != batch or has_empty(data.dims):
        return None
    stream = Stream(values, _ruler(each(data.dims[rows[1]], data.n), values.device), *rows)
    whole = stream.whole()
    # Only with the loop's strides do `contiguous` and `reshape` copy where the loop's do.
    if x._placement is None:
        return stream if whole.is_contiguous() else None
    return stream if _arrangement(whole) == _arrangement(x._placement.shadow(largest(data.dims))) else None


Ragged._given = opaque_property(_given)


def stream_of(x: Ragged) -> Stream | None:
    given = x._given
    if isinstance(given, bool):
        return x._made if given else None
    return given


def batch_of(whole: Tensor, ruler: Ruler, batch: int, length: int, base: Ragged | None = None) -> Ragged:
    """The batch of a result, which may be a view of `base`."""
    out = traced_hollow_tensor(Ragged)
    out._made = Stream(whole.movedim((batch, length), (0, 1)).squeeze(0), ruler, batch, length)
    if base is not None:
        out._root = base if base._root is None else base._root
    return out
