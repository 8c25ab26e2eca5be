"""A trace with its events nested and linked: what every analysis starts from."""

from functools import cached_property
from pathlib import Path

import numpy as np

from torchgauge.operators.classes import ENCLOSING, Class, annotation_class, kernel_class, operator_class
from torchgauge.traces import links
from torchgauge.traces.events import DEVICE_WORK, HOST, NONE, Events, Ints, Kind, Mask
from torchgauge.traces.nesting import Forest, follow, nearest, nest
from torchgauge.traces.reader import read

_SAYS_LITTLE = (Class.OTHER, Class.VIEW, Class.AUTOGRAD, Class.PYTHON, Class.RUNTIME)
_ALSO_COMPUTES = r"(?i).{0,400}(matmul|gemm|linear|norm)"


def load(path: Path | str, *, inputs: bool = False) -> "Trace":
    """Read a trace. `inputs` keeps every operator's arguments, not only products'."""
    return Trace(read(path, inputs=inputs))


class Trace:
    """Columns derived from `events`, each made on first use. Links are rows, or `NONE`."""

    def __init__(self, events: Events) -> None:
        self.events = events

    @cached_property
    def host(self) -> Forest:
        """Operators, annotations and runtime calls, nested on each thread."""
        return nest(self.events, self.events.of_kind(*HOST))

    @cached_property
    def work(self) -> Ints:
        """The rows of all device work that has a time."""
        return np.flatnonzero(self.events.of_kind(*DEVICE_WORK) & self.events.timed)

    @cached_property
    def span_ns(self) -> tuple[int, int]:
        """The first start and the last end of host events and device work."""
        rows = np.concatenate((self.host.rows, self.work))
        if not len(rows):
            return 0, 0
        return int(self.events.start_ns.take(rows).min()), int(self.events.end_ns.take(rows).max())

    @cached_property
    def parent(self) -> Ints:
        """The innermost operator, annotation or runtime call around each of those."""
        return self._by_row(follow(self.host.rows, self.host.parent), NONE)

    @cached_property
    def self_ns(self) -> Ints:
        """The time in which each operator, annotation or runtime call was the innermost."""
        return self._by_row(self.host.self_ns(), 0)

    @cached_property
    def launch(self) -> Ints:
        """For device work, the runtime call that launched it."""
        return links.launches(self.events)

    @cached_property
    def operator(self) -> Ints:
        """The innermost operator: itself, the one around a call, or the one behind device work."""
        return links.operators(self.events, self.parent, self.launch)

    @cached_property
    def origin(self) -> Ints:
        """For each row of `work`, the host event behind it: its launch, else its operator."""
        launch = self.launch[self.work]
        return np.where(launch >= 0, launch, self.operator[self.work])

    @cached_property
    def forward(self) -> Ints:
        """For each node of a backward pass, the forward operator that made it."""
        return links.forwards(self.events)

    @cached_property
    def device_ns(self) -> Ints:
        """The device time that each operator launched itself, not through another operator."""
        owner, duration = self.operator[self.work], self.events.duration_ns[self.work]
        return np.bincount(owner + 1, duration, len(self.events) + 1)[1:].astype(np.int64)

    @cached_property
    def device_total_ns(self) -> Ints:
        """The device time launched anywhere within each host event."""
        duration = self.events.duration_ns[self.work]
        launched = np.bincount(self.origin + 1, duration, len(self.events) + 1)[1:]
        return self._by_row(self.host.subtree_sums(launched.astype(np.int64)[self.host.rows]), 0)

    @cached_property
    def own_class(self) -> Ints:
        """The `Class` of each event by its name alone."""
        events = self.events
        classes = np.zeros(len(events), np.int8)
        for kinds, classify in (
            ((Kind.OPERATOR,), operator_class),
            ((Kind.ANNOTATION,), annotation_class),
            ((Kind.KERNEL, Kind.ACCELERATOR), kernel_class),
        ):
            rows = np.flatnonzero(events.of_kind(*kinds))
            names = events.name.take(rows)
            table = np.zeros(len(events.names), np.int8)
            for name in np.flatnonzero(np.bincount(names)).tolist():
                table[name] = classify(events.names[name])
            classes[rows] = table.take(names)
        classes[events.of_kind(Kind.MEMCPY, Kind.MEMSET)] = Class.COPY
        classes[events.of_kind(Kind.RUNTIME)] = Class.RUNTIME
        return classes

    @cached_property
    def op_class(self) -> Ints:
        """The `Class` of each event in its context.

        An enclosing class claims what runs inside it, the outermost first. Device work takes the
        class of its operator, which differs less between vendors than the names of kernels do.
        """
        own, host = self.own_class, self.host
        inner = own.take(host.rows)
        self._release_closures(inner)
        claims = np.flatnonzero(among(inner, *ENCLOSING))
        reach = np.maximum.accumulate(host.stop[claims])
        claims = claims[claims >= np.append(0, reach[:-1])]
        change = np.zeros(len(inner) + 1, np.int8)
        change[claims] = inner[claims]
        change[host.stop[claims]] -= inner[claims]
        claimed = np.cumsum(change[:-1], dtype=np.int8)
        classes = own.copy()
        classes[host.rows] = np.where(claimed > 0, claimed, inner)

        by_name = own[self.work]
        context = follow(classes, self.origin)
        context = np.where(among(context, *ENCLOSING), context, follow(own, self.operator[self.work]))
        # Copies and fills around a collective are not communication, whoever launched them.
        vague = (context < 0) | among(context, *_SAYS_LITTLE, Class.COMMUNICATION)
        certain = (by_name == Class.COMMUNICATION) | (self.events.kind[self.work] == Kind.MEMCPY)
        classes[self.work] = np.where(vague | certain, by_name, context)
        classes[self._unnamed_collectives()] = Class.COMMUNICATION
        return classes

    def enclosing(self, marked: Mask) -> Ints:
        """The innermost marked host event around each host event (or itself) and device work."""
        found = nearest(self.parent, marked)
        found[self.work] = follow(found, self.origin)
        return found

    def _unnamed_collectives(self) -> Ints:
        """The kernels whose names say nothing, and that a collective launched itself."""
        events, own = self.events, self.own_class
        rows = self.work[(own[self.work] == Class.OTHER) & (events.kind[self.work] == Kind.KERNEL)]
        launch = self.launch[rows]
        caller = np.where(launch >= 0, follow(self.parent, launch), self.operator[rows])
        collective = (own == int(Class.COMMUNICATION)) & ~events.named(_ALSO_COMPUTES)
        return rows[(caller >= 0) & collective.take(caller)]

    def _release_closures(self, classes: Ints) -> None:
        """Lightning and L-BFGS run the model inside `Optimizer.step`: only what follows is the optimizer."""
        host = self.host
        steps = np.flatnonzero(classes == int(Class.OPTIMIZER))
        nodes = np.flatnonzero(classes == int(Class.AUTOGRAD))
        nodes = nodes[np.argsort(host.start_ns[nodes], kind="stable")]
        first, stop = (
            np.searchsorted(host.start_ns[nodes], at[steps]) for at in (host.start_ns, host.end_ns)
        )
        for step, low, high in np.column_stack((steps, first, stop))[first < stop].tolist():
            inside = slice(step + 1, host.stop[step])
            classes[step] = Class.PYTHON
            classes[inside][host.start_ns[inside] >= host.end_ns[nodes[low:high]].max()] = Class.OPTIMIZER

    def _by_row(self, by_position: Ints, missing: int) -> Ints:
        column = np.full(len(self.events), missing, by_position.dtype)
        column[self.host.rows] = by_position
        return column


def among(classes: Ints, *wanted: Class) -> Mask:
    """Mark the entries of a column of classes that are one of these."""
    table = np.zeros(len(Class) + 1, bool)  # the spare entry answers for NONE
    table[list(wanted)] = True
    return table.take(classes)
