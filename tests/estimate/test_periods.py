"""Steps whose calls differ, or that keep memory."""

import collections
import itertools

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from torchgauge.estimates import devices
from torchgauge.estimates.demand import Commission
from torchgauge.estimates.steps import PricedStep, estimated_peak
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate
from torchgauge.records.job import Job

GIB, MIB = 2**30, 2**20


def on_t4(log):
    blank = Estimate(workload="w", point={}, variant={}, device="t4", status="ok")
    return summarize(PricedStep(log, devices.find("t4")), blank)


def codes(log):
    return [each.code for each in log.findings]


def accumulating(every, first=1, width=16384, optimizer=torch.optim.AdamW):
    def setup():
        net = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        updater, x, calls = optimizer(net.parameters()), torch.randn(8, width), first

        def step():
            nonlocal calls
            net(x).square().mean().backward()
            if calls % every == 0:
                updater.step()
                updater.zero_grad()
            calls += 1

        return step

    return setup


@pytest.mark.parametrize(("every", "first"), [(2, 1), (2, 0), (4, 1), (4, 0), (3, 2), (40, 1)])
def test_accumulation_is_followed_to_its_update(capture, every, first):
    plain, log = on_t4(capture(accumulating(1))), capture(accumulating(every, first))
    result = on_t4(log)
    assert (plain.period, result.period, codes(log)[-1]) == (1, every, "periodic-step")
    assert result.peak_bytes == pytest.approx(20 * GIB, rel=0.01) and not result.fits
    assert result.memory["optimizer_state"] == plain.memory["optimizer_state"]
    assert result.flops == plain.flops and result.growth_bytes == 0
    assert result.optimizer_s == pytest.approx(plain.optimizer_s / every, rel=0.05)


@pytest.mark.parametrize("counter", ["scheduler", "tensor"])
def test_work_that_goes_by_a_count_of_torchs_is_found(capture, counter):
    def setup():
        net, calls = nn.Linear(8, 8), torch.tensor(0)
        optimizer = torch.optim.SGD(net.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)

        def by_scheduler():
            optimizer.step(), schedule.step()
            return torch.randn(GIB // 4) if schedule.last_epoch % 4 == 0 else net(torch.ones(8))

        def by_tensor():
            return torch.randn(GIB // 4) if calls.add_(1) % 4 == 0 else net(torch.ones(8))

        return by_scheduler if counter == "scheduler" else by_tensor

    log = capture(setup)
    assert log.period == 4 and on_t4(log).peak_bytes > GIB


def test_a_period_has_the_peak_of_a_real_run(capture, toy_cpu, real_peak):
    def whole_period():
        step = accumulating(3, width=256)()
        return lambda: [step() for _ in range(3)]

    log = capture(accumulating(3, width=256), "cpu")
    assert estimated_peak(log, toy_cpu) == pytest.approx(real_peak(whole_period), rel=0.02)


def test_an_optimizer_that_never_steps_is_named(capture):
    def setup(backward=True):
        net, x = nn.Linear(99, 99), torch.randn(8, 99)
        net.updater = torch.optim.Adam(net.parameters())
        return lambda: net(x).sum().backward() if backward else net(x)

    assert "idle-optimizer" in codes(capture(setup))
    assert "idle-optimizer" not in codes(capture(lambda: setup(backward=False)))


def test_a_wrapper_of_an_optimizer_is_not_idle(capture):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.step = inner.param_groups, inner.step

    def setup():
        net = nn.Linear(99, 99).cuda()
        wrapper = Wrapper(torch.optim.Adam(net.parameters()))
        return lambda: (net(net.bias).sum().backward(), wrapper.step())

    assert not capture(setup).findings


@pytest.mark.parametrize("every", [2, 5, 10, 25])
def test_other_work_that_comes_round_is_in_the_peak_and_the_mean(capture, every):
    class Trainer:
        def __init__(self):
            self.calls, self.x = 0, torch.randn(1024, 1024)

        def step(self):
            self.calls += 1
            self.x @ self.x
            if self.calls % every == 0:
                self.x.repeat(1024, 1) @ self.x

    result = on_t4(capture(lambda: Trainer().step))
    assert result.period == every and result.peak_bytes > 8 * GIB
    assert result.flops == pytest.approx(2 * 1024**3 * (1 + 1024 / every))


def test_batches_of_several_sizes_give_their_mean_and_their_largest(capture):
    def setup():
        net, rows = nn.Linear(1024, 1024, bias=False), itertools.cycle([1000, 1000, 7000])
        return lambda: net(torch.randn(next(rows), 1024))

    result = on_t4(capture(setup))
    assert (result.period, result.growth_bytes) == (3, 0)
    assert result.flops == pytest.approx(2 * 3000 * 1024**2) and result.peak_bytes > 2 * 7000 * 4096


def test_data_that_runs_out_is_no_failure(capture):
    def setup(sizes):
        x, rows = torch.randn(999, 999).cuda(), iter(sizes)
        return lambda: x[: next(rows)].sin()

    assert not capture(lambda: setup([9] * 3)).findings
    (finding,) = capture(lambda: setup([9, 99, 999])).findings
    assert (finding.code, finding.severity) == ("periodic-step", "warning")


def test_a_plain_step_is_called_twice(capture, capsys):
    capture(lambda: lambda: print(torch.ones(9).shape))
    assert len(capsys.readouterr().out.splitlines()) == 2


def keeping(kept, clear_at=None):
    def setup():
        x = torch.randn(512, 512)

        def step():
            kept.append(x.sin())
            if len(kept) == clear_at:
                kept.clear()

        return step

    return setup


@pytest.mark.parametrize(
    ("setup", "growth", "peak"),
    [
        (lambda: keeping([]), MIB, 3),
        (lambda: keeping(collections.deque(maxlen=1)), 0, 3),
        (lambda: keeping(collections.deque(maxlen=6)), 0, 8),
        (lambda: keeping(collections.deque(maxlen=20)), 0, 22),
        (lambda: keeping([], clear_at=10), 0, 11),
    ],
)
def test_growth_is_what_is_kept_for_good(capture, setup, growth, peak):
    result = on_t4(capture(setup()))
    assert (result.growth_bytes, result.peak_bytes) == (growth, peak * MIB)


def test_a_cache_that_is_copied_as_it_grows_is_growth_and_garbage_is_not(capture):
    def growing():
        cache = [torch.randn(256, 1024)]
        return lambda: cache.append(torch.cat([cache.pop(), torch.randn(256, 1024)]))

    def littering():
        cycle = [torch.randn(256, 1024)]
        cycle.append(cycle)

    log = capture(growing)
    assert (log.growth_bytes, log.period, log.earlier_steps) == (MIB, 1, 1)
    assert capture(lambda: littering).growth_bytes == 0


def test_a_tensor_that_is_joined_anew_grows_under_accumulation(capture):
    def setup():
        train, seen = accumulating(4, width=64)(), [torch.randn(512, 512)]

        def step():
            train()
            seen[0] = torch.cat([seen[0], seen[0][:512]])

        return step

    assert capture(setup).growth_bytes == MIB


def test_the_steps_of_a_job_are_shared_among_its_ranks(capture):
    log = replace(capture(accumulating(1, width=64)), items=10, job=Job(ranks=8))
    assert Commission(8000).steps(log) == 100
    assert Commission(8000).steps(replace(log, items=None)) == 8000
