"""Decode batches of events into structs that hold only the fields in use."""

from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, field

from torchgauge.traces.events import NONE, Ints

NO_TIME = np.iinfo(np.int64).min
_NULL = Raw(b"null")
_LATEST_US = 4e15  # the year 2096, which leaves room for sums in 64-bit nanoseconds
_LONGEST_US = 1e13  # four months: an end that was never written, or a wrapped subtraction
_FLOAT_EXACT_US = 2.0**43  # below this a 64-bit float still tells nanoseconds apart
_FLOATS = msgspec.json.Decoder(list[float])
_RAW_ITEMS = msgspec.json.Decoder(list[Raw])
_RAW_MEMBERS = msgspec.json.Decoder(dict[str, Raw])


class Args(msgspec.Struct, frozen=True, gc=False):
    """The arguments that link events or describe an allocation."""

    external_id: int = field(default=NONE, name="External id")
    sequence: int = field(default=NONE, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    device: int | str | None = None
    correlation: int = NONE
    reserved: int = field(default=NONE, name="Total Reserved")
    allocated: int = field(default=NONE, name="Total Allocated")
    change: int = field(default=0, name="Bytes")
    device_id: int = field(default=NONE, name="Device Id")
    device_type: int = field(default=0, name="Device Type")


class ArgsWithInputs(Args, frozen=True, gc=False):
    """`Args` and the operator's inputs, left as text until they prove to be new."""

    concrete: Raw = field(default=_NULL, name="Concrete Inputs")
    types: Raw = field(default=_NULL, name="Input type")
    strides: Raw = field(default=_NULL, name="Input Strides")
    dims: Raw = field(default=_NULL, name="Input Dims")
    old_dims: Raw = field(default=_NULL, name="Input dims")


class Event(msgspec.Struct, gc=False):
    """An event of any phase. `ts` stays text, since a float cannot hold epoch nanoseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Raw = _NULL
    dur: float = float("nan")
    args: Args = Args()


class EventWithInputs(Event, gc=False):
    """An `Event` whose arguments include its inputs."""

    args: ArgsWithInputs = ArgsWithInputs()


Struct = TypeVar("Struct", bound=msgspec.Struct)


class Decoder:
    """Turns a JSON array into events. A field of the wrong type counts as absent."""

    def __init__(self, inputs: bool) -> None:
        self._type = EventWithInputs if inputs else Event
        self._many = msgspec.json.Decoder(list[self._type], strict=False)  # type: ignore[name-defined]
        self._one = msgspec.json.Decoder(self._type, strict=False)
        self._fields = {
            struct: {each.encode_name: each for each in msgspec.structs.fields(struct)}
            for struct in (Event, EventWithInputs, Args, ArgsWithInputs)
        }

    def __call__(self, text: bytes) -> list[Event]:
        try:
            return self._many.decode(text)
        except msgspec.ValidationError:
            return [self._odd_event(item) for item in _RAW_ITEMS.decode(text)]

    def _odd_event(self, text: Raw) -> Event:
        try:
            return self._one.decode(text)
        except msgspec.ValidationError:
            return self._by_field(text, self._type)

    def _by_field(self, text: Raw, struct: type[Struct]) -> Struct:
        try:
            members = _RAW_MEMBERS.decode(text)
        except msgspec.ValidationError:
            return struct()
        values: dict[str, Any] = {}
        for key, raw in members.items():
            if (wanted := self._fields[struct].get(key)) is None:
                continue
            try:
                values[wanted.name] = msgspec.json.decode(raw, type=wanted.type, strict=False)
            except msgspec.ValidationError:
                if key == "args":
                    values[key] = self._by_field(raw, wanted.type)
                elif key in ("name", "pid", "tid") and raw != _NULL:
                    values[key] = bytes(raw).decode()
        return struct(**values)


def integers(values: list[int]) -> Ints:
    """Make a column of ids. Those beyond 64 bits wrap, which keeps equal ids equal."""
    try:
        return np.fromiter(values, np.int64, len(values))
    except OverflowError:
        return np.array([value % (1 << 63) if value != NONE else NONE for value in values])


def durations_ns(values: list[float]) -> Ints:
    """Convert microseconds; a duration that is absent, negative or absurd becomes `NONE`."""
    micros = np.fromiter(values, float, len(values))
    usable = (micros >= 0) & (micros < _LONGEST_US)
    return np.where(usable, _nanoseconds(np.where(usable, micros, 0)), NONE)


def timestamps_ns(values: list[Raw]) -> Ints:
    """Convert microseconds, written in any way, exactly; what is no time becomes `NO_TIME`."""
    text = b",".join(values).replace(b'"', b"")  # type: ignore[arg-type]
    try:
        micros = np.fromiter(_FLOATS.decode(b"[" + text + b"]"), float)
    except msgspec.DecodeError:
        micros = np.empty(0)
    if len(micros) == len(values) > 0:
        largest = np.abs(micros).max()
        if largest < _FLOAT_EXACT_US or (largest < _LATEST_US and b"." not in text):
            return _nanoseconds(micros)
        if largest < _LATEST_US and _has_three_decimals(text):
            return integers(msgspec.json.decode(b"[" + text.replace(b".", b"") + b"]"))
    return np.array([_timestamp_ns(bytes(value)) for value in values], np.int64)


def _nanoseconds(micros: Any) -> Ints:
    whole = np.floor(micros)
    result: Ints = whole.astype(np.int64) * 1000 + np.rint((micros - whole) * 1000).astype(np.int64)
    return result


def _has_three_decimals(text: bytes) -> bool:
    characters = np.frombuffer(text + b",", np.uint8)
    points, commas = (np.flatnonzero(characters == ord(mark)) for mark in ".,")
    odd = b"e" in text or b"E" in text or b",0" in b"," + text or b"-" in text
    return not odd and np.array_equal(points + 4, commas)


def _timestamp_ns(text: bytes) -> int:
    try:
        micros = Decimal(text.strip(b'"').decode())
        return round(micros * 1000) if micros.copy_abs() < _LATEST_US else NO_TIME
    except (InvalidOperation, ValueError):
        return NO_TIME
