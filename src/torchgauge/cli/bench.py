"""`torchgauge bench`"""

import sys
from typing import Any

import click

from torchgauge.cli.options import target_options
from torchgauge.cli.output import Outputs, output_options
from torchgauge.cli.progress import show_progress
from torchgauge.errors import InputError
from torchgauge.records.base import Record


@click.command()
@target_options
@click.argument("saved", required=False)
@click.option("--device", default="cpu", show_default=True, help="Where to run: cpu, cuda, cuda:1, mps, xpu.")
@click.option("--budget", type=float, metavar="S", help="Seconds of timing per case.  [default: 1.3]")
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
@click.option("--fresh-allocator", is_flag=True, help="Leave malloc as a new process has it.")
@click.option("--seed", default=0, show_default=True, help="Seed for torch, random and NumPy.")
@click.option("--resume", is_flag=True, help="Keep the points already in SAVED, or in the --json file.")
@click.option("--cluster", metavar="ADDRESS", help="Send points to this Dask scheduler.")
@click.option(
    "--worker-wait",
    default=30.0,
    show_default=True,
    metavar="S",
    help="Give up when the cluster has lost its last usable worker for this long.",
)
@click.option("--verbose", is_flag=True, help="Show all that the workload prints.")
@output_options
def bench(
    target: str,
    saved: str | None,
    outputs: Outputs,
    resume: bool,
    strict: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Find which variant of a workload is fastest, and check that all give the same answer.

    TARGET is file.py, file.py::name, a dotted module, or a study (see `torchgauge studies`).
    """
    from torchgauge.api.bench import bench

    if saved is not None and not resume:
        raise InputError(f"bench takes one target, and got {saved!r} too; list values as --set axis=1,2")
    outputs.protect([target.partition("::")[0]])
    so_far: list[Record] = []

    def keep(record: Record) -> None:
        so_far[:] = [record]
        outputs.update_csv(record)

    try:
        with show_progress(verbose) as progress:
            options |= {"save": outputs.json_file, "resume": saved or resume}
            record = bench(target, progress=progress, on_point=keep, **options)
    finally:  # an interrupt, or bad input at a later point, still shows what was measured
        for last in so_far:
            outputs.emit(last)
    sys.exit(0 if record.passed(strict) else 1)
