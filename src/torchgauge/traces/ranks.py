"""Compare the ranks of one job."""

import re
from statistics import fmean, median

from torchgauge import units
from torchgauge.records.base import Finding
from torchgauge.records.trace import TraceResult

_LEAST_LAG = 0.05


def rank_in_name(file: str) -> int | None:
    """The rank in a name such as `rank-3.json` or `worker3.json`, for traces that do not record theirs."""
    found = re.search(r"(?i)(?<![a-z])(?:rank|worker)[-_ ]?(\d{1,7})(?!\d)", file)
    return int(found[1]) if found else None


def straggler(results: list[TraceResult]) -> Finding | None:
    """Find the rank that the others wait for.

    Collectives make every rank's step equally long, so the slow one is that which spends the most time
    on anything else. If none does, it is the one that waits least in them.
    """
    by_rank: dict[int, list[TraceResult]] = {}
    for result in results:
        if result.rank is not None and result.step_us and not result.truncated:
            by_rank.setdefault(result.rank, []).append(result)
    sizes = {result.world_size for result in results} - {None}
    if len(by_rank) < 2 or len(sizes) > 1:
        return None
    own = {rank: fmean(each.own_us for each in traces) for rank, traces in by_rank.items()}
    waits = {rank: fmean(each.collective_us for each in traces) for rank, traces in by_rank.items()}
    step = median(traces[0].step_us for traces in by_rank.values())
    for times, pick, sign, what in (
        (own, max, 1, "apart from exposed communication its step takes"),
        (waits, min, -1, "it arrives last, so its collectives take"),
    ):
        rank = pick(times, key=times.__getitem__)
        usual = median(time for other, time in times.items() if other != rank)
        lag = sign * (times[rank] - usual)
        if lag >= _LEAST_LAG * step:
            file = by_rank[rank][0].file
            return Finding(
                "straggler",
                "warning",
                f"Rank {rank} is the straggler: {what} {units.microseconds(times[rank])}, against "
                f"{units.microseconds(usual)} on the other ranks.",
                f"Run `torchgauge diff` on another rank's trace and {file} to see what differs.",
                {"rank": rank, "file": file, "at_stake_us": lag},
            )
    return None
