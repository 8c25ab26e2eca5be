"""Code written for CUDA, captured on a machine that need not have it."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchgauge._torch.cuda_attention import efficient_kernel_groups_heads
from torchgauge.estimates import devices
from torchgauge.estimates.capture.autocast import POLICIES
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate

BLANK = Estimate(workload="w", point={}, variant={}, device="d", status="ok")
GROUPED = "efficient" if efficient_kernel_groups_heads() else "math"


def in_context():
    with torch.device("cuda"):
        return torch.ones(300, 300)


def by_default():
    torch.set_default_device("cuda")
    try:
        return torch.ones(300, 300)
    finally:
        torch.set_default_device(None)
        vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or torch 2.9's `get_default_device` raises from now on


SPELLINGS = {
    "cuda": lambda: torch.ones(300, 300).cuda(),
    "cuda(0)": lambda: torch.ones(300, 300).cuda(0, non_blocking=True),
    "to": lambda: torch.ones(300, 300).to("cuda"),
    "to index": lambda: torch.ones(300, 300).to(torch.cuda.current_device()),
    "to with dtype": lambda: torch.ones(300, 300).half().to("cuda:0", torch.float32, True),
    "to a tensor": lambda: torch.ones(300, 300).to(torch.ones(1, device="cuda")),
    "type_as": lambda: torch.ones(300, 300).type_as(torch.ones(1, device="cuda")),
    "pinned": lambda: torch.ones(300, 300, pin_memory=True).pin_memory().to(device="cuda", non_blocking=True),
    "factory": lambda: torch.randn(
        300, 300, device=torch.device("cuda", 0), generator=torch.Generator("cuda")
    ),
    "from data": lambda: torch.tensor([[1.0] * 300] * 300, device="cuda"),
    "from numpy": lambda: torch.as_tensor(torch.ones(300, 300).numpy(), device="cuda"),
    "like": lambda: torch.ones(2, device="cuda").new_ones(300, 300),
    "legacy": lambda: torch.cuda.FloatTensor(300, 300),
    "legacy type": lambda: torch.ones(300, 300).type(torch.cuda.FloatTensor),
    "deepcopy": lambda: copy.deepcopy(torch.randn(300, 300).cuda()),
    "from meta": lambda: nn.Linear(300, 300, device="meta").to_empty(device="cuda").weight,
    "lazy module": lambda: nn.LazyLinear(300).cuda()(torch.ones(300, 300).cuda()).detach(),
    "module to index": lambda: nn.Linear(300, 300).to(0).weight,
    "context": in_context,
    "default device": by_default,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_to_ask_for_the_gpu_puts_the_tensor_there(capture, spelling):
    def setup():
        x, left_behind = SPELLINGS[spelling](), torch.ones(500, 500)
        assert (x.device, x.is_cuda, x.dtype) == (torch.device("cuda:0"), True, torch.float32)
        assert x.cuda() is x and not left_behind.is_cuda and not x.cpu().is_cuda
        return lambda: (x @ x, left_behind)

    log = capture(setup)
    assert [(call.name, call.place) for call in log.calls] == [("aten::mm", "device")]
    assert sorted(each.nbytes for each in log.allocations) == [360_000, 360_000]


def test_torch_is_as_it_was_afterwards(capture):
    before = torch.cuda.is_available(), torch.Generator, torch.compile
    capture(lambda: lambda: functional.dropout(torch.ones(4).cuda()))
    assert (torch.cuda.is_available(), torch.Generator, torch.compile) == before
    assert (torch.ones(200, 200) @ torch.ones(200, 200))[0, 0] == 200


def test_a_mixed_precision_training_step_runs_the_operators_of_a_gpu(capture, operators):
    def setup():
        net = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(288, 4)
        ).cuda()
        optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler()
        x, y = torch.randn(2, 3, 8, 8, device="cuda"), torch.zeros(2, dtype=torch.long, device="cuda")

        def step():
            with torch.autocast("cuda"):
                loss = functional.cross_entropy(net(x), y)
            assert loss.dtype == torch.float32
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step

    log = capture(setup)
    forward, update = operators(log, "forward"), operators(log, "optimizer")
    assert forward["cudnn_batch_norm"] == forward["native_dropout"] == 1
    assert update["_foreach_addcdiv_"] == update["_foreach_norm"] == 1 and not update["addcdiv_"]
    assert {call.inputs[1].dtype for call in log.calls if call.name in ("aten::convolution", "aten::mm")} == {
        "float16"
    }
    assert not [call for call in log.calls if call.place == "transfer"]
    assert not [finding for finding in log.findings if finding.severity == "warning"]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autocast_follows_cudas_lists(capture, context):
    def step():
        x = torch.randn(8, 8, device="cuda")
        with context(), torch.autocast("cuda", torch.bfloat16):
            y = x @ x
            results = (
                y,
                y.softmax(1),
                y.sum(),
                functional.layer_norm(y, [8]),
                y.exp(),
                y.relu(),
                y.addcmul(y, x),
            )
            assert [each.dtype == torch.float32 for each in results] == [
                False,
                True,
                True,
                True,
                True,
                False,
                True,
            ]
            assert (x.cpu() @ x.cpu()).dtype == torch.float32
            with torch.autocast("cuda", enabled=False):
                assert (x @ x).dtype == torch.float32

    capture(lambda: step)


def test_autocast_casts_a_weight_once_per_region(capture, operators):
    def setup():
        net, x = nn.Linear(8, 8).cuda(), torch.randn(8, 8, device="cuda").half()
        return torch.autocast("cuda")(lambda: net(net(net(x))))

    assert operators(capture(setup))["_to_copy"] == 2


def test_the_autocast_lists_cover_those_of_the_installed_torch():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macros = {
        "LOWER_PRECISION_FP": "lower",
        "FP32": "float32",
        "FP32_SET_OPT_DTYPE": "float32_result",
        "PROMOTE": "widest",
    }
    for macro, policy in macros.items():
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)+.*)", header).group(1)
        assert set(re.findall(r"_\((\w+)", body)) <= set(POLICIES[policy].split())


@pytest.mark.parametrize(
    ("dtype", "options", "kernels"),
    [
        (torch.float16, {"dropout_p": 0.1, "is_causal": True}, ("efficient", "flash", "cudnn")),
        (torch.float16, {"masked": True}, ("efficient", "efficient", "cudnn")),
        (torch.float16, {"enable_gqa": True}, (GROUPED, "flash", "cudnn")),
        (torch.float16, {"enable_gqa": True, "masked": True}, (GROUPED, GROUPED, "cudnn")),
        (torch.float32, {"dropout_p": 0.1}, ("efficient",) * 3),
        (torch.float32, {"enable_gqa": True}, (GROUPED,) * 3),
        (torch.float64, {}, ("math",) * 3),
    ],
)
def test_one_capture_gives_each_gpu_its_own_attention_kernel(capture, dtype, options, kernels):
    def setup():
        query = torch.randn(2, 8, 100, 64, device="cuda", dtype=dtype, requires_grad=True)
        key = query[:, :2] if options.get("enable_gqa") else query
        mask = torch.ones(100, 100, dtype=torch.bool, device="cuda") if options.pop("masked", False) else None
        return lambda: (
            functional.scaled_dot_product_attention(query, key, key, mask, **options).sum().backward()
        )

    log = capture(setup)
    found = [
        summarize(PricedStep(log, devices.find(name)), BLANK).attention for name in ("t4", "a40", "h100-sxm")
    ]
    assert found == [[kernel] for kernel in kernels]


def test_the_users_choice_of_attention_kernel_holds(capture, operators):
    def step():
        query = torch.randn(2, 8, 100, 64, device="cuda").half()
        with sdpa_kernel(SDPBackend.MATH):
            functional.scaled_dot_product_attention(query, query, query)

    assert operators(capture(lambda: step))["bmm"] == 2


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_one_cudnn_call_each_way(capture, operators, layer):
    def setup():
        net, x = layer(16, 32, 2, batch_first=True, bidirectional=True).cuda(), torch.randn(3, 50, 16).cuda()

        def step():
            packed = nn.utils.rnn.pack_padded_sequence(
                x @ net.weight_ih_l0[:16], [50, 20, 5], batch_first=True
            )
            assert net(packed)[0].data.shape == (75, 64)
            y = net(x)[0]
            assert y.shape == (3, 50, 64)
            y.sum().backward()

        return step

    counts = operators(capture(setup))
    assert (counts["_cudnn_rnn"], counts["_cudnn_rnn_backward"]) == (2, 1)


def test_tf32_is_read_when_the_product_runs(capture):
    def step():
        x = torch.randn(64, 64, device="cuda")
        for precision in ("tf32", "none"):
            torch.backends.cuda.matmul.fp32_precision = precision
            x @ x

    assert [call.tf32 for call in capture(lambda: step).calls if call.name == "aten::mm"] == [True, False]


def test_a_workload_that_never_names_a_device_is_taken_to_be_on_it(capture, operators):
    def setup():
        net, x = nn.Linear(64, 64), torch.randn(8, 64)
        optimizer = torch.optim.Adam(net.parameters())
        return lambda: (net(x).sum().backward(), optimizer.step())

    log = capture(setup)
    assert operators(log)["_foreach_lerp_"] == 1
    assert {call.place for call in log.calls if call.name == "aten::addmm"} == {"device"}
    assert [finding.code for finding in log.findings] == ["assumed-on-device"]


def test_copies_to_and_from_the_host_are_transfers_that_wait(capture):
    def setup():
        x, weight = torch.randn(512, 512), torch.randn(512, 512).cuda()
        return lambda: (x.cuda(non_blocking=True) @ weight).cpu().numpy()

    moves = [call.waits for call in capture(setup).calls if call.place == "transfer"]
    assert moves == [False, True]


def test_a_checkpoint_saved_on_the_cpu_loads_onto_the_gpu(capture, tmp_path):
    torch.save(nn.Linear(300, 300).state_dict(), tmp_path / "net.pt")

    def setup():
        net, state = nn.Linear(300, 300).cuda(), torch.load(tmp_path / "net.pt", map_location="cuda")
        assert state["weight"].is_cuda
        net.load_state_dict(state)
        return lambda: net(net.weight)

    assert sum(each.nbytes for each in capture(setup).allocations if each.born < 0) == 4 * 300 * 301


def test_a_wrapper_subclass_on_the_gpu_is_followed_through_backward(capture, operators):
    def setup():
        net, items = nn.Linear(256, 256).cuda(), [torch.randn(rows, 256) for rows in (100, 300)]
        batch = torch.nested.nested_tensor(items, layout=torch.jagged, device="cuda")
        return lambda: net(batch).values().sum().backward()

    log = capture(setup)
    assert [call.inputs[1].shape for call in log.calls if call.name == "aten::addmm"] == [(400, 256)]
    assert operators(log, "backward")["mm"] == 1


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_recurrent_cell_is_two_products_and_a_fused_kernel(capture, operators, name):
    def setup():
        cell, x = getattr(nn, f"{name.upper()}Cell")(256, 128).cuda(), torch.randn(64, 256).cuda()
        return lambda: cell(x)[0].sum().backward()

    log = capture(setup)
    forward = operators(log, "forward")
    assert (forward["mm"], forward[f"_thnn_fused_{name}_cell"], forward["sigmoid_"]) == (2, 1, 0)
    assert not summarize(PricedStep(log, devices.find("t4")), BLANK).unpriced


def test_offloaded_activations_leave_the_gpu(capture):
    def activations(context):
        def setup():
            net, x = (
                nn.Sequential(*(nn.Linear(512, 512) for _ in range(9))).cuda(),
                torch.randn(512, 512).cuda(),
            )

            def step():
                with context:
                    loss = net(x).sum()
                loss.backward()

            return step

        return sum(each.nbytes for each in capture(setup).allocations if each.role == "activations") // 2**20

    assert activations(torch.enable_grad()) == 8
    assert activations(torch.autograd.graph.save_on_cpu(pin_memory=True)) == 0


def test_rms_norm_has_second_order_gradients(capture):
    def setup():
        norm, x = nn.RMSNorm(512).cuda(), torch.randn(64, 512, device="cuda", requires_grad=True)

        def step():
            slopes = torch.autograd.grad(norm(x).sum(), [x, norm.weight], create_graph=True)
            sum(each.square().sum() for each in slopes).backward()
            assert (x.grad.shape, norm.weight.grad.shape) == ((64, 512), (512,))

        return step

    assert not capture(setup).findings


def test_an_input_left_on_the_cpu_is_a_finding(capture):
    def setup():
        net, x = nn.Linear(512, 512).cuda(), torch.randn(64, 512)
        return lambda: net(x)

    assert [finding.code for finding in capture(setup).findings] == ["mixed-devices"]


def test_a_long_causal_mask_is_recognised(capture):
    def setup():
        net = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, batch_first=True), 1).cuda()
        x, mask = torch.randn(2, 512, 64).cuda(), nn.Transformer.generate_square_subsequent_mask(512, "cuda")
        return lambda: net(x, mask)

    log = capture(setup)
    (call,) = (each for each in log.calls if "attention" in each.name)
    assert not log.findings and (call.args[3], call.args[6]) == (None, True)
