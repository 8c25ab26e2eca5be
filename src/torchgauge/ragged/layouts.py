"""The ways to hold a batch of unequal tensors, as the values of a `compare` axis.

@tg.workload(compare={"layout": layouts.ALL})
def mine(layout):
    model, items = ...
    batch = layout.pack(items)
    return tg.Step(lambda: layout.apply(model, batch), result=lambda out: layout.unpack(out, items))
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batch import Ragged
from .errors import RaggedError

Parts = Sequence[Tensor]


@dataclass(frozen=True, repr=False)
class Layout:
    """One way to hold a batch.

    `pack(items)` makes the batch. `unpack(output, like)` gives the items of an output, where `like` are the
    inputs, or tensors of the outputs' sizes if the model changes the ragged ones. `apply(model, *batches)`
    runs a model that expects a batch dimension.
    """

    name: str
    pack: Callable[[Parts], Any]
    unpack: Callable[[Any, Parts], list[Tensor]]
    apply: Callable[..., Any] = lambda model, *batches: model(*batches)

    def __repr__(self) -> str:
        return self.name


def padding_mask(items: Parts) -> Tensor:
    """The mask (items, longest) that marks the padding of `padded.pack(items)`, as attention takes it."""
    lengths = torch.tensor([len(item) for item in items], device=items[0].device)
    return torch.arange(max(map(len, items)), device=lengths.device) >= lengths[:, None]


def padding_share(items: Parts) -> float:
    """The share of `padded.pack(items)` that is padding."""
    whole = len(items) * math.prod(_largest(items))
    return 1 - sum(item.numel() for item in items) / whole if whole else 0.0


def _largest(items: Parts) -> list[int]:
    return [max(sizes) for sizes in zip(*(item.shape for item in items), strict=True)]


def _ragged_dims(items: Parts) -> list[int]:
    return [
        dim
        for dim, sizes in enumerate(zip(*(item.shape for item in items), strict=True))
        if len(set(sizes)) > 1
    ]


def _pad(items: Parts) -> Tensor:
    if any(item.requires_grad for item in items):
        return Ragged(items).to_padded()[
            0
        ]  # One backward node, where each copy would clone the whole gradient.
    batch = items[0].new_zeros(len(items), *_largest(items))
    for slot, item in zip(batch, items, strict=True):
        slot[tuple(map(slice, item.shape))] = item
    return batch


def _crop(output: Tensor, like: Parts) -> list[Tensor]:
    largest = _largest(like)
    if output.dim() != len(largest) + 1 and len(_ragged_dims(like)) != 1:
        return list(output.unbind())
    dims = [
        dim for dim in _ragged_dims(like) if dim + 1 < output.dim() and output.shape[dim + 1] == largest[dim]
    ]
    items = list(output.unbind())
    for dim in dims:
        items = [item.narrow(dim, 0, model.shape[dim]) for item, model in zip(items, like, strict=True)]
    return items


def _join(items: Parts) -> Tensor:
    """One long item in a batch of one. Ragged dimensions must be neighbours, and fold into the first."""
    dims = _ragged_dims(items) or [int(items[0].dim() > 2)]
    first, last = dims[0], dims[-1]
    joined = torch.cat([item.flatten(first, last) for item in items], first)
    return joined.unflatten(first, (-1, *[1] * (last - first)))[None]


def _split(output: Tensor, like: Parts) -> list[Tensor]:
    dims = _ragged_dims(like) or [int(like[0].dim() > 2)]
    first, last = dims[0], dims[-1]
    shapes = [item.shape[first : last + 1] for item in like]
    counts = [math.prod(shape) for shape in shapes]
    if output.dim() <= last + 1 or math.prod(output.shape[first + 1 : last + 2]) != sum(counts):
        raise RaggedError(
            f"an output of shape {list(output.shape)} cannot be split into the items again: "
            "the packed layout suits only models that treat each row by itself"
        )
    parts = output[0].flatten(first, last).split(counts, first)
    return [part.unflatten(first, shape) for part, shape in zip(parts, shapes, strict=True)]


def _unbind(output: Any, like: Parts) -> list[Tensor]:
    return list(output.unbind())


loop = Layout(
    "loop",
    pack=lambda items: [item[None] for item in items],
    unpack=lambda outputs, like: [output[0] for output in outputs],
    apply=lambda model, *batches: list(map(model, *batches)),
)
"""A list of batches of one. Slow, and right by definition."""

padded = Layout("padded", _pad, _crop)
"""A plain tensor, with zeros after each item. Right only if the model is told to ignore them, and can."""

packed = Layout("packed", _join, _split)
"""The items end to end. Right only for models that treat each row by itself."""

jagged = Layout("jagged", lambda items: Ragged(items).to_nested(torch.jagged), _unbind)
"""`torch.nested` in the jagged layout."""

strided = Layout(
    "strided", lambda items: torch.nested.as_nested_tensor(list(items), layout=torch.strided), _unbind
)
"""`torch.nested` in the strided layout."""

ragged = Layout("ragged", Ragged, _unbind)
"""`Ragged`."""

ALL = {layout.name: layout for layout in (loop, padded, packed, jagged, strided, ragged)}
"""Every layout by its label, with the loop first, as the baseline."""
