"""A trace reduced to the time of each kind of call in each step, and the profiler's share of that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgauge.explain.roles import COMPILED_REGION, Role, Roles, child_counts
from torchgauge.operators.classes import COMPILED_GRAPH, Class
from torchgauge.records.profile import EventCosts
from torchgauge.traces.budget import Budget, Part, blocking_calls
from torchgauge.traces.events import HOST, NONE, Ints, Kind
from torchgauge.traces.model import Trace
from torchgauge.traces.names import short_name
from torchgauge.traces.nesting import follow
from torchgauge.traces.tables import Groups

Floats = NDArray[np.float64]
# No system call that blocks returns sooner than this.
_SHORTEST_WAIT_NS = 40_000
_ENQUEUED = (Class.OPTIMIZER, Class.COMMUNICATION)
COMPILED_CODE = "compiled code"


class Entry(NamedTuple):
    role: Role
    op_class: Class
    name: str
    kernel: str = ""
    """Narrows the entry to one of the kernels that its calls launch."""


LAUNCHING = Entry(Role.OVERHEAD, Class.RUNTIME, "")
BLOCKED = Entry(Role.SYNCHRONISATION, Class.RUNTIME, "")
RUNTIME = Entry(Role.WHOLE, Class.RUNTIME, "")
"""Calls to a device whose own work the trace does not have."""


@dataclass(eq=False)
class Breakdown:
    """Rows are `entries`, and `us` has a column per step. All else is per step.

    Attributes:
        cost_us: The part of each entry that is the profiler's, at the price that a tight loop pays.
        price_us: That price, for one operator.
        pauses_us: The long stretches outside operators, in each step.
        regions: Entries into compiled code.
        waits: By name, the calls that make the host wait for the device: their number and whole length.
        kernels: The part of an entry's `us` that each of its kernels has.
    """

    entries: list[Entry]
    us: Floats
    cost_us: Floats
    price_us: float
    calls: Floats
    pauses_us: Floats
    events: float
    regions: float
    on_device: bool
    waits: dict[str, Floats]
    kernels: dict[Entry, Floats]


def recording_cost_ns(trace: Trace, costs: EventCosts) -> Floats:
    """What recording added to each host event's self time: a little of its own cost, and its children's."""
    events = trace.events
    host = events.of_kind(*HOST)
    marks = events.of_kind(Kind.ANNOTATION)
    outside = (costs.operator_us - costs.inside_us) * child_counts(trace, host & ~marks)
    outside += (costs.mark_us - costs.inside_us) * child_counts(trace, marks)
    return 1000 * (costs.inside_us * host + outside)


def entry_numbers(trace: Trace, roles: Roles) -> tuple[list[Entry], Ints]:
    """The entries, and each row's. The spare last number answers for `NONE`."""
    events = trace.events
    size = len(events.names) + 1
    key = (roles.role * len(Class) + roles.op_class) * size + follow(events.name, roles.owner) + 1
    keys, index = np.unique(np.append(key, Class.PYTHON * size), return_inverse=True)
    names = ["", *events.names]
    kernels = set(events.name[trace.work].tolist())
    numbers: dict[Entry, int] = {}
    renumber = []
    for each in keys.tolist():
        kind, name = divmod(each, size)
        text = short_name(names[name]) if name - 1 in kernels else names[name]
        if text.startswith(COMPILED_GRAPH):
            text = COMPILED_CODE  # the rest of its name is a hash
        entry = Entry(Role(kind // len(Class)), Class(kind % len(Class)), text)
        renumber.append(numbers.setdefault(entry, len(numbers)))
    return list(numbers), np.array(renumber)[index]


def break_down(trace: Trace, budget: Budget, roles: Roles, costs: EventCosts) -> Breakdown:
    """Give every slice of the budget to one entry, so that the entries add up to each step."""
    events, steps = trace.events, len(budget.steps)
    entries, number = entry_numbers(trace, roles)
    row, entry = budget.row, number[budget.row]
    on_host = (row < 0) | events.of_kind(*HOST).take(row)
    role, op_class = (np.array([each[field] for each in entries]) for field in (0, 1))
    if on_device := len(trace.work) > 0:
        # What the host does matters only for leaving the device idle, whichever operator it is in.
        launches = np.bincount(number[trace.work], minlength=len(entries)) > 0
        launches |= np.isin(op_class, op_class[launches & (role == Role.WHOLE)]) & np.isin(
            op_class, _ENQUEUED
        )
        launching = launches & np.isin(role, (Role.OPERATOR, Role.FUSED, Role.WHOLE)) | (role == Role.GRAPH)
        moved = {LAUNCHING: on_host & launching[entry] & (budget.part != Part.COMMUNICATION)}
    else:
        moved = {RUNTIME: budget.part == Part.RUNTIME}
    moved[BLOCKED] = budget.part == Part.SYNCHRONISATION
    for target, slices in moved.items():
        if slices.any():
            entry[slices] = len(entries)
            entries.append(target)

    size = len(entries)
    us = np.bincount(entry * steps + budget.step, budget.ns, size * steps).reshape(size, steps) / 1000
    # An event's cost counts as far as its time does: none of it while a device is busy.
    rate = np.append(recording_cost_ns(trace, costs) / np.maximum(trace.self_ns, 1), 0.0)
    cost_us = np.bincount(entry, budget.ns * rate[row], size) / 1000 / steps
    inside = budget.steps.of(trace) >= 0
    calls = np.bincount(number[:-1][inside & roles.is_call], minlength=size) / steps
    between = np.array([each.role == Role.OVERHEAD and each.op_class != Class.RUNTIME for each in entries])
    pause = between[entry] & (budget.ns >= _SHORTEST_WAIT_NS)
    return Breakdown(
        entries,
        us,
        cost_us,
        costs.operator_us,
        calls,
        pauses_us=np.bincount(budget.step[pause], budget.ns[pause], steps) / 1000,
        events=int((inside & events.of_kind(*HOST)).sum()) / steps,
        regions=int((inside & events.named(COMPILED_REGION)).sum()) / steps,
        on_device=on_device,
        waits=_waits(trace, budget, roles),
        kernels=_kernels(trace, budget, entries, np.where(on_host, NONE, entry)),
    )


def _kernels(trace: Trace, budget: Budget, entries: list[Entry], entry: Ints) -> dict[Entry, Floats]:
    events, steps, slices = trace.events, len(budget.steps), np.flatnonzero(entry >= 0)
    key = entry[slices] * len(events.names) + events.name[budget.row[slices]]
    keys, index = np.unique(key, return_inverse=True)
    sums = np.bincount(index * steps + budget.step[slices], budget.ns[slices], len(keys) * steps) / 1000
    found: dict[Entry, Floats] = {}
    for each, us in zip(keys.tolist(), sums.reshape(-1, steps), strict=True):
        number, name = divmod(each, len(events.names))
        kernel = entries[number]._replace(kernel=short_name(events.names[name]))
        found[kernel] = found.get(kernel, 0.0) + us
    return found


def _waits(trace: Trace, budget: Budget, roles: Roles) -> dict[str, Floats]:
    events, steps = trace.events, len(budget.steps)
    rows = np.unique(roles.owner[blocking_calls(trace, budget.steps) & (roles.role != Role.WHOLE)])
    groups = Groups(rows, events.name[rows])
    columns = zip(groups.keys.tolist(), groups.calls, groups.micros(events.duration_ns), strict=True)
    return {events.names[name]: np.array([calls, us]) / steps for name, calls, us in columns}
