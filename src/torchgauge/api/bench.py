"""`tg.bench`"""

import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from torchgauge.errors import InputError
from torchgauge.measure import cluster as remote
from torchgauge.measure import findings, resuming, sweeps
from torchgauge.measure.points import measure_point
from torchgauge.records.atomic import check_writable
from torchgauge.records.base import name_labels
from torchgauge.records.bench import BenchRecord, CaseResult, Options, point_key
from torchgauge.records.environment import Environment
from torchgauge.records.failures import shareable
from torchgauge.records.findings import Code
from torchgauge.workers import dask_queue
from torchgauge.workers.launcher import DEFAULT_TIMEOUT_S, Launcher
from torchgauge.workloads.bundles import bundle
from torchgauge.workloads.sources import Case, Target, resolve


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
    fresh_allocator: bool = False,
    seed: int = 0,
    save: str | os.PathLike[str] | None = None,
    resume: bool | str | os.PathLike[str] = False,
    cluster: str | None = None,
    executor: Executor | None = None,
    progress: Callable[[str, float], None] | None = None,
    on_point: Callable[[BenchRecord], None] | None = None,
    worker_wait: float = dask_queue.DEFAULT_WAIT_S,
) -> BenchRecord:
    """Time every variant of a workload at every point, and check that they give the same answer.

    Args:
        target: A file, `file.py::name`, a dotted module, a study, or a decorated function.
        set: Values or labels by axis: `{"batch": [1, 8], "mode": "eager"}`.
        preset: One of the workload's other sizes.
        device: Given to a setup that has a `device` parameter.
        threads: CPU threads. By default torch chooses.
        timeout: Seconds that setup, or one call of the step, may take.
        budget: Seconds of timing per case. By default 1.3, and more where processes are costly.
        rounds: Processes per case. By default 10; 6 where they are costly, and 3 for very slow steps.
        warmup: Seconds for which every process is warmed up at least.
        max_warmup: Seconds after which to stop waiting for times to level off.
        margin: Percent within which two variants count as the same.
        rtol: Error allowed in an output, as a share of its scale. By default it follows the dtype.
        atol: Absolute error allowed on top of that.
        cold: Flush the device's cache before every call.
        alternate: Keep one variant in memory at a time, even if all would fit.
        fresh_allocator: Leave malloc as a new process has it, and not as a long-running one does.
        seed: For torch, `random` and NumPy.
        save: A JSON file, rewritten after every point.
        resume: Keep the points already in `save`, or in this file, and measure the rest.
        cluster: The address of a Dask scheduler to send points to.
        executor: Any executor to send points to.
        progress: Called with what is being measured and the share done.
        on_point: Called with the record so far, after every point.
        worker_wait: Seconds to wait for a new worker, once `cluster` has lost its last usable one.
    """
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
        fresh_allocator=fresh_allocator,
        seed=seed,
        preset=preset,
    )
    source, saved = resolve(target), _saved_file(resume, save)
    save = saved if save is None else save
    if save is not None:
        check_writable(save)
    if cluster is not None and executor is not None:
        raise InputError("give `cluster` or `executor`, not both")
    if not worker_wait >= 0:
        raise InputError(f"worker_wait must be zero or more seconds, not {worker_wait!r}")
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}; "
            "for Dask, give cluster=ADDRESS"
        )

    with ExitStack() as stack:
        launcher = stack.enter_context(Launcher(threads, timeout))
        client = None if cluster is None else stack.enter_context(dask_queue.connect(cluster))
        local = cluster is None and executor is None
        # The machine that drives a cluster need not have the device.
        environment = launcher.environment(options.device if local else "cpu")
        plan = launcher.plan(source, set, preset, seed)
        files = bundle(source, plan.file)
        record = BenchRecord(
            target=source.label,
            environment=environment,
            options=options,
            source_digest=files.digest(),
            results=[],
        )
        left = plan.points
        if saved is not None and os.path.exists(saved):
            left = resuming.resume(saved, record, plan.points, same_machine=local)
        elif saved is not None:
            logging.getLogger("torchgauge").info(
                f"{saved} does not exist yet; starting from the first point."
            )

        sweep = _Sweep(record, plan.points, len(left), save, progress, on_point)
        if local:
            # A later workload that gives no step is refused before time goes into the first.
            for earlier, cases in pairwise(left):
                if cases[0].workload != earlier[0].workload:
                    launcher.try_setup(cases[0], options.device)
            for cases in left:
                results = measure_point(launcher, cases, options, sweep.begin(cases))
                if record.machines:  # a cluster began this sweep, so these results need a name too
                    sweep.add_remote(remote.measured_here(results, environment))
                else:
                    sweep.add(results, environment)
        else:
            launcher.close()
            calls = [(cases, files, options, timeout) for cases in left]
            if executor is None:
                outcomes = dask_queue.DaskQueue(client, remote.run_point, calls, worker_wait).outcomes()
            else:
                outcomes = remote.distribute(executor, calls)
            for outcome in outcomes:
                sweep.add_remote(outcome)
        sweep.add([], environment)
    return record


def _saved_file(
    resume: bool | str | os.PathLike[str], save: str | os.PathLike[str] | None
) -> str | os.PathLike[str] | None:
    if resume is True and save is None:
        raise InputError("--resume needs the file that the sweep was saved to; repeat its --json PATH")
    return (save if resume else None) if isinstance(resume, bool) else resume


class _Sweep:
    """Keeps the record in the plan's order, and saved, as points come in."""

    def __init__(
        self,
        record: BenchRecord,
        points: list[list[Case]],
        left: int,
        save: str | os.PathLike[str] | None,
        progress: Callable[[str, float], None] | None,
        on_point: Callable[[BenchRecord], None] | None,
    ) -> None:
        self._record, self._left, self._save, self._on_point = record, left, save, on_point
        self._progress = progress or (lambda what, done: None)
        self._order = {point_key(cases[0].workload, cases[0].point): at for at, cases in enumerate(points)}

    def begin(self, cases: list[Case]) -> Callable[[float], None]:
        def report(done: float) -> None:
            self._report(cases[0], done)

        report(0.0)
        return report

    def add(self, results: list[CaseResult], environment: Environment) -> None:
        record = self._record
        for baseline in results[:1]:
            baseline.findings += findings.about_threads(baseline, environment.threads)
        self._left -= bool(results)
        record.results = sorted(
            record.results + results, key=lambda each: self._order.get(each.point_key, -1)
        )
        record.complete = not self._left
        record.crossovers = sweeps.crossovers(record.points(), record.options.margin_percent / 100)
        try:
            if self._save is not None:
                record.save(self._save)
        finally:  # after a full disk, the caller's copy is the only one
            if self._on_point:
                self._on_point(record)

    def add_remote(self, outcome: remote.Finished | BaseException) -> None:
        record = self._record
        if isinstance(outcome, BaseException):
            cause = f"{type(outcome).__name__}: {outcome}".removesuffix(": ")
            message = shareable(f"The executor gave up on a point: {cause}")
            lost = Code.POINT_LOST.error(message, "Run again with --resume to measure what is missing.")
            record.findings += [] if lost in record.findings else [lost]
            return
        if not record.results:
            record.environment = outcome.environment
        record.machines[outcome.results[0].machine or ""] = outcome.environment
        self.add(*outcome)
        self._report(outcome.results[0], 0.0)

    def _report(self, case: Case | CaseResult, done: float) -> None:
        what = f"{case.workload} {name_labels(case.point)}".strip()
        self._progress(what, 1 - (self._left - done) / len(self._order))
