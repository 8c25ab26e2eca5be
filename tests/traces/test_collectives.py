"""The table of collectives, and what the traces of several ranks say of waiting and of who was late."""

import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchgauge as tg

MIB = 1 << 20
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def collective(trace, at, start, dur, name="allreduce", sizes=(MIB, MIB), ranks=(0, 1, 2, 3), dtype="Float"):
    """As torch 2.2 and later record it."""
    trace.launch("record_param_comms", at, "ncclDevKernel_Generic", start, dur, stream=8)
    trace.events[-1]["args"] |= {
        "Collective name": name, "In msg nelems": sizes[0], "Out msg nelems": sizes[1], "dtype": dtype,
        "Group size": len(ranks), "Process Group Name": "0", "Process Group Ranks": str(list(ranks)),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("recorded", "sizes", "name", "factor"),
    [
        ("allreduce", (MIB, MIB), "all_reduce", 1.5),
        ("_allgather_base", (MIB // 4, MIB), "all_gather", 0.75),
        ("allgather_into_tensor_coalesced", (MIB // 4, MIB), "all_gather", 0.75),
        ("_reduce_scatter_base", (MIB, MIB // 4), "reduce_scatter", 0.75),
        ("all_to_allv", (MIB, MIB), "all_to_all", 0.75),
        ("broadcast", (MIB, MIB), "broadcast", 1),
        ("recv", (MIB, MIB), "send_recv", 1),
    ],
)
def test_bus_bandwidth_is_that_of_nccl_tests(sketch, recorded, sizes, name, factor):
    trace = sketch()
    trace.metadata["deviceProperties"] = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    for start in trace.steps(2, 1000):
        collective(trace, start, start + 10, 100, recorded, sizes, dtype="BFloat16")
    (row,) = tg.trace(trace).results[0].collectives
    assert (row.name, row.bytes, row.ranks, row.calls, row.total_us) == (name, 2 * MIB, 4, 2, 200)
    assert row.bus_bytes_per_s == pytest.approx(factor * 2 * MIB / 100e-6)
    assert 300e9 < row.link_bytes_per_s < 450e9


@pytest.mark.parametrize(
    "damage", [{"In msg nelems": 10**400, "Out msg nelems": -5}, {"In msg nelems": [], "Out msg nelems": "x"}]
)
def test_a_size_that_makes_no_sense_is_unknown(sketch, damage):
    trace = sketch()
    collective(trace, 1, 10, 100)
    trace.events[-1]["args"] |= damage | {"dtype": 3}
    record = tg.trace(trace)
    assert [(row.bytes, row.bus_bytes_per_s) for row in record.results[0].collectives] == [(None, None)]
    assert "A size is blank" in " ".join(str(record).split())


def test_public_traces(public_data):
    def rows(name):
        found = tg.trace(public_data("traces") / f"{name}.json.gz").results[0].collectives
        return {(each.name, each.bytes, each.ranks): each for each in found}

    slow = rows("mi300x_resnet_rccl")["all_reduce", 2 * 2873320, 8]
    assert slow.calls == 3 and slow.bus_bytes_per_s == pytest.approx(1.75 * 5.75e6 / 6.78e-3, rel=0.01)
    assert slow.link_bytes_per_s > 200 * slow.bus_bytes_per_s
    # This older trace gives only shapes, by which a gather spans 8 of its 16 ranks.
    assert rows("a100_graphs_triton_nccl")["all_gather", 65536 * 384 * 4, 8].calls == 5
    assert rows("cpu_gloo_rank34")["all_reduce", 2082411 * 4, 300].link_bytes_per_s is None


def job(sketch, delays, groups=None, clocks=None, cause="enumerate(DataLoader)#next"):
    """Each rank loses its delay, computes for 300 us, and joins an all-reduce whose transfer takes 100."""
    traces = [sketch() for _ in delays]
    for rank, (trace, delay) in enumerate(zip(traces, delays, strict=True)):
        group = next(each for each in groups or [range(len(delays))] if rank in each)
        trace.metadata["distributedInfo"] = {"rank": rank, "world_size": len(delays)}
        waits = max(delays[each] for each in group) - delay
        for start in trace.steps(3, 420 + delay + waits):
            trace.note(cause, start, delay)
            trace.launch("aten::mm", start + delay, "gemm", start + delay + 10, 300)
            collective(trace, start + delay + 10, start + delay + 310, 100 + waits, ranks=group)
        for event in trace.events:
            event["ts"] += clocks[rank] if clocks else 0
    return traces


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations([0, 10, 20, 600]), st.lists(st.integers(0, 10**9), min_size=4, max_size=4))
def test_waiting_is_told_from_transfer_whatever_the_clocks(sketch, delays, clocks):
    record = tg.trace(job(sketch, delays, clocks=clocks))
    (row,) = record.matched_collectives
    assert (row.calls, row.transfer_us, row.waiting_us) == (3, 300, 3 * (600 + 590 + 580) / 4)
    assert row.bus_bytes_per_s == pytest.approx(1.5 * 4 * MIB / 100e-6)
    (late,) = record.late_ranks
    assert (late.rank, late.calls, late.delay_us, late.doing) == (
        delays.index(600),
        3,
        590,
        "waiting for input",
    )
    assert "590 µs a step more than the others waiting for input" in record.findings[0].message


def test_each_group_has_its_own_late_rank(sketch):
    record = tg.trace(job(sketch, [0, 500, 200, 0], groups=[(0, 1), (2, 3)], cause="log metrics"))
    assert [(each.rank, each.delay_us, each.doing) for each in record.late_ranks] == [
        (1, 500, "in log metrics"), (2, 200, "in log metrics"),
    ]  # fmt: skip


def test_a_step_in_which_a_rank_lost_a_collective_is_not_matched(sketch):
    traces = job(sketch, [0, 500])
    collective(traces[0], 1001, 1002, 5, ranks=(0, 1))
    assert [(each.calls, each.transfer_us) for each in tg.trace(traces).matched_collectives] == [(2, 200)]


def test_two_real_gloo_ranks(tmp_path):
    source = """
        import os, sys, time, torch, torch.distributed as dist

        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
        x = torch.ones(1000)
        with torch.profiler.profile(record_shapes=True) as profiler:
            dist.barrier()
            for step in range(3):
                with torch.profiler.record_function(f"ProfilerStep#{step}"):
                    with torch.profiler.record_function("save checkpoint"):
                        time.sleep(0.5 * rank)
                    dist.all_reduce(x.sin())
        profiler.export_chrome_trace(f"{sys.argv[1]}/{rank}.json")
        dist.barrier()
        os._exit(0 if rank else os.wait()[1])
    """
    command = [sys.executable, "-c", textwrap.dedent(source), tmp_path]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK})
    record = tg.trace(tmp_path / "0.json", tmp_path / "1.json")
    (row,) = record.matched_collectives
    assert (row.name, row.bytes, row.ranks, row.calls) == ("all_reduce", 4000, 2, 3)
    assert (record.late_ranks[0].rank, record.late_ranks[0].doing) == (1, "in save checkpoint")


def gloo_job(sketch, name, inputs, groups=()):
    """Gloo records only the tensors that each rank gave."""
    traces = [sketch() for _ in inputs]
    for rank, (trace, dims) in enumerate(zip(traces, inputs, strict=True)):
        config = [{"pg_size": len(each), "ranks": each} for each in groups if rank in each]
        trace.metadata["distributedInfo"] = {"rank": rank, "world_size": len(inputs), "pg_config": config}
        for start in trace.steps(2, 1000):
            trace.note(f"gloo:{name}", start + 10, 100)
            trace.events[-1]["args"] = {"Input Dims": dims, "Input type": ["float"] * len(dims)}
    return tg.trace(traces)


@pytest.mark.parametrize(
    ("groups", "ranks", "compared"),
    [
        ([], 4, [4]),
        ([[0], [0, 1, 2, 3]], 4, [4]),
        ([[0, 1], [2, 3]], None, [2]),
        ([[0, 1], [2, 3], [0, 2], [1, 3]], None, []),
    ],
)
def test_a_collective_that_a_subgroup_may_have_run_is_not_given_to_all_ranks(sketch, groups, ranks, compared):
    record = gloo_job(sketch, "all_reduce", [[[100]]] * 4, groups)
    (row,) = record.results[0].collectives
    assert (row.bytes, row.ranks) == (400, ranks)
    assert bool(row.bus_bytes_per_s) == bool(ranks)
    assert [each.ranks_given for each in record.matched_collectives] == compared


@pytest.mark.parametrize(("name", "inputs"), [("gather", [[[100]]] * 2), ("scatter", [[], [[100], [100]]])])
def test_a_rooted_collective_has_the_size_of_the_roots_buffer(sketch, name, inputs):
    record = gloo_job(sketch, name, inputs)
    assert record.results[1].collectives[0].bytes == record.matched_collectives[0].bytes == 800


def test_a_barrier_has_the_ranks_of_its_group(sketch):
    trace = sketch()
    trace.metadata["distributedInfo"] = {"rank": 0, "world_size": 8}
    collective(trace, 1, 10, 100, "barrier", (1, 1), ranks=(0, 1))
    assert [(row.bytes, row.ranks) for row in tg.trace(trace).results[0].collectives] == [(None, 2)]


def test_ranks_that_never_met_are_not_matched(sketch):
    record = tg.trace(job(sketch, [0, 500])[0], job(sketch, [0, 9000])[1])
    assert (record.matched_collectives, record.late_ranks) == ([], [])
    assert "unrelated_ranks" in [each.code for each in record.findings]


def test_two_runs_of_the_same_ranks_are_not_matched_but_a_copy_is_harmless(sketch):
    record = tg.trace(job(sketch, [0, 500]), job(sketch, [500, 0]))
    assert not record.late_ranks and "same step of rank 0" in " ".join(str(record).split())
    record = tg.trace(job(sketch, [0, 500]), job(sketch, [0, 500]))
    assert [(each.rank, each.delay_us) for each in record.late_ranks] == [(1, 500)]
