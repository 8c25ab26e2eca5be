"""Page faults, modes and the compiler's findings, on real torch."""

import random
import subprocess
import sys
import time

import psutil
import pytest
import torch

import torchgauge as tg
from torchgauge._torch import compiler
from torchgauge.measure.timing import Timer
from torchgauge.workers import load

MIB = 2**20
QUICK = {"rounds": 2, "budget": 0.02, "warmup": 0, "max_warmup": 0.1}


def codes(result):
    return {finding.code for finding in result.findings}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of CPU time")
def test_an_unrelated_process_counts_as_load_and_a_child_does_not():
    spin = "import time\nwhile time.process_time() < 0.5: pass"
    orphan = f"import os\nif os.fork(): os._exit(0)\n{spin}"

    def during(code):
        """Seconds counted as others', and as ours. Reading the output waits for an orphan too."""
        busy, others = sum(psutil.cpu_times()[:3]), load.others_cpu_s()
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
        others = load.others_cpu_s() - others
        return others, sum(psutil.cpu_times()[:3]) - busy - others

    assert during(spin)[1] > 0.4
    assert during(orphan)[0] > 0.3


def test_page_faults_are_counted(pair):
    touch = "[m.write(bytes(2**22)) for m in [__import__('mmap').mmap(-1, 2**22)]]"
    baseline, variant = pair("[2**22]", touch)
    assert baseline.page_faults_per_call < 100
    assert variant.page_faults_per_call > 1000


def test_reset_and_flush_are_outside_the_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    step = tg.Step(lambda: now.insert(0, now[0] + 1), reset=lambda: now.insert(0, now[0] + 100))
    timer = Timer(step, torch.device("cpu"), cold=True)
    block = timer.block(3, lead_in=1)
    assert (block.seconds, block.wall_s, timer.calls) == (1, 101, 4)


def test_the_compilers_behaviour_is_reported(run):
    results = run("""
        import itertools

        def clean(x, n): return x.sin() + 1
        def broken(x, n):
            y = x.sin()
            torch._dynamo.graph_break()
            return y + 1
        def specialised(x, n): return x.sin() + len(n) // len(n)
        def refuse(graph, inputs): raise RuntimeError("no")

        @tg.workload(compare={"kind": ["eager", "clean", "broken", "limit", "suppressed", "unused", "again"]})
        def work(kind):
            x, count = torch.randn(8), itertools.count(1)
            function = {"broken": broken, "limit": specialised, "again": specialised}.get(kind, clean)
            # Only three calls are certain: the limit is reached in the second, and "again" never reaches it.
            limit = {"limit": 1, "again": 10**6}.get(kind, 8)
            torch._dynamo.config.recompile_limit = limit
            torch._dynamo.config.accumulated_recompile_limit = 10**6
            if kind == "suppressed":
                torch._dynamo.config.suppress_errors = True
            if kind != "eager":
                compiled = tg.compile(function, backend=refuse if kind == "suppressed" else "eager")
                function = function if kind == "unused" else compiled
            return lambda: function(x, str(next(count)))
    """)
    watched = {"graph_breaks", "eager_fallback", "recompiled"}
    found = {each.variant["kind"]: codes(each) & watched for each in results}
    assert {each.status for each in results} == {"ok"}
    assert (found["eager"], found["clean"], found["broken"]) == (set(), set(), {"graph_breaks"})
    assert all("eager_fallback" in found[kind] for kind in ("limit", "suppressed", "unused"))
    assert "recompiled" in found["again"]
    assert "work.py:" in next(each.message for each in results[2].findings if each.code == "graph_breaks")


def test_a_whole_step_with_second_derivatives_compiles_to_one_graph():
    net, x = (
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()),
        torch.randn(3, 4, requires_grad=True),
    )

    def derivative(y, **options):
        return torch.autograd.grad(y.sum(), x, **options)[0]

    def step():
        y = net(x)
        first = derivative(y, create_graph=True)
        return y, first, derivative(first)

    compiled = tg.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(), step())
    with torch.no_grad():
        x.mul_(2)
    torch.testing.assert_close(compiled(), step())


@pytest.mark.parametrize(
    "call",
    [
        lambda step, x: step(x),
        lambda step, x: step(x=x),
        lambda step, x: step(x, 3, {"shift": torch.zeros(4)}),
    ],
)
def test_the_fallback_for_an_older_dynamo_takes_any_arguments(call):
    def step(x, power=3, extra=None):
        y = x**power + (extra["shift"] if extra else 0)
        return {"slope": torch.autograd.grad(y.sum(), x)[0]}

    compiled = compiler._compile_by_make_fx(step, {"backend": "aot_eager"})
    for x in (torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)):
        torch.testing.assert_close(call(compiled, x), {"slope": 3 * x.detach() ** 2})


def test_compile_refuses_an_unknown_option_at_once():
    with pytest.raises(TypeError, match="fulgraph"):
        tg.compile(fulgraph=True)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_tracing_makes_no_extra_call_and_survives_eval():
    norm, x = torch.nn.BatchNorm1d(3), torch.randn(5, 3)
    traced = tg.jit_trace(norm).train()
    torch.testing.assert_close(traced(x), traced(x))
    assert (norm.num_batches_tracked, traced is not norm, len(list(traced.parameters()))) == (2, True, 2)
    function = tg.jit_trace(lambda a, b: a - b)
    assert [function(x, b=x * n).sum() for n in (1, 0)] == [0, x.sum()]
    with pytest.raises(TypeError, match="needs tensor arguments"):
        tg.jit_trace(lambda: x + 1)()


def test_compare_checks_callables_and_leaves_the_process_as_it_was():
    x = torch.randn(32, 32)
    before = (random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads())
    steps = {"a": lambda: x + x, "b": tg.Step(lambda: x * 2), "wrong": lambda: x * 3, "broken": lambda: 1 / 0}
    record = tg.compare(steps, threads=1, **QUICK)
    assert [each.status for each in record.results] == ["ok", "ok", "mismatch", "failed"]
    assert record.to_polars()["variant"].to_list() == list(steps)
    assert (random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()) == before


def test_compare_of_callables_that_share_a_state_is_no_mismatch():
    x = torch.zeros(3)
    _, variant = tg.compare({"a": lambda: x.add_(1), "b": lambda: x.add_(1)}, **QUICK).results
    assert (variant.status, "changing_state" in codes(variant)) == ("ok", True)


def test_compare_resets_a_shared_state_before_another_callable_sees_it():
    x = torch.zeros(3)
    steps = {
        name: tg.Step(lambda n=n: x.add_(n), reset=x.zero_) for name, n in {"a": 1, "b": 1, "c": 2}.items()
    }
    assert [each.status for each in tg.compare(steps, **QUICK).results] == ["ok", "ok", "mismatch"]
    assert not x.any()


def test_compare_does_not_take_a_changing_state_for_randomness():
    x, y = torch.zeros(3), torch.ones(3).neg()
    _, variant = tg.compare({"a": lambda: x.add_(1), "b": lambda: y.add_(2)}, **QUICK).results
    assert variant.status == "mismatch" and "random" not in codes(variant)


@pytest.mark.parametrize("steps", [{}, [print], {"a": torch.ones(1)}])
def test_compare_refuses_what_is_no_callable(steps):
    with pytest.raises(tg.InputError):
        tg.compare(steps)


@pytest.mark.gpu
def test_a_gpu_is_synchronised_and_its_memory_counted(run):
    source = """
        @tg.workload(compare={"tf32": [False, True]})
        def work(tf32, device):
            torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
            x = torch.randn(8192, 8192, device=device)
            return lambda: (x @ x)[:8]
    """
    for cold in (False, True):
        baseline, variant = run(source, device="cuda", cold=cold)
        assert 2 * 8192**3 / baseline.median_s < 1e15, "no GPU is that fast: only the launch was timed"
        assert 512 * MIB <= baseline.peak_bytes < 700 * MIB
        assert (variant.status, variant.settings["tf32_matmul"]) == ("ok", True)


@pytest.mark.gpu
def test_a_gpu_that_the_workload_picks_or_ignores_is_noticed(run):
    (picked,) = run("@tg.workload\ndef w():\n    return torch.ones(9).cuda().neg")
    (ignored,) = run("@tg.workload\ndef w():\n    return torch.ones(9).neg", device="cuda")
    assert "other_device" in codes(picked) and "device_unused" in codes(ignored)
