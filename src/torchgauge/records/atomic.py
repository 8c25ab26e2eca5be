"""Writing a file so that a reader, or a crash, never sees half of it."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from torchgauge.errors import InputError

# A full disk still takes an empty file.
_PROBE_BYTES = 64


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `write_atomically` would raise after the work is done."""
    target = _target(path)
    try:
        with suppress(FileNotFoundError):
            target.stat()  # refuses a name that is too long
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: the file is read-only")
        if not _is_stream(path):
            probe = _beside(target)
            try:
                probe.write_bytes(bytes(_PROBE_BYTES))
            finally:
                probe.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file in one step. A link is followed, and a pipe or device is written in place."""
    target = _target(path)
    try:
        if _is_stream(path):
            Path(path).write_bytes(data)
            return
        draft = _beside(target)
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error


def _target(path: str | os.PathLike[str]) -> Path:
    target = os.path.realpath(path)
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f"cannot write {os.fspath(path)!r}: it is a folder; give a file name")
    return Path(target)


def _is_stream(path: str | os.PathLike[str]) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _beside(target: Path) -> Path:
    return target.with_name(f".torchgauge-{uuid.uuid4().hex}.tmp")


def _unwritable(path: str | os.PathLike[str], error: OSError) -> InputError:
    missing = isinstance(error, FileNotFoundError)
    return InputError(f"cannot write {path}: {'its folder does not exist' if missing else error.strerror}")
