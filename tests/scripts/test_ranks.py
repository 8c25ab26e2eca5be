"""Steps that span two gloo ranks on this machine."""

import json
import os
import socket
import subprocess
import sys

import msgspec
import pytest

from torchgauge.errors import InputError
from torchgauge.explain.profile_script import profile_script
from torchgauge.explain.profiling import profile_point
from torchgauge.measure.points import measure_point
from torchgauge.measure.ranked import SlowestRank
from torchgauge.measure.timing import open_timer
from torchgauge.records.options import Options
from torchgauge.records.profile import ProfileOptions
from torchgauge.workers.handle import WorkerError, is_alive
from torchgauge.workloads.sources import resolve

QUICK = Options(rounds=2, budget_s=0.05, warmup_s=0.0, max_warmup_s=0.1)
DDP = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    with open(HERE / "starts", "a") as file:
        print(dist.get_rank(), file=file)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(60):
        model(x.tanh() if dist.get_rank() else x).mean().backward()
        optimizer.step()
    (HERE / "saved").touch()
    """
WORK = """
    import os, time
    import torch.distributed as dist
    RANK = int(os.environ["RANK"])

    @tg.workload(compare={"how": ["plain", "late", "wrong", "dies", "raises", "crashes", "hangs"]})
    def work(how):
        with open(__file__ + ".pids", "a") as file:
            print(os.getpid(), file=file)
        dist.init_process_group("gloo")
        def step():
            if RANK and how == "dies":
                os._exit(7)
            if RANK and how == "crashes":
                os.abort()
            if RANK and how == "hangs":
                time.sleep(600)
            assert not (RANK and how == "raises")
            dist.all_reduce(total := torch.ones(4))
            time.sleep(0.02 * RANK * (how == "late"))
            return total + RANK * (how == "wrong")
        return step
    """


@pytest.fixture
def two_ranks(launcher, monkeypatch):
    monkeypatch.setattr(launcher, "job", SlowestRank(2))
    monkeypatch.setattr(launcher, "_script", None)
    return launcher


def check_each_rank_was_captured_once(results, folder):
    assert [each["point"] for each in results] == [{"rank": 0}, {"rank": 1}]
    assert ["aten::tanh" in {row["name"] for row in each["operators"]} for each in results] == [False, True]
    assert sorted((folder / "starts").read_text().split()) == ["0", "1"]
    assert not (folder / "saved").exists()


def test_under_torchrun_there_is_one_report(write_script, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    ours = [
        "torchgauge",
        "profile",
        "--script",
        write_script(DDP),
        "--json",
        "-",
        "--traces",
        tmp_path / "traces",
    ]
    done = subprocess.run(
        [sys.executable, "-m", *torchrun.split(), "-m", *ours],
        capture_output=True, text=True, timeout=900, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    check_each_rank_was_captured_once(json.loads(done.stdout)["results"], tmp_path)
    assert len(list((tmp_path / "traces").iterdir())) == 2


def test_ranks_starts_a_script_as_torchrun_would(two_ranks, write_script, tmp_path):
    (case,) = two_ranks.plan(resolve(write_script(DDP), True)).cases
    results = profile_script(two_ranks, case, QUICK, ProfileOptions(), lambda _: None, None)
    check_each_rank_was_captured_once(msgspec.to_builtins(results), tmp_path)


def test_a_script_for_several_processes_says_how_to_run_it(profiled):
    with pytest.raises(InputError, match="add --ranks N"):
        profiled("torch.distributed.init_process_group('gloo')")
    with pytest.raises(InputError, match=r"multiprocessing\.spawn"):
        profiled("torch.multiprocessing.spawn(print)")


def test_the_slowest_rank_is_the_time_and_any_rank_can_be_wrong(two_ranks, write_workload):
    plan = two_ranks.plan(resolve(write_workload(WORK)), {"how": ["plain", "late", "wrong"]})
    plain, late, wrong = measure_point(two_ranks, plan.cases, QUICK)
    assert (plain.notes, late.status, wrong.status) == ({"ranks": 2}, "ok", "mismatch")
    assert late.median_s >= 0.02 and "of rank 1" in wrong.findings[0].message


def test_a_workload_is_profiled_in_ranks(two_ranks, write_workload):
    plan = two_ranks.plan(resolve(write_workload(WORK)), {"how": "plain"})
    (result,) = profile_point(two_ranks, plan.cases, QUICK, ProfileOptions(rounds=2, budget_s=0.05))
    assert "c10d::allreduce_" in {each.name for each in result.operators}
    assert "first_rank_only" in {each.code for each in result.findings}


def test_a_rank_that_dies_or_hangs_is_a_failed_row(two_ranks, write_workload, monkeypatch):
    path = write_workload(WORK)
    plan = two_ranks.plan(resolve(path), {"how": ["dies", "raises", "crashes", "hangs"]})
    dies, raises, crashes = measure_point(two_ranks, plan.cases[:3], QUICK)
    monkeypatch.setattr(two_ranks, "timeout_s", 5.0)
    (hangs,) = measure_point(two_ranks, plan.cases[3:], QUICK)
    assert dies.failure.message == "the process exited with status 7 (rank 1)"
    assert raises.failure.message == "AssertionError (rank 1)"
    assert hangs.failure.cause == "timeout" and "time.sleep(600)" in hangs.failure.traceback
    assert crashes.failure.message.endswith("(rank 1)") and "os.abort()" in crashes.failure.traceback
    assert "elastic" not in hangs.failure.traceback + crashes.failure.traceback
    assert not any(map(is_alive, map(int, path.with_suffix(".py.pids").read_text().split())))


def test_a_wrong_gradient_on_the_last_rank_alone_is_a_mismatch(two_ranks, write_workload):
    source = """
        import os
        RANK = int(os.environ["RANK"])

        @tg.workload(compare={"how": ["plain", "same", "wrong"]})
        def work(how):
            model, x = torch.nn.Linear(8, 8), torch.randn(4, 8) + RANK
            def step():
                model.zero_grad()
                loss = model(x).square().sum()
                (loss * (1 + RANK * (how == "wrong"))).backward()
                return loss
            return step
        """
    _, same, wrong = measure_point(two_ranks, two_ranks.plan(resolve(write_workload(source))).cases, QUICK)
    assert (same.status, same.agreement, wrong.status) == ("ok", "confirmed", "mismatch")
    assert "on rank 1" in wrong.findings[0].message


SHARDED = """
    from torch import nn, distributed
    from torch.distributed import fsdp, tensor

    @tg.workload(compare={"how": HOWS})
    def work(how):
        distributed.init_process_group("gloo")
        mesh = tensor.init_device_mesh("cpu", (2,))
        net, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(4, 6)
        net[2].requires_grad_(how != "frozen")
        if how == "ddp":
            net = nn.parallel.DistributedDataParallel(net)
        elif how == "tensor":
            from torch.distributed.tensor import parallel as tp
            tp.parallelize_module(net, mesh, {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()})
        else:
            for part in net[0], net:
                fsdp.fully_shard(part, mesh=mesh)
        # So small a rate that the loss shows nothing.
        optimizer = torch.optim.Adam(net.parameters(), 1e-6 * (1 + (how == "doubled")))
        def step():
            loss = (net(x) + 50).square().mean()
            loss.backward()
            if how != "idle":
                optimizer.step()
            optimizer.zero_grad()
            return loss.detach()
        return step
    """


@pytest.mark.parametrize(
    ("hows", "agree"), [(["ddp", "fsdp", "tensor"], True), (["fsdp", "idle", "doubled", "frozen"], False)]
)
def test_sharded_parameters_are_checked_whole(two_ranks, write_workload, hows, agree):
    plan = two_ranks.plan(resolve(write_workload(SHARDED.replace("HOWS", repr(hows)))))
    _, *others = measure_point(two_ranks, plan.cases, QUICK)
    for each in others:
        assert (each.status, each.agreement == "confirmed") == ("ok" if agree else "mismatch", agree)


def test_a_rank_that_ends_early_is_named_and_not_the_one_that_waits(two_ranks, write_script):
    script = write_script(DDP.replace("range(60)", "range(2 if dist.get_rank() else 60)"))
    (case,) = two_ranks.plan(resolve(script, True)).cases
    with two_ranks.host(open_timer, case, "cpu") as worker:
        worker.remote.advance(1)
        worker.timeout_s = 3.0
        with pytest.raises(WorkerError) as caught:
            worker.remote.advance(5)
    assert "rank 1 ended after 2 steps, and left rank 0 waiting" in caught.value.failure.message
