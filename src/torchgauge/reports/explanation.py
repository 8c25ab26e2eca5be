"""The blocks that show an explanation."""

from torchgauge.records.base import Explanation
from torchgauge.reports.blocks import without_empty_columns
from torchgauge.reports.document import Block, Cell, Column, Marked, Table, View, Waterfall

_CHART_CAUSES = 10


def blocks(explanation: Explanation, view: View, title: str = "Causes") -> list[Block]:
    """A chart and a table. Causes past the limit are summed, so that both still add up."""
    if not (causes := explanation.causes):
        return []
    shown = causes[: view.limit]
    rows: list[list[Cell]] = [
        [cause.name, cause.kind, cause.delta_us, noise_cell(cause.beyond_noise), cause.detail]
        for cause in shown
    ]
    if rest := causes[len(shown) :]:
        rows.append([f"{len(rest):,} smaller causes", None, sum(c.delta_us for c in rest), None, None])
    rows.append(["total", None, explanation.delta_us, None, None])
    columns = [
        Column("Cause"),
        Column("Kind"),
        Column("Change", "delta_us"),
        Column("Noise"),
        Column("Detail"),
    ]
    steps = [(cause.name, cause.delta_us) for cause in causes[:_CHART_CAUSES]]
    if rest := causes[_CHART_CAUSES:]:
        steps.append(("smaller causes", sum(cause.delta_us for cause in rest)))
    return [Waterfall(title, "delta_us", steps), without_empty_columns(Table(title, columns, rows, totals=1))]


def noise_cell(beyond_noise: bool | None) -> Cell:
    """Say on which side of the noise a difference lies, if that is known."""
    if beyond_noise is None:
        return None
    return "beyond" if beyond_noise else Marked("within", "muted")
