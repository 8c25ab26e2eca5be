"""Scripts that give no steps, and commands that make no sense."""

import time

import pytest

import torchgauge as tg
from torchgauge.errors import InputError
from torchgauge.workers.handle import is_alive

BAD = {
    "sys.exit(3)": "train.py exited with status 3 before its first step",
    "os._exit(4)": "train.py failed: the process exited with status 4",
    "raise KeyError('config')": "train.py raised KeyError: 'config'",
    "input('Overwrite? ')": "train.py asked for input",
    "net(x)": "train.py ended without a step: no optimizer stepped",
    "import ctypes; ctypes.string_at(0)": "train.py failed: crashed with SIGSEGV",
    "optimizer = torch.optim.SGD(net.parameters())\nfor _ in range(9): net(x)": "add --step Net",
    "import threading\nthread = threading.Thread(target=torch.optim.SGD(net.parameters()).step)\n"
    "thread.start(); thread.join()": "it trains in another thread",
    "net(x).sum().backward(); torch.optim.SGD(net.parameters()).step()": "ended after 1 step, too few",
}


@pytest.mark.parametrize("text", BAD)
def test_one_message_has_the_cause_and_the_last_output(profiled, text):
    with pytest.raises(InputError) as caught:
        profiled(f"print('loading shard 7')\n{text}")
    assert BAD[text] in str(caught.value)
    assert "Last output:\nloading shard 7" in caught.value.__notes__[0]


def test_a_hang_says_where_and_leaves_no_process(profiled, launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "timeout_s", 4.0)
    with pytest.raises(InputError, match="timed out after 4 s without ending a step") as caught:
        profiled("""
            import subprocess
            (HERE / "pid").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
            print("waiting for the server")
            time.sleep(600)
            """)
    assert "time.sleep(600)" in caught.value.__notes__[0] and "the server" in caught.value.__notes__[0]
    pid, end = int((tmp_path / "pid").read_text()), time.monotonic() + 30
    while is_alive(pid) and time.monotonic() < end:
        time.sleep(0.05)
    assert not is_alive(pid)


def test_a_step_that_is_never_called_is_named(profiled):
    with pytest.raises(InputError, match="'trian_step' twice; it called Net"):
        profiled("for _ in range(5): net(x)", step="trian_step")


@pytest.mark.parametrize(
    "text", ["(HERE / 'ran').touch()", "if __name__ == '__main__': (HERE / 'ran').touch()"]
)
def test_a_script_is_never_run_unasked(launcher, write_script, tmp_path, text):
    with pytest.raises(InputError, match=r"has no workload.*--script train\.py"):
        launcher.plan(tg.workloads.sources.resolve(write_script(text)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile", "Missing argument"),
        ("profile --script absent.py", "cannot read absent.py"),
        ("profile train.py -- --lr 1", "add --script"),
        ("profile train.py --step f", "only a script takes --step"),
        ("profile --script train.py --step f()", "--step takes the name"),
        ("profile --script train.py -m train", "not both"),
        ("bench --script train.py --vary workers=0,4", "no argument of train.py has {workers}"),
        ("bench --script train.py --vary n=1,1 -- {n}", "two values labelled 1"),
    ],
)
def test_a_command_that_makes_no_sense_starts_no_script(cli, write_script, tmp_path, words, message):
    write_script("(HERE / 'ran').touch()")
    done = cli(*words.split(), cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "ran").exists()
