"""Time and bytes go to what caused them, and not to the call around it or to the profiler."""

import inspect
import json

import pytest
import torch
from torch.nn import functional

import torchgauge as tg
from torchgauge.explain.explaining import explain
from torchgauge.explain.grouping import Grouping
from torchgauge.explain.roles import Role
from torchgauge.explain.runs import Pair
from torchgauge.operators.classes import Class


def test_bytes_go_to_the_operator_that_asked_for_them(profile_loop):
    layer, x = torch.nn.Linear(64, 32), torch.ones(16, 64)
    result = profile_loop(lambda: (layer(x), x @ x.T, torch.empty(5)), memory=True)
    allocated = {each.name: each.allocated_bytes for each in result.operators if each.allocated_bytes}
    assert allocated == {"aten::addmm": 16 * 32 * 4, "aten::mm": 16 * 16 * 4, "aten::empty": 20}


def test_the_python_exporters_peak(tmp_path):
    with torch.profiler.profile(profile_memory=True) as capture:
        torch.empty(2**28, dtype=torch.uint8)
        torch.ones(1024)
    if "use_python_export" not in inspect.signature(capture.export_chrome_trace).parameters:
        pytest.skip("this torch has no Python exporter")
    capture.export_chrome_trace(str(tmp_path / "t.json"), use_python_export=True)
    curve = tg.trace(tmp_path / "t.json").results[0].memory[0]
    assert curve.peak_bytes - curve.allocated_bytes[-1] == 2**28


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_copies_and_loops_inside_one_call_are_not_its_work(profile_loop, side_of, tmp_path):
    dense = torch.ones(24, 2, 4, 4)
    sides = []
    for name, q in (("dense", dense), ("nested", torch.nested.nested_tensor(list(dense)))):
        profile_loop(lambda q=q: functional.scaled_dot_product_attention(q, q, q), trace=tmp_path / name)
        sides.append(side_of(name, tmp_path / name))
    pair = Pair(*sides)
    copies = {entry.name for entry in pair.of_role(Role.OPERATOR) if entry.op_class == Class.COPY}
    assert copies >= {"aten::to_padded_tensor", "aten::masked_select"}
    assert "copies" in {group.kind for group in Grouping(pair).groups}
    assert "aten::unbind" in {entry.name for entry in pair.of_role(Role.VIEW)}


def test_a_little_more_work_does_not_explain_much_more_time(side_of, tmp_path):
    def side(rows, us):
        args = {"Input Dims": [[rows, 64], [64, 64]], "Input type": ["float", "float"]}
        event = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 1, "dur": us, "args": args}
        (tmp_path / "t.json").write_text(json.dumps([event]))
        return side_of("a", tmp_path / "t.json")

    assert explain(side(100, 100), side(114, 1200)).causes[0].name == "slower matmuls (aten::mm)"
    assert explain(side(100, 100), side(114, 120)).causes[0].name == "larger matmuls (aten::mm)"


@pytest.fixture
def on_device(side_of, tmp_path):
    """Two products of 100 µs. Between them an operator may wait for the first, and Python may run."""

    def make(name, reader=None, python_us=0):
        events = []

        def add(category, label, start, length, **args):
            place = {"pid": 1, "tid": 7 if "device" in args else 1, "ts": start, "dur": length}
            events.append({"ph": "X", "cat": category, "name": label, **place, "args": args})

        def product(at, runs):
            add("cpu_op", "aten::mm", at, 10)
            add("cuda_runtime", "cudaLaunchKernel", at + 1, 5, correlation=at)
            add("kernel", "sgemm", runs, 100, correlation=at, device=0)

        second = (1140 if reader else 1020) + python_us
        add("user_annotation", "ProfilerStep#0", 1000, second - 990)
        product(1000, 1010)
        if reader:
            add("cpu_op", reader, 1015, 120)
            add("cuda_runtime", "cudaMemcpyAsync", 1016, 5, correlation=1)
            add("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 1110, 2, correlation=1, device=0)
            add("cuda_runtime", "cudaStreamSynchronize", 1022, 100)
        product(second, max(second + 10, 1110))
        (tmp_path / name).write_text(json.dumps(events))
        return side_of(name, tmp_path / name)

    return make


@pytest.mark.parametrize(
    ("reader", "us"), [("aten::item", 40), ("aten::nonzero", 38), ("aten::_to_copy", 38)]
)
def test_a_wait_for_the_device_is_synchronisation(on_device, tmp_path, reader, us):
    clean, waiting = on_device("clean"), on_device("waiting", reader)
    for sides, sign, less in (((clean, waiting), 1, ""), ((waiting, clean), -1, "less ")):
        cause = explain(*sides).causes[0]
        assert cause.name == f"{less}host-device synchronisation ({reader})"
        assert (cause.kind, cause.delta_us) == ("synchronisation", pytest.approx(sign * us))
        by_diff = tg.diff(*(tmp_path / side.name for side in sides)).explanation.causes[0]
        assert (by_diff.kind, by_diff.name, by_diff.delta_us) == (cause.kind, cause.name, cause.delta_us)


def test_a_wait_is_not_blamed_for_slow_python(on_device):
    causes = explain(on_device("clean"), on_device("slow", "aten::item", 5000)).causes
    assert causes[0].kind == "idle" and causes[0].delta_us > 4800


@pytest.mark.parametrize(
    ("name", "kind"),
    [("copies", "copies"), ("sync", "synchronisation"), ("unfused", "fusion"), ("upload", "copies")],
)
def test_causes_planted_on_an_h100(public_data, side_of, name, kind):
    clean, planted = (
        public_data("gpu_runs") / "traces" / f"planted_{each}.json.gz" for each in ("clean", name)
    )
    explanation = explain(side_of("clean", clean), side_of(name, planted))
    first = explanation.causes[0]
    assert first.kind == kind and first.delta_us == pytest.approx(explanation.delta_us, rel=0.2)
    by_diff = tg.diff(clean, planted).explanation
    assert (by_diff.causes[0].kind, by_diff.causes[0].name) == (kind, first.name)
    assert by_diff.causes[0].delta_us == pytest.approx(by_diff.delta_us, rel=0.2)
    assert (".item()" in by_diff.summary) == (".item()" in explanation.summary) == (name == "sync")
    assert not any("cudaDeviceSynchronize" in each.message for each in tg.trace(planted).results[0].findings)
