"""Findings about a timing, from observations that have their cause and like ones that do not."""

import time

import torch

import torchgauge as tg
from torchgauge.measure.checks.witnessed import Snapshot
from torchgauge.measure.measurements import Measured, Pilot, StepFacts, TimedBlock
from torchgauge.measure.results import point_results
from torchgauge.records.bench import BenchRecord, Options
from torchgauge.workers.machine import environment

BRIEF = {"rounds": 2, "budget": 0.02, "warmup": 0.0, "max_warmup": 0.1}


def observed(seconds=(0.01,) * 9, first_call_s=0.01, faults=0, system_s=0.0, **facts):
    pilot = Pilot(
        facts=StepFacts(**facts), first_call_s=first_call_s, step_s=seconds[0], wall_s=seconds[0],
        warmup_calls=1, levelled=True, snapshots=[Snapshot(1, seconds[0], [])],
    )  # fmt: skip
    return Measured(
        pilot=pilot, rounds=[[TimedBlock(1, each, each, faults, system_s) for each in seconds]] * 5
    )


def results(*cases):
    return point_results("w", {}, [{"v": at} for at in range(len(cases))], list(cases), Options())


def codes(result):
    return {each.code for each in result.findings}


def last(*cases):
    return codes(results(*cases)[-1])


def test_a_periodic_slow_call_makes_a_step_uneven():
    assert last(observed((0.01,) * 4 + (0.1,) + (0.01,) * 4)) == {"uneven"}
    assert last(observed((0.01,) * 4 + (0.02,) + (0.01,) * 4)) == set()


def test_time_in_the_kernel_is_blamed_on_page_faults_only_if_there_are_enough():
    assert last(observed(faults=2000, system_s=0.004)) == {"page_faults"}
    assert last(observed(faults=2, system_s=0.004)) == last(observed(faults=2000)) == set()


def test_a_variant_with_other_settings():
    exact, loose = (observed(settings={"tf32_matmul": each}) for each in (False, True))
    assert (last(exact, loose), last(loose, loose)) == ({"settings_differ"}, set())


def test_a_break_even_that_rests_on_the_compilers_cache():
    assert last(observed(), observed((0.005,) * 9, 3.0, compile_cache_hits=1)) == {"compile_cached"}
    assert last(observed(), observed((0.005,) * 9, 3.0)) == set()


def test_a_gpu_other_than_the_device_asked_for():
    assert last(observed(devices=["cuda:0"])) == {"other_device"}
    (result,) = point_results("w", {}, [{}], [observed(device_idle=True)], Options(device="cuda"))
    assert codes(result) == {"device_unused"}


def test_a_gate_without_reference_kernels_does_not_know_the_drift():
    record = BenchRecord(target="w", environment=environment("cpu"), results=results(observed()))
    assert "drift_unknown" in codes(tg.diff(record, record))


def test_a_random_step_is_noted():
    x = torch.ones(99)
    drawing, steady = ({"a": step, "b": step} for step in (lambda: torch.rand_like(x), x.sin))
    assert "random" in codes(tg.compare(drawing, **BRIEF).results[1])
    assert "random" not in codes(tg.compare(steady, **BRIEF).results[1])


def test_a_changing_state_that_cannot_be_replayed_is_compared_only_at_first():
    x, y = torch.zeros(9), torch.zeros(9)
    # The pause makes the two end their warm-ups at different calls.
    steps = {"a": lambda: time.sleep(0.05) or x.add_(1), "b": lambda: y.add_(1)}
    variant = tg.compare(steps, **BRIEF | {"warmup": 0.1}).results[1]
    assert variant.status == "ok" and "checked_early_only" in codes(variant)


def test_a_step_that_fails_under_the_profiler_is_timed_and_has_no_peak(run):
    (result,) = run("""
        @tg.workload()
        def work():
            def step():
                assert not torch.autograd._profiler_enabled()
                return torch.ones(99)

            return step
    """)
    assert (result.status, result.peak_bytes) == ("ok", None) and "no_peak_memory" in codes(result)
