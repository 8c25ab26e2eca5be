"""`torchgauge profile`"""

import sys
from typing import Any

import click

from torchgauge.cli.options import target_options
from torchgauge.cli.output import Outputs, output_options
from torchgauge.cli.progress import show_progress
from torchgauge.reports.document import View


@click.command()
@target_options
@click.option("--device", default="cpu", show_default=True, help="Where to run: cpu, cuda, cuda:1, mps, xpu.")
@click.option("--traces", metavar="DIR", help="Keep a Chrome trace per case in this folder.")
@click.option("--overhead", is_flag=True, help="Also measure what each profiler option costs.")
@click.option(
    "--shapes/--no-shapes", default=True, show_default=True, help="Record shapes, for FLOPs and bytes."
)
@click.option("--stacks", is_flag=True, help="Record Python frames, for operator time per function.")
@click.option("--memory", is_flag=True, help="Record allocations.")
@click.option("--limits", metavar="DEVICE", help="Hold rates against this device.  [default: this machine]")
@click.option("--steps", type=int, metavar="N", help="Marked steps per capture.  [default: by the budget]")
@click.option("--rounds", type=int, metavar="N", help="Captures per case.  [default: 5; 3 for a slow step]")
@click.option("--budget", type=float, metavar="S", help="Seconds of timing per case.  [default: up to 1]")
@click.option("--warmup", type=float, metavar="S", help="Warm every process up for at least this long.")
@click.option(
    "--alternate", is_flag=True, help="Keep one process in memory at a time.  [default: if need be]"
)
@click.option("--seed", default=0, show_default=True, help="Seed for torch, random and NumPy.")
@click.option(
    "--limit", type=click.IntRange(0), default=8, show_default=True, metavar="N",
    help="Rows to print in each table; 0 prints all. Saved tables are always whole.",
)  # fmt: skip
@click.option(
    "--depth", type=click.IntRange(0), default=4, show_default=True, metavar="N",
    help="Levels of modules to print; 0 is all.",
)  # fmt: skip
@click.option("--verbose", is_flag=True, help="Show all that the workload prints.")
@output_options
def profile(
    target: str, outputs: Outputs, strict: bool, verbose: bool, limit: int, depth: int, **options: Any
) -> None:
    """Say why one variant of a workload is slower than another, by operator and by module.

    TARGET is file.py, file.py::name, a dotted module, or a study (see `torchgauge studies`).
    """
    from torchgauge.api.profile import profile

    outputs.protect([target.partition("::")[0]])
    with show_progress(verbose) as progress:
        record = profile(target, save=outputs.json_file, progress=progress, **options)
    outputs.emit(record, View(limit or None, depth or None))
    sys.exit(0 if record.passed(strict) else 1)
