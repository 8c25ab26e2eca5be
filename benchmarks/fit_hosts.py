"""The host's costs, fitted to how long the H100's steps took to issue. No kernel's price enters them."""

import statistics
from collections import Counter

from msgspec.structs import replace

from torchgauge.estimates.fitting import Observation, OverlappedFit
from torchgauge.estimates.hosts import host_counts
from torchgauge.estimates.queueing import LaunchQueue
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.terms import Terms, prefixes

# What we expect before the fit, in microseconds.
PRIORS = {
    "view": 3, "view.inner": 1, "module": 3, "module.outer": 8,
    "operator.in_place": 7, "backward.operator.in_place": 5, "attention.cudnn": 40,
    "node": 5, "phase": 100, "wait": 15, "local": 2, "launch": 4,
    "operator": 9, "copy": 9, "matmul": 20, "convolution": 22, "attention": 30, "recurrent": 150, "norm": 15,
    "backward.operator": 7, "backward.copy": 7, "backward.matmul": 15, "backward.convolution": 45,
    "backward.attention": 40, "backward.recurrent": 200, "backward.norm": 15,
    "tensor": 0.7, "tensor.new": 2.5, "recorded": 4, "recomputed": 30,
    "compiled.region": 100, "compiled.input": 1, "compiled.generated": 10, "compiled.operand": 0.7,
    "compiled.call": 2, "graph.region": 120, "graph.input": 0.5, "graph.launch": 0.2,
}  # fmt: skip
# No run measures copies from the host: this is pageable memory, as `calibrate` found it beside the H100.
TRANSFER_S_PER_BYTE = 8.1e-11
HOST = {f"host.{name}": us * 1e-6 for name, us in PRIORS.items()} | {"host.transfer": TRANSFER_S_PER_BYTE}


def _effects(_device, term):
    if term == "host.phase":
        return [("host", 0.2)]  # No step is small enough to tell this from the cost of each parameter.
    return [(prefix, 0.2 if prefix == "host" else 0.4) for prefix in prefixes(term)]


def _observation(row, step):
    """The step's host work against its time, less what the host spent waiting for the device."""
    counts = Counter()
    for each in host_counts(step.log, step.works, step.call_launches, step.device):
        for name, count in each.items():
            counts[name] += count
    # Only the kernels' spread over the step is the model's: their sum is the measured one.
    kernels = (row.kernel_ms / 1e3 + 1.5e-6 * row.launches) / sum(step.busy_s)
    waits = [step.log.calls[event.call].waits for event in step.log.events]
    busy, issued_s = [kernels * each for each in step.busy_s], row.issue_ms / 1e3
    host_s = issued_s
    for _ in range(2):
        scale, queue = host_s / sum(step.issue_s), LaunchQueue()
        queue.run(zip([scale * each for each in step.issue_s], busy, step.launched, waits, strict=True))
        waited = queue.host_s / host_s - 1
        host_s = issued_s / (1 + waited)
    # A step that its host holds back was timed over more calls, and it is where these costs matter.
    bound = row.issue_ms > 0.9 * row.measured_ms and row.kernel_ms < 0.8 * row.measured_ms
    seconds = (row.measured_ms / 1e3 if bound else issued_s) / (1 + waited)
    weight = 0.0 if waited > 0.15 else 1.0 if bound else 0.4
    return Observation("", [(Terms(serial=dict(counts)), 1)], seconds, weight)


class HostFit:
    def __init__(self, steps, device):
        """`steps` are rows with their logs, and `device` has rough coefficients."""
        device = replace(device, coefficients=device.coefficients | HOST)
        self.rows = [row for row, _ in steps]
        self.observations = [_observation(row, PricedStep(log, device)) for row, log in steps]
        self._fit = OverlappedFit(self.observations, lambda _, term: HOST[term], _effects, lambda _: 0.0)

    def coefficients(self, keep_model=lambda model: True):
        fitted = self._fit.solve([keep_model(row.model) for row in self.rows])
        costs = {term: float(f"{fitted('', term):.3g}") for term in HOST}
        # Where the host is far ahead, what a step takes beyond its kernels is the gaps between them.
        gaps = [
            (row.measured_ms - row.kernel_ms) * 1e3 / row.launches
            for row in self.rows
            if keep_model(row.model)
            and row.issue_ms < 0.7 * row.measured_ms
            and row.mode != "reduce-overhead"
        ]
        return costs | {"host.transfer": TRANSFER_S_PER_BYTE, "gap": round(statistics.median(gaps), 2)}
