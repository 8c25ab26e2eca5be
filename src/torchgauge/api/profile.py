"""`tg.profile`"""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchgauge.api.targets import Planning, refuse_idle_script
from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.explain.findings import find_limits, limits_of
from torchgauge.explain.profile_script import of_rank, profile_script
from torchgauge.explain.profiling import profile_point, trace_paths
from torchgauge.measure.ranked import launcher_for
from torchgauge.measure.ref_gate import Gated
from torchgauge.measure.stage import Progress
from torchgauge.records.atomic import check_writable
from torchgauge.records.device import Device
from torchgauge.records.options import Options, documented
from torchgauge.records.profile import Detail, ProfileOptions, ProfileRecord, ProfileResult
from torchgauge.workers import torchrun
from torchgauge.workers.launcher import DEFAULT_TIMEOUT_S
from torchgauge.workloads.revisions import Refs
from torchgauge.workloads.sources import Arguments, AsScript, Case, Target, resolve


@documented
def profile(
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
    steps: int | None = None,
    rounds: int | None = None,
    budget: float | None = None,
    warmup: float | None = None,
    shapes: bool = True,
    stacks: bool = False,
    memory: bool = False,
    traces: str | os.PathLike[str] | None = None,
    overhead: bool = False,
    limits: str | None = None,
    alternate: bool = False,
    seed: int = 0,
    save: str | os.PathLike[str] | None = None,
    progress: Callable[[str, float], None] | None = None,
    on_point: Callable[[ProfileRecord], None] | None = None,
) -> ProfileRecord:
    """Profile every case of a workload, and explain each variant's time against the baseline's.

    Args:
        target: A workload, `file.py`, `file.py::name`, a dotted module, or a study.
        script: A file or "-m module" to run as it is, in place of a workload; or True if `target` is one.
        args: The script's arguments. `{name}` in them is filled in from `vary` or `set`.
        step: The script's function or module that makes a step, if it is not the optimizer's step.
        vary: Values to compare, by name: `{"workers": [0, 4]}`. The first is the baseline.
        refs: Git revisions to compare, such as `["main", "HEAD"]`. "." is the working tree.
        fail_above: The record has not `passed` if a later revision is slower by more than this percentage.
        ranks: Run the step in this many processes, with torchrun's variables set. The slowest one counts.
        set: Values or labels by axis.
        steps: Marked steps in each capture; by default as many as the budget allows.
        rounds: Pairs of processes per case, one timed and one profiled. 5, or 3 for a slow step.
        budget: Seconds of unprofiled timing per case, with as many steps profiled. At most 1 by default.
        shapes: Record shapes, which give FLOPs, bytes and bounds.
        stacks: Record Python frames, which give operator time per function.
        memory: Record allocations.
        traces: A folder in which to keep a Chrome trace per case.
        overhead: Also measure what each profiler option costs on each case.
        limits: The device to hold rates against; by default this machine's calibration, or its GPU.
        save: A file to which the record is saved after each point.
        progress: Called with what is under way, and the share that is done.
        on_point: Called with the record so far, after every point.
    """
    wanted = ProfileOptions(
        detail=Detail(bool(shapes), bool(stacks), bool(memory)),
        steps=steps,
        rounds=rounds,
        budget_s=budget,
        overhead=bool(overhead),
    )
    options = Options.among(locals())
    source = resolve(target, script, args, step, vary)
    planning = Planning(source, refs, fail_above)
    if source.script and overhead:
        raise InputError(
            "--overhead needs many runs of one step, and a script is started once; use a workload"
        )
    if save is not None:
        check_writable(save)
    folder = None if traces is None else _make_folder(traces)
    with launcher_for(ranks, threads, timeout) as launcher:
        environment = launcher.environment(options.device)
        if limits is not None and limits != "cpu":
            devices.find(limits)  # an unknown name is refused before anything runs
        plan = planning.plan(launcher, set, preset, seed)
        if place := torchrun.place():
            if not source.script or len(plan.cases) > 1 or ranks:
                raise InputError(
                    "under torchrun, profile takes one --script; start torchgauge with --ranks instead"
                )
            plan.points = [[of_rank(case, place.rank) for case in plan.cases]]
            save = None if place.rank else save
        paths = trace_paths(plan.cases, folder) if folder else {}
        for path in paths.values():
            check_writable(path)
        record = ProfileRecord(target=source.label, environment=environment, options=wanted, results=[])

        @functools.cache
        def limits_on(own_device: str | None) -> Device | None:
            """A workload that puts itself on a GPU is described by that GPU."""
            here = launcher.environment(own_device) if own_device and options.device == "cpu" else environment
            known, findings = find_limits(limits, here)
            if record.environment.device == "cpu" or here is environment is record.environment:
                record.environment, record.limits, record.findings = (
                    here,
                    limits_of(known),
                    findings * bool(shapes),
                )
            return known

        if limits is None or options.device != "cpu":
            limits_on(None)

        def measure(cases: list[Case], report: Progress) -> list[ProfileResult]:
            if source.script and len(cases) == 1:
                return profile_script(launcher, cases[0], options, wanted, limits_on, paths.get(id(cases[0])))
            results = profile_point(launcher, cases, options, wanted, limits_on, paths, report)
            refuse_idle_script(plan, results)
            return results

        sweep = Gated(record, len(plan.points), len(plan.points), save, progress, on_point)
        sweep.fail_above = fail_above
        return sweep.run(plan.points, measure)


def _make_folder(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):
        raise InputError("the folder for traces has an empty name; use . for the current one")
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise InputError(f"cannot keep traces in {path}: it is a file; give a folder") from None
    except OSError as error:
        raise InputError(f"cannot keep traces in {path}: {error.strerror}") from None
    check_writable(folder / "trace.json")
    return folder
