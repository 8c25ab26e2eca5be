"""The commands as a user runs them."""

import csv
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.reports import to_document
from torchgauge.reports.document import Table, View

QUIRKS = Path(__file__).parent / "quirks"
BASELINE = QUIRKS / "baseline.json"


@pytest.mark.parametrize("command", ["trace", "diff"])
def test_json_is_the_python_record_and_torch_is_not_imported(command, tmp_path):
    files = [str(BASELINE), str(QUIRKS / "missing_value.json")]
    arguments = [sys.executable, "-X", "importtime", "-m", "torchgauge", command, *files, "--json", "-"]
    run = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    record = getattr(tg, command)(*files)
    assert json.loads(run.stdout) == record.to_dict()
    record.save(tmp_path / "saved.json")
    assert tg.load(tmp_path / "saved.json") == record
    assert record.to_polars().height == len(record.rows()) > 0
    assert to_document(record).blocks


def test_names_stay_text_and_private_details_stay_out(sketch, cli, tmp_path):
    trace = sketch()
    trace.metadata = {"host_name": "secret-host", "metadata": {"env": {"TOKEN": "secret"}}}
    trace.launch("=cmd()", 1, "[bold]k[/]\x1b[2J", 10, 5)
    run = cli("trace", trace, "--csv", tmp_path / "out.csv", "--json", tmp_path / "out.json")
    assert "[bold]k[/]\\x1b[2J" in run.stdout
    assert "\x1b" not in run.stdout
    assert next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))["name"] == "'=cmd()"
    saved = (tmp_path / "out.json").read_text()
    assert "secret" not in saved
    assert str(tmp_path) not in saved


def test_sorting_and_limits_shape_only_the_view():
    record = tg.trace(BASELINE)
    for sort, first in (("self", "aten::addmm"), ("total", "aten::linear"), ("name", "aten::addmm")):
        blocks = to_document(record, View(limit=1, sort=sort)).blocks
        table = next(
            each for each in blocks if isinstance(each, Table) and each.title.startswith("Operators")
        )
        assert (table.rows[0][0], table.limit, len(table.rows)) == (first, 1, 3)


def test_every_quirk_has_a_document():
    for result in tg.trace(QUIRKS).results:
        assert to_document(tg.trace(QUIRKS / result.file)).title == result.file


def test_bad_input_is_one_line_and_status_2(cli, tmp_path):
    run = cli("trace", tmp_path)
    assert (run.returncode, run.stdout, run.stderr) == (
        2,
        "",
        f"error: the folder {tmp_path} holds no trace\n",
    )
    with pytest.raises(tg.InputError, match="No such file"):
        tg.trace(tmp_path / "absent")


def test_repair_keeps_metadata_and_never_harms_a_file(tmp_path):
    source, out = tmp_path / "in.json", tmp_path / "out.json.gz"
    source.write_bytes((QUIRKS / "metadata_after_events.json").read_bytes())
    tg.trace(source, repair=out)
    assert json.loads(gzip.decompress(written := out.read_bytes())) == json.loads(source.read_bytes())
    with pytest.raises(tg.InputError, match="overwrite"):
        tg.trace(source, repair=source)
    source.write_text("{}")
    with pytest.raises(tg.InputError, match="not a profiler trace"):
        tg.trace(source, repair=out)
    assert out.read_bytes() == written
    assert sorted(tmp_path.iterdir()) == [source, out]
