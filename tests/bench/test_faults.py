"""Whatever a workload does, the run goes on and says what happened."""

import os
import sys

import pytest

import torchgauge as tg
from torchgauge.measure.rounds import Timed
from torchgauge.measure.timing import open_timer
from torchgauge.workers.handle import Worker, is_alive
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve

FAULTY = """
    import ctypes, itertools, os, signal, sys, time

    @tg.workload(compare={{"kind": {order}}})
    def work(kind):
        count = itertools.count()
        def step():
            if kind == "bad" and next(count) >= {after}:
                {fault}
            return torch.ones(3)
        return step
"""


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("raise ValueError('no good')", "exception", "ValueError: no good"),
        ("ctypes.string_at(0)", "signal", "SIGSEGV"),
        ("os.abort()", "signal", "SIGABRT"),
        ("sys.exit(0)", "exit", "sys.exit(0)"),
        ("os._exit(3)", "exit", "status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "out_of_memory", "out of memory"),
        ("torch.empty(2**50)", "out_of_memory", "allocate"),
        ("time.sleep(999)", "timeout", "timed out after 3 s"),
        ("raise KeyboardInterrupt", "exception", "KeyboardInterrupt"),
    ],
)
def test_a_fault_is_a_row(run, monkeypatch, fault, cause, words):
    host = Worker.host

    def impatient(worker, factory, *arguments):
        """Only the step that hangs gets a short limit, which a busy machine could make any other miss."""
        hosting = host(worker, factory, *arguments)
        if any(getattr(each, "variant", None) == {"kind": "bad"} for each in arguments):
            worker.timeout_s = 3
        return hosting

    if cause == "timeout":
        monkeypatch.setattr(Worker, "host", impatient)
    good, bad, other = run(FAULTY.format(order=["good", "bad", "other"], after=2, fault=fault))
    assert (good.status, bad.status, other.status) == ("ok", "failed", "ok")
    assert (bad.failure.cause, bad.verdict, bad.median_s) == (cause, None, None)
    assert words in bad.failure.message and other.speedup
    if "os._exit" not in fault and "SIGKILL" not in fault:
        assert "work.py" in bad.failure.traceback and fault in bad.failure.traceback
        assert "torchgauge/" not in bad.failure.traceback


def test_a_crash_in_the_middle_of_timing(run, monkeypatch):
    turn = Timed.turn

    def crashing(player, worker, *arguments):
        if worker.remote.facts().notes["kind"] == "bad":
            worker.call(os.abort)
        turn(player, worker, *arguments)

    monkeypatch.setattr(Timed, "turn", crashing)
    results = run("""
        @tg.workload(compare={"kind": ["good", "bad", "other"]})
        def work(kind):
            return tg.Step(lambda: torch.ones(3), notes={"kind": kind})
    """)
    assert [each.status for each in results] == ["ok", "failed", "ok"]


def test_without_a_baseline_the_rest_is_timed_and_gets_no_verdict(run):
    _, other = run(FAULTY.format(order=["bad", "good"], after=0, fault="1 / 0"))
    assert (other.status, other.verdict, other.speedup) == ("ok", None, None)
    assert other.median_s > 0 and "no_baseline" in [each.code for each in other.findings]


@pytest.mark.parametrize("made", ["None", "torch.ones(1)", "torch.nn.Linear(1, 1)", "lambda x: x"])
def test_a_setup_that_returns_no_step(run, made):
    with pytest.raises(tg.InputError, match="lambda: net"):
        run(f"@tg.workload\ndef work():\n    return {made}")


@pytest.mark.parametrize(
    ("source", "select", "message"),
    [
        ("x = 1", {}, "has no workload"),
        ("import missing_library", {}, "cannot import work.py: ModuleNotFoundError"),
        ("import os; os.abort()", {}, "cannot import work.py: crashed"),
        ("def (", {}, "not valid Python"),
        ("w = tg.workload(sweep={'batch': [1]})(lambda batch: 0)", {"bacth": 1}, "did you mean batch"),
        ("w = tg.workload(sweep={a: range(999) for a in 'abcd'})(lambda **_: 0)", {}, "limit of 10,000"),
    ],
)
def test_bad_files_are_refused_while_planning(launcher, write_workload, source, select, message):
    with pytest.raises(tg.InputError, match=message):
        launcher.plan(resolve(write_workload(source)), select)


@pytest.mark.parametrize(
    ("target", "message"),
    [("fusoin", "did you mean fusion"), ("no/such.py", "cannot read"), ("gpt::x", "gpt")],
)
def test_unknown_targets(launcher, target, message):
    with pytest.raises(tg.InputError, match=message):
        launcher.plan(resolve(target))


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_unknown_devices(launcher, device):
    with pytest.raises(tg.InputError, match=device):
        launcher.environment(device)


def test_neighbours_packages_and_dotted_modules(launcher, tmp_path, monkeypatch):
    package = tmp_path / "project"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "sizes.py").write_text("N = [3, 4]")
    workloads = "import torchgauge as tg\nfrom .sizes import N\n" + "".join(
        f"@tg.workload(sweep={{'n': N}})\ndef {name}(n): return int\n" for name in ("one", "two")
    )
    (package / "random.py").write_text(workloads)
    monkeypatch.syspath_prepend(tmp_path)
    assert len(launcher.plan(resolve(package / "random.py")).cases) == 4
    assert [case.workload for case in launcher.plan(resolve("project.random::two")).cases] == ["two"] * 2


def test_editing_the_file_during_a_run_changes_nothing(run):
    results = run("""
        open(__file__, "w").write("broken(")
        @tg.workload(compare={"n": [1, 2]})
        def work(n):
            return lambda: 1
    """)
    assert [each.status for each in results] == ["ok", "ok"]


def test_workers_that_start_afresh_as_on_macos():
    with Launcher(threads=1, forks=False) as launcher:
        assert launcher.environment("cpu").threads == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_what_workers_inherit_never_changes_what_they_run(tmp_path, monkeypatch, write_workload):
    libraries = tmp_path / "site-packages"
    libraries.mkdir()
    (libraries / "reader.py").write_text("import os\nSEEN, PID = os.environ.get('CHOICE'), os.getpid()")
    (libraries / "threaded.py").write_text(
        "import threading, time\nT = threading.Thread(target=time.sleep, args=[999], daemon=True)\nT.start()"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(libraries), os.getenv("PYTHONPATH")])))

    def seen(launcher, imports, expression):
        step = f"tg.Step(int, notes={{'seen': {expression}}})"
        source = f"import os\n{imports}\n@tg.workload\ndef w(): return {step}"
        (case,) = launcher.plan(resolve(write_workload(source))).cases
        with launcher.host(open_timer, case, "cpu") as worker:
            return worker.remote.facts().notes["seen"]

    with Launcher() as launcher:
        imports = "os.environ.update(CHOICE='mine', MKL_NUM_THREADS='1', OMP_NUM_THREADS='1')\nimport reader"
        expression = "(reader.SEEN, reader.PID == os.getpid(), torch.get_num_threads())"
        assert seen(launcher, imports, expression) == "('mine', False, 1)"
        assert seen(launcher, "import threaded", "threaded.T.is_alive()") is True


def test_a_warning_that_every_worker_logs_is_shown_once(run, caplog):
    with caplog.at_level("INFO", "torchgauge.workload"):
        run("""
            import logging

            @tg.workload
            def work():
                logging.getLogger("torch.fx").warning("mind the gap")
                return lambda: 1
        """)
    assert caplog.text.count("mind the gap") == 1


def test_what_a_case_started_has_freed_its_memory_when_the_case_is_over(launcher, write_workload):
    source = """
        import subprocess, sys
        HOARD = "import time; kept = b'x' * 2**30; print(flush=True); time.sleep(999)"

        @tg.workload
        def work():
            command = [sys.executable, "-c", HOARD]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            child.stdout.readline()
            return tg.Step(int, notes={"child": child.pid})
        """
    (case,) = launcher.plan(resolve(write_workload(source))).cases
    with launcher.host(open_timer, case, "cpu") as worker:
        child = int(worker.remote.facts().notes["child"])
        assert is_alive(child)
    assert not is_alive(child)
