"""The command and the function, through real workers."""

import json
import re

import pytest

import torchgauge as tg
from torchgauge.workers.launcher import Launcher

CUDA_FILE = """
    NET = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(8))).cuda()  # 8 GiB, at import

    @torch.library.custom_op("mylib::scan", mutates_args=())
    def scan(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(1)

    scan.register_fake(torch.empty_like)

    KINDS = ["known", "plain", "broken", "skipped"]

    @tg.workload(compare={"mode": [tg.eager, tg.compile]}, sweep={"kind": KINDS})
    def big(mode, kind):
        if kind == "skipped":
            raise tg.Skip("not today")
        if kind == "known":
            tg.formula("mylib::scan")(lambda x: 1000 * x.numel)
        net, x = mode(NET), torch.randn(4096, 16384 + (kind == "broken"), device="cuda")
        return lambda: net(scan(x)).sum().backward()
"""
MLP_FILE = """
    @tg.workload(sweep={"batch": [256, 512]})
    def mlp(batch, device):
        nn = torch.nn
        net = nn.Sequential(nn.Embedding(99, 256), nn.Linear(256, 1024), nn.GELU()).to(device)
        optimizer = torch.optim.Adam(net.parameters(), foreach=True)
        x = torch.randint(99, (batch,), device=device)
        return lambda: (net(x).sum().backward(), optimizer.step(), optimizer.zero_grad())
"""


def codes(result):
    return {finding["code"] for finding in result["findings"]}


def test_the_command_prices_cuda_code_for_several_devices(cli, write_workload, calibrated, tmp_path):
    saved = tmp_path / "out.json"
    done = cli(
        "estimate",
        write_workload(CUDA_FILE),
        "--device",
        "h100-sxm,t4,cpu",
        "--threads",
        1,
        "--json",
        saved,
        "--csv",
        tmp_path / "out.csv",
    )
    assert done.returncode == 0, done.stderr
    assert "does not fit" in done.stdout or "peaks at" in done.stdout
    assert re.search(r"\n +7 +Linear ", done.stdout) and done.stdout.count("Forward: entered") == 1
    record = json.loads(saved.read_text())
    assert record["kind"] == "estimate" and tg.load(saved).to_dict() == record
    results = {
        (each["point"]["kind"], each["variant"]["mode"], each["device"]): each for each in record["results"]
    }
    assert len(results) == len((tmp_path / "out.csv").read_text().splitlines()) - 1 == 24

    fast, slow, cpu = (results["plain", "eager", name] for name in ("h100-sxm", "t4", "cpu"))
    assert fast["flops"] == slow["flops"] == cpu["flops"] == (3 * 8 - 1) * 2 * 4096 * 16384**2
    assert fast["low_s"] < fast["step_s"] < fast["high_s"] < slow["low_s"]
    assert fast["step_s"] == pytest.approx(fast["forward_s"] + fast["backward_s"] + fast["optimizer_s"])
    assert fast["peak_bytes"] == sum(fast["memory"].values()) > 2**34
    assert (fast["fits"], slow["fits"], slow["status"]) == (True, False, "ok") and "does-not-fit" in codes(
        slow
    )
    assert fast["modules"][0]["backward_s"] == pytest.approx(
        sum(each["backward_s"] for each in fast["modules"][1:])
    )
    assert fast["unpriced"] == ["mylib::scan"] and "cuda-on-cpu" in codes(cpu)

    known, compiled = results["known", "eager", "h100-sxm"], results["plain", "compile", "h100-sxm"]
    assert (known["unpriced"], known["flops"]) == ([], fast["flops"] + 1000 * 4096 * 16384)
    assert compiled["uncompiled_s"] == pytest.approx(fast["step_s"], rel=0.02)
    assert "compiling-gains-little" in codes(compiled) and fast["uncompiled_s"] is None
    assert fast["device_s"] == pytest.approx(fast["step_s"], rel=0.02) and fast["launches"] > 23
    assert "Alive at the peak on t4" in done.stdout and cpu["reserved_bytes"] == cpu["peak_bytes"]
    assert results["skipped", "eager", "t4"]["status"] == "skipped"
    assert "work.py" in results["broken", "eager", "t4"]["findings"][0]["evidence"]["traceback"]


def test_fit_finds_each_devices_largest_batch_from_shared_captures(write_workload, tmp_path, monkeypatch):
    captures, original = [], Launcher.host
    monkeypatch.setattr(Launcher, "host", lambda *args: captures.append(1) or original(*args))
    (tmp_path / "tiny.toml").write_text('like = "t4"\nmemory_gb = 0.001')
    said = []
    *large, tiny = tg.estimate(
        write_workload(MLP_FILE),
        device=["t4", "p100-pcie", tmp_path / "tiny.toml"],
        fit="batch",
        margin=0.1,
        progress=lambda *each: said.append(each),
    ).results
    for result in large:
        assert result.point["batch"] == result.fit.largest > 500_000 and result.fit.margin == 0.1
        assert result.reserved_bytes <= 0.9 * result.capacity_bytes < result.fit.next_reserved_bytes
        assert f"mlp: trying batch={result.fit.largest} on {result.device}" in dict(said)
    assert [done for _, done in said] == sorted(done for _, done in said)
    assert (tiny.fit.largest, tiny.fits, tiny.findings[0].code) == (None, False, "no-largest")
    assert len(captures) < 16


def test_items_and_prices_give_hours_and_cost(cli, write_workload, tmp_path):
    source = """
        @tg.workload(sweep={"items": [32, None]})
        def work(items):
            x = torch.ones(32, 8, device="cuda")
            return tg.Step(lambda: [x.sin() for _ in range(99)], items=items)
    """
    options = "--device h100-sxm,t4 --items 1e9 --price H100_SXM=2.5 --host-speed 0.5 --expandable-segments"
    done = cli("estimate", write_workload(source), *options.split(), "--json", tmp_path / "out.json")
    priced, unpriced, stepped, _ = tg.load(tmp_path / "out.json").results
    assert priced.hours == pytest.approx(1e9 / 32 * priced.step_s / 3600) and unpriced.cost is None
    assert priced.cost == pytest.approx(2.5 * priced.hours) and stepped.hours == pytest.approx(
        32 * priced.hours
    )
    counts_steps = [
        any(each.code == "items-are-steps" for each in result.findings) for result in (priced, stepped)
    ]
    assert counts_steps == [False, True] and "1,000,000,000 items take" in " ".join(done.stdout.split())
    (usual,) = tg.estimate(write_workload(source), set={"items": None}, device="h100-sxm", items=9).results
    assert priced.step_s == pytest.approx(2 * usual.step_s, rel=0.05) and priced.device_s == usual.device_s


def test_operators_are_timed_once_and_check_runs_the_step(write_workload, calibrated, home, monkeypatch):
    options = {"set": {"batch": 512}, "threads": 1, "method": "operators"}
    path = write_workload(MLP_FILE)
    (first,) = tg.estimate(path, check=True, **options).results
    assert not first.findings and first.check.measured_s > 0 and abs(first.check.peak_error) < 0.02
    assert first.check.time_error == pytest.approx(first.step_s / first.check.measured_s - 1)
    (cache,) = (home / "operators").iterdir()
    cache.write_text(json.dumps(dict.fromkeys(json.loads(cache.read_text()), 1.0)))
    (second,) = tg.estimate(path, **options).results
    assert second.operators[0].total_s == pytest.approx(second.operators[0].calls, rel=0.01)


def test_check_leaves_a_step_alone_that_would_exhaust_the_machine(write_workload, calibrated, monkeypatch):
    monkeypatch.setattr("torchgauge.estimates.estimating._CHECK_SHARE", 0.0)
    (result,) = tg.estimate(write_workload(MLP_FILE), set={"batch": 512}, threads=1, check=True).results
    assert result.fits and result.check is None and result.findings[-1].code == "not-checked"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "t4,"}, "NAME,NAME"),
        ({"method": "guess"}, "choose from model, operators"),
        ({"device": "mi100", "method": "operators"}, "has no mi100"),
        ({"device": "t4", "fit": "bacth"}, "did you mean batch"),
        ({"device": "t4", "items": float("nan")}, "--items takes a positive number"),
        ({"device": "t4", "price": {"t4": 1}}, "add --items"),
        ({"device": "t4", "items": 9, "price": {"t4": -1}}, "from 0 up"),
        ({"device": "t4", "items": 9, "price": {"l4": 1}}, "l4, which is not estimated"),
        ({"device": "t4", "margin": 5}, "--margin takes a share"),
        ({"device": "t4", "host_speed": "brisk"}, "--host-speed takes a number"),
    ],
)
def test_bad_options_are_refused_before_any_capture(options, words):
    with pytest.raises(tg.InputError, match=words):
        tg.estimate("gpt", **options)


def test_devices_lists_the_evidence_and_an_unknown_one_is_one_line(cli):
    assert "fp16 vision model" in cli("devices", "rtx-4090").stdout
    refused = cli("estimate", "gpt", "--device", "h100")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1) and "h100-sxm" in refused.stderr
