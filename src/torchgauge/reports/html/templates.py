"""The templates beside this file, and the functions that they call."""

from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from torchgauge.reports.cells import clip, printable, traceback_lines
from torchgauge.reports.html.labels import shortened
from torchgauge.reports.html.tables import row_name_columns, shown_rows

FOLDER = Path(__file__).parent


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        clip=clip,
        shortened=shortened,
        rows=shown_rows,
        row_name_columns=row_name_columns,
        traceback=traceback_lines,
    )
    return environment


def _visible(value: object) -> object:
    """Every string that a template prints has its control codes spelled out, before it is escaped."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
