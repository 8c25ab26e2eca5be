"""A simulated machine, whose clock the tests control."""

import math
import random
from dataclasses import dataclass, field

from torchgauge.measure.checks.witnessed import Snapshot
from torchgauge.measure.measurements import StepFacts, TimedBlock
from torchgauge.records.base import Failure
from torchgauge.workers.handle import WorkerError


@dataclass
class Machine:
    """Drifts by 30% within seconds, gives each process its own luck, and now and then stalls.

    `starts` has each variant's seconds to a first result. Every further process that starts beside it adds
    `crowding` seconds. `events` has what happened, and when.
    """

    costs: list
    seed: int = 0
    luck: float = 0.01
    noise: float = 0.02
    drift: float = 0.3
    memory: float = math.inf
    room: float = math.inf
    cores: int = 1
    starts: list | None = None
    crowding: float = 0.0
    facts: dict = field(default_factory=dict)
    folder, restarts, others = "", True, 0.0

    def __post_init__(self):
        self.chance, self.now = random.Random(self.seed), 0.0
        self.phases = [self.chance.uniform(0, math.tau) for _ in range(2)]
        self.log, self.events, self.resident, self.most_resident = [], [], 0, 0

    def clock(self):
        return self.now

    def others_cpu_s(self):
        return self.now * self.others

    def available_bytes(self):
        return self.memory

    def slowness(self):
        waves = sum(math.sin(self.now * rate + at) for rate, at in zip((1, 3.7), self.phases, strict=True))
        stall = 2 if self.noise and self.chance.random() < 0.02 else 1
        return math.exp(self.drift * waves / 2 + self.chance.gauss(0, self.noise)) * stall

    def take(self, what, seconds):
        self.events.append((what, self.now, self.now + seconds))
        self.now += seconds

    def open(self, variant, untouched=False):
        if self.resident >= self.room:
            raise WorkerError(Failure("out_of_memory", "killed"))
        self.resident += 1
        self.most_resident = max(self.most_resident, self.resident)
        self.take("start", self.starts[variant] if self.starts else 0.0)
        return Process(self, variant)

    def open_meter(self, variant, on_accelerator):
        return self.open(variant)

    def open_reference(self, device):
        return self.open(0) if self.starts else None

    def learn_from(self, runner):
        return 0.0

    def side_by_side(self, tasks, width):
        assert width <= self.cores
        free = [self.now] * max(width, 1)
        for task in tasks:
            lane = free.index(min(free))
            self.now, opened = free[lane], self.resident
            task()
            free[lane] = self.now + self.crowding * (min(width, len(tasks)) - 1) * (self.resident > opened)
        self.now = max(free)


class Process:
    def __init__(self, machine, variant):
        self.machine, self.variant, self.calls, self.remote = machine, variant, 0, self
        self.luck = math.exp(machine.chance.gauss(0, machine.luck))

    def block(self, calls, lead_in=None, cpu=None):
        seconds = self.spend(calls + (lead_in or 0), "warm" if lead_in is None else "timed")
        self.machine.log += [self.variant] * (lead_in is not None)
        return TimedBlock(calls, seconds, seconds)

    def snapshot(self, folder):
        seconds = self.spend(1, "warm")
        return Snapshot(self.calls, seconds, [])

    def facts(self):
        return StepFacts(
            **{"self_contained": True, "process_bytes": 100, "settings": {"threads": 1}} | self.machine.facts
        )

    def times(self, cpu):
        self.machine.take("timed", 0.005)
        return {"compute": 0.001}

    def spend(self, calls, what):
        cost = self.machine.costs[self.variant]
        each = sum(cost(self.calls + n) for n in range(calls)) / calls if callable(cost) else cost
        seconds = each * self.luck * self.machine.slowness()
        self.calls += calls
        self.machine.take(what, seconds * calls)
        return seconds

    def precisions(self):
        return []

    def training(self):
        return False, False

    def measure(self):
        return 64

    accelerator_peak = measure

    def warm(self): ...
    def finish(self): ...
    def suspend(self): ...

    def close(self):
        self.machine.resident -= 1
