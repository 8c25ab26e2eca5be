"""The order of a piece's kernels. Inductor tries four, and keeps the one with the lowest peak."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable

from torchgauge.estimates.compiled.fusion import FusedKernel
from torchgauge.estimates.compiled.values import Value


class KernelOrder:
    """`stored` has the values that each kernel writes to memory, and `order` the kernels in turn."""

    def __init__(self, kernels: list[FusedKernel]) -> None:
        self._inputs = {kernel: kernel.inputs() for kernel in kernels}
        self.readers = Counter(value for inputs in self._inputs.values() for value in inputs)
        self.stored = {
            kernel: [
                value
                for value in kernel.writes
                if kernel.library or value.leaves or value.into or value in self.readers
            ]
            for kernel in kernels
        }
        self._made = {kernel: sum(map(_size, self.stored[kernel])) for kernel in kernels}
        written = self._depth_first(kernels, lambda kernel: kernel.first)
        self._places = {kernel: place for place, kernel in enumerate(written)}
        traffic = {kernel: self._made[kernel] + sum(map(_freed, self._inputs[kernel])) for kernel in kernels}
        by_traffic = self._depth_first(kernels, lambda kernel: (traffic[kernel], self._places[kernel]))
        orders = (written, self._greedy(written), self._breadth_first(written), by_traffic)
        self.order = min(orders, key=lambda order: max(self.levels(order), default=0))

    def levels(self, order: list[FusedKernel]) -> list[int]:
        """The bytes held at each kernel, beyond those held before the first, if none works in place."""
        left, held, levels = self.readers.copy(), 0, []
        for kernel in order:
            levels.append(held := held + self._made[kernel])
            left.subtract(self._inputs[kernel])
            used = (*self._inputs[kernel], *self.stored[kernel])
            held -= sum(_freed(each) for each in used if not left[each])
        return levels

    def _depth_first(
        self, kernels: Iterable[FusedKernel], key: Callable[[FusedKernel], object]
    ) -> list[FusedKernel]:
        def last_first(some: Iterable[FusedKernel]) -> list[FusedKernel]:
            return sorted(some, key=key, reverse=True)  # type: ignore[arg-type]

        order: dict[FusedKernel, None] = {}
        waiting = last_first(kernels)
        while waiting:
            if missing := [each for each in waiting[-1].before if each not in order]:
                waiting += last_first(missing)
            else:
                order[waiting.pop()] = None
        return list(order)

    def _breadth_first(self, kernels: list[FusedKernel]) -> list[FusedKernel]:
        turns: dict[FusedKernel, int] = {}
        missing = {kernel: len(kernel.before) for kernel in kernels}
        ready = [(list[int](), self._places[kernel]) for kernel in kernels if not kernel.before]
        while ready:
            kernel = kernels[heapq.heappop(ready)[1]]
            turns[kernel] = len(turns)
            for each in kernel.after:
                missing[each] -= 1
                if not missing[each]:
                    heapq.heappush(ready, (sorted(turns[other] for other in each.before), self._places[each]))
        return list(turns)

    def _greedy(self, kernels: list[FusedKernel]) -> list[FusedKernel]:
        """Take the kernel that raises the peak least, and of those the one that frees most."""
        users: dict[Value, set[FusedKernel]] = {value: set() for value in self.readers}
        for kernel, inputs in self._inputs.items():
            for value in inputs:
                users[value].add(kernel)
        frees = {
            kernel: sum(_freed(each) for each in self._inputs[kernel] if len(users[each]) == 1)
            + sum(_freed(each) for each in self.stored[kernel] if each not in users)
            for kernel in kernels
        }
        held = sum(_freed(each) for each in users if each.kind == "input")
        peak = max(held, sum(_size(each) for made in self.stored.values() for each in made if each.leaves))
        missing = {kernel: len(kernel.before) for kernel in kernels}
        ready, order, made = {kernel for kernel in kernels if not kernel.before}, [], self._made
        while ready:
            room = peak - held
            kernel = min(
                ready, key=lambda k: (made[k] * (made[k] > room), made[k] - frees[k], self._places[k])
            )
            ready.remove(kernel)
            order.append(kernel)
            peak, held = max(peak, held + made[kernel]), held + made[kernel] - frees[kernel]
            for each in kernel.after:
                missing[each] -= 1
                if not missing[each]:
                    ready.add(each)
            for value in self._inputs[kernel]:
                users[value].discard(kernel)
                if len(users[value]) == 1:
                    frees[next(iter(users[value]))] += _freed(value)
        return order


def _size(value: Value) -> int:
    return 0 if value.into else value.nbytes


def _freed(value: Value) -> int:
    """What its last use gives back."""
    if value.source:
        return value.nbytes * (value.source.home is None)
    return 0 if value.leaves else _size(value)
