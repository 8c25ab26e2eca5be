"""A file as a stream of UTF-8 chunks, whatever its name, compression and encoding."""

import codecs
import itertools
import os
import zlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from torchgauge.errors import InputError
from torchgauge.traces import limits

CHUNK_BYTES = 1 << 16
"""Small enough that a chunk and its decoded events stay in the processor's cache."""
_GZIP = b"\x1f\x8b"
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    _GZIP: "compressed twice",
}
# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TraceText:
    """The text of one file. `broken` is set once a gzip stream has ended early or gone bad."""

    def __init__(self, path: Path, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.path = path
        self.chunk_bytes = chunk_bytes
        self.broken = False
        self._head = b""

    def chunks(self) -> Generator[bytes, None, None]:
        """Yield the text in order."""
        try:
            with open(self.path, "rb") as file:
                self._check_size(os.fstat(file.fileno()).st_size)
                self._head = file.read(len(_GZIP))
                if self._head != _GZIP:
                    yield from self._as_utf8(self._plain(file))
                    return
                # zlib releases the interpreter lock, so inflating ahead costs no wall time.
                with ThreadPoolExecutor(1) as pool:
                    yield from self._as_utf8(_ahead(self._inflate(file), pool))
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror or error}") from error

    def _check_size(self, size: int) -> None:
        if size > limits.TRACE_BYTES:
            raise InputError(
                f"{self.path} is larger than the limit of {limits.TRACE_BYTES >> 30} GiB; profile fewer steps"
            )

    def _plain(self, file: BinaryIO) -> Iterator[bytes]:
        size = 0
        chunk = self._head
        while chunk:
            size += len(chunk)
            self._check_size(size)
            yield chunk
            chunk = file.read(self.chunk_bytes)

    def _inflate(self, file: BinaryIO) -> Iterator[bytes]:
        inflater = zlib.decompressobj(wbits=31)
        pending, packed, size = self._head, 0, 0
        while True:
            if len(pending) < len(_GZIP):
                more = file.read(4 * self.chunk_bytes)
                packed += len(more)
                pending += more
            if inflater.eof:
                if not pending or not _GZIP.startswith(pending[:2]):
                    return
                inflater = zlib.decompressobj(wbits=31)  # another member follows
            before = inflater.copy()
            try:
                text = inflater.decompress(pending, 64 * self.chunk_bytes)
            except zlib.error:
                self.broken = True
                yield _salvage(before, pending)
                return
            if not (text or pending or inflater.eof):
                self.broken = True
                return
            pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            size += len(text)
            self._check_size(size)
            if size > max(limits.EXPANSION_GRACE_BYTES, limits.EXPANSION * (packed - len(pending))):
                raise InputError(
                    f"{self.path} expands beyond the limit of {limits.EXPANSION} times its size, "
                    "which no real trace does; if you trust it, decompress it first"
                )
            yield text

    def _as_utf8(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        head = b""
        for chunk in chunks:
            head += chunk
            if len(head) >= 512:
                break
        found = [what for magic, what in _ARCHIVES.items() if head.startswith(magic)]
        if head[257:263] in (b"ustar\0", b"ustar "):
            found.append("a tar archive")
        if found:
            raise InputError(f"{self.path} is {found[0]}; unpack it to JSON or gzipped JSON first")
        encoding = _wide_encoding(head)
        if encoding is None:
            yield head.removeprefix(codecs.BOM_UTF8)
            yield from chunks
            return
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        for chunk in itertools.chain([head], chunks):
            yield decoder.decode(chunk).encode()


def _wide_encoding(head: bytes) -> str | None:
    """Name the encoding of text that is not UTF-8, as PowerShell's `>` writes."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    zeros = "".join("x" if byte else "0" for byte in head[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)


def _salvage(inflater: "zlib._Decompress", data: bytes) -> bytes:
    """Inflate up to the bad byte: zlib discards the output of a call that fails."""
    parts = []
    try:
        for index in range(len(data)):
            parts.append(inflater.decompress(data[index : index + 1]))
    except zlib.error:
        pass
    return b"".join(parts)


def _ahead(chunks: Iterator[bytes], pool: ThreadPoolExecutor) -> Iterator[bytes]:
    """Yield each chunk while the pool makes the next."""
    coming = pool.submit(next, chunks, None)
    while (chunk := coming.result()) is not None:
        coming = pool.submit(next, chunks, None)
        yield chunk
