"""Read a trace file into the event table."""

import re
from array import array
from collections import Counter
from collections.abc import Hashable
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from torchgauge.errors import InputError
from torchgauge.operators.classes import Class, operator_class
from torchgauge.traces.columns import NO_TIME, Durations, Integers, Timestamps
from torchgauge.traces.decode import Args, Decoder, RawEvent
from torchgauge.traces.events import NONE, Events, Inputs, Kind, MemoryEvents, Message, kind_of
from torchgauge.traces.scan import Scanner
from torchgauge.traces.source import CHUNK_BYTES

Key = TypeVar("Key", bound=Hashable)
Site = tuple[str, str, int | str, int | str, int | str | None]
_ITEMS_TO_JUDGE_BY = 1000
_MEMORY = "[memory]"
_SIZED = (Class.MATMUL, Class.CONVOLUTION, Class.COMMUNICATION)
_FRAME = re.compile(r"[^\0]*?\.py(?=\(\d+\): )")
_SEPARATORS = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def read(path: Path | str, *, inputs: bool = False, chunk_bytes: int = CHUNK_BYTES) -> Events:
    """Read a trace, plain or gzipped. `inputs` keeps every operator's arguments, not only products'."""
    scanner = Scanner(Path(path), chunk_bytes)
    builder = _Builder(scanner, inputs)
    for batch in scanner.batches(Decoder()):
        builder.add(batch)
    return builder.finish()


class _Numbering(dict[Key, int]):
    """Numbers its keys in order of first use."""

    def __missing__(self, key: Key) -> int:
        self[key] = len(self)
        return len(self) - 1


class _Sites(dict[Site, int]):
    """Numbers each (category, name, pid, tid, device), so that one look-up per event finds them all."""

    def __init__(self, all_inputs: bool) -> None:
        super().__init__()
        self.all_inputs, self.keeps_inputs = all_inputs, list[bool]()
        self.names: _Numbering[str] = _Numbering()
        self.threads: _Numbering[tuple[str, str]] = _Numbering()
        self.categories: _Numbering[str] = _Numbering()
        self.devices: _Numbering[str] = _Numbering()
        self.kind, self.name, self.thread, self.category, self.device = (array(code) for code in "biiii")

    def __missing__(self, site: Site) -> int:
        category, name, pid, tid, device = site
        category = category or str(pid)  # the legacy profiler has no categories
        kind = kind_of(category)
        if kind == Kind.PYTHON and not name.isprintable() and (frame := _FRAME.match(name)):
            # An unescaped Windows path can be valid JSON: torch\nn\functional.py.
            name = frame[0].translate(_SEPARATORS) + name[frame.end() :]
        self.kind.append(kind)
        self.keeps_inputs.append(
            self.all_inputs or (kind in (Kind.OPERATOR, Kind.ANNOTATION) and operator_class(name) in _SIZED)
        )
        self.name.append(self.names[name])
        self.thread.append(self.threads[str(pid), str(tid)])
        self.category.append(self.categories[category])
        self.device.append(
            self.devices[str(pid if device is None else device)] if kind >= Kind.KERNEL else NONE
        )
        self[site] = len(self)
        return len(self) - 1


class _Builder:
    """Gathers columns from each batch while it is still in the processor's cache."""

    def __init__(self, scanner: Scanner, inputs: bool) -> None:
        self.scanner = scanner
        self.count = self.rows = 0
        self.messages: dict[int, Message] = {}
        self.has_phases = False
        self.sites = _Sites(inputs)
        self.input_sets: _Numbering[bytes] = _Numbering()
        self.start, self.duration = Timestamps(), Durations()
        self.site, self.inputs, self.forward_thread = (Integers("i") for _ in range(3))
        self.correlation, self.external_id, self.sequence = (Integers("q") for _ in range(3))
        self.memory_time, self.memory = Timestamps(), Integers("q")

    def add(self, batch: list[RawEvent]) -> None:
        self.count += len(batch)
        self.has_phases = self.has_phases or any(event.ph for event in batch)
        if self.count >= _ITEMS_TO_JUDGE_BY:
            self.check_phases()
        complete = [event for event in batch if event.ph == "X"]
        sites, args = self.sites, [event.args for event in complete]
        found = [sites[e.cat, e.name, e.pid, e.tid, e.args.device] for e in complete]
        self.site.add(found)
        # Kineto writes allocations as instants, and torch's Python exporter as complete events.
        if len(complete) < len(batch) or _MEMORY in sites.names:
            self.add_allocations([event for event in batch if event.name == _MEMORY])
        self.start.add([event.ts for event in complete])
        self.duration.add([event.dur for event in complete])
        self.correlation.add([each.correlation for each in args])
        self.external_id.add([each.external_id for each in args])
        self.sequence.add([each.sequence for each in args])
        self.forward_thread.add([each.forward_thread for each in args])
        self.messages |= {row: _message(a) for row, a in enumerate(args, self.rows) if a.collective}
        self.rows += len(args)
        kept = compress(args, map(sites.keeps_inputs.__getitem__, found))
        self.inputs.add([self.input_sets[_inputs_text(each)] for each in kept])

    def add_allocations(self, batch: list[RawEvent]) -> None:
        self.memory_time.add([event.ts for event in batch])
        args = [event.args for event in batch]
        self.memory.add(
            [n for a in args for n in (a.device_type, a.device_id, a.change, a.allocated, a.reserved)]
        )

    def check_phases(self) -> None:
        if self.count and not self.has_phases:
            raise InputError(f'{self.scanner.path} is not a profiler trace: its items have no "ph" field')

    def finish(self) -> Events:
        self.check_phases()
        sites, scanner = self.sites, self.scanner
        site, start, duration = (
            self.site.column().astype(np.intp),
            self.start.column(),
            self.duration.column(),
        )
        inputs = np.full(len(site), NONE, np.int32)
        inputs[np.array(sites.keeps_inputs, bool).take(site)] = self.inputs.column()
        repairs = Counter(scanner.repairs)
        unusable = (start == NO_TIME) | (duration < 0)
        repairs["unusable time"] = int(np.count_nonzero(unusable))
        timed = ~unusable & ((start != 0) | (duration != 0))
        start[start == NO_TIME] = 0
        duration[unusable] = 0
        memory_time, memory = self.memory_time.column(), self.memory.column().reshape(-1, 5)
        dated = memory_time != NO_TIME
        categories = np.bincount(sites.category, np.bincount(site)).tolist() if len(site) else []
        cluster = _member(scanner, "distributedInfo", _Cluster) or _Cluster()
        groups = _member(scanner, "distributedInfo", _Groups) or _Groups()
        subgroups = {each.ranks for each in groups.pg_config if 1 < each.pg_size < (cluster.world_size or 0)}
        properties = _member(scanner, "deviceProperties", list[_Device]) or []
        return Events(
            kind=np.array(sites.kind, np.int8).take(site),
            name=np.array(sites.name, np.int32).take(site),
            thread=np.array(sites.thread, np.int32).take(site),
            start_ns=start,
            duration_ns=duration,
            timed=timed,
            device=np.array(sites.device, np.int32).take(site),
            correlation=self.correlation.column(),
            external_id=self.external_id.column(),
            sequence=self.sequence.column(),
            forward_thread=self.forward_thread.column(),
            inputs=inputs,
            names=list(sites.names),
            threads=list(sites.threads),
            devices=list(sites.devices),
            input_sets=[_parse_inputs(text) for text in self.input_sets],
            allocations=MemoryEvents(memory_time[dated], *memory[dated].T),
            messages=self.messages,
            count=self.count,
            categories={name: int(n) for name, n in zip(sites.categories, categories, strict=True)},
            truncated=scanner.truncated,
            repairs=dict(+repairs),
            device_names={str(each.id): each.name for each in properties if each.name},
            rank=cluster.rank,
            world_size=cluster.world_size,
            subgroups=tuple(sorted(subgroups)),
        )


class _Cluster(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class _Group(msgspec.Struct):
    pg_size: int = 0
    ranks: tuple[int, ...] = ()


class _Groups(msgspec.Struct):
    pg_config: list[_Group] = []


class _Device(msgspec.Struct):
    id: int | str = ""
    name: str = ""


def _member(scanner: Scanner, key: str, shape: Any) -> Any:
    """Decode one member of the metadata. No other is kept: they name hosts and users."""
    try:
        return msgspec.json.decode(scanner.metadata[key], type=shape, strict=False)
    except (KeyError, msgspec.DecodeError):
        return None


def _message(args: Args) -> Message:
    dtype, name, ranks = (
        bytes(each).decode(errors="replace") for each in (args.dtype, args.group_name, args.group_ranks)
    )
    sizes = (
        each if 0 <= each < 1 << 62 else 0 for each in (args.elements_in, args.elements_out, args.group_size)
    )
    elements_in, elements_out, size = sizes
    return Message(args.collective, elements_in, elements_out, dtype.strip('"'), size, name + ranks)


def _inputs_text(args: Args) -> bytes:
    return b",".join((args.dims, args.old_dims, args.types, args.concrete, args.strides))


def _parse_inputs(text: bytes) -> Inputs:
    try:
        dims, old_dims, *rest = msgspec.json.decode(b"[" + text + b"]")
    except msgspec.DecodeError:  # a number beyond the range of a float
        return Inputs([], [], [], [])
    return Inputs(*(each if isinstance(each, list) else [] for each in (dims or old_dims, *rest)))
