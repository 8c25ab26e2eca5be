"""What must hold in a saved result beyond its types, so that a damaged one gives no wrong number."""

import math
from collections.abc import Iterator

import msgspec

from torchgauge.records.base import Explanation, Record, name_labels
from torchgauge.records.bench import BenchRecord, CaseResult, Interval
from torchgauge.records.estimate import Estimate
from torchgauge.records.estimate import MemoryCurve as EstimatedCurve
from torchgauge.records.trace import MemoryCurve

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
            return _times(part.median_s, part.low_s, part.high_s, part.status in ("ok", "mismatch"))
        case Estimate():
            return _times(part.step_s, part.low_s, part.high_s, part.status == "ok")
        case Interval():
            return _backwards(part.low, part.high)
        case Explanation():
            return _unbalanced(part)
        case MemoryCurve() if len(part.time_us) != len(part.allocated_bytes):
            return "a memory curve has unequal numbers of times and sizes"
        case EstimatedCurve() if any(len(sizes) != len(part.at_s) for sizes in part.bytes.values()):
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


def _backwards(low: float, high: float) -> str | None:
    return f"an interval runs backwards, from {low:g} to {high:g}" if low > high else None


def _unbalanced(explanation: Explanation) -> str | None:
    changes = [cause.delta_us for cause in explanation.causes]
    slack = _SLACK * (sum(map(abs, changes)) + len(changes) + 1)
    if math.isclose(sum(changes), explanation.delta_us, abs_tol=slack):
        return None
    return f"the causes add up to {sum(changes):g} µs, not to the change of {explanation.delta_us:g} µs"
