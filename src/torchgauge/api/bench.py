"""`tg.bench`"""

import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from torchgauge.api.targets import Planning, refuse_idle_script
from torchgauge.errors import InputError
from torchgauge.measure import cluster as remote
from torchgauge.measure import findings, resuming, stats, sweeps
from torchgauge.measure.points import measure_point
from torchgauge.measure.ranked import launcher_for
from torchgauge.measure.ref_gate import Gated
from torchgauge.measure.stage import Progress
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.atomic import check_writable
from torchgauge.records.base import name_labels
from torchgauge.records.bench import BenchRecord, CaseResult, point_key
from torchgauge.records.failures import shareable
from torchgauge.records.findings import Code
from torchgauge.records.options import Options, documented
from torchgauge.workers import dask_queue, torchrun
from torchgauge.workers.launcher import DEFAULT_TIMEOUT_S
from torchgauge.workloads.bundles import bundle
from torchgauge.workloads.revisions import Refs
from torchgauge.workloads.sources import Arguments, AsScript, Case, Target, resolve


@documented
def bench(
    target: Target | None = None,
    *,
    script: AsScript = False,
    args: Arguments = (),
    step: str | None = None,
    vary: Mapping[str, Any] | None = None,
    refs: Refs | None = None,
    fail_above: float | None = None,
    ranks: int | None = None,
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
        script: A file or "-m module" to run as it is, in place of a workload; or True if `target` is one.
        args: The script's arguments. `{name}` in them is filled in from `vary` or `set`.
        step: The script's function or module that makes a step, if it is not the optimizer's step.
        vary: Values to compare, by name: `{"workers": [0, 4]}`. The first is the baseline.
        refs: Git revisions to compare, such as `["main", "HEAD"]`. "." is the working tree.
        fail_above: The record has not `passed` if a later revision is slower by more than this percentage.
        ranks: Run the step in this many processes, with torchrun's variables set. The slowest one counts.
        set: Values or labels by axis: `{"batch": [1, 8], "mode": "eager"}`.
        timeout: Seconds that setup, or one call of the step, may take.
        save: A JSON file, rewritten after every point.
        resume: Keep the points already in `save`, or in this file, and measure the rest.
        cluster: The address of a Dask scheduler to send points to.
        executor: Any executor to send points to.
        progress: Called with what is being measured and the share done.
        on_point: Called with the record so far, after every point.
        worker_wait: Seconds to wait for a new worker, once `cluster` has lost its last usable one.
    """
    options = Options.among(locals())
    source, saved = resolve(target, script, args, step, vary), _saved_file(resume, save)
    planning = Planning(source, refs, fail_above)
    if (source.script or refs is not None or ranks) and (cluster is not None or executor is not None):
        raise InputError("--script, --refs and --ranks run on this machine, and not on a cluster")
    if torchrun.place():
        raise InputError("bench starts its own processes; use --ranks in place of torchrun")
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
        launcher = stack.enter_context(launcher_for(ranks, threads, timeout))
        stats.prepare()
        client = None if cluster is None else stack.enter_context(dask_queue.connect(cluster))
        local = cluster is None and executor is None
        # The machine that drives a cluster need not have the device.
        environment = launcher.environment(options.device if local else "cpu")
        plan = planning.plan(launcher, set, preset, seed)
        record = BenchRecord(
            target=source.label,
            environment=environment,
            options=options,
            source_digest=planning.digest(plan, ranks),
            results=[],
        )
        left = plan.points
        if saved is not None and os.path.exists(saved):
            left = resuming.resume(saved, record, plan.points, launcher.environment if local else None)
        elif saved is not None:
            logging.getLogger("torchgauge").info(
                f"{saved} does not exist yet; starting from the first point."
            )

        sweep = _Sweep(record, len(plan.points), len(left), save, progress, on_point)
        sweep.fail_above = fail_above
        sweep.order = [point_key(cases[0].workload, cases[0].point) for cases in plan.points]

        def measure_here(cases: list[Case], report: Progress) -> list[CaseResult]:
            refuse_idle_script(plan, results := measure_point(launcher, cases, options, report))
            finished = remote.described(launcher, results, environment)
            # Where a cluster began this sweep, these results need a machine's name too.
            return sweep.note(remote.measured_here(*finished) if record.machines else finished)

        if local:
            # A later workload that gives no step is refused before time goes into the first.
            for earlier, cases in pairwise(left):
                if cases[0].workload != earlier[0].workload:
                    with WorkerStage(launcher, cases, options) as stage:
                        stage.try_setup(0)
            sweep.run(left, measure_here)
        else:
            launcher.close()
            files = bundle(source, plan.file)
            calls = [(cases, files, options, timeout) for cases in left]
            if executor is None:
                outcomes = dask_queue.DaskQueue(client, remote.run_point, calls, worker_wait).outcomes()
            else:
                outcomes = remote.distribute(executor, calls)
            for outcome in outcomes:
                sweep.add_remote(outcome)
        sweep.add([])
    return record


def _saved_file(
    resume: bool | str | os.PathLike[str], save: str | os.PathLike[str] | None
) -> str | os.PathLike[str] | None:
    if resume is True and save is None:
        raise InputError("--resume needs the file that the sweep was saved to; repeat its --json PATH")
    return (save if resume else None) if isinstance(resume, bool) else resume


class _Sweep(Gated[BenchRecord]):
    """Keeps the results in the plan's `order`, wherever and whenever they were measured."""

    order: list[str]

    def note(self, finished: remote.Finished) -> list[CaseResult]:
        record, (results, environment) = self.record, finished
        results[0].findings += findings.about_threads(results[0], environment.threads)
        if not record.results or (record.environment.device == "cpu" and findings.own_device(results)):
            record.environment = environment
        if results[0].machine is not None:
            record.machines[results[0].machine] = environment
        return results

    def add_remote(self, outcome: remote.Finished | BaseException) -> None:
        if isinstance(outcome, BaseException):
            cause = f"{type(outcome).__name__}: {outcome}".removesuffix(": ")
            message = shareable(f"The executor gave up on a point: {cause}")
            lost = Code.POINT_LOST.error(message, "Run again with --resume to measure what is missing.")
            self.record.findings += [] if lost in self.record.findings else [lost]
            return
        self.add(self.note(outcome))
        self.report(f"{outcome.results[0].workload} {name_labels(outcome.results[0].point)}".strip(), 0.0)

    def _merge(self, results: list[CaseResult]) -> None:
        super()._merge(results)
        record, places = self.record, {key: at for at, key in enumerate(self.order)}
        record.results = sorted(record.results, key=lambda each: places.get(each.point_key, -1))
        record.crossovers = sweeps.crossovers(record.points(), record.options.margin_percent / 100)
