"""`torchgauge bench`"""

import sys
from typing import Any

import click

from torchgauge.cli.options import declared, running_options, target_options, verbose_option
from torchgauge.cli.output import Outputs, output_options
from torchgauge.errors import InputError
from torchgauge.records.options import DECLARED


@click.command()
@target_options
@running_options
@declared(*(name for name in DECLARED if name not in ("preset", "threads")))
@click.option(
    "--resume",
    is_flag=True,
    help="Keep the points already in the file named after TARGET, or in the --json file.",
)
@click.option("--cluster", metavar="ADDRESS", help="Send points to this Dask scheduler.")
@click.option(
    "--worker-wait",
    default=30.0,
    show_default=True,
    metavar="S",
    help="Give up when the cluster has lost its last usable worker for this long.",
)
@verbose_option
@output_options
def bench(
    target: str,
    outputs: Outputs,
    resume: bool,
    strict: bool,
    verbose: bool,
    saved: tuple[str, ...] = (),
    **options: Any,
) -> None:
    """Find which variant of a workload is fastest, and check that all give the same answer.

    TARGET is file.py, file.py::name, a dotted module, or a study (see `torchgauge studies`).
    """
    from torchgauge.api.bench import bench

    if extra := saved[resume:]:
        raise InputError(
            f"bench takes one target, and got {extra[0]!r} too; list values as --set axis=1,2, "
            "or add --script to run a script with arguments"
        )
    outputs.protect([target.partition("::")[0]])
    with outputs.sweeping(verbose) as hooks:
        record = bench(target, resume=saved[0] if saved else resume, **hooks, **options)
    sys.exit(0 if record.passed(strict) else 1)
