"""How a loop walks over a tensor. Two loops can share a kernel where they walk one tensor alike."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from torchgauge.records.oplog import TensorSpec


class Walk(NamedTuple):
    """For each level of the loop, outermost first, its length and its step in the tensor's memory.

    A gather, a window or a join has no such steps. It has a nonzero `irregular`, which tells it from other
    irregular walks, and one level as long as the number of elements that it reads.
    """

    levels: tuple[tuple[int, int], ...]
    offset: int = 0
    irregular: int = 0

    @property
    def distinct(self) -> int:
        return math.prod(length for length, step in self.levels if step)

    @property
    def repeats(self) -> bool:
        return any(not step for _, step in self.levels)

    @property
    def essence(self) -> "Walk":
        """Without an innermost level that stays in place, as a loop over a row does on the row's sum."""
        return self._replace(levels=self.levels[:-1]) if self.levels and not self.levels[-1][1] else self


def regular(levels: Iterable[tuple[int, int]], offset: int = 0) -> Walk:
    merged: list[tuple[int, int]] = []
    for length, step in levels:
        if length == 1:
            continue
        if merged and merged[-1][1] == length * step:
            length *= merged.pop()[0]
        merged.append((length, step))
    return Walk(tuple(merged), offset)


def in_order(count: int) -> Walk:
    return regular([(count, 1)])


def irregular(count: int, *identity: object) -> Walk:
    return Walk(((count, 1),), 0, hash(identity) or 1)


def memory_order(spec: TensorSpec) -> list[int]:
    """The dimensions, from the one that varies slowest."""
    steps = spec.steps
    return sorted(range(len(spec.shape)), key=lambda dim: -steps[dim])


@functools.lru_cache(maxsize=2**14)
def broadcast(result: TensorSpec, operand: TensorSpec, offset: int) -> Walk:
    """The walk over an operand of a loop that fills `result` in the order of its memory."""
    added = len(result.shape) - len(operand.shape)
    sizes, steps = (1,) * added + operand.shape, (0,) * added + operand.steps
    if added < 0 or any(size not in (1, whole) for size, whole in zip(sizes, result.shape, strict=True)):
        return irregular(distinct(operand), operand.shape, offset)
    return regular(
        ((result.shape[dim], steps[dim] * (sizes[dim] > 1)) for dim in memory_order(result)), offset
    )


def distinct(spec: TensorSpec) -> int:
    return math.prod(size for size, step in zip(spec.shape, spec.steps, strict=True) if step or not size)


@functools.lru_cache(maxsize=2**14)
def through(outer: Walk, inner: Walk, count: int) -> Walk:
    """The walk of a loop that computes, where `outer` would read it, a value whose own loop walks `inner`.

    That value has `count` elements.
    """
    if outer == in_order(count):
        return inner
    if inner == in_order(count):
        return outer
    if not (outer.irregular or inner.irregular) and (walk := _composed(outer, inner)):
        return walk
    return irregular(min(outer.distinct, inner.distinct), outer, inner)


def _composed(outer: Walk, inner: Walk) -> Walk | None:
    """An index of `outer` is a number whose digits count the levels of `inner`."""
    digits, place = [], 1
    for length, step in reversed(inner.levels):
        digits.append((place, length, step))
        place *= length
    levels = []
    for length, step in reversed(outer.levels):
        if not step:
            levels.append((length, 0))
        while step and length > 1:
            digit = next((each for each in digits if each[0] <= step < each[0] * each[1]), None)
            if digit is None or step % digit[0]:
                return None
            stride = step // digit[0]
            part = min(length, -(-digit[1] // stride))
            if part < length and (length % part or digit[1] % stride):
                return None
            levels.append((part, stride * digit[2]))
            length, step = length // part, step * part
    offset = sum(outer.offset // place % length * step for place, length, step in digits if place and length)
    return regular(reversed(levels), inner.offset + offset)


def innermost(walk: Walk, count: int) -> list[tuple[int, int]]:
    """The levels that the last `count` rounds of the loop go through, as a reduction's do."""
    levels = []
    for length, step in reversed(walk.levels):
        if count > 1:
            levels.append((min(length, count), step))
            count = -(-count // length)
    return levels
