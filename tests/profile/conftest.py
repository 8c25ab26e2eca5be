import numpy as np
import pytest

import torchgauge as tg
from torchgauge._torch.profiler import argument_count
from torchgauge.explain.captures import Captured, Turn
from torchgauge.explain.profiling import profile_point, trace_paths
from torchgauge.explain.runs import Run
from torchgauge.explain.tables import Analysis, Pricing
from torchgauge.operators.declared import declared_cost
from torchgauge.records.options import Options
from torchgauge.records.profile import Detail, EventCosts, ProfileOptions, ProfileResult
from torchgauge.traces.model import load
from torchgauge.traces.steps import find_steps
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve


@pytest.fixture(scope="session")
def profile_loop():
    """Profile a few calls of a step in this process, and give the result."""

    def run(step, *models, steps=2, **options):
        step()
        with tg.profiling(*models, **options) as profiling:
            for _ in range(steps):
                step()
                profiling.step()
        return profiling.record.results[0]

    return run


@pytest.fixture(scope="session")
def side_of():
    """A trace as one side of a comparison. Its steps are its turns, and by default recording cost nothing."""

    def make(name, path, costs=None, unprofiled_us=None, waited_us=0.0, **facts):
        trace = load(path, inputs=True)
        analysis = Analysis(trace, find_steps(trace), costs or EventCosts(0, 0, 0))
        result = ProfileResult(workload="w", point={}, variant={}, status="ok")
        amounts = analysis.fill(result, Detail(shapes=True), Pricing(declared_cost, argument_count))
        step_us = unprofiled_us or result.profiled_step_us
        turns = [Turn(1, waited_us, 0, 0)] * analysis.steps
        return Run(
            name,
            step_us,
            [Captured(analysis.breakdown, turns, np.full(len(turns), step_us))],
            amounts,
            **facts,
        )

    return make


@pytest.fixture(scope="package")
def profile_target():
    """`tg.profile` at its quickest, with one fork server for all tests."""
    with Launcher(threads=1, timeout_s=120) as launcher:

        def run(target, set=None, traces=None, alternate=False, **wanted):
            options = Options(threads=1, rounds=2, warmup_s=0, max_warmup_s=0, alternate=alternate)
            wanted = ProfileOptions(**{"steps": 3, "rounds": 2, **wanted})
            plan = launcher.plan(resolve(target), set)
            paths = trace_paths(plan.cases, traces) if traces else {}
            return [
                r
                for cases in plan.points
                for r in profile_point(launcher, cases, options, wanted, traces=paths)
            ]

        yield run
