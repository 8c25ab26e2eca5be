"""Split a trace into its metadata and batches of events, in bounded memory.

The text is cut where one event seems to end and the next to begin, and each piece goes to a strict
decoder. A piece that decodes was cut rightly. One that does not is narrowed down to a single event
for `mend`, so damage costs time only where it is.
"""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec

from torchgauge.errors import InputError
from torchgauge.traces import limits
from torchgauge.traces.mend import (
    BETWEEN_EVENTS,
    LOOKAHEAD_BYTES,
    Incomplete,
    TooDeep,
    Unmendable,
    mend,
)
from torchgauge.traces.metadata import is_nested, read_members, why_no_events
from torchgauge.traces.source import CHUNK_BYTES, TraceText

Batch = TypeVar("Batch")
LOST = "unreadable event"

_LIST_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_EVENT_START = re.compile(rb'(?<!: )(?<!:)\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args)"\s*:')
_LIST_END = re.compile(rb'\]\s*(?:,\s*"[^"\n]*"\s*:|\}?\s*\Z)')
_BETWEEN_OBJECTS = re.compile(rb"\}[\s,]*+(?=\{)")
_GAP = re.compile(rb"[\s,]*")
_PHASE = re.compile(rb'"ph"\s*:\s*"\w"')
_COMPLETE = re.compile(rb'"ph"\s*:\s*"X"')
_SMALL_WINDOW = 1024


class Scanner:
    """One pass over one trace. The attributes are final once `batches` is exhausted."""

    def __init__(self, path: Path, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.path = path
        self.metadata: dict[str, msgspec.Raw] = {}
        self.repairs: Counter[str] = Counter()
        self.truncated = False
        self._source = TraceText(path, chunk_bytes)
        self._chunks = self._source.chunks()
        self._text = b""
        self._at = 0
        self._ended = False

    def batches(self, decode: Callable[[bytes], Batch]) -> Iterator[Batch]:
        """Yield `decode` of each run of events, which it is given as a JSON array.

        `decode` must raise `msgspec.DecodeError` on invalid JSON.
        """
        with closing(self._chunks):
            try:
                bare = self._open()
                closed = yield from self._events(decode, bare)
                if closed:
                    self._close(bare)
            except (TooDeep, RecursionError):
                raise InputError(
                    f"{self.path} nests JSON beyond the limit of {limits.JSON_DEPTH} levels, "
                    "which no profiler trace does"
                ) from None
        self.truncated |= self._source.broken

    def _fill(self, wanted: int) -> None:
        """Hold at least `wanted` unread bytes, or all that are left."""
        size = len(self._text) - self._at
        if size >= wanted or self._ended:
            return
        parts: list[bytes | memoryview] = [memoryview(self._text)[self._at :]]
        for chunk in self._chunks:
            parts.append(chunk)
            size += len(chunk)
            if size >= wanted:
                break
        else:
            self._ended = True
        self._text, self._at = b"".join(parts), 0

    def _grow(self, what: str) -> bool:
        """Double the unread text, as `what` does not fit in it. False at the end of the file."""
        size = len(self._text) - self._at
        if size > limits.EVENT_BYTES:
            raise InputError(
                f"{self.path} has {what} beyond the limit of {limits.EVENT_BYTES // limits.MIB} "
                "MiB, so it is no profiler trace or is badly damaged"
            )
        if self._ended:
            return False
        self._fill(min(2 * size, limits.EVENT_BYTES) + 1)
        return True

    def _open(self) -> bool:
        """Read up to the first event. True if the file is a bare array."""
        while len(b"".join(self._text.split(None, 2)[:2])) < 2 and self._grow("white space"):
            pass
        self._text = self._text.lstrip()
        if not self._text:
            cause = "a broken gzip file" if self._source.broken else "empty"
            raise InputError(f"{self.path} is {cause}; export the trace again")
        if self._text.startswith(b"["):
            if self._text[1:].lstrip()[:1] not in b"{]":
                raise InputError(f"{self.path} is not a profiler trace: it is no list of events")
            self._at = 1
            return True
        if not self._text.startswith(b"{"):
            raise InputError(
                f"{self.path} is not a profiler trace: it is not a JSON object or array "
                f"(it starts with {self._text[:16]!r}); write one with export_chrome_trace"
            )
        searched = 0
        while True:
            for found in _LIST_START.finditer(self._text, searched):
                searched = found.end()
                before = self._text[: found.start()]
                if not is_nested(before):
                    if any(self._keep(before + b'"traceEvents":0}')):
                        self.repairs["unreadable metadata"] += 1
                    self._at = found.end()
                    return False
            if not self._grow('no "traceEvents" list, or metadata before it'):
                raise InputError(f"{self.path} {why_no_events(self._text)}")

    def _events(self, decode: Callable[[bytes], Batch], bare: bool) -> Generator[Batch, None, bool]:
        """Yield the batches, and return whether the list was closed."""
        largest = window = self._source.chunk_bytes
        commas, first, damaged = 0, True, False
        while True:
            self._fill(min(window, largest // 2) + 1)
            commas += self._pass_gap()
            byte = self._text[self._at : self._at + 1]
            if not byte:
                if bare and commas:  # the format allows this, and early Kineto wrote it
                    self.repairs["unclosed event list"] += 1
                else:
                    self.truncated = True
                return False
            if byte == b"]" and self._list_ends(damaged):
                self._at += 1
                if commas:
                    self.repairs["stray comma"] += 1
                return True
            if byte != b"{":
                if not self._skip():
                    return False
                commas, first, window = 0, True, min(_SMALL_WINDOW, largest)
                continue
            if commas != (0 if first else 1):
                self.repairs["stray comma" if commas else "missing comma"] += 1
            commas, first = 0, False

            end = self._cut(window) or (self._cut_far() if window == largest else None)
            while end is not None:
                piece = b"".join((b"[", memoryview(self._text)[self._at : end], b"]"))
                try:
                    if not piece.isascii():
                        piece.decode()  # msgspec does not check the strings that it skips
                    batch = decode(piece)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    window = min((end - self._at) // 2, largest)
                    end = self._cut(window)
                    continue
                self._at, damaged = end, False
                window = min(2 * window, largest)
                yield batch
                break
            else:
                try:
                    event, damaged = self._mend_event()
                    # Where one event is damaged the next often is too, so start small again.
                    window = min(2 * (len(event) if damaged else max(window, len(event))), largest)
                    yield decode(b"[" + event + b"]")
                except Incomplete:
                    self.truncated = True
                    return False
                except (Unmendable, msgspec.DecodeError):
                    if not self._skip():
                        return False
                    first, damaged, window = True, True, min(_SMALL_WINDOW, largest)

    def _pass_gap(self) -> int:
        """Skip white space and commas; return how many commas."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            if gap.end() < len(self._text) or not self._grow("white space"):
                self._at = gap.end()
                return gap[0].count(b",")

    def _cut(self, window: int) -> int | None:
        """Find the last place in the window where an event seems to end."""
        stop = min(self._at + window, len(self._text))
        for boundary in (BETWEEN_EVENTS, _BETWEEN_OBJECTS):
            start, reach = stop, 1024
            while start > self._at:
                start, reach = max(stop - reach, self._at), 8 * reach
                if ends := [found.start() for found in boundary.finditer(self._text, start, stop)]:
                    return ends[-1] + 1
        return None

    def _cut_far(self) -> int | None:
        """Find the end of an event that is larger than the window."""
        while not (found := _BETWEEN_OBJECTS.search(self._text, self._at)):
            if not self._grow("an event"):
                return None
        return found.start() + 1

    def _mend_event(self) -> tuple[bytes, bool]:
        """Return the next event as valid JSON, and whether it needed repair."""
        # With enough text in view past the event, its reading cannot depend on chunk boundaries.
        self._fill(2 * LOOKAHEAD_BYTES)
        while True:
            try:
                event, end, repairs = mend(self._text, self._at)
            except Incomplete:
                if not self._grow("an event"):
                    raise
                continue
            if self._ended or end + LOOKAHEAD_BYTES <= len(self._text):
                if repairs and _COMPLETE.search(event) and not (b'"ts"' in event and b'"dur"' in event):
                    raise Unmendable  # what was read is a fragment
                self._at = end
                self.repairs.update(repairs)
                return event, bool(repairs)
            self._fill(end - self._at + 2 * LOOKAHEAD_BYTES)

    def _skip(self) -> bool:
        """Give up on the text before the next event. False if the file ends first."""
        while True:
            found = _EVENT_START.search(self._text, self._at + 1)
            if found is None and self._grow("unreadable text"):
                continue
            found = found or _LIST_END.search(self._text, self._at + 1)
            if found is None:
                self.truncated = True
                return False
            self.repairs[LOST if b'"' in self._text[self._at : found.start()] else "stray text"] += 1
            self._at = found.start()
            return True

    def _list_ends(self, after_damage: bool) -> bool:
        """Whether the bracket ahead closes the event list, or is a stray one with events after it."""
        self._fill(LOOKAHEAD_BYTES)
        ahead = self._text[self._at : self._at + LOOKAHEAD_BYTES]
        event = _PHASE.search(ahead)
        if event is None or _LIST_START.search(ahead, 0, event.start()):
            return True
        return not after_damage and bool(_LIST_END.match(ahead))

    def _close(self, bare: bool) -> None:
        """Read what follows the event list."""
        while self._grow("text after its events"):
            pass
        rest = self._text[self._at :].strip(b" \t\r\n\0\x1a")
        beyond, self.truncated = (rest, False) if bare else self._keep(b'{"traceEvents":0' + rest)
        if _PHASE.search(beyond):
            raise InputError(
                f"{self.path} has more events after its end: it seems to be several traces joined "
                "together; pass them as separate files"
            )
        if beyond:
            self.repairs["stray text"] += 1

    def _keep(self, text: bytes) -> tuple[bytes, bool]:
        """Keep the members of an object. Return the text beyond it, and whether it is cut short."""
        found = read_members(text)
        self.metadata.update(found.members)
        self.metadata.pop("traceEvents", None)
        self.repairs.update(found.repairs)
        return found.beyond, found.cut_short
