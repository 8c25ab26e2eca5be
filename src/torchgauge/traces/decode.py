"""Decode batches of events into structs that hold only the fields in use."""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw, field

from torchgauge.traces.events import NONE

_NULL = Raw(b"null")
_RAW_ITEMS = msgspec.json.Decoder(list[Raw])
_RAW_MEMBERS = msgspec.json.Decoder(dict[str, Raw])


class Args(msgspec.Struct, frozen=True, gc=False):
    """The arguments that link events or describe an allocation or a collective, and inputs as text."""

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
    concrete: Raw = field(default=_NULL, name="Concrete Inputs")
    types: Raw = field(default=_NULL, name="Input type")
    strides: Raw = field(default=_NULL, name="Input Strides")
    dims: Raw = field(default=_NULL, name="Input Dims")
    old_dims: Raw = field(default=_NULL, name="Input dims")
    collective: str = field(default="", name="Collective name")
    elements_in: int = field(default=0, name="In msg nelems")
    elements_out: int = field(default=0, name="Out msg nelems")
    dtype: Raw = field(default=_NULL)
    group_size: int = field(default=0, name="Group size")
    group_name: Raw = field(default=_NULL, name="Process Group Name")
    group_ranks: Raw = field(default=_NULL, name="Process Group Ranks")


class RawEvent(msgspec.Struct, gc=False):
    """An event of any phase. `ts` stays text, since a float cannot hold epoch nanoseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Raw = _NULL
    dur: float = float("nan")
    args: Args = Args()


Struct = TypeVar("Struct", bound=msgspec.Struct)


class Decoder:
    """Turns a JSON array into events. A field of the wrong type counts as absent."""

    def __init__(self) -> None:
        self._many = msgspec.json.Decoder(list[RawEvent], strict=False)
        self._one = msgspec.json.Decoder(RawEvent, strict=False)
        self._fields: dict[type, dict[str, msgspec.structs.FieldInfo]] = {
            struct: {each.encode_name: each for each in msgspec.structs.fields(struct)}
            for struct in (RawEvent, Args)
        }

    def __call__(self, text: bytes) -> list[RawEvent]:
        try:
            return self._many.decode(text)
        except msgspec.ValidationError:
            return [self._odd_event(item) for item in _RAW_ITEMS.decode(text)]

    def _odd_event(self, text: Raw) -> RawEvent:
        try:
            return self._one.decode(text)
        except msgspec.ValidationError:
            return self._by_field(text, RawEvent)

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
