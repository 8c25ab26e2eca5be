"""`torchgauge report`, `tg.report`, and the output options that all commands share."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import torchgauge as tg
from torchgauge.cli import main
from torchgauge.reports import encode

FORMS = ["json", "csv", "html", "markdown"]


def run(*words, **options):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)


@pytest.mark.parametrize(
    "name", ["bench", "profile", "trace", "diff", "estimate", "report", "calibrate", "devices"]
)
def test_every_command_with_a_result_takes_every_format(name):
    text = run(name, "--help").stdout
    assert all(f"--{form} PATH" in text for form in FORMS)


def test_report_prints_and_writes_without_torch_and_passes_whatever_the_result_says(saved, tmp_path):
    options = [word for form in FORMS for word in (f"--{form}", form)]
    command = [sys.executable, "-X", "importtime", "-m", "torchgauge", "report", saved("bench"), *options]
    # Where the terminal cannot show `µs`, the files are still UTF-8.
    settings = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.returncode == 0 and "gave another answer" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    record = tg.load(saved("bench"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        f: encode(record, f) for f in FORMS
    }


@pytest.mark.parametrize("form", FORMS)
def test_a_dash_is_standard_input_or_output_and_carries_nothing_else(saved, form):
    done = run("report", "-", f"--{form}", "-", input=saved("diff-results").read_bytes())
    assert done.exit_code == 0 and done.stdout_bytes == encode(tg.load(saved("diff-results")), form)


def test_limit_shortens_the_terminal_and_never_the_page(saved, tmp_path):
    done = run("report", saved("profile"), "--limit", 1, "--depth", 1, "--html", tmp_path / "a.html")
    assert "more rows" in done.stdout and "linear  " not in done.stdout
    tg.report(saved("profile"), html=tmp_path / "b.html")
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "b.html").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--html absent/r.html", "its folder does not exist"),
        ("--html .", "it is a folder"),
        ("--html absent/", "folder"),
        ("--html r.json/r.html", "cannot write r.json/r.html"),
        ("--html " + "x" * 300, "cannot write xxx"),
        ("--html ./r.json", "would overwrite an input"),
        ("--html out --markdown ./out", "the same place"),
        ("--html - --markdown -", "the same place"),
    ],
)
def test_a_bad_path_is_refused_before_anything_is_written(saved, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.json").write_bytes(saved("bench").read_bytes())
    done = run("report", "r.json", "--csv", "r.csv", *options.split())
    assert (done.exit_code, done.stdout) == (2, "") and message in done.stderr
    assert os.listdir() == ["r.json"] and (tmp_path / "r.json").read_bytes() == saved("bench").read_bytes()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_loses_neither_the_printed_result_nor_the_other_files(saved, tmp_path):
    done = run("report", saved("bench"), "--json", "/dev/full", "--csv", tmp_path / "r.csv")
    assert done.exit_code == 2 and "No space left" in done.stderr and "is fastest" in done.stdout
    assert (tmp_path / "r.csv").read_text().startswith("workload,")


def test_a_newer_or_missing_result_is_one_line_and_leaves_an_old_report_alone(saved, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps({"schema": 99, "kind": "other"}))
    (tmp_path / "r.html").write_text("old")
    for name, message in [("new.json", "has schema 99"), ("absent.json", "No such file")]:
        done = run("report", tmp_path / name, "--html", tmp_path / "r.html")
        assert done.exit_code == 2 and message in done.stderr and done.stderr.count("\n") == 1
    assert (tmp_path / "r.html").read_text() == "old"


def test_the_function_takes_a_record_or_a_path_and_guards_its_input(saved, tmp_path):
    record = tg.report(saved("estimate"))
    assert tg.report(record, markdown=tmp_path / "r.md") is record
    assert "h100-sxm" in (tmp_path / "r.md").read_text(encoding="utf-8")
    record.save(tmp_path / "r.json")
    with pytest.raises(tg.InputError, match="would overwrite the saved result"):
        tg.report(tmp_path / "r.json", html=tmp_path / "r.json")
    with pytest.raises(tg.InputError, match="not a dict"):
        tg.report(record.to_dict())
