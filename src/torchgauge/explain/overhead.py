"""Trials of each profiler option as costs with intervals."""

from collections.abc import Callable
from statistics import median
from typing import Any

import msgspec

from torchgauge.measure import stats
from torchgauge.records.bench import Interval
from torchgauge.records.profile import OptionCost

_FLAGS = {
    "shapes": "record_shapes",
    "stacks": "with_stack",
    "memory": "profile_memory",
    "flops": "with_flops",
}
# option -> arguments of `torch.profiler.profile`
OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    **{name: {flag: True} for name, flag in _FLAGS.items()},
    "all four": dict.fromkeys(_FLAGS.values(), True),
    "legacy": {},
    "device only": {},
}


class Trial(msgspec.Struct):
    """Seconds per step, but for `start_stop_s`, which is per capture."""

    bare_s: float
    recorded_s: float
    start_stop_s: float
    collect_s: float
    export_s: float | None
    parse_s: float | None


def option_cost(option: str, processes: list[list[Trial]], operator_calls: float) -> OptionCost:
    """Each process is reduced to its median trial, and intervals are formed over two or more of them."""

    def interval(value_of: Callable[[Trial], float | None], scale: float = 1e6) -> Interval | None:
        found = [[v for trial in trials if (v := value_of(trial)) is not None] for trials in processes]
        return stats.mean_interval([scale * median(each) for each in found]) if all(found) else None

    def added(trial: Trial) -> float:
        return trial.recorded_s - trial.bare_s

    return OptionCost(
        option=option,
        slowdown=interval(lambda trial: trial.recorded_s / trial.bare_s, 1.0),
        per_step_us=interval(added),
        per_operator_us=interval(added, 1e6 / operator_calls) if operator_calls else None,
        start_stop_us=interval(lambda trial: trial.start_stop_s),
        collect_us=interval(lambda trial: trial.collect_s),
        export_us=interval(lambda trial: trial.export_s),
        parse_us=interval(lambda trial: trial.parse_s),
    )
