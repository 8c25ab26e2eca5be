"""A document as rich renderables. Strings go in as `Text`, so rich never reads them as markup."""

import io
from collections.abc import Iterator

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text as RichText

from torchgauge.reports.cells import cell_text, printable, traceback_lines
from torchgauge.reports.document import Document, Findings, Heading, Marked, Table, Text

_TONES = {"good": "green", "bad": "red", "warn": "yellow", "muted": "dim"}
_SEVERITIES = {"info": "cyan", "warning": "yellow", "error": "bold red"}
_NARROWEST_TEXT = 12


def render(document: Document) -> RenderableType:
    parts: list[RenderableType] = [_text(document.title, "bold")]
    if document.context:
        parts.append(_text(document.context, "dim"))
    if document.summary:
        parts += ["", *(_text(sentence, "bold") for sentence in document.summary)]
    for block in document.blocks:
        if isinstance(block, Heading):
            parts += ["", _text(block.text, "bold underline")]
        elif isinstance(block, Text):
            parts += ["", _text(block.text)]
        elif isinstance(block, Table) and block.rows:
            parts += ["", _FittedTable(block)]
        elif isinstance(block, Findings) and block.items:
            parts += ["", *_findings(block)]
    return Group(*parts)


def plain(document: Document, width: int = 120) -> str:
    """What a terminal would show, without colours."""
    out = io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(render(document))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _text(text: str, style: str = "") -> RichText:
    return RichText(printable(text), style=style)


class _FittedTable:
    """A table whose numbers are never cut: what does not fit the width continues in a second table."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.cells = [
            [
                RichText(cell_text(cell, column.unit), _TONES[cell.tone] if isinstance(cell, Marked) else "")
                for cell, column in zip(row, table.columns, strict=True)
            ]
            for row in table.rows[: table.limit]
        ]
        for row, indent in zip(self.cells, table.indents or (), strict=False):
            row[0].pad_left(2 * indent)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.table.title:
            yield _text(self.table.title, "bold")
        for number, columns in enumerate(self._panes(options.max_width)):
            if number:
                yield ""
            yield self._pane(columns, options.max_width)
        if hidden := len(self.table.rows) - len(self.cells):
            yield RichText(f"... and {hidden:,} more rows", "dim")
        if self.table.note:
            yield _text(self.table.note, "dim")

    def _width(self, index: int) -> int:
        words = printable(self.table.columns[index].title).split()
        return max([1, *map(len, words), *(row[index].cell_len for row in self.cells)])

    def _least(self, index: int) -> int:
        wraps = self.table.columns[index].unit == "text"
        return min(self._width(index), _NARROWEST_TEXT * (1 if index else 2)) if wraps else self._width(index)

    def _panes(self, width: int) -> list[list[int]]:
        panes = [[0]]
        for index in range(1, len(self.table.columns)):
            if len(panes[-1]) > 1 and sum(self._least(each) + 2 for each in [*panes[-1], index]) - 2 > width:
                panes.append([0])
            panes[-1].append(index)
        return panes

    def _pane(self, indices: list[int], width: int) -> RichTable:
        widths = {index: self._width(index) for index in indices}
        room = width - 2 * (len(indices) - 1)
        while (excess := sum(widths.values()) - room) > 0:
            widest = max(indices, key=lambda index: widths[index] - self._least(index))
            if not (slack := widths[widest] - self._least(widest)):
                break
            widths[widest] -= min(excess, max(1, slack // 8))
        pane = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index in indices:
            column = self.table.columns[index]
            title = _text(column.title)
            if sum(widths.values()) + title.cell_len - widths[index] <= room:
                widths[index] = max(widths[index], title.cell_len)
            side = "left" if column.unit == "text" else "right"
            pane.add_column(title, justify=side, overflow="fold", width=widths[index])  # type: ignore[arg-type]
        for row in self.cells:
            pane.add_row(*(row[index] for index in indices))
        return pane


def _findings(block: Findings) -> Iterator[RenderableType]:
    for subject, finding in block.items:
        lead = RichText(f"{finding.severity}: ", _SEVERITIES[finding.severity])
        yield RichText.assemble(
            lead, _text(f"{subject}: " if subject else "", "bold"), _text(finding.message)
        )
        for line in filter(None, [*traceback_lines(finding), finding.advice]):
            yield Padding(_text(line, "dim"), (0, 0, 0, 2), expand=False)
