"""From the options of `estimate` to the jobs that it prices."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from torchgauge.errors import InputError
from torchgauge.records.job import USUAL_PER_NODE, Job, Strategy

Ranks = int | str | Sequence[int] | None


def jobs_for(
    ranks: Ranks, per_node: int | None, network: float | None, parallel: Strategy | None
) -> list[Job | None]:
    """A job for each count of ranks, fewest first. With none of the options there is only None."""
    if ranks is None and per_node is None and network is None and parallel is None:
        return [None]
    nodes_of = USUAL_PER_NODE if per_node is None else per_node
    jobs = {Job(count, nodes_of, network, parallel) for count in _counts(ranks)}
    return [*sorted(jobs, key=lambda job: job.ranks or 0)]


def _counts(ranks: Ranks) -> list[Any]:
    if isinstance(ranks, str):
        try:
            return [int(each) for each in ranks.split(",")]
        except ValueError:
            raise InputError(
                f"--ranks takes a number of GPUs, or several as in 8,16,32, not {ranks!r}"
            ) from None
    counts = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    if not counts:
        raise InputError("ranks takes a number of GPUs or a list of them, and the list is empty")
    return [int(each) if isinstance(each, numpy.integer) else each for each in counts]


def check_devices(jobs: Sequence[Job | None], processors: Sequence[str], runs: bool) -> None:
    """`processors` are the chosen devices that are no GPUs, and `runs` says whether `--check` was given."""
    if jobs[0] and processors:
        raise InputError(
            f"a job of several ranks is estimated for GPUs, not for {processors[0]}; "
            "name one, as in --device h100-sxm"
        )
    if jobs[0] and runs:
        raise InputError("--check runs a step on one device, and cannot check a job; leave it out")
