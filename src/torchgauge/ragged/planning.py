"""Choosing buckets: the cheapest grouping of a set of sizes, between one padded batch and the plain loop."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .sizes import Dim, each

Bins = tuple[tuple[int, ...], ...]
"""The items of each bucket."""

_Sides = tuple[int, ...]

MOST_PADDING = 2.0
"""No bucket that is planned by cost holds more than this many times its real elements."""

LAUNCH_S = 2.2e-5
"""The host's time per kernel: the median of 57 eager steps in which an H100 waited for its host."""

# Orders of magnitude, which is all that a plan needs: arithmetic per second on one core and on an
# accelerator, and elements copied per second.
_FLOPS, _COPIES = 1e11, 4e9
_FLOPS_ELSEWHERE, _COPIES_ELSEWHERE = 2e14, 5e11
_CALL_S = 4e-5
# A bucket on an accelerator is gathered, filled and run. An item of the loop is only run.
_LAUNCHES_PER_BUCKET = 3
_LOWEST_RUNGS = (16, 32, 64)


class Buckets(NamedTuple):
    """Which items run together, and how they are padded."""

    groups: Bins
    step: int = 1  # Sides are a multiple of this where memory allows. On the ladder it is the lowest rung.
    slots: tuple[int, ...] | None = None  # On the ladder, the places in each bucket, spare ones included.

    @property
    def is_loop(self) -> bool:
        return self.slots is None and len(self.groups) == sum(map(len, self.groups))

    def side(self, size: Dim, group: Sequence[int]) -> int:
        """What one dimension of a group is padded to."""
        if isinstance(size, int):
            return size
        own = [size[item] for item in group]
        if self.slots is not None:
            return max(rung(max(own)), self.step)
        ample = rounded(max(own), self.step)
        return ample if ample * len(own) <= MOST_PADDING * sum(own) else max(own)


class _Peers(NamedTuple):
    """The items of one size."""

    sizes: _Sides
    prices: _Sides  # What each of the sizes counts for in a bucket's cost.
    number: int
    items: list[int]


def rounded(size: int, step: int) -> int:
    """The next multiple of `step`, unless that would double the size."""
    return size if 2 * size <= step else -(-size // step) * step


def rung(size: int) -> int:
    """The next power of two."""
    return 1 << max(size - 1, 0).bit_length()


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def loop(n: int) -> Buckets:
    return Buckets(tuple((item,) for item in range(n)))


def seconds(device: torch.device, flops: float = 0, copied: float = 0) -> float:
    """Roughly how long some arithmetic, and copying some elements, take."""
    if is_accelerator(device):
        return flops / _FLOPS_ELSEWHERE + copied / _COPIES_ELSEWHERE
    return (flops / _FLOPS + copied / _COPIES) / torch.get_num_threads()


def ladder(sizes: Sequence[Dim], n: int, cell_s: float) -> Buckets:
    """Buckets for an operator that pays for each new shape, as cuDNN's do.

    Sides are powers of two, and decide the number of places, so all batches share a few shapes.
    """
    return _ladder(tuple(sizes), n, rung(int(_LAUNCHES_PER_BUCKET * LAUNCH_S / max(cell_s, 1e-13))))


@functools.lru_cache(maxsize=256)
def _ladder(sizes: tuple[Dim, ...], n: int, cells: int) -> Buckets:
    """A bucket gets about as many `cells` as the device does while the host launches the next."""

    def box(sides: Iterable[int]) -> int:
        return math.prod(
            size if isinstance(size, int) else side for size, side in zip(sizes, sides, strict=False)
        )

    free = [side for side in _LOWEST_RUNGS if rung(n) * box(itertools.repeat(side)) <= cells]
    lowest = max(free, default=_LOWEST_RUNGS[0])
    rungs = ([max(rung(own), lowest) for own in each(size, n)] for size in sizes)
    groups, slots = [], []
    for sides, items in equal_groups(zip(*rungs, strict=True)).items():
        places = min(rung(cells // max(box(sides), 1)), rung(n))
        for start in range(0, len(items), places):
            groups.append(tuple(items[start : start + places]))
            slots.append(places)
    return Buckets(tuple(groups), lowest, tuple(slots))


def plan(
    device: torch.device,
    sizes: Sequence[Dim],
    n: int,
    cell_s: float,
    copy_s: float,
    setup_s: float = 0,
    margin: int = 0,
    step: int = 1,
) -> Buckets:
    """Group `n` items for an operator that takes `cell_s` per cell of the box that `sizes` span.

    On a CPU each call also costs `setup_s`. Moving a cell into a bucket and back costs `copy_s`. `margin` is
    added to every size, to stand for work that grows with one size rather than with their product. Buckets
    are priced as if their sides were `rounded` to a multiple of `step`.
    """
    cell_s = max(cell_s, 1e-13)
    call_s, calls = (LAUNCH_S, _LAUNCHES_PER_BUCKET) if is_accelerator(device) else (_CALL_S + setup_s, 1)
    # Rounded, so that layers of similar cost share a plan.
    alone = 2.0 ** round(math.log2(call_s / cell_s))
    return Buckets(
        _plan(tuple(sizes), n, alone, alone * calls, round(copy_s / cell_s, 1), margin, step), step
    )


@functools.lru_cache(maxsize=256)
def _plan(
    sizes: tuple[Dim, ...], n: int, alone: float, call: float, copy: float, margin: int, step: int
) -> Bins:
    """Costs are in cells: `alone` for a call on one item, and `call` for one on a bucket."""
    kinds = _kinds(sizes, n, margin, step)
    buckets = [[kind] for kind in kinds if 0 in kind.sizes]  # Empty items are never padded.
    pending = [[kind for kind in kinds if 0 not in kind.sizes]]
    while pending:
        bucket = pending.pop()
        halves = _best_split(bucket, call / (1 + copy)) if len(bucket) > 1 else None
        if halves:
            pending += halves
        elif bucket:
            buckets.append(bucket)
    padded = sum(_running_costs(bucket)[-1] for bucket in buckets)
    real = sum(kind.number * math.prod(kind.prices) for kind in kinds)
    if n * alone + real <= len(buckets) * call + padded * (1 + copy):
        return loop(n).groups
    return tuple(tuple([item for kind in bucket for item in kind.items]) for bucket in buckets)


def equal_groups(keys: Iterable[_Sides]) -> dict[_Sides, list[int]]:
    """The items that share each key."""
    groups: dict[_Sides, list[int]] = {}
    for item, key in enumerate(keys):
        groups.setdefault(key, []).append(item)
    return groups


def _kinds(sizes: Sequence[Dim], n: int, margin: int, step: int) -> list[_Peers]:
    """Axes of equal sizes, as in self-attention, become one axis, raised to a power."""
    powers = Counter(sizes)
    groups = equal_groups(zip(*(each(size, n) for size in powers), strict=True))
    axes = list(zip(zip(*groups, strict=True), powers.values(), strict=True))
    spans = zip(*([size**power for size in axis] for axis, power in axes), strict=True)
    prices = zip(
        *([(rounded(size, step) + margin) ** power for size in axis] for axis, power in axes), strict=True
    )
    return list(map(_Peers, spans, prices, map(len, groups.values()), groups.values()))


def _running_costs(kinds: Sequence[_Peers]) -> list[int]:
    """The padded cells of a bucket of the first kind, of the first two, and so on."""
    _, prices, numbers, _ = zip(*kinds, strict=True)
    costs: Iterable[int] = itertools.accumulate(numbers)
    for axis in zip(*prices, strict=True):
        costs = map(operator.mul, costs, itertools.accumulate(axis, max))
    return list(costs)


def _best_split(kinds: list[_Peers], call: float) -> list[list[_Peers]] | None:
    """The two buckets, cut along one axis, that pad least; None if one bucket is cheaper and small enough."""
    best, halves = math.inf, []
    for axis in range(len(kinds[0].sizes)):
        ordered = sorted(kinds, key=lambda kind: kind.sizes[axis])
        smaller, larger = _running_costs(ordered), _running_costs(ordered[::-1])
        costs = list(map(operator.add, smaller, larger[-2::-1]))
        if min(costs) < best:
            best = min(costs)
            # Among equally cheap cuts the middle one, lest sizes that round alike be peeled off one by one.
            cuts = [at for at, cost in enumerate(costs, 1) if cost == best]
            at = cuts[len(cuts) // 2]
            halves = [ordered[:at], ordered[at:]]
    return halves if best + call < smaller[-1] or _pads_too_much(kinds) else None


def _pads_too_much(kinds: list[_Peers]) -> bool:
    """Whether the box would be padded past the limit. If not, neither is any one side of it."""
    sizes, _, numbers, _ = zip(*kinds, strict=True)
    box = math.prod(map(max, zip(*sizes, strict=True)))
    return bool(sum(numbers) * box > MOST_PADDING * sum(map(operator.mul, numbers, map(math.prod, sizes))))
