"""`torchgauge profile`"""

import sys
from typing import Any

import click

from torchgauge.cli.options import declared, running_options, target_options, verbose_option
from torchgauge.cli.output import Outputs, output_options
from torchgauge.records.options import About
from torchgauge.reports.document import View
from torchgauge.workers import torchrun


@click.command()
@target_options
@running_options
@click.option("--traces", metavar="DIR", help="Keep a Chrome trace per case in this folder.")
@click.option("--overhead", is_flag=True, help="Also measure what each profiler option costs.")
@click.option(
    "--shapes/--no-shapes", default=True, show_default=True, help="Record shapes, for FLOPs and bytes."
)
@click.option("--stacks", is_flag=True, help="Record Python frames, for operator time per function.")
@click.option("--memory", is_flag=True, help="Record allocations.")
@click.option("--limits", metavar="DEVICE", help="Hold rates against this device.  [default: this machine]")
@click.option("--steps", type=int, metavar="N", help="Marked steps per capture.  [default: by the budget]")
@declared(
    "device", "warmup", "alternate", "seed",
    rounds=About("Captures per case.", "N", "5; 3 for a slow step"),
    budget=About("Seconds of timing per case.", "S", "up to 1"),
)  # fmt: skip
@click.option(
    "--limit", type=click.IntRange(0), default=8, show_default=True, metavar="N",
    help="Rows to print in each table; 0 prints all. Saved tables are always whole.",
)  # fmt: skip
@click.option(
    "--depth", type=click.IntRange(0), default=4, show_default=True, metavar="N",
    help="Levels of modules to print; 0 is all.",
)  # fmt: skip
@verbose_option
@output_options
def profile(
    target: str, outputs: Outputs, strict: bool, verbose: bool, limit: int, depth: int, **options: Any
) -> None:
    """Say why one variant of a workload is slower than another, by operator and by module.

    TARGET is file.py, file.py::name, a dotted module, or a study (see `torchgauge studies`).
    """
    from torchgauge.api.profile import profile

    outputs.protect([target.partition("::")[0]])
    if (place := torchrun.place()) and place.rank:  # the first rank reports for all
        profile(target, **options)
        return
    with outputs.sweeping(verbose, View(limit or None, depth or None)) as hooks:
        record = profile(target, **hooks, **options)
    sys.exit(0 if record.passed(strict) else 1)
