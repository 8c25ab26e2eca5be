"""`torchgauge devices` and `torchgauge calibrate`."""

import click

from torchgauge.cli.output import Outputs, output_options
from torchgauge.cli.progress import show_progress


@click.command()
@click.argument("names", nargs=-1)
@output_options
def devices(outputs: Outputs, names: tuple[str, ...]) -> None:
    """List the devices that `estimate` knows, or those in NAMES, with the evidence behind each."""
    from torchgauge.api import devices as api

    outputs.protect(names)
    outputs.emit(api.devices(*names))


@click.command()
@click.option("--device", default="cpu", show_default=True, help="cpu, or a CUDA device.")
@click.option("--threads", type=int, metavar="N", help="CPU threads.  [default: torch's own choice]")
@click.option("--name", help="Save under this name, to use on other machines.")
@output_options
def calibrate(outputs: Outputs, device: str, threads: int | None, name: str | None) -> None:
    """Measure this machine's CPU or GPU in about a minute, and save it as a device for `estimate`."""
    from torchgauge.api import devices as api

    with show_progress() as progress:
        record = api.calibrate(device, threads=threads, name=name, progress=progress)
    outputs.emit(record)
