"""Which of the user's lines a finding's time was spent at."""

import re
import sys
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from torchgauge.operators.classes import Class
from torchgauge.records.findings import Code
from torchgauge.traces import optimizers
from torchgauge.traces.budget import blocking_calls
from torchgauge.traces.events import NONE, Ints, Kind, Mask
from torchgauge.traces.intervals import TimeSet
from torchgauge.traces.model import Trace
from torchgauge.traces.modules import backward_nodes
from torchgauge.traces.nesting import follow, nest
from torchgauge.traces.steps import Steps

_FRAME = re.compile(r"([^<].*\.py)\((\d+)\): (.*)")
# The profiler cuts `site-packages` off most paths, so a library shows only by its name.
_LIBRARIES = sys.stdlib_module_names | {
    "accelerate", "apex", "datasets", "deepspeed", "diffusers", "einops", "lightning", "lightning_fabric",
    "lightning_utilities", "numpy", "pandas", "peft", "PIL", "pytorch_lightning", "sglang", "timm", "torch",
    "torchaudio", "torchgauge", "torchmetrics", "torchvision", "tqdm", "transformers", "triton", "vllm",
}  # fmt: skip
_INSTALLED = re.compile(r"(site|dist)-packages/|/lib/python\d|torchinductor_|/torch(gauge)?/")


class Lines(NamedTuple):
    """The user's innermost line over time: `names[line[i]]` from `time_ns[i]` on, or none for `NONE`."""

    time_ns: Ints
    line: Ints
    names: list[str]

    def at(self, time_ns: Ints) -> Ints:
        return follow(self.line, np.searchsorted(self.time_ns, time_ns, "right") - 1)

    def heaviest(self, line: Ints, ns: Ints) -> str | None:
        """The line with the most of this time, unless more of it has no line."""
        best = int(np.bincount(line + 1, ns, 1).argmax())
        return self.names[best - 1] if best else None

    def busiest(self, during: TimeSet) -> str | None:
        return self.heaviest(self.line[:-1], during.within(self.time_ns[:-1], self.time_ns[1:]))


def lines_of_frames(trace: Trace, steps: Steps) -> Lines | None:
    """From the frames that `with_stack` records. They tell only the function, and a line in it."""
    events = trace.events
    frames = events.of_kind(Kind.PYTHON) & (events.thread == steps.thread)
    if not frames.any():
        return None
    labels = [_users_frame(name) for name in events.names]
    users = np.array([bool(each) for each in labels])
    times, rows = nest(events, frames & users[events.name], by_thread=False).segments()
    return Lines(times[:-1], follow(events.name, rows), labels)


def _users_frame(name: str) -> str:
    if not (frame := _FRAME.fullmatch(name)):
        return ""
    path = PurePosixPath(frame[1].replace("\\", "/"))
    if path.parts[0].removesuffix(".py") in _LIBRARIES or _INSTALLED.search(str(path)):
        return ""
    return f"{path.name}:{frame[2]} ({frame[3]})"


def call_times(trace: Trace, rows: Ints) -> Ints:
    """A time at which the line behind each row was running. A backward node's is its forward operator's."""
    events = trace.events
    host = np.arange(len(events))
    host[trace.work] = trace.origin
    maker = follow(trace.forward, trace.enclosing(backward_nodes(events) & (trace.forward >= 0)))
    rows = np.where(maker >= 0, maker, host)[rows]
    return np.where(rows >= 0, events.start_ns[rows] + events.duration_ns[rows] // 2, NONE)


_CULPRITS: dict[str, Callable[[Trace, Steps], Mask]] = {
    Code.INPUT_WAIT: lambda trace, _: trace.own_class == Class.INPUT,
    Code.SYNCHRONISATION: blocking_calls,
    Code.UNFUSED_OPTIMIZER: lambda trace, _: trace.events.named(optimizers.STEP),
    Code.COMPILATION: lambda trace, _: trace.own_class == Class.COMPILATION,
    Code.COPIES: lambda trace, _: _doing(trace, Class.COPY),
    Code.UNFUSED_POINTWISE: lambda trace, _: _doing(trace, Class.POINTWISE),
}
LOCATED = tuple(_CULPRITS)


def line_of(code: str, trace: Trace, steps: Steps, lines: Lines) -> str | None:
    """The line with the most time of the kind that this finding is about."""
    if code not in _CULPRITS:
        return None
    events = trace.events
    rows = np.flatnonzero(_CULPRITS[code](trace, steps) & (steps.of(trace) >= 0))
    # A loader or an optimizer may run lines of the user's own, and the one to name is that which calls it.
    whole = code in (Code.INPUT_WAIT, Code.UNFUSED_OPTIMIZER)
    times = events.start_ns[rows] if whole else call_times(trace, rows)
    return lines.heaviest(lines.at(times), events.duration_ns[rows])


def _doing(trace: Trace, kind: Class) -> Mask:
    chosen = (trace.op_class == kind) & trace.events.timed
    return chosen & (trace.events.kind >= Kind.KERNEL) if len(trace.work) else chosen
