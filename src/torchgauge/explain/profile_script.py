"""Profiling a script in a single run. Under torchrun, every rank does this and gets all ranks' results."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from torchgauge.errors import InputError
from torchgauge.explain import findings, laps
from torchgauge.explain.laps import Followed
from torchgauge.explain.profile_rounds import Recording
from torchgauge.explain.profiling import LimitsOn, ResultMaker
from torchgauge.measure import findings as timing
from torchgauge.measure.measurements import Measured, Pilot, TimedBlock
from torchgauge.records.options import Options
from torchgauge.records.profile import ProfileOptions, ProfileResult
from torchgauge.workers import remote, torchrun
from torchgauge.workers.group import RankGroup
from torchgauge.workers.handle import WorkerError, refusal
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.scripts.facts import short_script
from torchgauge.workloads.sources import Case

if TYPE_CHECKING:
    from torchgauge.explain.recording import script
    from torchgauge.workers import ranks
else:
    script = remote.module("torchgauge.explain.recording.script")
    ranks = remote.module("torchgauge.workers.ranks")

_FEW_TIMED, _FEW_CAPTURED = 6, 2


def profile_script(
    launcher: Launcher,
    case: Case,
    options: Options,
    wanted: ProfileOptions,
    limits: LimitsOn,
    keep: Path | None,
) -> list[ProfileResult]:
    folder = tempfile.mkdtemp(dir=launcher.scratch)
    try:
        with launcher.host(script.ScriptSession, case, options, wanted, folder) as worker:
            if isinstance(worker, RankGroup):
                return [
                    _result(followed, _maker_of_rank(rank, case, limits, keep), worker.remote)
                    for rank, followed in enumerate(worker.every.follow())
                ]
            result = _result(worker.remote.follow(), ResultMaker(case, limits, keep), worker.remote)
            if not torchrun.place():
                return [result]
            gathered = worker.call(ranks.gather, "results", msgspec.json.encode(result))
    except WorkerError as error:
        raise refusal(error.failure) from None
    except Skip as skip:
        raise InputError(f"{case.source.label} cannot be profiled: {skip}") from None
    return [msgspec.json.decode(each, type=ProfileResult) for each in gathered]


def of_rank(case: Case, rank: int) -> Case:
    """Each rank is a point of the report."""
    return msgspec.structs.replace(case, point=case.point | {"rank": rank})


def _maker_of_rank(rank: int, case: Case, limits: LimitsOn, keep: Path | None) -> ResultMaker:
    return ResultMaker(of_rank(case, rank), limits, keep and keep.with_stem(f"{keep.stem},rank={rank}"))


def _result(followed: Followed, maker: ResultMaker, session: "script.ScriptSession") -> ProfileResult:
    capture, facts, timed = followed.capture, followed.facts, followed.timed
    times = [laps.step_s(each, followed.script.period) for each in (timed, followed.early) if each]
    # Each can only be too long: by warming up, or by the profiler's after-effect.
    step_s = min(times, default=0.0)
    pilot = Pilot(
        facts=facts,
        first_call_s=step_s,
        step_s=step_s,
        wall_s=step_s,
        warmup_calls=1,
        levelled=True,
        snapshots=[],
    )
    measured = Measured(pilot=pilot, rounds=[[TimedBlock(1, step_s, step_s)]] if step_s else [])
    path = Path(capture.path)
    recording = Recording(0, capture.detail, path, session, capture.rehearsal, [capture.turn], capture.kept)
    recording.inspection = followed.inspection
    maker.read(recording, measured)
    result = maker.result
    assert result.profiled_step_us
    result.step_us = 1e6 * step_s or result.profiled_step_us
    result.distortion = result.profiled_step_us / result.step_us if step_s else None
    result.findings += [
        *timing.about_compilation(facts, 0),
        *findings.about_result(result),
        followed.script.finding(*laps.account(timed) if timed else ()),
    ]
    if followed.ended and not timed:
        result.findings.append(short_script(followed.steps, "its time is that of a step under the profiler"))
    elif followed.ended and (len(timed) < _FEW_TIMED or len(capture.kept) < _FEW_CAPTURED):
        consequence = (
            f"{len(timed)} were timed and {len(capture.kept)} profiled, perhaps before it had warmed up"
        )
        result.findings.append(short_script(followed.steps, consequence))
    maker.advise()
    return result
