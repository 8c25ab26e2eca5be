"""Checks of what a step changes, and of steps that draw random numbers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchgauge as tg
from torchgauge._torch import draws, settings

TRAINING = """
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

@tg.workload(compare={{"v": {variants}}})
def work(v):
    has = v.split("+").__contains__
    rate = 0.0 if has("no_dropout") else 0.3 if has("other_dropout") else 0.1
    net = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(rate), nn.Linear(64, 10))
    x, y = torch.randn(64, 32), torch.randint(10, (64,))
    x, y = (x[:32], y[:32]) if has("half_batch") else (x, y)
    net[1].bias.requires_grad_(not has("frozen"))
    if has("bf16_weights"):
        net, x = net.bfloat16(), x.bfloat16()
    optimizer = torch.optim.AdamW(
        net.parameters(), 2e-3 if has("double_rate") else 1e-3, fused=has("fused") or None,
        weight_decay=0 if has("no_decay") else 0.1, betas=(0.5 if has("other_beta") else 0.9, 0.999),
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, enabled=has("fp16"))
    call = torch.compile(net, backend="aot_eager") if has("compiled") else net
    parts = 2 if has("halves") else 1
    def step():
        total = 0
        for inputs, labels in zip(x.chunk(parts), y.chunk(parts)):
            with torch.autocast("cpu", torch.half if has("fp16") else None, has("bf16") or has("fp16")):
                if has("checkpoint"):
                    again = not has("redrawn")
                    scores = checkpoint(call, inputs, use_reentrant=False, preserve_rng_state=again)
                else:
                    scores = call(inputs)
                loss = F.cross_entropy(scores, labels) / parts
            if not has("no_backward"):
                scaler.scale(loss * parts if has("unaveraged") else loss).backward()
            total += loss.detach()
        if not has("no_update"):
            scaler.step(optimizer)
            scaler.update()
        if not has("stale"):
            optimizer.zero_grad(set_to_none=not has("zeros"))
        return total
    return step
"""
BRIEF = {"rounds": 2, "budget": 0.01, "warmup": 0, "max_warmup": 0.05}


def fates(results):
    return {next(iter(each.variant.values())): each.agreement or each.status for each in results[1:]}


def test_right_ways_to_train_are_confirmed(run):
    right = ["fused+zeros", "bf16", "bf16_weights", "fp16+fused", "halves", "checkpoint", "compiled+halves"]
    results = run(TRAINING.format(variants=["plain", *right]))
    assert fates(results) == dict.fromkeys(right, "confirmed")


def test_wrong_ways_to_train_are_mismatches(run):
    mistakes = ["no_backward", "no_update", "half_batch", "frozen", "double_rate", "stale", "no_dropout"]
    wrong = [f"bf16+{each}" for each in mistakes]
    wrong += ["no_decay", "other_beta", "other_dropout", "halves+unaveraged", "checkpoint+redrawn"]
    results = run(TRAINING.format(variants=["plain", *wrong]))
    assert fates(results) == dict.fromkeys(wrong, "mismatch")
    assert "Sequential.1.bias is not trained" in results[4].findings[0].message


def test_parameters_are_followed_however_the_step_is_written(run):
    results = run("""
        @tg.workload(compare={"v": ["optimizer", "by_hand", "taken", "joined", "new_tensors", "joined_fast"]})
        def work(v):
            a, b, x = torch.randn(16, 16), torch.randn(16, 16), torch.randn(8, 16)
            weights = [torch.cat([a, b], 1)] if "joined" in v else [a, b]
            weights[:] = [each.clone().requires_grad_() for each in weights]
            optimizer = torch.optim.SGD(weights, 0.2 if v == "joined_fast" else 0.1) if v[0] in "oj" else None
            def step():
                loss = (x @ torch.cat(weights, 1)).tanh().square().mean()
                if optimizer:
                    loss.backward(), optimizer.step(), optimizer.zero_grad()
                elif v == "by_hand":
                    (2 * loss).backward()
                    for each in weights:
                        each.data -= 0.05 * each.grad
                        each.grad = None
                else:
                    taken = torch.autograd.grad(loss, weights)
                    new = [(w - 0.1 * g).detach() for w, g in zip(weights, taken)]
                    for at, each in enumerate(new):
                        if v == "taken":
                            weights[at].data.copy_(each)
                        else:
                            weights[at] = each.requires_grad_()
            return step
    """)
    assert fates(results) == {
        **dict.fromkeys(["by_hand", "taken", "joined"], "confirmed"),
        "new_tensors": "unconfirmed",
        "joined_fast": "mismatch",
    }
    assert not any(finding.code == "no_output" for each in results[:4] for finding in each.findings)


def test_an_update_that_comes_every_few_calls_is_awaited(run):
    results = run("""
        import itertools

        @tg.workload(compare={"rate": [0.1, 0.1 + 1e-9, 0.11]})
        def work(rate):
            net, x, count = torch.nn.Linear(8, 8), torch.randn(4, 8), itertools.count(1)
            optimizer = torch.optim.SGD(net.parameters(), rate)
            def step():
                net(x).sum().backward()
                if next(count) % 8 == 0:
                    optimizer.step(), optimizer.zero_grad()
            return step
    """)
    assert list(fates(results).values()) == ["confirmed", "mismatch"]


def test_dropout_excuses_nothing(run):
    results = run("""
        @tg.workload(compare={"v": ["layer", "halves", "script", "identity", "negated", "eval", "halves*"]})
        def work(v):
            layer, x = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), torch.randn(4, 16, 32)
            layer = tg.jit_script(layer) if v == "script" else layer.train(v != "eval")
            if "halves" in v:
                return lambda: torch.cat([layer(part) for part in x.chunk(2)]) * (1.01 if "*" in v else 1)
            return {"identity": lambda: x, "negated": lambda: -layer(x)}.get(v, lambda: layer(x))
    """)
    assert list(fates(results).values()) == ["confirmed"] * 2 + ["mismatch"] * 4


@pytest.mark.parametrize(
    ("baseline", "variant", "fate"),
    [
        ("x + torch.randn(64, 64)", "1.05 * x + torch.randn(64, 64)", "mismatch"),
        ("x + 0.01 * torch.randn(64, 64)", "-x + 0.01 * torch.randn(65, 64)[1:]", "mismatch"),
        ("x + torch.randn(64, 64)", "x", "mismatch"),
        ("(torch.manual_seed(0), F.dropout(x))[1]", "F.dropout(x.flip(0)).flip(0)", "confirmed"),
        ("torch.cdist(x, x, compute_mode='donot_use_mm_for_euclid_dist')", "torch.cdist(x, x)", "confirmed"),
        ("torch.cdist(x, x)", "(x[:, None] - x).norm(dim=-1)", "confirmed"),
        ("x.square().mean()", "x[:60].bfloat16().square().mean()", "unconfirmed"),
    ],
)
def test_what_randomness_and_rounding_do_and_do_not_explain(pair, baseline, variant, fate):
    assert fates(pair(baseline, variant)) == {"variant": fate}


@pytest.mark.parametrize(
    "pick", ["y.argmax(1)", "y.t().topk(3, 0).indices", "y > 0", "(y * 9).round().long()"]
)
def test_integers_may_differ_only_at_near_ties(run, pick):
    results = run(f"""
        @tg.workload(compare={{"v": ["single", "half", "one_wrong"]}})
        def work(v):
            net, x = torch.nn.Linear(64, 200), torch.randn(512, 64)
            def step():
                with torch.autocast("cpu", enabled=v != "single"):
                    y = net(x)
                if v == "one_wrong":
                    y[7] = -y[7]
                return {pick}
            return step
    """)
    assert fates(results) == {"half": "confirmed", "one_wrong": "mismatch"}
    assert "nearly tie" in results[1].findings[0].message


@pytest.mark.parametrize("shared", [True, False])
def test_compare_checks_training_in_this_process_and_puts_the_model_back(shared):
    torch.manual_seed(0)
    original, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)), torch.randn(16, 8)
    weight, one = original[0].weight.clone(), torch.optim.Adam(original.parameters())

    def make(parts=1, update=True, rows=16):
        net = original if shared else copy.deepcopy(original)
        optimizer = one if shared else torch.optim.Adam(net.parameters())

        def step():
            optimizer.zero_grad()
            for part in x[:rows].chunk(parts):
                (net(part).square().mean() / parts).backward()
            if update:
                optimizer.step()

        return step

    steps = {"plain": make(), "halves": make(2), "no_update": make(update=False), "few": make(rows=8)}
    record = tg.compare(steps, **BRIEF)
    assert fates(record.results) == {"halves": "confirmed", "no_update": "mismatch", "few": "mismatch"}
    assert torch.equal(original[0].weight, weight) and not one.state


def test_a_fused_attention_kernel_keeps_its_weights_as_dropout_does():
    inputs = [torch.randn(1, 2, 8, 4, requires_grad=True) for _ in range(3)]
    with draws.KeptMasks():
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.2)[0]
        plain = F.scaled_dot_product_attention(*inputs, dropout_p=0.2)
        found = [(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in (fused, plain)]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(plain, F.scaled_dot_product_attention(*inputs) / 0.8)


def test_cudnn_uses_tf32_by_default_and_products_do_not():
    with torch._subclasses.FakeTensorMode():
        on_gpu = torch.empty(1, device="cuda")
    operators = ["convolution", "convolution_backward", "_cudnn_rnn", "mm", "add"]
    assert [settings.uses_tf32(each, on_gpu) for each in operators] == [True, True, True, False, False]
    assert not settings.uses_tf32("convolution", torch.empty(1))


@pytest.mark.gpu
def test_a_convolution_in_tf32_agrees_with_its_formula(pair):
    setup = "x, w = torch.randn(8, 256, 32, 32, device='cuda'), torch.randn(256, 256, device='cuda')"
    _, variant = pair("torch.einsum('oc,bchw->bohw', w, x)", "F.conv2d(x, w[..., None, None])", setup)
    assert variant.agreement == "confirmed"


def test_ways_to_step_an_optimizer(run):
    names = ["plain", "closure", "compiled", "held_autocast", "no_schedule"]
    results = run(f"""
        import contextlib

        @tg.workload(compare={{"v": {names}}})
        def work(v):
            net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
            x, optimizer = torch.randn(32, 16), torch.optim.AdamW(net.parameters(), 3e-4)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.1)
            def closure():
                optimizer.zero_grad()
                net(x).float().square().mean().backward()
            closure = torch.compile(closure, backend="aot_eager") if v == "compiled" else closure
            def step():
                optimizer.step(closure) if v == "closure" else (closure(), optimizer.step())
                if v != "no_schedule":
                    schedule.step()
            with torch.autocast("cpu") if v == "held_autocast" else contextlib.nullcontext():
                yield step
    """)
    assert list(fates(results).values()) == ["confirmed", "confirmed", "mismatch", "mismatch"]
    assert "saw no update" in results[3].findings[0].message


def test_gradients_of_inputs_are_compared(run):
    results = run("""
        @tg.workload(compare={"v": ["backward", "taken", "transposed", "one_only", "transposed_negated"]})
        def work(v):
            q, k = torch.randn(2, 16, 8)
            q, k = (each.t().contiguous() if "transposed" in v else each.clone() for each in (q, k))
            q.requires_grad_(), k.requires_grad_(v != "one_only")
            def step():
                q.grad = k.grad = None
                loss = (q.t() @ k if "transposed" in v else q @ k.t()).square().mean()
                signed = -loss if "negated" in v else loss
                torch.autograd.grad(loss, (q, k)) if v == "taken" else signed.backward()
                return loss.detach()
            return step
    """)
    assert list(fates(results).values()) == ["confirmed", "confirmed", "mismatch", "mismatch"]


def test_a_backward_pass_that_is_only_traced_is_none(run):
    results = run("""
        @tg.workload(compare={"compiled": [False, True]})
        def work(compiled):
            net, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
            call = torch.compile(net, backend="aot_eager")
            def step():
                net.zero_grad()
                loss = (call if compiled else net)(x).sum()
                if not compiled:
                    loss.backward()
                return loss
            return step
    """)
    assert results[1].status == "mismatch"


def test_an_update_that_half_precision_cannot_show_is_unconfirmed(run):
    results = run("""
        @tg.workload(compare={"half": [False, True]})
        def work(half):
            weight = (1 + torch.rand(16, 16)).to(torch.bfloat16 if half else torch.float32).requires_grad_()
            optimizer = torch.optim.SGD([weight], 0.0 if half else 1e-4)
            return lambda: (weight.square().sum().backward(), optimizer.step(), optimizer.zero_grad())
    """)
    assert results[1].agreement == "unconfirmed"


def test_half_of_a_batch_that_is_drawn_afresh_is_a_mismatch(run):
    results = run("""
        @tg.workload(compare={"rows": [64, 32]})
        def work(rows):
            net = torch.nn.Linear(32, 32)
            return lambda: (net.zero_grad(), net(torch.randn(64, 32)[:rows]).square().mean().backward())
    """)
    assert results[1].status == "mismatch"
