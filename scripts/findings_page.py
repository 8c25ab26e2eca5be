"""Write docs/findings.md from the catalogue of findings: `python scripts/findings_page.py`."""

from pathlib import Path

from torchgauge.records.findings import Code, Topic

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"
_OPENING = """\
# Findings

<!-- Written by scripts/findings_page.py from src/torchgauge/records/findings.py. Edit those. -->

A finding is something to know before you trust a result or act on it. This page lists every one, by its code.

In JSON, a record and each of its `results` have a list of `findings`, with these fields:

| Field | Holds |
|---|---|
| `code` | One of the codes below. Codes keep their spelling between releases, so match on this in scripts. |
| `severity` | `info`, `warning` or `error`. Some codes come with more than one severity. |
| `message` | What was seen in this run. |
| `advice` | What to do in this case. It can be more exact than the tables below. |
| `evidence` | The figures and names behind the message. |

A Python function reports the findings of the command of its name. `tg.compare` reports those of `bench`, and
`tg.profiling` those of `profile`.
"""


def page() -> str:
    lines = [_OPENING]
    for topic in Topic:
        lines += [f"## {topic}", "", "| Code | From | Meaning | What to do |", "|---|---|---|---|"]
        for code in Code:
            if code.topic is topic:
                commands = ", ".join(f"`{name}`" for name in code.commands)
                lines.append(f"| `{code}` | {commands} | {code.meaning} | {code.remedy} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
