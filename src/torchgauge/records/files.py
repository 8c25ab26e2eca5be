"""Opening saved results, and the folder for caches and calibrations."""

import json
import math
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from torchgauge.errors import InputError
from torchgauge.records.base import SCHEMA, Record
from torchgauge.records.consistency import check

# kind -> module in this package, class
_KINDS = {
    "bench": ("bench", "BenchRecord"),
    "profile": ("profile", "ProfileRecord"),
    "trace": ("trace", "TraceRecord"),
    "diff": ("diff", "DiffRecord"),
    "estimate": ("estimate", "EstimateRecord"),
    "tune": ("tune", "TuneRecord"),
    "devices": ("device", "DevicesRecord"),
    "calibrate": ("device", "CalibrationRecord"),
}
_OTHER_FORMATS = {
    b"\x1f\x8b": "gzipped (unpack it, or if it is a profiler trace use `torchgauge trace`)",
    b"<!doctype html": "an HTML page",
}


def load(path: str | os.PathLike[str]) -> Record:
    """Open a result that any command saved with `--json`."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return parse(data, str(path))


def parse(data: bytes, name: str) -> Record:
    """The record in a saved result's bytes. Errors call it `name`."""
    fields = _fields(data, name)
    if fields["schema"] > SCHEMA:
        raise InputError(
            f"{name} has schema {fields['schema']}, and this torchgauge reads up to {SCHEMA}; upgrade it"
        )
    kind = fields["kind"]
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(f"{name} is of kind {kind!r}; this torchgauge opens {', '.join(_KINDS)}")
    module, title = _KINDS[kind]
    try:
        record = msgspec.convert(fields, getattr(import_module(f"torchgauge.records.{module}"), title))
        # What cannot be saved again, such as half of a surrogate pair, was never saved by us.
        record.to_json()
        check(record)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is a damaged {kind} result: {error}") from None
    return record


def _fields(data: bytes, name: str) -> dict[str, Any]:
    if not data.strip():
        raise InputError(f"{name} is empty; expected a result saved with --json")
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise InputError(f"{name} is {what}; expected a result saved with --json")
    try:
        # `json` detects a byte-order mark and UTF-16, which is what PowerShell's `>` writes.
        fields = json.loads(data, parse_constant=_finite, parse_float=_finite, parse_int=_whole)
    except (ValueError, RecursionError) as error:
        fields = error
    if isinstance(fields, dict) and type(fields.get("schema")) is int and "kind" in fields:
        return fields
    if b'"traceEvents"' in data:
        raise InputError(f"{name} is a profiler trace, not a saved result; read it with `torchgauge trace`")
    if isinstance(fields, Exception):
        raise InputError(f"{name} is damaged or is not JSON: {fields}")
    if isinstance(fields, dict) and {"schema", "kind"} <= fields.keys():
        raise InputError(f"{name} is damaged: its `schema` is {fields['schema']!r:.40}, not a whole number")
    raise InputError(f"{name} is not a torchgauge result: it has no `schema` number and `kind`")


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:24]} is not a finite number")
    return value


def _whole(text: str) -> int:
    _finite(text)
    return int(text)


def home() -> Path:
    """Where caches and calibrations live. The folder may not exist yet."""
    return Path(os.environ.get("TORCHGAUGE_HOME") or platformdirs.user_cache_dir("torchgauge")).expanduser()
