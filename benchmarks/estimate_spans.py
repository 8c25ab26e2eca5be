"""Saving validation errors as the spans that estimates' intervals are made from."""

import json
from pathlib import Path

import numpy

from torchgauge import estimates


def save_span(name, ratios):
    """`ratios` are measured over estimated times; the span holds nine in ten of them, and always 1."""
    path = Path(estimates.__file__).parent / "data" / "errors.json"
    low, high = numpy.percentile(ratios, [5, 95])
    spans = json.loads(path.read_text()) | {name: [round(min(low, 1.0), 3), round(max(high, 1.0), 3)]}
    path.write_text(json.dumps(spans) + "\n")
