"""Copies that the loop would not have made. Once one side is written to, the other is out of date."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchgauge._torch.ragged import write_count, write_counter

from .errors import RaggedError
from .strides import Strides


class _Tracker:
    """Tells whether a batch or a tensor was written to, by any alias, without keeping its memory."""

    def __init__(self, owner: Any, tensors: Sequence[Tensor]) -> None:
        self.owner = weakref.ref(owner)
        self.written = False  # Inference mode counts no writes, so those through a batch are also announced.
        self.copies: list[_Tracker] = []  # Of a copy, those that were made from it in turn.
        self.relays: list[Callable[[], bool]] = []  # Of a source, whether its other links brought it a write.
        self._counters = [write_counter(tensor) for tensor in tensors if not tensor.is_inference()]
        self._counts = list(map(write_count, self._counters))

    def changed(self) -> bool:
        own = self.written or self._counts != list(map(write_count, self._counters))
        return own or any(copy.changed() for copy in self.copies) or any(relay() for relay in self.relays)

    def matters(self) -> bool:
        """Whether this was written to, or still can be."""
        return self.owner() is not None or self.changed() or any(copy.matters() for copy in self.copies)

    def changed_in(self, region: Strides | None, view: Strides | None, items: Sequence[int]) -> bool:
        """Whether this copy of a `region` of a batch has changed what another `view` of that batch shows."""
        if not self.changed():
            return False
        return region is None or view is None or any(region.overlaps(view, item) for item in items)


class SharedInLoop:
    """The link between a copy and the batch that owns the memory which it was copied from."""

    count = 0
    """How many links exist. While there are none, no operation needs to look for them."""

    def __init__(
        self,
        source: tuple[Any, Sequence[Tensor]],
        copy: tuple[Any, Sequence[Tensor]],
        region: Strides | None,
        items: Sequence[int],
    ) -> None:
        """`region` is the view that was copied, and `items` are some for which the loop makes no copy."""
        SharedInLoop.count += 1
        self._source, self._copy = _Tracker(*source), _Tracker(*copy)
        self._region, self._items = region, items

    def __del__(self) -> None:
        type(self).count -= 1

    def note_write(self, owner: Any) -> None:
        (self._copy if self._copy.owner() is owner else self._source).written = True

    def outdates(self, owner: Any, view: Strides | None) -> bool:
        """Whether a view of one side has missed a write to the other."""
        if self._copy.owner() is owner:
            return self._source.changed()
        return self._copy.changed_in(self._region, view, self._items)

    def join(self, earlier: "SharedInLoop") -> None:
        """Pass writes on between this link's copy and the far side of an earlier link of its source."""
        if earlier._copy.owner() is self._source.owner():
            earlier._copy.copies = [*filter(_Tracker.matters, earlier._copy.copies), self._copy]
            self._source.relays.append(earlier._source.changed)
            return
        for one, other in (self, earlier), (earlier, self):
            relay = functools.partial(other._copy.changed_in, other._region, one._region, other._items)
            one._source.relays.append(relay)

    def matters_to(self, owner: Any) -> bool:
        return self._copy.owner() is owner or self._copy.matters()


def missed_write(operation: str) -> RaggedError:
    return RaggedError(
        f"{operation} reads a batch that should share memory with one that was written to, but a view, "
        "reshape or contiguous between them had to copy; make that write out of place, or clone first"
    )
