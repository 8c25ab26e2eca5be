"""Logs of the steps that were measured on an H100, against the operators recorded there."""

import os
from pathlib import Path

import pytest

RECORDED = Path(os.environ.get("TORCHGAUGE_DATA", ""), "gpu_runs", "operators.jsonl.gz")


@pytest.mark.skipif(not RECORDED.exists(), reason="needs gpu_runs under TORCHGAUGE_DATA")
@pytest.mark.parametrize(
    "name",
    [
        "encoder.infer.64.256.tf32.eager",
        "encoder.train.16.256.tf32.sgd.eager",
        "lstm.train.128.128.tf32.adamw.eager",
        "t5-small.train.32.256.amp_bf16.adamw.eager",
        "unet.train.32.128.amp_bf16.nhwc.adamw.eager",
    ],
)
def test_the_log_has_the_kernels_that_the_gpu_ran(monkeypatch, name):
    if name.startswith("t5"):
        pytest.importorskip("transformers", minversion="5.17")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.delenv("TORCHGAUGE_LOGS", raising=False)
    import h100_operators

    lacking, extra = h100_operators.compare(*h100_operators.rows(name))
    assert lacking.total() < 0.01 and extra.total() < 0.01
