"""Attribute time to modules, forward and backward.

Two kinds of range mark a module's forward pass: annotations named `module: GPT.blocks.0.attn`,
which carry the full path, and the `nn.Module: Linear_0` frames that torch records under
`with_stack`, whose path is the chain of frames around them. A backward node belongs to the module
of the forward operator that made it.
"""

from dataclasses import dataclass

import numpy as np

from torchgauge.operators.classes import Class
from torchgauge.records.rows import DEEPEST_PATH, ModuleRow, module_totals
from torchgauge.traces.events import HOST, NONE, Events, Ints, Kind, Mask
from torchgauge.traces.model import Trace
from torchgauge.traces.nesting import follow, nearest, nest

ANNOTATION_PREFIX = "module: "
_FRAME_PREFIX = "nn.Module: "
_EVALUATION = "autograd::engine::evaluate_function"
_ACCUMULATION = "torch::autograd::AccumulateGrad"
_NODES_PER_OPERATOR = 4


@dataclass(eq=False)
class Attribution:
    """The module behind each event."""

    paths: list[str]
    """In order of first call."""
    module: Ints
    """For each row, an index into `paths`, or `NONE`."""
    backward: Mask
    """Whether the row ran inside a backward node; a recomputed forward pass does."""
    marks: Ints
    """The rows of the ranges that mark a module's calls."""


def attribute(trace: Trace) -> Attribution | None:
    """Find the innermost module of every host event and piece of device work, if any is marked."""
    events = trace.events
    marked = events.of_kind(Kind.ANNOTATION, Kind.OPERATOR) & events.named(ANNOTATION_PREFIX)
    if annotated := bool(marked.any()):
        parent = trace.parent
    else:
        marked = events.of_kind(Kind.PYTHON) & events.named(_FRAME_PREFIX)
        if not marked.any():
            return None
        forest = nest(events, marked | events.of_kind(*HOST))
        parent = np.full(len(events), NONE, np.int32)
        parent[forest.rows] = follow(forest.rows, forest.parent)

    marks = np.flatnonzero(marked & events.timed)
    marks = marks[np.lexsort((marks, -events.duration_ns[marks], events.start_ns[marks]))]
    outer = follow(nearest(parent, marked), parent[marks])
    paths, path_of_mark = _paths(events, marks, outer, annotated)

    is_node = backward_nodes(events)
    anchor = nearest(parent, marked | is_node)
    own = np.full(len(events), NONE, np.int32)
    own[marks] = path_of_mark
    forward = _makers(trace)
    nodes = np.flatnonzero(forward >= 0)
    # The maker of a node may itself have run in a node (second-order gradients): go round again.
    while len(nodes):
        found = follow(own, anchor[forward[nodes]])
        if not (found >= 0).any():
            break
        own[nodes] = found
        nodes = nodes[found < 0]
    _claim_accumulation(events, own, anchor, parent)

    module, backward = follow(own, anchor), nearest(parent, is_node) >= 0
    # DDP reduces a whole bucket of gradients from the accumulation of whichever comes last.
    bucket = np.append(events.named(f"({_EVALUATION}: )?{_ACCUMULATION}"), False)[anchor]
    module[bucket & (trace.op_class == int(Class.COMMUNICATION))] = NONE
    module[trace.work] = follow(module, trace.origin)
    reducing = np.append(bucket, False)[trace.origin] & (trace.own_class[trace.work] == Class.COMMUNICATION)
    module[trace.work[reducing]] = NONE
    backward[trace.work] = backward[trace.origin] & (trace.origin >= 0)
    return Attribution(paths, module, backward, marks)


def backward_nodes(events: Events) -> Mask:
    """Mark the nodes of backward passes, and the engine's ranges around them."""
    return (events.forward_thread > 0) | events.named(_EVALUATION)


def module_rows(trace: Trace, chosen: Mask | None = None) -> list[ModuleRow]:
    """Total each module's time, its children's included, as a tree in order of first call."""
    found = attribute(trace)
    if found is None:
        return []
    events = trace.events
    chosen = np.ones(len(events), bool) if chosen is None else chosen
    rows = np.flatnonzero((found.module >= 0) & chosen)
    slot = 2 * found.module[rows] + found.backward[rows]
    size = 2 * len(found.paths)
    on_device = events.kind[rows] >= Kind.KERNEL
    own = np.column_stack((
        np.bincount(slot, trace.self_ns[rows], size).reshape(-1, 2),
        np.bincount(slot, events.duration_ns[rows] * on_device, size).reshape(-1, 2),
    ))  # fmt: skip
    calls = np.bincount(found.module[found.marks[chosen[found.marks]]], minlength=len(found.paths)).tolist()
    called, totals = (
        dict(zip(found.paths, calls, strict=True)),
        module_totals(zip(found.paths, own, strict=True)),
    )
    return [ModuleRow(name, called.get(name, 0), *(ns / 1000).tolist()) for name, ns in totals.items()]


def _makers(trace: Trace) -> Ints:
    """For each node, its forward operator, or a neighbour of one that no operator shows the number of.

    Writing into a view makes several nodes, and the operator shows only the number of the first.
    TorchScript makes a graph's node before it runs the graph, whose operators show the next number.
    """
    events, forward = trace.events, trace.forward.copy()
    nodes = (events.forward_thread > 0) & (events.sequence >= 0)
    scripted = nodes & events.named(".*DifferentiableGraphBackward$")
    orphans = np.flatnonzero(nodes & (forward < 0) | scripted)
    makers = np.flatnonzero((events.sequence >= 0) & ~nodes)
    if len(orphans) and len(makers):
        linked = forward[forward >= 0]
        thread = np.bincount(events.thread[linked if len(linked) else makers]).argmax()
        makers = makers[events.thread[makers] == thread]
        makers = makers[np.lexsort((events.start_ns[makers], events.sequence[makers]))]
        numbers, wanted = events.sequence[makers], events.sequence[orphans]
        at = np.where(
            scripted[orphans], np.searchsorted(numbers, wanted, "right"), np.searchsorted(numbers, wanted) - 1
        )
        found = np.append(makers, NONE)[at]
        near = (found >= 0) & (abs(wanted - events.sequence[found]) <= _NODES_PER_OPERATOR)
        near &= events.start_ns[found] <= events.start_ns[orphans]
        forward[orphans] = np.where(near, found, NONE)
    return forward


def _claim_accumulation(events: Events, own: Ints, anchor: Ints, parent: Ints) -> None:
    """A gradient is accumulated straight after the last node that adds to it, and takes its module."""
    ranges = np.flatnonzero(events.named(_EVALUATION))
    ranges = ranges[np.lexsort((events.start_ns[ranges], events.thread[ranges]))]
    accumulates = events.named(f"{_EVALUATION}: {_ACCUMULATION}")[ranges]
    latest = np.maximum.accumulate(np.where(accumulates, NONE, np.arange(len(ranges))))
    source, target = follow(ranges, latest)[accumulates], ranges[accumulates]
    alike = (source >= 0) & (events.thread[source] == events.thread[target])
    own[target[alike]] = own[source[alike]]
    inner = np.flatnonzero(events.named(_ACCUMULATION) & (anchor == np.arange(len(own))))
    own[inner] = follow(own, follow(anchor, parent[inner]))


def _paths(events: Events, marks: Ints, outer: Ints, annotated: bool) -> tuple[list[str], list[int]]:
    """Name each mark, given in order of start with the mark around each."""
    index: dict[str, int] = {}
    path_at: dict[int, str] = {}
    for row, around, name in zip(marks.tolist(), outer.tolist(), events.name[marks].tolist(), strict=True):
        path = events.names[name].removeprefix(ANNOTATION_PREFIX if annotated else _FRAME_PREFIX)
        if not annotated and (above := path_at.get(around)):
            path = f"{above}.{path}" if above.count(".") < DEEPEST_PATH else above
        path_at[row] = path
        index.setdefault(path, len(index))
    return list(index), [index[path] for path in path_at.values()]
