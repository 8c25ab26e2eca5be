"""`torchgauge estimate`."""

from typing import Any

import click

from torchgauge.cli.options import target_options
from torchgauge.cli.output import Outputs, output_options
from torchgauge.reports.document import View


@click.command()
@target_options
@click.option(
    "--device",
    multiple=True,
    default=["cpu"],
    show_default=True,
    metavar="NAME[,NAME...]",
    help="cpu or cuda for this machine, names from `torchgauge devices`, or device files.",
)
@click.option(
    "--method",
    type=click.Choice(["model", "operators"]),
    default="model",
    show_default=True,
    help="Price operators by formula, or time each distinct one on this machine.",
)
@click.option("--fit", metavar="AXIS", help="Find the largest value of this axis that fits each device.")
@click.option("--check", is_flag=True, help="Also run the step, and print the error.")
@click.option(
    "--depth", type=click.IntRange(1), default=4, show_default=True, help="Levels of the module tree."
)
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="Operators to list.")
@output_options
def estimate(
    outputs: Outputs, target: str, device: tuple[str, ...], depth: int, top: int, strict: bool, **options: Any
) -> None:
    """Estimate the time and memory of TARGET's step without running it.

    TARGET is file.py, file.py::name, a dotted module, or a built-in study.
    """
    from torchgauge.api.estimate import estimate as run

    names = ",".join(device)
    outputs.protect([target.partition("::")[0], *names.split(",")])
    with outputs.sweeping(view=View(limit=top, depth=depth)) as hooks:
        record = run(target, device=names, **hooks, **options)
    statuses = {result.status for result in record.results}
    if "ok" not in statuses or (strict and "failed" in statuses):
        raise SystemExit(1)
