"""Comparing git revisions."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.errors import InputError
from torchgauge.measure import ref_gate
from torchgauge.records.bench import BenchRecord, CaseResult, Interval
from torchgauge.records.findings import Code
from torchgauge.records.options import Options
from torchgauge.workers import remote
from torchgauge.workloads.revisions import Revisions, paired
from torchgauge.workloads.sources import resolve

timing = remote.module("torchgauge.measure.timing")

WORK = """
    import torch, torchgauge as tg, shop
    @tg.workload(compare={"way": WAYS})
    def work(way):
        notes = {"version": shop.VERSION, "config": open("config").read(), "data": open("data/set").read()}
        return tg.Step(lambda: torch.ones(3) * shop.SCALE, notes=notes)
    """


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *words], check=True, capture_output=True)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """`old` and `main` are commits, and the working tree has changes. The package is in lib/."""
    (folder := tmp_path / "shop repo").mkdir()
    monkeypatch.chdir(folder)
    git("init", "-b", "main")
    write({".gitignore": "data/\n", "data/set": "rows"})
    for name, ways in (("old", ["a"]), ("main", ["a", "b"]), ("tree", ["a", "b"])):
        write({"lib/shop/__init__.py": f"VERSION, SCALE = {name!r}, 1", "config": name})
        write({"benchmarks/work.py": WORK.replace("WAYS", repr({way: way * 2 for way in ways}))})
        if name != "tree":
            git("add", ".")
            git("commit", "-m", name)
    git("tag", "old", "HEAD~")
    return folder


def test_a_log_that_a_checkout_writes_stays_in_it(repository, tmp_path):
    write({"runs/log.txt": "earlier", "data/large": ""})
    os.truncate("data/large", 2**26)
    before = everything(repository / "runs")
    for source in Revisions(resolve("benchmarks/work.py"), "old,.").check_out(tmp_path / "out").values():
        (root,) = (each for each in Path(source.path).parents if each.name == repository.name)
        assert (root / "runs/log.txt").read_text() == "earlier" and (root / "data").is_symlink()
        write({root / "runs/log.txt": "later", root / "runs/new.txt": "new"})
    assert everything(repository / "runs") == before


@pytest.mark.parametrize("install", ["path", "finder"])
def test_each_revision_has_its_own_package_though_it_is_installed_editable(
    repository, launcher, tmp_path, monkeypatch, install
):
    if install == "path":
        monkeypatch.syspath_prepend(repository / "lib")
    else:  # as setuptools installs it
        finder = f"""
            import importlib.util, sys
            class Editable:
                @staticmethod
                def find_spec(name, path, target=None):
                    file = {str(repository / "lib/shop/__init__.py")!r}
                    return importlib.util.spec_from_file_location(name, file) if name == "shop" else None
            sys.meta_path.append(Editable)
            """
        write({"benchmarks/new.py": textwrap.dedent(finder) + "from work import work\n"})
    before = everything(repository)
    source = resolve("benchmarks/work.py" if install == "path" else "benchmarks/new.py")
    sources = Revisions(source, "old,main,.").check_out(tmp_path)
    first, second = paired(launcher.plan(sources["."]), sources).points
    assert [(case.point, case.variant) for case in first] == [
        ({"way": "a"}, {"ref": ref}) for ref in ("old", "main", ".")
    ]
    for case, name in zip(first, ("old", "main", "tree"), strict=True):
        with launcher.host(timing.open_timer, case, "cpu") as worker:
            assert worker.remote.facts().notes == {"version": name, "config": name, "data": "rows"}
    with pytest.raises(tg.Skip, match="no such case"):
        launcher.host(timing.open_timer, second[0], "cpu")
    assert everything(repository) == before


def test_the_command_fails_a_script_whose_answer_has_changed(repository, cli):
    text = """
        import torch
        net = torch.nn.Linear(2, 2)
        while True:
            net(torch.ones(2) * SCALE)
        """
    write({"tools/__init__.py": "", "tools/serve.py": text.replace("SCALE", "1")})
    git("add", ".")
    git("commit", "-m", "serve")
    write({"tools/serve.py": text.replace("SCALE", "2")})
    quick = "--threads 1 --rounds 2 --budget 0.05 --warmup 0 --max-warmup 0.1 --json -"
    done = cli(*f"bench --script -m tools.serve --refs HEAD,. --fail-above 900 {quick}".split())
    assert done.returncode == 1, done.stderr
    assert "at . gives another answer than at HEAD" in json.loads(done.stdout)["findings"][0]["message"]


def test_a_workload_in_a_folder_imports_the_package_in_the_current_one(write_workload, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"shop/__init__.py": "", "benchmarks/keep": ""})
    path = write_workload("import shop\n@tg.workload\ndef work(): return int", "benchmarks/work.py")
    with tg.workers.launcher.Launcher() as own:
        assert len(own.plan(resolve(path)).cases) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refs": "main,mian"}, "unknown revision 'mian'"),
        ({"refs": ["main", "--all"]}, "unknown revision '--all'"),
        ({"refs": "main"}, "two revisions or more"),
        ({"fail_above": 5}, "add --refs"),
        ({"refs": "main,.", "fail_above": -1}, "0 or more"),
    ],
)
@pytest.mark.parametrize("command", ["bench", "profile"])
def test_bad_revisions_are_refused_before_anything_runs(repository, monkeypatch, command, options, message):
    monkeypatch.setattr(f"torchgauge.api.{command}.launcher_for", None)
    with pytest.raises(InputError, match=message):
        getattr(tg, command)("benchmarks/work.py", **options)


def test_no_repository_is_refused(write_workload, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", os.fspath(tmp_path.parent))
    with pytest.raises(InputError, match="needs a git repository"):
        tg.bench(write_workload(""), refs="main,HEAD")


def test_a_gate_that_failed_before_an_interrupt_fails_an_assert(launcher):
    record = BenchRecord(target="w", environment=launcher.environment("cpu"), options=Options(), results=[])
    record.complete = False
    assert record
    record.findings = [Code.REGRESSED.error("The gate of 3% failed.", "", {})]
    assert not record


def test_the_gate_judges_each_later_revision():
    def judged(slower=None, status="ok", first="ok", gate=3):
        speedup = slower and Interval(*(1 / (1 + each / 100) for each in slower))
        point = [
            CaseResult(workload="w", point={}, variant={"ref": "main"}, status=first),
            CaseResult(workload="w", point={}, variant={"ref": "HEAD"}, status=status, speedup=speedup),
        ]
        (found,) = ref_gate.judge([point], gate)
        return found

    assert "w at HEAD is 5.0% slower (1.0% to 9.0%)" in judged((5, 9, 1)).message
    assert [judged(each).severity for each in ((5, 9, 1), (5, 12, -2), (2.5, 3, 2))] == [
        "error",
        "warning",
        "info",
    ]
    assert judged((1, 1.6, 0.4), gate=0.5).code == Code.GATE_PASSED
    assert judged(status="failed").code == judged(first="failed").code == Code.REGRESSED
