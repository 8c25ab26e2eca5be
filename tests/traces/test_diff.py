import pytest

import torchgauge as tg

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
    assert causes(loop(MATMUL), loop(("aten::mm", "Cijk_Alik", 450))) == [("operator", "aten::mm", -50)]


@pytest.mark.parametrize("device", [True, False])
def test_fusion_is_compared_by_class(loop, device):
    eager = loop(MATMUL, ("aten::add", "add", 100), ("aten::tanh", "tanh", 100), device=device)
    fused = loop(MATMUL, ("triton_poi_fused_0", "triton_poi_fused_0", 120), device=device)
    assert causes(eager, fused) == [("class", "pointwise", -80)]


def test_a_new_operator_is_named(loop):
    after = loop(MATMUL, ("aten::copy_", "", 70), device=False)
    assert causes(loop(MATMUL, device=False), after) == [("operator", "aten::copy_", 70)]


def test_host_work_that_idles_the_device_is_named(loop):
    after = loop(MATMUL, wait=400)
    for event in after.events:
        if "DataLoader" in event["name"]:
            event["name"] = "log_metrics"
    assert causes(loop(MATMUL), after) == [("idle", "device idle, waiting for the host in log_metrics", 400)]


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
