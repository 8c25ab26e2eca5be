"""`tg.profile`"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchgauge.errors import InputError
from torchgauge.explain.findings import find_limits, limits_of
from torchgauge.explain.profiling import profile_point, trace_paths
from torchgauge.records.atomic import check_writable
from torchgauge.records.base import name_labels
from torchgauge.records.bench import Options
from torchgauge.records.profile import Detail, ProfileOptions, ProfileRecord
from torchgauge.workers.launcher import DEFAULT_TIMEOUT_S, Launcher
from torchgauge.workloads.sources import Target, resolve


def profile(
    target: Target,
    *,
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
) -> ProfileRecord:
    """Profile every case of a workload, and explain each variant's time against the baseline's.

    Args:
        target: A workload, `file.py`, `file.py::name`, a dotted module, or a study.
        set: Values or labels by axis.
        steps: Marked steps in each capture; by default as many as the budget allows.
        rounds: Pairs of processes per case, one timed and one profiled. 5, or 3 for a slow step.
        budget: Seconds of unprofiled timing per case, with as many steps profiled. At most 1 by default.
        warmup: Seconds for which every process is warmed up at the least.
        shapes: Record shapes, which give FLOPs, bytes and bounds.
        stacks: Record Python frames, which give operator time per function.
        memory: Record allocations.
        traces: A folder in which to keep a Chrome trace per case.
        overhead: Also measure what each profiler option costs on each case.
        limits: The device to hold rates against; by default this machine's calibration, or its GPU.
        alternate: Keep one process in memory at a time.
        save: A file to which the record is saved after each point.
        progress: Called with what is under way, and the share that is done.
    """
    wanted = ProfileOptions(
        detail=Detail(bool(shapes), bool(stacks), bool(memory)),
        steps=steps,
        rounds=rounds,
        budget_s=budget,
        overhead=bool(overhead),
    )
    options = Options(
        device=str(device), threads=threads, rounds=rounds, warmup_s=warmup, alternate=alternate, seed=seed
    )
    source = resolve(target)
    if save is not None:
        check_writable(save)
    folder = None if traces is None else _make_folder(traces)
    with Launcher(threads, timeout) as launcher:
        environment = launcher.environment(options.device)
        known, findings = find_limits(limits, environment)
        plan = launcher.plan(source, set, preset, seed)
        paths = trace_paths(plan.cases, folder) if folder else {}
        for path in paths.values():
            check_writable(path)
        record = ProfileRecord(
            target=source.label,
            environment=environment,
            options=wanted,
            limits=limits_of(known),
            findings=findings if shapes else [],
            results=[],
        )
        for number, cases in enumerate(plan.points):
            what = f"{cases[0].workload} {name_labels(cases[0].point)}".strip()

            def report(done: float, what: str = what, number: int = number) -> None:
                if progress:
                    progress(what, (number + done) / len(plan.points))

            report(0.0)
            record.results += profile_point(launcher, cases, options, wanted, known, paths, report)
            record.complete = number + 1 == len(plan.points)
            if save is not None:
                record.save(save)
    return record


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
