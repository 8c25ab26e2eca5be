"""Estimates against a sample of the steps that were measured on an H100.

The shipped coefficients were fitted to these steps among others, so this guards against regressions.
`benchmarks/estimate_h100.py` gives the errors with each model held out.
"""

import importlib
import statistics
from pathlib import Path

import pytest

from torchgauge.estimates import devices
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate

EAGER = (
    "mlp.train.16.1.tf32.sgd.eager",
    "mlp.train.8192.1.amp_fp16.adamw_fused.eager",
    "encoder.train.64.256.tf32.adamw.eager",
    "lstm.infer.128.128.tf32.eager",
    "unet.train.32.128.amp_bf16.nchw.adamw.eager",
    "resnet50.infer.128.224.bf16.nhwc.eager",
    "gpt2.infer.16.512.bf16.eager",
    "llama-1b.decode.1.1024.bf16.eager",
)
COMPILED = (
    "mlp.train.8192.1.tf32.adamw.compile",
    "unet.infer.128.128.bf16.nhwc.compile",
    "resnet50.infer.1.224.tf32.nchw.reduce-overhead",
)


@pytest.fixture(scope="module")
def estimates():
    pytest.importorskip("timm")
    pytest.importorskip("transformers")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        runs = importlib.import_module("h100_runs")
        blank = Estimate(workload="w", point={}, variant={}, device="d", status="ok")
        return {
            row.name: (row, summarize(PricedStep(runs.capture(row), devices.find(row.gpu)), blank))
            for row in runs.rows(*EAGER, *COMPILED)
        }


@pytest.mark.parametrize(
    ("names", "estimated", "measured", "unit", "bound"),
    [
        (EAGER, "device_s", "kernel_ms", 1e-3, 0.07),
        (EAGER, "step_s", "measured_ms", 1e-3, 0.10),
        (EAGER, "launches", "launches", 1, 0.10),
        (EAGER, "peak_bytes", "peak_bytes", 1, 0.02),
        (EAGER, "reserved_bytes", "reserved_bytes", 1, 0.05),
        (COMPILED, "step_s", "measured_ms", 1e-3, 0.15),
        (COMPILED[:2], "peak_bytes", "peak_bytes", 1, 0.08),
    ],
)
def test_the_mean_error_is_bounded(estimates, names, estimated, measured, unit, bound):
    errors = {
        name: abs(getattr(estimates[name][1], estimated) / (getattr(estimates[name][0], measured) * unit) - 1)
        for name in names
    }
    assert statistics.mean(errors.values()) < bound, errors
    assert max(errors.values()) < 4 * bound, errors


def test_intervals_hold_85_percent_of_the_measured_times(estimates):
    outside = [
        name
        for name, (row, each) in estimates.items()
        if not each.low_s <= row.measured_ms / 1e3 <= each.high_s
    ]
    assert len(outside) <= 0.15 * len(estimates), outside
