"""`tg.estimate`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchgauge.errors import InputError, unknown
from torchgauge.estimates import devices
from torchgauge.estimates.calibrating import NamedProgress, local_device
from torchgauge.estimates.capturing import session
from torchgauge.estimates.demand import USUAL_MARGIN, Commission
from torchgauge.estimates.estimating import Destination, Estimator
from torchgauge.estimates.parallel.planning import Ranks, check_devices, jobs_for
from torchgauge.measure.sweeping import Sweep
from torchgauge.records.atomic import check_writable
from torchgauge.records.device import Device
from torchgauge.records.environment import Environment
from torchgauge.records.estimate import EstimateRecord, Method
from torchgauge.records.job import Strategy
from torchgauge.workers.launcher import DEFAULT_TIMEOUT_S, Launcher
from torchgauge.workloads import sources


def estimate(
    target: sources.Target | None = None,
    *,
    script: sources.AsScript = False,
    args: sources.Arguments = (),
    step: str | None = None,
    set: Mapping[str, Any] | None = None,
    preset: str | None = None,
    device: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = "cpu",
    threads: int | None = None,
    method: Method = "model",
    fit: str | None = None,
    margin: float = USUAL_MARGIN,
    expandable_segments: bool = False,
    host_speed: float | str | None = None,
    items: float | None = None,
    price: Mapping[str, float] | None = None,
    ranks: Ranks = None,
    per_node: int | None = None,
    network: float | None = None,
    parallel: Strategy | None = None,
    check: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT_S,
    save: str | os.PathLike[str] | None = None,
    progress: NamedProgress | None = None,
    on_point: Callable[[EstimateRecord], None] | None = None,
) -> EstimateRecord:
    """Estimate the time and memory of every case's step, without running it.

    Args:
        target: A workload, `file.py`, `file.py::name`, a dotted module or a study.
        script: A file or "-m module" to run as it is, in place of a workload; or True if `target` is one.
        args: The script's arguments. `{name}` in them is filled in from `set`, which `fit` can then search.
        step: The script's function or module that makes a step, if it is not the optimizer's step.
        set: Values or labels by axis.
        preset: One of the workload's other sizes.
        device: One name, several with commas, or a list: `cpu` or `cuda` for this machine's own, a key from
            `tg.devices()`, or the path of a device file.
        threads: The CPU thread count. The default is torch's own choice.
        method: `model` prices operators by formula; `operators` times each distinct one on this machine.
        fit: An axis of whole numbers. Each device is estimated at the largest value that fits it.
        margin: The share of each device's memory that `fit` leaves free.
        expandable_segments: Take the allocator to have that setting, whatever the environment says.
        host_speed: How fast the GPU's host is: 1 for a recent Xeon server, and 0.5 for one that takes twice
            as long. `cpu` stands for this machine, and a calibration's name or file for the one it is from.
        items: How many items (images, tokens) there are to do, which gives `hours`.
        price: The cost of an hour of one device, by its name, which gives `cost`.
        ranks: Run the code as rank 0 of this many GPUs, as torchrun would. A list gives an estimate for each.
        per_node: The GPUs in a node. The default is 8.
        network: Gigabits a second per node. The default is what is usual with the device.
        parallel: `ddp` or `fsdp`, to apply to code that was written for one GPU.
        check: Also run the step, on the devices that this machine has.
        timeout: Seconds allowed for one capture.
        save: A JSON file that is rewritten after every case.
        progress: Called with what is being done and the share that is complete.
        on_point: Called with the record so far, after every case.
    """
    if method not in ("model", "operators"):
        raise unknown("method", method, ("model", "operators"))
    if save is not None:
        check_writable(save)
    source, report = sources.resolve(target, script, args, step), progress or (lambda *_: None)
    named = {name: None if _is_local(name) else devices.find(name) for name in _names(device)}
    labels = {name: found.key if found else name for name, found in named.items()}
    demand = Commission(items, _prices({} if price is None else price, labels), margin, expandable_segments)
    jobs = jobs_for(ranks, per_node, network, parallel)
    processors = [name for name, each in named.items() if name == "cpu" or (each and each.backend == "cpu")]
    check_devices(jobs, processors, check)
    speed = None if host_speed in (None, "cpu") else _speed(host_speed)
    with Launcher(threads, timeout) as launcher:
        launcher.preload(session.Captures)
        launcher.expect("torch._dynamo")
        here = {
            name: _environment(launcher, name, each, check or method == "operators")
            for name, each in named.items()
        }
        if method == "operators" and (absent := [name for name, local in here.items() if local is None]):
            raise InputError(
                f"--method operators times on this machine, which has no {absent[0]}; use --method model"
            )
        if check and not any(here.values()):
            raise InputError(
                f"--check runs the step, and this machine has no {' or '.join(named)}; add cpu to --device"
            )
        cases = launcher.plan(source, set, preset, planner=session.plan, more=jobs[-1:]).cases
        cases = cases if fit is None else _one_per_search(cases, fit)
        environment = next(filter(None, here.values()), None) or launcher.environment("cpu")
        record = EstimateRecord(target=source.label, method=method, environment=environment, items=items)
        if host_speed == "cpu":
            processor, record.findings = local_device(launcher, launcher.environment("cpu"), report)
            speed = _speed(processor.key)
        targets = []
        for name, found in named.items():
            if found is None:
                found, findings = local_device(launcher, here[name] or environment, report)
                record.findings += findings
            if speed is not None:
                found = devices.with_host_speed(found, speed)
            targets.append(Destination(labels[name], found, here[name]))
        targets = [dataclasses.replace(each, job=job) for job in jobs for each in targets]
        estimator = Estimator(launcher, targets, method, check, demand)
        sweep = Sweep(record, len(cases), len(cases), save, progress, on_point)
        points = [[case] for case in cases]
        return sweep.run(points, lambda alone, _: estimator.estimate(alone[0], fit, sweep.report))


def _speed(given: Any) -> float:
    """A host's speed, from a number or from the name of a calibration."""
    with suppress(TypeError, ValueError):
        return float(given)
    try:
        return devices.measured_host_speed(str(given))
    except InputError as error:
        raise InputError(f"--host-speed takes a number, cpu or a calibration: {error}") from None


def _prices(given: Mapping[str, float], labels: Mapping[str, str]) -> dict[str, float]:
    """The prices by the label of each device, which may be named as for `--device`."""
    if not isinstance(given, Mapping):
        raise InputError(f"price takes a cost by device, such as {{'h100-sxm': 2.5}}, not {given!r}")
    prices = {}
    for name, amount in given.items():
        label = labels.get(str(name), str(name).lower())
        if label not in labels.values() and not _is_local(label):
            label = devices.find(str(name)).key
        if label not in labels.values():
            raise InputError(f"--price names {name}, which is not estimated; add it to --device")
        prices[label] = amount
    return prices


def _names(device: Any) -> list[str]:
    given = (
        device.split(",")
        if isinstance(device, str)
        else device
        if isinstance(device, list | tuple)
        else [device]
    )
    names = [str(name).strip() for name in given]
    if not names or not all(names):
        raise InputError(
            f"--device takes NAME or NAME,NAME, not {device!r}; `torchgauge devices` lists the names"
        )
    return [name.lower() if _is_local(name.lower()) else name for name in names]


def _is_local(name: str) -> bool:
    return name.partition(":")[0] in ("cpu", "cuda")


def _environment(launcher: Launcher, name: str, device: Device | None, wanted: bool) -> Environment | None:
    """The description of a device that is in this machine. A named GPU is looked for only if `wanted`."""
    if device is None:
        try:
            return launcher.environment(name)
        except InputError as error:
            raise InputError(f"{error}. To estimate for a GPU, name it, as in --device h100-sxm") from None
    if wanted:
        with suppress(InputError):
            local = launcher.environment("cuda" if device.backend == "gpu" else "cpu")
            if device.name == local.device_name or device.key == devices.local_key(local):
                return local
    return None


def _one_per_search(cases: list[sources.Case], axis: str) -> list[sources.Case]:
    """The first of each group of cases that differ only in `axis`."""
    values = [labels[axis] for case in cases if axis in (labels := case.point | case.variant)]
    if not values:
        raise unknown(
            "axis for --fit,",
            axis,
            dict.fromkeys(name for case in cases for name in case.point | case.variant),
        )
    if wrong := [value for value in values if type(value) is not int or value < 1]:
        raise InputError(f"--fit needs an axis of positive whole numbers, and {axis} has {wrong[0]!r}")
    firsts: dict[str, sources.Case] = {}
    for case in cases:
        firsts.setdefault(repr((case.workload, case.point | case.variant | {axis: None})), case)
    return list(firsts.values())
