"""`diff`: say what changed between two runs."""

import math
from pathlib import Path

from torchgauge.api.trace import PathLike, file_labels, files_in
from torchgauge.errors import InputError
from torchgauge.records.diff import DiffRecord
from torchgauge.traces.compare import compare, digest
from torchgauge.traces.model import load


def diff(
    before: PathLike, after: PathLike, *, fail_above: float | None = None, step: str | None = None
) -> DiffRecord:
    """Compare two traces per step, and explain the change.

    The record has not `passed` if a step became slower by more than `fail_above` percent. `step` is
    the start of the name of the annotation that marks a step.
    """
    if fail_above is not None and not (math.isfinite(fail_above) and fail_above >= 0):
        raise InputError(f"--fail-above takes a percentage of 0 or more, not {fail_above}")
    return _diff_traces(Path(before), Path(after), fail_above, step)


def _diff_traces(before: Path, after: Path, fail_above: float | None, step: str | None) -> DiffRecord:
    files = [_one_file(before), _one_file(after)]
    labels = file_labels(files)
    old, new = (digest(load(file), labels[file], step) for file in files)
    return compare(old, new, fail_above)


def _one_file(path: Path) -> Path:
    files = files_in(path)
    if len(files) != 1:
        raise InputError(f"the folder {path} holds {len(files)} files; name the one trace to compare")
    return files[0]
