"""Continuing a sweep from its saved result."""

import logging
import os
from collections.abc import Callable

import msgspec

from torchgauge.errors import InputError
from torchgauge.records.base import name_labels
from torchgauge.records.bench import BenchRecord, point_key
from torchgauge.records.environment import Environment
from torchgauge.records.files import load
from torchgauge.workloads.sources import Case


def resume(
    path: str | os.PathLike[str],
    record: BenchRecord,
    points: list[list[Case]],
    describe: Callable[[str], Environment] | None,
) -> list[list[Case]]:
    """Move the saved results into `record`, and give the points that are left.

    `describe` gives a device's environment, where the points are measured on this machine. Refuses whatever
    would mix results that do not belong together, or drop any.
    """
    saved = load(path)
    if not isinstance(saved, BenchRecord):
        raise InputError(f"cannot resume from {path}: it is a result of {saved.kind}, not of bench")
    afresh = "run without --resume to start again"
    if saved.source_digest != record.source_digest:
        raise InputError(
            f"cannot resume: the source of {record.target} has changed since {path} was saved; {afresh}"
        )
    for name, before in msgspec.structs.asdict(saved.options).items():
        if before != (now := getattr(record.options, name)):
            raise InputError(
                f"cannot resume: {path} was measured with {name}={before}, not {now}; repeat its options"
            )
    here = describe(saved.environment.device) if describe and not saved.machines else saved.environment
    if changes := saved.environment.changes(here):
        raise InputError(f"cannot resume: the environment has changed ({'; '.join(changes)}); {afresh}")

    done = {point[0].point_key: point for point in saved.points()}
    left = []
    for cases in points:
        results = done.get(point_key(cases[0].workload, cases[0].point))
        if results is None:
            left.append(cases)
        elif [each.variant for each in results] != [case.variant for case in cases]:
            where = name_labels(cases[0].point) or cases[0].workload
            raise InputError(f"cannot resume: {path} has other variants at {where}; repeat its --set")
    record.results, record.machines, record.environment = saved.results, saved.machines, saved.environment
    logging.getLogger("torchgauge").info(f"Points kept from {path}: {len(done)}; left: {len(left)}.")
    return left
