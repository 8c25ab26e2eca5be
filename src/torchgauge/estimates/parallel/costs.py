"""What an estimate says about a rank's communication."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy
from msgspec.structs import replace

from torchgauge import units
from torchgauge.estimates.parallel.collectives import Collective, collective_of, links_for
from torchgauge.estimates.parallel.replicas import replicas_of
from torchgauge.estimates.parallel.schedule import (
    Schedule,
    busy_until,
    collective_times,
    schedule,
)
from torchgauge.estimates.steps import PricedStep
from torchgauge.records.estimate import Estimate
from torchgauge.records.findings import Code, Finding
from torchgauge.records.job import CollectiveCost, Job, Overlap, RankCost
from torchgauge.records.links import Links, bus_factor
from torchgauge.records.oplog import OpLog

_SLICES, _NOTABLE, _LARGE_BYTES = 200, 0.1, 2**20
# How many times slower collectives may be: on links that were measured, and on others or across nodes.
_KNOWN_SPREAD, _UNKNOWN_SPREAD = 1.25, 2.0


def with_communication(step: PricedStep, result: Estimate) -> Estimate:
    """`result` as one rank of the log's job, if it has one. Its items a second become the whole job's."""
    if not (job := step.log.job) or not job.ranks:
        return result
    links, replicas = links_for(step.device, job), replicas_of(step.log)
    cost = RankCost(
        job=job, replicas=replicas, link=links.kind, link_bytes_per_s=links.bytes_per_s,
        network_gbps=links.network_gbps,
    )  # fmt: skip
    result = replace(
        result, ranks=job.ranks, communication_s=0.0, exposed_communication_s=0.0, rank_cost=cost,
        items_per_s=result.items_per_s and result.items_per_s * replicas,
    )  # fmt: skip
    if times := collective_times(step.log, step.device):
        played = _played(step)
        total_s = math.fsum(times.get(event.call, 0.0) * event.weight for event in step.log.events)
        exposed_s = min(total_s, max(0.0, played.total_s - _played(step, 0.0).total_s))
        cost.collectives, cost.overlap = _rows(step.log, times, played, exposed_s), _overlap(played)
        _blame_host(result, exposed_s)
        known = links.measured and links.kind == "nvlink" and job.nodes == 1
        spread = _KNOWN_SPREAD if known else _UNKNOWN_SPREAD
        result.communication_s, result.exposed_communication_s = total_s, exposed_s
        result.low_s = min(result.low_s or 0.0, played.total_s - exposed_s * (1 - 1 / math.sqrt(spread)))
        result.high_s = max(result.high_s or 0.0, _played(step, spread).total_s)
    result.findings = [*result.findings, *_findings(result, cost, job, links), *_on_host(step.log)]
    return result


def _played(step: PricedStep, link_factor: float = 1.0) -> Schedule:
    host_factor = 1 / (step.device.host_speed or 1.0)
    demands = [
        (issue * host_factor, busy, launches, step.log.calls[event.call].waits)
        for event, issue, busy, launches in zip(
            step.log.events, step.issue_s, step.busy_s, step.launched, strict=True
        )
    ]
    return schedule(step.log, step.device, demands, host_factor, link_factor)


def _blame_host(result: Estimate, exposed_s: float) -> None:
    """A GPU may wait for collectives in time that it would otherwise spend waiting for the host."""
    rows = [row for row in result.operators if row.bound == "communication"]
    if 2 * exposed_s < sum(row.total_s for row in rows):
        for row in rows:
            row.bound = "host"
        result.bound = "host" if result.bound == "communication" else result.bound


def _rows(log: OpLog, times: dict[int, float], played: Schedule, exposed_s: float) -> list[CollectiveCost]:
    sums = defaultdict[Collective, numpy.ndarray](lambda: numpy.zeros(3))
    for at, event in enumerate(log.events):
        if event.call in times and (each := collective_of(log.calls[event.call])):
            total_s = times[event.call] * event.weight
            # Where nothing waits, a collective still takes a little from the kernels beside it.
            held_s = played.seconds[at] - played.host_s[at] + 1e-3 * total_s
            sums[each._replace(group="")] += event.weight, total_s, held_s
    scale = exposed_s / float(sum(held_s for *_, held_s in sums.values()))
    rows = []
    for (name, size, ranks, nodes, *_), totals in sums.items():
        calls, total_s, held_s = totals.tolist()
        rate = size * calls * bus_factor(name, ranks) / total_s
        rows.append(
            CollectiveCost(
                name, size, ranks, nodes, round(calls, 6), total_s, min(held_s * scale, total_s), rate
            )
        )
    return sorted(rows, key=lambda row: -row.total_s)


def _overlap(played: Schedule) -> Overlap:
    edges, kernels = numpy.linspace(played.start_s, played.end_s, _SLICES + 1), list(played.kernels.values())
    computing, talking, either = (
        numpy.diff(busy_until(spans, edges)) / (edges[1] - edges[0])
        for spans in (kernels, played.collectives, kernels + played.collectives)
    )
    shares = (either - talking, computing + talking - either, either - computing)
    return Overlap((edges[:-1] - edges[0]).tolist(), *(each.clip(0, 1).round(3).tolist() for each in shares))


def _on_host(log: OpLog) -> Iterator[Finding]:
    """The host waits only for barriers, and for collectives of its own tensors."""
    sizes = [each.bytes for call in log.calls if call.waits and (each := collective_of(call))]
    if (size := max(sizes, default=0)) >= _LARGE_BYTES:
        yield Code.ASSUMED_LINKS.warning(
            f"A collective sends {units.size(size)} that are on the CPU. It was priced at the rate of the "
            "GPUs' links, and Gloo is many times slower.",
            "Move the tensor to the GPU, or take this step's time as a lower bound.",
            {"bytes": size},
        )


def _findings(result: Estimate, cost: RankCost, job: Job, links: Links) -> Iterator[Finding]:
    if not cost.collectives:
        if result.ranks > 1:
            yield Code.NO_COMMUNICATION.warning(
                f"The step sends nothing to other ranks, so it was priced as {result.ranks} separate copies.",
                "That is right for a step that trains nothing."
                if job.parallel
                else "If the code was written for one GPU, add --parallel ddp or --parallel fsdp.",
            )
        return
    share = (result.exposed_communication_s or 0.0) / (result.step_s or 1.0)
    if share > _NOTABLE:
        worst = max(cost.collectives, key=lambda row: row.exposed_s)
        yield Code.EXPOSED_COMMUNICATION.info(
            f"The step waits for communication for {units.share(share)} of its time, most of all for "
            f"{worst.name} of {units.size(worst.bytes)} among {worst.ranks} ranks.",
            "More work per rank hides more of it. So do accumulating under no_sync, reducing in bfloat16, "
            "and sharding only inside each node.",
            {"share": share},
        )
    if job.network_gbps is None and any(row.nodes > 1 for row in cost.collectives):
        yield Code.ASSUMED_LINKS.info(
            f"The {job.nodes} nodes were taken to have {links.network_gbps:,g} Gbps of network each.",
            "Give yours with --network.",
            {"network_gbps": links.network_gbps},
        )
    if any(row.ranks > row.nodes for row in cost.collectives) and (
        links.kind == "pcie" or not links.measured
    ):
        why = "PCIe hosts differ up to tenfold" if links.kind == "pcie" else "no table covers them"
        yield Code.ASSUMED_LINKS.info(
            f"Links inside a node were taken to carry {units.metric(links.bytes_per_s, 'B/s')} each way, "
            f"with another system's efficiency; {why}.",
            "Set `link` and `link_gbs` in a device file if you know better.",
            {"link": links.kind, "link_bytes_per_s": links.bytes_per_s},
        )
