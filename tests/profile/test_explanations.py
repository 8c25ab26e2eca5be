"""Sizes are tested on written traces, whose times are known, and recognition on real captures."""

import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchgauge as tg
from torchgauge.explain.captures import cost_factor
from torchgauge.explain.explaining import explain
from torchgauge.explain.grouping import Grouping
from torchgauge.explain.runs import Pair
from torchgauge.records.profile import EventCosts

COSTS = EventCosts(operator_us=1.0, mark_us=2.0, inside_us=0.25)
numbers = itertools.count()


@pytest.fixture(scope="module")
def written(side_of, tmp_path_factory):
    """A side that runs (name, µs) in turn, None being Python, as recorded at `COSTS`."""
    folder = tmp_path_factory.mktemp("written")

    def make(name, program, speeds=(1, 1, 1), hidden_us=0.0, **facts):
        events, now = [], 0.0

        def add(category, name, start, length):
            events.append(
                {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": length}
            )

        for step, speed in enumerate(speeds):
            began, now = now, now + 0.25 * speed
            for operator, us in program:
                if operator:
                    add("cpu_op", operator, now + 0.75 * speed, (us + 0.25) * speed)
                now += (us + bool(operator)) * speed
            add("user_annotation", f"ProfilerStep#{step}", began, now - began)
            now += 1000
        (path := folder / f"{next(numbers)}.json").write_text(json.dumps({"traceEvents": events}))
        side = side_of(name, path, COSTS, sum(us for _, us in program) + hidden_us, **facts)
        side.captures[0].unprofiled_us *= speeds
        return side

    return make


def sizes(explanation):
    return {each.name: round(each.delta_us, 1) for each in explanation.causes if abs(each.delta_us) > 0.05}


def test_more_matmuls(written):
    before = written("eager", [("aten::mm", 100)] * 14 + [("aten::erf", 50)])
    after = written("script", [("aten::mm", 100)] * 25 + [("aten::erf", 50)])
    explanation = explain(before, after, "slower")
    assert sizes(explanation) == {"more matmuls (aten::mm)": 1100}
    assert explanation.summary == (
        "script takes 1.76× as long as eager (2.55 ms against 1.45 ms). The main cause, 1.10 ms or "
        "100% of the gap, is more matmuls (aten::mm): 25 matmuls where eager runs 14."
    )


def test_the_profilers_cost_does_not_flatter_fusion(written):
    """As recorded, fusion gains 19 µs. In truth it loses 20."""
    before = written("eager", [("aten::mul", 1)] * 40)
    after = written("fused", [("cpp_fused_mul_0", 60)])
    assert sizes(explain(before, after, "slower")) == {"fusion gained": 20}


def test_events_that_both_sides_have_cost_the_same_in_both(written):
    """Recording a layer costs 4 µs, and one of the updates 1 µs."""
    model = [("aten::mm", 4)] * 100
    before = written("fused", model, hidden_us=-300)
    after = written("looped", model + [("aten::clone", 2.15)] * 100, hidden_us=-300)
    found = sizes(explain(before, after, "slower"))
    assert found["more copies (aten::clone)"] == pytest.approx(215, rel=0.05)


def test_drift_between_turns_cancels(written):
    speeds = (1.0, 1.5, 1.25, 2.0, 1.0)
    before = written("a", [("aten::mm", 1000)], speeds)
    after = written("b", [("aten::mm", 1000), ("aten::clone", 200)], speeds)
    first = explain(before, after, "slower").causes[0]
    assert (first.name, first.delta_us) == ("more copies (aten::clone)", pytest.approx(200, abs=0.5))


def test_what_no_capture_shows_is_left_unexplained(written):
    program = [("aten::mm", 1000)]
    explanation = explain(written("a", program), written("b", program, hidden_us=300), "slower")
    assert explanation.causes[0].kind == "unexplained"
    assert explanation.causes[0].delta_us == pytest.approx(300, abs=1)
    assert "do not show why" in explanation.summary


def test_waiting_is_told_from_python(written):
    before, program = written("a", [("aten::mm", 500)]), [(None, 2000), ("aten::mm", 500)]
    assert explain(before, written("b", program), "slower").causes[0].kind == "python"
    cause = explain(before, written("b", program, waited_us=1990), "slower").causes[0]
    assert (cause.kind, cause.delta_us) == ("idle", pytest.approx(2000))


def test_calls_bring_their_dispatch_but_not_other_python(written):
    before, copies = written("a", [("aten::mm", 500)]), [(None, 2), ("aten::clone", 1)] * 10
    assert sizes(explain(before, written("b", [("aten::mm", 500), *copies]))) == {
        "more copies (aten::clone)": 30
    }
    found = sizes(explain(before, written("b", [("aten::mm", 500), *copies, (None, 900)])))
    assert found == {"Python and dispatch overhead": 800, "more copies (aten::clone)": 130}


def test_another_formula_is_neither_fusion_nor_recomputation(written):
    shared = [("aten::mul", 50), ("aten::sum", 50)]
    before, after = written("a", [*shared, ("aten::pow", 50)]), written("b", shared * 4)
    assert {each.kind for each in explain(before, after).causes} <= {"operators", "python", "unexplained"}


def test_no_cause_is_named_for_no_difference(written):
    side = written("a", [("aten::mm", 500)])
    assert "cause" not in explain(side, written("b", [("aten::mm", 503)]), "same").summary


OPERATORS = [None, "aten::mm", "aten::add", "aten::sum", "aten::clone", "aten::select", "aten::cat", "my::op"]
OPERATORS += ["cpp_fused_add_0", "cpp_fused_sum_1", "TorchDynamo Cache Lookup", "Torch-Compiled Region: 0/0"]
runs = st.tuples(st.sampled_from(OPERATORS), st.integers(1, 300), st.sampled_from([1, 2, 30]))
programs = st.lists(runs, min_size=1, max_size=6).map(
    lambda some: [("aten::sin", 5)] + [(name, us) for name, us, count in some for _ in range(count)]
)


@settings(max_examples=40)
@given(programs, programs, st.booleans())
def test_every_entry_is_counted_once(written, first, second, compiled):
    before, after = written("a", first, compiled=compiled), written("b", second, compiled=compiled)
    pair = Pair(before, after)
    groups = Grouping(pair).groups
    assert all(sum(g.weights.get(entry, 0) for g in groups) == pytest.approx(1) for entry in pair.entries)
    explanation = explain(before, after, "slower")
    deltas = [each.delta_us for each in explanation.causes]
    assert sum(deltas) == pytest.approx(after.step_us - before.step_us, abs=1e-6)
    assert deltas == sorted(deltas, key=abs, reverse=True)
    assert abs(next(each.delta_us for each in explanation.causes if each.kind == "unexplained")) < 0.1


def test_distortion_sets_the_cost_only_where_events_are_many():
    assert cost_factor(nominal_us=500, step_us=500, distortion=3.0) == pytest.approx(2, abs=0.01)
    assert cost_factor(nominal_us=5, step_us=5000, distortion=1.05) == pytest.approx(1, abs=0.05)


NET = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.LayerNorm(16))
WIDE = nn.Sequential(nn.Linear(16, 16), nn.GELU()).double()
X, Q = torch.ones(32, 16, requires_grad=True), torch.ones(1, 2, 8, 4)


def wave(x):
    return x.sin().cos()


def train(forward):
    return lambda: forward(X).sum().backward()


def norm_written_out():
    centred = X - X.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


CHANGES = {
    "loop": (lambda: NET(X), lambda: torch.stack([NET(x) for x in X]), "python", "aten::linear"),
    "checkpoint": (
        train(NET),
        train(lambda x: checkpoint(NET, x, use_reentrant=False)),
        "recomputation",
        "aten::gelu",
    ),
    "reentrant": (
        train(wave),
        train(lambda x: checkpoint(wave, x, use_reentrant=True)),
        "recomputation",
        "aten::sin",
    ),
    "function": (
        train(wave),
        train(lambda x: checkpoint(wave, x, use_reentrant=False)),
        "recomputation",
        "aten::sin",
    ),
    "dtype": (lambda: NET[:2](X), lambda: WIDE(X.double()), "dtype", "aten::to"),
    "norm": (lambda: functional.layer_norm(X, (16,)), norm_written_out, "fusion", "aten::layer_norm"),
    "attention": (
        lambda: functional.scaled_dot_product_attention(Q, Q, Q),
        lambda: torch.softmax(Q @ Q.mT / 2, -1) @ Q,
        "fusion",
        "aten::matmul",
    ),
    "reshape": (lambda: X.reshape(-1), lambda: X.t().reshape(-1), "copies", "aten::clone"),
}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_recognised_in_both_directions(profile_loop, side_of, tmp_path, change, backwards):
    *steps, kind, member = CHANGES[change]
    sides = []
    for name, step in zip("ab", steps, strict=True):
        profile_loop(step, trace=tmp_path / name)
        sides.append(side_of(name, tmp_path / name))
    groups = Grouping(Pair(*(sides[::-1] if backwards else sides))).groups
    assert any(group.kind == kind and member in {entry.name for entry in group.weights} for group in groups)
    traces = [tmp_path / name for name in ("ba" if backwards else "ab")]
    assert kind in {cause.kind for cause in tg.diff(*traces).explanation.causes}


def diff_of_plain_traces(folder, *steps):
    """The kinds of cause between traces of torch's own profiler, with no shapes and no marks of ours."""
    for number, step in enumerate(steps):
        step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as capture:
            step()
        capture.export_chrome_trace(str(folder / f"{number}.json"))
    return tg.diff(folder / "0.json", folder / "1.json").explanation.causes


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_found_without_our_marks(tmp_path, reentrant):
    saving = train(lambda x: checkpoint(NET, x, use_reentrant=reentrant))
    causes = diff_of_plain_traces(tmp_path, train(NET), saving)
    (cause,) = (each for each in causes if each.kind == "recomputation")
    assert cause.name == "recomputation by checkpointing"
    assert cause.detail.startswith("the backward pass repeats 4 forward calls")


@pytest.mark.parametrize("again", [False, True])
def test_gradients_of_gradients_are_not_checkpointing(tmp_path, again):
    def penalty():
        (gradient,) = torch.autograd.grad(NET(X).square().sum(), X, create_graph=True)
        if again:
            gradient.square().sum().backward()

    assert not any(
        "checkpointing" in each.name for each in diff_of_plain_traces(tmp_path, train(NET), penalty)
    )


def test_profile_and_diff_agree_on_kept_traces(profile_target, write_workload, tmp_path):
    target = write_workload("""
        from torch.utils.checkpoint import checkpoint

        @tg.workload(compare={"fault": ["none", "recomputation", "dtype", "fusion"]})
        def faulty(fault):
            x = torch.ones(64, 64, dtype=torch.float64 if fault == "dtype" else None, requires_grad=True)

            def block(x):
                y = x @ x / 64
                if fault == "fusion":
                    return 0.5 * y * (1 + torch.erf(y / 2**0.5))
                return torch.nn.functional.gelu(y)

            def step():
                y = checkpoint(block, x, use_reentrant=False) if fault == "recomputation" else block(x)
                return torch.autograd.grad(y.sum(), x)[0].float()

            return step
    """)
    clean, *others = profile_target(target, traces=tmp_path)
    for result in others:
        by_diff = tg.diff(tmp_path / clean.trace_file, tmp_path / result.trace_file).explanation
        ours, theirs = (
            # What is in brackets is ranked by time.
            [cause.name.partition(" (")[0] for cause in each.causes if cause.kind == result.variant["fault"]]
            for each in (result.explanation, by_diff)
        )
        assert ours == theirs != []


def test_a_graph_break_takes_its_guards(profile_loop, side_of, tmp_path):
    def split(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    sides = []
    for function, reasons in ((wave, []), (split, ["Call to `graph_break()` (f.py:3)"])):
        compiled = torch.compile(function, backend="eager")
        profile_loop(lambda run=compiled: run(Q), trace=tmp_path / "t.json")
        sides.append(side_of(function.__name__, tmp_path / "t.json", compiled=True, graph_breaks=reasons))
    (group,) = (each for each in Grouping(Pair(*sides)).groups if each.kind == "graph_breaks")
    assert group.detail.startswith("2 compiled regions where wave runs 1") and "(f.py:3)" in group.detail
    assert "TorchDynamo Cache Lookup" in {entry.name for entry in group.weights}


def test_device_idle_time_and_kernels(side_of, tmp_path):
    """The host is what slows the second trace: its kernel is the same, and launched later."""

    def gpu(name, host_us, kernel_us):
        events = []
        for step in range(2):
            at, ids = 10_000 * step, {"correlation": step + 1}
            for category, label, tid, start, length, args in (
                ("user_annotation", f"ProfilerStep#{step}", 1, 0, host_us + 20, {}),
                ("cpu_op", "aten::mm", 1, host_us, 20, {}),
                ("cuda_runtime", "cudaLaunchKernel", 1, host_us + 5, 5, ids),
                ("kernel", "sgemm", 7, host_us + 10, kernel_us, {**ids, "device": 0, "stream": 7}),
            ):
                place = {"pid": int(tid == 1), "tid": tid, "ts": at + start, "dur": length}
                events.append({"ph": "X", "cat": category, "name": label, **place, "args": args})
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
        return side_of(name, tmp_path / name)

    assert sizes(explain(gpu("a", 30, 100), gpu("b", 230, 150), "slower")) == {
        "device idle time, waiting for the host": 200, "slower matmuls (aten::mm)": 50,
    }  # fmt: skip
