"""What counts as communication, and what the ranks in hand say about a straggler."""

import pytest

import torchgauge as tg


@pytest.mark.parametrize(
    ("operator", "kernel", "part"),
    [
        ("Dispatch", "void dpsk::ep::internode::dispatch<false, 8>(int4*)", "communication"),
        ("Dispatch", "_ZN7deep_ep9intranode8dispatchILi8EEEvP4int4", "communication"),
        ("Dispatch", "void mori::moe::EpCombineIntraNodeKernel<float>(Args)", "communication"),
        ("Dispatch", "void tensorrt_llm::kernels::moeA2ADispatchKernel<8>(int)", "communication"),
        ("Barrier", "barrier_on_stream_kernel_nvshmemi(int)", "communication"),
        ("_Linear", "void userbuffers_fp16_sum_inplace_gpu_rw<8>(int)", "communication"),
        ("_Linear", "kuserbuffers_pushsend(int*)", "communication"),
        ("symm_mem::exchange", "ring_kernel", "communication"),
        ("symm_mem::fused_all_gather_matmul", "ring_kernel", "compute"),
        ("c10d::allreduce_", "vectorized_elementwise_kernel<4>", "compute"),
        ("my::op", "void dpsk::grouped_gemm<128>(int)", "compute"),
        ("my::op", "small_reduce_kernel", "compute"),
        ("my::op", "void step::deep_epilogue<BlockAllReduce>(ncclComm*)", "compute"),
    ],
)
def test_communication_outside_nccl(sketch, operator, kernel, part):
    trace = sketch()
    trace.launch(operator, next(trace.steps(1, 1000)), kernel, 1100, 900)
    result = tg.trace(trace).results[0]
    assert result.parts_us[part] == 900
    assert result.collective_us == result.devices["0"].communication_us or part == "compute"


def job(sketch, compute, size, early=0):
    """A trace per list of compute times. Rank 0 starts its first step `early`, and waits that much longer."""
    traces = [sketch() for _ in compute]
    for rank, (trace, times) in enumerate(zip(traces, compute, strict=True)):
        trace.metadata["distributedInfo"] = {"rank": rank, "world_size": size}
        for number, busy in enumerate(times):
            start, end = 5000 + 1000 * number - early * (rank == number == 0), 6000 + 1000 * number
            trace.note(f"ProfilerStep#{number}", start, end - start)
            trace.launch("aten::mm", start, "gemm", start + 5, busy)
            trace.launch(
                "c10d::allreduce_", start + 10, "ncclKernel", start + 5 + busy, end - start - 5 - busy, 8
            )
    return tg.trace(traces)


@pytest.mark.parametrize(
    ("compute", "size", "early", "code", "words"),
    [
        ([[500], [500]], 2, 400, "straggler_unclear", "may only have started later"),
        ([[500] * 4, [500] * 4], 2, 2000, "straggler_unclear", "4 steps on 2 ranks"),
        ([[900], [500]], 2, 400, "straggler_unclear", "do not wait longer"),
        ([[500], [900]], 8, 0, "straggler_unclear", "1 step on 2 of 8 ranks"),
        ([[500] * 3, [500, 900, 500]], 2, 0, "straggler_unclear", "only 1 of the steps"),
        ([[500] * 3, [900] * 3], 8, 0, "straggler", "Rank 1 is the slowest of the ranks given"),
        ([[500] * 3, [900] * 3], 2, 2000, "straggler", "Rank 1 is the straggler"),
        ([[500], [900]], 2, 0, "straggler", "rests on 1 step"),
    ],
)
def test_a_straggler_is_named_only_on_evidence(sketch, compute, size, early, code, words):
    record = job(sketch, compute, size, early)
    (finding,) = record.findings
    assert finding.code == code and words in finding.message
    assert record.straggler == (record.results[1].file if code == "straggler" else None)


def test_missing_ranks_are_not_vouched_for(sketch):
    assert "among the 2 of 8 ranks given" in str(job(sketch, [[500] * 2] * 2, 8))


def test_the_dlrm_ranks_differ_only_in_their_start(public_data):
    record = tg.trace(public_data("traces") / f"v100_dlrm_rank{rank}.json.gz" for rank in (0, 1))
    assert record.straggler is None
    assert "1 step on 2 of 8 ranks" in record.findings[0].message
