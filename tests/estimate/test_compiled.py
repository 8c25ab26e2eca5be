"""The logs of compiled steps: fusion, what is saved, graph breaks and CUDA graphs."""

import copy
import functools
import importlib
import logging
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchgauge as tg
from torchgauge.estimates import devices
from torchgauge.estimates.capture.session import FakeRun
from torchgauge.estimates.compiled import walks
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate
from torchgauge.records.job import Job
from torchgauge.records.oplog import TensorSpec

MIB = 2**20
H100 = "h100-sxm"


def calls(log, phase=None):
    found = (log.calls[event.call] for event in log.events if phase in (None, event.phase))
    return [call for call in found if call.tag != "view"]


def names(log, phase=None):
    return [call.name.partition("::")[2] for call in calls(log, phase)]


def peak(log):
    return max(
        sum(each.nbytes for each in log.allocations if each.born <= at < each.died)
        for at in range(len(log.events))
    )


def finding(log, code):
    return next((each for each in log.findings if each.code == code), None)


def saved_bytes(log):
    """What the forward pass made and the backward pass finds."""
    start = next(at for at, event in enumerate(log.events) if event.phase == "backward")
    return sum(each.nbytes for each in log.allocations if 0 <= each.born < start < each.died)


def check_lives(log):
    """Every operand is alive when it is used, and whatever is read was written or was there before."""
    written = set()
    for at, event in enumerate(log.events):
        call = log.calls[event.call]
        assert len(event.operands) == len(call.inputs) + len(call.outputs or ())
        for storage in event.operands:
            assert log.storages[storage].born <= at < log.storages[storage].died, (at, call.name)
        for storage in set(event.reads) - written - set(event.writes):
            assert log.storages[storage].born < 0 or log.storages[storage].nbytes <= 4096, (at, call.name)
        written.update(event.writes)


@pytest.fixture
def compiled(capture):
    """The log of `function`, compiled, on tensors of these shapes."""

    def run(function, *shapes, on=H100, dtype=torch.float32, **options):
        def setup():
            call, tensors = torch.compile(function, **options), [torch.randn(s, dtype=dtype) for s in shapes]
            return lambda: call(*tensors)

        log = capture(setup, on=on)
        check_lives(log)
        return log

    return run


@pytest.fixture
def trained(capture):
    """The log of a training step of the model that `make()` returns."""

    def run(make, shape, how=tg.compile, on=H100):
        def setup():
            model, x = make(), torch.randn(shape)
            call, optimizer = how(model), torch.optim.SGD(model.parameters(), lr=0.1)

            def step():
                call(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

            return step

        log = capture(setup, on=on)
        check_lives(log)
        return log

    return run


def mlp(width=256, layers=2):
    parts = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(layers)]
    return nn.Sequential(*sum(parts, ()))


@pytest.mark.parametrize("on", ["t4", "cpu"])
def test_a_chain_fuses_into_one_reduction(compiled, on):
    log = compiled(lambda t: (t.sin() * t.cos() + t.exp() * t.tanh()).sum(), (512, 512), on=on)
    # A GPU sums in two stages, to keep all its units busy.
    assert names(log) == ["region", *["reduction"] * (1 + (on == "t4"))]
    assert peak(log) == pytest.approx(MIB, rel=0.01) and peak(log.uncompiled) >= 4 * MIB
    assert finding(log, "compiler-modelled") and not finding(log, "priced-as-eager")
    assert bool(finding(log, "compiler-not-followed")) == (on == "cpu")


def test_a_norm_and_what_is_around_it_are_one_pass(compiled):
    log = compiled(lambda x, y: functional.layer_norm(x + y, (1024,)).relu(), (4096, 1024), (4096, 1024))
    _, kernel = calls(log)
    assert kernel.args[-2:] == (4096, 1024)
    assert [each.nbytes for each in (*kernel.inputs, *kernel.outputs)] == [16 * MIB] * 3


def test_a_kernel_reads_only_what_it_uses_and_dead_code_goes(compiled):
    def step(table):
        table.exp().sum()
        return functional.embedding(torch.arange(8, device=table.device), table * 2)

    _, kernel = calls(compiled(step, (100_000, 64)))
    assert sum(each.nbytes for each in kernel.inputs) == 8 * 64 * 4


def test_a_result_takes_over_the_buffer_of_a_product(compiled):
    log = compiled(lambda x, w: (x @ w).relu() * 2, (1024, 1024), (1024, 1024))
    assert names(log) == ["region", "mm", "pointwise"] and peak(log) == 12 * MIB


def test_a_write_to_a_slice_of_an_input_moves_only_the_slice(compiled):
    def step(cache, new):
        cache[:, 5] = new * 2

    _, kernel = calls(log := compiled(step, (64, 1024, 64), (64, 64)))
    assert sum(each.nbytes for each in kernel.outputs) == 64 * 64 * 4 and peak(log) < 17 * MIB


@pytest.mark.parametrize(("rows", "columns"), [(4096, 50264), (128, 50257)])
def test_a_product_is_padded_where_arithmetic_bounds_it(compiled, rows, columns):
    """As GPT-2's last product was on an H100."""
    log = compiled(functional.linear, (rows, 768), (50257, 768), dtype=torch.bfloat16)
    assert calls(log)[-1].name == "aten::mm" and calls(log)[-1].outputs[0].shape == (rows, columns)


def test_convolutions_run_in_channels_last_without_their_bias(compiled):
    log = compiled(
        lambda *given: functional.conv2d(*given).relu(), (8, 128, 32, 32), (128, 128, 3, 3), (128,)
    )
    assert Counter(names(log)) == {"region": 1, "pointwise": 3, "convolution": 1}
    convolution = next(each for each in calls(log) if each.name == "aten::convolution")
    assert [each.channels_last for each in convolution.inputs] == [True, True]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 256), nn.Linear(64, 256), nn.Linear(256, 64)
        self.norm = nn.RMSNorm(64)

    def forward(self, x):
        y = self.norm(x)
        return x + functional.dropout(self.down(functional.silu(self.gate(y)) * self.up(y)), 0.1)


@pytest.mark.parametrize("make", [lambda: mlp(64, 3), lambda: nn.Sequential(Gated(), Gated())])
def test_as_much_is_saved_as_by_torchs_own_partitioner(trained, make):
    model, x, kept = make(), torch.randn(2048, 64), {}
    before = {each.untyped_storage().data_ptr() for each in (x, *model.parameters())}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    call = torch.compile(model, backend="aot_eager_decomp_partition")
    call(x)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call(x).square().mean()
    torch.compiler.reset()
    real = sum(size for address, size in kept.items() if address not in before)
    log = trained(make, x.shape)
    assert saved_bytes(log) == pytest.approx(real, rel=0.08)
    assert saved_bytes(log) < 0.85 * saved_bytes(log.uncompiled)


def test_checkpointing_saves_less_and_multiplies_again(trained):
    class Blocks(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    def each_block(model):
        for block in model:
            block.compile()
        return model

    plain = trained(lambda: mlp(256, 8), (4096, 256))
    for how in (tg.compile, each_block):
        log = trained(lambda: Blocks(mlp(256, 4) for _ in range(2)), (4096, 256), how)
        assert saved_bytes(log) < saved_bytes(plain) / 4 and peak(log) < 0.8 * peak(plain)
        assert names(log, "backward").count("addmm") == 8 and "gelu_backward" not in names(log)


def in_place(model):
    model.compile()
    return model


def only_forward(model):
    model.forward = tg.compile(model.forward)
    return model


@pytest.mark.parametrize(
    "how", [in_place, only_forward, tg.compile, lambda m: torch.compile()(lambda x: m(x))]
)
def test_every_way_to_ask_gives_the_same_kernels(trained, how):
    log = trained(mlp, (1024, 256), how)
    assert calls(log) == calls(trained(mlp, (1024, 256)))
    assert names(log).count("region") == 2 and {each.issued for each in log.events} == {"eager", "compiled"}
    gradients = sum(each.nbytes for each in log.allocations if each.role == "gradients")
    assert gradients == sum(4 * each.numel() for each in mlp().parameters())


def test_the_module_that_was_compiled_stays_eager(capture):
    def setup():
        model, x = mlp().eval(), torch.randn(8, 256)
        wrapper = copy.deepcopy(torch.compile(model))
        assert not wrapper.training and all(name.startswith("_orig_mod.") for name in wrapper.state_dict())
        return lambda: model(x)

    assert {event.issued for event in capture(setup).events} == {"eager"}


def test_a_compiled_optimizer_passes_over_its_state_once(capture):
    def setup():
        model = mlp(512, 8)
        for each in model.parameters():
            each.grad = torch.zeros_like(each)
        return torch.compile(torch.optim.AdamW(model.parameters(), foreach=True).step)

    log, size = capture(setup), sum(4 * each.numel() for each in mlp(512, 8).parameters())
    kernels = [each for each in calls(log) if each.name == "inductor::pointwise"]
    assert len(kernels) <= 2 and not any("foreach" in each for each in names(log))
    assert sum(spec.nbytes for each in kernels for spec in (*each.inputs, *each.outputs)) == 7 * size


def test_tg_compile_fuses_through_a_gradient(capture):
    def force(x):
        return torch.autograd.grad(x.sin().square().sum(), x)[0]

    def setup():
        call, x = tg.compile(force), torch.randn(1024, 1024, requires_grad=True)
        return lambda: call(x)

    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this torch records such a function with make_fx")
    assert names(capture(setup)) == ["region", "pointwise"]


@torch.compiler.disable
def left_alone(x):
    return x.tanh().tanh()


def reads_a_value(x):
    return x * x.max().item()


def prints(x):
    print(end="")
    return x


def logs(x):
    logging.getLogger("model").debug("here")
    return x


def asks(x):
    torch._dynamo.graph_break()
    return x


def nested(x):
    return prints(x.exp()).exp()


def in_a_loop(x):
    for _ in range(2):
        x = prints(x) * 2
    return x


@pytest.mark.parametrize("middle", [left_alone, reads_a_value, prints, logs, asks, nested, in_a_loop])
def test_graphs_break_where_dynamo_breaks_them(compiled, middle):
    def step(x):
        return middle(x.sin()).cos()

    graphs = []
    torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)(torch.randn(4, 4))
    torch.compiler.reset()
    log = compiled(step, (1024, 1024))
    assert abs(names(log).count("region") - len(graphs)) <= (middle is reads_a_value)
    assert "test_compiled.py" in finding(log, "graph_breaks").message
    assert names(log).count("tanh") == 2 * (middle is left_alone)


def test_a_break_in_a_whole_graph_is_a_warning(compiled):
    assert finding(compiled(nested, (8, 8), fullgraph=True), "graph_breaks").severity == "warning"


def test_a_whole_step_breaks_at_its_backward_pass(capture):
    def setup():
        model, x = mlp(), torch.randn(1024, 256)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile
        def step():
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    check_lives(log := capture(setup))
    assert [names(log, phase).count("region") for phase in ("forward", "backward", "optimizer")] == [1, 1, 1]


def test_a_recurrent_layer_runs_eagerly(trained):
    class Reader(nn.LSTM):
        def forward(self, x):
            return super().forward(x.sin())[0].cos()

    log = trained(lambda: Reader(32, 32), (16, 8, 32))
    assert {each.issued for each in log.events if "rnn" in log.calls[each.call].name} == {"eager"}


def test_libraries_are_told_that_they_are_compiled(compiled):
    answers = []

    def step(x):
        answers.extend(
            [torch.compiler.is_compiling(), torch.compiler.disable(lambda: torch.compiler.is_compiling())()]
        )
        return x + 1

    compiled(step, (8, 8))
    assert answers[:2] == [True, False] and not torch.compiler.is_compiling()


def test_cuda_graphs_replay_both_passes(trained):
    log = trained(mlp, (1024, 256), tg.compile(mode="reduce-overhead"))
    issued = Counter((each.issued, each.phase) for each in log.events if log.calls[each.call].tag != "view")
    # Only the copies of the batch and of the incoming gradient are launched one by one.
    assert issued["compiled", "forward"] == issued["compiled", "backward"] == 1
    assert issued["graph", "forward"] and issued["graph", "backward"] and not issued["graph", "optimizer"]


def test_cuda_graphs_are_skipped_for_a_changed_input(compiled, trained):
    log = compiled(lambda x: x.add_(1).sum(), (512, 512), mode="reduce-overhead")
    assert finding(log, "cuda-graphs-skipped") and {each.issued for each in log.events} == {"compiled"}
    with_buffers = trained(lambda: nn.BatchNorm1d(64), (128, 64), tg.compile(mode="reduce-overhead"))
    assert not finding(with_buffers, "cuda-graphs-skipped")


def test_code_that_was_compiled_before_the_capture_is_said_to_be_eager(capture):
    early = torch.compile(lambda x: x.sin(), backend="eager")
    assert finding(capture(lambda: lambda: early(torch.ones(4))), "priced-as-eager")


def test_what_is_not_followed_is_said(compiled):
    def attention(q):
        return functional.dropout((q @ q.mT / 8).softmax(-1)) @ q

    def said(function=torch.sin, **options):
        return finding(compiled(function, (4, 4, 64, 64), **options), "compiler-not-followed")

    assert "max-autotune" in said(mode="max-autotune").message and "dynamic" in said(dynamic=True).message
    assert "attention" in said(attention).message and not said()
    assert finding(compiled(torch.sin, (8, 8), backend="cudagraphs"), "priced-as-eager")
    assert names(compiled(torch.sin, (8, 8), backend="eager")) == names(
        compiled(torch.sin, (8, 8), disable=True)
    )
    with pytest.raises(RuntimeError, match="fastest"):
        compiled(torch.sin, (8, 8), mode="fastest")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_collectives_stay_between_compiled_graphs(strategy):
    with FakeRun(devices.find(H100), Job(4, parallel=strategy)) as run:
        model, x = nn.Sequential(*(mlp(4096, 1) for _ in range(3))).cuda(), torch.randn(512, 4096).cuda()
        call = torch.compile(model)
        log = run.step(tg.Step(lambda: call(x).sum().backward()))

    def collectives(log):
        return [each for each in calls(log) if each.name.startswith("nccl::")]

    assert collectives(log) == collectives(log.uncompiled) != [] and "gelu" not in names(log)
    assert names(log, "backward").count("region") >= 3 and not finding(log, "graph_breaks")


@pytest.mark.parametrize("pattern", ["mlp.*.compile", "encoder.*.compile", "unet.infer.*.compile"])
def test_peaks_and_launches_are_those_of_an_h100(monkeypatch, request, pattern):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    for switches in (torch.backends.cuda.matmul, torch.backends.cudnn):
        request.addfinalizer(functools.partial(setattr, switches, "allow_tf32", switches.allow_tf32))
    runs = importlib.import_module("h100_runs")
    assert runs.rows(pattern)
    for row in runs.rows(pattern):
        step = PricedStep(runs.capture(row), devices.find(H100))
        result = summarize(step, Estimate(workload="", point={}, variant={}, device=H100, status="ok"))
        assert result.peak_bytes == pytest.approx(row.peak_bytes, rel=0.05)
        assert result.launches == pytest.approx(row.launches, rel=0.3)


MOVES = [
    lambda x, y: x * y,
    lambda x, y: x.tanh(),
    lambda x, y: x.t(),
    lambda x, y: x @ y,
    lambda x, y: x.softmax(-1),
    lambda x, y: x - y.mean(0),
    lambda x, y: x.clone().add_(y),
    lambda x, y: torch.cat([x[64:], y[:64]]),
    lambda x, y: functional.dropout(x),
    lambda x, y: functional.layer_norm(x, (128,)),
    lambda x, y: x.cumsum(1),
    lambda x, y: x.sort(1)[0],
    lambda x, y: x.detach() + y,
    lambda x, y: prints(x),
    lambda x, y: left_alone(x),
    lambda x, y: x.index_add(0, y.argmax(1), y),
    lambda x, y: x.bfloat16().float(),
    lambda x, y: x.flip(0),
]


@pytest.mark.parametrize("seed", range(12))
def test_any_program_keeps_its_products_and_moves_no_more(trained, seed):
    class Program(nn.Linear):
        def forward(self, x):
            rng, values = random.Random(seed), [super().forward(x)]
            for _ in range(12):
                values.append(rng.choice(MOVES)(values[-1], rng.choice(values)))
            return values[-1] + values[0]

    def moved(log):
        kernels = (each for each in calls(log) if each.name != "inductor::region")
        return sum(spec.nbytes for each in kernels for spec in (*each.inputs, *each.outputs))

    log = trained(lambda: Program(128, 128), (128, 128))
    assert names(log).count("mm") == names(log.uncompiled).count("mm")
    assert moved(log) <= moved(log.uncompiled)


def test_a_walk_through_another_visits_the_same_elements():
    def visited(walk):
        places = [walk.offset]
        for length, step in walk.levels:
            places = [place + at * step for place in places for at in range(length)]
        return places

    def walk_of(view):
        operand = TensorSpec(tuple(view.shape), "int64", view.stride())
        return walks.broadcast(TensorSpec(operand.shape, "int64"), operand, view.storage_offset())

    def viewed(x):
        x = x.permute(rng.sample(range(3), 3))
        return rng.choice([x, x[1:], x[:, :, :1].expand(-1, -1, 5), x[:, ::2]])

    rng, exact = random.Random(0), 0
    for _ in range(300):
        first = viewed(torch.arange(4 * 6 * 8).view(4, 6, 8))
        second = viewed(first.clone(memory_format=torch.contiguous_format))
        if not (walk := walks.through(walk_of(second), walk_of(first), first.numel())).irregular:
            assert visited(walk) == second.flatten().tolist()
            exact += 1
    assert exact > 200


@pytest.mark.parametrize("way", ["func.grad", "autograd.grad", "break at the end"])
def test_a_result_that_nothing_reads_is_still_computed(capture, way):
    def setup():
        weight, x = torch.randn(256, 256), torch.randn(64, 256, requires_grad=True)

        def loss(x):
            return (x @ weight).sin().sum()

        def noisy(x):
            result = loss(x)
            print("done")
            return result

        call = torch.compile({"func.grad": torch.func.grad(loss), "autograd.grad": loss}.get(way, noisy))
        return lambda: torch.autograd.grad(call(x), x) if way == "autograd.grad" else call(x)

    assert names(capture(setup)).count("mm") == (1 if way == "break at the end" else 2)


def test_a_reduction_over_broadcast_operands_costs_its_whole_loop(compiled):
    log = compiled(lambda a, b: (a[:, None] - b).square().sum(-1), (2048, 256), (2048, 256))
    device = devices.find(H100)
    assert PricedStep(log, device).device_s > 3 * 2048 * 2048 * 256 / device.flops_per_s["vector"]
