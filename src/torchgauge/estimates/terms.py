"""The form that every timing model takes: named terms, each with a coefficient per device."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

# A GPU overlaps arithmetic with memory traffic, but not perfectly: the two combine as a norm of this order.
GPU_OVERLAP = 3.0


@dataclass
class Terms:
    """Amounts of work by dotted name. `serial` work overlaps with nothing."""

    compute: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    serial: dict[str, float] = field(default_factory=dict)


def prefixes(name: str) -> list[str]:
    """`a.b.c`, `a.b`, `a`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def coefficient(name: str, coefficients: Mapping[str, float]) -> float:
    """A term that was never fitted takes after its nearest relatives."""
    for prefix in prefixes(name):
        if prefix in coefficients:
            return coefficients[prefix]
        if relatives := [value for other, value in coefficients.items() if other.startswith(f"{prefix}.")]:
            return statistics.median(relatives)
    return 0.0


def weigh(amounts: Mapping[str, float], coefficients: Mapping[str, float]) -> float:
    return sum(amount * coefficient(name, coefficients) for name, amount in amounts.items())
