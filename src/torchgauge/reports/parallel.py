"""The parts of an estimate's report that concern jobs of several GPUs."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from torchgauge import units
from torchgauge.records.estimate import Estimate, EstimateRecord
from torchgauge.reports.blocks import Fields, table
from torchgauge.reports.document import Areas, Block, Curves, Marked, Range, Unit, View

Namer = Callable[[Estimate], str]


def labelled(record: EstimateRecord) -> EstimateRecord:
    """The record with the count of ranks as one more label of each point, if it has several."""
    if len({each.ranks for each in record.results}) < 2:
        return record
    results = [replace(each, point=each.point | {"GPUs": each.ranks}) for each in record.results]
    return replace(record, results=results)


def communication(results: list[Estimate], name: Namer) -> Block:
    rows: list[Fields] = [
        [
            ("Case", "text", name(each)),
            ("Device", "text", each.device),
            ("GPUs", "count", each.ranks),
            ("Nodes", "count", cost.job.nodes),
            (
                "Links",
                "text",
                f"{_link(cost.link, each.device_name)}, {units.metric(cost.link_bytes_per_s, 'B/s')}",
            ),
            ("Network", "text", f"{cost.network_gbps:,g} Gbps" if cost.job.nodes > 1 else None),
            ("Collectives", "s", each.communication_s),
            ("Exposed", "s", each.exposed_communication_s),
            ("Of the step", "share", (each.exposed_communication_s or 0.0) / (each.step_s or 1.0)),
        ]
        for each in results
        if (cost := each.rank_cost) and each.ranks > 1
    ]
    return table(
        "Communication", rows, note="Times and memory are one rank's, and items are the whole job's."
    )


def _link(kind: str, gpu: str) -> str:
    return "PCIe" if kind == "pcie" else "Infinity Fabric" if "AMD" in gpu else "NVLink"


def details(result: Estimate, view: View) -> Iterator[Block]:
    if not (cost := result.rank_cost) or not cost.collectives:
        return
    rows: list[Fields] = [
        [
            ("Collective", "text", each.name),
            ("Size", "bytes", each.bytes),
            ("Ranks", "count", each.ranks),
            ("Nodes", "count", each.nodes),
            ("Calls", "count", each.calls),
            ("Time", "s", each.total_s),
            ("Exposed", "s", each.exposed_s),
            ("Bus bandwidth", "bytes_per_s", each.bus_bytes_per_s),
        ]
        for each in cost.collectives
    ]
    yield table(f"Collectives on {result.device}", rows, view.limit)
    overlap = cost.overlap
    layers = [
        ("computing", overlap.computing),
        ("computing and communicating", overlap.hidden),
        ("only communicating", overlap.exposed),
    ]
    yield Areas(f"Communication over the step on {result.device}", "Time", "s", overlap.at_s, "share", layers)


def _series(results: list[Estimate], name: Namer) -> dict[tuple[str, str], list[Estimate]]:
    """By case and device, those that were estimated at several counts of ranks, fewest first."""
    series = defaultdict(list)
    for each in sorted(results, key=lambda each: each.ranks):
        series[name(each), each.device].append(each)
    return {key: members for key, members in series.items() if members[0].ranks < members[-1].ranks}


def _throughput(result: Estimate, by_items: bool) -> float:
    return (
        (result.items_per_s or 0.0)
        if by_items
        else result.ranks * (result.flops or 0.0) / (result.step_s or 1.0)
    )


def _efficiency(result: Estimate, base: Estimate) -> float | None:
    own, first = (_throughput(each, bool(base.items_per_s)) / each.ranks for each in (result, base))
    return own / first if first else None


def plan(results: list[Estimate], name: Namer) -> Iterator[Block]:
    """`name` must not tell the counts of ranks apart."""
    if not (series := _series(results, name)):
        return
    by_items = all(each.items_per_s for members in series.values() for each in members)
    rate: Unit = "per_s" if by_items else "flops_per_s"
    rows: list[Fields] = [
        [
            ("Case", "text", case),
            ("Device", "text", device),
            ("GPUs", "count", each.ranks),
            ("Step", "s", each.step_s),
            ("Throughput", rate, _throughput(each, by_items)),
            ("Efficiency", "share", _efficiency(each, members[0])),
            ("Reserved", "bytes", each.reserved_bytes),
            ("Fits", "text", Marked("yes", "good") if each.fits else Marked("no", "bad")),
            ("Hours", "number", each.hours),
            ("Cost", "number", each.cost),
        ]
        for (case, device), members in series.items()
        for each in members
    ]
    yield table(
        "Plan", rows, note="Efficiency is the throughput of each GPU, against the fewest GPUs listed."
    )
    counts = sorted({each.ranks for members in series.values() for each in members})
    charts: list[tuple[str, Unit, Callable[[Estimate, Estimate], float | None]]] = [
        ("Throughput", rate, lambda each, _: _throughput(each, by_items)),
        ("Efficiency", "share", _efficiency),
        ("Reserved memory of a rank", "bytes", lambda each, _: each.reserved_bytes),
        ("Hours", "number", lambda each, _: each.hours),
        ("Cost", "number", lambda each, _: each.cost),
    ]
    for title, unit, value in charts:
        lines = []
        for (case, device), members in series.items():
            found = {each.ranks: Range(at, at, at) for each in members if (at := value(each, members[0]))}
            lines += [(f"{case} on {device}", list(map(found.get, counts)))] * bool(found)
        if lines:
            yield Curves(title, "GPUs", [float(count) for count in counts], unit, lines)


def fewest_that_fit(results: list[Estimate], name: Namer) -> list[str]:
    sentences = []
    for (case, device), members in _series(results, name).items():
        if first := next((each for each in members if each.fits), None):
            verdict = f"of the counts listed, the fewest GPUs that fit are {first.ranks:,}"
        else:
            verdict = f"it does not fit on any of the counts listed, up to {members[-1].ranks:,} GPUs"
        sentences.append(f"{case} on {device}: {verdict}.")
    return sentences
