"""Fit the built-in GPUs' coefficients to all the measurements, and write `estimates/data/gpus.json`.

Coefficients belong to classes of operator and to devices. No model's name reaches the fit.
"""

import argparse
import functools
from collections import Counter
from pathlib import Path

import fit_recorded
import h100_runs
import msgspec
from estimate_published import runs
from fit_hosts import HOST, HostFit
from fit_tables import TABLES, gpus, operator_observations
from msgspec.structs import replace

from torchgauge import estimates
from torchgauge.estimates.fitting import Observation, OverlappedFit
from torchgauge.estimates.steps import works_of
from torchgauge.estimates.terms import prefixes
from torchgauge.estimates.timing import terms_of

# What we expect before any measurement, by longest prefix: slowdowns against the nominal rate, instruction
# slots per element for `issue`, and microseconds for `fixed`, `gap` and `clock`.
PRIORS = {
    "tensor": 1.25, "fp32": 1.25, "memory": 1.15, "cache": 1, "issue": 60, "fixed": 0.4, "gap": 1.5,
    "clock": 1, "clock.eager": 20, "clock.cudnn": 10,
    "tensor.idle": 1, "fp32.idle": 1, "tensor.turned": 0.6, "tensor.conv": 1.4, "tensor.conv.strided": 1.7,
    "tensor.attention": 1.3, "tensor.attention.efficient": 1.6, "tensor.attention.tiles": 2,
    "tensor.attention.flash.backward": 1.6,
    "tensor.recurrent": 2.5, "tensor.recurrent.inputs": 1.8, "tensor.recurrent.tf32": 3,
    "fp32.conv.3x3": 0.8, "fp32.attention": 1.8,
    "memory.transposed": 1.4, "memory.softmax.long": 1.6, "memory.softmax.strided": 2,
    "memory.norm.layer_backward": 1.9, "memory.norm.batch": 1.8, "memory.norm.batch_backward": 2,
    "memory.norm.group": 1.8, "memory.norm.group_backward": 2, "memory.recurrent": 6,
    "memory.relayout": 2, "memory.relayout.point": 0.4, "memory.relayout.point.odd": 1.2,
    "memory.relayout.padding": 0.7, "memory.relayout.stem": 1, "memory.attention.backward": 1.8,
    "memory.index": 1.4, "memory.sort": 4, "memory.resample": 1.5, "memory.lists": 1.25,
    "memory.generated.reduction": 1.3,
    "issue.stream": 15, "issue.stream.costly": 45, "issue.unrolled": 170, "issue.strided": 170,
    "issue.transposed": 200, "issue.transposed.staged": 400, "issue.transposed.regroup": 400,
    "issue.sectors": 200, "issue.join": 40, "issue.join.strided": 250, "issue.lists": 40,
    "issue.generated": 25, "issue.random": 120, "issue.reduction": 30, "issue.index": 150, "issue.sort": 250,
    "issue.resample": 150, "issue.pool": 80, "issue.pool.max_backward": 400,
    "issue.pool.average_backward": 400,
    "issue.rows": 3000, "issue.rows.norm.layer": 60000, "issue.rows.norm.layer_backward": 60000,
    "issue.rows.reduction.inner": 10000, "issue.rows.reduction.outer": 100, "issue.idle": 150,
    "issue.norm.batch": 200, "issue.norm.batch_backward": 200, "issue.norm.group": 200,
    "issue.softmax": 100, "issue.softmax.strided": 200,
    "issue.attention": 20, "issue.attention.dropout": 50, "issue.attention.scores.efficient.fp32": 200,
    "issue.depthwise": 12, "issue.depthwise.native": 35, "issue.outputs": 80, "issue.outputs.native": 200,
    "issue.conv": 5, "issue.conv.stem": 12, "issue.conv.odd_groups": 20,
    "issue.matmul": 1,
    "fixed.kernel": 1, "fixed.matmul": 1.5, "fixed.conv": 1.5, "fixed.attention": 3, "fixed.depth": 4,
    "fixed.depthwise": 1.5, "fixed.norm": 1.2, "fixed.reduction": 1, "fixed.lists": 4, "fixed.recurrent": 4,
    "fixed.relayout": 1, "fixed.index": 2, "fixed.index.gradient": 4,
}  # fmt: skip
# How freely each resource's coefficients may leave their priors.
SPREADS = {
    "tensor": 1.4,
    "fp32": 1.4,
    "memory": 1.4,
    "cache": 0.8,
    "issue": 1.0,
    "fixed": 1.2,
    "clock": 4,
    "gap": 0,
}
# Cards of 70 to 75 W, which throttle under sustained load.
LOW_POWER = ("p4", "t4", "l4")
# The H100 SXM's chip at its clocks and power, with other memory.
LIKE_H100 = ("h100-sxm", "h200-sxm", "gh200")
WHOLE_MODELS = {
    "e2e_transformers": ("fp32 transformer", "matmul.fp32 streaming model.fp32"),
    "e2e_timm": ("fp16 vision model", "matmul.half convolution.half attention.half streaming model.half"),
}
RECORDED = [
    f"{kind}.{width}"
    for kind in ("matmul", "convolution", "attention", "recurrent")
    for width in ("fp32", "tf32", "half")
]


@functools.cache
def prior(_device, term):
    if term.endswith(".tiles"):
        return 1.0 if term.startswith("tensor") else 0.4
    return next(PRIORS[prefix] for prefix in prefixes(term) if prefix in PRIORS)


@functools.cache
def floor(term):
    """No kernel beats the memory bus by much, and only boost clocks and Winograd beat the FLOP rate."""
    partial = any(part in term for part in (".tiles", ".idle", ".turned", ".relayout"))
    if partial or not term.startswith(("memory", "tensor", "fp32")):
        return 0.0
    return 0.3 if term.startswith("fp32.conv") else 0.75 if ".conv" in term else 0.9


def family(device):
    """GPUs that behave alike: one architecture, and one of the classes of chip that it was made in."""
    if device.key in LOW_POWER:
        return "low power"
    if "tf32" in device.flops_per_s and device.flops_per_s["fp16"] < 2.1 * device.flops_per_s["vector"]:
        # GeForce cards and the A10G have tensor cores at half rate, which the rest of the chip keeps fed.
        return "half rate"
    return device.architecture, device.key.startswith("a100")


def effects_among(devices):
    """A term shares an effect with each of its prefixes, for all GPUs, for its family and for its chip."""

    def effects(key, term):
        device, chip = devices.get(key), LIKE_H100 if key in LIKE_H100 else key
        resource = term.partition(".")[0]
        scale = SPREADS[resource]
        if device and resource in ("tensor", "fp32"):
            # A power limit that slows one kind of arithmetic slows the other.
            yield ("arithmetic", family(device)), 0.25
            yield ("arithmetic", chip), 0.25
        if device and resource == "memory":
            yield ("bus", key), 0.15
        for prefix in prefixes(term):
            whole = "." not in prefix
            yield prefix, scale * (0.15 if whole else 0.25)
            if device:
                yield (prefix, family(device)), scale * 0.14
                yield (prefix, device.architecture.startswith("cdna")), scale * 0.08
                yield (prefix, chip), scale * (0.1 if whole else 0.06)

    return effects


def model_observation(row, log, devices):
    device, works = devices[row["gpu"]], works_of(log)
    parts = [
        (terms_of(works[at], device, log.calls[at].tf32), count)
        for at, count in Counter(event.call for event in log.events).items()
        if log.calls[at].place == "device" and works[at].bytes
    ]
    return Observation(row["gpu"], parts, float(row["measured_ms"]) / 1e3, 2.0)


class Fit:
    """Every measurement. `steps` are the H100's rows with their logs, and `runs` the published ones."""

    def __init__(self, reuse=False, rows=None):
        self.devices = gpus()
        self.operators = operator_observations(self.devices)
        self.recorded = fit_recorded.operator_observations(self.devices)
        self.runs = runs(self.devices["a100-sxm-80"], reuse)
        self.steps = [(row, h100_runs.log_of(row)) for row in rows or h100_runs.rows()]
        # Each observation with its model, if it has one, and whether it is a whole step.
        self._all = [("", False, each) for _, each in self.operators]
        self._all += [(model, False, each) for model, _, each in self.recorded]
        self._all += [
            (row["model"], True, model_observation(row, log, self.devices)) for row, log in self.runs
        ]
        for row, log in self.steps:
            found = fit_recorded.step_observations(
                row, log, h100_runs.operators_of(row), self.devices[row.gpu]
            )
            self._all += [(row.model, True, each) for each in found]
        seen = (terms for *_, each in self._all for terms, _ in each.parts)
        names = {name for terms in seen for name in (*terms.compute, *terms.memory, *terms.serial)} | set(
            PRIORS
        )
        self.terms = sorted(
            {each for name in names for each in prefixes(name) if not name.startswith("clock")}
        )
        self._kernels = OverlappedFit(
            [each for *_, each in self._all], prior, effects_among(self.devices), floor
        )
        rough = {term: prior("", term) for term in self.terms} | HOST
        self.hosts = HostFit(self.steps, replace(self.devices["h100-sxm"], coefficients=rough))

    def fitted(self, keep_model=lambda model: True, keep_gpu=lambda key, whole: True):
        """A function from a GPU's key, or `typical`, to its coefficients, from the measurements kept."""
        kept = [keep_model(model) and keep_gpu(each.device, whole) for model, whole, each in self._all]
        kernels, host = self._kernels.solve(kept), self.hosts.coefficients(keep_model)
        return functools.cache(
            lambda key: {term: float(f"{kernels(key, term):.3g}") for term in self.terms} | host
        )

    def with_evidence(self, device):
        tables = [
            TABLES[name]
            for name in dict.fromkeys(name for name, each in self.operators if each.device == device.key)
        ]
        counts = Counter(row["set"] for row, _ in self.runs if row["gpu"] == device.key)
        evidence = [
            f"{count} {WHOLE_MODELS[name][0]} run{'s' * (count > 1)}" for name, count in counts.items()
        ]
        covered = " ".join([each[3] for each in tables] + [WHOLE_MODELS[name][1] for name in counts]).split()
        if steps := [row for row, _ in self.steps if row.gpu == device.key]:
            models = len({row.model for row in steps})
            evidence.insert(0, f"{len(steps)} steps of {models} models, with each operator")
            covered += [*RECORDED, "streaming", "model.fp32", "model.tf32", "model.half"]
        elif device.key in LIKE_H100:
            evidence.insert(0, "the operators of h100-sxm, which has the same chip")
            covered += [*RECORDED, "streaming"]
        if tables:
            evidence.append("operators: " + ", ".join(words for *_, words in tables))
        evidence = evidence or ["none: efficiencies follow related GPUs"]
        return replace(device, evidence=evidence, measured=sorted(set(covered)))

    def save(self):
        found = self.fitted()
        devices = [
            replace(self.with_evidence(each), coefficients=found(key)) for key, each in self.devices.items()
        ]
        lines = b",\n".join(map(msgspec.json.encode, devices))
        path = Path(estimates.__file__).parent / "data" / "gpus.json"
        path.write_bytes(
            b'{"typical":%s,\n"devices":[\n%s\n]}\n' % (msgspec.json.encode(found("typical")), lines)
        )
        operators, steps = len(self.operators) + len(self.recorded), len(self.runs) + len(self.steps)
        print(f"{len(devices)} GPUs, from {operators:,} operator times and {steps} whole steps")


def options_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--reuse", action="store_true", help="keep cached captures even if the code has changed"
    )
    return parser


if __name__ == "__main__":
    Fit(options_parser(__doc__).parse_args().reuse).save()
