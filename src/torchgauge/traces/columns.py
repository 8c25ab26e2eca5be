"""Columns that grow a batch at a time, and the exact conversion of microseconds to nanoseconds."""

import struct
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchgauge.traces.events import NONE, Ints

NO_TIME = int(np.iinfo(np.int64).min)
_LATEST_US = 4e15  # the year 2096, which leaves room for sums in 64-bit nanoseconds
_LONGEST_US = 1e13  # four months: an end that was never written, or a wrapped subtraction
_FLOAT_EXACT_US = 2.0**43  # below this a 64-bit float still tells nanoseconds apart
_BLOCK = 4096  # values to convert at once
_FLOATS = msgspec.json.Decoder(list[float])
_INTEGERS = msgspec.json.Decoder(list[int])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


def _packed(values: list[Any], code: str) -> bytes:
    return struct.pack(f"{len(values)}{code}", *values)


class Integers:
    """Ids of a `struct` type code. Those beyond its range wrap, which keeps equal ids equal."""

    def __init__(self, code: str) -> None:
        self._code = code
        self._data = bytearray()

    def add(self, values: list[int]) -> None:
        try:
            self._data += _packed(values, self._code)
        except struct.error:
            limit = 1 << (8 * struct.calcsize(self._code) - 1)
            self._data += _packed([n if -limit <= n < limit else n % limit for n in values], self._code)

    def column(self) -> Ints:
        return np.frombuffer(self._data, f"i{struct.calcsize(self._code)}")


class Durations:
    """A duration that is absent, negative or absurd becomes `NONE`."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, micros: list[float]) -> None:
        self._data += _packed(micros, "d")

    def column(self) -> Ints:
        micros, column = np.frombuffer(self._data, float), np.frombuffer(self._data, np.int64)
        for start in range(0, len(micros), 4 * _BLOCK):  # in place
            block = micros[start : start + 4 * _BLOCK]
            usable = (block >= 0) & (block < _LONGEST_US)
            column[start : start + len(block)] = np.where(
                usable, _nanoseconds(np.where(usable, block, 0)), NONE
            )
        return column


class Timestamps:
    """Times as their JSON text, written in any way. What is no time becomes `NO_TIME`."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._waiting: list[bytes] = []
        self._count = 0

    def add(self, texts: list[Any]) -> None:
        if texts:
            self._waiting.append(b",".join(texts))
            self._count += len(texts)
            if self._count >= _BLOCK:
                self._convert()

    def column(self) -> Ints:
        self._convert()
        return np.frombuffer(self._data, np.int64)

    def _convert(self) -> None:
        text = b"[" + b",".join(self._waiting) + b"]"
        times = _all_alike(text.replace(b'"', b""))
        if times is None or len(times) != self._count:
            times = np.array([_one(bytes(item)) for item in _ITEMS.decode(text)], np.int64)
        self._data += times.tobytes()
        self._waiting, self._count = [], 0


def _all_alike(text: bytes) -> Ints | None:
    """Convert a JSON array of times in bulk, where that is exact."""
    try:
        micros = np.frombuffer(_packed(_FLOATS.decode(text), "d"))
        largest = np.abs(micros).max(initial=0)
        if largest < _FLOAT_EXACT_US or (largest < _LATEST_US and b"." not in text):
            return _nanoseconds(micros)
        if largest < _LATEST_US:
            # With three decimals each, the digits are the nanoseconds; the floats show whether they are.
            digits = np.frombuffer(_packed(_INTEGERS.decode(text.replace(b".", b"")), "q"), np.int64)
            if np.abs(digits / 1000 - micros).max() < 1 and np.abs(micros).min() > 2:
                return digits
    except (msgspec.DecodeError, struct.error):
        pass
    return None


def _nanoseconds(micros: NDArray[np.float64]) -> Ints:
    whole = np.floor(micros)
    return whole.astype(np.int64) * 1000 + np.rint((micros - whole) * 1000).astype(np.int64)


def _one(text: bytes) -> int:
    try:
        micros = Decimal(text.strip(b'"').decode())
        return round(micros * 1000) if micros.copy_abs() < _LATEST_US else NO_TIME
    except (InvalidOperation, ValueError):
        return NO_TIME
