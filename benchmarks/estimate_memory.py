"""Estimated against measured memory, on the steps that were measured on an H100."""

import argparse
import statistics

import h100_runs

from torchgauge.estimates import devices
from torchgauge.estimates.memory import footprint
from torchgauge.estimates.passes import EAGER, after
from torchgauge.estimates.steps import works_of

MIB = 2**20


def estimated(row):
    """The allocated and the reserved peak."""
    log = after(EAGER, h100_runs.log_of(row))
    memory = footprint(log, works_of(log), devices.built_in()[row.gpu])
    return memory.peak_bytes, memory.reserved_bytes


def summary(errors):
    sizes = sorted(map(abs, errors))
    return (
        f"mean {statistics.mean(sizes):.1%}, median {statistics.median(sizes):.1%}, "
        f"from {min(errors):+.1%} to {max(errors):+.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*.eager"], help="of the rows' names")
    allocated, reserved = [], []
    for row in h100_runs.rows(*parser.parse_args().patterns):
        peak, held = estimated(row)
        reserved.append(held / row.reserved_bytes - 1)
        if row.mode != "reduce-overhead":  # whose measured peak leaves out the graphs' pool
            allocated.append(peak / row.peak_bytes - 1)
        print(
            f"{row.name:72} allocated {row.peak_bytes / MIB:6.0f} MiB {peak / row.peak_bytes - 1:+7.1%}  "
            f"reserved {row.reserved_bytes / MIB:6.0f} MiB {reserved[-1]:+7.1%}"
        )
    for name, errors in (("Allocated", allocated), ("Reserved", reserved)):
        if errors:
            print(f"{name}, {len(errors)} steps: {summary(errors)}")


if __name__ == "__main__":
    main()
