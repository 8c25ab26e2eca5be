"""The FLOPs and bytes of recorded calls, by the formulas in `operators`, and the rates that they reached."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchgauge.estimates import timing
from torchgauge.explain.breakdown import Entry, Floats, entry_numbers
from torchgauge.explain.roles import Roles, called_by_torchscript, child_counts, outermost, real_operators
from torchgauge.operators.classes import FUSED_KERNEL, Class
from torchgauge.operators.declared import declared_work
from torchgauge.operators.formulas import by_bytes, work_of
from torchgauge.operators.work import Work
from torchgauge.records.base import Labels
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, Constant, TensorSpec
from torchgauge.records.profile import WorkRow
from torchgauge.traces.events import Inputs, Ints, Mask
from torchgauge.traces.model import Trace
from torchgauge.traces.names import dtype_name
from torchgauge.traces.nesting import nearest

DeclaredCost = Callable[[Call], tuple[float, float] | None]
Arity = Callable[[str, list[bool]], int]

# c10::ScalarType, by which a trace gives a `dtype` argument
_SCALAR_TYPES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64",
    9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16",
}  # fmt: skip
# These have formulas, but what they call says better what was done. A list's dtype is not recorded.
_DELEGATES = (
    r"aten::(linear|matmul|conv\dd|scaled_dot_product_attention|_foreach_\w+|stack|_to_copy"
    r"|(new_)?(zeros|ones|full)(_like)?)$"
)
_NO_WORK = r"aten::(to|type_as|contiguous|dropout|item|_local_scalar_dense|is_nonzero|unsafe_chunk)$"
_SPARSE_PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "mv", "addmv", "matmul", "linear")}
_LONG_NS = 200_000


class Priced(NamedTuple):
    """The rows of one operator with one set of inputs. A fused kernel's FLOPs are not `known`."""

    call: Call
    work: Work
    rows: Ints
    known: bool


@dataclass
class Amount:
    """What an entry's calls did per step. `size` is FLOPs for products, and elements for the rest."""

    flops: float = 0.0
    bytes: float = 0.0
    size: float = 0.0
    dtypes: Counter[str] = field(default_factory=Counter)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)


def price(trace: Trace, inside: Mask, declared: DeclaredCost, arity: Arity) -> tuple[list[Priced], list[str]]:
    """Price each piece of work once, at the outermost call that has a formula. Also name what has none."""
    events = trace.events
    real = real_operators(trace)
    rows = np.flatnonzero(real & inside & (events.inputs >= 0))
    key = events.name[rows].astype(np.int64) * len(events.input_sets) + events.inputs[rows]
    interpreted = called_by_torchscript(trace)
    _, examples, group = np.unique(2 * key + interpreted[rows], return_index=True, return_inverse=True)
    usual = _usual_dtype(events.input_sets)
    calls = []
    for row in rows[examples].tolist():
        call = as_call(events.names[events.name[row]], events.input_sets[events.inputs[row]], usual)
        if interpreted[row]:
            # The interpreter's whole stack is recorded, and the call's arguments are its top.
            count = arity(call.name, [isinstance(each, TensorSpec) for each in call.args])
            call = Call(call.name, call.args[len(call.args) - count :])
        calls.append(call)
    fused = events.named(FUSED_KERNEL)[rows[examples]].tolist()
    works = [_work(call, is_fused, declared) for call, is_fused in zip(calls, fused, strict=True)]
    for number, row in enumerate(rows[examples].tolist()):
        # A trace does not say how many elements a sparse tensor has.
        if calls[number].name in _SPARSE_PRODUCTS and _has_sparse(events.input_sets[events.inputs[row]]):
            works[number] = None
    has_work, is_view = np.zeros(len(events), bool), np.zeros(len(events), bool)
    has_work[rows] = np.array([w is not None and w.kind != "view" for w in works], bool)[group]
    is_view[rows] = np.array([w is not None and w.kind == "view" for w in works], bool)[group]

    below = np.zeros(len(events), np.int64)
    below[trace.host.rows] = trace.host.subtree_sums(has_work[trace.host.rows].astype(np.int64))
    chosen = outermost(trace, has_work & ~(events.named(_DELEGATES) & (below > 1)))
    is_view |= trace.own_class == int(Class.VIEW)
    unpriced = real & inside & ~is_view & (nearest(trace.parent, chosen) < 0) & ~events.named(_NO_WORK)
    # What has no formula did its work itself if it calls nothing but views, or has a long time of its own.
    missed = unpriced & (below == 0)
    missed &= child_counts(trace, missed) == 0
    missed |= unpriced & (trace.self_ns > np.maximum(events.duration_ns / 2, _LONG_NS)) & ~has_work

    kept = chosen[rows]
    rows, group = rows[kept], group[kept]
    order = np.argsort(group, kind="stable")
    numbers, starts = np.unique(group[order], return_index=True)
    priced = []
    for number, members in zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=False):
        work = works[number]
        assert work is not None
        priced.append(Priced(calls[number], work, members, not fused[number]))
    costly = np.bincount(events.name[missed], events.duration_ns[missed])
    least_ns = 1e-3 * trace.self_ns[real & inside].sum()
    return priced, [events.names[name] for name in np.argsort(-costly) if costly[name] > least_ns]


def as_call(name: str, inputs: Inputs, list_dtype: str = "float32") -> Call:
    """A recorded call as the formulas take it."""
    args = []
    for at, (dims, kind) in enumerate(zip(inputs.dims, inputs.types, strict=False)):
        strides = inputs.strides[at] if at < len(inputs.strides) else None
        if kind == "TensorList":
            strides = strides if strides and len(strides) == len(dims) else [None] * len(dims)
            args.append(tuple(_tensor(d, list_dtype, s) for d, s in zip(dims, strides, strict=True)) or None)
        elif dtype := dtype_name(kind):
            args.append(_tensor(dims, dtype, strides))  # type: ignore[arg-type]
        else:
            args.append(_value(inputs.concrete[at] if at < len(inputs.concrete) else ""))
    if name == "aten::_to_copy" and len(args) > 1 and args[1] in _SCALAR_TYPES:
        args[1] = Constant(_SCALAR_TYPES[args[1]])  # type: ignore[call-overload, index]
    return Call(name, tuple(args))


def work_rows(
    trace: Trace, priced: list[Priced], cost_ns: Floats, steps: int, device: Device | None, settings: Labels
) -> list[WorkRow]:
    """Rates by operator and shape. `cost_ns` is what the profiler added to each event's self time."""
    events, host = trace.events, trace.host
    added = np.zeros(len(events))
    added[host.rows] = host.subtree_sums(cost_ns[host.rows])  # type: ignore[arg-type]
    # Calls that differ only in strides or scalars share a row.
    groups: dict[tuple[str, str, str], list[Priced]] = defaultdict(list)
    for each in priced:
        groups[each.call.name, shapes_of(each.call), each.work.dtype].append(each)
    table = []
    for (name, shapes, dtype), members in groups.items():
        rows = np.concatenate([each.rows for each in members])
        device_ns = float(trace.device_total_ns[rows].sum()) if len(trace.work) else 0.0
        recorded_ns = float(events.duration_ns[rows].sum())
        time_us = (device_ns or max(recorded_ns - float(added[rows].sum()), recorded_ns / 4)) / 1000 / steps
        known = all(each.known for each in members)
        flops = sum(each.work.flops * len(each.rows) for each in members) / steps
        nbytes = sum(each.work.bytes * len(each.rows) for each in members) / steps
        row = WorkRow(
            name=name,
            shapes=shapes,
            dtype=dtype,
            calls=len(rows) / steps,
            time_us=time_us,
            flops=flops if known else None,
            bytes=nbytes,
            flops_per_s=flops / time_us * 1e6 if known and time_us else None,
            bytes_per_s=nbytes / time_us * 1e6 if time_us else None,
        )
        if device and time_us and known and (device.backend == "gpu") == bool(device_ns):
            _hold_against(device, row, members, steps, settings, on_device=bool(device_ns))
        table.append(row)
    return sorted(table, key=lambda row: (-row.time_us, row.name))


def amounts(trace: Trace, roles: Roles, priced: list[Priced], steps: int) -> dict[Entry, Amount]:
    entries, number = entry_numbers(trace, roles)
    found: dict[Entry, Amount] = defaultdict(Amount)
    for each in priced:
        shapes = shapes_of(each.call)
        for at, count in Counter(number[each.rows].tolist()).items():
            amount, calls = found[entries[at]], count / steps
            size = calls * (each.work.matrix_flops or each.work.elements)
            amount.flops += calls * each.work.flops
            amount.bytes += calls * each.work.bytes
            amount.size += size
            amount.dtypes[each.work.dtype] += round(size)
            amount.calls[each.call.name, shapes] += count
    return dict(found)


def shapes_of(call: Call) -> str:
    shapes = [str(spec) for spec in call.inputs]
    return ", ".join(shapes if len(shapes) <= 6 else [*shapes[:5], f"and {len(shapes) - 5} more"])


def _hold_against(
    device: Device, row: WorkRow, members: list[Priced], steps: int, settings: Labels, on_device: bool
) -> None:
    seconds = sum(
        np.array(timing.limits(each.work, device, bool(settings.get(f"tf32_{each.work.kind}"))))
        * len(each.rows)
        for each in members
    )
    limits = timing.LeastTimes(*(float(part) for part in np.asarray(seconds) / steps))
    row.bound, row.limit_us = limits.bound, limits.seconds * 1e6
    if limits.bound == "overhead":
        # A GPU's overhead is the host's, which the time of the kernels does not include.
        if on_device:
            return
        # A call that another operator makes pays for no Python, and so can cost less than ours did.
        row.limit_us = min(row.limit_us, row.time_us)
    row.of_limit = row.limit_us / row.time_us


def _work(call: Call, fused: bool, declared: DeclaredCost) -> Work | None:
    if fused:
        return by_bytes(call) if call.inputs else None
    if not call.name.startswith("aten::") and (cost := declared(call)):
        return declared_work(call, *cost)
    return work_of(call)


def _has_sparse(inputs: Inputs) -> bool:
    """A tensor that is not strided is recorded with sizes and no strides."""
    recorded = zip(inputs.dims, inputs.strides, inputs.types, strict=False)
    return any(dims and not strides and dtype_name(kind) for dims, strides, kind in recorded)


def _usual_dtype(input_sets: list[Inputs]) -> str:
    kinds = (
        dtype_name(t) for each in input_sets for dims, t in zip(each.dims, each.types, strict=False) if dims
    )
    floating = Counter(kind for kind in kinds if kind and "float" in kind)
    return floating.most_common(1)[0][0] if floating else "float32"


def _tensor(dims: list[int], dtype: str, strides: list[int] | None) -> TensorSpec:
    return TensorSpec(tuple(dims), dtype, tuple(strides) if strides and len(strides) == len(dims) else None)


def _value(text: object) -> Any:
    """A scalar or a list of them, which the profiler prints much as Python would."""
    try:
        value = json.loads(str(text).lower().replace(".]", "]").replace(".,", ",").removesuffix("."))
    except ValueError:
        return None
    return tuple(value) if isinstance(value, list) else value
