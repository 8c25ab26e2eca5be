import itertools
import json

import pytest


class Sketch:
    """Builds a trace event by event. Times are microseconds."""

    def __init__(self, path):
        self.path = path
        self.events = []
        self.metadata = {}
        self._ids = itertools.count(1)

    def add(self, cat, name, ts, dur, pid=1, tid=1, **args):
        args = {key.replace("_", " "): value for key, value in args.items()}
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
        self.events.append(event | {"args": args})

    def op(self, name, ts, dur, **more):
        self.add("cpu_op", name, ts, dur, **more)

    def note(self, name, ts, dur, **more):
        self.add("user_annotation", name, ts, dur, **more)

    def call(self, name, ts, dur, **more):
        self.add("cuda_runtime", name, ts, dur, **more)

    def launch(self, operator, at, kernel, start, dur, stream=7, cat="kernel"):
        """An operator of 6 us at `at`, whose launch starts `kernel` at `start`."""
        correlation = next(self._ids)
        self.op(operator, at, 6)
        self.call(
            "cudaLaunchKernel" if cat == "kernel" else "cudaMemcpyAsync", at + 1, 4, correlation=correlation
        )
        self.add(cat, kernel, start, dur, pid=0, tid=stream, device=0, correlation=correlation)

    def steps(self, count, length):
        """Mark steps, and yield the start of each. `length` may be a list."""
        start = 1000
        for number in range(count):
            dur = length[number] if isinstance(length, list) else length
            self.note(f"ProfilerStep#{number}", start, dur)
            yield start
            start += dur

    def __fspath__(self):
        self.path.write_text(json.dumps(self.metadata | {"traceEvents": self.events}))
        return str(self.path)

    def __str__(self):
        return self.__fspath__()


@pytest.fixture
def sketch(tmp_path):
    """`sketch()` is a new trace to add events to; it is written whenever it is used as a path."""
    numbers = itertools.count()
    return lambda name=None: Sketch(tmp_path / (name or f"trace{next(numbers)}.json"))
