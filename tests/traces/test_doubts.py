"""Findings about a trace's file, and about a comparison of two."""

from pathlib import Path

import pytest

import torchgauge as tg


def codes(result):
    return {finding.code for finding in result.findings}


def products(trace, count, each_us=100, marked=True, **more):
    for start in trace.steps(count, each_us) if marked else range(0, count * each_us, each_us):
        trace.op("aten::mm", start, each_us, **more)
    return trace


def test_a_trace_of_something_else_has_no_events(sketch):
    trace = sketch()
    trace.add("v8", "GC", 0, 100)
    assert codes(tg.trace(trace).results[0]) == {"no_events"}


def test_grouping_by_shape_needs_shapes(sketch):
    shaped = products(sketch(), 3, Input_Dims=[[2, 2], [2, 2]])
    assert codes(tg.trace(shaped, by_shape=True).results[0]) == set()
    assert codes(tg.trace(products(sketch(), 3), by_shape=True).results[0]) == {"no_shapes"}


def test_a_mended_file_says_so():
    quirks = Path(__file__).parent / "quirks"
    assert "repaired" in codes(tg.trace(quirks / "missing_value.json").results[0])
    assert "repaired" not in codes(tg.trace(quirks / "baseline.json").results[0])


def test_a_slowdown_past_the_gate_is_a_regression(sketch):
    before, after = products(sketch(), 4), products(sketch(), 4, 120)
    (finding,) = tg.diff(before, after, fail_above=10).findings
    assert (finding.code, finding.evidence["change_percent"]) == ("regression", pytest.approx(20))
    assert not tg.diff(before, after, fail_above=25).findings


def test_unmarked_traces_with_other_numbers_of_steps(sketch):
    short, long = (products(sketch(), count, marked=False) for count in (10, 30))
    found = {each.code: each for each in tg.diff(short, long).findings}
    assert found["uneven_repeats"].evidence == pytest.approx({"ratio": 3, "change_percent": 0})
    assert "uneven_repeats" not in codes(tg.diff(short, short))
