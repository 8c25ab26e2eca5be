"""How many of a job's ranks work on items of their own."""

import math

from torchgauge.estimates.parallel.collectives import collective_of
from torchgauge.estimates.parallel.schedule import SUBCLASS_WORK
from torchgauge.records.oplog import OpLog


def replicas_of(log: OpLog) -> int:
    """Ranks that join their activations in the forward pass share items, unless they average gradients."""
    if not log.job or not (ranks := log.job.ranks):
        return 1
    dtensors = any(call.name == SUBCLASS_WORK for call in log.calls)
    joining = ("all_reduce", "reduce_scatter", *["all_gather"] * dtensors)
    sharing, averaging, shards = 1, dict[str, int](), set[int]()
    for event in log.events:
        if not (each := collective_of(call := log.calls[event.call])):
            continue
        roles = {log.storages[at].role for at in event.reads + event.writes}
        if each.operation == "all_reduce" and not shards.isdisjoint(event.reads):
            averaging["replicas"] = max(averaging.get("replicas", 1), each.ranks)
        elif "buckets" in roles and each.operation in ("all_reduce", "reduce_scatter"):
            averaging["buckets"] = max(averaging.get("buckets", 1), each.ranks)
            shards.update(event.writes if each.operation == "reduce_scatter" else ())
        elif (
            event.phase == "forward"
            and event.module
            and each.operation in joining
            and "gathered_parameters" not in roles
            and len(call.inputs[0].shape) > 1
        ):
            sharing = max(sharing, each.ranks)
    return min(ranks, max(ranks // sharing, math.prod(averaging.values())))
