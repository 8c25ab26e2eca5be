"""`torchgauge trace`."""

import os
from pathlib import Path

import click

from torchgauge.cli.output import Outputs, output_options
from torchgauge.errors import InputError
from torchgauge.reports.document import View

limit_option = click.option(
    "--limit",
    type=click.IntRange(0),
    default=15,
    show_default=True,
    metavar="N",
    help="Rows to print in each table; 0 prints all. Saved tables are always whole.",
)
depth_option = click.option(
    "--depth",
    type=click.IntRange(0),
    default=4,
    show_default=True,
    metavar="N",
    help="Levels of modules to print; 0 is all.",
)
step_option = click.option(
    "--step", metavar="NAME", help="Take as steps the annotations whose names start with this."
)


@click.command()
@click.argument("traces", nargs=-1, required=True, metavar="TRACE...")
@click.option("--by-shape", is_flag=True, help="Also list operators by input shape.")
@click.option(
    "--sort",
    type=click.Choice(["self", "total", "device", "calls", "name"]),
    help="Order of operators and kernels.  [default: device time if there is any, else self time]",
)
@limit_option
@depth_option
@step_option
@click.option(
    "--repair", metavar="OUT", help="Write the trace again as valid JSON (gzipped if OUT ends in .gz)."
)
@output_options
def trace(
    outputs: Outputs,
    traces: tuple[str, ...],
    by_shape: bool,
    sort: str | None,
    limit: int,
    depth: int,
    step: str | None,
    repair: str | None,
) -> None:
    """Read PyTorch profiler traces, and say where the time goes and what is wrong.

    TRACE is a JSON file, gzipped or not, or a folder with a file for each rank.
    """
    from torchgauge.api import trace as api

    outputs.protect(traces)
    if repair and os.path.realpath(repair) in map(os.path.realpath, outputs.paths.values()):
        raise InputError("--repair and another output go to the same place; give each its own path")
    record = api.trace(*traces, by_shape=by_shape, step=step, repair=repair)
    read = {Path(result.file).name for result in record.results}
    outputs.protect(str(file) for path in traces for file in api.files_in(Path(path)) if file.name in read)
    outputs.emit(record, View(limit or None, depth or None, sort))
    if repair:
        click.echo(f"wrote {click.format_filename(repair)}", err=True)
