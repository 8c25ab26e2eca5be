"""The terminal, Markdown, CSV and the prompt."""

import csv
import io
import random
import re
from html import unescape

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

import torchgauge as tg
from torchgauge.records.base import Failure
from torchgauge.reports import document as d
from torchgauge.reports import encode, markdown, terminal, to_document
from torchgauge.reports.cells import cell_text
from torchgauge.reports.html.drawing import Palette
from torchgauge.reports.html.labels import shortened, wrapped

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.mark.parametrize(
    ("cell", "unit", "text"),
    [
        (0.0009996, "s", "1.00 ms"),
        (-1500.0, "delta_us", "-1.50 ms"),
        (1536, "bytes", "1.50 KiB"),
        (d.Range(1.004, 0.998, 1.011), "times", "1.004× (0.998–1.011)"),
        (d.Range(2e-3, 1e-3, 3e-3), "s", "2.00 ms (1.00–3.00 ms)"),
        (d.Range(1e-3, 9e-4, 2e-3), "s", "1.00 ms (900 µs–2.00 ms)"),
        (d.Range(-1.0, -3.0, 2.0), "us", "-1.00 µs (-3.00 to 2.00 µs)"),
        (d.Range(2.08, 3.87e-11, 111_443_881_122.0), "times", "2.08× (too few rounds)"),
        (d.Range(500.0, 20.0, 12_500.0), "times", "500× (above 20.0×; too few rounds)"),
        (d.Range(1e-3, 1e-6, 1.0), "s", "1.00 ms (too few rounds)"),
    ],
)
def test_values_carry_their_units(cell, unit, text):
    assert cell_text(cell, unit) == text


@pytest.mark.parametrize("width", [60, 80])
def test_a_narrow_terminal_cuts_no_number(each_saved, width):
    document = to_document(tg.load(each_saved))
    text = terminal.plain(document, width)
    assert all(cell_len(line) <= width and line == line.rstrip() for line in text.splitlines())
    numbers = {
        cell_text(cell, column.unit)
        for table in document.blocks
        if isinstance(table, d.Table)
        for row in table.rows[: table.limit]
        for cell, column in zip(row, table.columns, strict=True)
        if column.unit != "text"
    }
    assert numbers and [each for each in numbers if each not in text] == []


def test_a_table_that_continues_repeats_the_columns_that_name_a_row():
    columns = [d.Column("case"), d.Column("device"), *(d.Column(f"time{n}", "s") for n in range(6))]
    rows = [["gpt", device, *[1e-3] * 6] for device in ("t4", "h100")]
    text = terminal.plain(d.Document("title", [], [d.Table("", columns, rows)]), 44)
    assert re.findall(r"^gpt +(\w+)", text, re.MULTILINE) == ["t4", "h100"] * 2


def test_names_stay_text_in_a_terminal(bench_of, awkward_names):
    text = str(bench_of({1: dict.fromkeys([*awkward_names, "\x1b[2Ja\r\nb\u202e"], 1e-3)}))
    assert all(name in text for name in [*awkward_names, r"\x1b[2Ja\r\nb\u202e"])
    assert not re.search("[\x1b\r\u202e]", text)


def test_names_stay_text_in_markdown(awkward_names):
    names = [
        *awkward_names,
        "1. one",
        "- two",
        "# three",
        "---",
        "~~four~~",
        "https://example.org",
        "a\\|$b\\",
    ]
    table = d.Table("", [d.Column("name"), d.Column("time", "s")], [[name, 1.0] for name in names])
    page = GITHUB.render(markdown.render(d.Document("title", names, [table])))
    assert set(re.findall(r"<(\w+)", page)) == {
        "h3",
        "ul",
        "li",
        "code",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    plain = re.sub("</?code>", "", page)
    assert [*map(unescape, re.findall("<li>(.*)</li>", plain))] == names
    assert [*map(unescape, re.findall('<td style="text-align:left">(.*)</td>', plain))] == names
    # Only in a code span does GitHub leave a mention or an issue number alone.
    assert not re.search(r"@|#\d|:smile:|://", re.sub("<code>.*?</code>", "", page))


def test_markdown_of_a_huge_record_fits_a_comment_and_keeps_its_failure():
    tables = [d.Table("t", [d.Column("name")] * 9, [["x" * 500] * 9] * 100) for _ in range(50)]
    failure = Failure("exception", "it broke", "```\nline").finding()
    text = markdown.render(d.Document("title", ["Conclusion."], [*tables, d.Findings([("case", failure)])]))
    assert len(text) < 65_536 and "more tables and findings are in the HTML report" in text
    assert "it broke" in text.partition("<details>")[0] and "```\nline\n</code>" in GITHUB.render(text)


def test_csv_has_a_row_a_case_exact_numbers_and_no_formula(bench_of, awkward_names):
    formulas = ["=A1", "+A1", "-A1", "@A1", " =A1"]
    record = bench_of({-1: dict.fromkeys([*awkward_names[:-1], *formulas, "\t=A1\nb"], 1e-3 / 3)})
    rows = list(csv.DictReader(io.StringIO(encode(record, "csv").decode())))
    assert [row["way"] for row in rows] == [*awkward_names[:-1], *(f"'{f}" for f in formulas), r"\t=A1\nb"]
    assert {(row["size"], float(row["median_s"])) for row in rows} == {("-1", record.results[0].median_s)}


def test_repr_is_the_conclusion_and_survives_a_half_filled_record(saved):
    record = tg.load(saved("diff-results"))
    assert repr(record).startswith("<DiffRecord: bench.json → slower.json\n The gate of 5% failed.")
    assert repr(type(record)()) == "<DiffRecord>"


def test_a_name_keeps_its_colour_when_a_later_chart_has_more_names():
    palette = Palette()
    first, second = palette.of(["a", "c"]), palette.of(["a", "b", "c"])
    assert first == second[::2] and len(set(second)) == 3


def test_a_cut_label_keeps_the_words_that_tell_it_from_the_others():
    names = [f"train batch={n}, attention={a}, dtype=bfloat16 on h100" for n in (8, 64) for a in ("a", "b")]
    for name, label in zip(names, shortened(names, 28), strict=True):
        assert len(label) <= 28 and all(word in label for word in re.findall(r"batch=\d+|attention=.", name))


def test_different_names_keep_different_labels_and_their_caveats():
    chance = random.Random(0)
    for _ in range(300):
        words = ["x" * 40, "aten::", "a", "b", "_", " ", "1", ".", "名前", "<float, 4>"]
        stems = ["".join(chance.choices(words, k=chance.randint(0, 12))) for _ in range(12)]
        names = [stem + chance.choice(["", " (unconfirmed)"]) for stem in stems]
        labels = shortened(names, length := chance.randint(12, 60))
        assert len(set(labels)) == len(set(names))
        for stem, name, label in zip(stems, names, labels, strict=True):
            assert label.endswith(name[len(stem) :]) and len(label) - len(name) + len(stem) <= length
            lines = wrapped(label, 20)
            assert "".join(lines) == label and max(map(len, lines)) <= 20
