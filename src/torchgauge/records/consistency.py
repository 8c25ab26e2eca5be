"""What must hold in a saved result beyond its types, so that a damaged one gives no wrong number."""

import math
from collections.abc import Iterator

import msgspec

from torchgauge.records.base import Explanation, Record, name_labels
from torchgauge.records.bench import BenchRecord, CaseResult, Interval
from torchgauge.records.diff import DiffRecord
from torchgauge.records.estimate import Estimate, MemoryByRole
from torchgauge.records.rows import MemoryCurve
from torchgauge.records.trace import TraceRecord

# Wide enough for figures that were rounded when they were saved.
_SLACK = 1e-3


def check(record: Record) -> None:
    """Raise a ValueError that names the first contradiction and where it is."""
    for place, part in _parts(record, "$"):
        if problem := _problem(part):
            raise ValueError(f"{problem} - at `{place}`")


def _parts(value: object, place: str) -> Iterator[tuple[str, msgspec.Struct]]:
    if isinstance(value, msgspec.Struct):
        yield place, value
        for name in value.__struct_fields__:
            if isinstance(inner := getattr(value, name), msgspec.Struct | list):
                yield from _parts(inner, f"{place}.{name}")
    elif isinstance(value, list) and value and isinstance(value[0], msgspec.Struct):
        for index, item in enumerate(value):
            yield from _parts(item, f"{place}[{index}]")


def _problem(part: msgspec.Struct) -> str | None:
    match part:
        case Record() if part.schema < 1:
            return f"there is no schema {part.schema}"
        case BenchRecord():
            return _repeated_case(part)
        case CaseResult():
            measured = part.status in ("ok", "mismatch")
            return _unlike_samples(part) or _times(part.median_s, part.low_s, part.high_s, measured)
        case DiffRecord() if not (part.files or (part.before and part.after and part.explanation)):
            return "it compares neither two traces nor two results"
        case TraceRecord() if not part.results:
            return "it holds no trace"
        case Estimate():
            return _times(part.step_s, part.low_s, part.high_s, part.status == "ok")
        case Interval():
            return _backwards(part.low, part.high) or _outside(part)
        case Explanation():
            return _unbalanced(part)
        case MemoryCurve() if len(part.time_us) != len(part.allocated_bytes):
            return "a memory curve has unequal numbers of times and sizes"
        case MemoryByRole() if any(len(sizes) != len(part.at_s) for sizes in part.bytes.values()):
            return "a memory curve has unequal numbers of times and sizes"
    return None


def _repeated_case(record: BenchRecord) -> str | None:
    seen = set()
    for result in record.results:
        if result.key in seen:
            return f"the case {result.workload} {name_labels(result.point | result.variant)} appears twice"
        seen.add(result.key)
    return None


def _times(time: float | None, low: float | None, high: float | None, measured: bool) -> str | None:
    if time is None:
        return "a case that did not fail has no time" if measured else None
    if time < 0:
        return f"a time is negative ({time:g})"
    return None if low is None or high is None else _backwards(low, high)


def _unlike_samples(result: CaseResult) -> str | None:
    """A report shows the median and the gate uses the samples, so they must agree."""
    if result.median_s is None:
        return None
    least, most = min(map(min, result.samples_s)), max(map(max, result.samples_s))
    if least * (1 - _SLACK) <= result.median_s <= most * (1 + _SLACK):
        return None
    return f"{result.median_s:g} s is not the median of its samples, which run from {least:g} to {most:g} s"


def _backwards(low: float, high: float) -> str | None:
    return f"an interval runs backwards, from {low:g} to {high:g}" if low > high else None


def _outside(interval: Interval) -> str | None:
    slack = _SLACK * abs(interval.value)
    if interval.low - slack <= interval.value <= interval.high + slack:
        return None
    return f"{interval.value:g} lies outside its interval, {interval.low:g} to {interval.high:g}"


def _unbalanced(explanation: Explanation) -> str | None:
    changes = [cause.delta_us for cause in explanation.causes]
    slack = _SLACK * (sum(map(abs, changes)) + len(changes) + 1)
    if math.isclose(sum(changes), explanation.delta_us, abs_tol=slack):
        return None
    return f"the causes add up to {sum(changes):g} µs, not to the change of {explanation.delta_us:g} µs"
