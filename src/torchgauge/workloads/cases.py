"""From a source to its cases, and from a case to its step."""

import dataclasses
import inspect
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy
import torch

from torchgauge.errors import InputError, unknown
from torchgauge.records.base import Label
from torchgauge.workloads import Skip, Step, Workload, transforming
from torchgauge.workloads.grids import check_count, labels_of
from torchgauge.workloads.loading import import_source, load
from torchgauge.workloads.loops import Loop
from torchgauge.workloads.scripts.running import ScriptRun
from torchgauge.workloads.sources import Case, Plan, Source


def plan(source: Source, select: Mapping[str, Sequence[Label]], preset: str | None, seed: int = 0) -> Plan:
    """Import the source and list its cases, without running any setup."""
    workloads = load(source)
    axes = dict.fromkeys(axis for each in workloads.values() for axis in each.axes)
    for axis in select:
        if axis not in axes:
            raise unknown("axis", axis, axes)
    presets = dict.fromkeys(name for each in workloads.values() for name in each.presets)
    if preset is not None and preset not in presets:
        raise unknown("preset", preset, presets)

    chosen, refusals = {}, []
    for name, workload in workloads.items():
        try:
            chosen[name] = workload.grids(preset, select)
        except InputError as refusal:
            refusals.append(refusal)
    # In a file of several workloads, a label that only some have selects those.
    if refusals and not any(set(select) & set(workloads[name].axes) for name in chosen):
        raise refusals[0]
    check_count(source.label, sum(compare.count() * sweep.count() for compare, sweep in chosen.values()))
    return Plan(
        [
            [Case(source, name, labels_of(point), labels_of(variant), preset, seed) for variant in compare]
            for name, (compare, sweep) in chosen.items()
            for point in sweep
        ],
        file=import_source(source).__file__ or "",
    )


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def open_step(case: Case, device: torch.device) -> Iterator[Step]:
    """Run a case's setup, seeded, and hold open whatever contexts it yields from."""
    seed_everything(case.seed)
    transforming.install(case.transforms)
    with _open_script(case) if case.source.script else _open_workload(case, device) as step:
        if case.transforms:
            step = dataclasses.replace(step, run=transforming.apply(case.transforms, device, step.run))
        yield step


def _open_script(case: Case) -> AbstractContextManager[Step]:
    return nullcontext(ScriptRun(case).step())


@contextmanager
def _open_workload(case: Case, device: torch.device) -> Iterator[Step]:
    workload, arguments = _in_revision(case) if case.source.checkout else _as_planned(case)
    if workload.takes_device:
        arguments["device"] = device
    seed_everything(case.seed)
    with ExitStack() as stack:
        made = workload.setup(**arguments)
        if inspect.isgenerator(made):
            # Resuming, unlike closing, runs the code after the `yield`, as pytest does for a fixture.
            stack.callback(made.close)
            stack.callback(next, made, None)
            made = next(made, None)
        step = as_step(case.workload, made)
        if isinstance(step.run, Loop):
            stack.callback(step.run.close)
        yield step


def _as_planned(case: Case) -> tuple[Workload, dict[str, Any]]:
    workload = load(case.source)[case.workload]
    return workload, workload.arguments(case.preset, case.point, case.variant)


def _in_revision(case: Case) -> tuple[Workload, dict[str, Any]]:
    """The case was planned in another revision, and has the workload's variant among its point's labels."""
    import_source(case.source)
    try:
        workload = load(case.source)[case.workload]
        if unknown_axes := case.point.keys() - set(workload.axes):
            raise KeyError(*unknown_axes)
        compare, sweep = (
            {axis: label for axis, label in case.point.items() if axis in grid.axes}
            for grid in workload.grids(case.preset)
        )
        return workload, workload.arguments(case.preset, sweep, compare)
    except (KeyError, InputError):
        raise Skip("this revision has no such case") from None


def cleans_up(case: Case) -> bool:
    """Whether its setup yields, and so may have something to undo."""
    if case.source.script:
        return False
    return inspect.isgeneratorfunction(inspect.unwrap(load(case.source)[case.workload].setup))


def as_step(name: str, made: Any) -> Step:
    if not isinstance(made, Step) and not callable(made):
        raise _no_step(name, made)
    step = made if isinstance(made, Step) else Step(made)
    call = step.run.forward if isinstance(step.run, torch.nn.Module) else step.run
    if inspect.isfunction(call) or inspect.ismethod(call):
        try:
            inspect.signature(call, follow_wrapped=False).bind()
        except TypeError as error:
            raise InputError(
                f"the step of {name} is called with no arguments, and is {error}; use `lambda: net(x)`"
            ) from None
        if inspect.iscoroutinefunction(call) or inspect.isgeneratorfunction(call):
            raise InputError(f"the step of {name} is async or a generator, so calling it would run nothing")
    return step


def _no_step(name: str, made: Any) -> InputError:
    what = "None" if made is None else f"a {type(made).__name__}"
    return InputError(f"{name} returned {what} and no step; return a function such as `lambda: net(x)`")
