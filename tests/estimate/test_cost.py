"""Formulas, the timing models and the search, as pure functions."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.nn import functional

from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.estimates.calibration_probes import probe_calls
from torchgauge.estimates.fitting import Observation, fit_additive, fit_overlapped
from torchgauge.estimates.heap import fresh_bytes
from torchgauge.estimates.search import largest_that_fits
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.estimates.terms import Terms
from torchgauge.estimates.timing import kernel_seconds, limits
from torchgauge.operators.declared import declared_cost, formula
from torchgauge.operators.formulas import OPERATORS, work_of
from torchgauge.records.estimate import Estimate
from torchgauge.records.oplog import Allocation, Call, Event, ModuleOrder, OpLog, TensorSpec

BLANK = Estimate(workload="w", point={}, variant={}, device="d", status="ok")
H100 = devices.find("h100-sxm")


def mm(m, k, n, dtype="float16", **options):
    return Call("aten::mm", (TensorSpec((m, k), dtype), TensorSpec((k, n), dtype)), **options)


def priced(device, *calls, repeats=1):
    events = [Event(at, "", "forward") for _ in range(repeats) for at in range(len(calls))]
    return summarize(PricedStep(OpLog(device.backend, list(calls), events, [], ModuleOrder()), device), BLANK)


def seconds(call, device=H100):
    return kernel_seconds(work_of(call), device, call.tf32)


def test_a_product_counts_its_operands_once():
    work = work_of(mm(3, 5, 7, "float32"))
    assert (work.flops, work.read_bytes, work.written_bytes) == (210, 4 * (15 + 35), 4 * 21)


@settings(max_examples=40)
@given(*[st.integers(1, 3)] * 6, st.integers(0, 2), st.booleans())
def test_convolutions_work_out_their_own_output(
    groups, inner, outer, kernel, stride, dilation, padding, transposed
):
    x = torch.zeros(2, groups * inner, 11, 9)
    weight = torch.zeros(
        (groups * inner, outer, kernel, kernel) if transposed else (groups * outer, inner, kernel, kernel)
    )
    args = None, (stride,), (padding,), (dilation,), transposed, (0,), groups
    y = torch.convolution(x, weight, *args)
    specs = [TensorSpec(tuple(each.shape), "float32") for each in (x, weight, y)]
    work = work_of(Call("aten::convolution", (*specs[:2], *args)))
    pixels = 2 * math.prod((x if transposed else y).shape[2:])
    assert (work.flops, work.written_bytes) == (2 * pixels * weight.numel(), y.nbytes)
    backward = work_of(Call("aten::convolution_backward", (specs[2], *specs[:2], *args, (True, True, False))))
    assert backward.flops == 2 * work.flops


def test_a_trace_without_outputs_gets_the_same_work_as_a_capture(toy_cpu):
    for call in probe_calls(toy_cpu):
        if not call.inputs:
            continue
        captured, traced = work_of(call), work_of(replace(call, outputs=None, tag=""))
        assert traced is not None, call
        assert traced.flops == pytest.approx(captured.flops), call
        if (
            captured.bytes > 100_000
            and call.name != "aten::mkldnn_rnn_layer"
            and "rnn_layer_back" not in call.name
        ):
            assert traced.bytes == pytest.approx(captured.bytes, rel=0.15), call


@given(
    st.sampled_from(sorted(OPERATORS)),
    st.lists(
        st.sampled_from(
            [
                None,
                0,
                1,
                -1,
                True,
                (),
                (2,),
                TensorSpec((), "int64"),
                TensorSpec((0, 4), "float32"),
                TensorSpec((2, 3, 4, 4), "float16"),
            ]
        ),
        max_size=8,
    ),
)
@settings(max_examples=1500)
def test_a_formula_never_raises_on_what_a_trace_lacks(name, args):
    work = work_of(Call(f"aten::{name}", tuple(args)))
    assert work is None or math.isfinite(work.flops + work.bytes)


def test_attention_and_lstm_count_on_the_cpu(capture):
    def setup():
        net, x, query = torch.nn.LSTM(16, 32), torch.randn(10, 4, 16), torch.randn(2, 3, 50, 8)
        return lambda: (net(x), functional.scaled_dot_product_attention(query, query, query))

    log = capture(setup, "cpu")
    flops = sum(work_of(log.calls[event.call]).matrix_flops for event in log.events)
    assert flops == 2 * 10 * 4 * (16 + 32) * 4 * 32 + 4 * 2 * 3 * 50 * 50 * 8


def test_limits_name_what_bounds_a_call():
    calls = mm(8192, 8192, 8192), mm(1, 8192, 16384), mm(8, 8, 8)
    assert [limits(work_of(call), H100).bound for call in calls] == ["compute", "memory", "overhead"]


@pytest.mark.parametrize("device", devices.built_in().values(), ids=devices.built_in())
def test_every_gpu_runs_large_work_at_a_plausible_share_of_its_peak(device):
    big = TensorSpec((2**28,), "float32")
    for call in (mm(8192, 8192, 8192, "float32"), mm(8192, 8192, 8192), Call("aten::add", (big, big))):
        assert 0.3 < limits(work_of(call), device).seconds / seconds(call, device) < 1.12


def test_efficiency_follows_dtype_shape_and_layout():
    assert seconds(mm(4096, 4096, 4096)) < seconds(mm(4096, 4096, 4096, "float32", tf32=True)) / 1.5
    assert seconds(mm(4096, 4096, 4096, "float32", tf32=True)) < seconds(mm(4096, 4096, 4096, "float32")) / 3
    assert seconds(mm(4096, 1024, 50257)) > 1.5 * seconds(mm(4096, 1024, 50304))
    weight, last = TensorSpec((64, 64, 3, 3), "float16"), (64 * 56 * 56, 1, 64 * 56, 64)
    nchw, nhwc = (
        Call("aten::conv2d", (TensorSpec((256, 64, 56, 56), "float16", each), weight, None, 1, 1, 1))
        for each in (None, last)
    )
    assert seconds(nhwc) < seconds(nchw) / 1.2


def test_small_work_is_bound_by_the_host_and_large_work_hides_it():
    small, large = priced(H100, mm(8, 64, 64), repeats=100), priced(H100, mm(8192, 8192, 8192), repeats=100)
    assert small.bound == "host" and [each.code for each in small.findings] == ["host-bound"]
    assert small.step_s == pytest.approx(100 * H100.coefficients["host.matmul"], rel=0.02)
    assert large.bound == "compute" and large.step_s == pytest.approx(
        100 * seconds(mm(8192, 8192, 8192)), rel=0.001
    )
    assert small.high_s / small.low_s > large.high_s / large.low_s > 1


def test_a_wait_stops_the_host_running_ahead():
    read = Call("aten::_local_scalar_dense", (TensorSpec((), "float32"),))
    free, waiting = (
        priced(H100, mm(2048, 2048, 4096), replace(read, waits=each), repeats=50) for each in (False, True)
    )
    assert waiting.step_s > 1.3 * free.step_s


@pytest.mark.parametrize(("mib", "count", "faults"), [(8, 4, False), (8, 16, True), (40, 1, True)])
def test_only_memory_that_glibc_gives_back_is_faulted_in_again(toy_cpu, mib, count, faults):
    held = [Allocation(mib * 2**20, "temporaries", 0, 1)] * count
    log = OpLog("cpu", [mm(8, 8, 8)], [Event(0, "", "forward")], held, ModuleOrder())
    assert (sum(fresh_bytes(log, [work_of(log.calls[0])], toy_cpu)) > 0) == faults


def test_less_evidence_widens_the_interval():
    widths = [
        (each := priced(devices.find(name), mm(8192, 8192, 8192))).high_s / each.low_s
        for name in ("rtx-4090", "mi300x")
    ]
    assert widths[0] < widths[1]


def test_a_dtype_that_the_gpu_lacks_is_named():
    (finding, *_) = priced(devices.find("v100-pcie"), mm(4096, 4096, 4096, "bfloat16")).findings
    assert finding.code == "unsupported-dtype" and "bfloat16" in finding.message


def test_an_unknown_operator_is_priced_by_bytes_until_it_has_a_formula(toy_cpu):
    call = Call("mylib::twist", (TensorSpec((10**6,), "float32"), 3))
    result = priced(toy_cpu, call)
    assert result.unpriced == ["mylib::twist"] and result.step_s == pytest.approx(4e6 / 1e10, rel=0.02)
    formula("mylib.twist.default")(lambda x, rounds: 1000 * x.numel * rounds)
    result = priced(toy_cpu, call)
    assert (result.unpriced, result.flops) == ([], 3e9) and result.step_s == pytest.approx(0.03, rel=0.02)


@pytest.mark.parametrize("answer", [None, -1, math.nan, (1, 2, 3), "many"])
def test_a_formula_that_gives_nonsense_is_refused(answer):
    formula("mylib::odd")(lambda: answer)
    with pytest.raises(InputError, match="mylib::odd"):
        declared_cost(Call("mylib::odd", ()))


@given(
    st.integers(0, 10**6),
    st.integers(1, 10**4),
    st.integers(0, 10**6),
    st.integers(1, 10**8),
    st.integers(1, 5000),
)
def test_the_search_finds_the_largest_size_in_few_tries(fixed, slope, plateau, capacity, start):
    tried = set()

    def peak(size):
        tried.add(size)
        return fixed + max(plateau + size, slope * size)

    found = largest_that_fits(peak, capacity, start)
    assert len(tried) <= 14
    assert found == max(0, min((capacity - fixed) // slope, capacity - fixed - plateau))


def test_the_search_ends_if_size_makes_no_difference_or_fails():
    assert largest_that_fits(lambda size: 5, 10, 4) is None
    assert largest_that_fits(lambda size: size if size <= 1024 else math.inf, 1e9, 8) == 1024


def test_fits_recover_planted_coefficients_despite_an_outlier():
    shapes = [Terms({"a": x}, {"b": y}, {"c": 1.0}) for x in (1, 4, 30) for y in (1, 5, 40)] * 4

    def observations(order):
        found = [
            Observation(
                "d",
                [(each, 1)],
                math.fsum(((2 * each.compute["a"]) ** order, (3 * each.memory["b"]) ** order)) ** (1 / order)
                + 5,
            )
            for each in shapes
        ]
        return [*found, found[4]._replace(seconds=500)]

    assert fit_additive(observations(1)) == pytest.approx({"a": 2, "b": 3, "c": 5}, rel=0.1)
    fitted = fit_overlapped(observations(3), lambda *_: 1.0, lambda _, term: [(term, 3.0)])
    assert [fitted("d", name) for name in "abc"] == pytest.approx([2, 3, 5], rel=0.05)
