"""The form that every timing model takes: named terms, each with a coefficient per device."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

# A GPU overlaps arithmetic with memory traffic, but not perfectly: the two combine as a norm of this order.
GPU_OVERLAP = 3.0
# For terms that a calibration does not measure. The seconds of an integer FLOP are those of an AMD EPYC.
_UNFITTED = {"scalar.flops": 1.4e-9}


@dataclass
class Terms:
    """Amounts of work by dotted name. `serial` work overlaps with nothing.

    A GPU runs the work in `launches` kernels. If those share it on several streams, they end after `elapsed`
    times their summed time.
    """

    compute: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    serial: dict[str, float] = field(default_factory=dict)
    launches: float = 0
    elapsed: float = 1.0


def prefixes(name: str) -> list[str]:
    """`a.b.c`, `a.b`, `a`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def coefficient(name: str, coefficients: Mapping[str, float]) -> float:
    """A term that was never fitted takes after its nearest relatives."""
    if name in coefficients:
        return coefficients[name]
    for prefix in prefixes(name):
        if prefix in coefficients:
            return coefficients[prefix]
        if relatives := [value for other, value in coefficients.items() if other.startswith(f"{prefix}.")]:
            return statistics.median(relatives)
    return _UNFITTED.get(name, 0.0)


def weigh(amounts: Mapping[str, float], coefficients: Mapping[str, float]) -> float:
    return sum(amount * coefficient(name, coefficients) for name, amount in amounts.items())
