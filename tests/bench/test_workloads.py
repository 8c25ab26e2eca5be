import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchgauge as tg
from torchgauge.cli.options import parse_settings
from torchgauge.workloads.bundles import bundle
from torchgauge.workloads.grids import labels_of
from torchgauge.workloads.sources import resolve


def labels(grid):
    return [labels_of(each) for each in grid]


@tg.workload(
    compare={"mode": [tg.eager, tg.compile(mode="max-autotune", dynamic=False)]},
    sweep={"batch": [1, 8], "dtype": [torch.float32], "shape": {"small": (2, 3), "large": (8, 9)}},
    presets={"full": {"batch": [512], "shape": ["large"]}},
)
def crossed(mode, batch, dtype, shape, device):
    return batch


@tg.workload(sweep=[{"n": 1, "m": 10}, {"n": 2, "m": 10}, {"n": 2, "m": 20}], presets={"full": {"m": [99]}})
def irregular(n, m): ...


def test_labels_and_crossing():
    compare, sweep = crossed.grids()
    assert labels(compare) == [{"mode": "eager"}, {"mode": "compile(mode=max-autotune, dynamic=False)"}]
    assert labels(sweep)[:2] == [{"batch": 1, "dtype": "float32", "shape": s} for s in ("small", "large")]
    assert sweep.count() == 4


def test_a_workload_stays_callable():
    assert crossed(None, 5, None, None, None) == 5
    assert tg.workload(lambda: 0)() == 0


def test_set_takes_new_scalars_and_selects_other_values_by_label():
    compare, sweep = crossed.grids(None, {"batch": [3], "shape": ["large"], "mode": ["eager"]})
    (point,), (variant,) = labels(sweep), labels(compare)
    expected = {"mode": tg.eager, "batch": 3, "dtype": torch.float32, "shape": (8, 9)}
    assert crossed.arguments(None, point, variant) == expected


def test_presets():
    (point,) = labels(crossed.grids("full")[1])
    assert crossed.arguments("full", point, {}) == {"batch": 512, "dtype": torch.float32, "shape": (8, 9)}
    assert labels(irregular.grids("full")[1]) == [{"n": 1, "m": 99}, {"n": 2, "m": 99}]


@pytest.mark.parametrize(
    "grid", [{"mode": [tg.eager, tg.compile]}, [{"mode": tg.eager}, {"mode": tg.compile}]]
)
@pytest.mark.parametrize("values", [["compile"], "compile", [tg.compile]])
def test_a_preset_selects_by_label(grid, values):
    workload = tg.workload(compare=grid, presets={"one": {"mode": values}})(lambda mode: mode)
    (variant,) = labels(workload.grids("one")[0])
    assert workload.arguments("one", {}, variant) == {"mode": tg.compile}


def test_set_finds_a_label_however_its_number_is_spelled():
    workload = tg.workload(sweep={"rate": {"1e-3": abs, "1.10": min}, "n": [1000, 1]})(lambda rate, n: n)
    chosen = labels(workload.grids(None, parse_settings(("rate=1e-3,1.10", "n=1e3")))[1])
    assert repr(chosen) == repr([{"rate": "1e-3", "n": 1000}, {"rate": "1.10", "n": 1000}])


def test_an_irregular_grid_is_filtered():
    assert labels(irregular.grids(None, {"n": [2]})[1]) == [{"n": 2, "m": 10}, {"n": 2, "m": 20}]


@pytest.mark.parametrize(
    ("workload", "select", "message"),
    [
        (crossed, {"mode": ["eagre"]}, "did you mean eager"),
        (crossed, {"batch": ["many"]}, "takes numbers"),
        (crossed, {"batch": [1, 1]}, "two values labelled 1"),
        (irregular, {"n": [3]}, "choose from 1, 2"),
    ],
)
def test_bad_selections(workload, select, message):
    with pytest.raises(tg.InputError, match=message):
        workload.grids(None, select)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"sweep": {"a": [1], "b": [1]}}, "'b' is not a parameter"),
        ({}, "'a' of .* has no value"),
        ({"sweep": {"a": []}}, "no values"),
        ({"sweep": {"a": "abc"}}, "needs a list"),
        ({"sweep": {"a": [1]}, "compare": {"a": [2]}}, "in both"),
        ({"compare": {"a": [lambda: 1, lambda: 2]}}, "name them with a dict"),
        ({"sweep": [{"a": 1}, {"a": 1}]}, "twice"),
        ({"sweep": [{"a": 1}, {}]}, "has no value"),
        ({"sweep": {"a": [1]}, "presets": {"full": {"c": [1]}}}, "preset 'full'"),
    ],
)
def test_bad_axes_are_refused_when_decorating(axes, message):
    with pytest.raises(tg.InputError, match=message):
        tg.workload(**axes)(lambda a: a)


def test_set_reads_json_scalars_and_else_text():
    given = ("a=1, 2.5,true,null,False", 'b=timm:resnet18,"8",NaN', "c=f(x=1, y=2),g", "a=7")
    assert parse_settings(given) == {
        "a": [1, 2.5, True, None, False, 7],
        "b": ["timm:resnet18", "8", "NaN"],
        "c": ["f(x=1, y=2)", "g"],
    }


@given(st.lists(st.integers() | st.booleans() | st.text(max_size=4), min_size=1, max_size=5, unique_by=repr))
def test_a_label_leads_back_to_its_value(values):
    workload = tg.workload(sweep={"a": values})(lambda a: a)
    found = [workload.arguments(None, point, {})["a"] for point in labels(workload.grids()[1])]
    assert list(map(repr, found)) == list(map(repr, values))


def test_a_bundle_holds_the_neighbours_that_are_imported(tmp_path):
    files = {
        "main.py": "import os, near\ndef setup():\n    from parts.deep import thing",
        "near.py": "import farther",
        "farther.py": "",
        "parts/__init__.py": "",
        "parts/deep.py": "from . import sibling",
        "parts/sibling.py": "",
    }
    for name, text in (files | {"unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    source = resolve(tmp_path / "main.py")
    before = bundle(source, source.path)
    assert set(before.files) == set(files)
    (tmp_path / "parts/sibling.py").write_text("changed = True")
    assert bundle(source, source.path).digest() != before.digest()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "w.py").write_bytes("name = 'é'\r\n".encode(encoding))
    assert resolve(tmp_path / "w.py").text.strip() == "name = 'é'"


def test_a_local_workload_cannot_be_sent_to_workers():
    with pytest.raises(tg.InputError, match="top level"):
        resolve(tg.workload(lambda: None))
