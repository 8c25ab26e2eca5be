"""Read a trace file into the event table."""

import re
from array import array
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from torchgauge.errors import InputError
from torchgauge.traces.decode import NO_TIME, Decoder, Event, durations_ns, integers, timestamps_ns
from torchgauge.traces.events import NONE, Allocations, Events, Inputs, Ints, Kind, kind_of
from torchgauge.traces.scan import Scanner
from torchgauge.traces.source import CHUNK_BYTES

Key = TypeVar("Key", bound=Hashable)
Site = tuple[str, str, int | str, int | str]
_BATCH_EVENTS = 1000
_FRAME = re.compile(r"[^\0]*?\.py(?=\(\d+\): )")
_SEPARATORS = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def read(path: Path | str, *, inputs: bool = False, chunk_bytes: int = CHUNK_BYTES) -> Events:
    """Read a trace, plain or gzipped. `inputs` keeps operators' shapes, types and values."""
    scanner = Scanner(Path(path), chunk_bytes)
    builder = _Builder(scanner, inputs)
    waiting: list[Event] = []
    for batch in scanner.batches(Decoder(inputs)):
        waiting += batch
        if len(waiting) >= _BATCH_EVENTS:
            builder.add(waiting)
            waiting = []
    builder.add(waiting)
    return builder.finish()


class _Index(dict[Key, int]):
    """Numbers its keys in order of first use."""

    def __missing__(self, key: Key) -> int:
        self[key] = len(self)
        return len(self) - 1


class _Sites(dict[Site, int]):
    """Numbers each (category, name, pid, tid), so that one look-up per event finds all four."""

    def __init__(self) -> None:
        super().__init__()
        self.names: _Index[str] = _Index()
        self.threads: _Index[tuple[str, str]] = _Index()
        self.categories: _Index[str] = _Index()
        self.kind, self.name, self.thread, self.category = (array(code) for code in "biii")

    def __missing__(self, site: Site) -> int:
        category, name, pid, tid = site
        category = category or str(pid)  # the legacy profiler has no categories
        kind = kind_of(category)
        if kind == Kind.PYTHON and not name.isprintable() and (frame := _FRAME.match(name)):
            # An unescaped Windows path can be valid JSON: torch\nn\functional.py.
            name = frame[0].translate(_SEPARATORS) + name[frame.end() :]
        self.kind.append(kind)
        self.name.append(self.names[name])
        self.thread.append(self.threads[str(pid), str(tid)])
        self.category.append(self.categories[category])
        self[site] = len(self)
        return len(self) - 1


class _Builder:
    """Gathers columns batch by batch, so that decoded events never pile up."""

    def __init__(self, scanner: Scanner, inputs: bool) -> None:
        self.scanner = scanner
        self.inputs = inputs
        self.count = 0
        self.sites = _Sites()
        self.devices: _Index[int | str] = _Index()
        self.input_sets: _Index[bytes] = _Index()
        self.parts: dict[str, list[Ints]] = {}

    def keep(self, column: str, values: Ints) -> None:
        self.parts.setdefault(column, []).append(values)

    def column(self, column: str) -> Ints:
        return np.concatenate(self.parts.pop(column))

    def add(self, batch: list[Event]) -> None:
        if batch and not self.count and not any(event.ph for event in batch):
            raise InputError(f'{self.scanner.path} is not a profiler trace: its items have no "ph" field')
        self.count += len(batch)
        complete = [event for event in batch if event.ph == "X"]
        others = batch if len(complete) < len(batch) else []
        self.add_allocations([event for event in others if event.name == "[memory]"])

        sites = self.sites
        site = integers([sites[e.cat, e.name, e.pid, e.tid] for e in complete])
        self.keep("site", site.astype(np.int32))
        self.keep("start", timestamps_ns([event.ts for event in complete]))
        self.keep("duration", durations_ns([event.dur for event in complete]))

        # Each argument is gathered only from the kinds that have it; `finish` spreads them out.
        kind = np.frombuffer(sites.kind, np.int8)[site]
        operators = [complete[row].args for row in np.flatnonzero(kind == Kind.OPERATOR).tolist()]
        calls = [complete[row].args for row in np.flatnonzero(kind == Kind.RUNTIME).tolist()]
        work = [complete[row] for row in np.flatnonzero(kind >= Kind.KERNEL).tolist()]
        self.keep("operator id", integers([args.external_id for args in operators]))
        self.keep("sequence", integers([args.sequence for args in operators]))
        self.keep("forward thread", integers([args.forward_thread for args in operators]))
        self.keep("call correlation", integers([args.correlation for args in calls]))
        self.keep("work correlation", integers([event.args.correlation for event in work]))
        self.keep("work id", integers([event.args.external_id for event in work]))
        devices = [e.pid if e.args.device is None else e.args.device for e in work]
        self.keep("device", integers([self.devices[device] for device in devices]))
        if self.inputs:
            self.keep("inputs", integers([self.input_sets[_inputs_text(a)] for a in operators]))

    def add_allocations(self, batch: list[Event]) -> None:
        if not batch and "memory" in self.parts:
            return
        args = [event.args for event in batch]
        columns = [
            timestamps_ns([event.ts for event in batch]),
            integers([each.device_type for each in args]),
            integers([each.device_id for each in args]),
            integers([each.change for each in args]),
            integers([each.allocated for each in args]),
            integers([each.reserved for each in args]),
        ]
        self.keep("memory", np.column_stack(columns)[columns[0] != NO_TIME])

    def finish(self) -> Events:
        sites, scanner = self.sites, self.scanner
        site, start, duration = (self.column(name) for name in ("site", "start", "duration"))
        kind = np.array(sites.kind, np.int8).take(site)
        repairs = Counter(scanner.repairs)
        repairs["unusable time"] = int(np.count_nonzero((start == NO_TIME) | (duration < 0)))
        timed = (start != NO_TIME) & (duration >= 0) & ((start != 0) | (duration != 0))
        start[start == NO_TIME] = 0
        duration[~timed] = 0
        operators, calls, work = (
            np.flatnonzero(mask)
            for mask in (kind == Kind.OPERATOR, kind == Kind.RUNTIME, kind >= Kind.KERNEL)
        )

        def spread(dtype: type, *columns: tuple[Ints, Ints]) -> Ints:
            full: Ints = np.full(len(site), NONE, dtype)
            for rows, values in columns:
                full[rows] = values
            return full

        devices: _Index[str] = _Index()  # 0 and "0" are one device
        device = integers([devices[str(each)] for each in self.devices])[self.column("device")]
        input_sets = [_parse_inputs(text) for text in self.input_sets]
        inputs = [(operators, self.column("inputs"))] if self.inputs else []
        categories = np.bincount(sites.category, np.bincount(site)) if len(site) else []
        cluster = _member(scanner, "distributedInfo", _Cluster) or _Cluster()
        properties = _member(scanner, "deviceProperties", list[_Device]) or []
        return Events(
            kind=kind,
            name=np.array(sites.name, np.int32).take(site),
            thread=np.array(sites.thread, np.int32).take(site),
            start_ns=start,
            duration_ns=duration,
            timed=timed,
            device=spread(np.int32, (work, device)),
            correlation=spread(
                np.int64,
                (calls, self.column("call correlation")),
                (work, self.column("work correlation")),
            ),
            external_id=spread(
                np.int64, (operators, self.column("operator id")), (work, self.column("work id"))
            ),
            sequence=spread(np.int64, (operators, self.column("sequence"))),
            forward_thread=spread(np.int32, (operators, self.column("forward thread"))),
            inputs=spread(np.int32, *inputs),
            names=list(sites.names),
            threads=list(sites.threads),
            devices=list(devices),
            input_sets=input_sets,
            allocations=Allocations(*self.column("memory").T),
            count=self.count,
            categories={name: int(n) for name, n in zip(sites.categories, categories, strict=True)},
            truncated=scanner.truncated,
            repairs=dict(+repairs),
            device_names={str(each.id): each.name for each in properties if each.name},
            rank=cluster.rank,
            world_size=cluster.world_size,
        )


class _Cluster(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class _Device(msgspec.Struct):
    id: int | str = ""
    name: str = ""


def _member(scanner: Scanner, key: str, shape: Any) -> Any:
    """Decode one member of the metadata. No other is kept: they name hosts and users."""
    try:
        return msgspec.json.decode(scanner.metadata[key], type=shape, strict=False)
    except (KeyError, msgspec.DecodeError):
        return None


def _inputs_text(args: Any) -> bytes:
    return b",".join((args.dims, args.old_dims, args.types, args.concrete, args.strides))


def _parse_inputs(text: bytes) -> Inputs:
    try:
        dims, old_dims, *rest = msgspec.json.decode(b"[" + text + b"]")
    except msgspec.DecodeError:  # a number beyond the range of a float
        return Inputs([], [], [], [])
    return Inputs(*(each if isinstance(each, list) else [] for each in (dims or old_dims, *rest)))
