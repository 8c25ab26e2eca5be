"""How a batch's items would lie in memory in the loop, which decides what shares memory there.

A `Ragged` has a layout of its own. Yet `contiguous` and `reshape` must copy just where the loop's do, or a
write would reach other elements than it does there.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchgauge._torch.ragged import runs_plainly

from .errors import RaggedError
from .sizes import Dim, RaggedSize, product

_MOST_STEPS = 8
_Answer = TypeVar("_Answer")


def remembered(function: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """A cache for questions about a placement. A step that has a slice or a ragged size cannot be hashed."""
    cached = functools.lru_cache(maxsize=128)(function)

    def ask(*args: Any) -> _Answer:
        try:
            return cached(*args)
        except (TypeError, RaggedError):
            return function(*args)

    return ask


def dense_like(shadow: Tensor, **options: Any) -> Tensor:
    """`torch.empty_like`, which is slow for tensors without data."""
    strides = shadow.stride()
    # A broadcast dimension has no say in the order, and keeps its place.
    ordered = iter(
        sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim])
    )
    order = [next(ordered) if stride else dim for dim, stride in enumerate(strides)]
    return torch.empty_permuted(shadow.shape, order, **options or {"device": "meta"})


def every_other(shadow: Tensor) -> Tensor:
    """Stands for a view that leaves gaps."""
    return shadow.new_empty_strided(shadow.shape, [2 * stride for stride in shadow.stride()])


_KEEP_EVERY_ELEMENT = {Tensor.permute, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze, dense_like, None}
_SLICES = {operator.getitem, Tensor.expand, Tensor.narrow, Tensor.select}


class ByItem(tuple[int, ...]):
    """A ragged size among the arguments of a step. Unlike a `RaggedSize`, it can be the key of a cache."""

    __slots__ = ()


class Strides(NamedTuple):
    """A dense tensor for each item, and the views that were taken of it. They are only run when asked."""

    dims: tuple[Dim, ...]
    order: tuple[int, ...] | None = None  # The dimensions, from the outermost in memory. None if sorted.
    steps: tuple[tuple[Any, Any], ...] = ()  # A function and its arguments, or None and a choice of items.

    def then(self, view: Callable[..., Tensor] | None, args: Any) -> "Strides":
        return Strides(self.dims, self.order, (*self.steps, (view, args)))

    def copied(self, dims: tuple[Dim, ...]) -> "Strides | None":
        """That of a new tensor which keeps the order of the dimensions, as pointwise results do."""
        if not self.steps or self.steps[-1][0] is dense_like:
            return self
        if len(self.steps) < _MOST_STEPS:
            return self.then(dense_like, ())
        return _condensed(self, dims)

    def shadow(self, item: int) -> Tensor:
        """A tensor without data that has the sizes and strides of one item in the loop."""
        calls = []
        for view, args in reversed(self.steps):
            if view is None:
                item = args[item]
            else:
                calls.append((view, _for_item(args, item)))
        recipe = (sizes_of(self.dims, item), self.order, tuple(reversed(calls)))
        if runs_plainly():
            try:
                return _remembered_shadow(*recipe)
            except TypeError:  # Slices cannot be hashed before Python 3.12.
                pass
        return _shadow(*recipe)

    def telling_items(self, dims: tuple[Dim, ...]) -> list[int]:
        """The largest item, and then those that may differ from it in whether they are contiguous.

        Strides do not count in a dimension of size 1, and a slice may take a small item whole.
        """
        views = {view for view, _ in self.steps}
        sliced = views - _KEEP_EVERY_ELEMENT
        items = [largest(dims)]
        if not sliced <= _SLICES:  # Of other views nothing is known.
            items += next((range(len(sizes)) for sizes in dims if isinstance(sizes, tuple)), ())
        for sizes in dims if None in views else (*dims, *self.dims):
            if isinstance(sizes, tuple) and (sliced or 1 in sizes):
                items.append(sizes.index(min(filter(None, sizes))))
                if sliced:
                    items.append(sizes.index(max(sizes)))
        return list(dict.fromkeys(items))

    def contiguous_items(self, dims: tuple[Dim, ...], memory_format: torch.memory_format) -> dict[int, bool]:
        """Whether each of the `telling_items` is contiguous."""
        items = self.telling_items(dims)
        return {item: self.shadow(item).is_contiguous(memory_format=memory_format) for item in items}

    def overlaps(self, other: "Strides", item: int) -> bool:
        """Whether two views of one tensor may have an element of this item in common."""
        if self.dims != other.dims or any(view is None for view, _ in (*self.steps, *other.steps)):
            return True
        marks = torch.zeros(sizes_of([product(self.dims)], item), dtype=torch.bool, device="cpu")
        ours, theirs = (
            marks.as_strided(shadow.shape, shadow.stride(), shadow.storage_offset())
            for shadow in (self.shadow(item), other.shadow(item))
        )
        ours.fill_(True)
        return bool(theirs.any())


def _shadow(
    sizes: tuple[int, ...], order: tuple[int, ...] | None, calls: tuple[tuple[Any, Any], ...]
) -> Tensor:
    tensor = torch.empty_permuted(sizes, order or tuple(range(len(sizes))), device="meta")
    for view, args in calls:
        tensor = view(tensor, *args)
    return tensor


_remembered_shadow = functools.lru_cache(maxsize=256)(_shadow)


def placed_like(tensor: Tensor, dims: tuple[Dim, ...]) -> Strides | None:
    """Items whose dimensions lie in the order of this tensor's; None if that is the usual order."""
    if tensor.layout != torch.strided:
        return None
    strides = tensor.stride()
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return None if order == sorted(order) else Strides(dims, tuple(order))


@remembered
def _condensed(placement: Strides, dims: tuple[Dim, ...]) -> Strides | None:
    return placed_like(dense_like(placement.shadow(largest(dims))), dims)


def largest(dims: Sequence[Dim]) -> int:
    """The item with the most elements."""
    ragged = [dim for dim in dims if isinstance(dim, tuple)]
    counts = ragged[0] if len(ragged) == 1 else product(ragged)
    return counts.index(max(counts)) if isinstance(counts, tuple) else 0


def sizes_of(dims: Sequence[Dim], item: int) -> tuple[int, ...]:
    return tuple([dim[item] if isinstance(dim, tuple) else dim for dim in dims])


def _for_item(value: Any, item: int) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([part if type(part) is int else _for_item(part, item) for part in value])
    if kind is ByItem:
        return value[item]
    if kind is slice:
        return slice(*_for_item((value.start, value.stop, value.step), item))
    if hasattr(kind, "ragged_dims"):  # The bound of a slice, as in `x[:, :lengths]`.
        return int(value._data.subset(item, item + 1).slices()[0])
    return value.values[item] if isinstance(value, RaggedSize) else value
