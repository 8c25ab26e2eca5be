"""The answer to "why is this slow?": the first of the findings about avoidable costs."""

import msgspec

from torchgauge.records.findings import Code, Finding

LEAST_SHARE = 0.10
"""A smaller cost is still a finding, but no answer."""


class Answer(msgspec.Struct, kw_only=True):
    """The largest avoidable cost. Memory that grows has no time at stake, and not every cost has a line.

    Attributes:
        code: That of the finding, whose evidence has the details.
        at_stake_us: Per step.
        line: The user's line, such as `train.py:31`.
    """

    code: str
    message: str
    change: str
    at_stake_us: float | None = None
    share: float | None = None
    line: str | None = None


def weight(finding: Finding) -> float:
    """What a finding ranks by: its share of the step, unless that says too much or too little."""
    evidence = finding.evidence
    return evidence.get("weight", evidence.get("share", 0.0) if "at_stake_us" in evidence else 0.0)


def answer_among(findings: list[Finding]) -> Answer | None:
    costs = [f for f in findings if f.severity == "warning" and f.code != Code.UNRECORDED_DEVICE_WORK]
    first = max(costs, key=weight, default=None)
    if first is None or weight(first) < LEAST_SHARE:
        return None
    known = {name: first.evidence.get(name) for name in ("at_stake_us", "share", "line")}
    return Answer(code=first.code, message=first.message, change=first.advice, **known)


def at_line(finding: Finding, line: str | None, words: str = "See") -> Finding:
    """The finding with the user's line in its evidence, and at the end of its message."""
    if line is None:
        return finding
    message, evidence = f"{finding.message} {words} {line}.", finding.evidence | {"line": line}
    return msgspec.structs.replace(finding, message=message, evidence=evidence)
