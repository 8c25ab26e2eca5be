"""One rank of a job: what its capture logs, and what the estimate makes of it."""

import importlib
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import torchgauge as tg
from torchgauge.cli import main
from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.estimates.capture.reads import CannotCapture
from torchgauge.estimates.capture.session import FakeRun
from torchgauge.estimates.parallel.pretence.branches import first_branch
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate
from torchgauge.records.job import MOST_RANKS, Job
from torchgauge.workloads.scripts import reading

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH, BLOCKS, TOKENS = 2048, 3, 16384
BLOCK_BYTES = 4 * (8 * WIDTH * WIDTH + 5 * WIDTH)
MODEL_BYTES = BLOCKS * BLOCK_BYTES


def model():
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))

    return nn.Sequential(*(block() for _ in range(BLOCKS)))


def training(net, optimizer=None):
    optimizer, x = optimizer or torch.optim.AdamW(net.parameters()), torch.randn(TOKENS, WIDTH, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = net(x).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def logged(setup, job):
    with FakeRun(devices.find("h100-sxm"), job) as run:
        return run.step(tg.Step(setup(), items=TOKENS))


def priced(log, device="h100-sxm", host_speed=100, **changes):
    """By default the host is so fast that only the GPU and its links matter."""
    gpu = devices.with_host_speed(devices.find(device), host_speed)
    step = PricedStep(replace(log, job=replace(log.job, **changes)) if changes else log, gpu)
    return summarize(step, Estimate(workload="", point={}, variant={}, device=device, status="ok"))


def estimated(setup, *job, **options):
    return priced(logged(setup, Job(*job, **options)))


def traffic(result):
    """The bytes of all calls, by collective, ranks and nodes."""
    sums = Counter()
    for each in result.rank_cost.collectives:
        sums[each.name, each.ranks, each.nodes] += each.bytes * each.calls
    return sums


def ddp(**options):
    distributed.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    return DistributedDataParallel(model().cuda(), device_ids=[0], **options)


def sharded(*shape, **options):
    mesh = distributed.init_device_mesh("cuda", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    with torch.device("meta"):
        net = model()
    for part in (*net, net):
        fsdp.fully_shard(part, mesh=mesh, **options)
    net.to_empty(device="cuda")
    nn.init.normal_(net[0][0].weight)
    return net


@pytest.fixture(scope="module")
def ddp_log():
    return logged(lambda: training(ddp()), Job(16))


def test_ddp_reduces_each_gradient_once_and_hides_most_of_it(ddp_log):
    result = priced(ddp_log)
    assert traffic(result) == {("all_reduce", 16, 2): MODEL_BYTES}
    assert 0 < result.exposed_communication_s < result.communication_s / 2
    assert result.memory["buckets"] == result.memory["parameters"] == MODEL_BYTES
    assert "buckets" in {each.role for each in result.peak_tensors}
    assert result.items_per_s == pytest.approx(16 * TOKENS / result.step_s)
    assert result.low_s < result.step_s < result.high_s
    assert result.forward_s + result.backward_s + result.optimizer_s == pytest.approx(result.step_s)


def test_a_slow_network_is_exposed_and_the_timeline_shows_it(ddp_log):
    fast, slow = (priced(ddp_log, network_gbps=gbps) for gbps in (3200, 10))
    assert slow.communication_s == pytest.approx(MODEL_BYTES / (10e9 / 8) / 0.85, rel=0.05)
    waiting = slow.exposed_communication_s - fast.exposed_communication_s
    assert slow.step_s - fast.step_s == pytest.approx(waiting)
    assert slow.bound == "communication"
    overlap = slow.rank_cost.overlap
    assert sum(overlap.exposed) / len(overlap.exposed) == pytest.approx(waiting / slow.step_s, abs=0.02)
    assert overlap.exposed[0] == 0


def test_waits_that_a_slow_host_would_cause_anyway_are_the_hosts(ddp_log):
    result = priced(ddp_log, host_speed=0.01, network_gbps=40)
    assert result.exposed_communication_s < result.communication_s / 2
    assert "communication" not in {result.bound, *(row.bound for row in result.operators)}


def test_no_sync_leaves_only_the_last_pass_to_reduce():
    def setup():
        net = ddp()
        last, x = training(net), torch.randn(TOKENS, WIDTH, device="cuda")

        def step():
            with net.no_sync():
                net(x).sum().backward()
            last()

        return step

    assert traffic(estimated(setup, 8)) == {("all_reduce", 8, 1): MODEL_BYTES}


def test_a_compressing_hook_halves_the_traffic_and_still_overlaps():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def setup():
        net = ddp(gradient_as_bucket_view=True)
        net.register_comm_hook(None, fp16_compress_hook)
        return training(net)

    result = estimated(setup, 16, network_gbps=400)
    assert traffic(result) == {("all_reduce", 16, 2): MODEL_BYTES // 2}
    assert 0 < result.exposed_communication_s < result.communication_s / 2


def test_synchronised_batch_norm_gathers_its_statistics():
    def setup():
        distributed.init_process_group()
        return training(nn.Sequential(nn.Linear(WIDTH, 8), nn.SyncBatchNorm(8)).cuda())

    result = estimated(setup, 4)
    assert {name for name, *_ in traffic(result)} == {"all_gather", "all_reduce"}
    assert result.rank_cost.replicas == 4


def test_fsdp2_gathers_twice_in_its_own_precision_and_prefetches():
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    result = estimated(lambda: training(sharded(8, mp_policy=policy)), 8)
    assert traffic(result) == {("all_gather", 8, 1): MODEL_BYTES, ("reduce_scatter", 8, 1): MODEL_BYTES}
    assert result.memory["parameters"] == pytest.approx(MODEL_BYTES / 8, rel=0.001)
    assert result.memory["optimizer_state"] == pytest.approx(MODEL_BYTES / 4, rel=0.001)
    assert BLOCK_BYTES / 2 <= result.memory["gathered_parameters"] <= 3.01 * BLOCK_BYTES / 2
    assert 0 < result.exposed_communication_s < 0.7 * result.communication_s
    assert not result.unpriced


def test_hybrid_sharding_crosses_nodes_with_only_a_shard():
    assert traffic(estimated(lambda: training(sharded(4, 8)), 32)) == {
        ("all_gather", 8, 1): 2 * MODEL_BYTES,
        ("reduce_scatter", 8, 1): MODEL_BYTES,
        ("all_reduce", 4, 4): MODEL_BYTES // 8,
    }


def test_the_log_does_not_grow_with_the_ranks():
    few, many = (logged(lambda n=ranks: training(sharded(n)), Job(ranks)) for ranks in (8, 2048))
    assert len(few.events) == len(many.events)


def test_fsdp1_is_followed_too():
    def setup():
        distributed.init_process_group("nccl")
        policy = fsdp.wrap.ModuleWrapPolicy({nn.Sequential})
        return training(fsdp.FullyShardedDataParallel(model(), auto_wrap_policy=policy, device_id=0))

    result = estimated(setup, 4)
    assert traffic(result) == {("all_gather", 4, 1): 2 * MODEL_BYTES, ("reduce_scatter", 4, 1): MODEL_BYTES}
    assert result.memory["parameters"] == pytest.approx(MODEL_BYTES / 4, rel=0.001)
    assert result.exposed_communication_s < result.communication_s


def test_tensor_parallel_ranks_share_their_items_and_wait_for_each_sum():
    def setup():
        mesh, net = distributed.init_device_mesh("cuda", (4,)), model().cuda()
        for block in net:
            tp.parallelize_module(block, mesh, {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()})
        return training(net)

    result = priced(log := logged(setup, Job(4)))
    assert priced(log, host_speed=0.1).bound == "host"  # The GPU waits for DTensor instead.
    assert {key[:2] for key in traffic(result)} == {("all_reduce", 4)}
    assert sum(each.calls for each in result.rank_cost.collectives) == 2 * BLOCKS - 1
    assert result.items_per_s == pytest.approx(TOKENS / result.step_s)
    assert result.exposed_communication_s == pytest.approx(result.communication_s, rel=0.05)


@pytest.mark.parametrize("style", ["blocking", "handle", "functional", "stream"])
def test_overlap_comes_from_the_program(style):
    from torch.distributed import _functional_collectives as functional

    def setup():
        distributed.init_process_group("nccl")
        buffer, x = torch.zeros(2**24, device="cuda"), torch.zeros(8192, 8192, device="cuda")
        side = torch.cuda.Stream()

        def step():
            if style == "functional":
                total = functional.all_reduce(buffer, "sum", distributed.group.WORLD)
                return x @ x, total + 1
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side if style == "stream" else None):
                work = distributed.all_reduce(buffer, async_op=style == "handle")
            x @ x
            if work:
                work.wait()
            torch.cuda.current_stream().wait_stream(side)
            return buffer + 1

        return step

    result = estimated(setup, 8)
    share = result.exposed_communication_s / result.communication_s
    assert share == pytest.approx(1) if style == "blocking" else share < 0.4


def test_small_values_come_back_as_if_every_rank_held_the_same():
    seen = []

    def setup():
        distributed.init_process_group("nccl")
        pair = distributed.new_group([0, 8], backend="gloo")

        def step():
            count, most, objects = torch.tensor(3, device="cuda"), torch.tensor(3), [None] * 16
            distributed.all_reduce(count)
            distributed.all_reduce(most, distributed.ReduceOp.MAX, pair)
            distributed.all_gather_object(objects, "hello")
            distributed.barrier()
            seen.append((count.item(), most.item(), objects[-1], os.environ["LOCAL_WORLD_SIZE"]))

        return step

    assert ("all_reduce", 2, 2) in traffic(estimated(setup, 16))
    assert seen[-1] == (48, 3, "hello", "8")
    assert not distributed.is_initialized()
    assert "WORLD_SIZE" not in os.environ


def test_a_fake_group_of_the_codes_own_needs_no_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def setup():
        distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
        return training(DistributedDataParallel(model().cuda()))

    assert priced(logged(setup, None)).ranks == 4
    with pytest.raises(CannotCapture, match="a group of 4 ranks, and --ranks is 8"):
        logged(setup, Job(8))


def test_a_compiled_rank_keeps_its_collectives():
    def setup():
        net = sharded(8)
        for block in net:
            block.compile()
        return training(net)

    log = logged(setup, Job(8))
    assert any(event.issued == "compiled" for event in log.events)
    assert traffic(priced(log)) == {
        ("all_gather", 8, 1): 2 * MODEL_BYTES,
        ("reduce_scatter", 8, 1): MODEL_BYTES,
    }


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_parallel_gives_what_the_same_code_gives_when_written_for_it(strategy):
    def for_one_gpu():
        assert "RANK" not in os.environ
        return training(model().cuda())

    applied = estimated(for_one_gpu, 8, parallel=strategy)
    written = estimated(lambda: training(ddp() if strategy == "ddp" else sharded(8)), 8)
    assert traffic(applied) == traffic(written)
    assert applied.memory == written.memory
    assert applied.step_s == pytest.approx(written.step_s, rel=0.01)


def test_parallel_keeps_tied_weights_together_and_allows_unused_ones():
    def setup():
        net = model().cuda()
        net[2][0].weight = net[0][0].weight
        net[1][1].spare = nn.Parameter(torch.zeros(8, device="cuda"))
        return training(net)

    tied = MODEL_BYTES - 16 * WIDTH * WIDTH
    for strategy, name in (("fsdp", "reduce_scatter"), ("ddp", "all_reduce")):
        assert traffic(estimated(setup, 8, parallel=strategy))[name, 8, 1] == pytest.approx(tied, rel=0.001)


def test_the_memory_of_a_rank_is_what_an_h200_held(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    row = {"model": "gpt2", "batch": 8, "size": 512, "parallel": "fsdp", "ranks": 4, "checkpoint": "False"}
    memory = importlib.import_module("parallel_steps").memory
    result = priced(logged(lambda: memory(row), Job(4)), "h200-sxm")
    assert result.peak_bytes == pytest.approx(5_410_469_888, rel=0.03)
    assert result.reserved_bytes == pytest.approx(6_780_092_416, rel=0.06)


def test_a_long_job_slows_only_hoppers_products():
    log = logged(lambda: training(model().cuda()), Job(1))
    for device, low, high in (("h100-sxm", 1.05, 1.4), ("a100-sxm-80", 0.999, 1.001)):
        assert low < priced(log, device).step_s / priced(replace(log, job=None), device).step_s < high


class Centred(nn.Module):
    def forward(self, x):
        distributed.all_reduce(centre := x.detach().sum(0, keepdim=True))
        return x - centre


@pytest.mark.parametrize("shape", [None, (8,), (2, 4)])
def test_ranks_that_average_gradients_have_items_of_their_own_whatever_else_they_sum(shape):
    def setup():
        net = sharded(*shape) if shape else ddp()
        return training(nn.Sequential(net, Centred()))

    assert estimated(setup, 8).rank_cost.replicas == 8


@pytest.mark.parametrize("copies", [1, 2])
def test_ranks_that_only_gather_their_outputs_share_their_items(copies):
    from torch.distributed.tensor import Replicate

    def setup():
        mesh = distributed.init_device_mesh("cuda", (copies, 4), mesh_dim_names=("data", "tensor"))
        net = nn.Sequential(nn.Linear(WIDTH, WIDTH)).cuda()
        tp.parallelize_module(net, mesh["tensor"], {"0": tp.ColwiseParallel(output_layouts=Replicate())})
        return training(fsdp.fully_shard(net, mesh=mesh["data"]) if copies > 1 else net)

    assert estimated(setup, 4 * copies).rank_cost.replicas == copies


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_parallel_reduces_scalars_and_weights_outside_the_called_modules(strategy):
    def setup():
        net, head = model().cuda(), nn.Parameter(torch.zeros(WIDTH, WIDTH, device="cuda"))
        net.scale = nn.Parameter(torch.ones((), device="cuda"))
        net.register_forward_hook(lambda module, _, output: output * module.scale)
        return training(lambda x: net(x) @ head, torch.optim.AdamW([*net.parameters(), head]))

    result = estimated(setup, 8, parallel=strategy)
    sums, whole = traffic(result), 4 * WIDTH * WIDTH + 4
    assert sums["all_reduce", 8, 1] + sums["reduce_scatter", 8, 1] == MODEL_BYTES + whole
    held = MODEL_BYTES / (8 if strategy == "fsdp" else 1) + whole
    assert result.memory["parameters"] == pytest.approx(held, rel=0.001)


def test_groups_keep_the_names_of_their_back_ends_and_gloo_is_flagged():
    def setup():
        distributed.init_process_group("nccl")
        same, gloo, x = distributed.new_group(), distributed.new_group(backend="gloo"), torch.zeros(2**20)
        assert [distributed.get_backend(each) for each in (None, same, gloo)] == ["nccl", "nccl", "gloo"]
        torch.zeros(1, device="cuda")
        return lambda: distributed.all_reduce(x, group=gloo)

    assert any("Gloo is many times slower" in each.message for each in estimated(setup, 8).findings)


def test_an_estimate_makes_no_real_store_group_or_process():
    real, seen = distributed.TCPStore, []

    def setup():
        assert importlib.import_module("torch.distributed.rendezvous").TCPStore is not real
        torch.multiprocessing.spawn(fn=seen.append, nprocs=8)
        torch.multiprocessing.start_processes(seen.append, nprocs=8)
        return lambda: None

    logged(setup, Job(8))
    assert seen == [0, 0]
    assert distributed.TCPStore is real
    with pytest.raises(CannotCapture, match="would run for real"):
        logged(lambda: torch.multiprocessing.spawn(abs), None)
    cpu = replace(devices.find("t4"), backend="cpu")
    with FakeRun(cpu), pytest.raises(CannotCapture, match="only for GPUs"):
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


def pipeline():
    from torch.distributed.pipelining import PipelineStage

    PipelineStage(model(), 0, 8, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (pipeline, "a pipeline schedule"),
        (lambda: distributed.send(torch.zeros(4, device="cuda"), 1), "point-to-point"),
        (lambda: distributed.rpc.init_rpc("worker"), "torch.distributed.rpc"),
        (lambda: distributed.init_device_mesh("cuda", (3, 2)), "a mesh of 3 x 2 GPUs, and the job has 8"),
        (lambda: distributed.init_device_mesh("cuda", (0, 16)), "a mesh of 0 x 16"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(step, words):
    with pytest.raises(CannotCapture, match=rf"test_parallel.py:\d+ .*{words}"):
        logged(lambda: distributed.init_process_group("nccl") or step, Job(8))


@pytest.mark.parametrize(
    ("setup", "job", "words"),
    [
        (lambda: distributed.init_process_group("nccl"), None, "--ranks 8"),
        (lambda: distributed.init_process_group("nccl"), Job(8, parallel="ddp"), "leave out --parallel"),
        (lambda: lambda: torch.zeros(4, device="cuda"), Job(8, parallel="ddp"), "finds no model"),
        (lambda: lambda: None, Job(network_gbps=100), "add --ranks"),
    ],
)
def test_options_that_do_not_suit_the_code_say_what_to_change(setup, job, words):
    with pytest.raises(CannotCapture, match=words):
        logged(setup, job)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": MOST_RANKS + 1}, "from 1 to 16,384 ranks"),
        ({"ranks": [8, 0]}, "not 0"),
        ({"ranks": []}, "empty"),
        ({"ranks": "8,x"}, "8,16,32"),
        ({"ranks": 2.5}, "not 2.5"),
        ({"ranks": 8, "per_node": 0}, "GPUs per node"),
        ({"ranks": 8, "network": float("nan")}, "gigabits"),
        ({"ranks": 8, "parallel": "zero"}, "ddp, fsdp"),
        ({"parallel": "ddp"}, "add --ranks"),
        ({"ranks": 8, "device": "cpu"}, "for GPUs"),
        ({"ranks": 8, "check": True}, "cannot check a job"),
    ],
)
def test_bad_jobs_are_refused_before_anything_runs(options, words):
    with pytest.raises(InputError, match=words):
        tg.estimate("gpt", **{"device": "t4"} | options)


def test_findings_of_a_job(ddp_log):
    def codes(result):
        return [each.code for each in result.findings if "communication" in each.code or "links" in each.code]

    assert codes(priced(ddp_log, network_gbps=3200)) == []
    assert codes(priced(ddp_log, network_gbps=10)) == ["exposed_communication"]
    assert codes(priced(ddp_log)) == ["assumed-links"]
    assert "assumed-links" in codes(priced(ddp_log, "l4", network_gbps=100))
    assert codes(estimated(lambda: training(model().cuda()), 8)) == ["no-communication"]


def test_a_device_file_sets_the_links(ddp_log, tmp_path):
    def seconds(lines):
        (path := tmp_path / "mine.toml").write_text(f'like = "h100-sxm"\n{lines}')
        return priced(ddp_log, str(path)).communication_s

    assert seconds("") == priced(ddp_log).communication_s
    assert seconds("network_gbps = 50") == priced(ddp_log, network_gbps=50).communication_s
    assert seconds('link = "pcie"') > seconds("link_gbs = 100") > 2 * seconds("")


SCRIPT = """
import os, torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = distributed.init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]) // 2 * 2,))
with torch.device("meta"):
    net = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(12)))
for part in (*net, net):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(net.to_empty(device="cuda").parameters(), fused=True)
for _ in range(100):
    loss = net(torch.randn(64, 16384, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    distributed.all_reduce(loss.detach())
distributed.destroy_process_group()
"""


def test_a_list_of_ranks_plans_a_script_for_torchrun(tmp_path):
    from click.testing import CliRunner

    (script := tmp_path / "train.py").write_text(SCRIPT)
    saved, page = tmp_path / "plan.json", tmp_path / "plan.html"
    options = "--device rtx-4090 --ranks 16,2,3,8 --items 1e6 --price rtx-4090=0.5"
    run = CliRunner().invoke(
        main,
        ["estimate", "--script", str(script), *options.split(), "--json", str(saved), "--html", str(page)],
    )
    assert run.exit_code == 0, run.output
    results = tg.load(saved).results
    assert [(each.ranks, each.fits) for each in results] == [(2, False), (3, None), (8, True), (16, True)]
    assert "a mesh of 2 GPUs, and the job has 3" in results[1].findings[0].message
    assert results[-1].cost == pytest.approx(results[-1].hours * 0.5 * 16)
    assert "the fewest GPUs that fit are 8" in " ".join(run.output.split())
    assert all(title in page.read_text() for title in ("Efficiency", "Communication over the step"))


BY_RANK = """
import os, torch
from torch import distributed, nn

distributed.init_process_group("nccl")
rank, local = distributed.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local)
layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2)).to(f"cuda:{{local}}")
net = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), device_ids=[local])
optimizer, x = torch.optim.SGD(layers.parameters(), 0.1), torch.randn(8, 64, device=local)
for step in range(100):
    {forward}
    y.sum().backward()
    optimizer.step()
    {after}
"""


def by_rank(tmp_path, forward="y = net(x)", after=""):
    (path := tmp_path / "train.py").write_text(BY_RANK.format(forward=forward, after=after))
    (result,) = tg.estimate(script=path, device="h100-sxm", ranks=16).results
    return result, {each.code: each for each in result.findings}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"forward": "y = layers[rank // 8](x)"}, "Rank 15 runs"),
        (
            {"after": "if local == 0: (x @ layers[0].weight).sum().backward()"},
            "Rank 0 runs a product at train.py:15",
        ),
        ({"after": "if rank: distributed.all_reduce(x)"}, "Rank 15 runs all_reduce among 16 ranks"),
        ({"after": "if rank > 0: distributed.send(x, 0)"}, "point-to-point"),
    ],
)
def test_a_step_that_differs_by_rank_is_refused(tmp_path, change, words):
    if "all_reduce" in words:
        change |= {"forward": "y = layers[0](x)"}
    result, found = by_rank(tmp_path, **change)
    assert result.status == "failed" and words in found["failed"].message
    assert "run different programs" in found["failed"].message


def test_a_rank_may_log_evaluate_once_and_seed_itself(tmp_path):
    after = "if rank == 0 and step == 0: torch.manual_seed(rank + 1), print((x @ x.T).sum().item())"
    result, found = by_rank(tmp_path, after=after)
    assert result.status == "ok" and "ranks-differ" not in found


def test_rank_0_may_compute_a_metric_or_evaluate_in_every_step(tmp_path):
    result, found = by_rank(tmp_path, after="if rank == 0: print((x @ x.T).sum().item())")
    assert result.status == "ok" and "ranks-differ" not in found
    result, found = by_rank(tmp_path, after="if rank == 0: net.module(x)")
    assert result.status == "ok" and "the time holds" in found["ranks-differ"].advice


def test_the_last_rank_has_its_own_gpu_and_the_objects_of_rank_0(tmp_path):
    lines = (
        "assert x.device.index == x.get_device() == torch.cuda.current_device() == local",
        "told = [{'step': 'next'} if rank == 0 else None]",
        "distributed.broadcast_object_list(told, 0)",
        "assert told == [{'step': 'next'}]",
        "distributed.broadcast_object_list(told, src=3)",
    )
    result, found = by_rank(tmp_path, after="; ".join(lines))
    assert result.status == "ok" and "ranks-differ" not in found


def test_a_rank_with_more_work_or_that_cannot_be_followed_is_flagged(tmp_path):
    result, found = by_rank(tmp_path, "y = net(x.repeat(1 + 2 * (rank > 0), 1))")
    assert result.status == "ok" and found["ranks-differ"].evidence["ratio"] == pytest.approx(3)
    result, found = by_rank(tmp_path, after="assert rank == 0, 'no file'")
    assert result.status == "ok" and "rank 15 could not be followed" in found["ranks-differ"].message


@pytest.mark.parametrize(
    ("line", "branches"),
    [
        ("torch.manual_seed(1 + rank), torch.cuda.set_device(rank % 8)", False),
        ("if rank == 0: print(loss)", False),
        ("if rank == 0: evaluate()", True),
        ("stage = rank // 4", True),
        ("gpu = int(os.environ['LOCAL_RANK']); layer = layers[gpu]", True),
    ],
)
def test_only_code_that_may_branch_on_its_rank_costs_a_second_capture(tmp_path, monkeypatch, line, branches):
    (path := tmp_path / "job.py").write_text(line)
    monkeypatch.setattr(reading, "users_modules", lambda: [SimpleNamespace(__file__=path)])
    assert first_branch() == ("job.py:1" if branches else None)
