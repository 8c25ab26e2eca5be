"""Comparing two calls' outputs.

An element agrees if `|theirs - ours| <= atol + rtol * max(|ours|, scale)`, where `scale` is the typical
size of the baseline's output. A fixed `atol` would let zeros pass for a wide softmax, and a purely
relative bound would fail every element that happens to lie near zero.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy

from torchgauge.measure.checks.scales import chunks, joined, least_own_scale, scale_of
from torchgauge.measure.checks.witnessed import Output, Snapshot
from torchgauge.records.findings import Code, Finding

_RTOL = {
    "float64": 1e-9, "complex128": 1e-9,
    "float32": 1e-4, "complex64": 1e-4, "float": 1e-4,
    "tf32": 1e-2, "float16": 1e-2, "complex32": 1e-2,
    "bfloat16": 4e-2, "qint8": 4e-2, "quint8": 4e-2,
}  # fmt: skip
_FLOAT8_RTOL = 0.3
_IMITATED = ("float32", "tf32", "float16", "bfloat16")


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
    """One output, gradient or update against the baseline's. With a `problem`, there is no size to give.

    Attributes:
        error: The largest error of an element, as a share of its scale. `spread` is their root mean square.
        largest: The largest absolute error past the tolerance.
        local: It is wrong only by the scale of a small row or column.
        gain: The part of the error that scales all elements alike, which rounding does little of.
    """

    name: str
    elements: int = 0
    error: float = 0.0
    allowed: float = 0.0
    largest: float = 0.0
    spread: float = 0.0
    wrong: int = 0
    problem: str = ""
    kind: Literal["output", "integers", "gradient", "update", "norm"] = "output"
    local: bool = False
    gain: float = 0.0

    @property
    def agrees(self) -> bool:
        return not self.wrong and not self.problem


def paired(ours: Snapshot, theirs: Snapshot) -> list[tuple[Output | None, Output | None]]:
    """Outputs by name; or in order, where one side has a tuple for the other's mapping."""
    left, right = ({output.name: output for output in each.outputs} for each in (ours, theirs))
    if left.keys() != right.keys() and len(left) == len(right):
        keys = [(set(a.keys), set(b.keys)) for a, b in zip(ours.outputs, theirs.outputs, strict=True)]
        if all(a <= b or b <= a for a, b in keys):
            return list(zip(ours.outputs, theirs.outputs, strict=True))
    return [(left.get(name), right.get(name)) for name in left | right]


def differences(ours: Snapshot, theirs: Snapshot, tolerance: Tolerance) -> dict[str, Difference]:
    """By the baseline's name for it, for each output that is not identical."""
    found = (_compared(left, right, tolerance) for left, right in paired(ours, theirs))
    return {each.name: each for each in found if each}


def _compared(ours: Output | None, theirs: Output | None, tolerance: Tolerance) -> Difference | None:
    if not ours:
        assert theirs
        return incomparable(theirs.name, "is returned, and the baseline has no such output")
    if not theirs:
        return incomparable(ours.name, "is missing")
    if (ours.digest, ours.stored_as, ours.shape) == (theirs.digest, theirs.stored_as, theirs.shape):
        return None
    if "text" in (ours.dtype, theirs.dtype):
        return incomparable(ours.name, "is other text than the baseline's")
    if ours.shape != theirs.shape:
        return incomparable(
            ours.name, f"has shape {list(theirs.shape)}, and the baseline's is {list(ours.shape)}"
        )
    return _difference(ours, theirs, tolerance)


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
        yield Code.NO_OUTPUT.warning("The step returns nothing to compare, so it is unchecked.", convert)
    elif snapshot.unreadable:
        message = f"{_some(snapshot.unreadable)} could not be compared."
        yield Code.UNCHECKED_OUTPUT.warning(message, convert, {"outputs": snapshot.unreadable[:20]})
    zeros = [each for each in outputs if not any(part.any() for part in chunks(each))]
    if outputs and len(zeros) == len(outputs):
        message = f"Every output is all zero{when}, so agreement proves little."
        advice = "Scale the inputs or weights, or give tg.Step a `reset`, so that values stay alive."
        yield Code.ZERO_OUTPUT.warning(message, advice, {"call": snapshot.call})
    elif zero := [each.name for each in zeros if math.prod(each.shape) > 1]:
        message = f"{_some(zero)} came back all zero{when}, and agreement there proves little."
        yield Code.ZERO_OUTPUT.info(message, "Check that this is intended.", {"outputs": zero[:20]})
    if bad := [each.name for each in outputs if not all(numpy.isfinite(part).all() for part in chunks(each))]:
        message = f"{_some(bad)} came back with non-finite values{when}, and agreement there proves little."
        advice = "Scale the inputs or weights, or give tg.Step a `reset`. NaN can also change the speed."
        yield Code.NON_FINITE_OUTPUT.warning(message, advice, {"outputs": bad[:20]})


def proves_nothing(snapshot: Snapshot) -> bool:
    """Whether no output has a value that is finite and not zero."""
    parts = (part for output in joined(snapshot.outputs) for part in chunks(output))
    return not any((numpy.isfinite(part) & (part != 0)).any() for part in parts)


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _default_rtol(dtype: str) -> float:
    return _FLOAT8_RTOL if dtype.startswith("float8") else _RTOL.get(dtype, 0.0)


def incomparable(name: str, problem: str) -> Difference:
    return Difference(name, error=math.inf, largest=math.inf, spread=math.inf, problem=problem)


@numpy.errstate(all="ignore")
def _difference(ours: Output, theirs: Output, tolerance: Tolerance) -> Difference:
    scale, by_slice = scale_of(ours), False
    rtol, atol = tolerance.relative(ours.dtype, theirs.dtype), tolerance.atol or 0.0
    # Below the smallest normal number a format has no relative precision.
    floor = max(
        float(numpy.finfo(each.stored_as).tiny) if "f" in each.stored_as else 0.0 for each in (ours, theirs)
    )
    error, largest, squares, wrong, plainly_wrong, start = 0.0, 0.0, 0.0, 0, False, 0
    along = numpy.zeros(2)
    for left, right in zip(chunks(ours), chunks(theirs), strict=True):
        places = numpy.flatnonzero((left != right) & ((left == left) | (right == right)))
        wide = numpy.result_type(left, right, numpy.float64)
        expected, gap = left[places].astype(wide), right[places].astype(wide)
        if not (numpy.isfinite(expected).all() and numpy.isfinite(gap).all()):
            return incomparable(ours.name, "has NaN or infinity in other places than the baseline's")
        signed = gap - expected
        gap = numpy.abs(signed)
        gap[gap == 0] = 1  # integers too large for a double to tell apart
        own = numpy.maximum(numpy.abs(expected), floor)
        # Finding the slices' scales is slow, and matters only for an error that the least would show.
        if not by_slice and (gap > atol + rtol * numpy.maximum(own, least_own_scale(scale))).any():
            scale, by_slice = scale_of(ours, by_slice=True), True
        size = numpy.maximum(own, scale.at(start + places))
        shares = numpy.minimum(gap / (size if scale.overall else numpy.maximum(size, gap)), 1e150)
        beyond = gap > atol + rtol * size
        error, largest = max(error, shares.max(initial=0.0)), max(largest, gap[beyond].max(initial=0.0))
        squares += float(shares @ shares)
        along += numpy.nan_to_num(
            [numpy.vdot(expected / size, each / size).real for each in (signed, expected)]
        )
        wrong += int(beyond.sum())
        plainly_wrong |= bool((gap > atol + rtol * numpy.maximum(own, scale.overall)).any())
        start += len(left)
    return Difference(
        ours.name,
        elements=start,
        error=float(error),
        allowed=rtol,
        largest=min(float(largest), 1e300),
        spread=math.sqrt(squares / max(start, 1)),
        wrong=wrong,
        kind="output" if _default_rtol(ours.dtype) or _default_rtol(theirs.dtype) else "integers",
        local=bool(wrong) and not plainly_wrong,
        gain=abs(float(along[0] / along[1])) if along[1] else 0.0,
    )
