"""Closed pipes and full disks, in real processes."""

import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.errors import MachineError
from torchgauge.workers.scratch import make_scratch

TESTS = Path(__file__).parents[1]
SAVED, TRACE = TESTS / "fixtures/results/schema-1/bench.json", TESTS / "traces/quirks/baseline.json"
COMMAND = [sys.executable, "-m", "torchgauge"]
PRINTING = [["--help"], ["studies"], ["devices"], ["report", SAVED, "--json", "-"], ["diff", TRACE, TRACE]]
FILL = "head -c 2000000 /dev/zero >> small/filler 2> /dev/null"
SWEEP = """
    @tg.workload(compare={{"v": {{"a": 1, "b": {variant}}}}}, sweep={{"n": [1, 2]}})
    def work(v, n):
        print("setting up", n)
        {setup}
        return lambda: torch.full([{size}], v)
"""


def sweep(variant=1, size="n", setup=""):
    return SWEEP.format(variant=variant, size=size, setup=setup)


def launch(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], text=True, timeout=600, **options)


@pytest.fixture
def closed():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def full():
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    with open("/dev/full", "w") as file:
        yield file


@pytest.fixture
def on_small_disk(tmp_path):
    """Run a command that alone sees a disk of 1 MiB at `small`."""
    (tmp_path / "small").mkdir()

    def run(*arguments, before="true", command=COMMAND):
        words = shlex.join(map(str, [*command, *arguments]))
        script = f"mount -t tmpfs -o size=1m none small || exit; {before}; {words}"
        return subprocess.run(
            ["sh", "-c", f"unshare -Urm sh -c {shlex.quote(script)}"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )

    if run("small", command=["mountpoint"]).returncode:
        pytest.skip("needs a private mount namespace for a small disk")
    return run


@pytest.mark.parametrize(
    "arguments", [*PRINTING, ["trace", TRACE, "--csv", "/dev/stdout"]], ids=lambda a: a[0]
)
def test_a_closed_pipe_is_quiet(closed, arguments):
    done = launch(*arguments, stdout=closed)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize("arguments", PRINTING, ids=lambda arguments: arguments[0])
def test_a_full_standard_output_is_one_line(full, arguments):
    done = launch(*arguments, stdout=full)
    assert (done.returncode, done.stderr) == (
        2,
        "error: cannot write to standard output: No space left on device\n",
    )


def test_bad_input_keeps_its_status_with_nowhere_to_say_so(closed, full):
    assert [launch("bench", "missing.py", stderr=each).returncode for each in (closed, full)] == [2, 2]


def test_files_are_written_without_any_standard_output(tmp_path):
    done = launch("report", SAVED, "--json", tmp_path / "out.json", preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr, tg.load(tmp_path / "out.json")) == (0, "", tg.load(SAVED))


@pytest.mark.parametrize(("variant", "status"), [(1, 141), (2, 1)])
def test_a_sweep_outlasts_its_reader(closed, quick, write_workload, tmp_path, variant, status):
    path, saved = write_workload(sweep(variant)), tmp_path / "out.json"
    assert launch("bench", path, *quick, "--json", saved, stdout=closed, stderr=closed).returncode == status
    assert tg.load(saved).complete and len(tg.load(saved).results) == 4


def test_a_full_disk_is_refused_before_the_work(on_small_disk):
    done = on_small_disk("bench", "fusion", "--json", "small/out.json", before=FILL)
    assert (done.returncode, done.stderr) == (
        2,
        "error: cannot write small/out.json: No space left on device\n",
    )


def test_a_point_that_cannot_be_saved_is_still_shown(on_small_disk, quick, write_workload):
    path = write_workload(sweep(setup=f"n == 2 and __import__('os').system({FILL!r})"))
    done = on_small_disk("bench", path, *quick, "--json", "small/out.json", "--markdown", "out.md")
    assert done.returncode == 2 and done.stderr.endswith("small/out.json: No space left on device\n")
    assert "n=2" in done.stdout and "n=2" in path.with_name("out.md").read_text()


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("bench", sweep(size="2**19 if n == 2 else 1")),
        ("bench", sweep(setup="n == 2 and print('.' * 2**21, flush=True)")),
        ("profile", "@tg.workload\ndef work():\n    return lambda: [torch.ones(1) for _ in range(2000)][0]"),
    ],
    ids=["outputs", "printing", "trace"],
)
def test_a_full_scratch_folder_is_not_the_workloads_fault(on_small_disk, write_workload, command, source):
    brief = ["--rounds", 2, "--budget", 0.02, "--warmup", 0, "--threads", 1]
    done = on_small_disk(command, write_workload(source), *brief, before="export TMPDIR=$PWD/small")
    assert done.returncode == 2 and "set TMPDIR" in done.stderr.splitlines()[-1], done.stderr[-2000:]
    assert "Traceback" not in done.stderr and "failed" not in done.stdout
    assert ("n=1" in done.stdout) == (command == "bench")


def test_a_limit_on_file_size_counts_as_a_full_disk(quick, write_workload):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    done = launch("bench", write_workload(sweep(size=2**19)), *quick, preexec_fn=limit)
    assert done.returncode == 2 and "File too large; free some space" in done.stderr


def test_a_full_disk_of_the_workloads_own_is_its_failure(run, full):
    (result,) = run(
        "import os\n@tg.workload\ndef w(): return lambda: os.write(os.open('/dev/full', 1), b'.')"
    )
    assert result.status == "failed" and "No space left" in result.failure.message


def test_a_missing_scratch_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(MachineError, match=r"gone: No such file.*TMPDIR"):
        make_scratch()
