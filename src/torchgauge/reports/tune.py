"""The report of `tune`."""

from collections.abc import Iterator

from torchgauge import units
from torchgauge.records.base import name_labels
from torchgauge.records.findings import Code
from torchgauge.records.tune import Fate, Tried, Tuned, TuneRecord
from torchgauge.reports.blocks import Fields, table
from torchgauge.reports.cells import cell_text
from torchgauge.reports.document import (
    Block,
    Curves,
    Document,
    Findings,
    Heading,
    Listing,
    Marked,
    Range,
    Tone,
    View,
)

_TONES: dict[Fate, Tone] = {
    "best": "good", "mismatch": "bad", "failed": "bad", "out_of_memory": "bad", "unconfirmed": "warn",
    "out_of_time": "warn", "over_limit": "warn",
}  # fmt: skip
_PASTE = "Paste this once the model, any copies of it and its optimizer are made, and before the first step"
_OWN_NAMES = ", with your own names for model and optimizer"


def document(record: TuneRecord, view: View) -> Document:
    several = len(record.results) > 1
    summary, blocks = [], list[Block]()
    for result in record.results:
        name = f"{result.workload} {name_labels(result.point)}".strip()
        first, *others = _sentences(result, record)
        summary += [f"{name}: {first}"] if several else [first, *others]
        blocks += [*[Heading(name)] * several, *_blocks(result, record)]
    return Document(
        f"tune {record.target}",
        summary,
        [*blocks, Findings([("", each) for each in record.findings])],
        f"Estimated for the {record.estimated_for}" if record.estimated_for else str(record.environment),
        failed=any(each.status == "failed" or each.best.fits is False for each in record.results[:1]),
    )


def _sentences(result: Tuned, record: TuneRecord) -> Iterator[str]:
    best = result.best
    if result.status != "ok":
        yield "The baseline was skipped." if result.status == "skipped" else "The baseline was not measured."
        return
    limit, peak = units.size(result.limit_bytes or 0), units.size(best.peak_bytes or 0)
    interrupted = any(each.code == Code.TUNING_INTERRUPTED for each in result.findings)
    late = interrupted or any(each.fate == "out_of_time" for each in result.tried)
    if best.fits is False:
        yield f"Nothing{' that there was time to try' * late} fits in {limit}: the least is {peak}."
    elif best.fits is None and result.limit_bytes is not None:
        yield f"The peak is not known, so the step may not fit in {limit}."
    if not best.changes:
        yield (
            "Nothing that there was time to try helps." if late else "Nothing helps: keep the step as it is."
        )
        return
    speed = cell_text(Range(best.speedup.value, best.speedup.low, best.speedup.high), "times")
    times = (
        f", {units.seconds(result.step_s)} to {units.seconds(best.step_s)}"
        if result.step_s and best.step_s
        else ""
    )
    lead = "An estimated " if record.estimated_for else "Roughly " * interrupted
    yield f"{lead}{speed} the speed{times}, with: {'; '.join(best.changes)}."
    if result.peak_bytes and best.peak_bytes:
        within = f", within the limit of {limit}" * bool(best.fits)
        yield f"Peak memory goes from {units.size(result.peak_bytes)} to {peak}{within}."
    if best.break_even_calls:
        yield f"The slower first call is repaid after {best.break_even_calls:,} calls."


def _blocks(result: Tuned, record: TuneRecord) -> Iterator[Block]:
    best = result.best
    rough = "Estimates." if record.estimated_for else "From short races, which only choose the winner."
    if best.code:
        yield Listing(_PASTE + _OWN_NAMES * bool(record.estimated_for), best.code)
    gains: list[Fields] = [
        [("Change", "text", change), ("Gave", "times", gain)]
        for change, gain in zip(best.changes, best.gains, strict=False)
    ]
    yield table("What each change gave", gains, note=rough)
    if result.curve:
        peaks = [units.size(each.peak_bytes) for each in result.curve]
        line: list[Range | None] = [Range(*[each.slowdown] * 3) for each in result.curve]
        yield Curves("Time against memory", "Peak", peaks, "times", [("time", line)], reference=1.0)
        plans: list[Fields] = [
            [
                ("Plan", "text", each.plan),
                ("Peak", "bytes", each.peak_bytes),
                ("Time", "times", each.slowdown),
            ]
            for each in result.curve
        ]
        yield table("Time against memory", plans, note=rough)
    yield table("Candidates", map(_tried, result.tried), note=rough)
    yield Findings([("", each) for each in result.findings])


def _tried(each: Tried) -> Fields:
    return [
        ("Changes", "text", " + ".join(each.changes) or "none"),
        ("Fate", "text", Marked(each.fate.replace("_", " "), _TONES.get(each.fate, "muted"))),
        ("Speed", "times", each.screened),
        ("Peak", "bytes", each.peak_bytes),
        ("Why", "text", each.reason),
    ]
