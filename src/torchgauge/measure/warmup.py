"""A variant's first process: its first call, its outputs, and how long it takes to reach full speed."""

import math
from statistics import median
from typing import Protocol

from torchgauge.measure import course
from torchgauge.measure.measurements import Pilot, TimedBlock, kernel_share
from torchgauge.measure.stage import Stage, ending
from torchgauge.records.options import Options
from torchgauge.workers.handle import OutOfSteps

BLOCK_S = 0.01
_PILOT_S = 0.5
_LEAD_IN_S, _LONGEST_LEAD_IN_S = 0.002, 0.1
_SLOW_STEP_S = 0.5
# TorchScript optimises over its first 20 calls, and wrong gradients have appeared from the third on.
_CHECKED_CALLS = (2, 3, 10, 25, 100)
_ALWAYS_CALLS, _WANTED_CALLS, _WANTED_WITHIN_S = 3, 25, 2.0
_CLOSING_CALLS = 2


class Blocks(Protocol):
    def block(self, calls: int) -> TimedBlock: ...


def pilot(stage: Stage, variant: int, options: Options) -> Pilot:
    try:
        return _pilot(stage, variant, options, math.inf)
    except OutOfSteps as ending:
        if ending.steps < course.FEWEST_STEPS:
            raise
        return _pilot(stage, variant, options, ending.steps - _CLOSING_CALLS)


def _pilot(stage: Stage, variant: int, options: Options, most: float) -> Pilot:
    began = stage.clock()
    with ending(runner := stage.open(variant, untouched=True)) as timer:
        snapshots = [timer.snapshot(stage.folder)]
        start_s = stage.clock() - began
        series: list[TimedBlock] = []
        calls, spent_s = 1, 0.0
        least_s = _PILOT_S if options.warmup_s is None else options.warmup_s
        while True:
            if calls + 1 in _CHECKED_CALLS:
                snapshots.append(last := timer.snapshot(stage.folder))
                series.append(TimedBlock(1, last.seconds, last.seconds, compiles=last.compiles))
            else:
                room = min((call - calls - 1 for call in _CHECKED_CALLS if call > calls), default=math.inf)
                series.append(timer.block(int(min(_next_size(series[-1]), room, most - calls))))
            calls += series[-1].calls
            spent_s += series[-1].calls * series[-1].wall_s
            if calls < _ALWAYS_CALLS:
                continue
            enough = spent_s >= least_s and (calls >= _WANTED_CALLS or spent_s >= _WANTED_WITHIN_S)
            # A slow step gets a few more calls than the limit in seconds would allow.
            out_of_time = spent_s >= max(least_s, options.max_warmup_s) and calls > _ALWAYS_CALLS
            if (enough and levelled(series)) or out_of_time or calls >= most:
                break
        if snapshots[-1].call < calls:
            snapshots.append(timer.snapshot(stage.folder))
        facts, precisions = timer.facts(), timer.precisions()
        differentiates, has_optimizer = timer.training()
        script = facts.script
        reach = course.scout(timer, script, snapshots[-1].call, start_s, options) if script else None
        spared_s = stage.learn_from(runner)

    recent = series[-_window(series) :]
    step_s, is_level = median(block.seconds for block in recent), levelled(series)
    return Pilot(
        facts=facts,
        start_s=start_s,
        first_call_s=snapshots[0].seconds + spared_s * bool(facts.graphs),
        step_s=step_s,
        wall_s=(reach and reach.mean_s) or median(block.wall_s for block in recent),
        warmup_calls=max(_settling_calls(series, step_s) if is_level else 0, _fewest_calls(step_s)),
        page_faults=median(block.page_faults / block.calls for block in recent),
        kernel_share=kernel_share(recent),
        levelled=is_level,
        snapshots=snapshots,
        precisions=precisions,
        differentiates=differentiates,
        trains=differentiates or has_optimizer,
        reach=reach,
    )


def warm_up(timer: Blocks, known: Pilot, options: Options) -> None:
    """Bring a later process to where the pilot levelled off. Each request stays short of any timeout.

    A slow start that this process does not repeat was the machine's doing, and `known` forgets it.
    """
    left = max(known.warmup_calls, math.ceil((options.warmup_s or 0.0) / known.wall_s))
    size, series = 1, []
    while left > 0:
        series.append(block := timer.block(min(size, left)))
        left, size = left - block.calls, _next_size(block)
    level_s = min(known.step_s, median(block.seconds for block in series[-_window(series) :]))
    needed = max(_settling_calls(series, level_s), _fewest_calls(known.step_s))
    known.warmup_calls = min(known.warmup_calls, needed)


def lead_in(wall_s: float) -> int:
    """The untimed calls before a turn. A long step hardly notices a cold start."""
    return max(1, round(_LEAD_IN_S / wall_s)) if wall_s < _LONGEST_LEAD_IN_S else 0


def levelled(series: list[TimedBlock]) -> bool:
    """Whether the last quarter of the warm-up matches the quarter before it, with no compiling in either.

    A rise is given more room than a fall: it is mostly the machine's, and waiting does not cure it.
    """
    size = _window(series)
    earlier, later = series[-2 * size : -size], series[-size:]
    if len(earlier) < size or any(block.compiles for block in earlier + later):
        return False
    change = median(block.seconds for block in later) / median(block.seconds for block in earlier)
    return (-0.04 if size >= 3 else -0.1) < math.log(change) < 0.1


def _window(series: list[TimedBlock]) -> int:
    return max(1, len(series) // 4)


def _next_size(last: TimedBlock) -> int:
    return max(1, min(10 * last.calls, round(BLOCK_S / last.wall_s)))


def _fewest_calls(step_s: float) -> int:
    usual = min(_WANTED_CALLS, math.ceil(0.025 / step_s)) if step_s < _SLOW_STEP_S else 0
    return max(usual, 1 if step_s > 5 else 3)


def _settling_calls(series: list[TimedBlock], step_s: float) -> int:
    """Twice the calls before times came near their final level: noise hides the rest of the way."""
    near = (at for at in range(len(series)) if median(b.seconds for b in series[at : at + 3]) < 1.4 * step_s)
    settled = max([next(near, len(series)), *(at + 1 for at, block in enumerate(series) if block.compiles)])
    slow_calls = sum(block.calls for block in series[:settled])
    return 1 + min(2 * slow_calls, sum(block.calls for block in series))
