"""Progress and logs, on standard error."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from torchgauge.reports.cells import printable


class _Lines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(Text(printable(record.getMessage()), "dim"), soft_wrap=True)


@contextmanager
def show_progress(verbose: bool = False) -> Iterator[Callable[[str, float], None]]:
    """Yield the `progress(what, share_done)` callback that the Python API takes.

    A terminal gets a bar, and a log file a line whenever `what` changes. The bar is drawn only inside
    the callback, never by a thread, which would compete with the code being timed.
    """
    console = Console(stderr=True, highlight=False)
    logger, handler = logging.getLogger("torchgauge"), _Lines(console)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=60))
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), label)
    live = console.is_terminal
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task("starting", total=1.0)

    def progress(what: str, done: float) -> None:
        what = printable(what)
        if not live and what != bar.tasks[0].description:
            console.print(Text(f"[{done:4.0%}] {what}"), soft_wrap=True)
        bar.update(task, description=what, completed=done, refresh=live)

    try:
        if live:
            bar.start()
        yield progress
    finally:
        if live:
            bar.stop()
        logger.removeHandler(handler)
