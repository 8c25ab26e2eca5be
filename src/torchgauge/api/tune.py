"""`tg.tune`."""

import math
import os
import time as clock
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any

from torchgauge import units
from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.estimates.capturing import session
from torchgauge.estimates.memory import capacity_bytes
from torchgauge.measure import stats
from torchgauge.measure.sweeping import Sweep
from torchgauge.records.atomic import check_writable
from torchgauge.records.base import name_labels
from torchgauge.records.device import Device
from torchgauge.records.options import Options, documented
from torchgauge.records.tune import TuneRecord
from torchgauge.tuning.estimated import Estimated
from torchgauge.tuning.judging import Judge
from torchgauge.tuning.measuring import Measuring
from torchgauge.tuning.points import Tuner
from torchgauge.workers.launcher import DEFAULT_TIMEOUT_S, Launcher
from torchgauge.workers.load import usable_cpus
from torchgauge.workloads import sources

_LOCAL = ("cpu", "cuda", "mps", "xpu")


@documented
def tune(
    target: sources.Target | None = None,
    *,
    script: sources.AsScript = False,
    args: sources.Arguments = (),
    step: str | None = None,
    set: Mapping[str, Any] | None = None,
    preset: str | None = None,
    device: object = "cpu",
    threads: int | None = None,
    time: float = 300.0,
    memory: int | float | str | None = None,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    timeout: float | None = DEFAULT_TIMEOUT_S,
    save: str | os.PathLike[str] | None = None,
    progress: Callable[[str, float], None] | None = None,
    on_point: Callable[[TuneRecord], None] | None = None,
) -> TuneRecord:
    """Find the fastest way to run each point's baseline that still gives its answer.

    An interrupt ends the search, and returns the best so far in a record that is not `complete`.

    Args:
        target: A file, `file.py::name`, a dotted module, a study, or a decorated function.
        script: A file or "-m module" to run as a script, or True if `target` is one.
        args: The script's arguments.
        step: The script's function or module that makes a step.
        set: Values or labels by axis.
        device: One of this machine's, or else a GPU from `tg.devices()`, for which candidates are estimated.
        time: Seconds for all the points together, compilation included.
        memory: The most that the step's tensors may take: bytes, or a size such as "24GiB".
        exact: Leave out whatever lowers precision.
        timeout: Seconds that setup, or one call of the step, may take.
        save: A JSON file, rewritten after every point.
        progress: Called with what is being done and the share of the time that has passed.
        on_point: Called with the record so far, after every point.
    """
    began, options = clock.monotonic(), Options.among(locals())
    if isinstance(time, bool) or not (isinstance(time, Real) and 0 < time < math.inf):
        raise InputError(f"--time must be a positive number of seconds, not {time!r}")
    limit = None if memory is None else units.parse_size(memory, "--memory")
    source, absent = sources.resolve(target, script, args, step), _absent(options.device)
    if absent:
        limit = min(limit or capacity_bytes(absent), capacity_bytes(absent))
    if save is not None:
        check_writable(save)

    with Launcher(threads, timeout) as launcher:
        stats.prepare()
        if absent:
            launcher.preload(session.Captures)
        launcher.expect("torch._dynamo", *["torch._inductor.compile_fx"] * (not absent))
        environment = launcher.environment("cpu" if absent else options.device)
        plan = launcher.plan(source, set, preset, seed, *[session.plan] * bool(absent))
        record = TuneRecord(
            target=source.label, environment=environment, time_s=time, exact=exact,
            estimated_for=absent.name if absent else None,
        )  # fmt: skip
        sweep = Sweep(record, len(plan.points), len(plan.points), save, None, on_point)
        for at, (case, *_) in enumerate(plan.points):
            share_s = (began + time - clock.monotonic()) / (len(plan.points) - at)
            where = f"{case.workload} {name_labels(case.point)}".strip()

            def report(what: str, where: str = where) -> None:
                if progress:
                    progress(f"{where}: {what}", min((clock.monotonic() - began) / time, 1.0))

            with ExitStack() as kept:
                judge: Judge = (
                    Estimated(launcher, case, absent, share_s)
                    if absent
                    else Measuring(launcher, case, options, environment, share_s, kept)
                )
                tuner = Tuner(judge, case, limit, exact, len(usable_cpus()), report)
                try:
                    tuner.run()
                except KeyboardInterrupt:
                    record.results.append(tuner.result())
                    sweep.add([])
                    break
                sweep.add([tuner.result()])
    return record


def _absent(name: str) -> Device | None:
    if name.partition(":")[0] in _LOCAL:
        return None
    if (found := devices.find(name)).backend != "gpu":
        raise InputError(f"tune estimates only for GPUs, and {name} is a CPU; run it on that machine")
    return found
