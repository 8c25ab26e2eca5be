"""`torchgauge report`."""

import sys

import click

from torchgauge.cli.output import Outputs, output_options
from torchgauge.cli.trace import depth_option, limit_option
from torchgauge.reports.document import View


@click.command()
@click.argument("result", metavar="RESULT.json")
@limit_option
@depth_option
@output_options
def report(outputs: Outputs, result: str, limit: int, depth: int) -> None:
    """Show a result that any command saved with --json, or write it in another format.

    Nothing is measured again, and the exit status does not depend on the result's own checks.
    RESULT.json may be - for standard input.
    """
    from torchgauge.api.report import blaming_damage
    from torchgauge.records.files import load, parse

    if result == "-":
        result = "standard input"
        record = parse(sys.stdin.buffer.read(), result)
    else:
        outputs.protect([result])
        record = load(result)
    with blaming_damage(result, record):
        outputs.emit(record, View(limit or None, depth or None))
