"""`tg.bench`"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from torchgauge.launch.launcher import DEFAULT_TIMEOUT_S, Launcher
from torchgauge.launch.points import measure_point
from torchgauge.records.atomic import check_writable
from torchgauge.records.base import name_labels
from torchgauge.records.bench import BenchRecord, Options
from torchgauge.verdicts import sweeps
from torchgauge.workloads.sources import Target, resolve


def bench(
    target: Target,
    *,
    set: Mapping[str, Any] | None = None,
    preset: str | None = None,
    device: object = "cpu",
    threads: int | None = None,
    timeout: float | None = DEFAULT_TIMEOUT_S,
    budget: float | None = None,
    rounds: int | None = None,
    warmup: float | None = None,
    max_warmup: float = 5.0,
    margin: float = 2.0,
    rtol: float | None = None,
    atol: float | None = None,
    cold: bool = False,
    alternate: bool = False,
    seed: int = 0,
    save: str | os.PathLike[str] | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> BenchRecord:
    """Time every variant of a workload at every point, and check that they give the same answer."""
    options = Options(
        device=str(device),
        threads=threads,
        budget_s=budget,
        rounds=rounds,
        warmup_s=warmup,
        max_warmup_s=max_warmup,
        margin_percent=margin,
        rtol=rtol,
        atol=atol,
        cold=cold,
        alternate=alternate,
        seed=seed,
    )
    source = resolve(target)
    if save is not None:
        check_writable(save)
    with Launcher(threads, timeout) as launcher:
        environment = launcher.environment(options.device)
        plan = launcher.plan(source, set, preset, seed)
        record = BenchRecord(target=source.label, environment=environment, options=options, results=[])
        for number, cases in enumerate(plan.points):
            what = f"{cases[0].workload} {name_labels(cases[0].point)}".strip()

            def report(done: float, what: str = what, number: int = number) -> None:
                if progress:
                    progress(what, (number + done) / len(plan.points))

            report(0.0)
            record.results += measure_point(launcher, cases, options, report)
            record.complete = number + 1 == len(plan.points)
            record.crossovers = sweeps.crossovers(record.points(), margin / 100)
            if save is not None:
                record.save(save)
    return record
