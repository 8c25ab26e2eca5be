"""`torchgauge diff`."""

from pathlib import Path

import click

from torchgauge.cli.output import Outputs, output_options
from torchgauge.cli.trace import limit_option, step_option
from torchgauge.reports.document import View


@click.command()
@click.argument("before")
@click.argument("after")
@click.option("--fail-above", type=float, metavar="PERCENT", help="Exit with 1 if AFTER is slower by more.")
@limit_option
@step_option
@output_options
def diff(
    outputs: Outputs, before: str, after: str, fail_above: float | None, limit: int, step: str | None
) -> None:
    """Compare two traces, or two results saved by `bench --json`.

    Traces are compared per step, and the change is split into causes that add up. Saved results are
    compared case by case, allowing for the machine's drift between the runs.
    """
    from torchgauge.api import diff as api
    from torchgauge.api.trace import files_in

    outputs.protect(str(file) for path in (before, after) for file in files_in(Path(path)))
    record = api.diff(before, after, fail_above=fail_above, step=step)
    outputs.emit(record, View(limit or None))
    if not record.passed:
        raise click.exceptions.Exit(1)
