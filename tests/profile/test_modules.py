"""Which module each operator is given to, on unmodified models."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchgauge as tg
from torchgauge._torch import compiler
from torchgauge.studies.gpt import GPT
from torchgauge.traces.model import load
from torchgauge.traces.modules import attribute


@pytest.fixture
def owners(profile_loop, tmp_path):
    """For an operator's name, the module and the pass of each of its calls in one step, in order."""

    def run(step, *models):
        profile_loop(step, *models, steps=1, trace=tmp_path / "t.json")
        trace = load(tmp_path / "t.json")
        found, events = attribute(trace), trace.events

        def of(pattern):
            rows = sorted(events.named(f"{pattern}$").nonzero()[0], key=lambda row: events.start_ns[row])
            paths = [*found.paths, None]
            return [
                (paths[found.module[row]], "backward" if found.backward[row] else "forward") for row in rows
            ]

        return of

    return run


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def wave():
    return Apply(lambda _, x: x.sin())


def leaf():
    return torch.randn(3, 4, requires_grad=True)


def test_backward_and_accumulation_go_to_the_module_of_the_forward_call(owners):
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    of = owners(lambda: net(torch.ones(3, 4)).sum().backward(), net)
    assert of("aten::addmm") == [("Sequential.0", "forward"), ("Sequential.2", "forward")]
    assert of("aten::threshold_backward") == [("Sequential.1", "backward")]
    assert [name for name, _ in of("aten::mm")] == ["Sequential.2", "Sequential.2", "Sequential.0"]
    assert [name for name, _ in of("aten::add_")] == ["Sequential.2"] * 2 + ["Sequential.0"] * 2
    assert of("SumBackward0") == [(None, "backward")]


def test_writing_into_a_view(owners):
    def write(_, x):
        x[:, :2].sin_()
        return x

    net = nn.Sequential(nn.Linear(4, 4), Apply(write), nn.Tanh())
    of = owners(lambda: net(leaf()).sum().backward(), net)
    assert of("aten::cos") == [("Sequential.1", "backward")]


def test_a_shared_module_is_named_under_its_caller(owners):
    shared = wave()
    net = nn.Sequential(nn.Sequential(shared), nn.Sequential(nn.Tanh(), shared))
    of = owners(lambda: net(leaf()).sum().backward(), net)
    assert of("aten::sin") == [("Sequential.0.0", "forward"), ("Sequential.1.1", "forward")]
    assert of("aten::cos") == [("Sequential.1.1", "backward"), ("Sequential.0.0", "backward")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_time_of_the_same_module(owners, reentrant):
    block = nn.Sequential(wave(), nn.Tanh())
    net = Apply(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block)
    of = owners(lambda: net(leaf()).sum().backward(), net)
    assert of("aten::sin") == [("Apply.block.0", "forward"), ("Apply.block.0", "backward")]
    assert of("aten::cos") == [("Apply.block.0", "backward")]


def test_second_order_gradients(owners):
    net, x = nn.Sequential(wave(), nn.Tanh()), leaf()

    def step():
        (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        torch.autograd.grad(first.sum(), x)

    of = owners(step, net)
    assert of("CosBackward0") == [("Sequential.0", "backward")]
    assert of("TanhBackwardBackward0") == [("Sequential.1", "backward")]


def test_parts_called_directly_and_modules_made_in_the_step(profile_loop):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({'a "b"': nn.Linear(4, 4)})

    model, other, another = Pair(), nn.Tanh(), nn.Tanh()
    result = profile_loop(lambda: nn.Softsign()(another(other(model.layers['a "b"'](leaf())))), steps=3)
    assert {each.name: each.calls for each in result.modules if each.kind == "module"} == {
        "Pair": 0, "Pair.layers": 0, "Pair.layers.a _b_": 1, "Tanh": 1, "Tanh#2": 1, "Softsign": 1,
    }  # fmt: skip


def test_a_model_that_is_given_is_a_root_whoever_owns_it(profile_loop):
    owner = Apply(None, part=nn.Sequential(nn.Tanh()))
    result = profile_loop(lambda: owner.part(leaf()), owner.part)
    assert [each.name for each in result.modules[:-2]] == ["Sequential", "Sequential.0"]
    assert result.modules[1].class_name == "Tanh"


def test_an_exported_module_is_the_users(profile_loop):
    net = torch.export.export(nn.Tanh(), (torch.ones(3),)).module()
    assert profile_loop(lambda: net(torch.ones(3))).modules[0].operator_us > 0


def test_rows_add_up_and_trace_shows_the_same(profile_loop, tmp_path):
    model = GPT(1, 16, 2, 32, 8, 0.0, checkpoint=True)
    optimizer, tokens = torch.optim.Adam(model.parameters()), torch.randint(32, (2, 8))

    def step():
        model(tokens, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    result = profile_loop(step, model, trace=tmp_path / "t.json")
    rows = {each.name: each for each in result.modules}
    top = [each for name, each in rows.items() if "." not in name]
    assert [each.name for each in top] == ["GPT", "optimizer", "unattributed"]
    assert sum(each.forward_us + each.backward_us for each in top) == pytest.approx(result.profiled_step_us)
    assert sum(each.operator_us for each in top) == pytest.approx(
        sum(each.self_us for each in result.operators)
    )
    parts = [each for name, each in rows.items() if name.rpartition(".")[0] == "GPT.blocks.0.attn"]
    assert 0 < sum(each.backward_us for each in parts) < rows["GPT.blocks.0.attn"].backward_us
    later = tg.trace(tmp_path / "t.json").results[0]
    assert {each.name: each.backward_us / 2 for each in later.modules} == pytest.approx(
        {name: each.backward_us for name, each in rows.items() if each.kind == "module"}
    )
    assert not any(each.name.startswith(("module", "ProfilerStep")) for each in result.operators)


def test_the_transformer_keeps_its_fast_path(profile_loop):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        result = profile_loop(lambda: layer(torch.ones(2, 3, 8)), layer)
    assert "aten::_transformer_encoder_layer_fwd" in {each.name for each in result.operators}


def broken(_, x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


class OwnCall(nn.Linear):
    def __call__(self, x):
        return super().__call__(x)


def whole(net, backend):
    return torch.compile(net, backend=backend)


def in_place(net, backend):
    net.compile(backend=backend)
    return net


def by_block(net, backend):
    return nn.Sequential(*(torch.compile(block, backend=backend) for block in net))


def in_function(net, backend):
    return torch.compile(lambda x: net(x) + 1, backend=backend)


@pytest.mark.parametrize("how", [whole, in_place, by_block, in_function])
@pytest.mark.parametrize("oddity", ["none", "break", "hook", "call"])
def test_marking_compiles_nothing_more(profile_loop, how, oddity):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    odd = {"break": Apply(broken), "call": OwnCall(4, 4)}.get(oddity, nn.Linear(4, 4))
    if oddity == "hook":
        odd.register_forward_hook(lambda _module, _inputs, output: output * 2)
    net = Apply(lambda self, x: self.inner(x), inner=nn.Sequential(nn.Linear(4, 4), odd))
    run = how(nn.Sequential(net, nn.Tanh()), backend)
    x = leaf()
    run(x).sum().backward()
    before = len(graphs), compiler.frames_compiled()
    result = profile_loop(lambda: run(x).sum().backward())
    assert (len(graphs), compiler.frames_compiled()) == before
    names = [each.name for each in result.modules]
    assert not any(word in name for name in names for word in ("_orig_mod", "Optimized", "GraphModule"))
    assert how is in_function or "Sequential" in names


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_scripted_modules_keep_their_names_and_their_backward_passes(owners):
    parts = (nn.Sequential(nn.Linear(4, 4), each()) for each in (nn.Tanh, nn.Sigmoid))
    net = nn.Sequential(*map(torch.jit.script, parts))
    for _ in range(5):
        net(leaf()).sum().backward()
    of = owners(lambda: net(leaf()).sum().backward(), net)
    assert of("aten::mm") == [("Sequential.1", "backward")] * 2 + [("Sequential.0", "backward")] * 2


@pytest.mark.parametrize("odd", [nn.Linear, OwnCall])
def test_what_is_compiled_in_a_capture_is_what_would_be_without(odd):
    torch._dynamo.reset()
    graphs = []
    run = torch.compile(nn.Sequential(odd(4, 4), nn.Tanh()), backend=lambda g, _: graphs.append(g) or g)
    with tg.profiling() as profiling:
        run(leaf()), run(leaf()), nn.Softsign()(leaf())
    run(leaf())
    assert len(graphs) == 1
    assert {"Sequential", "Softsign"} <= {each.name for each in profiling.record.results[0].modules}
