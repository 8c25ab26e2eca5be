import pytest

import torchgauge as tg
from torchgauge.reports import to_document

MATMUL = ("aten::mm", "gemm", 500)


@pytest.fixture
def loop(sketch):
    """A trace whose steps run (operator, kernel, microseconds) in a row, after `wait` for input."""

    def make(*work, steps=4, wait=0, jitter=(0,), device=True):
        trace = sketch()
        extras = [jitter[index % len(jitter)] for index in range(steps)]
        lengths = [wait + 10 + extra + sum(dur for *_, dur in work) for extra in extras]
        for start, extra in zip(trace.steps(steps, lengths), extras, strict=True):
            trace.note("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", start, wait)
            at = start + wait + 10
            for index, (operator, kernel, dur) in enumerate(work):
                dur += extra * (index == 0)
                if device:
                    trace.launch(operator, start + wait + 6 * index, kernel, at, dur)
                else:
                    trace.op(operator, at, dur)
                at += dur
        return trace

    return make


def causes(before, after):
    explanation = tg.diff(before, after).explanation
    assert sum(cause.delta_us for cause in explanation.causes) == pytest.approx(explanation.delta_us)
    return [(cause.kind, cause.name, cause.delta_us) for cause in explanation.causes]


def test_traces_of_ten_and_twenty_steps_compare(loop):
    assert causes(loop(MATMUL, steps=10), loop(MATMUL, steps=20)) == []


def test_causes_come_by_absolute_size(loop):
    assert causes(loop(MATMUL, wait=300), loop(("aten::mm", "gemm", 600), steps=7)) == [
        ("input", "waiting for input", -300),
        ("kernel", "gemm (aten::mm)", 100),
    ]


def test_another_vendor_is_compared_by_operator(loop):
    assert causes(loop(MATMUL), loop(("aten::mm", "Cijk_Alik", 450))) == [
        ("operator", "faster matmuls (aten::mm)", -50)
    ]
    (cause,) = tg.diff(loop(MATMUL), loop(("aten::mm", "Cijk_Alik", 450))).explanation.causes
    assert cause.detail.endswith("gone: gemm; new: Cijk_Alik")


def test_an_operator_that_replaces_another_is_compared_by_class(loop):
    assert causes(loop(MATMUL), loop(("aten::bmm", "batched", 550))) == [
        ("class", "slower matmuls (aten::bmm)", 50)
    ]


def test_a_fused_kernel_that_replaces_nothing_is_new_work(loop):
    after = loop(MATMUL, ("triton_poi_fused_0", "triton_poi_fused_0", 40))
    assert causes(loop(MATMUL), after) == [("kernel", "more pointwise operators (triton_poi_fused_0)", 40)]


@pytest.mark.parametrize("dims", [[5, None], [[[1, 2]], [2]], [[1e300, 1e300]] * 2, [["a"], [1]]])
def test_shapes_that_make_no_sense_are_left_out(sketch, dims):
    traces = [sketch(), sketch()]
    for trace, us in zip(traces, (50, 70), strict=True):
        trace.op("aten::mm", 1, us, Input_Dims=dims, Input_type=["float", "float"])
    assert causes(*traces) == [("operator", "slower matmuls (aten::mm)", 20)]


def test_renamed_fused_kernels_are_no_change_in_fusion(loop):
    old, new = (
        loop((name, name, us)) for name, us in (("triton_poi_fused_0", 90), ("triton_poi_fused_1", 99))
    )
    assert [(kind, delta) for kind, _, delta in causes(old, new)] == [("class", 9)]


@pytest.mark.parametrize("names", [("mm", "conv2d"), ("aten::mm", "MyFunction")])
def test_an_operator_needs_no_namespace(loop, names):
    old, new = (loop((names[0], "", 500), (names[1], "", us), device=False) for us in (100, 170))
    ((kind, name, delta),) = causes(old, new)
    assert (kind, delta) == ("operator", 70) and names[1] in name


@pytest.mark.parametrize(
    ("call", "kind"), [("cudaLaunchKernel", "runtime"), ("cudaStreamSynchronize", "synchronisation")]
)
def test_runtime_calls_without_device_events(sketch, call, kind):
    traces = [sketch(), sketch()]
    for trace, us in zip(traces, (10, 90), strict=True):
        for start in trace.steps(2, us + 20):
            trace.op("aten::mm", start, us + 10)
            trace.call(call, start + 5, us)
    assert [(each, delta) for each, _, delta in causes(*traces)] == [(kind, 80)]


def test_a_device_that_idles_while_the_optimizer_launches_is_not_the_optimizers_doing(sketch):
    traces = [sketch(), sketch()]
    for trace, us in zip(traces, (10, 310), strict=True):
        for start in trace.steps(2, us + 60):
            trace.note("Optimizer.step#SGD.step", start, us + 10)
            trace.launch("aten::add_", start + us, "add", start + us + 10, 50)
    assert causes(*traces) == [("idle", "device idle time, waiting for the host", 300)]


@pytest.mark.parametrize("device", [True, False])
def test_fused_kernels_are_set_against_what_they_replace(loop, device):
    eager = loop(MATMUL, ("aten::add", "add", 100), ("aten::tanh", "tanh", 100), device=device)
    fused = loop(MATMUL, ("triton_poi_fused_0", "triton_poi_fused_0", 120), device=device)
    assert causes(eager, fused) == [("fusion", "fusion gained", -80)]


def test_a_new_operator_is_named(loop):
    after = loop(MATMUL, ("aten::copy_", "", 70), device=False)
    assert causes(loop(MATMUL, device=False), after) == [("copies", "more copies (aten::copy_)", 70)]


def test_host_work_that_idles_the_device_is_named(loop):
    after = loop(MATMUL, wait=400)
    for event in after.events:
        if "DataLoader" in event["name"]:
            event["name"] = "log_metrics"
    assert causes(loop(MATMUL), after) == [
        ("idle", "device idle time, waiting for the host, mostly in log_metrics", 400)
    ]


def test_differences_are_set_against_step_to_step_noise(loop):
    before = loop(MATMUL, ("aten::add", "add", 100), jitter=(0, 80, 20, 60))
    after = loop(MATMUL, ("aten::add", "add", 105), jitter=(90, 10, 70, 30))
    record = tg.diff(before, after)
    assert [(cause.delta_us, cause.beyond_noise) for cause in record.explanation.causes] == [
        (10, False),
        (5, True),
    ]
    assert record.beyond_noise is False
    assert tg.diff(loop(MATMUL, steps=1), after).beyond_noise is None


def test_the_gate(loop, cli):
    before, after = loop(("aten::mm", "gemm", 990)), loop(("aten::mm", "gemm", 1090))
    assert tg.diff(before, after, fail_above=10).passed
    assert tg.diff(after, before, fail_above=0).passed
    with pytest.raises(tg.InputError, match="percentage"):
        tg.diff(before, after, fail_above=float("nan"))
    run = cli("diff", before, after, "--fail-above", "9.5")
    assert run.returncode == 1
    assert "10.0% slower" in run.stdout


def test_unlike_traces_are_flagged_and_empty_ones_refused(loop, sketch):
    unmarked = sketch()
    with pytest.raises(tg.InputError, match="nothing to compare"):
        tg.diff(unmarked, loop(MATMUL))
    unmarked.op("aten::mm", 1, 100)
    assert [each.code for each in tg.diff(unmarked, loop(MATMUL)).findings] == ["no_steps", "unlike_captures"]


def test_fusion_takes_in_what_is_left_of_an_operator_and_other_classes(loop):
    eager = loop(
        MATMUL, *[("aten::mul", "mul", 150)] * 2, ("aten::mean", "reduce", 100), ("aten::cat", "cat", 50)
    )
    kernel = "triton_red_fused_mean_mul_0"
    fused = loop(MATMUL, (kernel, kernel, 150), ("aten::mul", "mul", 10), ("aten::cat", "cat", 55))
    assert causes(eager, fused) == [("fusion", "fusion gained", -240), ("kernel", "cat (aten::cat)", 5)]
    assert causes(fused, eager) == [("fusion", "fusion lost", 240), ("kernel", "cat (aten::cat)", -5)]


@pytest.mark.parametrize("category", ["cpu_op", "user_annotation"])
def test_a_compiled_graph_on_the_cpu_is_set_against_what_it_replaces(loop, category):
    def compiled(key, dur):
        trace = loop(MATMUL, (f"## Call CompiledFxGraph {key} ##", "", dur), device=False)
        for event in trace.events:
            if event["name"].startswith("##"):
                event["cat"] = category
        return trace

    eager = loop(MATMUL, ("aten::add", "", 100), ("aten::tanh", "", 100), device=False)
    assert causes(eager, compiled("a", 120)) == [("fusion", "fusion gained", -80)]
    assert (
        "compiled code where the first trace runs 2 calls"
        in tg.diff(eager, compiled("a", 120)).explanation.summary
    )
    assert causes(compiled("a", 120), compiled("b", 130)) == [("class", "slower compiled code", 10)]
    assert tg.trace(compiled("a", 120)).results[0].parts_us["operators"] == 620


def test_one_slow_step_does_not_hide_a_difference(loop):
    after = loop(("aten::mm", "gemm", 600), steps=6, jitter=(0, 1, 2, 3, 4, 5000))
    record = tg.diff(loop(MATMUL, steps=6, jitter=(0, 3)), after)
    assert record.beyond_noise is record.explanation.causes[0].beyond_noise is True


def test_the_summary_names_a_cause_that_goes_the_way_of_the_change(loop):
    before = loop(MATMUL, ("aten::add", "add", 100), wait=300)
    after = loop(("aten::mm", "gemm", 750), ("aten::add", "add", 300))
    assert tg.diff(before, after).explanation.summary.endswith(
        "is gemm (aten::mm): 750 µs against 500 µs; 300 µs of that is won back by waiting for input."
    )


def test_unmarked_loops_of_different_lengths_are_not_passed_off_as_a_slowdown(loop):
    traces = [loop(MATMUL, ("aten::add", "add", 100), steps=steps, device=False) for steps in (10, 20)]
    for trace in traces:
        trace.events = [event for event in trace.events if event["cat"] == "cpu_op"]
    record = tg.diff(*traces)
    assert record.findings[-1].evidence == pytest.approx({"ratio": 2, "change_percent": 0}, abs=0.1)
    assert "may not be comparable" in record.explanation.summary
    assert [each.code for each in tg.diff(traces[0], traces[0]).findings] == ["no_steps"]


def test_the_mean_and_the_median_step_are_told_apart(sketch):
    traces = [sketch(), sketch()]
    for trace, lengths in zip(traces, ([100, 100, 100], [100, 100, 400]), strict=True):
        for start in trace.steps(3, lengths):
            trace.op("aten::mm", start, 50)
    blocks = to_document(tg.diff(*traces)).blocks
    table, chart = blocks[-2:]
    assert [column.title for column in table.columns][2:4] == ["Mean", "Median"]
    assert table.rows[1][2:4] == [200, 100]
    assert "medians" in chart.note and "200 µs" in chart.note
