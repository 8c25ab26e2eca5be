"""`diff`: say what changed between two runs."""

import math
import re
from pathlib import Path

from torchgauge.api.trace import PathLike, file_labels, files_in
from torchgauge.errors import InputError
from torchgauge.explain.compare import compare, digest
from torchgauge.measure import gate
from torchgauge.records import files as saved
from torchgauge.records.bench import BenchRecord
from torchgauge.records.diff import DiffRecord
from torchgauge.traces.model import load

_SAVED_RESULT = re.compile(rb'"schema"\s*:\s*\d|"kind"\s*:\s*"bench"')
_PEEK_BYTES = 4096


def diff(
    before: PathLike | BenchRecord,
    after: PathLike | BenchRecord,
    *,
    fail_above: float | None = None,
    step: str | None = None,
) -> DiffRecord:
    """Compare two traces per step and explain the change, or two `bench` results case by case.

    The record has not `passed` if a step became slower by more than `fail_above` percent. `step` is
    the start of the name of the annotation that marks a step.
    """
    if fail_above is not None and not (math.isfinite(fail_above) and fail_above >= 0):
        raise InputError(f"--fail-above takes a percentage of 0 or more, not {fail_above}")
    old, new = _as_result(before), _as_result(after)
    if isinstance(old, Path) and isinstance(new, Path):
        return _diff_traces(old, new, fail_above, step)
    if isinstance(old, BenchRecord) and isinstance(new, BenchRecord):
        sides = {"before": before, "after": after}
        names = [side if isinstance(each, BenchRecord) else Path(each).name for side, each in sides.items()]
        return gate.compare(old, new, names, fail_above)
    other = old if isinstance(old, Path) else new
    assert isinstance(other, Path)
    if other.is_file() and not other.stat().st_size:
        raise InputError(f"{other} is empty; expected a result saved with bench --json")
    problem = "is not a saved result" if other.exists() else "does not exist"
    raise InputError(f"{other} {problem}; diff compares two traces or two saved results")


def _as_result(given: PathLike | BenchRecord) -> BenchRecord | Path:
    """The saved result, or the path of what may be a trace: that can be huge, so we read its ends."""
    if isinstance(given, BenchRecord):
        return given
    path = Path(given)
    try:
        if not path.is_file():
            return path
        with path.open("rb") as file:
            head = file.read(_PEEK_BYTES)
            file.seek(max(0, path.stat().st_size - _PEEK_BYTES))
            ends = (head + file.read()).replace(b"\0", b"")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if b'"traceEvents"' in ends or not _SAVED_RESULT.search(ends):
        return path
    record = saved.load(path)
    if not isinstance(record, BenchRecord):
        raise InputError(f"{path} is a result of {record.kind}; diff compares traces, or results of bench")
    return record


def _diff_traces(before: Path, after: Path, fail_above: float | None, step: str | None) -> DiffRecord:
    files = [_one_file(before), _one_file(after)]
    labels = file_labels(files)
    old, new = (digest(load(file, inputs=True), labels[file], step) for file in files)
    return compare(old, new, fail_above)


def _one_file(path: Path) -> Path:
    files = files_in(path)
    if len(files) != 1:
        raise InputError(f"the folder {path} holds {len(files)} files; name the one trace to compare")
    return files[0]
