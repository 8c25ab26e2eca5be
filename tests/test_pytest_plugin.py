"""The pytest plugin in real runs of pytest, and records in an `assert`."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from msgspec.structs import replace

import torchgauge as tg
from torchgauge.records.bench import Interval
from torchgauge.records.findings import Code
from torchgauge.testing.gauging import Gauged

SAVED = Path(__file__).parent / "fixtures" / "results" / "schema-1"


@pytest.fixture
def run_pytest(tmp_path):
    """Write files, run pytest among them, and give its output and each test's outcome."""

    def run(files, *options):
        for name, text in files.items():
            (tmp_path / name).write_text(textwrap.dedent(text))
        command = [sys.executable, "-m", "pytest", "-v", "-p", "torchgauge.testing.plugin", *options]
        alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        done = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True, timeout=600)
        return done.stdout + done.stderr, dict(re.findall(r"^\S+::(\w+) ([A-Z]+)", done.stdout, re.MULTILINE))

    return run


WORK = """
import pathlib, torch
import torchgauge as tg
from torchgauge import workload as case

pathlib.Path(__file__).with_name("imported").touch()

@tg.workload(compare={"offset": [0, 0.0]})
def right(offset):
    x = torch.arange(4.0)
    return lambda: x + offset

@case(compare={"offset": [0, 1]})
def wrong(offset):
    return right(offset)

def leave():
    raise tg.Skip("no such hardware")

absent = tg.workload(leave)
"""


def test_unused_it_imports_nothing_and_runs_no_workload(run_pytest):
    test = """
        import sys

        def test_modules():
            assert {name for name in sys.modules if name.startswith(("torch", "numpy", "msgspec"))} == {
                "torchgauge", "torchgauge.testing", "torchgauge.testing.plugin",
            }
    """
    assert run_pytest({"test_it.py": test, "work.py": WORK})[1] == {"test_modules": "PASSED"}


@pytest.mark.parametrize("options", [["--torchgauge"], ["work.py"], ["-o", "torchgauge_files=w*.py"]])
def test_collecting_imports_no_workload(run_pytest, tmp_path, options):
    others = {"broken.py": "import torchgauge\n@workload(", "plain.py": "raise SystemExit"}
    output, _ = run_pytest({"work.py": WORK, **others}, "--collect-only", "-m", "torchgauge", *options)
    assert re.findall(r"<WorkloadItem (\w+)>", output) == ["right", "wrong", "absent"]
    assert not (tmp_path / "imported").exists() and "error" not in output


def test_workloads_and_the_fixture_pass_and_fail(run_pytest, tmp_path):
    test = """
        import torch

        x = torch.arange(8.0)

        def test_agrees(gauge):
            gauged = gauge({"add": lambda: x + x, "double": lambda: 2 * x})
            assert gauged["double"].agreement == "confirmed" and gauged.record.environment.threads == 1
            gauged.assert_faster("double", by=1000)  # a quick run asserts no speed

        def test_differs(gauge):
            gauge({"add": lambda: x + x, "triple": lambda: 3 * x})

        def test_raises(gauge):
            gauge({"add": lambda: x + x, "broken": lambda: x[99]})
    """
    options = ["--torchgauge", "--torchgauge-quick", "--torchgauge-threads=1", "--torchgauge-save=results"]
    output, outcomes = run_pytest({"test_it.py": test, "work.py": WORK}, *options)
    assert outcomes == {
        "test_agrees": "PASSED", "test_differs": "FAILED", "test_raises": "FAILED",
        "right": "PASSED", "wrong": "FAILED", "absent": "SKIPPED",
    }, output  # fmt: skip
    assert "IndexError" in output and "no such hardware" in output
    assert "test_it.py::test_agrees: " in output.partition("= torchgauge =")[2]
    assert sorted(bool(tg.load(each)) for each in (tmp_path / "results").iterdir()).count(True) == 3


def gauged(verdict, value, low, high):
    record = tg.load(SAVED / "bench.json")
    old = replace(record.results[0], variant={"variant": "old"})
    new = replace(old, variant={"variant": "new"}, verdict=verdict, speedup=Interval(value, low, high))
    return Gauged(replace(record, results=[old, new], crossovers=[]))


@pytest.mark.parametrize(
    ("measured", "holds"),
    [
        (("faster", 2.1, 2.0, 2.2), {"faster", "twice", "not slower"}),
        (("faster", 2.1, 1.9, 2.3), {"faster", "not slower"}),
        (("undecided", 1.5, 0.99, 2.0), {"not slower"}),
        (("same", 1.0, 0.99, 1.01), {"same", "not slower"}),
        (("slower", 0.97, 0.965, 0.975), {"not slower"}),
        (("slower", 0.9, 0.85, 0.96), set()),
    ],
)
def test_assertions_go_by_the_interval(measured, holds):
    result = gauged(*measured)
    assertions = {
        "faster": lambda: result.assert_faster("new"),
        "twice": lambda: result.assert_faster("new", by=2),
        "same": lambda: result.assert_same("new"),
        "not slower": lambda: result.assert_not_slower("new"),
    }
    for name, assertion in assertions.items():
        if name in holds:
            assertion()
        else:
            with pytest.raises(AssertionError, match=f"new was not shown to be .* verdict is {measured[0]}"):
                assertion()


def test_doubt_warns_and_misuse_is_refused():
    result = gauged("undecided", 0.9, 0.7, 1.2)
    with pytest.warns(UserWarning, match="may be over 5% slower"):
        result.assert_not_slower("new")
    for arguments, words in (
        (["old"], "is the baseline"),
        (["now"], "did you mean new"),
        (["new", 0.5], "by"),
    ):
        with pytest.raises(tg.InputError, match=words):
            result.assert_faster(*arguments)


def test_a_failed_gate_fails_an_assert():
    bench, profile, diff = (tg.load(SAVED / f"{name}.json") for name in ("bench", "profile", "diff-traces"))
    assert replace(diff, passed=True) and not replace(diff, passed=False)
    assert not bench and not bench.passed and bench.passed() is False  # it holds a mismatch

    bench.results = [each for each in bench.results if each.status != "mismatch"]
    assert bench and bench.passed and bench.passed(strict=False) is True
    assert replace(bench, complete=False, results=[])  # as `on_point` gets it
    for record in (bench, profile):
        assert record and record.passed
        record.findings = [Code.REGRESSED.error("Slower.", "")]
        assert not record and not record.passed
