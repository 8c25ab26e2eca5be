"""The rows and blocks that trace, profile and estimate share."""

import random
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.records.profile import ProfiledKernel
from torchgauge.records.rows import KernelRow, module_totals, per_step
from torchgauge.reports import to_document
from torchgauge.reports.blocks import module_tree
from torchgauge.reports.document import Table, View

SAVED = sorted((Path(__file__).parents[1] / "fixtures/results/schema-1").glob("*.json"))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_column_titles_are_in_sentence_case_unless_they_are_the_users(path):
    record = tg.load(path)
    cases = record.results if record.kind == "bench" else []
    users = {name for each in cases for name in (*each.point, *each.notes)}
    tables = [each for each in to_document(record).blocks if isinstance(each, Table)]
    titles = {column.title for table in tables for column in table.columns} - users
    assert titles and [title for title in titles if not title[0].isupper()] == []


def test_a_row_per_step_divides_calls_and_times_only():
    row = KernelRow("k", 3, 9.0, "short", "matmul", "aten::mm")
    expected = ProfiledKernel("k", 1.5, 4.5, "short", "matmul", "aten::mm", ["aten::add"])
    assert per_step(ProfiledKernel, row, 2, replaces=["aten::add"]) == expected


@pytest.mark.parametrize("seed", range(10))
def test_modules_hold_their_children_and_the_largest_make_a_whole_tree(seed):
    chance = random.Random(seed)
    own = [(".".join(chance.choices("abc", k=chance.randint(1, 5))), chance.randrange(3)) for _ in range(30)]
    totals = module_totals(own)
    for name, total in totals.items():
        assert total == sum(amount for path, amount in own if f"{path}.".startswith(f"{name}."))
    chart, table = module_tree("t", totals, "us", lambda _: [], View(depth=3), most=5)
    shown = [row[0].full for row in table.rows]
    assert len(shown) == 5 and dict(chart.values) == totals and max(table.indents) < 3
    for names in (list(totals), shown):
        for before, name in zip(["", *names], names, strict=False):
            assert "." not in name or f"{before}.".startswith(name.rpartition(".")[0] + ".")
