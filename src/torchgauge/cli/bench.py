"""`torchgauge bench`"""

import sys
from typing import Any

import click

from torchgauge.cli.options import target_options
from torchgauge.cli.output import Outputs, output_options
from torchgauge.cli.progress import show_progress


@click.command()
@target_options
@click.option("--device", default="cpu", show_default=True, help="Where to run: cpu, cuda, cuda:1, mps, xpu.")
@click.option("--budget", type=float, metavar="S", help="Seconds of timing per case.  [default: about 2]")
@click.option("--rounds", type=int, metavar="N", help="Processes per case.  [default: 10; fewer if costly]")
@click.option("--warmup", type=float, metavar="S", help="Warm every process up for at least this long.")
@click.option(
    "--max-warmup", default=5.0, show_default=True, metavar="S", help="Stop waiting for steady times."
)
@click.option(
    "--margin", default=2.0, show_default=True, metavar="PERCENT", help="What counts as the same speed."
)
@click.option(
    "--rtol", type=float, help="Error allowed, as a share of an output's scale.  [default: by dtype]"
)
@click.option("--atol", type=float, help="Absolute error allowed on top of that.")
@click.option("--cold", is_flag=True, help="Flush the device's cache before every call.")
@click.option(
    "--alternate", is_flag=True, help="Keep one variant in memory at a time.  [default: if need be]"
)
@click.option("--seed", default=0, show_default=True, help="Seed for torch, random and NumPy.")
@click.option("--verbose", is_flag=True, help="Show all that the workload prints.")
@output_options
def bench(target: str, outputs: Outputs, strict: bool, verbose: bool, **options: Any) -> None:
    """Find which variant of a workload is fastest, and check that all give the same answer.

    TARGET is file.py, file.py::name, a dotted module, or a study (see `torchgauge studies`).
    """
    from torchgauge.api.bench import bench

    outputs.protect([target.partition("::")[0]])
    with show_progress(verbose) as progress:
        record = bench(target, save=outputs.json_file, progress=progress, **options)
    outputs.emit(record)
    sys.exit(0 if record.passed(strict) else 1)
