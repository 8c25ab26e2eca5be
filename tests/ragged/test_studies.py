"""Every variant of the five studies gives the baseline's answer, or says why not."""

import importlib
import itertools
import json

import pytest
import torch

import torchgauge as tg
from torchgauge.ragged import layouts
from torchgauge.ragged.arguments import leaves
from torchgauge.studies import _ragged, nested_compile, ragged_layers, ragged_ops

SIZE = {"size": ragged_ops.Size(5, 2, 9, 8)}
IMAGES = {"batch": 3, "channels": 4, "height": 12, "width": 12, "seed": 0}
IMAGES |= {"height_deviation": 3, "width_deviation": 3}
STRIPS = {"batch": 2, "shortest": 8, "tallest": 40, "width": 16}
CASES = [
    *(("ragged_ops", name, SIZE) for name in ("construct", "from_packed", "unbind", "scripted")),
    ("ragged_ops", "unbind_two_levels", {"groups": 2, **SIZE}),
    *(
        ("ragged_ops", "compute", {"op": op, **SIZE})
        for op in ("cos_", "product", "matmul", "linear", "embedding")
    ),
    *(
        ("ragged_attention", name, {"backward": backward, "batch": 3, **size})
        for name, size in (("detr", {"side": 4, "deviation": 1}), ("encoder", {"width": 8}))
        for backward in (False, True)
    ),
    ("ragged_attention", "conversion", {"batch": 3, "width": 8}),
    *(
        ("ragged_layers", "layers", {"layer": layer, **IMAGES})
        for layer in (*ragged_layers.LAYERS, "cross_entropy")
        if layer != "dropout"
    ),
    ("ragged_layers", "conversion", IMAGES),
    ("ragged_backbone", "backbone", {"backward": True, **STRIPS}),
    ("ragged_backbone", "conversion", STRIPS),
]


@pytest.fixture(autouse=True)
def in_single_precision():
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(torch.float64)


def outcome(workload, layout, **point):
    """The step, and its result as one vector."""
    torch.manual_seed(0)
    step = workload(layout=layout, device=torch.device("cpu"), **point)
    return step, torch.cat([part.detach().flatten() for part in leaves(step.result(step.run()))])


@pytest.mark.parametrize(("study", "name", "point"), CASES, ids=lambda value: str(value)[:24])
def test_a_variant_agrees_with_the_loop_unless_it_declares_otherwise(study, name, point):
    if name == "backbone":
        pytest.importorskip("torchvision")
    workload = getattr(importlib.import_module(f"torchgauge.studies.{study}"), name)
    _, expected = outcome(workload, layouts.loop, **point)
    variants = _ragged.WITH_UNMASKED if name in ("detr", "encoder", "layers", "backbone") else layouts.ALL
    for layout in itertools.islice(variants.values(), 1, None):
        try:
            step, actual = outcome(workload, layout, **point)
        except tg.Skip as reason:
            assert layout is not layouts.ragged and str(reason)
            continue
        agrees = torch.allclose(
            actual, expected, rtol=step.rtol or 1e-4, atol=1e-4 * expected.abs().mean() + 1e-5
        )
        assert agrees == (step.differs is None), layout
        assert step.items > 0 and 0 < step.notes["padding"] < 1


def traced(function):
    """As the study compiles, short of generating code."""
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("layout", "mode"),
    [
        (layouts.jagged, tg.eager),
        (layouts.jagged, traced),
        (layouts.strided, tg.eager),
        (layouts.ragged, tg.eager),
        (layouts.ragged, traced),
    ],
)
def test_nested_compile_takes_the_same_gradients_in_every_layout(layout, mode):
    _, expected = outcome(nested_compile.nested_compile, layouts.packed, mode=tg.eager, units=1, width=16)
    _, actual = outcome(nested_compile.nested_compile, layout, mode=mode, units=1, width=16)
    torch.testing.assert_close(actual, expected)


def test_every_call_of_new_lengths_gets_other_lengths():
    step = nested_compile.new_lengths(layouts.ragged, tg.eager, 1, 8, torch.device("cpu"))
    seen = set()
    for _ in range(3):
        seen.add(tuple(map(len, step.result(step.run())[0])))
        step.reset()
    assert len(seen) == 3


def test_bench_shows_wrong_padding_as_a_finding(cli):
    chosen = ["layer=max_pool", "layout=loop,unmasked,packed,ragged", "channels=2", "batch=3"]
    options = [part for choice in chosen for part in ("--set", choice)]
    quick = ["--threads", 1, "--rounds", 2, "--budget", 0.05, "--max-warmup", 0.1]
    done = cli("bench", f"{ragged_layers.__file__}::layers", *options, *quick, "--json", "-")
    assert done.returncode == 0, done.stderr
    results = {result["variant"]["layout"]: result for result in json.loads(done.stdout)["results"]}
    statuses = {layout: result["status"] for layout, result in results.items()}
    assert statuses == {"loop": "ok", "unmasked": "ok", "packed": "skipped", "ragged": "ok"}
    assert "differs" in [finding["code"] for finding in results["unmasked"]["findings"]]
    assert "differs" not in [finding["code"] for finding in results["ragged"]["findings"]]
