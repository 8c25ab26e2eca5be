"""Between stored items and other forms of a batch: lists, padding, offsets and `torch.nested`."""

import itertools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import RaggedError
from .pieces import unbind
from .sizes import Dim, Shape, dim_of, each, private, product
from .storage import Loose, Packed, Rows, Storage, tail_of
from .uploads import upload

_KIND = operator.attrgetter("ndim", "dtype", "device")


def listed(items: Iterable[Any]) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise RaggedError(f"Ragged takes a list of tensors, not {type(items).__name__}")
    items = list(items)
    if not items:
        raise RaggedError("Ragged needs at least one item, but the list is empty")
    return items


def _first_leaf(items: Iterable[Any]) -> Any:
    """The first thing inside some nested lists that is no list; None if there is none."""
    for item in items:
        leaf = _first_leaf(item) if isinstance(item, list | tuple) else item
        if leaf is not None:
            return leaf
    return None


def holds_numbers(items: Sequence[Any]) -> bool:
    """Whether the items are arrays or lists of numbers, as a tokenizer gives them."""
    if isinstance(items[0], list | tuple):
        return isinstance(_first_leaf(items), numbers.Number | np.bool_)
    return isinstance(items[0], np.ndarray)


def from_numbers(items: Sequence[Any]) -> Storage:
    """Arrays or lists of numbers, with the dtype that `torch.tensor` would give them all together."""
    for index, item in enumerate(items):
        if not isinstance(item, list | tuple | np.ndarray):
            raise RaggedError(
                f"item {index} is a {type(item).__name__}, but item 0 is a {type(items[0]).__name__}"
            )
    try:
        if any(isinstance(item, np.ndarray) for item in items):
            tensors = [torch.tensor(item.copy() if isinstance(item, np.ndarray) else item) for item in items]
        else:
            values = torch.tensor(list(itertools.chain.from_iterable(items)))
            return Packed(values, len(items), (1, dim_of(map(len, items)), *values.shape[1:]), (0, 1))
    except (TypeError, ValueError, RuntimeError) as error:
        raise RaggedError(
            f"each item must be an array or a list of numbers, or of equally long lists of them: {error}"
        ) from error
    check_items(tensors)
    return Loose(tensors, bare=True)


def check_items(items: Sequence[Any], noun: str = "item") -> None:
    """Raise unless these are tensors of one rank, dtype and device."""
    if set(map(type, items)) != {Tensor} or len(set(map(_KIND, items))) != 1 or not _is_ordinary(items[0]):
        blame_item(items, noun)


def blame_item(items: Sequence[Any], noun: str = "item") -> None:
    """The slow and thorough check, which names the first item that is at fault."""
    for index, item in enumerate(items):
        if not isinstance(item, Tensor) or hasattr(item, "ragged_dims"):
            raise RaggedError(f"{noun} {index} is a {type(item).__name__}, not a tensor")
        if not _is_ordinary(item):
            raise RaggedError(f"{noun} {index} is a sparse or nested tensor; only dense ones can be batched")
        for what, own, first in zip(("rank", "dtype", "device"), _KIND(item), _KIND(items[0]), strict=True):
            if own != first:
                raise RaggedError(f"{noun} {index} has {what} {own}, but {noun} 0 has {what} {first}")


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _row_dims(dims: Sequence[Dim]) -> Rows:
    """The batch and the ragged dimensions. Items that happen to be equal count as ragged in their first."""
    ragged = [dim for dim, size in enumerate(dims) if isinstance(size, tuple)]
    return (0, *(ragged or range(1, min(2, len(dims)))))


def to_packed(data: Storage) -> tuple[Tensor, Tensor]:
    rows = _row_dims(data.dims)
    values = data.pack(rows)
    counts = each(product(data.dims[dim] for dim in rows), data.n)
    return values, upload([0, *itertools.accumulate(counts)], values.device)


def from_packed(values: Tensor, offsets: Tensor | Sequence[int], shape: Shape | None) -> Packed:
    if not isinstance(values, Tensor) or values.dim() == 0 or not _is_ordinary(values):
        raise RaggedError("from_packed takes the values as a dense tensor of rank 1 or more")
    bounds = _integers(offsets, "offsets")
    counts = tuple(map(operator.sub, bounds[1:], bounds))
    if not counts or bounds[0] != 0 or bounds[-1] != len(values):
        ends = f"run from {bounds[0]} to {bounds[-1]}" if counts else f"are {bounds}"
        raise RaggedError(f"offsets must run from 0 to the number of rows, {len(values)}, but they {ends}")
    if min(counts) < 0:
        raise RaggedError(
            f"offsets must not decrease, but item {counts.index(min(counts))} ends before it starts"
        )
    if shape is None:
        return Packed(values.view_as(values), len(counts), (1, dim_of(counts), *values.shape[1:]), (0, 1))
    dims = (1, *map(private, shape[1:]))
    rows = _row_dims(dims)
    data = Packed(values.view_as(values), len(counts), dims, rows)
    if data.counts != counts or tuple(dims[dim] for dim in tail_of(len(dims), rows)) != values.shape[1:]:
        raise RaggedError(f"values of shape {list(values.shape)} and these offsets do not make up {shape}")
    return data


def _integers(given: Tensor | Sequence[int], what: str) -> list[int]:
    try:
        return list(map(operator.index, given.tolist() if isinstance(given, Tensor) else given))
    except TypeError:
        raise RaggedError(f"{what} must be a flat sequence of integers") from None


def to_padded(data: Storage, fill: float, mask_dims: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    rank = len(data.dims)
    sizes = [data.n, *(max(each(size, 1)) for size in data.dims[1:])]
    rows = _row_dims(data.dims)
    values = data.pack(rows)
    mask = torch.ones([data.n] + [1] * (rank - 1), dtype=torch.bool, device=values.device)
    for dim in rows[1:]:
        lengths = upload(each(data.dims[dim], data.n), values.device)
        positions = torch.arange(sizes[dim], device=values.device)
        mask = mask & (positions.view([-1] + [1] * (rank - 1 - dim)) < lengths.view([-1] + [1] * (rank - 1)))
    padded = values.new_full(sizes, fill)
    real = mask.reshape([sizes[dim] for dim in rows])
    padded.permute(*rows, *tail_of(rank, rows))[real] = values
    if mask_dims is not None:
        full = {0, *(dim % rank for dim in mask_dims)}
        mask = mask.expand([sizes[dim] if dim in full else -1 for dim in range(rank)])
    return padded, mask


def crop(padded: Tensor, mask: Tensor | Sequence[int]) -> list[Tensor]:
    """The real part of each item of a padded batch."""
    if not isinstance(mask, Tensor) or (mask.dim() == 1 and mask.dtype != torch.bool):
        lengths = _integers(mask, "lengths")
        if padded.dim() < 2 or len(lengths) != len(padded):
            raise RaggedError(f"got {len(lengths)} lengths for a padded batch of shape {list(padded.shape)}")
        for index, length in enumerate(lengths):
            if not 0 <= length <= padded.shape[1]:
                raise RaggedError(f"item {index} has length {length}, outside 0 to {padded.shape[1]}")
        return [item[:length] for item, length in zip(unbind(padded), lengths, strict=True)]
    if mask.dtype != torch.bool and (mask.is_floating_point() or ((mask != 0) & (mask != 1)).any()):
        raise RaggedError("the mask must be boolean, or integers that are all 0 or 1")
    items = []
    for index, (item, real) in enumerate(
        zip(unbind(padded), _aligned(mask.bool().cpu(), padded), strict=True)
    ):
        spanned = [dim for dim in range(item.dim()) if real.shape[dim] != 1]
        if not spanned and not real.all():
            spanned = [dim for dim in range(item.dim()) if item.shape[dim] == 1][:1]
        box = torch.ones_like(real)
        for dim in spanned:
            kept = real.movedim(dim, 0).flatten(1).any(1) if real.dim() > 1 else real
            box = box & kept.view([-1] + [1] * (real.dim() - 1 - dim))
            count = int(kept.sum())
            if kept[:count].all():
                item = item.narrow(dim, 0, count)
            else:
                item = item.index_select(dim, kept.nonzero().squeeze(1).to(item.device))
        if not torch.equal(box, real):
            raise RaggedError(f"the mask of item {index} does not select a rectangular block")
        items.append(item)
    return items


def _aligned(mask: Tensor, padded: Tensor) -> Tensor:
    """The mask at the batch's rank. It may lack the last dimensions (sequences) or the first (images)."""
    missing = [1] * (padded.dim() - mask.dim())
    sizes = list(mask.shape)
    readings = {tuple(sizes + missing), tuple(sizes[:1] + missing + sizes[1:])}
    fitting = [
        shape
        for shape in readings
        if len(shape) == padded.dim()
        and shape[:1] == padded.shape[:1]
        and all(size in (1, full) for size, full in zip(shape, padded.shape, strict=True))
    ]
    if len(fitting) == 2 and mask.dim() == 2:
        fitting = [tuple(sizes + missing)]  # (batch, length) is by convention the mask of a sequence.
    if len(fitting) != 1:
        problem = "could be read in two ways against" if fitting else "does not fit"
        raise RaggedError(
            f"a mask of shape {sizes} {problem} a batch of shape {list(padded.shape)}; "
            "give it the batch's rank, with size 1 in the dimensions that are not ragged"
        )
    return mask.reshape(fitting[0])


def to_nested(data: Storage, layout: torch.layout) -> Tensor:
    if layout == torch.strided:
        return torch.nested.as_nested_tensor(list(data.items()), layout=layout)
    rows = _row_dims(data.dims)
    if layout != torch.jagged:
        raise RaggedError(f"torch.nested has the layouts torch.jagged and torch.strided, not {layout}")
    if len(rows) != 2:
        raise RaggedError(
            f"the jagged layout takes exactly one ragged dimension, and this batch has {len(rows) - 1}; "
            "use layout=torch.strided"
        )
    values, offsets = to_packed(data)
    lengths = each(data.dims[rows[1]], 1)
    nested = torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )
    for dim in range(1, rows[1]):
        nested = nested.transpose(dim, dim + 1)
    return nested


def from_nested(nested: Any) -> Storage:
    if not getattr(nested, "is_nested", False):
        raise RaggedError(f"from_nested takes a torch.nested tensor, not a plain {type(nested).__name__}")
    if nested.layout == torch.jagged and nested.lengths() is None and not isinstance(nested.shape[1], int):
        offsets = nested.offsets().tolist()
        if offsets[0] == 0 and offsets[-1] == len(nested.values()):
            return from_packed(nested.values(), offsets, None)
    items = Loose(listed(nested.unbind()), bare=True)
    rows = _row_dims(items.dims)
    return Packed(items.pack(rows), items.n, items.dims, rows)
