"""Record -> Document -> terminal, HTML or Markdown.

Each kind of record has one module with a `document(record, view)` function, and each format has one
with a `render(document)`, so a new kind or format is one file.
"""

from importlib import import_module

import msgspec

from torchgauge.records.base import Record
from torchgauge.records.findings import Finding
from torchgauge.reports import spreadsheet
from torchgauge.reports.document import Document, Findings, Range, View

# kind -> module in this package
_MODULES = {
    "bench": "bench",
    "profile": "profile",
    "trace": "trace",
    "diff": "diff",
    "estimate": "estimate",
    "tune": "tune",
    "devices": "devices",
    "calibrate": "devices",
}


def to_document(record: Record, view: View | None = None) -> Document:
    module = import_module(f"torchgauge.reports.{_MODULES[record.kind]}")
    document: Document = module.document(record, view or View())
    if not record.complete:
        document.summary.insert(0, "The run is not complete: some points are missing.")
    for block in document.blocks:
        if isinstance(block, Findings):
            block.items = [(subject, _readable(finding)) for subject, finding in block.items]
    return document


def _readable(finding: Finding) -> Finding:
    """A saved finding may quote an interval that the tables give as "too few rounds"."""
    match finding.code, finding.evidence:
        case "noisy", {"low": float(low), "high": float(high)} if Range(low, low, high).too_wide:
            message = "There were too few rounds to decide, for a machine this noisy."
            return msgspec.structs.replace(finding, message=message)
    return finding


def encode(record: Record, form: str, view: View | None = None) -> bytes:
    """The record as a file of the form `json`, `csv`, `html` or `markdown`."""
    if form == "json":
        return record.to_json()
    if form == "csv":
        return spreadsheet.render(record.rows()).encode()
    view = view or View()
    document = to_document(record, view.whole() if form == "html" else view)
    return import_module(f"torchgauge.reports.{form}").render(document).encode()
