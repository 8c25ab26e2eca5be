"""A GPU's clock and its host's, and what calibration measures of them."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import torchgauge as tg
from torchgauge.estimates import devices
from torchgauge.estimates.calibration_probes import probe_calls
from torchgauge.estimates.device_timing import queued_seconds
from torchgauge.estimates.fitting import Observation, adjusted
from torchgauge.estimates.intervals import interval
from torchgauge.estimates.queueing import QUEUE_DEPTH, LaunchQueue
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.timing import kernel_seconds, seconds_of, terms_of
from torchgauge.operators.formulas import work_of
from torchgauge.records.device import visible_bytes
from torchgauge.records.oplog import Call, Event, ModuleOrder, OpLog, TensorSpec

H100 = devices.find("h100-sxm")
OLD_CALIBRATION = str(Path(__file__).parents[1] / "fixtures" / "h100_calibration.json")


def product(side, dtype="bfloat16"):
    return Call("aten::mm", (TensorSpec((side, side), dtype),) * 2)


def priced(calls, device=H100, **event):
    distinct = list(dict.fromkeys(calls))
    events = [Event(distinct.index(call), "", **{"phase": "forward"} | event) for call in calls]
    return PricedStep(OpLog("gpu", distinct, events, [], ModuleOrder()), device)


@pytest.mark.parametrize("seed", range(20))
def test_steps_in_a_row_take_as_long_as_the_slower_side(seed):
    chance = random.Random(seed)
    events = [(chance.expovariate(1), chance.expovariate(1), 1, False) for _ in range(chance.randint(1, 200))]
    host, device = (sum(event[side] for event in events) for side in (0, 1))
    queue = LaunchQueue()
    assert sum(queue.run(events)) > max(host, device)
    assert sum(queue.run(events)) == pytest.approx(max(host, device))


def test_a_full_queue_stops_the_host_from_hiding_behind_a_long_kernel():
    long, small = (1.0, 1e5, 1, False), (10.0, 1.0, 1, False)
    hidden, exposed = (sum(LaunchQueue().run([long] + [small] * count)) for count in (1000, 5000))
    assert hidden == pytest.approx(1e5 + 1000, rel=1e-3)
    assert exposed == pytest.approx(1e5 + 10 * (5000 - QUEUE_DEPTH), rel=1e-3)


def test_a_slow_host_slows_only_what_waits_for_it():
    slow = devices.with_host_speed(H100, 0.5)
    for side, ratio in ((64, 2), (8192, 1)):
        usual, slowed = (priced([product(side)] * 50, each) for each in (H100, slow))
        assert slowed.timeline().total_s == pytest.approx(ratio * usual.timeline().total_s)
        assert (slowed.device_s, slowed.launches) == (usual.device_s, usual.launches)


def test_the_interval_holds_a_host_half_as_fast_until_the_speed_is_known():
    unknown, known = (priced([product(64)] * 50, each) for each in (H100, devices.with_host_speed(H100, 1)))
    step_s = unknown.timeline().total_s
    assert interval(unknown, step_s)[1] > 2.1 * step_s > 1.4 * interval(known, step_s)[1]


@pytest.mark.parametrize("speed", [0, -1, float("nan"), float("inf"), 1e6])
def test_a_host_speed_out_of_range_is_refused(speed):
    with pytest.raises(tg.InputError, match="host's speed"):
        devices.with_host_speed(H100, speed)


def test_a_graph_takes_about_its_kernels_time_and_checkpointing_costs_the_host():
    calls = [product(256)] * 200
    eager, graph = priced(calls), priced(calls, issued="graph")
    assert graph.timeline().total_s == pytest.approx(graph.device_s) == pytest.approx(eager.device_s)
    recomputed = priced(calls, phase="backward", grad_enabled=True)
    assert recomputed.timeline().total_s > 1.3 * eager.timeline().total_s > 3 * graph.device_s


def test_weighted_events_count_as_often_as_they_run():
    once, often = (priced([product(1024)] * 3, weight=weight) for weight in (1, 100))
    assert (often.device_s, often.launches) == pytest.approx((100 * once.device_s, 100 * once.launches))
    assert often.timeline().total_s == pytest.approx(100 * once.timeline().total_s)


@pytest.mark.parametrize("device", devices.built_in().values(), ids=devices.built_in())
def test_no_gpu_prices_a_call_at_nothing_or_beyond_its_peaks(device, gpu_probes):
    for call in gpu_probes[::23]:
        work = work_of(call)
        seconds = kernel_seconds(work, device, call.tf32)
        assert 1e-6 < seconds < 60, call
        if work.kind == "matmul" and (peak := device.peak_flops_per_s(work.dtype, call.tf32)):
            assert work.flops / seconds < 1.12 * peak, call


def test_an_h200_gains_on_an_h100_only_where_memory_is_the_limit():
    big, h200 = TensorSpec((2**28,), "bfloat16"), devices.find("h200-sxm")
    adding, multiplying = (
        kernel_seconds(work_of(call), H100) / kernel_seconds(work_of(call), h200)
        for call in (Call("aten::add", (big, big)), product(8192))
    )
    assert 1.25 < adding < 1.5 and 0.98 < multiplying < 1.08


@pytest.mark.parametrize(
    ("key", "gib", "ecc"),
    [("t4", 14.56, True), ("l4", 22.03, True), ("l40s", 44.4, True), ("a40", 44.4, True),
     ("h100-sxm", 79.179, False), ("h200-sxm", 139.801, False)],
)  # fmt: skip
def test_cards_have_the_memory_that_torch_sees(key, gib, ecc):
    device = devices.find(key)
    assert device.usable_bytes / 2**30 == pytest.approx(gib, abs=0.001)
    assert visible_bytes(device.memory_bytes, ecc) == pytest.approx(device.usable_bytes, rel=0.003)


def test_a_device_file_may_give_its_usable_memory(tmp_path):
    def usable(text):
        (tmp_path / "mine.toml").write_text(text)
        return devices.find(str(tmp_path / "mine.toml")).usable_bytes / 2**30

    assert usable('like = "l4"\nusable_gb = 23.5') == pytest.approx(23.5)
    assert usable('like = "l4"\nmemory_gb = 48') == pytest.approx(44.06)
    assert usable("memory_gb = 24\nmem_bw_gbs = 300\nfp32_tflops = 30") == pytest.approx(22.0, abs=0.05)
    with pytest.raises(tg.InputError, match="usable_gb is more than memory_gb"):
        usable('like = "l4"\nusable_gb = 25')


@pytest.mark.parametrize("key", ["a10g", "gh200", "h100-nvl", "rtx-a6000", "rtx-6000-ada"])
def test_figures_that_were_not_confirmed_are_marked(key):
    assert {"mem_bw_gbs", "bf16_tflops"} <= set(devices.find(key).assumed)


def test_a_calibration_by_the_first_release_opens_and_lends_its_host_speed():
    old = devices.find(OLD_CALIBRATION)
    assert (old.usable_bytes, old.coefficients["fixed.kernel"]) == (
        85_017_493_504,
        pytest.approx(3.857, 1e-3),
    )
    assert devices.measured_host_speed(OLD_CALIBRATION) == pytest.approx(1, abs=0.01)
    calls = [product(64), product(4096)]
    assert priced(calls, old).device_s == priced(calls).device_s
    # An unknown card's rates are the best that were measured, so a large product runs near them.
    rate = 2 * 8192**3 / priced([product(8192)], replace(old, name="Unknown")).device_s
    assert rate == pytest.approx(old.flops_per_s["bf16"], rel=0.2)


class Stream:
    """A simulated GPU, whose events take 2 microseconds each."""

    def __init__(self, issue_s, kernel_s):
        self.host = self.device = 0.0
        self.run = lambda: self.queue(issue_s, kernel_s)

    def queue(self, issue_s, busy_s):
        self.host += issue_s
        self.device = max(self.device, self.host) + busy_s

    def mark(self):
        self.queue(3e-6, 2e-6)
        at = self.device
        return SimpleNamespace(
            at=at,
            query=lambda: self.host >= at,
            synchronize=lambda: setattr(self, "host", max(self.host, at)),
            elapsed_time=lambda end: (end.at - at) * 1e3,
        )


@pytest.mark.parametrize("issue_s", [5e-6, 8e-5, 1e-3])
@pytest.mark.parametrize("kernel_s", [2e-6, 3e-5, 1e-2])
def test_a_probe_times_kernels_without_launches_or_events(issue_s, kernel_s):
    gpu = Stream(issue_s, kernel_s)
    seconds = queued_seconds(gpu.run, lambda hold_s: gpu.queue(5e-6, hold_s), gpu.mark, lambda: gpu.host)
    assert seconds == pytest.approx(kernel_s, rel=0.01)


@pytest.fixture(scope="module")
def gpu_probes():
    return [call for call in probe_calls(H100) if (work := work_of(call)) and work.bytes]


def test_probes_cover_the_precisions_and_optimizers_of_real_steps(gpu_probes):
    found = {(work.kind, work.dtype, call.tf32) for call in gpu_probes if (work := work_of(call))}
    for kind in ("matmul", "convolution", "recurrent"):
        assert {(kind, "float32", False), (kind, "float32", True), (kind, "bfloat16", False)} <= found
    assert {(kind, "bfloat16", False) for kind in ("attention", "norm", "softmax", "reduction")} <= found
    assert {"aten::_foreach_addcdiv_", "aten::_fused_adamw_"} <= {call.name for call in gpu_probes}


def test_calibration_finds_a_gpu_from_another_and_is_not_carried_off_by_one_kernel(gpu_probes):
    works = [(terms_of(work_of(call), H100, call.tf32), work_of(call).kind) for call in gpu_probes]
    timed = [
        Observation("", [(terms, 1)], seconds_of(terms, H100) * (30 if kind == "sort" else 1), 0.2)
        for terms, kind in works
    ]
    start = replace(H100, coefficients=devices.find("t4").coefficients)
    fitted = replace(H100, coefficients=adjusted(start.coefficients, timed))

    def error(device):
        pairs = [
            (terms, each.seconds) for (terms, kind), each in zip(works, timed, strict=True) if kind != "sort"
        ]
        return sum(abs(seconds_of(terms, device) / seconds - 1) for terms, seconds in pairs) / len(pairs)

    assert error(fitted) < 0.04 < error(start) / 3
