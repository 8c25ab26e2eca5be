"""A capture against a real run of the same code, and what it does without values."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torchgauge._torch.fakes import TorchDispatchMode
from torchgauge.estimates.capture.calls import describe
from torchgauge.estimates.capture.reads import CannotCapture
from torchgauge.estimates.memory import held_bytes
from torchgauge.estimates.steps import estimated_peak, works_of
from torchgauge.records.oplog import ROLES


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(128, 512), nn.ReLU(inplace=True), nn.Linear(512, 128)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList([Block(), Block()]), reentrant

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def training(make, *shape):
    def setup():
        net, x = make(), torch.randn(shape, requires_grad=True)
        optimizer = torch.optim.Adam(net.parameters())

        def step():
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return setup


def second_order():
    net, x = (
        nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 1)),
        torch.randn(512, 128, requires_grad=True),
    )
    return lambda: torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().sum().backward()


def from_library(name):
    def setup():
        library = pytest.importorskip(name)
        if name == "transformers":
            config = library.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=512)
            net, ids = library.GPT2LMHeadModel(config).eval(), torch.randint(512, (2, 96))
            return lambda: net(ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        if name == "timm":
            net = library.create_model("convnext_atto", drop_path_rate=0.1, depths=(1, 1, 1, 1))
        else:
            net = library.models.resnet.ResNet(library.models.resnet.BasicBlock, [1, 1, 1, 1])
        x = torch.randn(2, 3, 64, 64)
        return lambda: net(x).sum().backward()

    return setup


SETUPS = {
    "plain": training(Net, 1024, 128),
    "checkpointed": training(lambda: Net(False), 1024, 128),
    "reentrant": training(lambda: Net(True), 1024, 128),
    "attention": training(lambda: nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 8, 96, 64),
    "second order": second_order,
    **{name: from_library(name) for name in ("torchvision", "timm", "transformers")},
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append(describe(func, args, kwargs or {}, result))
        return result


def outline(calls):
    kept = (call for call in calls if call.tag != "view" and call.name.startswith("aten::"))
    return [(call.name, [(spec.shape, spec.dtype) for spec in call.inputs]) for call in kept]


@pytest.mark.parametrize("name", SETUPS)
def test_the_log_holds_the_operators_of_a_real_run(capture, name):
    step = SETUPS[name]()
    step()
    with Recorder() as real:
        step()
    log = capture(SETUPS[name], "cpu")
    assert outline(log.calls[event.call] for event in log.events) == outline(real.calls)
    assert not log.findings
    assert "unknown" not in {work.kind for work in works_of(log)}


@pytest.mark.parametrize("name", ["plain", "checkpointed", "reentrant", "attention", "second order"])
def test_peak_memory_and_flops_match_a_real_run(capture, toy_cpu, real_peak, name):
    real = real_peak(SETUPS[name])
    log = capture(SETUPS[name], "cpu")
    works = works_of(log)
    assert estimated_peak(log, toy_cpu) == pytest.approx(real, rel=0.02)
    if name != "second order":  # torch's counter has module hooks that `autograd.grad` rejects
        step = SETUPS[name]()
        step()
        with FlopCounterMode(display=False) as counter:
            step()
        assert sum(works[event.call].matrix_flops for event in log.events) == counter.get_total_flops()


def test_memory_is_split_by_role(capture, toy_cpu):
    log = capture(training(Net, 1024, 128), "cpu")
    most = dict(zip(ROLES, held_bytes(log, works_of(log), toy_cpu).max(1), strict=True))
    weights = 4 * sum(each.numel() for each in Net().parameters())
    assert most["parameters"] == weights
    assert most["optimizer_state"] == 2 * weights + 8 * 4
    assert most["gradients"] == weights + 4 * 1024 * 128
    assert most["inputs"] == 4 * 1024 * 128
    assert most["activations"] == pytest.approx(4 * 1024 * (2 * 512 + 2 * 128), abs=64)


@pytest.mark.parametrize("on", ["cpu", "t4"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_modules_are_ordered_and_own_their_backward_operators(capture, reentrant, on):
    log = capture(training(lambda: Net(reentrant), 1024, 128), on)
    order = {
        name: " ".join(each).replace("Net.blocks.", "")
        for name in ("forward_pre", "forward_post", "backward_pre", "backward_post")
        if (each := getattr(log.module_order, name))
    }
    assert order == {
        "forward_pre": "Net 0 0.up 0.act 0.down 1 1.up 1.act 1.down",
        "forward_post": "0.up 0.act 0.down 0 1.up 1.act 1.down 1 Net",
        "backward_pre": "Net 1 1.down 1.act 1.up 0 0.down 0.act 0.up",
        "backward_post": "1.down 1.act 1.up 1 0.down 0.act 0.up 0 Net",
    }
    owners = [event.module for event in log.events if log.calls[event.call].name == "aten::mm"]
    assert owners == [f"Net.blocks.{at}.{layer}" for at in (1, 0) for layer in ("down", "down", "up", "up")]


def test_a_shared_module_is_named_under_its_caller_and_twin_roots_differ(capture):
    def setup():
        shared, x = nn.Linear(4, 4), torch.ones(4)
        net, other = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), nn.Sequential(nn.ReLU())
        return lambda: other(net(x))

    called = [name for name in capture(setup).module_order.forward_pre if name.endswith(".0")]
    assert called == ["Sequential.0", "Sequential.0.0", "Sequential.1.0", "Sequential#2.0"]


def test_small_values_stay_real(capture, operators):
    def setup():
        rates, mask = torch.linspace(0, 1, 5), torch.ones(64, 2048, dtype=torch.long, device="cuda")
        assert [each.item() for each in rates] == rates.tolist() == [0, 0.25, 0.5, 0.75, 1]
        x = torch.randn(512, 512, device="cuda")

        def step():
            assert mask.all() and int(mask.sum()) == 64 * 2048
            assert x[torch.arange(512, device="cuda") < 7].shape == (7, 512)
            for rate in (0.0, 1.0, 0.0):
                if not torch.rand([]) < rate:
                    x @ x

        return step

    log = capture(setup)
    assert operators(log)["mm"] == 2 and not log.findings


@pytest.mark.parametrize("width", [2, 512])
@pytest.mark.parametrize(
    ("use", "code"),
    [
        (lambda y: 1 if y.sum() > 0 else 2, "data-dependent"),
        (lambda y: 1 if y.sum().item() > 0 else 2, "data-dependent"),
        (lambda y: y[y > 0], "data-dependent"),
        (lambda y: y.argmax(1).tolist(), "data-dependent"),
        (lambda y: y.nonzero(), "data-dependent"),
        (lambda y: y.unique(), "data-dependent"),
        (lambda y: f"{y.mean():.2f}", "value-read"),
        (lambda y: y.detach().numpy().__setitem__(0, 1), "value-read"),
    ],
)
def test_reading_activations_is_a_finding_at_the_users_line(capture, use, code, width):
    def setup():
        net, x = nn.Linear(width, width), torch.randn(8, width)
        return lambda: use(net(x))

    (finding,) = capture(setup, "cpu").findings
    assert finding.code == code
    assert finding.evidence["line"] == f"test_capture.py:{use.__code__.co_firstlineno}"


def test_a_size_that_setup_takes_from_absent_values_is_a_finding(capture):
    def setup():
        data = nn.init.trunc_normal_(torch.empty(512, 512))
        rows = data[data > 0]
        return lambda: rows * 2

    assert [finding.evidence["source"] for finding in capture(setup, "cpu").findings] == [
        "rows = data[data > 0]"
    ]


def test_a_guard_against_overflow_lets_the_step_go_on(capture, operators):
    def setup():
        net, x = nn.Linear(512, 512), torch.randn(8, 512)

        def step():
            y = net(x)
            assert torch.isfinite(y).all() and not torch.isnan(y).any()
            if not (~torch.isfinite(y)).any():
                y.sum().backward()

        return step

    assert operators(capture(setup, "cpu"), "backward")["mm"] == 1


@pytest.mark.parametrize("width", [2, 512])
def test_checks_that_would_raise_are_taken_to_pass(capture, operators, width):
    def setup():
        net, x = nn.Linear(width, width), torch.randn(8, width)

        def step():
            y = net(x)
            assert (y.softmax(1) >= 0).all(), "negative"
            if not (y < 1e9).all() or not torch.equal(y, y):
                raise ValueError
            if y.isinf().any():
                raise ValueError
            torch.distributions.Normal(y, y.exp()).log_prob(x).sum().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)

        return step

    log = capture(setup, "cpu")
    assert not log.findings and operators(log, "backward")["mm"] == 1


def test_a_check_on_exact_values_still_fails(capture):
    def step():
        assert (torch.arange(4) > 0).all(), "has a zero"

    with pytest.raises(AssertionError, match="has a zero"):
        capture(lambda: step, "cpu")


def test_a_module_called_in_another_thread_is_refused(capture):
    with ThreadPoolExecutor(1) as pool, pytest.raises(CannotCapture, match="another thread"):
        capture(lambda: lambda: pool.submit(nn.ReLU(), torch.ones(4)).result(), "cpu")


def test_tokens_are_routed_to_experts_as_random_scores_would_route_them(capture):
    def setup():
        router, expert, x = nn.Linear(256, 8), nn.Linear(256, 256), torch.randn(4000, 256)

        def step():
            chosen = router(x).topk(2).indices
            return [expert(x[torch.where(chosen == number)[0]]) for number in range(8)]

        return step

    log = capture(setup, "cpu")
    rows = [
        log.calls[event.call].outputs[0].shape[0]
        for event in log.events
        if log.calls[event.call].name == "aten::addmm"
    ]
    assert sum(rows[1:]) == 8000 and 850 < min(rows[1:]) <= max(rows[1:]) < 1150


def endless(y):
    while not y.max() < 0:
        pass


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (endless, "loops until the data"),
        (torch.unique, "depends on activations"),
        (torch.Tensor.to_sparse, "sparse"),
    ],
)
def test_what_cannot_be_followed_is_an_error_at_the_users_line(capture, use, words):
    with pytest.raises(CannotCapture, match=words) as error:
        capture(lambda: lambda: use(torch.randn(4096, 4096)), "cpu")
    assert "test_capture.py:" in str(error.value)


def test_a_shape_error_is_torchs_own(capture):
    with pytest.raises(RuntimeError, match="512"):
        capture(lambda: lambda: torch.randn(512, 512) @ torch.randn(3, 512), "cpu")


def test_results_written_into_given_tensors_get_their_shapes(capture):
    def step():
        x, out = torch.randn(600, 500), torch.empty(0)
        assert torch.mm(x, x.t(), out=out) is out and out.shape == (600, 600)
        assert out.resize_(700, 700).shape == (700, 700) and x.t_().shape == (500, 600)

    capture(lambda: step, "cpu")


def test_a_terabyte_needs_no_memory(capture):
    log = capture(lambda: lambda: torch.ones(2**19, 2**19).add_(1).sum(), "cpu")
    assert max(each.nbytes for each in log.allocations) == 2**40


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_function_transforms_and_scripts_are_followed(capture, operators):
    def setup():
        net, x = torch.jit.script(nn.Linear(256, 256).cuda()), torch.randn(64, 256).cuda()
        return lambda: torch.func.vmap(torch.func.grad(lambda row: row.to("cuda").sin().sum()))(
            net(x).detach()
        )

    log = capture(setup)
    assert operators(log)["addmm"] == operators(log)["sin"] == operators(log)["cos"] == 1
    assert [finding.code for finding in log.findings] == ["priced-as-eager"]
