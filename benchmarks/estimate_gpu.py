"""Errors of the GPU cost model on published whole-model runs, beside a roofline and NeuSight.

Every figure is out of sample: the coefficients that price a run were fitted without its model, without any
whole run on its GPU, or without any measurement of its GPU.
"""

import statistics

from estimate_spans import save_span
from fit_gpus import Fit, options_parser
from fit_hosts import HOST
from msgspec.structs import replace

from torchgauge.estimates.steps import PricedStep, works_of
from torchgauge.estimates.timing import limits

FOLDS = 6
GROUPS = {
    "transformers": lambda row: row["set"] == "e2e_transformers",
    "timm inference": lambda row: row["set"] == "e2e_timm" and row["mode"] == "infer",
    "timm training": lambda row: row["set"] == "e2e_timm" and row["mode"] == "train",
}


def predict(fit, coefficients, chosen):
    return {
        at: PricedStep(log, replace(fit.devices[row["gpu"]], coefficients=coefficients(row["gpu"])))
        .timeline()
        .total_s
        for at, (row, log) in enumerate(fit.runs)
        if chosen(row)
    }


def by_model(fit):
    """Models are dealt into folds in alphabetical order, so the three transformers fall in different ones."""
    folds = {name: at % FOLDS for at, name in enumerate(sorted({row["model"] for row, _ in fit.runs}))}
    predicted = {}
    for fold in range(FOLDS):
        found = fit.fitted(lambda model, fold=fold: folds.get(model) != fold)
        predicted |= predict(fit, found, lambda row, fold=fold: folds[row["model"]] == fold)
    return predicted


def by_gpu(fit, keep_operators):
    predicted = {}
    for gpu in sorted({row["gpu"] for row, _ in fit.runs}):
        if keep_operators and not any(each.device == gpu for _, each in fit.operators):
            continue
        found = fit.fitted(keep_gpu=lambda key, whole, gpu=gpu: key != gpu or (keep_operators and not whole))
        predicted |= predict(fit, found, lambda row, gpu=gpu: row["gpu"] == gpu)
    return predicted


def roofline(fit):
    predicted = {}
    for at, (row, log) in enumerate(fit.runs):
        device = replace(fit.devices[row["gpu"]], coefficients=dict.fromkeys(HOST, 0.0))
        floors = [
            limits(work, device, call.tf32).seconds
            for call, work in zip(log.calls, works_of(log), strict=True)
        ]
        predicted[at] = sum(floors[event.call] for event in log.events)
    return predicted


def stored(fit, column):
    return {at: float(row[column]) / 1e3 for at, (row, _) in enumerate(fit.runs) if row.get(column)}


def show(fit, title, predicted):
    cells = []
    for belongs in GROUPS.values():
        rows = [(fit.runs[at][0], seconds) for at, seconds in predicted.items() if belongs(fit.runs[at][0])]
        errors = [abs(seconds * 1e3 / float(row["measured_ms"]) - 1) for row, seconds in rows]
        cells.append(f"{statistics.mean(errors):.1%} ({len(errors)})" if errors else "")
    print(f"{title:<44}" + "".join(f"{cell:>17}" for cell in cells), flush=True)


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--save", action="store_true", help="make these errors the intervals of estimates")
    parser.add_argument(
        "--only", choices=["gpu.models", "gpu.operators", "gpu.none"], help="run one experiment"
    )
    options = parser.parse_args()
    fit = Fit(options.reuse)
    print(f"{'Mean absolute error (rows)':<44}" + "".join(f"{name:>17}" for name in GROUPS))
    experiments = {
        "gpu.models": ("torchgauge, model held out", lambda: by_model(fit)),
        "gpu.operators": ("torchgauge, the GPU's whole runs held out", lambda: by_gpu(fit, True)),
        "gpu.none": ("torchgauge, the GPU held out", lambda: by_gpu(fit, False)),
    }
    for tier, (title, run) in experiments.items():
        if options.only in (None, tier):
            predicted = run()
            show(fit, title, predicted)
            # Each GeForce card has two close relatives here, which most unmeasured GPUs lack. So that span
            # stays as it was found with the cards in separate families.
            if options.save and tier != "gpu.none":
                save_span(
                    tier,
                    [float(fit.runs[at][0]["measured_ms"]) / 1e3 / each for at, each in predicted.items()],
                )
    show(fit, "NeuSight's stored predictions", stored(fit, "pred_neusight_ms"))
    show(fit, "plain roofline of our operator logs", roofline(fit))
    show(fit, "NeuSight's stored roofline", stored(fit, "pred_roofline_ms"))


if __name__ == "__main__":
    main()
