"""A log of which line of the user's is running, and what those lines' text says."""

import ast
import functools
import linecache
import os
import re
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from greenlet import greenlet

from torchgauge._torch import profiler, recompiles
from torchgauge._torch.living import alive
from torchgauge.traces.events import NONE
from torchgauge.traces.lines import Lines
from torchgauge.workloads.scripts import reading

_STUDIES = f"{Path(__file__).parents[2] / 'studies'}{os.sep}"
_KEEPS = re.compile(r"\.(append(left)?|extend|add|put|insert|setdefault)\(|\+=|\] *=[^=]|\bcat\(")
_KEEPS_A_NUMBER = re.compile(r"\.(item|tolist|size|numel)\(|\b(float|int|len)\(|\+= *\d|\.shape\b")
_WORD = re.compile(r"[A-Za-z_]\w*")


@functools.cache
def is_users(file: str) -> bool:
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    generated = "torchinductor_" in file or bool(cache and file.startswith(cache))
    return (reading.is_users(file) and not generated) or file.startswith(_STUDIES)


def label(file: str, number: int) -> str:
    """A record names no folder."""
    return f"{os.path.basename(file)}:{number}"


class LineLog:
    """While `on_call` is set, it sees each new frame that is the user's or a module's `forward`."""

    def __init__(self) -> None:
        self.on_call: Callable[[FrameType], None] | None = None
        self.compiled_call: str | None = None
        """The first line that called compiled code."""
        self._time_ns, self._line = array("q"), array("q")
        self._places: dict[tuple[str, int], int] = {}

    @contextmanager
    def logging(self) -> Iterator[None]:
        # A script is in the middle of its loop, and Python traces only the frames that it is told to.
        waiting = [frame for each in alive(greenlet) for frame in _users_frames(each.gr_frame)]
        for frame in waiting:
            frame.f_trace = self._within
        earlier = sys.gettrace()
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(earlier)
            for each in alive(greenlet):
                for frame in _users_frames(each.gr_frame):
                    frame.f_trace = None

    def lines(self, clock_ahead_ns: int) -> Lines:
        names = [label(*place) for place in self._places]
        return Lines(np.array(self._time_ns) - clock_ahead_ns, np.array(self._line), names)

    def made_at(self, kinds: set[str]) -> dict[str, str]:
        """Where the files that ran call each of these classes, if only one place does."""
        calls: dict[str, set[str]] = {}
        for file in {file for file, _ in self._places}:
            with suppress(SyntaxError, ValueError):
                for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
                    match node:
                        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in kinds:
                            calls.setdefault(name, set()).add(label(file, node.lineno))
        return {name: places.pop() for name, places in calls.items() if len(places) == 1}

    def keeper(self, made_at: str | None) -> str | None:
        """The one line that ran and can have stored what was made at this line, or else a loss."""
        texts = {label(*place): linecache.getline(*place).partition("#")[0] for place in self._places}
        keeping = [
            at for at, text in texts.items() if _KEEPS.search(text) and not _KEEPS_A_NUMBER.search(text)
        ]
        if made_at in keeping:
            return made_at
        assigned, is_assignment, _ = texts.get(made_at or "", "").partition(" = ")
        for names in (set(_WORD.findall(assigned if is_assignment else "")), {"loss"}):
            if len(naming := [at for at in keeping if names & set(_WORD.findall(texts[at]))]) == 1:
                return naming[0]
        return keeping[0] if len(keeping) == 1 else None

    def _called(self, frame: FrameType, event: str, _: object) -> Any:
        users = is_users(frame.f_code.co_filename)
        if self.on_call and (users or frame.f_code.co_name == "forward"):
            self.on_call(frame)
        if not self.compiled_call and recompiles.is_entry(frame.f_code):
            self.compiled_call = calling_line(frame)
        return self._within if users else None

    def _within(self, frame: FrameType, event: str, _: object) -> Any:
        running = next(_users_frames(frame.f_back), None) if event == "return" else frame
        place = running and (running.f_code.co_filename, running.f_lineno or 0)
        self._line.append(self._places.setdefault(place, len(self._places)) if place else NONE)
        self._time_ns.append(time.perf_counter_ns())
        return self._within


def calling_line(frame: FrameType) -> str | None:
    """The user's line that led to this call."""
    caller = next(_users_frames(frame.f_back), None)
    return caller and label(caller.f_code.co_filename, caller.f_lineno)


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


profiler.hide_from_compiler(LineLog._called, with_callees=True)
profiler.hide_from_compiler(LineLog._within, with_callees=True)
