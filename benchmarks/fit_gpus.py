"""Fit the built-in GPUs' coefficients to the public measurements, and write `estimates/data/gpus.json`.

Coefficients belong to classes of operator and to devices. No model's name reaches the fit.
"""

import argparse
from collections import Counter
from pathlib import Path

import msgspec
from estimate_published import runs
from fit_tables import TABLES, gpus, operator_observations
from msgspec.structs import replace

from torchgauge import estimates
from torchgauge.estimates.fitting import Observation, fit_overlapped
from torchgauge.estimates.terms import prefixes
from torchgauge.estimates.timing import terms_of
from torchgauge.operators.formulas import by_bytes, work_of

# What we expect before any measurement, by longest prefix: slowdowns against the nominal rate, instruction
# slots per element for `issue`, and microseconds for `fixed` and `clock`.
PRIORS = {
    "tensor": 1.25, "fp32": 1.25, "memory": 1.2, "issue": 40, "fixed": 1.5,
    "clock": 1, "clock.eager": 20, "clock.cudnn": 10,
    "tensor.matmul.tiles": 1, "tensor.conv": 1.3, "tensor.conv.grouped": 2, "tensor.conv.stem": 1.6,
    "tensor.attention": 1.3, "tensor.attention.efficient": 2.2, "tensor.attention.tiles": 1,
    "fp32.matmul.tiles": 0.4, "fp32.matmul.batched.tiles": 0.4, "fp32.conv.tiles": 0.4, "fp32.conv.3x3": 0.8,
    "fp32.attention": 1.8, "fp32.attention.tiles": 1,
    "memory.cached": 0.55, "memory.transposed": 1.6, "memory.softmax.long": 1.5, "memory.softmax.strided": 2,
    "memory.norm.layer": 1.4, "memory.norm.layer_backward": 2, "memory.norm.batch": 1.8,
    "memory.norm.batch_backward": 2, "memory.norm.group": 1.8, "memory.norm.group_backward": 2,
    "memory.relayout": 2, "memory.relayout.point": 1, "memory.conv.padding": 0.7, "memory.index": 1.6,
    "memory.sort": 4, "memory.resample": 1.5,
    "issue.stream": 12, "issue.cast": 30, "issue.strided": 70, "issue.transposed": 110, "issue.join": 70,
    "issue.random": 70, "issue.reduction": 20, "issue.index": 100, "issue.sort": 150, "issue.resample": 80,
    "issue.pool": 50, "issue.pool.max_backward": 250, "issue.pool.average_backward": 200,
    "issue.norm.rows": 8000, "issue.softmax.strided": 100, "issue.attention.scores": 10,
    "issue.depthwise": 10, "issue.depthwise.nchw.outputs": 100, "issue.depthwise.nhwc.outputs": 40,
    "issue.matmul.unaligned": 1,
}  # fmt: skip
# Host costs in seconds. No public table has them: they are round figures for eager PyTorch on a server CPU.
HOST = {
    "host.view": 1.5e-6, "host.module": 3e-6, "host.node": 3e-6, "host.operator": 9e-6, "host.matmul": 18e-6,
    "host.convolution": 28e-6, "host.attention": 30e-6, "host.recurrent": 100e-6, "host.norm": 18e-6,
    "host.launch": 4e-6, "host.tensor": 0.7e-6, "host.wait": 10e-6, "host.transfer": 1 / 12e9,
}  # fmt: skip
# How freely each resource's coefficients may leave their priors.
SPREADS = {"tensor": 1.8, "fp32": 1.6, "memory": 1.6, "issue": 0.8, "fixed": 0.4, "clock": 4}
# Cards of 70 to 75 W, which throttle under sustained load.
LOW_POWER = ("p4", "t4", "l4")
WHOLE_MODELS = {
    "e2e_transformers": ("fp32 transformer", "matmul.fp32 streaming model.fp32"),
    "e2e_timm": ("fp16 vision model", "matmul.half convolution.half attention.half streaming model.half"),
}


def prior(_device, term):
    return next(PRIORS[prefix] for prefix in prefixes(term) if prefix in PRIORS)


def floor(term):
    """No kernel beats the memory bus by much, and only boost clocks and Winograd beat the FLOP rate."""
    partial = term.endswith((".tiles", ".cached", ".padding")) or ".relayout.point" in term
    if partial or not term.startswith(("memory", "tensor", "fp32")):
        return 0.0
    return 0.3 if term.startswith("fp32.conv") else 0.75 if ".conv" in term else 0.9


def family(device):
    """GPUs that behave alike: one architecture, and one of the classes of chip that it was made in."""
    if device.key in LOW_POWER:
        return "low power"
    return device.architecture, device.key.startswith("a100")


def effects_among(devices):
    """A term shares an effect with each of its prefixes, for all GPUs, for its family and for its GPU."""

    def effects(key, term):
        device = devices.get(key)
        if device and term.startswith(("tensor", "fp32")):
            # A power limit that slows one kind of arithmetic slows the other.
            yield ("arithmetic", family(device)), 0.25
            yield ("arithmetic", key), 0.25
        for prefix in prefixes(term):
            whole = "." not in prefix
            scale = SPREADS[term.partition(".")[0]]
            yield prefix, scale * (0.15 if whole else 0.3)
            if device:
                yield (prefix, family(device)), scale * 0.12
                yield (prefix, device.architecture.startswith("cdna")), scale * 0.08
                yield (prefix, key), scale * (0.1 if whole else 0.06)

    return effects


def model_observation(row, log, devices):
    device, counts = devices[row["gpu"]], Counter(event.call for event in log.events)
    calls = [(log.calls[at], count) for at, count in counts.items() if log.calls[at].place == "device"]
    parts = [(terms_of(work_of(call) or by_bytes(call), device, call.tf32), count) for call, count in calls]
    return Observation(
        row["gpu"], [part for part in parts if part[0].serial], float(row["measured_ms"]) / 1e3, 2.0
    )


class Fit:
    def __init__(self, reuse=False):
        self.devices = gpus()
        self.operators = operator_observations(self.devices)
        self.runs = runs(self.devices["a100-sxm-80"], reuse)
        self.models = [model_observation(row, log, self.devices) for row, log in self.runs]
        seen = (
            terms for each in self.models + [each for _, each in self.operators] for terms, _ in each.parts
        )
        names = {name for terms in seen for name in (*terms.compute, *terms.memory, *terms.serial)} | set(
            PRIORS
        )
        self.terms = sorted(
            {each for name in names for each in prefixes(name) if not name.startswith("clock")}
        )

    def coefficients(self, keep_run=lambda row: True, keep_gpu=lambda key: True):
        """Each GPU's coefficients, and under `typical` those of an unknown one, from the rows kept."""
        chosen = [each for _, each in self.operators]
        chosen += [each for each, (row, _) in zip(self.models, self.runs, strict=True) if keep_run(row)]
        fitted = fit_overlapped(
            [each for each in chosen if keep_gpu(each.device)], prior, effects_among(self.devices), floor
        )
        return {
            key: {term: float(f"{fitted(key, term):.3g}") for term in self.terms} | HOST
            for key in (*self.devices, "typical")
        }

    def with_evidence(self, device):
        tables = [
            TABLES[name]
            for name in dict.fromkeys(name for name, each in self.operators if each.device == device.key)
        ]
        counts = Counter(row["set"] for row, _ in self.runs if row["gpu"] == device.key)
        evidence = [
            f"{count} {WHOLE_MODELS[name][0]} run{'s' * (count > 1)}" for name, count in counts.items()
        ]
        if tables:
            evidence.append("operators: " + ", ".join(words for *_, words in tables))
        covered = " ".join([each[3] for each in tables] + [WHOLE_MODELS[name][1] for name in counts])
        evidence = evidence or ["none: efficiencies follow related GPUs"]
        return replace(device, evidence=evidence, measured=sorted(set(covered.split())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--reuse", action="store_true", help="keep cached captures even if the code has changed"
    )
    fit = Fit(parser.parse_args().reuse)
    found = fit.coefficients()
    devices = [replace(fit.with_evidence(each), coefficients=found[key]) for key, each in fit.devices.items()]
    lines = b",\n".join(map(msgspec.json.encode, devices))
    path = Path(estimates.__file__).parent / "data" / "gpus.json"
    path.write_bytes(
        b'{"typical":%s,\n"devices":[\n%s\n]}\n' % (msgspec.json.encode(found["typical"]), lines)
    )
    print(f"{len(devices)} GPUs, from {len(fit.operators):,} operator times and {len(fit.runs)} whole runs")


if __name__ == "__main__":
    main()
