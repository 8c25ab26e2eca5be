"""The collectives of one trace: what each sent among how many ranks, and at what rate."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from torchgauge.operators.classes import Class
from torchgauge.records.links import bus_factor, links_of
from torchgauge.records.oplog import item_bytes
from torchgauge.records.trace import CollectiveRow
from torchgauge.traces.events import Ints, Kind, Message
from torchgauge.traces.model import Trace
from torchgauge.traces.names import dtype_name, short_name
from torchgauge.traces.nesting import follow

_BACKEND = r"(nccl|rccl|gloo|hccl|xccl|mpi|ucc):"
_ON_HOST = r"(gloo|mpi):"
_OPERATIONS = {
    "reduce_scatter": r"reduce_?scatter",
    "all_reduce": r"all_?reduce|cross_device_reduce|quick_?reduce",
    "all_gather": r"all_?gather",
    "all_to_all": r"all_?(to|2)_?all",
    "broadcast": r"broadcast|bcast",
    "barrier": r"barrier",
    "send_recv": r"send|recv",
    "reduce": r"reduce",
    "gather": r"gather",
    "scatter": r"scatter",
}
# c10::ScalarType's names, by which NCCL's records give a dtype
_SCALAR_BYTES = {
    "Double": 8, "Long": 8, "UInt64": 8, "Float": 4, "Int": 4, "UInt32": 4, "Half": 2, "BFloat16": 2,
    "Short": 2, "UInt16": 2, "ComplexDouble": 16, "ComplexFloat": 8, "ComplexHalf": 4,
}  # fmt: skip
_ROOTED = {"gather": "all_gather", "scatter": "reduce_scatter"}
_NODE_RANKS = 8
UNKNOWN_GROUP = "unknown"


class CollectiveCall(NamedTuple):
    """One run of a collective. `bytes` is its whole buffer, and `group` tells its ranks from other sets."""

    row: int
    name: str
    bytes: int | None
    ranks: int | None
    group: str


def find_calls(trace: Trace) -> list[CollectiveCall]:
    """In the order in which they were issued: device kernels, and the ranges of Gloo and MPI."""
    events = trace.events
    kernels = trace.work[(trace.op_class[trace.work] == Class.COMMUNICATION)]
    on_host = np.flatnonzero(
        events.of_kind(Kind.ANNOTATION, Kind.OPERATOR) & events.named(_ON_HOST) & events.timed
    )
    rows = np.concatenate((kernels, on_host))
    if not len(rows):
        return []
    described = np.zeros(len(events), bool)
    described[list(events.messages)] = True
    origin = np.arange(len(events))
    origin[trace.work] = np.where(trace.origin >= 0, trace.origin, trace.work)
    rows = rows[np.argsort(events.start_ns[origin[rows]], kind="stable")]
    ranges = trace.own_class == Class.COMMUNICATION
    marks = (described, events.named(_BACKEND), ranges & events.named(r"\w+::"))
    around = [trace.enclosing(each & (events.kind < Kind.KERNEL))[rows].tolist() for each in marks]
    return [_call(trace, *each) for each in zip(rows.tolist(), *around, strict=True)]


def _call(trace: Trace, row: int, described: int, backend: int, operator: int) -> CollectiveCall:
    """Recent traces describe a collective on its kernel. Older ones have only the shapes of its callers."""
    events = trace.events
    names = [events.names[events.name[each]] for each in (backend, operator, row) if each >= 0]
    message = events.messages.get(row) or events.messages.get(described)
    name = _operation([message.name if message else "", *names]) or short_name(names[-1])
    if message:
        size = None if name == "barrier" else _bytes_of(message)
        return CollectiveCall(row, name, size, message.ranks or None, message.group)
    if len(names) == 1 and backend < 0:  # it was launched before the capture, or from a graph
        return CollectiveCall(row, name, None, None, UNKNOWN_GROUP)
    sizes, given = _tensor_bytes(trace, operator), _tensor_bytes(trace, backend)
    ranks, nbytes = None if events.subgroups else events.world_size, sum(given) or max(sizes, default=0)
    in_parts = len(sizes) > 1 and min(sizes) and max(sizes) % min(sizes) == 0 and max(sizes) > min(sizes)
    if name in ("all_gather", "reduce_scatter") and in_parts:
        ranks, nbytes = max(sizes) // min(sizes), max(sizes)
    elif name in ("all_gather", "gather"):  # only this rank's part is known
        nbytes *= ranks or 0
    group = "" if ranks == events.world_size else UNKNOWN_GROUP
    if group and events.subgroups and all(events.subgroups):
        group = str(hash(events.subgroups))  # whichever ran it, ranks that share all their groups were in it
    return CollectiveCall(row, name, nbytes if nbytes and name != "barrier" else None, ranks, group)


def _operation(names: list[str]) -> str | None:
    texts = (name.partition("(")[0][:200].lower() for name in names)
    return next(
        (kind for text in texts for kind, words in _OPERATIONS.items() if re.search(words, text)), None
    )


def _bytes_of(message: Message) -> int | None:
    return max(message.elements_in, message.elements_out, 0) * _SCALAR_BYTES.get(message.dtype, 1) or None


def _tensor_bytes(trace: Trace, row: int) -> list[int]:
    """The size of each tensor that a host event was given, if shapes were recorded."""
    if row < 0 or (index := trace.events.inputs[row]) < 0:
        return []
    inputs = trace.events.input_sets[index]
    typed = ((dims, dtype_name(kind)) for dims, kind in zip(inputs.dims, inputs.types, strict=False))
    return [math.prod(dims) * item_bytes(dtype) for dims, dtype in typed if dtype and _are_sizes(dims)]


def _are_sizes(dims: Any) -> bool:
    return isinstance(dims, list) and all(type(size) is int and 0 <= size < 1 << 62 for size in dims)


def bus_bytes(name: str, nbytes: int | None, ranks: int | None) -> float | None:
    """The bytes that cross a rank's link, as nccl-tests counts them."""
    if not nbytes or not ranks or ranks < 2 or name not in _OPERATIONS:
        return None
    return nbytes * bus_factor(_ROOTED.get(name, name), ranks)


def collective_rows(trace: Trace, calls: list[CollectiveCall]) -> list[CollectiveRow]:
    """The calls that are alike share a row, and the row with the most time comes first."""
    events, alike = trace.events, defaultdict[tuple[str, int | None, int | None], list[int]](list)
    for each in calls:
        alike[each.name, each.bytes, each.ranks].append(each.row)
    table = []
    for (name, nbytes, ranks), rows in alike.items():
        ns, moved = int(events.duration_ns[rows].sum()), bus_bytes(name, nbytes, ranks)
        rate = moved * len(rows) / ns * 1e9 if moved and ns else None
        link = _link(trace, np.array(rows), ranks) if rate and ranks else None
        table.append(CollectiveRow(name, nbytes, ranks, len(rows), ns / 1000, rate, link))
    return sorted(table, key=lambda row: -row.total_us)


def _link(trace: Trace, rows: Ints, ranks: int) -> float | None:
    """What the GPU's usual links should give, with eight to a node."""
    events = trace.events
    if (device := int(follow(events.device, rows)[0])) < 0:
        return None
    # ROCm numbers its devices otherwise in events than in the metadata.
    name = events.device_names.get(events.devices[device]) or next(iter(events.device_names.values()), "")
    links = links_of(name)
    return links.bus_bytes_per_s(ranks, -(-ranks // _NODE_RANKS)) if links else None
