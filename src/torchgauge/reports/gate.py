"""The document of a diff of two saved results."""

from torchgauge import units
from torchgauge.records.diff import CaseChange, DiffRecord
from torchgauge.reports.bench.cases import TONES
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
from torchgauge.verdicts.gate import case_name

_MOST_CHARTED = 40


def document(record: DiffRecord) -> Document:
    changes = sorted(record.results, key=lambda c: (not c.regressed, c.speedup.value if c.speedup else 1.0))
    columns = [
        Column("case"),
        Column("before", "s"),
        Column("after", "s"),
        Column("machine drift", "times"),
        Column("speed-up", "times"),
        Column("verdict"),
    ]
    rows: list[list[Cell]] = [
        [case_name(each), each.before_s, each.after_s, each.drift, _speedup(each), _verdict(each)]
        for each in changes
    ]
    blocks: list[Block] = [Table("", columns, rows)]
    charted = [(each, found) for each in changes[:_MOST_CHARTED] if (found := _speedup(each))]
    speedups = [(case_name(each), found) for each, found in charted]
    tones = [_verdict(each).tone for each, _ in charted]
    note = f"The worst {_MOST_CHARTED} cases." if changes[_MOST_CHARTED:] else ""
    blocks.append(Intervals("Speed-up of the later run", "times", speedups, 1.0, tones, note=note))
    blocks.append(Findings([("", finding) for finding in record.findings]))
    context = (
        "Speed-up is time before over time after, corrected for the machine's drift, with a 95% interval."
    )
    return Document(" → ".join(record.files), _summary(record, changes), blocks, context, not record.passed)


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
        sentences.append(f"{case_name(worst)} takes {units.share(1 / worst.speedup.value - 1)} longer.")
    verdicts = [str(each.verdict) for each in changes]
    words = ("slower", "faster", "same", "undecided")
    if counts := [f"{n} {word}" for word in words if (n := verdicts.count(word))]:
        sentences.append(f"Cases timed in both runs: {', '.join(counts)}.")
    if any(finding.code == "environment_differs" for finding in record.findings):
        sentences.append("The environments differ, so a change may not be the code's.")
    return sentences


def _speedup(change: CaseChange) -> Range | None:
    return Range(change.speedup.value, change.speedup.low, change.speedup.high) if change.speedup else None


def _verdict(change: CaseChange) -> Marked:
    if change.verdict:
        return Marked(
            change.verdict + ", past the gate" * change.regressed, TONES.get(change.verdict, "muted")
        )
    words = (
        change.status
        if change.status == change.status_before
        else f"{change.status}, was {change.status_before}"
    )
    return Marked(words, "bad" if change.regressed else "muted")
