"""Errors of estimates on the steps measured on an H100: time and memory, eager and compiled.

Each step is priced with coefficients that were fitted without any measurement of its model. Set
TORCHGAUGE_LOGS to keep the captures, which take far longer than the fits.
"""

import statistics

import numpy
from fit_gpus import Fit, options_parser
from msgspec.structs import replace

from torchgauge.estimates.devices import with_host_speed
from torchgauge.estimates.intervals import interval
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate

# quantity -> its estimate over its measurement
RATIOS = {
    "kernels' time": lambda row, found: found.device_s * 1e3 / row.kernel_ms,
    "step's time": lambda row, found: found.step_s * 1e3 / row.measured_ms,
    "launches": lambda row, found: found.launches / row.launches,
    "allocated peak": lambda row, found: found.peak_bytes / row.peak_bytes,
    "reserved peak": lambda row, found: found.reserved_bytes / row.reserved_bytes,
}
GROUPS = {
    "Eager": lambda row: row.mode == "eager",
    "Compiled": lambda row: row.mode == "compile",
    "CUDA graphs": lambda row: row.mode == "reduce-overhead",
    "Both": lambda row: row.mode != "eager",
}


def held_out(fit):
    """Each row with its estimate, and the interval that it gets when the host's speed is known."""
    found = []
    for model in dict.fromkeys(row.model for row, _ in fit.steps):
        coefficients = fit.fitted(lambda each, model=model: each != model)
        for row, log in fit.steps:
            if row.model == model:
                device = replace(fit.with_evidence(fit.devices[row.gpu]), coefficients=coefficients(row.gpu))
                blank = Estimate(workload=row.name, point={}, variant={}, device=row.gpu, status="ok")
                result = summarize(PricedStep(log, device), blank)
                found.append(
                    (row, result, interval(PricedStep(log, with_host_speed(device, 1)), result.step_s))
                )
    return found


def show(title, results):
    for quantity, ratio in RATIOS.items():
        # A replayed graph allocates nothing, so its measured peak leaves out its pool.
        kept = [each for each in results if each[0].mode != "reduce-overhead" or quantity != "allocated peak"]
        if errors := [ratio(row, result) - 1 for row, result, _ in kept]:
            sizes = numpy.abs(errors)
            figures = (sizes.mean(), numpy.percentile(sizes, 90), sizes.max(), statistics.mean(errors))
            print(
                f"{f'{title}: {quantity}':<30}{len(errors):>6}" + "".join(f"{each:>9.1%}" for each in figures)
            )
    spans = {
        "any host": [(result.low_s, result.high_s) for _, result, _ in results],
        "a known host": [known for *_, known in results],
    }
    for host, ends in spans.items():
        inside = [
            low <= row.measured_ms / 1e3 <= high for (row, *_), (low, high) in zip(results, ends, strict=True)
        ]
        width = statistics.median(high / low for low, high in ends)
        print(f"{title}: intervals for {host} cover {statistics.mean(inside):.0%}; high / low {width:.2f}")


def report(results, each_row=False):
    if each_row:
        print(f"{'Estimate / measurement':<72}" + "".join(f"{name:>16}" for name in RATIOS))
        for row, result, _ in results:
            print(f"{row.name:<72}" + "".join(f"{ratio(row, result):>16.2f}" for ratio in RATIOS.values()))
    print(
        f"{'Absolute error':<30}{'Steps':>6}"
        + "".join(f"{name:>9}" for name in ("Mean", "90th", "Largest", "Bias"))
    )
    for title, belongs in GROUPS.items():
        if chosen := [each for each in results if belongs(each[0])]:
            show(title, chosen)


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--rows", action="store_true", help="also print every step")
    options = parser.parse_args()
    report(held_out(Fit(options.reuse)), options.rows)


if __name__ == "__main__":
    main()
