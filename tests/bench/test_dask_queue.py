"""Which Dask worker gets which task. All run in this process, on the loopback address."""

import asyncio
import sys
import threading
from contextlib import ExitStack

import pytest

from torchgauge.errors import InputError, MachineError
from torchgauge.workers.dask_queue import DaskQueue, connect

distributed = pytest.importorskip("distributed")


@pytest.fixture
def scheduler():
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, processes=False, silence_logs=50, **settings) as cluster:
        yield cluster


@pytest.fixture
def start(scheduler):
    """`start(name)` adds a worker."""

    async def started(name, threads):
        address, host = scheduler.scheduler_address, "127.0.0.1"
        return await distributed.Worker(
            address, name=name, nthreads=threads, host=host, dashboard_address=f"{host}:0", memory_limit=0
        )

    def start(name, threads=1):
        worker = scheduler.sync(started, name, threads)
        stack.callback(scheduler.sync, worker.close, executor_wait=False)
        return worker

    with ExitStack() as stack:
        yield start


@pytest.fixture
def outcomes(scheduler, monkeypatch):
    """`outcomes(task, count)` queues `task(worker, number)`, which shares the test's variables."""
    monkeypatch.setattr("torchgauge.workers.dask_queue._POLL_S", 0.02)
    monkeypatch.setattr(distributed, "test_task", None, raising=False)

    def call(number):
        return sys.modules["distributed"].test_task(sys.modules["distributed"].get_worker(), number)

    def outcomes(task, count, wait_s=0.0):
        distributed.test_task = task
        with connect(scheduler.scheduler_address) as client:
            yield from DaskQueue(client, call, [(number,) for number in range(count)], wait_s).outcomes()

    return outcomes


def end(worker):
    asyncio.run_coroutine_threadsafe(worker.close(executor_wait=False), worker.loop.asyncio_loop).result()


def test_a_machine_has_one_task_at_once_and_its_workers_take_turns(start, outcomes):
    start("wide", threads=16), start("narrow")
    machine = threading.Lock()

    def task(worker, _):
        assert len(worker.state.executing) == 1 and machine.acquire(blocking=False)
        machine.release()
        return worker.name

    assert sorted(outcomes(task, 6)) == ["narrow"] * 3 + ["wide"] * 3


def test_machines_work_side_by_side_whatever_their_threads(start, outcomes, monkeypatch):
    monkeypatch.setattr("torchgauge.workers.dask_queue._host", lambda worker: worker)
    start("wide", threads=16), start("narrow")
    both = threading.Barrier(2, timeout=120)
    names = outcomes(lambda worker, _: (both.wait(), worker.name)[1], 4)
    assert sorted(names) == ["narrow"] * 2 + ["wide"] * 2


@pytest.mark.parametrize("error", [MachineError("no GPU"), ModuleNotFoundError("torchgauge")])
def test_a_worker_that_cannot_measure_costs_no_task(start, outcomes, error):
    start("bad"), start("good")

    def task(worker, number):
        if worker.name == "bad":
            raise error
        return number

    assert sorted(outcomes(task, 4)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("error", "words"),
    [(MachineError("no GPU"), "no worker can measure: no GPU"), (InputError("no"), "^no$")],
)
def test_what_no_worker_accepts_is_an_error(start, outcomes, error, words):
    start("a"), start("b")

    def task(*_):
        raise error

    with pytest.raises(InputError, match=words):
        list(outcomes(task, 3))


def test_a_task_that_fails_everywhere_is_lost_alone(start, outcomes):
    start("a"), start("b")
    *results, lost = sorted(outcomes(lambda _, number: 2 // number, 3), key=str)
    assert (results, type(lost)) == ([1, 2], ZeroDivisionError)


def test_a_task_that_ends_its_workers_does_not_end_them_all(start, outcomes):
    for name in "abcd":
        start(name)
    lost, result = outcomes(lambda worker, number: number or end(worker), 2)
    assert ("3 workers ended" in str(lost), result) == (True, 1)


def test_a_replacement_carries_on_and_without_one_the_rest_is_lost(start, outcomes):
    for wait_s in (0.0, 300.0):
        worker = start(f"first {wait_s}")
        results = outcomes(lambda _, number: number, 3, wait_s)
        assert next(results) == 0
        end(worker)
        if wait_s:
            threading.Timer(0.2, start, ["second"]).start()
        assert list(map(str, results)) == (
            ["1", "2"] if wait_s else ["the cluster has had no usable worker for 0 s"]
        )


def test_an_adaptive_cluster_sees_the_backlog(scheduler, outcomes):
    scheduler.adapt(minimum=0, maximum=1, interval="20ms", wait_count=1000)
    assert list(outcomes(lambda _, number: number, 2)) == [0, 1]


def test_a_client_that_has_lost_its_scheduler_loses_the_rest(scheduler, start):
    start("a")
    with connect(scheduler.scheduler_address) as client:
        results = DaskQueue(client, abs, [(0,), (1,), (2,)], 0.0).outcomes()
        assert next(results) == 0
        client.close()  # as it does itself, once it has given up reconnecting
        assert [type(each) for each in results] == [ConnectionError]
