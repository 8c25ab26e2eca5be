"""Comparing two calls' outputs.

An element agrees if `|theirs - ours| <= atol + rtol * max(|ours|, scale)`, where `scale` is the root mean
square of the baseline's output. A fixed `atol` would let zeros pass for a wide softmax, and a purely
relative bound would fail every element that happens to lie near zero.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy

from torchgauge.records.base import Finding
from torchgauge.records.measurements import Output, Snapshot

_RTOL = {
    "float64": 1e-9, "complex128": 1e-9,
    "float32": 1e-4, "complex64": 1e-4, "float": 1e-4,
    "tf32": 1e-2, "float16": 1e-2, "complex32": 1e-2,
    "bfloat16": 4e-2, "qint8": 4e-2, "quint8": 4e-2,
}  # fmt: skip
_FLOAT8_RTOL = 0.3
_IMITATED = ("float32", "tf32", "float16", "bfloat16")
_FILL_VALUE = 1e4
_CHUNK = 2**20


@dataclass(frozen=True)
class Tolerance:
    """`rtol=None` follows the coarsest of the two dtypes and of `precisions` (autocast, TF32)."""

    rtol: float | None = None
    atol: float | None = None
    precisions: tuple[str, ...] = ()

    def relative(self, *dtypes: str) -> float:
        if self.rtol is not None:
            return self.rtol
        own = max(map(_default_rtol, dtypes))
        return max([own, *map(_default_rtol, self.precisions)]) if own else 0.0


@dataclass(frozen=True)
class Difference:
    """One output against the baseline's. With a `problem`, there is no finite size to give."""

    name: str
    elements: int = 0
    error: float = 0.0
    allowed: float = 0.0
    largest: float = 0.0
    rms: float = 0.0
    wrong: int = 0
    problem: str = ""
    scale: float = 0.0

    @property
    def agrees(self) -> bool:
        return not self.wrong and not self.problem


def differences(ours: Snapshot, theirs: Snapshot, tolerance: Tolerance) -> dict[str, Difference]:
    """By output name, for those outputs that are not identical."""
    left, right = ({output.name: output for output in each.outputs} for each in (ours, theirs))
    found = {}
    for name in left | right:
        if name not in right:
            found[name] = _incomparable(name, "is missing")
        elif name not in left:
            found[name] = _incomparable(name, "is returned, and the baseline has no such output")
        elif (left[name].dtype == "text") != (right[name].dtype == "text") or (
            left[name].dtype == "text" and left[name].digest != right[name].digest
        ):
            found[name] = _incomparable(name, "is other text than the baseline's")
        elif left[name].shape != right[name].shape:
            shapes = f"has shape {list(right[name].shape)}, and the baseline's is {list(left[name].shape)}"
            found[name] = _incomparable(name, shapes)
        elif (left[name].digest, left[name].stored_as) != (right[name].digest, right[name].stored_as):
            found[name] = _difference(left[name], right[name], tolerance)
    return found


def agree(ours: Snapshot, theirs: Snapshot, tolerance: Tolerance) -> bool:
    return all(each.agrees for each in differences(ours, theirs, tolerance).values())


def coarser(ours: Iterable[str], theirs: Iterable[str]) -> str | None:
    """The coarsest of their precisions, if it is coarser than all of ours."""
    own = max([_RTOL["float64"], *map(_default_rtol, ours)])
    below = (each for each in theirs if each in _IMITATED and _RTOL[each] > own)
    return max(below, key=_default_rtol, default=None)


def weak_evidence(snapshots: list[Snapshot]) -> list[Finding]:
    """Findings for outputs whose agreement would prove little: absent, all zero, or not finite."""
    found: dict[str, Finding] = {}
    for snapshot in {tuple(each.digest for each in one.outputs): one for one in snapshots[::-1]}.values():
        for finding in _weaknesses(snapshot):
            found[finding.code] = finding
    return list(found.values())


def _weaknesses(snapshot: Snapshot) -> Iterator[Finding]:
    outputs = [output for output in snapshot.outputs if math.prod(output.shape)]
    when = f" on call {snapshot.call}" if snapshot.call > 1 else ""
    convert = "Return the outputs, gradients or loss from the step, or give tg.Step a `result` function."
    if not outputs:
        yield Finding(
            "no_output", "warning", "The step returns nothing to compare, so it is unchecked.", convert
        )
    elif snapshot.unreadable:
        message = f"{_some(snapshot.unreadable)} could not be compared."
        yield Finding("unchecked_output", "warning", message, convert, {"outputs": snapshot.unreadable[:20]})
    zeros = [each for each in outputs if not any(part.any() for part in _chunks(each))]
    if outputs and len(zeros) == len(outputs):
        message = f"Every output is all zero{when}, so agreement proves little."
        advice = "Scale the inputs or weights, or give tg.Step a `reset`, so that values stay alive."
        yield Finding("zero_output", "warning", message, advice, {"call": snapshot.call})
    elif zero := [each.name for each in zeros if math.prod(each.shape) > 1]:
        message = f"{_some(zero)} came back all zero{when}, and agreement there proves little."
        yield Finding("zero_output", "info", message, "Check that this is intended.", {"outputs": zero[:20]})
    if bad := [
        each.name for each in outputs if not all(numpy.isfinite(part).all() for part in _chunks(each))
    ]:
        message = f"{_some(bad)} came back with non-finite values{when}, and agreement there proves little."
        advice = "Scale the inputs or weights, or give tg.Step a `reset`. NaN can also change the speed."
        yield Finding("non_finite_output", "warning", message, advice, {"outputs": bad[:20]})


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _default_rtol(dtype: str) -> float:
    return _FLOAT8_RTOL if dtype.startswith("float8") else _RTOL.get(dtype, 0.0)


def _incomparable(name: str, problem: str) -> Difference:
    return Difference(name, error=math.inf, largest=math.inf, rms=math.inf, problem=problem)


def _chunks(output: Output) -> Iterator[numpy.ndarray]:
    count, dtype = math.prod(output.shape), numpy.dtype(output.stored_as)
    for start in range(0, count, _CHUNK):
        offset = output.offset + start * dtype.itemsize
        yield numpy.fromfile(output.file, dtype, min(_CHUNK, count - start), offset=offset)


def _widened(ours: Output, theirs: Output) -> Iterator[tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]]:
    """Both sides in double precision, and where they are the same before widening."""
    for left, right in zip(_chunks(ours), _chunks(theirs), strict=True):
        wide = numpy.result_type(left, right, numpy.float64)
        yield left.astype(wide), right.astype(wide), (left == right) | ((left != left) & (right != right))


def _norm(values: numpy.ndarray) -> float:
    """The Euclidean norm of magnitudes, without overflow or underflow."""
    top = float(values.max(initial=0.0))
    return top * float(numpy.linalg.norm(values / top)) if 0 < top < math.inf else top


@numpy.errstate(all="ignore")
def _difference(ours: Output, theirs: Output, tolerance: Tolerance) -> Difference:
    norm, counted = 0.0, 0
    for left, right, same in _widened(ours, theirs):
        if (~same & ~(numpy.isfinite(left) & numpy.isfinite(right))).any():
            return _incomparable(ours.name, "has NaN or infinity in other places than the baseline's")
        # A mask's fill value (-1e9) says nothing of the data's scale, and would hide every error.
        size = numpy.abs(left)
        size = size[numpy.isfinite(size) & ~(same & (size >= _FILL_VALUE))]
        norm, counted = math.hypot(norm, _norm(size)), counted + size.size
    scale = norm / math.sqrt(max(counted, 1))

    rtol, atol = tolerance.relative(ours.dtype, theirs.dtype), tolerance.atol or 0.0
    # Below the smallest normal number a format has no relative precision.
    floor = max(numpy.finfo(each.stored_as).tiny if "f" in each.stored_as else 0.0 for each in (ours, theirs))
    error, largest, norm, wrong = 0.0, 0.0, 0.0, 0
    for left, right, same in _widened(ours, theirs):
        gap = numpy.abs(left - right)[~same]
        gap[gap == 0] = 1  # integers too large for a double to tell apart
        size = numpy.maximum(numpy.abs(left)[~same], max(scale, float(floor)))
        error = max(error, float((gap / (size if scale else numpy.maximum(size, gap))).max(initial=0.0)))
        largest, norm = max(largest, float(gap.max(initial=0.0))), math.hypot(norm, _norm(gap))
        wrong += int((gap > atol + rtol * size).sum())
    elements = math.prod(ours.shape)
    rms = norm / math.sqrt(max(elements, 1))
    error, largest = min(error, 1e300), min(largest, 1e300)
    return Difference(ours.name, elements, error, rtol, largest, rms, wrong, scale=scale)
