"""Quantities as people read them, to three significant digits."""

import math
import re

from torchgauge.errors import InputError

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


def parse_size(given: object, name: str) -> int:
    """Bytes, from a number or from text such as `24GiB` or `1.5 GB`. `name` is the option's."""
    found = re.fullmatch(
        r"\s*(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)b?|b)?\s*", str(given).lower()
    )
    value = 0.0
    if found and "__" not in found[1]:
        base = 1024 if found[3] else 1000
        value = float(found[1].replace("_", "")) * base ** " kmgt".index(found[2] or " ")
    if not 1 <= value < 2**63:
        raise InputError(f"{name} takes a number of bytes, or a size such as 24GiB or 500MB, not {given!r}")
    return int(value)


def metric(value: float, unit: str) -> str:
    """`metric(2.5e9, "FLOP/s")` is `2.50 GFLOP/s`."""
    return _scaled(value, _DECIMAL) + unit


def share(value: float) -> str:
    return f"{value:.1%}"


def _scaled(value: float, scales: tuple[tuple[float, str], ...]) -> str:
    # 0.9995 moves a value that would round to 1,000 up to the next unit.
    scale, name = next((pair for pair in scales if abs(value) >= 0.9995 * pair[0]), scales[-1])
    return f"{number(value / scale)} {name}"
