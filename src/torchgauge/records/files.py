"""Opening saved results, and the folder for caches and calibrations."""

import json
import os
from importlib import import_module
from pathlib import Path

import msgspec
import platformdirs

from torchgauge.errors import InputError
from torchgauge.records.base import SCHEMA, Record

# kind -> module in this package, class
_KINDS = {
    "bench": ("bench", "BenchRecord"),
    "profile": ("profile", "ProfileRecord"),
    "trace": ("trace", "TraceRecord"),
    "diff": ("diff", "DiffRecord"),
    "estimate": ("estimate", "EstimateRecord"),
    "devices": ("device", "DevicesRecord"),
    "calibrate": ("device", "CalibrationRecord"),
}


def load(path: str | os.PathLike[str]) -> Record:
    """Open a result that any command saved with `--json`."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not data.strip():
        raise InputError(f"{path} is empty; expected a result saved with --json")
    try:
        # `json` detects a byte-order mark and UTF-16, which is what PowerShell's `>` writes.
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not JSON: {error}") from None
    if not isinstance(fields, dict) or type(fields.get("schema")) is not int or "kind" not in fields:
        raise InputError(f"{path} is not a torchgauge result: it has no `schema` number and `kind`")
    if fields["schema"] > SCHEMA:
        raise InputError(
            f"{path} has schema {fields['schema']}, and this torchgauge reads up to {SCHEMA}; upgrade it"
        )
    kind = fields["kind"]
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(f"{path} is of kind {kind!r}; this torchgauge opens {', '.join(_KINDS)}")
    module, name = _KINDS[kind]
    try:
        return msgspec.convert(fields, getattr(import_module(f"torchgauge.records.{module}"), name))
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is a damaged {kind} result: {error}") from None


def home() -> Path:
    """Where caches and calibrations live. The folder may not exist yet."""
    return Path(os.environ.get("TORCHGAUGE_HOME") or platformdirs.user_cache_dir("torchgauge")).expanduser()
