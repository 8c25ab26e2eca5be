"""A document as GitHub's Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Iterator

from torchgauge.reports.cells import cell_text, clip, printable, traceback_lines
from torchgauge.reports.document import (
    Block,
    Cell,
    Document,
    Findings,
    Heading,
    Listing,
    Marked,
    Table,
    Text,
    Unit,
    abridged,
)

_MOST_ROWS, _ROW_BUDGET, _OPEN_LINES, _TRACEBACK_LINES = 40, 240, 30, 30
_MOST_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536.
_LONGEST_CELL, _LONGEST_TEXT = 160, 2000

# GitHub acts on these whatever their escapes: mentions, issue numbers, formulas, emoji and addresses.
# Only a code span stops it.
_LIVE = re.compile(r"[@$]|#\d|\bGH-\d|:[\w+-]+:|://|www\.", re.IGNORECASE)
_PIECES = re.compile(r"[^ |`]+|.")
_MARKUP = re.compile(r"[\\*\[\]~|#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "&#96;"})
_LIST_MARK = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=](?!\d)))")


def render(document: Document) -> str:
    """The conclusion and the first tables, with the rest folded away."""
    blocks, left_out = abridged(document, _MOST_ROWS, _ROW_BUDGET)
    summary = [_line(sentence) for sentence in document.summary[:20]]
    head = [
        f"### {_text(document.title)}",
        *(["\n".join(f"- {s}" for s in summary)] if summary[1:] else summary),
    ]
    foot = [f"<sub>{_text(document.context)}</sub>"] if document.context else []
    parts = [(block, "\n\n".join(_block(block))) for block in blocks]

    room = _MOST_CHARACTERS - sum(map(len, head + foot))
    kept = set()
    for at in sorted(range(len(parts)), key=lambda at: not isinstance(parts[at][0], Findings)):
        if len(parts[at][1]) + 2 <= room:
            room -= len(parts[at][1]) + 2
            kept.add(at)
    left_out += len(parts) - len(kept)

    shown: list[str] = []
    folded: list[str] = []
    lines = 0
    for block, text in (parts[at] for at in sorted(kept)):
        if isinstance(block, Findings):
            (shown if any(each.severity != "info" for _, each in block.items) else folded).append(text)
            continue
        # A heading starts the details of one case, and the first table is always worth its room.
        first, lines = not lines, lines + text.count("\n") + _OPEN_LINES * isinstance(block, Heading) + 1
        (shown if lines <= _OPEN_LINES or (first and isinstance(block, Table)) else folded).append(text)
    if left_out:
        foot.insert(0, f"{left_out:,} more tables and findings are in the HTML report.")
    if folded:
        shown += ["<details><summary>Details</summary>", *folded, "</details>"]
    return "\n\n".join([*head, *shown, *foot]) + "\n"


def _block(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"#### {_text(block.text)}"
    elif isinstance(block, Text):
        yield _line(block.text)
    elif isinstance(block, Listing):
        yield _line(block.title)
        yield "\n".join(_fenced(list(map(printable, block.text.splitlines())), "python"))
    elif isinstance(block, Table):
        yield from _table(block)
    elif isinstance(block, Findings):
        yield "\n".join(_findings(block))


def _table(table: Table) -> Iterator[str]:
    if table.title.strip():
        yield f"##### {_text(table.title)}"
    lines = [
        [_text(column.title, _LONGEST_CELL) for column in table.columns],
        [":--" if column.unit == "text" else "--:" for column in table.columns],
    ]
    for at, row in enumerate(table.rows[: table.limit]):
        cells = [_cell(cell, column.unit) for cell, column in zip(row, table.columns, strict=True)]
        lines.append(["&emsp;" * (table.indents[at] if table.indents else 0) + cells[0], *cells[1:]])
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    hidden = len(table.rows) - (len(lines) - 2)
    if notes := [f"… and {hidden:,} more rows."] * bool(hidden) + [_text(table.note)] * bool(table.note):
        yield f"<sub>{' '.join(notes)}</sub>"


def _cell(cell: Cell, unit: Unit) -> str:
    text = _text(cell_text(cell, unit), _LONGEST_CELL)
    stressed = isinstance(cell, Marked) and cell.tone in ("good", "bad") and text
    return f"**{text}**" if stressed else text


def _findings(block: Findings) -> Iterator[str]:
    size = 0
    for at, (subject, finding) in enumerate(block.items):
        if size > _MOST_CHARACTERS // 4:
            yield f"- … and {len(block.items) - at:,} more findings."
            return
        words = " ".join(filter(None, [subject and f"{subject}:", finding.message]))
        advice = f"<br>{_text(finding.advice)}" if finding.advice else ""
        lines = [f"- **{finding.severity}:** {_text(words)}{advice}"]
        if frames := [clip(line, _LONGEST_CELL) for line in traceback_lines(finding)[-_TRACEBACK_LINES:]]:
            lines += [f"  {line}" for line in _fenced(frames, "text")]
        size += sum(map(len, lines))
        yield from lines


def _fenced(lines: list[str], language: str) -> list[str]:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", "".join(lines))))
    return [f"{fence}{language}", *lines, fence]


def _line(text: str) -> str:
    """Text at the start of a line, where more could be taken for markup."""
    return _LIST_MARK.sub(r"\1\\", _text(text))


def _text(text: str, length: int = _LONGEST_TEXT) -> str:
    return _PIECES.sub(lambda match: _piece(match.group()), clip(printable(text).strip(), length))


def _piece(word: str) -> str:
    if _LIVE.search(word):
        return f"`{word}`"
    return _MARKUP.sub(r"\\\g<0>", word).translate(_ENTITIES)
