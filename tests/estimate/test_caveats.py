"""Findings about an estimate, each beside a like case that does not have it."""

import pytest
import torch
from msgspec.structs import replace

import torchgauge as tg
from torchgauge.estimates import devices
from torchgauge.estimates.memory import capacity_bytes
from torchgauge.estimates.operator_times import OperatorTimes
from torchgauge.estimates.replay import time_calls
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate
from torchgauge.records.oplog import Allocation, Call, Event, ModuleOrder, OpLog, TensorSpec
from torchgauge.workers.machine import environment

A100 = devices.find("a100-sxm-80")
MEASURED = replace(A100, measured=["matmul.fp32"])


def product(size=8192, **options):
    matrix = TensorSpec((size, size), "float32")
    return Call("aten::mm", (matrix, matrix), (matrix,), **options)


def log_of(*calls, held=0):
    events = [Event(at, "", "forward") for at in range(len(calls))]
    return OpLog("gpu", list(calls), events, [Allocation(held, "activations", 0, 1)], ModuleOrder())


def findings(log, device=MEASURED):
    blank = Estimate(workload="w", point={}, variant={}, device="d", status="ok")
    return {each.code: each for each in summarize(PricedStep(log, device), blank).findings}


@pytest.mark.parametrize(("share", "codes"), [(0.85, []), (0.95, ["tight-fit"]), (1.01, ["does-not-fit"])])
def test_a_peak_near_or_past_the_capacity(share, codes):
    assert list(findings(log_of(product(), held=int(share * capacity_bytes(A100))))) == codes


@pytest.mark.parametrize(
    ("size", "code", "words"),
    [
        (9000, "compiling-pays", "pays"),
        (8192, "compiling-gains-little", "little"),
        (7000, "compiling-gains-little", "loses"),
    ],
)
def test_whether_compiling_pays(size, code, words):
    found = findings(replace(log_of(product()), uncompiled=log_of(product(size))))
    assert list(found) == [code] and words in found[code].message


def test_an_operator_without_a_formula_is_named():
    found = findings(log_of(product(), replace(product(), name="mine::unheard_of")))
    assert found["unpriced"].evidence["operators"] == ["mine::unheard_of"]


def test_a_step_of_views_has_nothing_to_price(capture):
    assert "no-operators" in findings(capture(lambda: torch.ones(9, 9).t))
    assert "no-operators" not in findings(capture(lambda: torch.ones(9, 9).sin))


def test_much_work_left_on_the_host():
    assert findings(log_of(product(), product(place="host")))["work-on-host"].evidence["share"] > 0.9
    assert "work-on-host" not in findings(log_of(product(), product(64, place="host")))


def test_a_gpu_that_nobody_measured():
    unmeasured = findings(log_of(product()), replace(A100, measured=[]))
    assert unmeasured["little-evidence"].evidence["share"] == pytest.approx(1)
    assert "little-evidence" not in findings(log_of(product()))


def test_a_question_about_the_gpu_is_noted(capture):
    def setup():
        x = torch.ones(9, device="cuda")
        return x.sin if torch.cuda.get_device_capability() >= (8, 0) else x.cos

    (finding,) = capture(setup).findings
    assert finding.code == "asked-about-gpu" and A100.name in finding.message


@pytest.mark.parametrize(
    ("second", "on", "codes"), [(0, "t4", []), (1, "t4", ["several-gpus"]), (0, "cpu", ["cuda-on-cpu"])]
)
def test_devices_that_the_target_lacks(capture, second, on, codes):
    def setup():
        x, y = torch.ones(9, device="cuda:0"), torch.ones(9, device=f"cuda:{second}")
        return lambda: (x.sin(), y.cos())

    assert [each.code for each in capture(setup, on).findings] == codes


def test_an_operator_that_cannot_run_alone_is_left_to_the_model(toy_cpu, home):
    log = log_of(product(8), replace(product(8), name="mine::unheard_of"))
    times = OperatorTimes(environment("cpu"), toy_cpu)
    measured, (finding,) = times.measure(log, lambda calls: time_calls(calls, "cpu"))
    assert (list(measured), finding.code, finding.evidence) == (
        [0],
        "not-timed",
        {"operator": "mine::unheard_of"},
    )


def test_a_search_that_ends_at_an_error_says_so(write_workload):
    source = """
        @tg.workload(sweep={"size": [2]})
        def work(size):
            assert size <= 3, "too long for the table"
            return torch.ones(size, 999).sin
    """
    (result,) = tg.estimate(write_workload(source), device="t4", fit="size").results
    assert (result.fit.largest, result.findings[0].code) == (3, "fit-cut-short")
    assert "too long for the table" in result.findings[0].message
