"""The document of a diff of two saved results."""

import math

from torchgauge import units
from torchgauge.measure.gate import case_name
from torchgauge.records.diff import CaseChange, DiffRecord
from torchgauge.records.findings import Code
from torchgauge.reports.bench.cases import marked_verdict
from torchgauge.reports.document import (
    Block,
    Cell,
    Column,
    Document,
    Findings,
    Intervals,
    Marked,
    Range,
    Table,
)

_MOST_CHARTED = 40


def document(record: DiffRecord) -> Document:
    changes = sorted(record.results, key=lambda c: (not c.regressed, c.speedup.value if c.speedup else 1.0))
    blocks: list[Block] = [_table(changes)]
    charted = [(each, found) for each in changes[:_MOST_CHARTED] if (found := _speedup(each))]
    speedups = [(_charted_name(each), found) for each, found in charted]
    tones = [_verdict(each).tone for each, _ in charted]
    note = f"The worst {_MOST_CHARTED} cases." if changes[_MOST_CHARTED:] else ""
    blocks.append(Intervals("Speed-up of the later run", "times", speedups, 1.0, tones, note=note))
    blocks.append(Findings([("", finding) for finding in record.findings]))
    context = (
        "Speed-up is time before over time after, corrected for the machine's drift, with a 95% interval."
    )
    return Document(" → ".join(record.files), _summary(record, changes), blocks, context, not record.passed)


def _table(changes: list[CaseChange]) -> Table:
    """In each row, before over after times the correction is the speed-up."""
    # A diff that was saved without the means has only medians to show.
    medians = any(each.speedup and each.before_mean_s is None for each in changes)
    columns = [
        Column("Case"),
        Column("Before", "s"),
        Column("After", "s"),
        Column("Ratio", "times"),
        Column("Correction" if medians else "Machine drift", "times"),
        Column("Speed-up", "times"),
        Column("Verdict"),
    ]
    rows: list[list[Cell]] = [
        [case_name(each), *_times(each), _ratio(each), _correction(each), _speedup(each), _verdict(each)]
        for each in changes
    ]
    if medians:
        note = (
            "Speed-up = ratio (before / after) × correction. The times are medians. The correction is for "
            "the machine's drift, and for the speed-up being a ratio of means."
        )
    else:
        note = (
            "Speed-up = ratio (before / after) × machine drift, which is blank where none was applied. "
            "Compared times are geometric means, so they can differ from the medians of bench."
        )
    return Table("", columns, rows, note=note * any(each.speedup for each in changes))


def _times(change: CaseChange) -> tuple[float | None, float | None]:
    return change.before_mean_s or change.before_s, change.after_mean_s or change.after_s


def _ratio(change: CaseChange) -> float | None:
    before, after = _times(change)
    return before / after if change.speedup and before and after else None


def _correction(change: CaseChange) -> float | None:
    if not (change.speedup and (ratio := _ratio(change))) or math.isclose(ratio, change.speedup.value):
        return None
    return change.speedup.value / ratio


def _charted_name(change: CaseChange) -> str:
    return case_name(change) + " (unconfirmed)" * (change.agreement == "unconfirmed")


def outcome(record: DiffRecord) -> list[str]:
    """Whether the gate holds, if there is one."""
    if record.fail_above_percent is None:
        return []
    return [f"The gate of {record.fail_above_percent:g}% {'passed' if record.passed else 'failed'}."]


def _summary(record: DiffRecord, changes: list[CaseChange]) -> list[str]:
    """Whether the gate holds, why not, and then the count of each verdict."""
    sentences = outcome(record)
    sentences += [finding.message for finding in record.findings if finding.severity == "error"]
    worst = next((each for each in changes if each.verdict == "slower"), None)
    if worst and worst.speedup:
        longer = units.share(1 / worst.speedup.value - 1)
        corrected = ", allowing for the machine's drift" * (abs((_correction(worst) or 1) - 1) > 0.005)
        sentences.append(f"{case_name(worst)} takes {longer} longer{corrected}.")
    counts = []
    for word in ("slower", "faster", "same", "undecided"):
        if cases := [each for each in changes if each.verdict == word]:
            doubted = sum(each.agreement == "unconfirmed" for each in cases)
            counts.append(f"{len(cases)} {word}" + f" ({doubted} unconfirmed)" * bool(doubted))
    if counts:
        sentences.append(f"Cases timed in both runs: {', '.join(counts)}.")
    if any(finding.code == Code.ENVIRONMENT_DIFFERS for finding in record.findings):
        sentences.append("The environments differ, so a change may not be the code's.")
    return sentences


def _speedup(change: CaseChange) -> Range | None:
    return Range(change.speedup.value, change.speedup.low, change.speedup.high) if change.speedup else None


def _verdict(change: CaseChange) -> Marked:
    if change.answer_change:
        return Marked("another answer", "bad")
    if change.verdict:
        text, tone = marked_verdict(change.verdict, change.agreement)
        return Marked(text + ", past the gate" * change.regressed, tone)
    words = (
        change.status
        if change.status == change.status_before
        else f"{change.status}, was {change.status_before}"
    )
    return Marked(words, "bad" if change.regressed else "muted")
