"""How long a collective takes, from its size, its group and the links."""

import functools
import math
from importlib import resources
from typing import NamedTuple

import msgspec
import numpy

from torchgauge.records.device import Device
from torchgauge.records.job import Job
from torchgauge.records.links import NETWORK_SHARE, Links, bus_factor, links_of, links_with
from torchgauge.records.oplog import Call, TensorSpec

_NAMESPACE = "nccl::"
# One more member in a ring. The tables' smallest all-gathers grow by about this for each rank.
_HOP_S = 0.8e-6


class Collective(NamedTuple):
    """One call. `bytes` is the whole buffer, `local` the group's ranks in this node, and `group` its name."""

    operation: str
    bytes: int
    ranks: int
    nodes: int
    local: int
    group: str = ""

    def call(self, reads: tuple[TensorSpec, ...], writes: tuple[TensorSpec, ...], waits: bool) -> Call:
        return Call(_NAMESPACE + self.operation, (reads, *self[1:]), writes, waits=waits)


def collective_of(call: Call) -> Collective | None:
    if not call.name.startswith(_NAMESPACE):
        return None
    return Collective(call.name.removeprefix(_NAMESPACE), *call.args[1:])


class Curve(NamedTuple):
    """A collective's time, given the time that its traffic would take at the link's nominal rate.

    The root term is the ramp between small messages and large ones, in which NCCL's pipelines fill.
    """

    latency_s: float
    ramp: float
    slowdown: float

    def seconds(self, nominal_s: float) -> float:
        return self.latency_s + self.ramp * math.sqrt(nominal_s) + self.slowdown * nominal_s


class Crossing(NamedTuple):
    """What crossing the network adds. Its ramp levels off once traffic takes `filled_s`."""

    latency_s: float
    ramp: float
    filled_s: float


class FittedCurves(msgspec.Struct):
    """What `benchmarks/parallel_collectives.py` fits. `inside` is by system, operation and ranks."""

    inside: dict[str, dict[str, dict[int, Curve]]]
    network: Crossing


@functools.cache
def shipped_curves() -> FittedCurves:
    return msgspec.json.decode(
        resources.files(__package__).joinpath("curves.json").read_bytes(), type=FittedCurves
    )


def links_for(device: Device, job: Job) -> Links:
    return links_with(device.links or links_of(device.name), gbps=job.network_gbps)


def collective_seconds(
    call: Collective, links: Links, per_node: int, curves: FittedCurves | None = None
) -> float:
    """The time from the moment at which every rank has arrived."""
    curves, (operation, size, ranks, nodes, local, _) = curves or shipped_curves(), call
    inside_s = 0.0
    if local > 1:
        # A ring passes everything through each link. An all-reduce can first reduce inside the node.
        traffic = size * bus_factor(operation, local if operation == "all_reduce" else ranks)
        curve = _curve(curves, links, operation, local)
        inside_s = curve.seconds(traffic / links.reachable_bytes_per_s(local))
    if nodes == 1:
        return inside_s
    # Every rank runs this program, so the node's other groups use its network at the same time.
    rate = links.network_gbps * 1e9 / 8 * local / per_node
    nominal_s = size * _network_factor(call, links) / rate
    latency_s, ramp, filled_s = curves.network
    latency_s *= (1 + math.log2(nodes)) / 2
    if operation != "all_reduce":
        latency_s = latency_s / 2 + _HOP_S * (ranks - local)
    return latency_s + ramp * math.sqrt(min(nominal_s, filled_s)) + max(inside_s, nominal_s / NETWORK_SHARE)


def _network_factor(call: Collective, links: Links) -> float:
    """How many times the buffer leaves each node."""
    if call.operation == "all_to_all":
        return call.local * (call.ranks - call.local) / call.ranks
    # NCCL's trees, which send less between nodes than a ring does, need fast links inside them.
    tree = call.operation == "all_reduce" and links.kind == "nvlink"
    return bus_factor(call.operation, call.nodes if tree else call.ranks)


def _curve(curves: FittedCurves, links: Links, operation: str, ranks: int) -> Curve:
    """Between the measured counts of ranks, a blend. Past the largest, only the latency grows."""
    system = curves.inside.get(links.like) or curves.inside["a100" if links.kind == "nvlink" else "pcie"]
    by_ranks = system.get(operation) or system.get("all_gather") or system["all_reduce"]
    counts = sorted(by_ranks)
    latency_s, ramp, slowdown = (
        float(numpy.interp(ranks, counts, values)) for values in zip(*map(by_ranks.get, counts), strict=True)
    )
    hops = max(0, ranks - counts[-1]) * (2 if operation == "all_reduce" else 1)
    return Curve(latency_s + hops * _HOP_S, ramp, slowdown)
