"""Quantities as people read them, to three significant digits."""

import math

_SMALL_TIMES = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_BINARY = ((2.0**40, "TiB"), (2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"), (1.0, "B"))
_DECIMAL = ((1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))


def number(value: float) -> str:
    if value == 0 or not math.isfinite(value) or abs(value) < 1e-3:
        return f"{value:.3g}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0)}f}"


def seconds(value: float) -> str:
    return _scaled(value, _SMALL_TIMES) if value else "0"


def microseconds(value: float) -> str:
    return seconds(value * 1e-6)


def size(value: float) -> str:
    return f"{value:.0f} B" if abs(value) < 1024 else _scaled(value, _BINARY)


def metric(value: float, unit: str) -> str:
    """`metric(2.5e9, "FLOP/s")` is `2.50 GFLOP/s`."""
    return _scaled(value, _DECIMAL) + unit


def share(value: float) -> str:
    return f"{value:.1%}"


def _scaled(value: float, scales: tuple[tuple[float, str], ...]) -> str:
    # 0.9995 moves a value that would round to 1,000 up to the next unit.
    scale, name = next((pair for pair in scales if abs(value) >= 0.9995 * pair[0]), scales[-1])
    return f"{number(value / scale)} {name}"
