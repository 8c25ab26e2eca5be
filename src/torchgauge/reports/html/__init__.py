"""A document as one HTML file that opens offline."""

import base64
import hashlib
from collections import Counter
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from markupsafe import Markup

from torchgauge import __version__
from torchgauge.reports.document import Block, Chart, Document, Findings, Heading, shown_blocks
from torchgauge.reports.html.drawing import Palette
from torchgauge.reports.html.figures import figure
from torchgauge.reports.html.templates import FOLDER, template


def render(document: Document) -> str:
    groups = _groups(shown_blocks(document))
    figures = [each for kind, group in groups if kind == "charts" for each in group]
    scripts = [_plotly(), _read("charts.js")] if figures else []
    # Tables come first, so that they work while the browser still reads plotly.
    scripts.insert(0, _read("tables.js"))
    findings = [each for block in document.blocks if isinstance(block, Findings) for _, each in block.items]
    return template("page.html").render(
        document=document,
        groups=groups,
        headings=[block for block in document.blocks if isinstance(block, Heading)],
        tables=sum(kind == "table" for kind, _ in groups),
        severities=Counter(each.severity for each in findings),
        figures=_script_data([each.plot for each in figures]),
        style=Markup(_read("page.css")),
        scripts=[Markup(script) for script in scripts],
        hashes=" ".join(f"'sha256-{_digest(script)}'" for script in scripts),
        version=__version__,
    )


def _groups(blocks: list[Block]) -> list[tuple[str, Any]]:
    """Each block under the name of its kind. Charts in a row make one group, to stand side by side."""
    palette = Palette()
    groups: list[tuple[str, Any]] = []
    for charts, run in groupby(blocks, lambda block: isinstance(block, Chart)):
        if not charts:
            groups += [(type(block).__name__.lower(), block) for block in run]
        elif drawn := [
            found for chart in run if isinstance(chart, Chart) and (found := figure(chart, palette))
        ]:
            groups.append(("charts", drawn))
    return groups


def _script_data(value: object) -> Markup:
    """JSON that cannot end the script element that holds it."""
    return Markup(msgspec.json.encode(value).decode().replace("<", "\\u003c"))


def _read(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """plotly.js from the Python package, which need not be imported for that."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("charts need plotly: pip install plotly", name="plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
