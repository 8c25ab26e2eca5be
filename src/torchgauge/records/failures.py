"""Exceptions and stack dumps as `Failure`s that show the user's frames and not ours."""

import os
import re
import traceback
from itertools import takewhile
from pathlib import Path

from torchgauge.records.base import Failure

_HARNESS = tuple(
    str(Path(__file__).parents[1] / name) + os.sep
    for name in ("api", "estimates", "explain", "measure", "workers", "workloads")
)
_RANK_ENTRY = str(Path(__file__).parents[1] / "workers" / "elastic.py")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|MemoryError|can't allocate memory|out of memory|bad_alloc")
_LONGEST_MESSAGE = 400


def describe(error: BaseException) -> Failure:
    """The exception as one line, and its whole traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and report.stack[0].filename.startswith((*_HARNESS, "<frozen ")):
        del report.stack[0]
    if not report.stack or report.stack[0].filename.endswith("contextlib.py"):
        report.stack[:] = [frame for frame in report.stack[1:] if not frame.filename.startswith(_HARNESS)]
    trace = shareable("".join(report.format()).rstrip())
    if isinstance(error, SystemExit):
        return Failure("exit", shareable(f"called sys.exit({error.code!r})"), trace)
    message = shareable(f"{type(error).__name__}: {_gist(report)}".removesuffix(": "))
    cause = "out_of_memory" if _OUT_OF_MEMORY.search(message) else "exception"
    return Failure(cause, message[:_LONGEST_MESSAGE], trace)  # type: ignore[arg-type]


def dumped_traceback(dump: str) -> str:
    """A dump by `faulthandler`, in the order and form of an ordinary traceback."""
    # Beneath a rank's own frames are those of the launcher that forked it.
    own = takewhile(lambda frame: frame[0] != _RANK_ENTRY, _DUMPED_FRAME.findall(dump))
    frames = [
        traceback.FrameSummary(file, int(line), name)
        for file, line, name in reversed(list(own))
        if not file.startswith((*_HARNESS, "<frozen ")) and not file.endswith("contextlib.py")
    ]
    lines = "".join(traceback.format_list(frames)).rstrip()
    return shareable(f"Traceback (most recent call last):\n{lines}") if frames else ""


def shareable(text: str) -> str:
    """Text that JSON can hold, with no path into the user's home folder."""
    home = os.path.expanduser("~").rstrip(os.sep)
    text = text.encode(errors="backslashreplace").decode()
    return re.sub(rf"(?<![\w.]){re.escape(home)}(?={re.escape(os.sep)})", "~", text) if home else text


def _gist(report: traceback.TracebackException) -> str:
    lines = [line.strip() for line in str(report).splitlines() if line.strip()]
    # Some of torch's errors lead with a heading and give the cause on the next line.
    return " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
