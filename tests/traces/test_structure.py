"""Nesting, links, steps, classes and tables."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchgauge as tg
from torchgauge.operators.classes import kernel_class, operator_class
from torchgauge.traces import budget, nesting
from torchgauge.traces.model import load
from torchgauge.traces.names import short_name, short_names

KINDS = ["cpu_op", "user_annotation", "cuda_runtime", "kernel", "gpu_memcpy"]
NAMES = ["aten::add", "aten::mm", "ProfilerStep#1", "nccl:all_reduce", "ncclKernel", "cudaStreamSynchronize"]
spans = st.tuples(st.integers(1, 30), st.integers(-1, 20), st.integers(1, 2))


def self_times(events):
    """The definition, one microsecond at a time."""
    own = Counter()
    for tid in (1, 2):
        for now in range(60):
            running = [
                (event["ts"], -event["dur"], index)
                for index, event in enumerate(events)
                if event["tid"] == tid and event["ts"] <= now < event["ts"] + event["dur"]
            ]
            if running:
                own[max(running)[2]] += 1000
    return [own[index] for index in range(len(events))]


def write(folder, name, items):
    events = [
        {
            "ph": "X",
            "cat": cat,
            "name": name,
            "pid": 1,
            "tid": tid,
            "ts": ts,
            "dur": dur,
            "args": {"correlation": link},
        }
        for cat, name, link, (ts, dur, tid) in items
    ]
    (folder / name).write_text(json.dumps(events))
    return folder / name, events


@given(st.lists(spans, max_size=14))
def test_self_time_follows_its_definition(tmp_path_factory, items):
    path, events = write(
        tmp_path_factory.getbasetemp(), "own.json", [("cpu_op", "a", 0, each) for each in items]
    )
    assert load(path).self_ns.tolist() == self_times(events)


anything = st.lists(
    st.tuples(st.sampled_from(KINDS), st.sampled_from(NAMES), st.integers(0, 3), spans), max_size=12
)


@given(anything, anything)
def test_parts_and_causes_add_up_on_any_timeline(tmp_path_factory, first, second):
    folder = tmp_path_factory.getbasetemp()
    paths = [write(folder, name, items)[0] for name, items in (("a.json", first), ("b.json", second))]
    before, after = tg.trace(paths).results
    for step in before.steps:
        assert sum(step.parts_us.values()) == pytest.approx(step.duration_us)
    if before.step_us and after.step_us:
        explanation = tg.diff(*paths).explanation
        assert explanation.delta_us == pytest.approx(after.step_us - before.step_us)
        assert sum(cause.delta_us for cause in explanation.causes) == pytest.approx(explanation.delta_us)
        assert tg.diff(paths[0], paths[0]).explanation.causes == []


@given(anything)
def test_the_size_of_blocks_changes_nothing(tmp_path_factory, items):
    path, _ = write(tmp_path_factory.getbasetemp(), "blocks.json", items)
    whole = tg.trace(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nesting, "BLOCK", 2)
        patch.setattr(budget, "BLOCK", 3)
        assert tg.trace(path) == whole


def test_very_deep_nesting(sketch):
    trace, depth = sketch(), 5000
    trace.op("root", 1, 10 * depth)
    for level in range(depth):
        trace.op("recurse", 2 + level, 2 * (depth - level))
        trace.op("after", 3 * depth + level, 1)
    rows = {row.name: (row.self_us, row.total_us) for row in tg.trace(trace).results[0].operators}
    assert rows == {"root": (7 * depth, 10 * depth), "recurse": (2 * depth,) * 2, "after": (depth, depth)}


def test_kernels_count_towards_the_operators_that_launched_them(sketch):
    trace = sketch()
    trace.op("aten::linear", 10, 20)
    trace.launch("aten::addmm", 12, "mystery", 40, 50)
    trace.op("triton_poi_fused_0", 50, 5, External_id=9)
    trace.add("kernel", "triton_poi_fused_0", 90, 7, pid=0, External_id=9, correlation=99)
    result = tg.trace(trace).results[0]
    assert {row.name: (row.device_us, row.device_total_us) for row in result.operators} == {
        "aten::linear": (0, 50),
        "aten::addmm": (50, 50),
        "triton_poi_fused_0": (7, 7),
    }
    assert (result.kernels[0].op_class, result.kernels[0].operator) == ("matmul", "aten::addmm")


def test_backward_nodes_find_the_last_forward_operator_with_their_number(sketch):
    trace = sketch()
    for name, ts, number in (("aten::detach", 1, 5), ("aten::mm", 10, 5), ("aten::relu", 20, 6)):
        trace.op(name, ts, 5, Sequence_number=number, Fwd_thread_id=0)
    trace.op("aten::other_thread", 25, 1, tid=3, Sequence_number=5, Fwd_thread_id=0)
    trace.op("ReluBackward0", 30, 5, tid=2, Sequence_number=6, Fwd_thread_id=1)
    trace.op("MmBackward0", 40, 5, tid=2, Sequence_number=5, Fwd_thread_id=1)
    assert load(trace).forward.tolist() == [-1, -1, -1, -1, 2, 1]


def test_a_step_lasts_until_its_device_work_is_done(sketch):
    trace = sketch()
    for index, start in enumerate(trace.steps(3, 20)):
        trace.launch("aten::mm", start, "gemm", 1010 + 100 * index, 100)
    trace.note("ProfilerStep#3", 1060, 300)  # what leaving the profiler records
    trace.call("cudaDeviceSynchronize", 1061, 290)
    steps = tg.trace(trace).results[0].steps
    assert [(step.duration_us, step.host_us) for step in steps] == [(110, 20), (100, 20), (100, 20)]


@pytest.mark.parametrize(
    ("name", "option", "source"),
    [
        ("train_step", None, "train_step"),
        ("Optimizer.step#SGD.step", None, "Optimizer.step"),
        ("lap 1", "lap", "lap"),
        ("model_inference", None, "model_inference"),
    ],
)
def test_other_marks_of_steps(sketch, name, option, source):
    trace = sketch()
    for start in (100, 200, 300):
        trace.note(name, start, 100)
        trace.op("aten::mm", start, 50)
    result = tg.trace(trace, step=option).results[0]
    assert (result.step_source, len(result.steps), result.step_us) == (source, 3, 100)
    with pytest.raises(tg.InputError, match="starts with 'nothing'"):
        tg.trace(trace, step="nothing")


def test_exposed_communication_is_what_compute_does_not_cover(sketch):
    trace = sketch()
    trace.launch("aten::mm", 1, "gemm", 100, 100)
    trace.launch("c10d::allreduce_", 10, "ncclDevKernel_AllReduce", 160, 100, stream=8)
    trace.launch("aten::copy_", 20, "Memcpy DtoD", 250, 30, stream=9, cat="gpu_memcpy")
    device = tg.trace(trace).results[0].devices["0"]
    assert (device.communication_us, device.exposed_communication_us, device.exposed_copy_us) == (100, 60, 20)


def test_thinning_keeps_the_memory_peak(sketch):
    trace = sketch()
    trace.op("aten::empty", 1, 1)
    for index in range(5000):
        args = {
            "Device Type": 1,
            "Device Id": 0,
            "Bytes": 1,
            "Total Allocated": 999 if index == 1234 else index % 7,
        }
        trace.events.append({"ph": "i", "name": "[memory]", "ts": 1 + index, "args": args})
    (curve,) = tg.trace(trace).results[0].memory
    assert (curve.device, curve.peak_bytes, curve.peak_at_us) == ("cuda:0", 999, 1234)
    assert max(curve.allocated_bytes) == 999
    assert len(curve.time_us) < 600


def test_a_real_capture_agrees_with_torch(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.profiler.profile(record_shapes=True, with_stack=True, profile_memory=True) as capture:
        for batch in torch.utils.data.DataLoader(torch.randn(6, 8), batch_size=2):
            model(batch).sum().backward()
            optimizer.step()
    capture.export_chrome_trace(str(tmp_path / "real.json"))
    result = tg.trace(tmp_path / "real.json", by_shape=True).results[0]

    theirs = {row.key: row.self_cpu_time_total for row in capture.key_averages()}
    for row in result.operators:
        assert row.self_us == pytest.approx(theirs[row.name], abs=0.05), row.name
    shapes = {
        json.loads(row.shapes)[1][1]: row.calls for row in result.operator_shapes if row.name == "aten::addmm"
    }
    assert shapes == {8: 3, 16: 3}
    assert len(result.steps) == 3
    assert {"input", "optimizer", "matmul"} <= {row.name for row in result.classes}
    assert [row.calls for row in result.modules] == [3] * 4
    assert all(row.forward_us > 0 and row.backward_us > 0 for row in result.modules)
    assert result.memory[0].peak_bytes > 0


@pytest.mark.parametrize(
    ("classify", "name", "label"),
    [
        (operator_class, "aten::addmm", "matmul"),
        (operator_class, "aten::convolution_backward", "convolution"),
        (operator_class, "aten::_scaled_dot_product_flash_attention_for_cpu", "attention"),
        (operator_class, "aten::gelu_backward", "pointwise"),
        (operator_class, "aten::normal_", "pointwise"),
        (operator_class, "aten::native_layer_norm", "reduction"),
        (operator_class, "aten::_to_copy", "copy"),
        (operator_class, "vllm::all_gather", "communication"),
        (operator_class, "aten::_fused_adamw_", "optimizer"),
        (operator_class, "graph_0_cpp_fused_add_mul_0", "pointwise"),
        (operator_class, "AddmmBackward0", "autograd"),
        (kernel_class, "Cijk_Alik_Bljk_BBS_MT64x16x32", "matmul"),
        (kernel_class, "sm80_xmma_fprop_implicit_gemm_indexed", "convolution"),
        (kernel_class, "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)", "communication"),
        (kernel_class, "triton_red_fused_add_sum_1", "reduction"),
        (kernel_class, "void fbgemm_gpu::permute(int index)", "other"),
    ],
)
def test_classes(classify, name, label):
    assert classify(name).label == label


def test_short_names():
    add = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)"
    assert short_name(add) == "vectorized_elementwise_kernel<CUDAFunctor_add>"
    assert short_name("void at::native::(anonymous namespace)::max_pool<float>(int)") == "max_pool"
    assert short_name("_ZN2ck6device11kernel_gemmIfEEvv") == "kernel_gemm"
    assert short_name("Memcpy HtoD (Pageable -> Device)") == "Memcpy HtoD (Pageable -> Device)"
    assert list(short_names(["void k<float, 8>()", "void k<half, 8>()"]).values()) == [
        "k [float]",
        "k [half]",
    ]


@pytest.mark.parametrize("name", ["step", "batch", "decoder_layer", "loss"])
def test_a_range_that_is_not_the_loops_body_marks_no_step(sketch, name):
    trace = sketch()
    for start in (100, 200, 300):
        trace.note(name, start, 100 if "layer" in name else 10)
        for at in range(start, start + 100, 20):
            trace.op("aten::mm", at, 10)
    assert tg.trace(trace).results[0].step_source == "whole trace"


@pytest.mark.parametrize("loads_first", [True, False])
def test_steps_include_what_lies_between_the_bodies_of_a_loop(sketch, loads_first):
    trace = sketch()
    for start in (100, 200, 300):
        load_at, body_at = (start, start + 60) if loads_first else (start + 40, start)
        trace.note("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", load_at, 60)
        trace.note("train_step", body_at, 40)
        trace.op("aten::mm", body_at, 40)
    result = tg.trace(trace).results[0]
    assert (len(result.steps), result.parts_us) == (3, {"input": 60, "operators": 40})


def test_what_follows_the_loop_is_no_step(sketch):
    trace = sketch()
    for index, start in enumerate(trace.steps(4, [200, 200, 200, 10])):
        for at in range(1 if index == 3 else 20):
            trace.op("aten::mm", start + 10 * at, 10)
    assert tg.trace(trace).results[0].step_us == 200


def test_a_model_that_runs_in_the_optimizers_closure_is_not_the_optimizer(sketch):
    trace = sketch()
    trace.note("Optimizer.step#Adam.step", 1, 100)
    trace.launch("aten::mm", 2, "gemm", 10, 20)
    trace.op("autograd::engine::evaluate_function: MmBackward0", 30, 20, tid=2)
    trace.launch("aten::add_", 60, "add", 70, 5)
    classes = {row.name: row.device_us for row in tg.trace(trace).results[0].classes if row.device_us}
    assert classes == {"matmul": 20, "optimizer": 5}
