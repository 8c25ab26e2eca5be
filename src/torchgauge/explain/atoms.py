"""The time of each step, under the finest names that a trace has."""

from typing import NamedTuple

import numpy as np

from torchgauge.explain.noise import Samples
from torchgauge.operators.classes import STEP_MARK, Class
from torchgauge.traces.budget import Budget, Part
from torchgauge.traces.events import Kind
from torchgauge.traces.model import Trace
from torchgauge.traces.nesting import follow


class Atom(NamedTuple):
    """The finest share of a step that has a name."""

    part: Part
    op_class: Class
    operator: str
    """For time outside operators, the annotation or runtime call."""
    kernel: str
    idle: bool
    """Whether this is host time during which the trace's devices stood idle."""


Atoms = dict[Atom, Samples]


def atoms(trace: Trace, budget: Budget) -> Atoms:
    """The microseconds of each atom in each step."""
    events, row = trace.events, budget.row
    on_device = follow(events.device, row) >= 0
    operator = follow(trace.operator, row)
    unnamed = on_device | (row < 0) | events.named(STEP_MARK).take(row)
    # A custom autograd function, or an annotation inside an operator, is better known by its own name.
    by_itself = ~unnamed & (operator < 0) | (follow(events.kind, row) == Kind.ANNOTATION) & ~unnamed
    name = follow(events.name, np.where(by_itself, row, operator))
    name[(operator >= 0) & events.named(STEP_MARK).take(operator) & ~by_itself] = -1
    op_class = np.where(row >= 0, trace.op_class.take(row), Class.PYTHON)
    kernel = np.where(on_device, events.name.take(row), -1)

    size = len(events.names) + 1
    key = ((budget.part.astype(np.int64) * len(Class) + op_class) * size + name + 1) * size + kernel + 1
    _, example, index = np.unique(key, return_index=True, return_inverse=True)
    steps = len(budget.steps)
    sums = np.bincount(index * steps + budget.step, budget.ns, len(example) * steps).reshape(-1, steps)
    names = [*events.names, ""]
    found: Atoms = {}
    for at, times in zip(example.tolist(), sums / 1000, strict=True):
        idle = len(trace.work) > 0 and not on_device[at]
        found[Atom(Part(budget.part[at]), Class(op_class[at]), names[name[at]], names[kernel[at]], idle)] = (
            times
        )
    return found
