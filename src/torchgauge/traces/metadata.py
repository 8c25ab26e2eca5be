"""The members of a trace's outermost object, apart from its events."""

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import msgspec

from torchgauge.traces.mend import Incomplete, Unmendable, mend

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_BRACKET = re.compile(_STRING + rb"|([\[\]{}])")
_INVALID = (msgspec.DecodeError, UnicodeDecodeError)


class Members(NamedTuple):
    """What could be read of an object, and the text beyond its end."""

    members: dict[str, msgspec.Raw]
    repairs: Counter[str]
    beyond: bytes = b""
    cut_short: bool = False


def read_members(text: bytes) -> Members:
    """Read the object that `text` starts with, mending it if need be."""
    with suppress(*_INVALID):
        return Members(_MEMBERS.decode(text.decode()), Counter())
    end = _closing(text, 0)
    with suppress(*_INVALID):
        return Members(_MEMBERS.decode(text[: end or 0].decode()), Counter(), text[end:].strip())
    with suppress(Incomplete, Unmendable, *_INVALID):
        mended, stop, repairs = mend(text)
        return Members(_rescue(text) | _MEMBERS.decode(mended), repairs, text[stop:].strip())
    cut_short = not text.endswith(b"}") or text.count(b"{") > text.count(b"}")
    return Members(_rescue(text), Counter([] if cut_short else ["unreadable metadata"]), b"", cut_short)


def is_nested(before: bytes) -> bool:
    """Whether sound JSON that starts like this is inside a member of the outermost object."""
    closers = bytearray()
    for bracket in filter(None, _BRACKET.findall(before)):
        if bracket in b"[{":
            closers += b"]" if bracket == b"[" else b"}"
        elif closers:
            closers.pop()
    try:
        _MEMBERS.decode(before + b'"":0' + closers[::-1])
    except _INVALID:
        return False
    return len(closers) > 1


def why_no_events(text: bytes) -> str:
    """Say what a file with no event list is instead, as the rest of a sentence about it."""
    try:
        keys = _MEMBERS.decode(text).keys()
    except _INVALID:
        return 'has no "traceEvents" list: it is cut off before its events, or is not a trace'
    if "nodes" in keys:
        return (
            "is not a profiler trace but an execution trace, which has no timings; "
            "pass the file that export_chrome_trace wrote"
        )
    if {"schema", "kind"} <= keys:
        return "is not a profiler trace but a saved result; open it with `torchgauge report`"
    return 'is not a profiler trace: it is JSON without a "traceEvents" list'


def _rescue(text: bytes) -> dict[str, msgspec.Raw]:
    """Find the two members that the analysis uses in metadata that is past mending."""
    members: dict[str, msgspec.Raw] = {}
    for key in (b"deviceProperties", b"distributedInfo"):
        found = re.search(b'"' + key + rb'"\s*:\s*(?=[\[{])', text)
        if found and (end := _closing(text, found.end())):
            with suppress(*_INVALID):
                members |= _MEMBERS.decode((b"{" + text[found.start() : end] + b"}").decode())
    return members


def _closing(text: bytes, start: int) -> int | None:
    """The offset after the bracket that closes the one at `start`."""
    depth = 0
    for found in _BRACKET.finditer(text, start):
        if found[1]:
            depth += 1 if found[1] in b"[{" else -1
            if depth == 0:
                return found.end()
    return None
