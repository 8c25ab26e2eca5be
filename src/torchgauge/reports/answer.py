"""The opening of a report that has an answer to "why is this slow?"."""

from torchgauge.records.answer import Answer
from torchgauge.records.findings import Finding


def sentences(answer: Answer | None, subject: str = "") -> list[str]:
    return [f"{subject}{answer.message}", f"What to change: {answer.change}"] if answer else []


def others(findings: list[Finding], said: Answer | None) -> list[Finding]:
    """The findings but the one that the report has opened with."""
    return [each for each in findings if not said or each.message != said.message]
