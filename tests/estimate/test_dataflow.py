"""What a captured log says of who reads and writes what, and the passes over it."""

import copy
import random

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchgauge.estimates.dataflow import Dataflow
from torchgauge.estimates.passes import EAGER, accumulate_in_place
from torchgauge.estimates.steps import PricedStep, estimated_peak
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate

BLANK = Estimate(workload="w", point={}, variant={}, device="d", status="ok")


def name(log, at):
    return log.calls[log.events[at].call].name.removeprefix("aten::")


def events(log, wanted):
    return [event for at, event in enumerate(log.events) if name(log, at) == wanted]


def edges(log):
    consumers = Dataflow(log).consumers
    return {(name(log, at), name(log, reader)) for at, readers in enumerate(consumers) for reader in readers}


@pytest.fixture(params=["cpu", "a100-sxm-80"])
def log_of(capture, request):
    """The log of `step(x)`. A small x has real values, and a large one has none."""

    def run(step):
        def setup():
            x = torch.randn((8, 8) if request.param == "cpu" else (512, 512))
            return lambda: step(x)

        return capture(setup, on=request.param)

    return run


def test_a_view_is_its_base_and_moves_no_data(log_of):
    log = log_of(lambda x: x.sin().t()[1:].unsqueeze(0).cos())
    sin, *views, cos = log.events
    assert len(views) == 3 and all(not each.reads and not each.writes for each in views)
    assert {storage for each in views for storage in each.operands} == set(sin.writes) == set(cos.reads)
    assert edges(log) == {("sin", "cos")}
    assert Dataflow(log).producers[0] == {sin.reads[0]: ()}
    assert log.storages[sin.reads[0]].born == -1


def test_an_operator_in_place_is_the_producer_from_then_on(log_of):
    def step(x):
        y = x.sin()
        flat = y.view(-1)
        y.cos()
        y.mul_(x)
        return flat.tanh()

    log = log_of(step)
    assert edges(log) == {("sin", "cos"), ("sin", "mul_"), ("mul_", "tanh")}
    assert events(log, "mul_")[0].writes == events(log, "sin")[0].writes


def test_a_write_to_a_slice_keeps_the_writers_of_the_rest(log_of):
    def step(x):
        y = x.sin()
        y[0].copy_(x[1].cos())
        y.tanh()
        y.zero_()
        return y.exp()

    assert edges(log_of(step)) == {("cos", "copy_"), ("sin", "tanh"), ("copy_", "tanh"), ("zero_", "exp")}


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: torch.zeros_like(y),
        lambda x, y: y.new_ones(3),
        lambda x, y: torch.cos(x, out=y),
        lambda x, y: y.copy_(x),
        lambda x, y: y.normal_(),
    ],
)
def test_a_shape_or_a_destination_is_not_read(log_of, use):
    log = log_of(lambda x: use(x, x.sin()))
    assert edges(log) == set() and len(log.events[-1].writes) == 1


def test_lists_of_tensors_are_followed_one_by_one(log_of):
    def step(x):
        first, second = x.sin(), x.cos()
        torch._foreach_add_([first, second], [x, x])
        return torch.cat([second, x, second])

    log = log_of(step)
    (x, first), (_, second), added, cat = log.events[0].operands, log.events[1].operands, *log.events[2:]
    assert (added.reads, added.writes) == ((first, second, x), (first, second))
    assert (cat.operands[:3], cat.reads) == ((second, x, second), (second, x))


@pytest.mark.parametrize("on", ["cpu", "a100-sxm-80"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(capture, on, training):
    def setup():
        norm, x = nn.BatchNorm2d(6).train(training), torch.randn(4, 6, 8, 8)
        return lambda: norm(x)

    log = capture(setup, on=on)
    (event,) = (each for each in log.events if "batch_norm" in log.calls[each.call].name)
    assert [log.storages[at].nbytes for at in event.writes if log.storages[at].born < 0] == [
        24,
        24,
    ] * training


def test_a_transfer_links_the_host_with_the_device(capture):
    def setup():
        x, weight = torch.randn(300, 300), torch.randn(300, 300, device="cuda")
        return lambda: x.sin().cuda() @ weight

    log = capture(setup)
    assert edges(log) == {("sin", "_to_copy"), ("_to_copy", "mm")}
    source, target = (log.storages[at] for at in events(log, "_to_copy")[0].operands)
    assert (source.on_host, target.on_host) == (True, False)
    assert not any(each is source for each in log.allocations)


def test_a_meta_tensor_has_no_storage(capture):
    log = capture(lambda: lambda: torch.ones_like(torch.empty(9, device="meta"), device="cpu"), on="cpu")
    (event,) = log.events
    assert (event.operands, event.reads) == ((None, *event.writes), ())


def random_training(seed):
    chance, width, layers = random.Random(seed), 24, []
    for _ in range(6):
        before, width = width, chance.randrange(20, 200)
        layers.append(nn.Linear(before, width))
        choices = [
            nn.ReLU(inplace=True),
            nn.GELU(),
            nn.Tanh(),
            nn.Dropout(),
            nn.LayerNorm(width),
            nn.Softmax(1),
        ]
        layers.append(chance.choice(choices))
    net, x = nn.Sequential(*layers), torch.randn(128, 24)
    return net, x, lambda: net(x).square().sum().backward()


@pytest.mark.parametrize("seed", range(5))
def test_what_is_saved_for_backward_is_what_autograd_saves_in_a_real_run(capture, seed):
    (net, x, step), packed = random_training(seed), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: packed.append(each) or each, lambda each: each
    ):
        step()
    real = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in packed}
    for each in (x, *net.parameters()):
        real.pop(each.data_ptr(), None)
    log = capture(lambda: random_training(seed)[2], on="cpu")
    saved = [log.storages[at] for at in Dataflow(log).saved_for_backward()]
    assert sorted(each.nbytes for each in saved) == sorted([4, *real.values()])  # with the loss's gradient
    assert {each.role for each in saved} == {"activations"}
    for at, event in enumerate(log.events):
        assert all(log.storages[each].born <= at < log.storages[each].died for each in event.operands)


def test_checkpointing_saves_a_blocks_input_and_recomputes_the_rest(log_of):
    def saved(run):
        log = log_of(lambda x: run(lambda y: y.exp().cos().tanh(), x.requires_grad_().sin()).sum().backward())
        kept = Dataflow(log).saved_for_backward()
        again = [at for at, each in enumerate(log.events) if each.phase == "backward" and each.grad_enabled]
        return [name(log, log.storages[at].born) for at in sorted(kept)], {name(log, at) for at in again}

    assert saved(lambda block, y: block(y)) == (["exp", "tanh", "ones_like"], set())
    kept, recomputed = saved(lambda block, y: checkpoint(block, y, use_reentrant=False))
    assert kept == ["sin", "ones_like"] and {"exp", "cos", "tanh"} <= recomputed


def test_the_optimizer_consumes_gradients_and_writes_parameters(capture):
    def setup():
        net, x = nn.Linear(300, 200, bias=False), torch.randn(100, 300)
        optimizer = torch.optim.SGD(net.parameters(), foreach=True)
        return lambda: (net(x).sum().backward(), optimizer.step(), optimizer.zero_grad())

    log = capture(setup)
    (at,) = (at for at, each in enumerate(log.events) if each.phase == "optimizer" and each.writes)
    found = {log.storages[each].role: made for each, made in Dataflow(log).producers[at].items()}
    assert found["parameters"] == ()
    assert [(name(log, each), log.events[each].phase) for each in found["gradients"]] == [("mm", "backward")]
    assert [log.storages[each].role for each in log.events[at].writes] == ["parameters"]


def summed_gradients(create_graph=False):
    x = torch.randn(512, 512, requires_grad=True)
    return lambda: torch.autograd.grad((x * 2).sum() + (x * 3).sum(), x, create_graph=create_graph)


def test_gradients_are_summed_in_place_as_in_a_real_run(capture, toy_cpu, real_peak):
    real = real_peak(summed_gradients, warm=False)
    log = capture(summed_gradients, on="cpu")
    untouched = copy.deepcopy(log)
    assert estimated_peak(log, toy_cpu) == pytest.approx(real, rel=0.01)
    assert estimated_peak(log, toy_cpu, ()) == pytest.approx(real + 2**20, rel=0.01)
    assert summarize(PricedStep(log, toy_cpu), BLANK).peak_bytes == estimated_peak(log, toy_cpu)
    assert log == untouched
    recorded = capture(lambda: summed_gradients(create_graph=True), on="cpu")
    assert accumulate_in_place(recorded) == recorded


def test_pricing_sees_the_log_that_the_passes_leave_in_their_order(capture, toy_cpu):
    def unread_to_views(log):
        consumers, last = Dataflow(log).consumers, len(log.events) - 1
        view = log.events[0]
        kept = [each if consumers[at] or at == last else view for at, each in enumerate(log.events)]
        return replace(log, events=kept)

    def setup():
        x = torch.randn(100, 100)
        return lambda: (x.t(), x @ x @ x, x @ x)

    log = capture(setup, on="cpu")
    flops = [
        summarize(PricedStep(log, toy_cpu, passes=(*EAGER, *[unread_to_views] * count)), BLANK).flops
        for count in range(3)
    ]
    assert flops == [6e6, 4e6, 2e6]
