"""How a record shows itself at the prompt and in a notebook."""

from torchgauge.records.base import Record
from torchgauge.reports import to_document
from torchgauge.reports.cells import clip, printable

_MOST_SENTENCES, _LONGEST_SENTENCE = 4, 300


def brief(record: Record) -> str:
    """The title and the conclusion."""
    name = type(record).__name__
    try:
        document = to_document(record)
    except Exception:
        # Debuggers and test runners call `repr` on records that are only half filled in.
        return f"<{name}>"
    lines = [f"{name}: {document.title}", *document.summary[:_MOST_SENTENCES]]
    if hidden := len(document.summary[_MOST_SENTENCES:]):
        lines.append(f"... and {hidden} more; print the record to see all")
    return "<" + "\n ".join(map(_clipped, lines)) + ">"


def _clipped(line: str) -> str:
    """A claim must not outlive its caveat, so a sentence that has one stays whole."""
    return printable(line) if "unconfirmed" in line else clip(printable(line), _LONGEST_SENTENCE)


def plain(record: Record) -> str:
    from torchgauge.reports import terminal

    return terminal.plain(to_document(record))


def fragment(record: Record) -> str:
    from torchgauge.reports.html import notebook

    return notebook.render(to_document(record))
