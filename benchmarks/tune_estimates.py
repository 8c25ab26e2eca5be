"""Do estimates alone pick the faster of two ways to run a step on an H100, as `tune` asks of them?

A pair is two measured rows that differ only in mode, layout or precision, and by over 15% in time. It uses
the logs of `h100_runs.py`, and the shipped coefficients, whose fit included these rows.
"""

import itertools
from collections import Counter

import h100_runs

from torchgauge.estimates import devices
from torchgauge.estimates.steps import PricedStep


def main():
    rows, device = h100_runs.rows(), devices.find("h100-sxm")
    pairs = []
    for a, b in itertools.combinations(sorted(rows, key=lambda row: row.measured_ms), 2):
        differing = [name for name in a.case if a.case[name] != b.case[name]]
        if differing in (["mode"], ["layout"], ["precision"]) and b.measured_ms > 1.15 * a.measured_ms:
            pairs.append((differing[0], a, b))
    used = {row for _, *pair in pairs for row in pair}
    seconds = {row: PricedStep(h100_runs.log_of(row), device).timeline().total_s for row in used}
    right = Counter(what for what, faster, slower in pairs if seconds[faster] < seconds[slower])
    print("| Differing in | Picked the faster |\n|---|---|")
    for what, count in Counter(what for what, *_ in pairs).items():
        print(f"| {what} | {right[what]} of {count} |")
    for _, faster, slower in pairs:
        if seconds[faster] >= seconds[slower]:
            print(f"Missed: {faster.name} is faster than {slower.name}")


if __name__ == "__main__":
    main()
