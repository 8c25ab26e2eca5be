"""Two levels: a batch whose items are batches.

All leaves are stored as one batch, each with two leading dimensions of size 1: the outer batch and the inner.
So dimensions have their usual numbers, and every operation that leaves those two alone needs nothing new.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.ragged import hollow_tensor

from . import convert
from .arguments import leaves, named_dims, substitute, written_by
from .batch import Ragged, is_ordinary, wrap
from .dispatch import handles, name_of
from .errors import RaggedError
from .sizes import Shape, size_of
from .storage import Storage


class Nest(Ragged):
    """What `Ragged` makes of a list of lists. Its items are `Ragged` batches."""

    _counts: tuple[int, ...]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) == "__get__":
            return super().__torch_function__(func, types, args, kwargs)
        nests = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Ragged)]
        first = next(x for x in nests if isinstance(x, Nest))
        if not all(isinstance(x, Nest) and x._counts == first._counts for x in nests):
            raise RaggedError(f"{name_of(func)} got batches that are not nested alike")
        if func in (Tensor.unbind, torch.unbind) and (args[1] if args[1:] else kwargs.get("dim", 0)) == 0:
            return first._items("unbind")
        if func is Tensor.__getitem__ and isinstance(args[1], int | slice | list):
            return first._pick(args[1])
        if func is Tensor.tolist:
            return [group.tolist() for group in first._items("tolist")]
        touched = {dim % first.dim() for dim in named_dims(func, args, kwargs)} & {0, 1}
        indexed = func in (Tensor.__getitem__, Tensor.__setitem__) and not _spares_batches(
            args[1], first.dim()
        )
        plain = [leaf for leaf in leaves((args, kwargs)) if is_ordinary(leaf)]
        # A plain tensor would be cut by leaf, where its maker meant groups.
        spanning = any(leaf.shape[: max(leaf.dim() - first.dim() + 2, 0)].numel() > 1 for leaf in plain)
        if len(touched) == 1 or indexed or (spanning and name_of(func) not in _OF_WEIGHTS):
            raise _unsupported(func)
        flat_args, flat_kwargs = substitute((args, kwargs), lambda x: x._flat() if isinstance(x, Nest) else x)
        result = Ragged.__torch_function__(func, (), flat_args, flat_kwargs)
        written = written_by(func, args, kwargs)
        if written is not None and result is not None:
            return written
        # A plain result that still has both batch dimensions comes from mixing the leaves of all groups.
        mixed = (out.shape[:2] == (1, first._data.n) for out in leaves(result) if is_ordinary(out))
        if (
            len(first._counts) > 1
            and first._is_dense()
            and not name_of(func).startswith("new_")
            and any(mixed)
        ):
            raise _unsupported(func)
        return substitute(result, lambda x: first._alike(x, func) if isinstance(x, Ragged) else x)

    @property
    def shape(self) -> Shape:
        """As for one level. Sizes from dimension 2 on have a value per leaf."""
        return Shape([len(self._counts), size_of(self._counts), *super().shape[2:]])

    def map(self, fn: Callable[..., Any], *others: Any) -> Any:
        """Call `fn` on each leaf, and nest the results alike."""
        groups = self._items("map")
        for other in others:
            if isinstance(other, Ragged) and not (isinstance(other, Nest) and other._counts == self._counts):
                raise RaggedError("map got batches that are not nested alike")
        columns = [
            other._items("map") if isinstance(other, Nest) else [other] * len(groups) for other in others
        ]
        results = [group.map(fn, *rest) for group, *rest in zip(groups, *columns, strict=True)]
        return (
            tuple(map(nest, zip(*results, strict=True))) if isinstance(results[0], tuple) else nest(results)
        )

    def to_padded(self, fill: float = 0, mask_dims: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """As for one level, with the groups padded to the longest as well."""
        inner = None if mask_dims is None else [max(dim % self.dim() - 1, 0) for dim in mask_dims]
        parts = self._leaves().to_padded(fill, inner)
        padded, mask = (
            torch.nn.utils.rnn.pad_sequence(
                list(part.split(self._counts)), batch_first=True, padding_value=value
            )
            for part, value in zip(parts, (fill, 0), strict=True)
        )
        return padded, mask

    def to_dense(self) -> Tensor:
        if len(set(self._counts)) > 1:
            raise RaggedError(
                f"to_dense needs items of one size, but the shape is {self.shape}; use to_padded"
            )
        return self._leaves().to_dense().unflatten(0, (len(self._counts), -1))

    def __repr__(self) -> str:
        return f"Ragged([{', '.join(map(str, self.shape))}], dtype={self.dtype}, two levels)"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _nested, (self._flat(), self._counts)

    def _flat(self) -> Ragged:
        flat = wrap(self._data, 1)
        flat._root, flat._placement = self if self._root is None else self._root, self._placement
        return flat

    def _leaves(self) -> Ragged:
        return self._flat().squeeze(0)

    def _alike(self, x: Ragged, func: Any) -> "Nest":
        if x._batch != 1 or x._data.dims[:2] != (1, 1) or x._data.n != self._data.n:
            raise _unsupported(func)
        return _nested(x, self._counts)

    def _holding(self, tensors: Sequence[Tensor]) -> "Nest":
        return _nested(super()._holding(tensors), self._counts)

    def _plain(self, operation: str) -> Storage:
        raise RaggedError(f"{operation} takes one level of nesting; call it on each item of unbind()")

    def _items(self, operation: str) -> tuple[Ragged, ...]:
        flat, bounds = self._leaves(), [0, *itertools.accumulate(self._counts)]
        return tuple(map(flat._view_of_items, flat._data.subsets(bounds), map(range, bounds, bounds[1:])))

    def _pick(self, index: int | slice | list[int]) -> Ragged:
        if isinstance(index, int):
            start = sum(self._counts[:index])
            return self._leaves()[start : start + self._counts[index]]
        groups = self._items("indexing")
        return nest(convert.listed(groups[index] if isinstance(index, slice) else [groups[i] for i in index]))


_OF_WEIGHTS = ("linear", "embedding", "matmul")


def _spares_batches(index: Any, rank: int) -> bool:
    """Whether an index is basic, and takes the first two dimensions whole."""
    entries = index if isinstance(index, tuple) else (index,)
    if not all(entry is None or entry is Ellipsis or isinstance(entry, int | slice) for entry in entries):
        return False
    if entries[:1] == (Ellipsis,):
        return sum(entry is not None for entry in entries[1:]) <= rank - 2
    return entries[:2] == (slice(None), slice(None))


def _unsupported(func: Any) -> RaggedError:
    return RaggedError(
        f"{name_of(func)} reaches into the two batch dimensions of a two-level Ragged; "
        "use map for each leaf, or unbind for each inner batch"
    )


def _nested(flat: Ragged, counts: tuple[int, ...]) -> Nest:
    result: Nest = hollow_tensor(Nest)
    result._data, result._batch, result._placement = flat._data, 1, flat._placement
    result._root = flat if flat._root is None else flat._root
    result._counts = counts
    return result


torch.serialization.add_safe_globals([_nested])
handles(Ragged)(lambda _, groups: nest(groups))


def nest(groups: Sequence[Any]) -> Nest:
    """The two-level batch of some lists of tensors, or batches."""
    listed = []
    for index, group in enumerate(groups):
        if isinstance(group, Nest) or not isinstance(group, Ragged | list | tuple):
            raise RaggedError(
                f"item {index} is not a list of tensors or a one-level Ragged, as item 0 would need"
            )
        items = group._items("Ragged") if isinstance(group, Ragged) else group
        if not items:
            raise RaggedError(f"item {index} is an empty list, and a Ragged cannot be empty")
        convert.check_items(items, f"in item {index}, tensor")
        listed.append(items)
    convert.check_items([items[0] for items in listed])
    flat = Ragged(itertools.chain.from_iterable(listed)).unsqueeze(0)
    return _nested(flat, tuple(map(len, listed)))
