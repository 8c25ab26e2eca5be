"""The output options that every command shares, and the writing of a record to them."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import click
from rich.console import Console

from torchgauge.cli.progress import show_progress
from torchgauge.errors import InputError
from torchgauge.records.atomic import check_writable, write_atomically
from torchgauge.records.base import Record
from torchgauge.reports import encode, terminal, to_document
from torchgauge.reports.document import View

_FORMATS = {
    "json": "Save the whole record as JSON.",
    "csv": "Save the main table as CSV.",
    "html": "Save a report that opens offline.",
    "markdown": "Save a summary for a pull request.",
}
_PIPE_WIDTH = 140


@dataclass(frozen=True)
class Outputs:
    """Format -> path, where `-` is standard output."""

    paths: dict[str, str]

    @contextmanager
    def sweeping(self, verbose: bool = False, view: View | None = None) -> Iterator[dict[str, Any]]:
        """The arguments that make a sweep show its progress and save as it goes.

        The record is emitted on leaving, so an interrupt, or bad input at a later point, loses nothing.
        """
        so_far: list[Record] = []

        def keep(record: Record) -> None:
            so_far[:] = [record]
            if path := self._rewritable("csv"):
                write_atomically(path, encode(record, "csv"))

        try:
            with show_progress(verbose) as progress:
                yield {"save": self._rewritable("json"), "progress": progress, "on_point": keep}
        finally:
            for last in so_far:
                self.emit(last, view)

    def _rewritable(self, name: str) -> str | None:
        """A pipe cannot be rewritten, so it gets only the final record."""
        path = self.paths.get(name, "-")
        return None if path == "-" or (os.path.exists(path) and not os.path.isfile(path)) else path

    def protect(self, inputs: Iterable[str]) -> None:
        """Refuse to write over a file that the command reads."""
        read = {os.path.realpath(path) for path in inputs}
        for name, path in self.paths.items():
            if path != "-" and os.path.realpath(path) in read:
                raise InputError(f"--{name} {path} would overwrite an input; choose another path")

    def emit(self, record: Record, view: View | None = None) -> None:
        """Write every file, and print the record unless a format has taken standard output."""
        # The stack runs last to first, and goes on after a failure: one full disk loses nothing else.
        with ExitStack() as tasks:
            if "-" not in self.paths.values():
                tasks.callback(
                    lambda: console().print(terminal.render(to_document(record, view)), crop=False)
                )
            for name, path in reversed(self.paths.items()):
                tasks.callback(_write, record, name, path, view)


def _write(record: Record, form: str, path: str, view: View | None) -> None:
    data = encode(record, form, view)
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    else:
        write_atomically(path, data)


def console() -> Console:
    """Standard output. With no terminal to fit, tables get a comfortable width."""
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")
    fitted = sys.stdout.isatty() or "COLUMNS" in os.environ
    return Console(width=None if fitted else _PIPE_WIDTH, highlight=False)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option per format, check the paths before any work, and pass them on as `outputs`."""

    @functools.wraps(command)
    def with_outputs(**options: Any) -> None:
        paths = {name: path for name in _FORMATS if (path := options.pop(f"{name}_path")) is not None}
        places = [path if path == "-" else os.path.realpath(path) for path in paths.values()]
        if len(set(places)) < len(places):
            raise InputError("two formats go to the same place; give each its own path")
        for path in paths.values():
            if path != "-":
                check_writable(path)
        command(outputs=Outputs(paths), **options)

    for name, summary in reversed(_FORMATS.items()):
        text = f"{summary} - is standard output."
        click.option(f"--{name}", f"{name}_path", metavar="PATH", help=text)(with_outputs)
    return with_outputs
