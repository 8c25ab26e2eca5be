"""What happens when code asks for values that a capture does not have."""

import inspect
import linecache
import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

from torchgauge.estimates.capture.guards import is_branching, passing_answer
from torchgauge.records.findings import Code, Finding

Use = Literal["number", "branch", "shape"]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = tuple(
    f"{Path(__file__).parents[2] / name}{os.sep}"
    for name in ("estimates", "workers", "workloads", "_torch", "ragged")
)
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_MOST_READS_OF_A_LINE = 5000
_WORDS: dict[Use, tuple[str, str]] = {
    "number": (
        "reads a number that depends on the data, and was given a stand-in",
        "That is harmless if the number is only logged. If it steers the step, other data may cost "
        "more or less.",
    ),
    "branch": (
        "depends on the values of the data, and the estimate follows one outcome",
        "Other data may take another path. To choose the path, decide it with a constant or an axis.",
    ),
    "shape": (
        "makes a tensor whose size depends on the data; it was sized from stand-in data, or else "
        "at its largest",
        "Real data may give other sizes. `--check` compares with a real run.",
    ),
}


class CannotCapture(RuntimeError):
    """The step does something that cannot be followed without real values."""


def user_line() -> tuple[str, str]:
    """Where the code that is running now was written, as `file.py:12`, and the text of that line.

    Inside a model library, the place names both the library's line and the user's that led to it.
    """
    places, text = list[str](), ""
    for frame in _callers():
        path = frame.f_code.co_filename
        library = path.startswith(_LIBRARIES)
        if path.startswith((_TORCH, "<")) or (library and places):
            continue
        places.append(f"{os.path.basename(path)}:{frame.f_lineno}")
        text = text or linecache.getline(path, frame.f_lineno).strip()
        if not library:
            break
    return ", called from ".join(places) or "torch", text


def answer_to_check() -> bool | None:
    """What lets the running code go on, if it is only checking values and would otherwise raise."""
    return next((each for each in map(passing_answer, _readers()) if each is not None), None)


def _readers() -> Iterator[FrameType]:
    """torch's own frames, and the one that called into torch."""
    for frame in _callers():
        yield frame
        if not frame.f_code.co_filename.startswith(_TORCH):
            return


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:  # `traceback.walk_stack` would look up every frame's line.
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame


def _initialising() -> bool:
    return any(frame.f_globals is vars(torch.nn.init) for frame in _callers())


class Reads:
    """The lines that read values which were absent or random."""

    def __init__(self) -> None:
        self.lines: Counter[tuple[str, str, Use]] = Counter()
        self._blind: set[tuple[str, str, Use]] = set()

    def forget_setup(self) -> None:
        """Initialisers read random weights, which changes nothing. A user's own read of absent values may."""
        self.lines = Counter(dict.fromkeys(self._blind, 0))

    def add(self, use: Use, absent: bool) -> None:
        place, text = user_line()
        if use == "number" and is_branching([*_readers()][-1]):
            use = "branch"
        if absent and "called from" not in place and not _initialising():
            self._blind.add((place, text, use))
        self.lines[place, text, use] += 1
        if use != "shape" and self.lines[place, text, use] > _MOST_READS_OF_A_LINE:
            raise CannotCapture(
                f"{place} loops until the data meets a condition (`{text}`), and an estimate has no data; "
                "give the loop a fixed number of rounds"
            )

    def findings(self) -> list[Finding]:
        return [
            (Code.VALUE_READ.info if use == "number" else Code.DATA_DEPENDENT.warning)(
                f"{place} (`{text}`) {_WORDS[use][0]}.",
                _WORDS[use][1],
                {"line": place, "source": text},
            )
            for place, text, use in self.lines
        ]
