"""Give every instant of every step to one event, so that the parts add up to the step.

An instant goes to the first that applies: compute on a device, communication, a transfer; and with
every device idle, whatever the host was doing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchgauge.operators.classes import Class
from torchgauge.traces.events import HOST, NONE, Ints, Kind, Mask
from torchgauge.traces.model import Trace, among
from torchgauge.traces.nesting import BLOCK, Forest, follow, nest
from torchgauge.traces.steps import Steps

_BLOCKING_CALL = r"\w*Synchronize|(cuda|hip)Memcpy(2D|3D|WithStream|ToSymbol|FromSymbol)?(_pt\w+)?$"


class Part(IntEnum):
    """Where an instant of a step went."""

    COMPUTE = 0
    COMMUNICATION = 1
    TRANSFER = 2
    INPUT = 3
    COMPILATION = 4
    SYNCHRONISATION = 5
    RUNTIME = 6
    OPERATORS = 7
    PYTHON = 8
    """Also whatever else the profiler did not record, such as a sleep."""

    @property
    def label(self) -> str:
        """The name used in records."""
        return self.name.lower()


@dataclass(eq=False)
class Budget:
    """Slices of time, each with its step, its part and the row of its event (or `NONE`)."""

    steps: Steps
    step: Ints
    part: Ints
    row: Ints
    ns: Ints
    start: Ints | None = None
    """When each slice begins, if that was asked for."""

    @cached_property
    def by_step(self) -> Ints:
        """Nanoseconds for each step and part."""
        sums = np.zeros(len(self.steps) * len(Part), np.int64)
        np.add.at(sums, self.step * len(Part) + self.part, self.ns)
        return sums.reshape(-1, len(Part))


class _Slices(NamedTuple):
    start: Ints
    end: Ints
    step: Ints
    row: Ints

    def where(self, chosen: Mask) -> "_Slices":
        index = np.flatnonzero(chosen)
        return _Slices(*(column.take(index) for column in self))


def device_parts(trace: Trace) -> Ints:
    """For each row of `trace.work`: compute, communication or transfer."""
    events, work = trace.events, trace.work
    transfer = (events.kind[work] == Kind.MEMCPY) | events.named("dma_request$")[work]
    communication = trace.op_class[work] == Class.COMMUNICATION
    return np.select([communication, transfer], [Part.COMMUNICATION, Part.TRANSFER], Part.COMPUTE)


def blocking_calls(trace: Trace, steps: Steps) -> Mask:
    """Mark the runtime calls by which a step makes the host wait for the device.

    A wait between the steps' marks is the doing of whatever measures them, although the last step's
    kernels may still be running.
    """
    events = trace.events
    blocking = events.of_kind(Kind.RUNTIME) & events.named(_BLOCKING_CALL)
    # A copy into pageable memory blocks even when it is called asynchronous.
    launch = trace.launch[events.named(r"Memcpy DtoH \(Device -> Pageable")]
    blocking[launch[launch >= 0]] = True
    rows = np.flatnonzero(blocking)
    blocking[rows] = steps.on_host(events.start_ns[rows]) >= 0
    return blocking


def make_budget(trace: Trace, steps: Steps, with_starts: bool = False) -> Budget:
    """Slice the steps."""
    events = trace.events
    number = np.arange(len(steps), dtype=np.int32)
    free = _Slices(steps.start_ns, steps.end_ns, number, np.full(len(steps), NONE, np.int32))
    part_of = _parts(trace, steps)
    # Growing these in place needs half the memory of joining a list of arrays.
    step, row, ns, start = bytearray(), bytearray(), bytearray(), bytearray()

    def take(blocks: Iterable[_Slices], claims: Mask) -> _Slices:
        """Keep the slices whose rows are marked, and return the others."""
        left = [free.where(np.zeros(len(free.row), bool))]
        for slices in blocks:
            claimed = claims.take(slices.row)
            mine = slices.where(claimed)
            for column, values in ((step, mine.step), (row, mine.row), (ns, mine.end - mine.start)):
                column += values.tobytes()
            start.extend(mine.start.tobytes() if with_starts else b"")
            left.append(slices.where(~claimed))
        return _Slices(*(np.concatenate(column) for column in zip(*left, strict=True)))

    on_device = np.zeros(len(events), bool)
    on_device[trace.work] = True
    for part in (Part.COMPUTE, Part.COMMUNICATION, Part.TRANSFER):
        if (chosen := on_device & (part_of[:-1] == int(part))).any():
            free = take(_cut(free, nest(events, chosen, by_thread=False)), np.append(chosen, False))

    on_host = events.of_kind(*HOST)
    driving = _driving_threads(trace, steps, part_of).take(events.thread)
    lane = on_host & driving
    threads = np.count_nonzero(np.bincount(events.thread[lane]))
    forest = trace.host.lane(lane) if threads == 1 else nest(events, lane, by_thread=False)
    free = take(_cut(free, forest), part_of != int(Part.PYTHON))

    # While the loop runs no operator it may be waiting for another thread, such as Gloo's.
    helps = part_of[:-1] == int(Part.COMMUNICATION)
    if not len(trace.work):
        helps |= part_of[:-1] == int(Part.OPERATORS)
    take(_cut(free, nest(events, on_host & ~driving & helps, by_thread=False)), np.ones(len(part_of), bool))
    rows = np.frombuffer(row, np.int32)
    times = np.frombuffer(ns, np.int64), np.frombuffer(start, np.int64) if with_starts else None
    return Budget(steps, np.frombuffer(step, np.int32), part_of[rows], rows, *times)


def _parts(trace: Trace, steps: Steps) -> Ints:
    """The part of each row, and one more entry that answers for `NONE`."""
    by_class = np.full(len(Class), Part.OPERATORS, np.int8)
    for name in ("INPUT", "COMPILATION", "COMMUNICATION", "RUNTIME", "PYTHON"):
        by_class[Class[name]] = Part[name]
    parts = by_class.take(trace.op_class)
    exempt = among(trace.op_class, Class.INPUT, Class.COMPILATION)
    parts[trace.events.of_kind(Kind.RUNTIME) & ~exempt] = Part.RUNTIME
    parts[blocking_calls(trace, steps) & ~exempt] = Part.SYNCHRONISATION
    if (trace.op_class[trace.work] == Class.COMMUNICATION).any():
        # Here the host only enqueues collectives; Gloo's do run on it.
        parts[(parts == Part.COMMUNICATION) & ~trace.events.named("gloo:|mpi:")] = Part.OPERATORS
    parts[trace.work] = device_parts(trace)
    return np.append(parts, np.int8(Part.PYTHON))


def _driving_threads(trace: Trace, steps: Steps, part_of: Ints) -> Mask:
    """The loop's thread, and those that run its backward pass or launch its kernels."""
    events = trace.events
    driving = np.zeros(len(events.threads), bool)
    if steps.thread != NONE:
        driving[steps.thread] = True
    driving[events.thread[trace.own_class == int(Class.AUTOGRAD)]] = True
    launchers = follow(events.thread, trace.origin[part_of[trace.work] == Part.COMPUTE])
    driving[launchers[launchers >= 0]] = True
    return driving


def _cut(free: _Slices, forest: Forest) -> Iterator[_Slices]:
    """Cut slices wherever the forest's innermost event changes. Where it has none, the row stays."""
    all_times, all_owners = forest.segments()
    for low in range(0, len(all_owners), BLOCK):
        times, owner = all_times[low : low + BLOCK + 1], all_owners[low : low + BLOCK]
        within = slice(np.searchsorted(free.end, times[0], "right"), np.searchsorted(free.start, times[-1]))
        start, end, step, before = (column[within] for column in free)
        first = np.maximum(np.searchsorted(times, start, "right") - 1, 0)
        count = np.maximum(np.minimum(np.searchsorted(times, end), len(owner)) - first, 0)
        segment = np.repeat(first - (np.cumsum(count) - count), count) + np.arange(count.sum())
        row = owner.take(segment)
        slices = _Slices(
            np.maximum(times.take(segment), np.repeat(start, count)),
            np.minimum(times.take(segment + 1), np.repeat(end, count)),
            np.repeat(step, count),
            np.where(row >= 0, row, np.repeat(before, count)),
        )
        yield slices.where(slices.end > slices.start)
