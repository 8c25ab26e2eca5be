"""`tg.profiling`, and the tables that it shares with `profile`."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchgauge as tg
from torchgauge._torch.profiler import argument_count
from torchgauge.estimates import devices
from torchgauge.explain.pricing import as_call, price, work_rows
from torchgauge.explain.recording.capture import Capture
from torchgauge.explain.tables import Analysis
from torchgauge.records.oplog import Constant, TensorSpec
from torchgauge.records.profile import Detail, EventCosts
from torchgauge.reports import to_document
from torchgauge.traces.events import Inputs
from torchgauge.traces.model import load
from torchgauge.traces.steps import find_steps
from torchgauge.traces.tables import operator_rows

X = torch.ones(8, 16)


def codes(result):
    return {each.code for each in result.findings}


def calls(result, name):
    return next(each.calls for each in result.operators if each.name == name)


def loop(count, **options):
    with tg.profiling(**options) as profiling:
        for _ in range(count):
            X.sin()
            profiling.step()
        X.cos()
    return profiling.record.results[0]


def test_without_steps_outside_there_is_no_unprofiled_time():
    result = loop(3)
    assert (result.steps, result.step_us, result.distortion) == (3, None, None)
    assert [(each.name, each.calls) for each in result.operators] == [("aten::sin", 1)]
    assert "no_unprofiled_time" in codes(result)


@pytest.mark.parametrize(("options", "code"), [({"warmup": 3}, None), ({"steps": 2}, "timed_after_capture")])
def test_steps_outside_the_capture_are_timed(options, code):
    result = loop(5, **options)
    assert result.steps == 2 and result.step_us > 0 and result.distortion > 0
    assert codes(result) - {"distorted"} == {code} - {None}


def test_step_may_come_first_or_never():
    with tg.profiling() as first:
        for _ in range(3):
            first.step()
            X.sin()
    with tg.profiling() as never:
        X.sin(), X.sin()
    assert [(p.record.results[0].steps, calls(p.record.results[0], "aten::sin")) for p in (first, never)] == [
        (3, 1),
        (1, 2),
    ]


def test_an_error_in_the_loop_leaves_torch_as_it_was():
    call = nn.Module.__call__
    with pytest.raises(KeyError), tg.profiling() as profiling:
        raise KeyError
    assert nn.Module.__call__ is call and not torch.autograd._profiler_enabled()
    with pytest.raises(tg.InputError, match="only after"):
        _ = profiling.record


def test_refusals(tmp_path):
    with pytest.raises(tg.InputError, match="capture is empty"), tg.profiling() as profiling:
        profiling.step()
    with pytest.raises(tg.InputError, match="inside the `with`"):
        profiling.step()
    with pytest.raises(tg.InputError, match="after 2 of 5 warm-up"):
        loop(2, warmup=5)
    with pytest.raises(tg.InputError, match="folder does not exist"):
        tg.profiling(trace=tmp_path / "missing" / "t.json")
    with pytest.raises(tg.InputError, match="takes modules"):
        tg.profiling(torch.sin)
    with pytest.raises(tg.InputError, match="steps must be"):
        tg.profiling(steps=0)
    with torch.profiler.profile(), pytest.raises(tg.InputError, match="another profiler"):
        loop(1)


def test_a_trace_that_cannot_be_written_is_an_error(tmp_path):
    capture = Capture([], Detail(), None)
    capture.stop()
    with pytest.raises(tg.InputError, match="trace"):
        capture.export(tmp_path / "missing" / "t.json")


def test_self_times_agree_with_key_averages(tmp_path):
    net, capture = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)), Capture([], Detail(), None)
    for _ in range(3):
        capture.begin_step()
        net(X).sum().backward()
        capture.end_step()
    capture.stop()
    capture.export(tmp_path / "t.json")
    theirs = {each.key: each.self_cpu_time_total for each in capture.profiler.key_averages()}
    ours = {each.name: each.self_us for each in operator_rows(load(tmp_path / "t.json"))}
    assert ours == pytest.approx(
        {k: v for k, v in theirs.items() if not k.startswith("ProfilerStep")}, abs=0.05
    )


def test_work_is_counted_once_per_operator_and_shape(profile_loop):
    linear, conv = nn.Linear(16, 32), nn.Conv2d(3, 4, 3, padding=1)
    image, q = torch.ones(2, 3, 8, 8), torch.ones(1, 2, 8, 4)

    def step():
        linear(X), linear(X), linear(X[:2]), X.to(torch.float64), torch.cat([X, X])
        functional.scaled_dot_product_attention(q, q, q)
        conv(image).backward(image.new_ones(2, 4, 8, 8))

    result = profile_loop(step)
    work = {(each.name, each.shapes): each for each in result.work}
    product = work["aten::addmm", "32, 8x16, 16x32"]
    assert (product.calls, product.flops, product.bytes) == (
        2,
        2 * 2 * 8 * 16 * 32,
        2 * 4 * (32 + 128 + 512 + 256),
    )
    assert product.flops_per_s == pytest.approx(product.flops / product.time_us * 1e6)
    operators = {each.name: each for each in result.operators}
    assert operators["aten::addmm"].flops == 2 * 18 * 16 * 32 and operators["aten::linear"].flops is None
    assert operators["aten::convolution"].flops == 2 * 2 * 64 * 4 * 27
    assert operators["aten::convolution_backward"].flops == 2 * 2 * 64 * 4 * 27  # the image needs no gradient
    assert sum(each.flops for each in result.work if "attention" in each.name) == 4 * 2 * 8 * 8 * 4
    assert work["aten::copy_", "8x16, 8x16"].bytes == 128 * 12 and operators["aten::cat"].bytes == 4 * 128 * 4
    assert result.unpriced == []


def test_torchscripts_stack_is_not_taken_for_arguments(profile_loop):
    unit = torch.jit.CompilationUnit("def f(a, b):\n    return a.sin() + torch.mm(b, b).exp().sum()\n")
    with torch.jit.optimized_execution(False):
        result = profile_loop(lambda: unit.f(X, torch.ones(4, 4)))
    work = {each.name: each for each in result.work}
    assert (work["aten::mm"].shapes, work["aten::mm"].flops) == ("4x4, 4x4", 128)
    assert (work["aten::exp"].shapes, work["aten::exp"].bytes) == ("4x4", 128)


def test_bounds_on_a_known_device(profile_loop, tmp_path):
    square, long = torch.ones(256, 256), torch.ones(2**20)
    profile_loop(lambda: (square @ square, long + long, X + X), trace=tmp_path / "t.json")
    trace = load(tmp_path / "t.json", inputs=True)
    analysis = Analysis(trace, find_steps(trace), EventCosts(0, 0, 0))
    device = tg_device()
    priced, _ = price(trace, analysis.inside, lambda _: None, argument_count)
    rows = {each.shapes: each for each in work_rows(trace, priced, 0.0 * trace.self_ns, 2, device, {})}
    assert [rows[shapes].bound for shapes in ("256x256, 256x256", "1048576, 1048576", "8x16, 8x16")] == [
        "compute", "memory", "overhead",
    ]  # fmt: skip
    product = rows["256x256, 256x256"]
    assert product.limit_us == pytest.approx(2 * 256**3 / 1e11 * 1e6)
    assert product.of_limit == pytest.approx(product.limit_us / product.time_us)


def tg_device():
    from msgspec.structs import replace

    rates = {"fp32": 1e11, "vector": 1e11}
    some = next(iter(devices.built_in().values()))
    costs = {"call": 1e-6, "host.view": 1e-6}
    return replace(some, backend="cpu", flops_per_s=rates, bytes_per_s=1e10, coefficients=costs)


def test_own_formulas_and_operators_without_one(profile_loop):
    @torch.library.custom_op("profile_tests::known", mutates_args=())
    def known(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    @torch.library.custom_op("profile_tests::unknown", mutates_args=())
    def unknown(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(sum(range(10_000)) * 0)

    tg.formula("profile_tests::known")(lambda x: 7 * x.numel)
    result = profile_loop(lambda: (known(X), unknown(X)))
    assert {each.name: each.flops for each in result.work}["profile_tests::known"] == 7 * 128
    assert result.unpriced == ["profile_tests::unknown"] and "unpriced" in codes(result)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sparse_product_is_not_priced_as_dense(profile_loop):
    sparse, dense = torch.eye(256).to_sparse(), torch.ones(256, 64)
    result = profile_loop(lambda: sparse @ dense)
    assert all((each.flops or 0) < 256 * 256 * 64 for each in result.work)


def test_stacks_and_memory(profile_loop):
    def helper():
        return torch.ones(1000).sin()

    result = profile_loop(helper, stacks=True, memory=True, shapes=False)
    assert [(each.name.partition(":")[0], each.calls) for each in result.functions] == [
        ("helper (test_loop.py", 1)
    ]
    allocated = {each.name: each.allocated_bytes for each in result.operators}
    assert (allocated["aten::ones"], allocated["aten::sin"], allocated["aten::empty"]) == (4000, 4000, 0)
    assert result.memory[0].peak_bytes >= 8000 and result.work == []
    assert len(result.memory[0].time_us) == 4  # one step's two tensors, made and freed


def test_the_record_is_saved_loaded_and_shown(tmp_path):
    net = nn.Sequential(nn.Linear(16, 4))
    with tg.profiling(net, memory=True) as profiling:
        net(X).sum().backward()
    profiling.record.save(tmp_path / "p.json")
    record = tg.load(tmp_path / "p.json")
    assert record == profiling.record and record.kind == "profile"
    assert {row["table"] for row in record.rows()} == {"cases", "operators", "modules", "work"}
    assert {"Icicle", "Roofline", "Areas"} <= {type(block).__name__ for block in to_document(record).blocks}


def test_recorded_arguments():
    inputs = Inputs(
        dims=[[2, 3], [], [], [], [], [], [[2], [3]]],
        types=["c10::BFloat16", "Scalar", "ScalarList", "Scalar", "Scalar", "", "TensorList"],
        concrete=["", "7", "[True, False]", "1.", "1.0000000000000001e-05", "", ""],
        strides=[[1, 2], [], [], [], [], [], [[1], [1]]],
    )
    first, dtype, flags, one, small, nothing, listed = as_call("aten::_to_copy", inputs).args
    assert (first, dtype, flags, one, nothing) == (
        TensorSpec((2, 3), "bfloat16", (1, 2)), Constant("float64"), (True, False), 1, None,
    )  # fmt: skip
    assert math.isclose(small, 1e-5) and [each.shape for each in listed] == [(2,), (3,)]


@pytest.mark.gpu
def test_kernels_and_device_time_by_module(profile_loop):
    net, x = nn.Sequential(nn.Linear(512, 512), nn.ReLU()).cuda(), torch.ones(512, 512, device="cuda")
    result = profile_loop(lambda: net(x).sum().backward(), net)
    linear = next(each for each in result.modules if each.name == "Sequential.0")
    assert linear.device_forward_us > 0 and linear.device_backward_us > 0
    assert "aten::addmm" in {each.operator for each in result.kernels}
