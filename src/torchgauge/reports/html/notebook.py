"""A document as a fragment for a notebook cell: small, with no script and no style sheet."""

from torchgauge.reports.document import Chart, Document, abridged
from torchgauge.reports.html.templates import template

_MOST_ROWS, _ROW_BUDGET = 20, 120


def render(document: Document) -> str:
    blocks, left_out = abridged(document, _MOST_ROWS, _ROW_BUDGET)
    return template("notebook.html").render(
        document=document,
        blocks=[(type(block).__name__.lower(), block) for block in blocks],
        left_out=left_out,
        charts=any(isinstance(block, Chart) for block in document.blocks),
    )
