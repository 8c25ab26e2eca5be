"""Built-in devices, users' files, calibration and operator timing."""

import csv
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

import torchgauge as tg
from torchgauge.estimates import calibrating, devices
from torchgauge.estimates.timing import kernel_seconds
from torchgauge.operators.formulas import work_of
from torchgauge.records.oplog import Call, TensorSpec
from torchgauge.workers.launcher import Launcher

SHEET = 'name = "Mine"\nmemory_gb = 24\nmem_bw_gbs = 1000\nfp32_tflops = 40\nfp16_tflops = 160\n'


def test_every_public_gpu_is_built_in_with_its_specification(public_data):
    with (public_data("gpu_latencies") / "gpu_specs.csv").open() as file:
        for row in csv.DictReader(file):
            device = devices.find(row["gpu"])
            # The table gives the Server Edition the bandwidth of the workstation card.
            bandwidth = 1597 if device.key == "rtx-pro-6000" else float(row["mem_bw_gbs"])
            assert (device.name, device.bytes_per_s) == (row["name"], bandwidth * 1e9)
            assert device.evidence


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("h100", "h100-pcie or h100-sxm or h100-nvl"), ("RTX4090", "rtx-4090"), ("a100-sxn-80", "a100-sxm-80")],
)
def test_an_unknown_device_suggests_the_nearest(typed, offered):
    with pytest.raises(tg.InputError, match=f"did you mean {offered}"):
        devices.find(typed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_datasheet_works_by_path_and_by_name(home, encoding):
    path = home / "devices" / "My-GPU.toml"
    path.parent.mkdir(parents=True)
    path.write_text(SHEET.replace("\n", "\r\n"), encoding)
    device = devices.find("my-gpu")
    assert device == devices.find(str(path)) and device in tg.devices().results
    assert (device.memory_bytes, device.peak_flops_per_s("float16")) == (24 * 2**30, 160e12)
    assert device.peak_flops_per_s("bfloat16") is None


def test_a_datasheet_can_start_from_a_built_in_gpu(tmp_path):
    (tmp_path / "big.toml").write_text('like = "v100-sxm"\nmemory_gb = 32')
    device, like = devices.find(str(tmp_path / "big.toml")), devices.find("v100-sxm")
    assert (device.memory_bytes, device.coefficients, device.measured) == (2**35, like.coefficients, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "lacks memory_gb, mem_bw_gbs, fp32_tflops"),
        ("memory_gb = = 3", "damaged"),
        (SHEET + "fp16_tflop = 3", "unknown field `fp16_tflop`.*fp16_tflops"),
        (SHEET.replace("24", "-24"), "memory_gb"),
        (SHEET.replace("24", "nan"), "memory_gb"),
        (SHEET.replace("24", '"24 GB"'), "memory_gb"),
        (SHEET.replace("1000", "1e12"), "mem_bw_gbs"),
        ('like = "h100-sx"', "did you mean h100-sxm"),
    ],
)
def test_a_damaged_datasheet_is_named_and_does_not_hide_the_others(home, text, words):
    (home / "devices").mkdir(parents=True)
    (home / "devices" / "bad.toml").write_text(text)
    with pytest.raises(tg.InputError, match=words) as error:
        devices.find("bad")
    assert "bad.toml" in str(error.value)
    record = tg.devices()
    assert len(record.results) == 29 and [each.code for each in record.findings] == ["damaged-device"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"host.view"', '"other"'), "damaged"),
        (lambda text: text.replace('"units": 1', '"units": 0'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"model": 0}), "stale"),
    ],
)
def test_a_damaged_calibration_is_named(calibrated, damage, words):
    calibrated.write_text(damage(calibrated.read_text()))
    with pytest.raises(tg.InputError, match=words):
        devices.find("cpu-1t")


@pytest.mark.parametrize("name", ["../up", "h100-sxm", "cpu", ""])
def test_a_calibration_cannot_take_just_any_name(home, name):
    with pytest.raises(tg.InputError, match="name"):
        devices.calibration_path(name)


def test_a_stale_calibration_is_named_and_made_again_once_by_two_runs(calibrated, monkeypatch):
    monkeypatch.setattr(calibrating, "_MOST_PASSES", 1)
    old = devices.find("cpu-1t")
    devices.save(replace(old, machine=replace(old.machine, torch="1.0")))
    waiting, others = threading.Event(), []

    def start_another(what, _):
        if what.startswith("calibrating") and not others:
            # It has no launcher, so it can only wait for this calibration.
            others.append(pool.submit(calibrating.local_device, None, environment, lambda *_: waiting.set()))
            assert waiting.wait(120)

    with ThreadPoolExecutor(1) as pool, Launcher(1) as launcher:
        environment = launcher.environment("cpu")
        device, findings = calibrating.local_device(launcher, environment, start_another)
        assert "torch 1.0" in findings[-1].message and findings[-1].code == "stale-calibration"
        assert others[0].result() == calibrating.local_device(launcher, environment, None) == (device, [])
    small, large = (
        work_of(Call("aten::mm", (TensorSpec((side, side), "float32"),) * 2)) for side in (64, 4096)
    )
    assert 0 < kernel_seconds(small, device) < kernel_seconds(large, device)
    assert set(device.flops_per_s) >= {"fp32", "bf16", "fp64"}


@pytest.mark.gpu
def test_a_gpu_calibrates_and_its_estimates_match_real_runs(home):
    assert tg.calibrate("cuda").device.backend == "gpu"
    for method in ("model", "operators"):
        for result in tg.estimate(
            "gpt", preset="full", set={"batch": 8}, device="cuda", method=method, check=True
        ).results:
            assert result.check.measured_s > 0 and abs(result.check.peak_error) < 0.15


@pytest.mark.gpu
def test_a_capture_matches_what_the_gpu_runs(capture, operators):
    def setup():
        net = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True).cuda()
        optimizer, x = torch.optim.AdamW(net.parameters()), torch.randn(4, 32, 64, device="cuda")
        return lambda: (torch.autocast("cuda")(net)(x).sum().backward(), optimizer.step())

    step = setup()
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    real, logged = [event.name for event in profile.events()], operators(capture(setup))
    for name in ("mm", "addmm", "native_dropout", "native_layer_norm", "_foreach_addcdiv_"):
        assert logged[name] == real.count(f"aten::{name}")
