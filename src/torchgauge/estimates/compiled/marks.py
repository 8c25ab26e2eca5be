"""What a capture notes about compiled code, beside the eager log."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torchgauge.records.oplog import TensorSpec


@dataclass(eq=False)
class TracedGraph:
    """One run of the operators between two graph breaks.

    Attributes:
        replayed: Whether CUDA graphs were asked for.
        autocast: The dtype of the autocast around it. The compiler traces the backward pass under it too.
        results: By storage, what the compiled function returned, if this is its last graph.
        differentiable: The storages of the results that need a gradient.
    """

    replayed: bool
    autocast: str | None
    results: dict[int, TensorSpec] = field(default_factory=dict)
    differentiable: set[int] = field(default_factory=set)


class GraphMark(NamedTuple):
    """An event's place in compiled code. `offsets` says where in its storage each operand begins."""

    graph: TracedGraph
    backward: bool
    offsets: tuple[int, ...]


@dataclass
class GraphMarks:
    """`events` goes by index in the log. `static` has the storages that stay at one address.

    `returned` has those that a compiled call or `autograd.grad` gave back, even if nothing reads them.
    """

    events: dict[int, GraphMark] = field(default_factory=dict)
    static: set[int] = field(default_factory=set)
    returned: set[int] = field(default_factory=set)
