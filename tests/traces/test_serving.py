"""Steps whose marks have counts in their names, and the hint where none are found."""

import pytest

import torchgauge as tg


def served(sketch, names):
    """A prefill of 9 ms, and then decodes of 2 ms."""
    trace, now = sketch(), 1000
    for index, name in enumerate(names):
        work = 2000 if index else 9000
        trace.note(name, now, 200)
        trace.launch("aten::mm", now + 10, "gemm", now + 40, work)
        now += work + 100
    return trace


@pytest.mark.parametrize(
    ("first", "others"),
    [
        ("step[EXTEND bs=2 toks=700]", "step[DECODE bs={}]"),
        ("execute_context_1(888)_generation_0(0)", "execute_context_0(0)_generation_{0}({0})"),
        ("execute_new_2_cached_0", "execute_new_0_cached_{}"),
        ("[Executor] _forward_step 1: 2 ctx reqs", "[Executor] _forward_step {}: 0 ctx reqs"),
        ("prefill_bs2", "decode_bs{}"),
        ("tick(fill n=700)", "tick(emit n={})"),
        ("run_700_tokens", "run_{}_tokens"),
    ],
)
def test_steps_of_serving_engines(sketch, first, others):
    names = [first, *map(others.format, (4, 4, 3, 2))]
    record = tg.trace(served(sketch, names))
    steps = record.results[0].steps
    assert [step.name for step in steps] == names
    assert [step.duration_us for step in steps] == pytest.approx([9040] + [2040] * 4, abs=60)
    assert "mean of 5 steps" in str(record)


def test_sampling_counts_and_waiting_for_requests_does_not(sketch):
    trace = sketch()
    for start in (1000, 2000, 900_000):
        trace.op("aten::copy_", start - 50, 40)
        trace.note("step[DECODE bs=1]", start, 200)
        trace.launch("aten::mm", start + 10, "gemm", start + 20, 100)
        trace.launch("aten::argmax", start + 210, "reduce", start + 220, 30)
    assert [step.duration_us for step in tg.trace(trace).results[0].steps] == [300] * 3


def test_the_likeliest_mark_is_suggested(sketch):
    trace = served(sketch, ["serve: fill", "serve: emit"])
    trace.note("all of it", 0, 20_000)
    (finding,) = tg.trace(trace).results[0].findings[-1:]
    assert finding.code == "no_steps" and "--step serve:" in finding.advice
    assert len(tg.trace(trace, step=finding.evidence["step"]).results[0].steps) == 2
    assert [each.advice for each in tg.diff(trace, trace).findings] == [finding.advice]


def test_layers_are_not_suggested(sketch):
    result = tg.trace(served(sketch, [f"decoder layer {n}" for n in range(4)])).results[0]
    assert result.step_source == "whole trace" and not result.findings
