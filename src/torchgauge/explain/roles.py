"""Which call each event is part of, and what part that call plays in a step."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from torchgauge.operators.classes import FUSED_KERNEL, STEP_MARK, Class
from torchgauge.traces.events import NONE, Ints, Kind, Mask
from torchgauge.traces.model import Trace, among
from torchgauge.traces.modules import ANNOTATION_PREFIX, backward_nodes
from torchgauge.traces.nesting import follow, nearest

RECOMPUTATION = "checkpoint recomputation"
COMPILED_REGION = "Torch-Compiled Region"

_GUARDS = r"TorchDynamo Cache Lookup|Pregraph bytecode|AOTDispatcher |CompiledFunction(Backward)?$"
_GRAPH = r"## Call CompiledFxGraph|inductor::"
_BOOKKEEPING = r"(prim|profiler|autograd|torch::\w+)::"
_SCALAR_READ = r"aten::(item|_local_scalar_dense|is_nonzero)$"
_MAYBE_COPY = r"aten::(to|type_as|contiguous)$"
_CAST = r"aten::(to|_to_copy|type_as)$"
_LOOP_ITEMS = 16
_WRITE = r"aten::copy_$"
_WHOLE = (Class.OPTIMIZER, Class.INPUT, Class.COMPILATION, Class.COMMUNICATION)


class Role(IntEnum):
    """What a call's time is spent on."""

    OVERHEAD = 0
    """Python, dispatch and the autograd engine. With a device, all host time that leaves it idle."""
    VIEW = 1
    """Operators that touch no data: overhead too, but their calls are counted."""
    OPERATOR = 2
    FUSED = 3
    GRAPH = 4
    """A compiled graph outside its kernels."""
    GUARDS = 5
    RECOMPUTATION = 6
    WHOLE = 7
    """The optimizer, input, compilation or communication, with all that runs inside."""
    WAITING = 8
    SYNCHRONISATION = 9
    """Reading a number from a device. Its copy is a few bytes, and its cost is the wait."""


_LAUNCHERS = (Role.OPERATOR, Role.FUSED, Role.RECOMPUTATION, Role.WHOLE, Role.SYNCHRONISATION)


@dataclass(eq=False)
class Roles:
    """Columns by row. `aten::linear` is one call, which owns the `aten::t` and `aten::addmm` in it."""

    owner: Ints
    role: Ints
    op_class: Ints
    is_call: Mask


def outermost(trace: Trace, marked: Mask) -> Mask:
    """The marked host events that are inside no other."""
    return marked & (follow(nearest(trace.parent, marked), trace.parent) < 0)


def child_counts(trace: Trace, chosen: Mask) -> Ints:
    """How many chosen events lie directly inside each."""
    return np.bincount(trace.parent[chosen] + 1, minlength=len(trace.events) + 1)[1:]


def real_operators(trace: Trace) -> Mask:
    """Operators and fused kernels, without the nodes, functions and regions that are recorded like them."""
    events = trace.events
    named = events.named(rf"\w+::|{FUSED_KERNEL}") & ~events.named(_BOOKKEEPING)
    return events.of_kind(Kind.OPERATOR) & named & (trace.own_class != int(Class.AUTOGRAD))


def called_by_torchscript(trace: Trace) -> Mask:
    """A scripted function is recorded like an operator, but with no namespace and no sequence number."""
    events = trace.events
    others = events.named(f"{COMPILED_REGION}|{_GRAPH}|{_GUARDS}") | (trace.own_class == int(Class.AUTOGRAD))
    functions = events.of_kind(Kind.OPERATOR) & (events.sequence < 0) & ~real_operators(trace) & ~others
    return np.append(functions, False)[trace.parent]


def find_roles(trace: Trace) -> Roles:
    events, own = trace.events, trace.own_class
    real = real_operators(trace)
    real |= _bare_operators(trace, real)
    unchanged = events.named(_MAYBE_COPY) & (child_counts(trace, real) == 0)
    working = real & (own != int(Class.VIEW)) & ~unchanged & ~events.named(f"{_SCALAR_READ}|{_GRAPH}")

    # An operator of no known class may be a whole layer, whose parts compare better than it does.
    top = outermost(trace, working & (own != int(Class.OTHER)))
    around = nearest(trace.parent, top)
    reads = _device_reads(trace)
    copies = _hidden_copies(trace, working, around)
    looped = _hidden_loops(trace, real & (around >= 0) & ~top, copies | (top & (own == int(Class.COPY))))
    calls = top | (working & ((around < 0) | looped)) | copies | reads
    views = outermost(trace, real & (nearest(trace.parent, calls) < 0)) | (looped & ~calls)
    # A view may hold a call, as `reshape` holds a copy, and a call may hold a loop of views.
    owner = nearest(trace.parent, calls | views)
    owner = np.where(owner >= 0, owner, np.arange(len(events)))

    by_owner = np.select(
        [
            reads,
            calls & events.named(FUSED_KERNEL),
            calls,
            events.named(_GRAPH),
            views,
            events.named(_GUARDS),
        ],
        [Role.SYNCHRONISATION, Role.FUSED, Role.OPERATOR, Role.GRAPH, Role.VIEW, Role.GUARDS],
        Role.OVERHEAD,
    )
    role, op_class = by_owner[owner], own[owner].astype(np.int64)
    # An operator that hands its work out item by item spends its own time on the loop.
    hands_out = (child_counts(trace, looped & working) > 0) & ~calls & (own != int(Class.CONVOLUTION))
    role[hands_out] = Role.OVERHEAD
    op_class[copies[owner]] = Class.COPY
    role[_recomputed(trace, working)] = Role.RECOMPUTATION
    whole = among(trace.op_class, *_WHOLE)
    role[whole], op_class[whole] = Role.WHOLE, trace.op_class[whole]

    # Device work is its launcher's, or stands for itself where no working operator launched it.
    work, origin = trace.work, trace.origin
    launcher_role = follow(role, origin)
    owned = np.isin(launcher_role, _LAUNCHERS) & ~whole[work]
    alone = np.select(
        [whole[work], events.named(FUSED_KERNEL)[work]], [Role.WHOLE, Role.FUSED], Role.OPERATOR
    )
    owner[work] = np.where(owned, follow(owner, origin), work)
    role[work] = np.where(owned, launcher_role, alone)
    op_class[work] = np.where(owned, follow(op_class, origin), trace.op_class[work])
    is_call = calls | views
    is_call[work] = ~owned
    owner[events.named(STEP_MARK).take(owner)] = NONE
    return Roles(owner, role, op_class, is_call)


def _bare_operators(trace: Trace, real: Mask) -> Mask:
    """Mark the operators with no namespace: all of an early profiler's, and functions that call no other."""
    events = trace.events
    operators = events.of_kind(Kind.OPERATOR)
    bare = operators & ~among(trace.own_class, Class.AUTOGRAD, Class.PYTHON)
    bare &= ~events.named(f"{_BOOKKEEPING}|{COMPILED_REGION}|{_GRAPH}|{_GUARDS}")
    return bare & ((child_counts(trace, operators) == 0) | (not real.any()))


def _hidden_copies(trace: Trace, working: Mask, around: Ints) -> Mask:
    """Mark where a call copies, pads or casts operands of the wrong layout or type: the caller's doing."""
    events, own = trace.events, trace.own_class
    outer = follow(own, around)
    # `copy_` writes a result, such as a product's bias.
    copies = (
        working & (own == int(Class.COPY)) & (around >= 0) & (outer != Class.COPY) & ~events.named(_WRITE)
    )
    # Arithmetic wraps each Python number in a tensor, and casts it.
    caller = follow(own, nearest(trace.parent, working & (own != int(Class.COPY))))
    of_operand = among(caller, Class.MATMUL, Class.CONVOLUTION, Class.ATTENTION)
    # Padding is taken off a product's result by a mask.
    unpads = working & (own == int(Class.INDEXING)) & (follow(own, trace.parent) == Class.MATMUL)
    return outermost(trace, unpads | (copies & (of_operand | ~events.named(_CAST))))


def _hidden_loops(trace: Trace, inner: Mask, copies: Mask) -> Mask:
    """Mark the operators that one call runs item by item, as it does on a nested tensor.

    Products in such a loop are the call's own work, and a copy's loop is part of the copy.
    """
    events = trace.events
    products = among(trace.own_class, Class.MATMUL, Class.CONVOLUTION)
    rows = np.flatnonzero(inner & ~products & (nearest(trace.parent, copies) < 0))
    key = trace.parent[rows].astype(np.int64) * len(events.names) + events.name[rows]
    _, index, counts = np.unique(key, return_inverse=True, return_counts=True)
    looped = np.zeros(len(events), bool)
    looped[rows[counts[index] >= _LOOP_ITEMS]] = True
    # The `unbind` that hands out the items belongs to the loop too.
    looped |= inner & (trace.own_class == int(Class.VIEW)) & (child_counts(trace, looped) > 0)
    return outermost(trace, looped)


def _device_reads(trace: Trace) -> Mask:
    """Mark the calls such as `.item()` that fetch their number from a device."""
    reads = outermost(trace, trace.events.named(_SCALAR_READ))
    return reads & (trace.device_total_ns > 0) if len(trace.work) else np.zeros_like(reads)


def _recomputed(trace: Trace, working: Mask) -> Mask:
    """Mark what checkpointing runs again: forward code that is called from a node of the backward pass."""
    events, nodes = trace.events, backward_nodes(trace.events)
    node = nearest(trace.parent, nodes)
    again = events.named(f"{RECOMPUTATION}|CheckpointFunctionBackward$")
    again |= events.named(ANNOTATION_PREFIX) & (node >= 0)
    # Without marks, a sequence number tells: an operator has one only while gradients are being recorded.
    numbered = (node >= 0) & ~nodes & (events.sequence >= 0)
    if not again.any() and (numbered & working).any():
        # `create_graph` records them too, but in every node, and for nodes that a later pass runs.
        some_plain = np.setdiff1d(node[working & (node >= 0)], node[numbered]).size
        if some_plain and not numbered[trace.forward[trace.forward >= 0]].any():
            again = numbered
    inner = nearest(trace.parent, again | nodes)
    return (inner >= 0) & again.take(inner)
