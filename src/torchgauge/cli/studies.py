"""`torchgauge studies`"""

import click

from torchgauge.cli.output import console
from torchgauge.reports import terminal
from torchgauge.reports.document import Column, Document, Table
from torchgauge.workloads import sources


@click.command()
def studies() -> None:
    """List the built-in workloads. Give a name to bench, profile or estimate in place of a file."""
    table = Table(
        "",
        [Column("Study"), Column("Question")],
        [[name, summary] for name, summary in sources.studies().items()],
        note="Run one with `torchgauge bench NAME`; `--preset full` gives the sizes for a GPU.",
    )
    console().print(terminal.render(Document("Built-in studies", [], [table])))
