"""What is reserved, whether that fits, and what fills the memory."""

import importlib
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchgauge.estimates import devices
from torchgauge.estimates.memory import capacity_bytes, footprint
from torchgauge.estimates.search import by_scaling, largest_that_fits, needed_bytes
from torchgauge.estimates.steps import PricedStep, estimated_peak, works_of
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate
from torchgauge.records.oplog import Allocation, ModuleOrder, OpLog
from torchgauge.records.rows import PeakTensor
from torchgauge.reports import blocks
from torchgauge.reports.document import View

GIB, MIB = 2**30, 2**20


def estimate(log, on="t4", **options):
    blank = Estimate(workload="w", point={}, variant={}, device=on, status="ok")
    return summarize(PricedStep(log, devices.find(on)), blank, **options)


def found(result, code):
    (finding,) = (each for each in result.findings if each.code == code)
    return finding


def gibibytes(count):
    return torch.empty(int(count * GIB), dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(("on", "seen"), [("l4", 22.03), ("l40s", 44.4), ("a40", 44.4), ("t4", 14.56)])
def test_what_fits_is_what_torch_sees_less_its_context(on, seen):
    def fits(count):
        return estimate(
            OpLog("gpu", [], [], [Allocation(int(count * GIB), "inputs", -1, 1)], ModuleOrder()), on
        ).fits

    assert fits(seen - 0.8) and not fits(seen - 0.4)


def test_memory_is_that_of_steps_measured_on_an_h100(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    runs = importlib.import_module("h100_runs")
    rows = runs.rows(
        "mlp.train.8192.*.eager", "recommender.train.4096.*.adamw.eager", "encoder.train.64.*.adamw.eager",
        "unet.infer.64.*.eager", "unet.train.32.*.nchw.adamw.eager", "lstm.train.16.*.eager",
    )  # fmt: skip
    results = [(estimate(runs.capture(row), row.gpu), row) for row in rows]
    assert len(rows) == 7 and max(abs(each.peak_bytes / row.peak_bytes - 1) for each, row in results) < 0.02
    assert sum(abs(each.reserved_bytes / row.reserved_bytes - 1) for each, row in results) / 7 < 0.05


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50000, 512), nn.Linear(512, 50000)

    def forward(self, ids):
        return self.head(self.tokens(ids))


def language(leak):
    net, ids, kept = Language().cuda(), torch.randint(50000, (8, 1024), device="cuda"), []
    optimizer = torch.optim.AdamW(net.parameters())

    def step():
        logits = net(ids)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.extend([logits.detach()] * leak)

    return step


HEAD_LINE = f"test_memory.py:{Language.forward.__code__.co_firstlineno + 1}"
LOSS_LINE = f"test_memory.py:{language.__code__.co_firstlineno + 6}"


def test_the_tensors_at_the_peak_have_their_shapes_modules_and_lines(capture):
    result = estimate(capture(lambda: language(False)))
    tensors = result.peak_tensors
    assert [(each.shape, each.module, each.line) for each in tensors[:4]] == [
        ([8, 1024, 50000], "Language.head", HEAD_LINE),
        *[([8192, 50000], None, LOSS_LINE)] * 2,
        ([8, 1024, 50000], None, LOSS_LINE),
    ]
    assert [each.role for each in tensors[:4]] == ["activations"] * 2 + ["temporaries"] * 2
    assert sum(each.bytes for each in tensors) == result.peak_bytes <= result.reserved_bytes
    owners = {(each.role, each.module) for each in tensors if each.shape == [50000, 512]}
    assert owners == {
        (role, f"Language.{name}")
        for role in ("parameters", "optimizer_state")
        for name in ("tokens", "head")
    }
    assert result.fits and result.growth_bytes == 0 and result.overflow_step is None


def test_a_leak_is_named_with_the_step_that_overflows(capture):
    log = capture(lambda: language(True))
    result = estimate(log)
    assert result.growth_bytes == 8 * 1024 * 50000 * 4
    assert (result.overflow_step, result.fits) == (6, False) and estimate(log, steps=5).fits
    assert f"Language.head at {HEAD_LINE}" in found(result, "memory-grows").message
    assert "step 6" in found(result, "does-not-fit").message


def test_a_leak_of_scalars_is_a_note(capture):
    def setup():
        x, losses = torch.ones(9, device="cuda"), []
        return lambda: losses.append(x.sum())

    result = estimate(capture(setup))
    assert result.fits and result.growth_bytes == 4 and found(result, "memory-grows").severity == "info"


def test_like_tensors_of_repeated_layers_share_a_row():
    tensors = [PeakTensor(MIB, [4, 8], "float32", "activations", f"Net.blocks.{at}.up") for at in range(3)]
    chart, table = blocks.peak_tensors([PeakTensor(2 * MIB, made_by="cuBLAS workspace"), *tensors], View())
    assert table.rows == [
        ["4x8 float32", 3, 3 * MIB, 0.6, "activations", "Net.blocks.*.up"],
        ["cuBLAS workspace", 1, 2 * MIB, 0.4, "", None],
    ]
    assert sum(sum(sizes) for _, sizes in chart.layers) == 5 * MIB and not blocks.peak_tensors([], View())


def pinning():
    small = []

    def step():
        small.clear()
        gibibytes(9)
        small.append(gibibytes(0.5))  # goes into the cached 9 GiB, which then cannot be given back
        gibibytes(10)

    return step


def test_a_cache_in_pieces_runs_out_where_expandable_segments_do_not(capture, monkeypatch):
    result = estimate(capture(pinning))
    assert result.peak_bytes == 10.5 * GIB and result.reserved_bytes >= 19 * GIB and not result.fits
    assert "expandable_segments:True" in found(result, "does-not-fit").advice
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "expandable_segments:True")
            result = estimate(capture(pinning))
        assert result.fits and result.reserved_bytes < 10.6 * GIB


def test_what_the_setup_freed_stays_reserved_until_room_is_needed(capture):
    def setup(first):
        gibibytes(first)
        return gibibytes(first + 1).zero_

    roomy, tight = estimate(log := capture(lambda: setup(8)), "a100-sxm-80"), estimate(log)
    assert (roomy.peak_bytes, roomy.reserved_bytes) == (9 * GIB, 17 * GIB)
    assert (tight.fits, tight.reserved_bytes) == (True, 9 * GIB)


def test_a_setup_that_runs_out_is_blamed(capture):
    def setup():
        return torch.empty(3 * GIB, device="cuda").half().zero_

    result = estimate(capture(setup))
    assert result.peak_bytes == 6 * GIB and "setup" in found(result, "does-not-fit").advice


def test_a_graphs_pool_is_not_shared_with_eager_code(capture):
    log = capture(lambda: lambda: [gibibytes(1).shape for _ in range(2)])
    graphed = replace(log, events=[replace(log.events[0], issued="graph"), *log.events[1:]])
    assert [estimate(each).reserved_bytes // GIB for each in (log, graphed)] == [1, 2]


@pytest.mark.parametrize(("on", "each"), [("h100-sxm", 32 * MIB), ("a100-sxm-80", 8 * MIB + 2**17)])
def test_cublas_keeps_a_workspace_for_each_thread(capture, on, each):
    def workspaces(train):
        def setup():
            x = torch.randn(99, 99, device="cuda", requires_grad=True)
            return lambda: (x @ x).sum().backward() if train else x @ x

        tensors = estimate(capture(setup), on).peak_tensors
        return [tensor.bytes for tensor in tensors if tensor.made_by == "cuBLAS workspace"]

    assert (workspaces(False), workspaces(True)) == ([each], [each, each])


def test_a_convolution_does_without_its_workspace_when_memory_is_short(capture):
    def setup():
        net = nn.Conv2d(64, 64, 3, padding=1, bias=False).cuda().half()
        x = torch.empty(512, 64, 256, 256, dtype=torch.half, device="cuda")
        return torch.no_grad()(lambda: net(x))

    roomy, tight = estimate(log := capture(setup), "a100-sxm-80"), estimate(log)
    assert (roomy.peak_bytes // GIB, tight.peak_bytes // GIB, tight.fits) == (16, 8, True)


def test_unfused_attention_keeps_its_scores_unless_they_are_recomputed(capture):
    def peak(run):
        def setup():
            x = torch.randn(8, 8, 2048, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)

            def step(y=x):
                for _ in range(6):
                    y = run(lambda z: nn.functional.scaled_dot_product_attention(z, z, z), y)
                y.sum().backward()

            return step

        return estimate(capture(setup)).peak_bytes / GIB

    assert 6 < peak(lambda block, y: block(y)) < 9
    assert peak(lambda block, y: checkpoint(block, y, use_reentrant=False)) < 4


def test_fused_attention_on_a_cpu_has_the_peak_of_a_real_run(capture, toy_cpu, real_peak):
    def setup():
        x = torch.randn(1, 2, 1024, 32)
        return lambda: nn.functional.scaled_dot_product_attention(x, x, x)

    here = replace(toy_cpu, units=torch.get_num_threads())
    assert estimated_peak(capture(setup, "cpu"), here) == pytest.approx(real_peak(setup), rel=0.02)


@pytest.mark.parametrize("on", ["t4", "h100-sxm"])
def test_the_search_replays_the_allocator_instead_of_capturing(capture, on):
    def setup(rows):
        net = nn.Sequential(nn.Linear(300, 1000), nn.GELU(), nn.Linear(1000, 70), nn.Tanh()).cuda()
        x = torch.randn(rows, 300, device="cuda")
        return lambda: net(x).square().sum().backward()

    def peak_at(rows):
        log = capture(lambda: setup(rows))
        known[rows] = footprint(log, works_of(log), device, 0.05)
        return needed_bytes(known[rows], 1)

    known, device = {}, devices.find(on)
    limit = int(0.95 * capacity_bytes(device))
    largest = largest_that_fits(peak_at, limit, 8, lambda size: by_scaling(known, size, 1))
    assert 0.8 * limit < known[largest].reserved_bytes <= limit < known[largest + 1].reserved_bytes
    assert len(known) <= 8, list(known)
