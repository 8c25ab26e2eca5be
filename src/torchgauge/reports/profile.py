"""A `profile` record as a document."""

from collections.abc import Iterator

from torchgauge import units
from torchgauge.records.base import name_labels, name_variant
from torchgauge.records.bench import Interval
from torchgauge.records.device import precision_of
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import Limits, OptionCost, ProfileRecord, ProfileResult
from torchgauge.reports import answer, explanation
from torchgauge.reports.bench.cases import TONES, marked_verdict
from torchgauge.reports.blocks import (
    Fields,
    kernel_fields,
    memory_chart,
    module_fields,
    module_times,
    module_tree,
    operator_fields,
    peak_tensors,
    shape_fields,
    table,
)
from torchgauge.reports.document import (
    Block,
    Cell,
    Document,
    Findings,
    Heading,
    Marked,
    Range,
    Roofline,
    RooflinePoint,
    Table,
    Text,
    View,
)

_MOST_SENTENCES, _MOST_ANSWERS, _ROOFLINE_POINTS = 12, 4, 40


def document(record: ProfileRecord, view: View) -> Document:
    points = record.points()
    sentences = [
        _about(record, each) + text for point in points for each in point if (text := _sentence(each, point))
    ]
    answered = _answered(record)
    answers = [text for each in answered for text in answer.sentences(each.answer, _subject(record, each))]
    summary = [*_counts(record), *answers, *sentences[:_MOST_SENTENCES]]
    if hidden := len(sentences[_MOST_SENTENCES:]):
        summary.append(f"{hidden:,} more cases are explained below.")
    blocks: list[Block] = [_overview(point) for point in points]
    blocks.append(Findings([("", each) for each in record.findings] + _findings(record, answered)))
    for point in points:
        for result in point:
            if result.explanation:
                if len(sentences) > _MOST_SENTENCES:
                    blocks.append(Text(_about(record, result) + _sentence(result, point)))
                title = f"{_about(record, result)}{_name(result)} against {_name(point[0])}"
                blocks += explanation.blocks(result.explanation, view, f"{title}, without the profiler")
    for point in points:
        for result in point:
            if result.profiled_step_us is not None or result.overhead:
                blocks.append(Heading(_about(record, result) + _name(result)))
                blocks += _case(result, point[0], record.limits, view)
    limits = f" Bounds are against {record.limits.device}." if record.limits else ""
    context = f"{record.environment}. Times are per step.{limits}"
    return Document(f"profile {record.target}", summary, blocks, context, failed=bool(_counts(record)))


def _name(result: ProfileResult) -> str:
    return name_variant(result.variant) or result.workload


def _about(record: ProfileRecord, result: ProfileResult) -> str:
    """A prefix with what tells this point from the others."""
    siblings = [each.point for each in record.results if each.workload == result.workload]
    varied = {
        axis: label for axis, label in result.point.items() if any(p.get(axis) != label for p in siblings)
    }
    several = len(siblings) < len(record.results) and result.variant
    text = " ".join(filter(None, [result.workload if several else "", name_labels(varied)]))
    return f"{text}: " if text else ""


def _answered(record: ProfileRecord) -> list[ProfileResult]:
    """The cases whose answer opens the report. Where variants are compared, their explanation does."""
    alone = [each for point in record.points() if not any(r.explanation for r in point) for each in point]
    return [each for each in alone if each.answer][:_MOST_ANSWERS]


def _subject(record: ProfileRecord, result: ProfileResult) -> str:
    return f"{_about(record, result)}{_name(result)}: " if len(record.results) > 1 else ""


def _counts(record: ProfileRecord) -> list[str]:
    statuses = [each.status for each in record.results]
    parts = []
    if wrong := sum(any(each.code == Code.MISMATCH for each in result.findings) for result in record.results):
        parts.append(f"{wrong} of {len(statuses)} cases gave another answer than the baseline.")
    if failed := statuses.count("failed"):
        parts.append(f"{failed} of {len(statuses)} cases failed.")
    if all(each.profiled_step_us is None for each in record.results):
        parts.append("Nothing could be profiled.")
    return [" ".join(parts)] if parts else []


def _sentence(result: ProfileResult, point: list[ProfileResult]) -> str:
    """The explanation, or where the time goes if the point has none."""
    if result.explanation:
        differs = any(each.code == Code.MISMATCH for each in result.findings)
        doubt = " Its answer is unconfirmed." * (result.agreement == "unconfirmed")
        return result.explanation.summary + (" It gives another answer." if differs else doubt)
    if result.profiled_step_us is None or any(each.explanation for each in point):
        return ""
    step = f"{units.microseconds(result.step_us or result.profiled_step_us)} a step"
    text = f"{_name(result)} takes {step}{'' if result.step_us else ' under the profiler'}."
    on_device = any(each.device_us for each in result.operators)
    times = {each.name: each.device_us if on_device else each.self_us for each in result.operators}
    if total := sum(times.values()):
        top = sorted(times, key=lambda name: -times[name])[:2]
        shares = " and ".join(f"{name} ({times[name] / total:.0%})" for name in top)
        text += f" {'Device' if on_device else 'Operator'} time is led by {shares}."
    if result.growth_bytes is not None and not result.answer:  # only then were all causes looked for
        text += " No large avoidable cost was found."
    return text


def _range(interval: Interval | None) -> Cell:
    return Range(interval.value, interval.low, interval.high) if interval else None


def _overview(point: list[ProfileResult]) -> Table:
    def row(each: ProfileResult) -> Fields:
        word = (each.verdict or "") if each.status == "ok" else each.status
        shown = len(point) > 1 or each.status != "ok"
        return [
            ("Variant", "text", _name(each)),
            ("Step", "us", each.step_us),
            ("Speed-up", "times", None if each.verdict == "baseline" else _range(each.speedup)),
            ("Verdict", "text", marked_verdict(word, each.agreement) if shown else None),
            ("Profiled step", "us", each.profiled_step_us),
            ("Distortion", "times", each.distortion),
            ("Events", "count", each.events or None),
            ("Steps", "count", each.steps or None),
            ("Trace", "text", each.trace_file),
        ]

    title = ": ".join(filter(None, [point[0].workload, name_labels(point[0].point)]))
    both = any(each.step_us and each.profiled_step_us for each in point)
    note = "Step is timed without the profiler. Distortion is the profiled step over it." if both else ""
    return table(title, map(row, point), note=note)


def _findings(record: ProfileRecord, answered: list[ProfileResult]) -> list[tuple[str, Finding]]:
    """Errors first. A note that several cases share is given once."""
    found: dict[tuple[str, str], tuple[list[str], Finding]] = {}
    for result in record.results:
        said = result.answer if any(result is each for each in answered) else None
        for each in answer.others(result.findings, said):
            subject = _about(record, result) + _name(result)
            found.setdefault((each.code, each.message), ([], each))[0].append(subject)
    items = [("; ".join(who) if len(who) <= 3 else f"{len(who)} cases", each) for who, each in found.values()]
    # The overview has a column for distortion, so one note about it is enough.
    repeats = [each for _, each in items if each.code == Code.DISTORTED][1:]
    items = [item for item in items if not any(item[1] is each for each in repeats)]
    return sorted(items, key=lambda item: ("error", "warning", "info").index(item[1].severity))


def _case(
    result: ProfileResult, baseline: ProfileResult, limits: Limits | None, view: View
) -> Iterator[Block]:
    yield from _modules(result, baseline, view)
    yield _operators(result, view)
    yield _kernels(result, view)
    yield from _work(result, limits, view)
    rows: list[Fields] = [
        [
            ("Function", "text", each.name),
            ("Calls", "count", each.calls),
            ("In operators", "us", each.operator_us),
            ("Device", "us", each.device_us),
        ]
        for each in result.functions
    ]
    yield table("Python functions", rows, view.limit)
    for curve in result.memory:
        since = " above the start of the capture" if curve.relative or curve.device == "cpu" else ""
        yield Text(f"Memory on {curve.device} peaks at {units.size(curve.peak_bytes)}{since}.")
        yield memory_chart(f"Memory on {curve.device}, in the step with the peak", curve)
    if result.peak_bytes is not None:
        yield Text(f"All tensors together peak at {units.size(result.peak_bytes)}. {_growth(result)}")
        yield from peak_tensors(result.peak_tensors, view, peak_bytes=result.peak_bytes)
    yield _overhead(result)


def _growth(result: ProfileResult) -> str:
    if not result.growth_bytes:
        return "That does not grow from step to step."
    full = f", which fills the memory by step {result.overflow_steps:,}" if result.overflow_steps else ""
    return f"Each step adds {units.size(result.growth_bytes)}{full}."


def _modules(result: ProfileResult, baseline: ProfileResult, view: View) -> list[Block]:
    if all(each.kind == "unattributed" or not each.forward_us + each.backward_us for each in result.modules):
        return []
    modules = {each.name: each for each in result.modules if each.kind != "optimizer" or each.forward_us}
    on_device = any(each.device_us for each in result.modules)
    times = module_times(modules.values(), on_device)
    total = sum(time for name, time in times.items() if "." not in name) or 1.0
    before = module_times(baseline.modules, on_device) if result.explanation else {}
    # Each capture's times go to the scale of its unprofiled step, which takes out drift and distortion.
    old, new = ((each.step_us or 0) / (each.profiled_step_us or 1) for each in (baseline, result))
    old, new = (1.0, 1.0) if on_device else (old, new)

    def row(name: str) -> Fields:
        return [
            *module_fields(modules[name]),
            ("Share", "share", times[name] / total),
            ("Change, about", "delta_us", times[name] * new - before[name] * old if name in before else None),
        ]

    note = f"Modules and the optimizer account for {units.share(result.coverage or 0)} of operator time."
    if before and not on_device:
        note += " Change is between times scaled to the unprofiled steps, so it is not that of the columns."
    classes = {name: each.class_name for name, each in modules.items()}
    return module_tree("Modules, as recorded", times, "us", row, view, classes=classes, note=note)


def _operators(result: ProfileResult, view: View) -> Table:
    rows: list[Fields] = [
        [*operator_fields(each), ("Allocated", "bytes", each.allocated_bytes)]
        for each in sorted(result.operators, key=lambda each: -each.device_us)
    ]
    allocated = any(each.allocated_bytes for each in result.operators)
    note = "Allocated bytes go to the innermost operator that asked for them." if allocated else ""
    return table("Operators, as recorded", rows, view.limit, note)


def _kernels(result: ProfileResult, view: View) -> Table:
    rows: list[Fields] = [
        [*kernel_fields(each), ("Replaces", "text", ", ".join(each.replaces).replace("aten::", ""))]
        for each in result.kernels
    ]
    return table("Kernels", rows, view.limit)


def _work(result: ProfileResult, limits: Limits | None, view: View) -> Iterator[Block]:
    rows: list[Fields] = [
        [
            *shape_fields(each),
            ("Time", "us", each.time_us),
            ("FLOPs", "flops", each.flops or None),
            ("Bytes", "bytes", each.bytes),
            ("Compute", "flops_per_s", each.flops_per_s or None),
            ("Memory", "bytes_per_s", each.bytes_per_s),
            ("Bound", "text", each.bound),
            ("Of limit", "share", each.of_limit),
        ]
        for each in result.work
    ]
    drawn = [each for each in result.work if each.flops and each.bytes and each.time_us][:_ROOFLINE_POINTS]
    if drawn:
        points = [
            RooflinePoint(f"{w.name} {w.shapes}", w.flops or 0, w.bytes, w.time_us / 1e6) for w in drawn
        ]
        peaks = limits.flops_per_s if limits else {}
        peak = peaks.get(precision_of(drawn[0].dtype), peaks.get("fp32"))
        yield Roofline("Roofline", points, peak, limits.bytes_per_s if limits else None)
    cached = any(w.bound == "memory" and (w.of_limit or 0) > 1 for w in result.work[: view.limit])
    note = "Time is that of a call's kernels, or else its total as recorded less the profiler's cost."
    note += " The memory limit is main memory's; operands that stay in a cache beat it." if cached else ""
    yield table("Work by shape", rows, view.limit, note)


def _overhead(result: ProfileResult) -> Table:
    def row(each: OptionCost) -> Fields:
        return [
            ("Option", "text", each.option),
            ("Step time", "times", _range(each.slowdown)),
            ("Per operator", "us", _range(each.per_operator_us)),
            ("Per step", "us", _range(each.per_step_us)),
            ("Start and stop", "us", _range(each.start_stop_us)),
            ("Collecting", "us", _range(each.collect_us)),
            ("Export", "us", _range(each.export_us)),
            ("Parsing", "us", _range(each.parse_us)),
            ("Note", "text", Marked(each.reason, TONES.get(each.status, "muted")) if each.reason else None),
        ]

    calls = round(result.operator_calls)
    note = (
        f"95% intervals. A step calls {calls:,} operator{'s' * (calls != 1)}. Starting and stopping is per "
        "capture; collecting (on stopping), export and parsing (for key_averages) are per step."
    )
    return table("What profiling adds", map(row, result.overhead), note=note)
