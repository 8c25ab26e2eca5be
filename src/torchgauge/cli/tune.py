"""`torchgauge tune`"""

import sys
from typing import Any

import click

from torchgauge.cli.options import declared, target_options, verbose_option
from torchgauge.cli.output import Outputs, output_options
from torchgauge.records.options import About


@click.command()
@target_options
@declared(
    "rtol",
    "atol",
    "seed",
    device=About("cpu or cuda to measure here, or a GPU from `torchgauge devices` to estimate for."),
)
@click.option(
    "--time", default=300.0, show_default=True, metavar="S", help="Seconds in all, compilation included."
)
@click.option(
    "--memory", metavar="BYTES", help="Plan checkpoints so that the peak fits in this, such as 24GiB."
)
@click.option("--exact", is_flag=True, help="Leave out whatever lowers precision.")
@verbose_option
@output_options
def tune(target: str, outputs: Outputs, strict: bool, verbose: bool, **options: Any) -> None:
    """Find the fastest way to run a step that still gives its answer, and print the lines to paste.

    TARGET is file.py, file.py::name, a dotted module, or a study (see `torchgauge studies`).
    """
    from torchgauge.api.tune import tune

    outputs.protect([target.partition("::")[0], options["device"]])
    with outputs.sweeping(verbose) as hooks:
        record = tune(target, **hooks, **options)
    if not record.complete:
        raise KeyboardInterrupt
    sys.exit(0 if record.passed(strict) else 1)
