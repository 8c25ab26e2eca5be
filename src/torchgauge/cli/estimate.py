"""`torchgauge estimate`."""

from typing import Any

import click

from torchgauge.cli.options import target_options
from torchgauge.cli.output import Outputs, output_options
from torchgauge.errors import InputError
from torchgauge.estimates.demand import USUAL_MARGIN
from torchgauge.reports.document import View


def _prices(given: tuple[str, ...]) -> dict[str, float]:
    prices = {}
    for each in (part for text in given for part in text.split(",")):
        name, _, amount = each.rpartition("=")
        try:
            prices[name.strip()] = float(amount if name.strip() else "")
        except ValueError:
            raise InputError(f"--price takes DEVICE=PER_GPU_HOUR, as in h100-sxm=2.5, not {each!r}") from None
    return prices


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
@click.option(
    "--margin",
    type=float,
    default=USUAL_MARGIN,
    show_default=True,
    metavar="SHARE",
    help="The share of each device's memory that --fit leaves free.",
)
@click.option("--expandable-segments", is_flag=True, help="Take torch's allocator to have this setting.")
@click.option(
    "--host-speed",
    metavar="FACTOR|NAME",
    help="The speed of the GPU's host: 1 is a recent Xeon server, and 0.5 takes twice as long. "
    "Also cpu for this machine, or a calibration.",
)
@click.option("--items", type=float, metavar="N", help="Give the hours that this many items take.")
@click.option(
    "--price",
    multiple=True,
    metavar="DEVICE=PER_GPU_HOUR",
    callback=lambda _context, _option, given: _prices(given),
    help="With --items, give the cost on this device. May be repeated.",
)
@click.option("--ranks", metavar="N[,N...]", help="Run the code as rank 0 of N GPUs, as torchrun would.")
@click.option("--per-node", type=int, metavar="K", help="The GPUs in a node.  [default: 8]")
@click.option(
    "--network", type=float, metavar="GBPS", help="Gigabits a second per node.  [default: usual for the GPU]"
)
@click.option(
    "--parallel", type=click.Choice(["ddp", "fsdp"]), help="With --ranks, apply this to code for one GPU."
)
@click.option("--check", is_flag=True, help="Also run the step, and print the error.")
@click.option(
    "--depth", type=click.IntRange(1), default=4, show_default=True, help="Levels of the module tree."
)
@click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, help="Operators and tensors to list."
)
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
