"""Totals by operator, kernel, class, step and device. `chosen` narrows a table to some rows."""

import json

import numpy as np

from torchgauge.operators.classes import Class
from torchgauge.records.rows import KernelRow, OperatorRow, RangeRow
from torchgauge.records.trace import ClassRow, DeviceRow, StepRow
from torchgauge.traces.budget import Budget, Part, device_parts
from torchgauge.traces.events import DEVICE_WORK, HOST, Ints, Kind, Mask
from torchgauge.traces.intervals import union
from torchgauge.traces.model import Trace
from torchgauge.traces.names import short_names
from torchgauge.traces.nesting import follow, nest


class Groups:
    """Rows grouped by a small integer, such as a name."""

    def __init__(self, rows: Ints, key: Ints) -> None:
        self.rows = rows
        self.key = key.astype(np.intp)
        counts = np.bincount(self.key)
        self.keys = np.flatnonzero(counts)
        self.calls: list[int] = counts[self.keys].tolist()

    def micros(self, column: Ints) -> list[float]:
        """Sum a column of nanoseconds in each group."""
        return (np.bincount(self.key, column.take(self.rows))[self.keys] / 1000).tolist()

    def examples(self) -> list[int]:
        """One row of each group."""
        example = np.zeros(self.keys.max(initial=0) + 1, np.intp)
        example[self.key] = self.rows
        return example[self.keys].tolist()


def operator_rows(trace: Trace, chosen: Mask | None = None, *, by_shape: bool = False) -> list[OperatorRow]:
    """Operators by self time. `by_shape` needs a trace loaded with its inputs."""
    events = trace.events
    rows = _rows(trace, chosen, Kind.OPERATOR)
    key: Ints = events.name.take(rows)
    shapes = [json.dumps(each.dims) for each in events.input_sets]
    if by_shape and len(rows):
        shape = np.unique(shapes, return_inverse=True)[1][events.inputs[rows]]
        key = np.unique(key.astype(np.int64) * len(shapes) + shape, return_inverse=True)[1]
    groups = Groups(rows, key)
    outermost = _outermost(trace, rows, key)
    columns = zip(
        groups.examples(),
        groups.calls,
        groups.micros(trace.self_ns),
        groups.micros(events.duration_ns * outermost),
        groups.micros(_self_with_runtime_ns(trace)),
        groups.micros(trace.device_ns),
        groups.micros(_device_total_ns(trace) * outermost),
        strict=True,
    )
    table = [
        OperatorRow(
            events.names[events.name[row]],
            calls,
            own,
            total,
            with_runtime,
            device,
            device_total,
            Class(trace.own_class[row]).label,
            shapes[events.inputs[row]] if by_shape else None,
        )
        for row, calls, own, total, with_runtime, device, device_total in columns
    ]
    return sorted(table, key=lambda row: (-row.self_us, row.name))


def range_rows(trace: Trace, kind: Kind) -> list[RangeRow]:
    """Annotations or runtime calls by total time."""
    events = trace.events
    rows = _rows(trace, None, kind)
    groups = Groups(rows, events.name[rows])
    total = groups.micros(events.duration_ns * _outermost(trace, rows, events.name[rows]))
    columns = zip(groups.keys.tolist(), groups.calls, groups.micros(trace.self_ns), total, strict=True)
    table = [RangeRow(events.names[name], calls, own, whole) for name, calls, own, whole in columns]
    return sorted(table, key=lambda row: (-row.total_us, row.name))


def kernel_rows(
    trace: Trace, chosen: Mask | None = None, kinds: tuple[Kind, ...] = (Kind.KERNEL,)
) -> list[KernelRow]:
    """Device work by total time."""
    events = trace.events
    rows = _rows(trace, chosen, *kinds)
    if not len(rows):
        return []
    name, duration = events.name[rows], events.duration_ns[rows]
    groups = Groups(rows, name)
    launcher = follow(events.name, trace.operator[rows])
    operators = _heaviest(name[launcher >= 0], launcher[launcher >= 0], duration[launcher >= 0])
    short = short_names(events.names[key] for key in groups.keys)
    classes = _heaviest(name, trace.op_class[rows], duration)
    table = [
        KernelRow(
            events.names[key],
            calls,
            total,
            short[events.names[key]],
            Class(classes[key]).label,
            events.names[operators[key]] if key in operators else None,
        )
        for key, calls, total in zip(
            groups.keys.tolist(), groups.calls, groups.micros(events.duration_ns), strict=True
        )
    ]
    return sorted(table, key=lambda row: (-row.total_us, row.name))


def class_rows(trace: Trace) -> list[ClassRow]:
    """Classes by device time, then host time."""
    events, classes = trace.events, trace.op_class.astype(np.intp)
    size = len(Class)
    operators = np.bincount(classes[events.of_kind(Kind.OPERATOR)], minlength=size).tolist()
    host = (np.bincount(classes, trace.self_ns, size) / 1000).tolist()
    work = _rows(trace, None, *DEVICE_WORK)
    launches = np.bincount(classes[work], minlength=size).tolist()
    device = (np.bincount(classes[work], events.duration_ns[work], size) / 1000).tolist()
    present = np.bincount(classes[events.of_kind(*HOST, *DEVICE_WORK)], minlength=size)
    table = [ClassRow(c.label, operators[c], host[c], launches[c], device[c]) for c in Class if present[c]]
    return sorted(table, key=lambda row: (-row.device_us, -row.host_us))


def step_rows(budget: Budget, origin_ns: int, collective_ns: Ints) -> list[StepRow]:
    """Steps in order, with starts counted from `origin_ns`."""
    steps = budget.steps
    times = (
        steps.start_ns - origin_ns,
        steps.end_ns - steps.start_ns,
        steps.host_end_ns - steps.host_start_ns,
        collective_ns,
    )
    return [
        StepRow(name, start, duration, host, parts_by_label(parts), collective)
        for name, (start, duration, host, collective), parts in zip(
            steps.names, (np.column_stack(times) / 1000).tolist(), budget.by_step.tolist(), strict=True
        )
    ]


def parts_by_label(ns: list[float]) -> dict[str, float]:
    """The parts that took any time, in microseconds."""
    return {part.label: each / 1000 for part, each in zip(Part, ns, strict=True) if each}


def device_rows(trace: Trace, *kinds: Kind) -> dict[str, DeviceRow]:
    """Busy and idle time of each device that did work of these kinds."""
    events, work, parts = trace.events, trace.work, device_parts(trace)
    of_kinds = events.of_kind(*kinds)
    table = {}
    for device in np.flatnonzero(np.bincount(events.device[of_kinds])).tolist():
        here = of_kinds[work] & (events.device[work] == device)
        busy = union(events, work[here])
        span = int(busy.end[-1] - busy.start[0]) if here.any() else 0
        compute = union(events, work[here & (parts == Part.COMPUTE)]).total()
        kernels = union(events, work[here & (parts != Part.TRANSFER)]).total()
        table[events.devices[device]] = DeviceRow(
            busy_us=busy.total() / 1000,
            span_us=span / 1000,
            idle_us=(span - busy.total()) / 1000,
            compute_us=compute / 1000,
            communication_us=union(events, work[here & (parts == Part.COMMUNICATION)]).total() / 1000,
            exposed_communication_us=(kernels - compute) / 1000,
            exposed_copy_us=(busy.total() - kernels) / 1000,
            streams=int(np.count_nonzero(np.bincount(events.thread[work[here]]))),
            name=events.device_names.get(events.devices[device], ""),
        )
    return dict(sorted(table.items(), key=lambda item: (len(item[0]), item[0])))


def _rows(trace: Trace, chosen: Mask | None, *kinds: Kind) -> Ints:
    mask = trace.events.of_kind(*kinds)
    return np.flatnonzero(mask if chosen is None else mask & chosen)


def _outermost(trace: Trace, rows: Ints, key: Ints) -> Mask:
    """Mark the rows that are not inside another with the same key."""
    host = trace.host
    keys: Ints = np.full(len(trace.events), -1, np.int16 if key.max(initial=0) < 1 << 15 else np.int32)
    keys[rows] = key
    keys = keys.take(host.rows)
    position = np.flatnonzero(keys >= 0)
    position = position.take(np.argsort(keys.take(position), kind="stable"))
    shift = keys.take(position).astype(np.int64) * (len(keys) + 1)
    reach = np.maximum.accumulate(shift + host.stop.take(position))
    outermost = np.ones(len(trace.events), bool)
    outermost[host.rows.take(position[1:][(shift + position)[1:] < reach[:-1]])] = False
    return outermost


def _self_with_runtime_ns(trace: Trace) -> Ints:
    events, host = trace.events, trace.host
    if np.array_equal(host.end_ns, events.end_ns.take(host.rows)):
        return np.bincount(trace.operator + 1, trace.self_ns, len(events) + 1)[1:].astype(np.int64)
    # Some events overlap without nesting, and then leaving any out changes what is inside what.
    forest = nest(events, events.of_kind(Kind.OPERATOR))
    own = np.zeros(len(events), np.int64)
    own[forest.rows] = forest.self_ns()
    return own


def _device_total_ns(trace: Trace) -> Ints:
    return trace.device_total_ns if len(trace.work) else trace.device_ns


def _heaviest(key: Ints, value: Ints, weight: Ints) -> dict[int, int]:
    """For each key, the value that has the most weight."""
    pairs, index = np.unique(key.astype(np.int64) << 32 | value, return_inverse=True)
    by_weight = pairs[np.argsort(np.bincount(index, weight), kind="stable")]
    return {pair >> 32: pair & 0xFFFFFFFF for pair in by_weight.tolist()}
