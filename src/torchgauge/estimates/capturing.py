"""Having a worker capture a case."""

from itertools import permutations
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchgauge.estimates.parallel.uniformity import DIFFERENT_PROGRAMS, Outline
from torchgauge.records.base import Failure
from torchgauge.records.device import Device
from torchgauge.records.findings import Code, Finding
from torchgauge.records.job import Job
from torchgauge.records.oplog import OpLog
from torchgauge.workers import remote
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

if TYPE_CHECKING:
    from torchgauge.estimates.capture import session
else:
    session = remote.module("torchgauge.estimates.capture.session")


def captured(launcher: Launcher, case: Case, device: Device, job: Job | None = None) -> OpLog:
    """The log of rank 0. Where the code may branch on its rank, the last rank must run the same program."""
    with launcher.host(session.Captures, device, job) as worker:
        log = worker.remote.log(case)
        branch = worker.remote.branch_on_rank() if job and (job.ranks or 1) > 1 and not job.parallel else None
        sent = worker.remote.sent() if branch else []
        launcher.learn_imports(worker)
    if not (job and branch):
        return log
    found = _of_last_rank(launcher, case, device, job, log, branch, sent)
    return replace(log, findings=[*log.findings, *found])


def _of_last_rank(
    launcher: Launcher, case: Case, device: Device, job: Job, log: OpLog, branch: str, sent: list[bytes]
) -> list[Finding]:
    last, ours = (job.ranks or 1) - 1, Outline.of(log)
    try:
        with launcher.host(session.Captures, device, job, last, sent) as worker:
            theirs = Outline.of(worker.remote.log(case))
    except (WorkerError, Skip) as error:
        reason = error.failure.message if isinstance(error, WorkerError) else str(error)
        if DIFFERENT_PROGRAMS in reason:
            raise
        message = f"{branch} depends on the rank, and rank {last} could not be followed: {reason}"
        advice = (
            "That is usual where rank 0 makes something for the others. Check that their steps are alike."
        )
        return [Code.RANKS_DIFFER.info(message, advice, {"line": branch})]
    for (one, its), (other, others) in permutations([(last, theirs), (0, ours)]):
        if part := its.beyond(others):
            message = f"Rank {one} runs {part}, and rank {other} does not. {DIFFERENT_PROGRAMS}"
            raise WorkerError(Failure("exception", message, advice=f"Look at {branch} and what follows."))
    if ours.is_as_heavy(theirs):
        return []
    ratio = theirs.flops / ours.flops if ours.flops else 0.0
    message = (
        f"Rank {last} does {ratio:.2f} times the arithmetic of rank 0, which is the one that was priced."
    )
    if theirs.flops < ours.flops:
        advice = "The others wait for rank 0, so the time holds. Each is taken to have as many items as it."
        return [Code.RANKS_DIFFER.info(message, advice, {"ratio": ratio})]
    advice = "A job goes at the pace of its slowest rank. Give rank 0 the largest share, and estimate again."
    return [Code.RANKS_DIFFER.warning(message, advice, {"ratio": ratio})]
