"""A document as rich renderables. Strings go in as `Text`, so rich never reads them as markup."""

import io
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table as RichTable
from rich.text import Text as RichText

from torchgauge.reports.cells import cell_text, key_columns, printable, traceback_lines
from torchgauge.reports.document import Document, Findings, Heading, Listing, Marked, Table, Text

_TONES = {"good": "green", "bad": "red", "warn": "yellow", "muted": "dim"}
_SEVERITIES = {"info": "cyan", "warning": "yellow", "error": "bold red"}
_SHORT_TEXT, _NARROWEST_TEXT = 24, 16


def render(document: Document) -> RenderableType:
    parts: list[RenderableType] = [_text(document.title, "bold")]
    if document.context:
        parts.append(_text(document.context, "dim"))
    if document.summary:
        parts += ["", *(_text(sentence, "bold") for sentence in document.summary)]
        if document.failed:
            parts[-len(document.summary)] = _text(document.summary[0], "bold red")
    for block in document.blocks:
        if isinstance(block, Heading):
            parts += ["", _text(block.text, "bold underline")]
        elif isinstance(block, Text):
            parts += ["", _text(block.text)]
        elif isinstance(block, Listing):
            parts += ["", _text(block.title, "bold"), "", _Unwrapped(block.text)]
        elif isinstance(block, Table) and block.rows:
            parts += ["", _FittedTable(block)]
        elif isinstance(block, Findings) and block.items:
            parts += ["", *_findings(block)]
    return _Trimmed(Group(*parts))


def plain(document: Document, width: int = 120) -> str:
    """What a terminal would show, without colours."""
    out = io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(render(document), crop=False)
    return out.getvalue().removesuffix("\n")


def _text(text: str, style: str = "") -> RichText:
    return RichText(printable(text), style=style)


class _Trimmed:
    """Lines without the spaces that pad them, which would wrap in a narrower window or a log."""

    def __init__(self, inner: RenderableType) -> None:
        self.inner = inner

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in Segment.split_lines(console.render(self.inner, options)):
            while line and not line[-1].text.strip():
                line.pop()
            if line:
                yield from (*line[:-1], line[-1]._replace(text=line[-1].text.rstrip()))
            yield Segment.line()


class _Unwrapped:
    """Lines that the terminal folds by itself, so that a copy of them is whole."""

    def __init__(self, text: str) -> None:
        self.lines = list(map(printable, text.splitlines()))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            yield from (Segment(line), Segment.line())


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
        self.widths = [self._measure(index) for index in range(len(table.columns))]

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

    def _measure(self, index: int) -> int:
        words = printable(self.table.columns[index].title).split()
        return max([1, *map(cell_len, words), *(row[index].cell_len for row in self.cells)])

    def _least(self, index: int) -> int:
        if self.table.columns[index].unit != "text" or self.widths[index] <= _SHORT_TEXT:
            return self.widths[index]
        return _NARROWEST_TEXT if index else _SHORT_TEXT

    def _panes(self, width: int) -> list[list[int]]:
        def fit(indices: list[int]) -> bool:
            return sum(self._least(each) + 2 for each in indices) - 2 <= width

        others = range(1, len(self.widths))
        # Each part of the table repeats the columns that tell the rows apart.
        keys = list(range(key_columns(self.table, [[cell.plain for cell in row] for row in self.cells])))
        while keys[1:] and not all(fit([*keys, index]) for index in others[len(keys) - 1 :]):
            keys.pop()
        panes = [[*keys]]
        for index in others[len(keys) - 1 :]:
            if len(panes[-1]) > len(keys) and not fit([*panes[-1], index]):
                panes.append([*keys])
            panes[-1].append(index)
        return panes

    def _pane(self, indices: list[int], width: int) -> RichTable:
        widths = {index: self.widths[index] for index in indices}
        room = width - 2 * (len(indices) - 1)
        while (excess := sum(widths.values()) - room) > 0:
            widest = max(indices, key=lambda index: widths[index] - self._least(index))
            if not (slack := widths[widest] - self._least(widest)):
                break
            widths[widest] -= min(excess, max(1, slack // 8))
        titles = {index: _text(self.table.columns[index].title) for index in indices}
        # Spare room goes to the titles: first to put each on two lines, then on one.
        for lines in (2, 1):
            for index, title in titles.items():
                wanted = title.cell_len if lines == 1 else _halved(title.plain)
                if sum(widths.values()) + wanted - widths[index] <= room:
                    widths[index] = max(widths[index], wanted)
        pane = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, title in titles.items():
            side: JustifyMethod = "left" if self.table.columns[index].unit == "text" else "right"
            pane.add_column(title, justify=side, overflow="fold", width=widths[index])
        for row in self.cells:
            pane.add_row(*(row[index] for index in indices))
        return pane


def _halved(title: str) -> int:
    """The least width in which a title takes two lines."""
    breaks = [at for at, letter in enumerate(title) if letter == " "]
    return min((max(cell_len(title[:at]), cell_len(title[at + 1 :])) for at in breaks), default=0)


def _findings(block: Findings) -> Iterator[RenderableType]:
    for subject, finding in block.items:
        lead = RichText(f"{finding.severity}: ", _SEVERITIES[finding.severity])
        yield RichText.assemble(
            lead, _text(f"{subject}: " if subject else "", "bold"), _text(finding.message)
        )
        for line in filter(None, [*traceback_lines(finding), finding.advice]):
            yield Padding(_text(line, "dim"), (0, 0, 0, 2), expand=False)
