"""Choosing which parts of a model to recompute, from what the log says that each keeps for backward."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy

from torchgauge.estimates.memory import footprint
from torchgauge.estimates.passes import EAGER, after
from torchgauge.estimates.steps import works_of
from torchgauge.records.device import Device
from torchgauge.records.oplog import ROLES, OpLog
from torchgauge.records.transforms import Checkpointing
from torchgauge.tuning.survey import Model, ancestors

# What running an operator again costs the host, and what entering a checkpoint does.
_OPERATOR_S, _CHECKPOINT_S = 1e-5, 2e-4
_SOLVING_S = 5.0


class Planner:
    """Plans over the models' blocks and their children. Bytes are the log's, and seconds only relative."""

    def __init__(self, log: OpLog, models: Sequence[Model], device: Device) -> None:
        self._log, self._models = after(EAGER, log), models
        works = works_of(self._log)
        self._by_role = footprint(self._log, works, device).held
        self._held = self._by_role.sum(0)
        self._parts = [
            (model, part)
            for model in models
            for block in blocks_of(model)
            for part in (block, *model.children(block))
        ]
        seconds = [
            _OPERATOR_S
            + work.flops / (device.peak_flops_per_s(work.dtype, call.tf32) or device.flops_per_s["fp32"])
            + work.bytes / device.bytes_per_s
            for call, work in zip(self._log.calls, works, strict=True)
        ]
        self._solved: dict[float | None, numpy.ndarray | None] = {}
        self._uses: defaultdict[int, list[int]] = defaultdict(list)
        forward: defaultdict[str, list[int]] = defaultdict(list)
        for at, event in enumerate(self._log.events):
            for storage in set(event.operands) - {None}:
                self._uses[storage].append(at)  # type: ignore[index]
            for name in (event.module, *ancestors(event.module)) if event.phase == "forward" else ():
                forward[name].append(at)
        events = [forward[f"{model.name}.{part}"] for model, part in self._parts]
        self._effects = numpy.array([self._effect(each) for each in events]).reshape(-1, len(self._held))
        self._costs = numpy.array(
            [_CHECKPOINT_S + sum(seconds[self._log.events[at].call] for at in each) for each in events]
        )

    @property
    def peak_bytes(self) -> float:
        """Without checkpoints."""
        return float(self._held.max())

    def cheapest(self, limit: float) -> tuple[Checkpointing, float] | None:
        """The plan that costs least within the limit, or else within the least peak. With its peak."""
        useful = numpy.flatnonzero(self._effects.min(1, initial=0.0) < 0)
        if not len(useful):
            return None
        chosen = self._solve(useful, limit)
        if chosen is None and (least := self._solve(useful, None)) is not None:
            chosen = self._solve(useful, 1.001 * self._curve(least).max())
        if chosen is None or not len(chosen):
            return None
        self._chosen = chosen
        parts = [self._parts[at] for at in chosen]
        # A worker cannot tell twins apart, so what it does to one must be printed for both.
        paths = [
            (model, [*dict.fromkeys(part for owner, part in parts if owner.is_twin_of(model))])
            for model in self._models
        ]
        plan = Checkpointing(places=tuple(model.at(each) for model, each in paths if each))
        return plan, float(self._curve(chosen).max())

    def holders(self) -> dict[str, int]:
        """By role, what is alive at the peak of the plan that saves most."""
        self._chosen = numpy.zeros(0, int)
        self.cheapest(0)
        at = self._curve(self._chosen).argmax()
        held = dict(zip(ROLES, self._by_role[:, at], strict=True))
        held["activations"] += self._effects[self._chosen, at].sum()
        return {role: int(size) for role, size in sorted(held.items(), key=lambda each: -each[1]) if size > 0}

    def _curve(self, chosen: Any) -> numpy.ndarray:
        return self._held + self._effects[chosen].sum(0)

    def _effect(self, events: list[int]) -> numpy.ndarray:
        """What checkpointing the part with these forward events adds to the memory at each moment."""
        log, effect = self._log, numpy.zeros(len(self._held))
        for _, run in itertools.groupby(enumerate(events), lambda pair: pair[1] - pair[0]):
            span = [at for _, at in run]
            touched = {each for at in span for each in log.events[at].operands if each is not None}
            made = {each for each in touched if log.storages[each].born >= span[0]}
            needed: dict[int, int] = {}  # what only its backward pass uses, and when that first does
            for storage in made:
                later = [at for at in self._uses[storage] if at > span[-1]]
                if later and all(log.events[at].phase == "backward" for at in later):
                    needed[storage] = later[0]
            if not needed:
                continue
            size = sum(log.storages[each].nbytes for each in needed)
            effect[span[-1] + 1 : min(needed.values())] -= size
            end = max(log.storages[each].died for each in needed)
            for each in map(log.storages.__getitem__, touched - made):  # A checkpoint keeps its inputs.
                effect[max(each.died, 0) : end] += each.nbytes
        return effect

    def _solve(self, useful: numpy.ndarray, limit: float | None) -> numpy.ndarray | None:
        """The parts that cost least within the limit. With no limit, those that give the least peak."""
        if limit not in self._solved:
            self._solved[limit] = self._optimum(useful, limit)
        return self._solved[limit]

    def _optimum(self, useful: numpy.ndarray, limit: float | None) -> numpy.ndarray | None:
        from scipy.optimize import Bounds, LinearConstraint, milp

        unit, effects = self.peak_bytes, self._effects[useful]
        # Between two moments at which some effect changes, only the highest moment can bind.
        starts = numpy.flatnonzero(numpy.r_[True, (numpy.diff(effects) != 0).any(0)])
        highest = numpy.maximum.reduceat(self._held, starts)
        within = numpy.c_[effects[:, starts].T / unit, -numpy.ones(len(starts))]
        constraints = [LinearConstraint(within, ub=-highest / unit)]
        parts = [self._parts[at] for at in useful]
        for model, part in parts:
            row = [owner is model and other in (part, *ancestors(part)) for owner, other in parts]
            if sum(row) > 1:
                constraints.append(LinearConstraint([*row, 0], ub=1))
        # Among equal plans, the earlier blocks, whose memory is free for longer.
        costs = self._costs[useful] / self._costs.sum() * (1 + 1e-3 * numpy.linspace(0, 1, len(useful)))
        found = milp(
            numpy.r_[1e-6 * costs, 1.0] if limit is None else numpy.r_[costs, 0.0],
            constraints=constraints,
            integrality=[1] * len(useful) + [0],
            bounds=Bounds(0, [1] * len(useful) + [numpy.inf if limit is None else max(limit, 0) / unit]),
            options={"time_limit": _SOLVING_S, "mip_rel_gap": 1e-6},
        )
        return None if found.x is None else useful[found.x[:-1] > 0.5]


def blocks_of(model: Model) -> list[str]:
    return model.blocks() or model.children("")


def every_block(models: Sequence[Model]) -> Checkpointing | None:
    places = tuple(model.at(paths) for model in models if (paths := model.blocks()))
    return Checkpointing(places=places) if places else None
