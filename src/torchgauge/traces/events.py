"""The event table: one row per complete (`"ph": "X"`) event, in file order."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
NONE = -1
"""In a column of rows or ids: there is none."""


class Kind(IntEnum):
    """What an event is, whichever name its category had in the year it was written."""

    OTHER = 0
    OPERATOR = 1
    ANNOTATION = 2
    RUNTIME = 3
    """A call to the device's runtime or driver, such as a launch."""
    PYTHON = 4
    KERNEL = 5
    MEMCPY = 6
    MEMSET = 7
    ACCELERATOR = 8
    """Work on a device that does not report kernels (MTIA)."""


HOST = (Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME)
GPU_WORK = (Kind.KERNEL, Kind.MEMCPY, Kind.MEMSET)
DEVICE_WORK = (*GPU_WORK, Kind.ACCELERATOR)

_KINDS = {
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "cpu functions": Kind.OPERATOR,
    "user_annotation": Kind.ANNOTATION,
    "runtime": Kind.RUNTIME,
    "python_function": Kind.PYTHON,
    "kernel": Kind.KERNEL,
    "gpu_memcpy": Kind.MEMCPY,
    "memcpy": Kind.MEMCPY,
    "gpu_memset": Kind.MEMSET,
    "memset": Kind.MEMSET,
    "mtia_ccp_events": Kind.ACCELERATOR,
}


def kind_of(category: str) -> Kind:
    """Map a category as written to its kind."""
    category = category.lower()
    if category.endswith(("_runtime", "_driver")):
        return Kind.RUNTIME
    return _KINDS.get(category, Kind.OTHER)


def distinct(values: Ints) -> list[int]:
    """The different values in order. `np.unique` would import `numpy.ma`, which takes longer than this."""
    ordered = np.sort(values)
    return [*ordered[:1].tolist(), *ordered[1:][ordered[1:] != ordered[:-1]].tolist()]


class Inputs(NamedTuple):
    """An operator's arguments as recorded under `record_shapes`: lists with an item for each."""

    dims: list[Any]
    types: list[Any]
    concrete: list[Any]
    strides: list[Any]


class Message(NamedTuple):
    """What NCCL's process group records of a collective. `group` has the group's name and its ranks."""

    name: str
    elements_in: int
    elements_out: int
    dtype: str
    ranks: int
    group: str


class MemoryEvents(NamedTuple):
    """The `[memory]` events, in file order. A total that was not recorded is `NONE`."""

    time_ns: Ints
    device_type: Ints
    device_id: Ints
    change_bytes: Ints
    allocated_bytes: Ints
    reserved_bytes: Ints


@dataclass(eq=False)
class Events:
    """NumPy columns of equal length, the lists that they index, and facts about the file."""

    kind: Ints
    name: Ints
    """Index into `names`."""
    thread: Ints
    """Index into `threads`."""
    start_ns: Ints
    duration_ns: Ints
    """Zero where `timed` is false."""
    timed: Mask
    """False for an event that counts as a call but has no usable times."""
    device: Ints
    """Index into `devices`, for device work."""
    correlation: Ints
    external_id: Ints
    sequence: Ints
    forward_thread: Ints
    """Positive on the nodes of a backward pass."""
    inputs: Ints
    """Index into `input_sets`; unless inputs were asked for, only for products and collectives."""

    names: list[str]
    threads: list[tuple[str, str]]
    """Pairs of pid and tid."""
    devices: list[str]
    input_sets: list[Inputs]
    allocations: MemoryEvents
    messages: dict[int, Message]
    """By row."""

    count: int
    """Events of every phase."""
    categories: dict[str, int]
    truncated: bool
    repairs: dict[str, int]
    device_names: dict[str, str]
    rank: int | None
    world_size: int | None
    subgroups: tuple[tuple[int, ...], ...] = ()
    """The ranks of each group that this rank shares with some others but not all; empty if not listed."""

    def __len__(self) -> int:
        return len(self.kind)

    @cached_property
    def end_ns(self) -> Ints:
        """When each event ended."""
        return self.start_ns + self.duration_ns

    def of_kind(self, *kinds: Kind) -> Mask:
        """Mark the events of these kinds."""
        mask = np.zeros(len(self), bool)
        for kind in kinds:
            mask |= self.kind == int(kind)
        return mask

    def named(self, pattern: str) -> Mask:
        """Mark the events whose name starts with a match of a regular expression."""
        match = re.compile(pattern).match
        wanted = np.array([match(name) is not None for name in self.names], bool)
        return wanted.take(self.name) if wanted.any() else np.zeros(len(self), bool)
