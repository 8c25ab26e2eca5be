"""A job of several GPUs, and what an estimate says about one rank's part in it."""

from typing import Literal, get_args

import msgspec

from torchgauge.errors import InputError, unknown

Strategy = Literal["ddp", "fsdp"]

MOST_RANKS = 16_384
USUAL_PER_NODE = 8
_SLOWEST_GBPS, _FASTEST_GBPS = 0.001, 1e6


class Job(msgspec.Struct, frozen=True):
    """Where the ranks are. They fill one node after another.

    Attributes:
        ranks: None until the code sets up a group of its own.
        network_gbps: Gigabits a second per node. None stands for what is usual with the device.
        parallel: What to apply to code that was written for one GPU.
    """

    ranks: int | None = None
    per_node: int = USUAL_PER_NODE
    network_gbps: float | None = None
    parallel: Strategy | None = None

    def __post_init__(self) -> None:
        for name, count in (("ranks", self.ranks), ("GPUs per node", self.per_node)):
            if count is not None and (type(count) is not int or not 1 <= count <= MOST_RANKS):
                raise InputError(f"an estimate takes from 1 to {MOST_RANKS:,} {name}, not {count!r}")
        rate = self.network_gbps
        if rate is not None and not (
            isinstance(rate, int | float) and _SLOWEST_GBPS <= rate <= _FASTEST_GBPS
        ):
            raise InputError(f"--network takes gigabits a second per node, such as 400, not {rate!r}")
        if self.parallel not in (None, *get_args(Strategy)):
            raise unknown("kind of parallelism", self.parallel, get_args(Strategy))
        if self.parallel and self.ranks is None:
            raise InputError(f"--parallel {self.parallel} needs the number of GPUs; add --ranks")

    @property
    def nodes(self) -> int:
        return -(-(self.ranks or 1) // self.per_node)


class CollectiveCost(msgspec.Struct):
    """All calls of one collective on one size of buffer and one shape of group.

    `bytes` is the whole buffer of one call, and `exposed_s` the time for which the step waits for the calls.
    """

    name: str
    bytes: int
    ranks: int
    nodes: int
    calls: int | float
    total_s: float
    exposed_s: float
    bus_bytes_per_s: float


class Overlap(msgspec.Struct):
    """The step in equal slices that start at `at_s`, and the share of each that goes to three things."""

    at_s: list[float] = []
    computing: list[float] = []
    hidden: list[float] = []
    exposed: list[float] = []


class RankCost(msgspec.Struct, kw_only=True):
    """What an estimate of one rank assumed, and where its communication goes.

    Attributes:
        replicas: How many ranks have items of their own. A tensor-parallel group counts once.
        link: The kind of link inside a node, whose nominal rate is `link_bytes_per_s`.
    """

    job: Job
    replicas: int
    link: str
    link_bytes_per_s: float
    network_gbps: float
    collectives: list[CollectiveCost] = []
    overlap: Overlap = msgspec.field(default_factory=Overlap)
