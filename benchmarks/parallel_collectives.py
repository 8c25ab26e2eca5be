"""Fits the price of collectives to the published tables, and checks it on the sizes that the fit never saw.

`python benchmarks/parallel_collectives.py [--save]` needs `distributed_runs` under TORCHGAUGE_DATA. In each
table, every second size is held out, and the curves that ship are fitted to the other half only.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy
from data_sets import data_set
from scipy.optimize import least_squares, nnls

from torchgauge.estimates.parallel import collectives
from torchgauge.estimates.parallel.collectives import (
    Collective,
    Crossing,
    Curve,
    FittedCurves,
    collective_seconds,
)
from torchgauge.records.links import Links, bus_factor, links_of, links_with

LARGE = 2**20
# Smaller ones matter less, and NCCL sends them by another protocol.
_WEIGHT_OF_SMALL = 0.3
# The table behind each family of links, and the GPU in it.
_FAMILIES = {
    "v100": ("vtrain_v100", "V100-SXM2"), "a100": ("a100_sxm", "A100-SXM4"), "h100": ("h100_sxm", "H100"),
    "h200": ("h200_sxm", "H200"), "b200": ("b200_sxm", "B200"),
    "pcie": ("rtx_pro_6000_server", "RTX PRO 6000"),
}  # fmt: skip
# The only tables that span nodes and whose network is known: AWS states 400 and 3,200 Gbps.
_NETWORKS = {"aws_p4de": ("A100-SXM4", 400), "aws_p5": ("H100", 3200)}
# Other machines with a built-in GPU, of which the shipped curves know nothing.
_OTHERS = {"a100_dgx": "A100-SXM4", "vtrain_a100": "A100-SXM4", "h100_dgx": "H100", "l40s": "L40S"}

Point = tuple[Collective, float]


def tables() -> dict[tuple[str, str, int, int], list[Point]]:
    """The measurements by system, operation, ranks and nodes, in order of size."""
    found = defaultdict(list)
    for path in sorted(data_set("distributed_runs").glob("collectives_*.csv")):
        with path.open() as file:
            for row in csv.DictReader(file):
                ranks, nodes = int(row["ranks"]), int(row["nodes"])
                call = Collective(row["op"], int(row["bytes"]), ranks, nodes, ranks // nodes)
                found[row["system"], row["op"], ranks, nodes].append((call, float(row["time_s"])))
    return {key: sorted(points) for key, points in found.items()}


def halves(points: list[Point]) -> tuple[list[Point], list[Point]]:
    """Those to fit to, and the held-out ones of 1 MiB or more."""
    small, large = ([each for each in points if (each[0].bytes >= LARGE) == side] for side in (False, True))
    return small[::2] + large[::2], large[1::2]


def _nominal_s(call: Collective, bytes_per_s: float) -> float:
    return call.bytes * bus_factor(call.operation, call.ranks) / bytes_per_s


def _weights(points: list[Point]) -> numpy.ndarray:
    return numpy.array(
        [(1 if call.bytes >= LARGE else _WEIGHT_OF_SMALL) / seconds for call, seconds in points]
    )


def fit_curve(points: list[Point], bytes_per_s: float) -> Curve:
    nominal = numpy.array([_nominal_s(call, bytes_per_s) for call, _ in points])
    terms = numpy.stack([nominal**power for power in (0, 0.5, 1)], 1) * _weights(points)[:, None]
    scale = numpy.linalg.norm(terms, axis=0)
    solved = nnls(terms / scale, _weights(points) * [seconds for _, seconds in points])[0] / scale
    return Curve(*(float(f"{each:.4g}") for each in solved))


def _links(gpu: str, gbps: float | None = None) -> Links:
    return links_with(links_of(gpu), gbps=gbps)


def fit(measured: dict[tuple[str, str, int, int], list[Point]]) -> FittedCurves:
    curves = FittedCurves({family: {} for family in _FAMILIES}, Crossing(0, 0, 0))
    for (system, operation, ranks, _), points in measured.items():
        for family, (source, gpu) in _FAMILIES.items():
            # With other counts, the time on V100s depends on which of the GPUs were picked.
            if system == source and ranks in (2, 4, 8):
                curve = fit_curve(halves(points)[0], _links(gpu).bytes_per_s)
                curves.inside[family].setdefault(operation, {})[ranks] = curve
    spanning = [
        (_links(*_NETWORKS[key[0]]), halves(each)[0]) for key, each in measured.items() if key[0] in _NETWORKS
    ]

    def missed(links: Links, points: list[Point]) -> numpy.ndarray:
        return _weights(points) * [collective_seconds(call, links, 8, curves) - took for call, took in points]

    def misses(values: numpy.ndarray) -> numpy.ndarray:
        curves.network = Crossing(*(values / [1e6, 1e3, 1e6]).tolist())
        return numpy.concatenate([missed(*each) for each in spanning])

    misses(least_squares(misses, [100.0, 20.0, 500.0], bounds=(0, numpy.inf)).x.round(2))
    return curves


def errors(
    measured: dict[tuple[str, str, int, int], list[Point]], curves: FittedCurves
) -> dict[str, tuple[list, list]]:
    """By system, the held-out errors of curves fitted to that system, and of those that ship."""
    known = {source: (gpu, None) for source, gpu in (*_FAMILIES.values(), *_OTHERS.items())}
    found = defaultdict(lambda: ([], []))
    for (system, operation, _, nodes), points in measured.items():
        seen, held = halves(points)
        own = fit_curve(seen, 1e11)
        found[system][0].extend(
            abs(own.seconds(_nominal_s(call, 1e11)) / seconds - 1) for call, seconds in held
        )
        if operation != "send_recv" and (named := (known if nodes == 1 else _NETWORKS).get(system)):
            found[system][1].extend(
                abs(collective_seconds(call, _links(*named), call.local, curves) / seconds - 1)
                for call, seconds in held
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help="write the curves into the package")
    options, measured = parser.parse_args(), tables()
    if options.save:
        Path(collectives.__file__).with_name("curves.json").write_bytes(
            msgspec.json.encode(fit(measured)) + b"\n"
        )
    found = errors(measured, collectives.shipped_curves())
    found["all"] = tuple([error for each in found.values() for error in each[side]] for side in (0, 1))
    print(f"{'system':24}{'sizes':>6}{'own fit':>9}{'sizes':>7}{'shipped':>9}")
    for system, (own, shipped) in found.items():
        last = f"{len(shipped):7}{statistics.mean(shipped):9.1%}" if shipped else ""
        print(f"{system:24}{len(own):6}{statistics.mean(own):9.1%}{last}")


if __name__ == "__main__":
    main()
