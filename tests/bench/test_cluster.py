"""Sweeps on a real Dask scheduler with two workers, all on the loopback address, and on other executors."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

import torchgauge as tg
from torchgauge.errors import MachineError
from torchgauge.measure import cluster as remote

QUICK = {"rounds": 2, "budget": 0.02, "warmup": 0, "max_warmup": 0.1}
SWEEP = """
    import os, time

    @tg.workload(compare={{"v": ["a", "b"]}}, sweep={{"n": [1, 2, 3]}})
    def work(v, n):
        from neighbour import FILL
        with open({log!r}, "a") as log:
            print(n, os.getpid(), file=log)
        while n == 2 and os.path.exists({log!r} + ".hold"):
            time.sleep(0.05)
        notes = {{"shipped": not __file__.startswith({folder!r})}}
        notes["limit"] = os.getenv("MALLOC_TRIM_THRESHOLD_")
        return tg.Step(lambda: torch.full([n], FILL), notes=notes)
"""


def wait_for(find):
    deadline = time.monotonic() + 180
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture
def sweep(write_workload, tmp_path):
    (tmp_path / "neighbour.py").write_text("FILL = 7")
    log = tmp_path / "log"
    log.touch()
    return write_workload(SWEEP.format(log=str(log), folder=str(tmp_path))), log


@pytest.fixture
def cluster(tmp_path_factory):
    pytest.importorskip("distributed")
    folder = tmp_path_factory.mktemp("cluster")
    local = [
        "--host",
        "127.0.0.1",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "scheduler.json",
    ]

    def dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *local]
        return psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)

    processes = [dask("scheduler", "--port", "0"), *(dask("worker", "--nthreads", "1") for _ in range(2))]
    try:
        file = folder / "scheduler.json"
        address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]
        yield address, processes[1:]
    finally:
        for process in processes:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    member.kill()
            process.wait()


def test_a_killed_dask_worker_loses_nothing_and_doubles_nothing(cluster, sweep):
    (address, workers), (path, log) = cluster, sweep
    hold = log.with_suffix(".hold")
    hold.touch()
    with ThreadPoolExecutor(1) as background:
        running = background.submit(tg.bench, path, cluster=address, **QUICK)
        try:
            held = wait_for(lambda: [line for line in log.read_text().splitlines() if line.startswith("2 ")])
            ancestors = psutil.Process(int(held[0].split()[1])).parents()
            (victim,) = [worker for worker in workers if worker.pid in {each.pid for each in ancestors}]
            for process in [victim, *victim.children()]:
                process.kill()
        finally:
            hold.unlink()
        record = running.result()
    cases = [(each.point["n"], each.variant["v"], each.status) for each in record.results]
    assert cases == [(n, v, "ok") for n in (1, 2, 3) for v in "ab"] and record.passed()
    assert {each.machine for each in record.results} == set(record.machines) == {socket.gethostname()}
    assert record.results[0].notes == {"shipped": True, "limit": str(os.getenv("MALLOC_TRIM_THRESHOLD_"))}


def test_a_sweep_that_outlives_its_workers_keeps_its_points(cluster, sweep, tmp_path):
    (address, workers), (path, log), saved = cluster, sweep, tmp_path / "out.json"
    log.with_suffix(".hold").touch()

    def walltime(record):
        for worker in workers:
            if worker.poll() is None:
                for process in [worker, *worker.children()]:
                    process.kill()
                worker.wait()

    record = tg.bench(path, cluster=address, save=saved, on_point=walltime, worker_wait=0, **QUICK)
    assert [each.point["n"] for each in record.results] == [1, 1] and tg.load(saved) == record
    assert (record.passed(), [each.code for each in record.findings]) == (False, ["point_lost"])


def test_a_worker_without_the_device_is_left_out(cluster, sweep, caplog):
    from distributed import Client

    def lose_the_device():
        from torchgauge.workers.launcher import Launcher

        describe = Launcher.environment
        Launcher.environment = lambda launcher, _: describe(launcher, "cuda:99")

    with Client(cluster[0], set_as_default=False) as client:
        client.wait_for_workers(2, timeout=180)
        client.run(lose_the_device, workers=[next(iter(client.nthreads()))])
    record = tg.bench(sweep[0], cluster=cluster[0], set={"n": [1, 2]}, **QUICK)
    assert record.passed() and len(record.results) == 4
    assert caplog.text.count("is left out: device 'cuda:99' is not available") == 1


def test_a_machine_without_the_device_refuses_its_point(sweep):
    with ThreadPoolExecutor(1) as executor, pytest.raises(MachineError, match="cuda:99"):
        tg.bench(sweep[0], executor=executor, device="cuda:99", set={"n": 1})


def test_any_executor_sends_a_refused_point_again_while_others_finish(monkeypatch):
    refusals = {"never": 0, "once": 1, "always": 99}

    def run_point(name):
        refusals[name] -= 1
        if refusals[name] >= 0:
            raise MachineError("no GPU")
        return name

    monkeypatch.setattr(remote, "run_point", run_point)
    with ThreadPoolExecutor(1) as executor:
        outcomes = remote.distribute(executor, [(name,) for name in refusals])
        assert list(map(str, outcomes)) == ["never", "once", "no GPU"]


def test_an_address_is_no_executor():
    with pytest.raises(tg.InputError, match="cluster=ADDRESS"):
        tg.bench("fusion", executor="scheduler:8786")


def test_any_executor_times_one_point_at_once_and_a_lost_point_can_be_resumed(sweep, tmp_path):
    class Flaky(ThreadPoolExecutor):
        def submit(self, function, cases, *arguments):
            return super().submit(
                *((divmod, 1, 0) if cases[0].point["n"] == 2 else (function, cases, *arguments))
            )

    (path, log), saved = sweep, tmp_path / "out.json"
    with Flaky(3) as executor:
        record = tg.bench(path, executor=executor, save=saved, **QUICK)
    points = [line.split()[0] for line in log.read_text().splitlines()]
    assert sum(before != after for before, after in pairwise(points)) == 1
    assert (record.passed(), [each.code for each in record.findings]) == (False, ["point_lost"])

    with pytest.raises(tg.InputError, match="rounds=2, not 3"):
        tg.bench(path, resume=saved, **QUICK | {"rounds": 3})
    record = tg.bench(path, resume=saved, **QUICK)
    assert record.passed() and [each.point["n"] for each in record.results] == [1, 1, 2, 2, 3, 3]
    assert {each.machine for each in record.results} == {socket.gethostname()}
