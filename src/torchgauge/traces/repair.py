"""Write a trace again as valid JSON."""

import gzip
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import msgspec

from torchgauge.errors import InputError
from torchgauge.traces.scan import Scanner

_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


def write_repaired(source: Path, out: Path) -> None:
    """Copy every whole event and all metadata. `out` appears only once it is complete."""
    target = out.resolve()
    try:
        with TemporaryDirectory(dir=target.parent, prefix=".torchgauge-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                _copy(source, file, compress=out.suffix == ".gz")
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def _copy(source: Path, file: BinaryIO, compress: bool) -> None:
    scanner = Scanner(source)
    with gzip.GzipFile("", "wb", 1, file, mtime=0) if compress else nullcontext(file) as out:
        out.write(b'{"traceEvents": [')
        separator = b"\n"
        for items in scanner.batches(_ITEMS.decode):
            if events := [item for item in items if memoryview(item)[:1] == b"{"]:
                out.write(separator + b",\n".join(events))
                separator = b",\n"
        out.write(b"\n]")
        for key, value in scanner.metadata.items():
            out.write(b",\n" + msgspec.json.encode(key) + b": " + bytes(value))
        out.write(b"}\n")
