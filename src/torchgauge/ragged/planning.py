"""Choosing buckets: the cheapest grouping of a set of sizes, between one padded batch and the plain loop."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .sizes import Dim, each

Groups = tuple[tuple[int, ...], ...]
"""The items of each bucket."""

_Shape = tuple[int, ...]
_Kind = tuple[_Shape, list[int]]  # A size, and the items that have it.

MOST_PADDING = 2.0
"""No bucket holds more than this many times its real elements."""

# Orders of magnitude, which is all that a plan needs: arithmetic per second on one core and on an accelerator,
# and elements copied per second.
_FLOPS = {"cpu": 1e11}
_COPIES = {"cpu": 4e9}
_FLOPS_ELSEWHERE, _COPIES_ELSEWHERE = 2e13, 2e11
_CALL_S = 4e-5


class _Price(NamedTuple):
    margin: int
    step: int


def rounded(size: int, step: int) -> int:
    """The next multiple of `step`, unless that would double the size."""
    return size if 2 * size <= step else -(-size // step) * step


def seconds(device: torch.device, flops: float = 0, copied: float = 0) -> float:
    """Roughly how long some arithmetic, and copying some elements, take."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    computing = flops / _FLOPS.get(device.type, _FLOPS_ELSEWHERE)
    return (computing + copied / _COPIES.get(device.type, _COPIES_ELSEWHERE)) / threads


def plan(
    sizes: Sequence[Dim],
    n: int,
    cell_s: float,
    copy_s: float,
    setup_s: float = 0,
    margin: int = 0,
    step: int = 1,
) -> Groups:
    """Group `n` items for an operator that takes `cell_s` per cell of the box that `sizes` span.

    Each call also costs `setup_s`, and moving a cell into a bucket and back costs `copy_s`. `margin` is added
    to every size, to stand for work that grows with one size rather than with their product. Buckets are priced
    as if their sides were `rounded` to a multiple of `step`.
    """
    cell_s = max(cell_s, 1e-13)
    # Rounded, so that layers of similar cost share a plan.
    call = 2.0 ** round(math.log2((_CALL_S + setup_s) / cell_s))
    return _plan(tuple(sizes), n, call, round(copy_s / cell_s, 1), _Price(margin, step))


@functools.lru_cache(maxsize=256)
def _plan(sizes: tuple[Dim, ...], n: int, call: float, copy: float, price: _Price) -> Groups:
    """Costs are in cells."""
    kinds = list(equal_groups(list(zip(*(each(size, n) for size in sizes), strict=True))).items())
    buckets = [[kind] for kind in kinds if 0 in kind[0]]  # Empty items are never padded.
    pending = [[kind for kind in kinds if 0 not in kind[0]]]
    while pending:
        bucket = pending.pop()
        halves = _best_split(bucket, call / (1 + copy), price) if len(bucket) > 1 else None
        if halves:
            pending += halves
        elif bucket:
            buckets.append(bucket)
    padded = sum(_running_costs(bucket, price)[-1] for bucket in buckets)
    real = sum(_running_costs([kind], price)[0] for kind in kinds)
    if n * call + real <= len(buckets) * call + padded * (1 + copy):
        return tuple((item,) for item in range(n))
    return tuple(tuple(item for _, items in bucket for item in items) for bucket in buckets)


def equal_groups(keys: Sequence[_Shape]) -> dict[_Shape, list[int]]:
    """The items that share each key."""
    groups: dict[_Shape, list[int]] = {}
    for item, key in enumerate(keys):
        groups.setdefault(key, []).append(item)
    return groups


def _running_costs(kinds: Sequence[_Kind], price: _Price) -> list[int]:
    """The padded cells of a bucket of the first kind, of the first two, and so on."""
    costs = list(itertools.accumulate(len(items) for _, items in kinds))
    for sizes in zip(*(shape for shape, _ in kinds), strict=True):
        costs = [
            cost * (rounded(size, price.step) + price.margin)
            for cost, size in zip(costs, itertools.accumulate(sizes, max), strict=True)
        ]
    return costs


def _best_split(kinds: list[_Kind], call: float, price: _Price) -> list[list[_Kind]] | None:
    """The two buckets, cut along one axis, that pad least; None if one bucket is cheaper and small enough."""
    best, halves = math.inf, []
    for axis in range(len(kinds[0][0])):
        ordered = sorted(kinds, key=lambda kind: kind[0][axis])
        smaller, larger = _running_costs(ordered, price), _running_costs(ordered[::-1], price)
        costs = list(map(operator.add, smaller, larger[-2::-1]))
        if min(costs) < best:
            best = min(costs)
            at = costs.index(best) + 1
            halves = [ordered[:at], ordered[at:]]
    return halves if best + call < smaller[-1] or _pads_too_much(kinds) else None


def _pads_too_much(kinds: list[_Kind]) -> bool:
    """Whether the box, or any one side of it, would be padded past the limit."""
    count = sum(len(items) for _, items in kinds)
    columns = [*zip(*(shape for shape, _ in kinds), strict=True), [math.prod(shape) for shape, _ in kinds]]
    largest = [max(column) for column in columns[:-1]]
    largest.append(math.prod(largest))
    return any(
        count * extent
        > MOST_PADDING * sum(size * len(items) for size, (_, items) in zip(column, kinds, strict=True))
        for extent, column in zip(largest, columns, strict=True)
    )
