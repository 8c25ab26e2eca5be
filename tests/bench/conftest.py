import pytest

from torchgauge.measure.points import measure_point
from torchgauge.records.options import Options
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve

QUICK = {"rounds": 2, "budget_s": 0.02, "warmup_s": 0.0, "max_warmup_s": 0.1}


@pytest.fixture(scope="session")
def launcher():
    """One fork server for many tests, since each would spend seconds importing torch."""
    with Launcher(threads=1) as launcher:
        yield launcher


@pytest.fixture
def run(launcher, write_workload):
    """Measure a workload's source, or a study, briefly in real workers; give the results."""

    def run(source, select=None, **options):
        target = write_workload(source) if "\n" in source else source
        options = Options(**QUICK | options)
        plan = launcher.plan(resolve(target), select)
        return [result for cases in plan.points for result in measure_point(launcher, cases, options)]

    return run


@pytest.fixture
def pair(run):
    """The results of two steps, given as expressions over what `setup` defines."""

    def pair(baseline, variant, setup="x = torch.randn(64, 64)", **options):
        return run(
            f"""
            import itertools, math, random, numpy
            from torch.nn import functional as F

            @tg.workload(compare={{"which": ["baseline", "variant"]}})
            def work(which):
                count = itertools.count(1)
                {setup}
                return (lambda: {baseline}) if which == "baseline" else (lambda: {variant})
            """,
            **options,
        )

    return pair


@pytest.fixture(scope="session")
def quick():
    """The same brevity, for the command line."""
    return ["--rounds", "2", "--budget", "0.02", "--warmup", "0", "--max-warmup", "0.1", "--threads", "1"]
