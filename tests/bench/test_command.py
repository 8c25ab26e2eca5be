"""The command line, in real processes."""

import csv
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import torchgauge as tg

HOSTILE = "=cmd|[bold]\x1b[31m"
# The second point waits for as long as the file `hold` exists.
SWEEP = """
    import os, pathlib, subprocess, time
    here = pathlib.Path(__file__).parent

    @tg.workload(compare={"v": ["a", "b"]}, sweep={"n": [1, 2]})
    def work(v, n):
        (here / f"ran-{n}").touch()
        if n == 2 and (here / "hold").exists():
            subprocess.Popen(["sleep", "999"], start_new_session=True)
            (here / "holding").touch()
            time.sleep(999)
        return lambda: torch.ones(n)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_json_on_standard_output_is_whole_whatever_the_workload_prints(cli, quick, write_workload, tmp_path):
    path = write_workload(f"""
        import os
        from neighbour import SIZE
        print("{{ at import")

        @tg.workload(compare={{"v": ["a", {HOSTILE!r}]}}, sweep={{"status": [1]}})
        def work(v, status, device):
            torch.set_num_threads(2)
            x = torch.ones(SIZE, device=device)
            return lambda: (os.write(1, b"\\xff}}\\x1b[2J\\n"), x * status)
    """)
    (tmp_path / "neighbour.py").write_text("SIZE = 3")
    done = cli("bench", path, *quick, "--set", "status=2.5", "--json", "-", "--csv", tmp_path / "out.csv")
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert (record["schema"], record["kind"], record["findings"]) == (1, "bench", [])
    assert record["environment"]["threads"] == 1 and str(tmp_path) not in done.stdout
    baseline, variant = record["results"]
    assert (variant["point"], variant["variant"]) == ({"status": 2.5}, {"v": HOSTILE})
    assert baseline["speedup"] == {"value": 1, "low": 1, "high": 1} and len(variant["samples_s"]) == 2
    assert any("ran with 2 and not 1" in each["message"] for each in baseline["findings"])
    assert "at import" in done.stderr and "\x1b" not in done.stderr

    _, row = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["v"], row["axis_status"], row["status"]) == ("'=cmd|[bold]\\x1b[31m", "2.5", "ok")
    assert float(row["low_s"]) <= float(row["median_s"]) == variant["median_s"] <= float(row["high_s"])


def test_the_table_and_the_exit_status(cli, quick, write_workload):
    path = write_workload(f"""
        @tg.workload(compare={{"v": {{"good": 1, {HOSTILE!r}: 0, "wrong": 2}}}})
        def work(v):
            return lambda: 1 / v
    """)
    done = cli("bench", path, *quick, env=os.environ | {"COLUMNS": "60"})
    assert done.returncode == 1
    assert all(word in done.stdout for word in ("baseline", "mismatch", "ZeroDivisionError", "[bold]\\x1b"))
    assert "\x1b" not in done.stdout and max(map(len, done.stdout.splitlines())) <= 60


@pytest.mark.parametrize(
    "arguments",
    [
        ["missing.py"],
        ["fusion", "--json", "no/such/folder.json"],
        ["fusion", "--csv", "."],
        ["fusion", "--json", "-", "--csv", "-"],
        ["fusion", "--set", "rows"],
        ["fusion", "--threads", "0"],
        ["fusion", "--budget", "nan"],
        ["fusion", "--rounds", "many"],
        ["fusion", "--resume"],
        ["fusion", "gpt"],
        ["work.py", "--json", "work.py"],
    ],
)
def test_bad_usage_is_one_line_and_status_2(cli, write_workload, tmp_path, arguments):
    write_workload("")
    done = cli("bench", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def start_and_hold(path, quick):
    (path.parent / "hold").touch()
    command = [sys.executable, "-m", "torchgauge", "bench", path, *quick, "--json", path.parent / "out.json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    wait_until((path.parent / "holding").exists)
    return process, psutil.Process(process.pid).children(recursive=True)


def test_killing_the_parent_leaves_its_results_and_no_process(quick, write_workload, tmp_path):
    process, family = start_and_hold(write_workload(SWEEP), quick)
    process.kill()
    process.communicate()
    wait_until(lambda: not any(map(alive, family)))
    assert len(family) >= 3 and len(tg.load(tmp_path / "out.json").results) == 2


def test_an_interrupted_sweep_is_kept_and_resumes(cli, quick, write_workload, tmp_path):
    path, saved = write_workload(SWEEP), tmp_path / "out.json"
    process, family = start_and_hold(path, quick)
    os.killpg(process.pid, signal.SIGINT)
    assert "n=1" in process.communicate()[0]
    assert process.returncode == 130 and not any(map(alive, family))
    partial = tg.load(saved)
    assert (partial.complete, len(partial.results)) == (False, 2)

    (tmp_path / "hold").unlink()
    (tmp_path / "ran-1").unlink()
    assert cli("bench", path, *quick, "--json", saved, "--resume").returncode == 0
    whole = tg.load(saved)
    assert whole.complete and whole.results[:2] == partial.results and len(whole.results) == 4
    assert not (tmp_path / "ran-1").exists()

    path.write_text(path.read_text() + "\nCHANGED = True")
    refused = cli("bench", path, *quick, "--resume", saved)
    assert refused.returncode == 2 and "has changed" in refused.stderr
    assert tg.load(saved) == whole


def test_a_later_workload_with_no_step_is_refused_before_any_is_measured(write_workload):
    path = write_workload("first, second = tg.workload(lambda: int), tg.workload(lambda: None)")
    with pytest.raises(tg.InputError, match="second returned None"):
        tg.bench(path, on_point=lambda record: pytest.fail("a point was measured"))


def test_a_script_may_bench_its_own_workload_without_a_guard(write_workload):
    path = write_workload("""
        @tg.workload(compare={"v": [1, 0]})
        def work(v):
            return lambda: 1 / v
        record = tg.bench(work, rounds=2, budget=0.02, warmup=0)
        default_threads = record.environment.threads == torch.get_num_threads()
        print(record.passed(), record.passed(strict=True), default_threads)
    """)
    assert subprocess.check_output([sys.executable, path], text=True) == "True False True\n"


def test_help_and_the_parent_do_not_import_torch():
    code = "import sys, torchgauge.cli.bench, torchgauge.api.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
