"""Do the variants give the same answer? Real workers, and real ways of being wrong."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchgauge.measure.checks.agreement import Fault, within_noise
from torchgauge.measure.checks.outputs import Tolerance, agree, differences
from torchgauge.measure.checks.snapshots import store
from torchgauge.measure.checks.witnessed import Snapshot

CHAOS = "x = torch.rand(500); go = lambda f: __import__('functools').reduce(lambda x, _: f(x), range(80), x)"


def findings(result):
    return {finding.code: finding for finding in result.findings}


@pytest.fixture(scope="module")
def agrees(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("outputs"))

    def agrees(ours, theirs, **tolerance):
        return agree(
            *(Snapshot(1, 0, store(each, folder)[0]) for each in (ours, theirs)), Tolerance(**tolerance)
        )

    return agrees


@settings(max_examples=40)
@given(
    exponent=st.integers(-30, 30),
    seed=st.integers(0, 99),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.complex64]),
)
def test_tolerance_follows_the_scale_and_the_dtype(agrees, exponent, seed, dtype):
    x = torch.randn(200, generator=torch.manual_seed(seed), dtype=dtype) * 10.0**exponent
    assert agrees(x, x * (1 + torch.finfo(dtype).eps))
    assert not agrees(x, x * (1.1 if dtype == torch.bfloat16 else 1.001))
    assert not agrees(x, torch.zeros_like(x))


def test_what_counts_as_the_same_output(agrees):
    x = torch.randn(8, 8, generator=torch.manual_seed(0))
    nan = x.clone().fill_diagonal_(torch.nan)
    assert agrees((x, {"loss": 1.0}), [x.t().contiguous().t(), {"loss": torch.tensor(1.0)}])
    assert agrees(x, x.bfloat16()) and agrees(x, x.numpy()) and agrees(x.relu().to_sparse(), x.relu())
    assert agrees([x, x[:2]], torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged))
    assert agrees(nan, nan * (1 + 1e-6)) and not agrees(x, nan)
    assert not agrees(x, x[None]) and not agrees((x, x), (x,)) and not agrees(x, None)
    assert not agrees(torch.tensor([2**60]), torch.tensor([2**60 + 1])) and not agrees("a", "b")
    assert not agrees(torch.zeros(3), torch.full((3,), 1e-9))
    assert agrees(x, x * 1.01, rtol=0.02) and agrees(x, x + 0.1, atol=0.2) and not agrees(x, x + 1e-6, rtol=0)


def test_zeros_do_not_pass_for_a_wide_softmax(agrees):
    assert not agrees(torch.randn(2, 200_000).softmax(-1), torch.zeros(2, 200_000))


def test_a_mask_value_does_not_hide_errors(agrees):
    scores, mask = torch.randn(16, 16), torch.ones(16, 16).triu(1).bool()
    assert not agrees(scores.masked_fill(mask, -1e9), (scores * 2).masked_fill(mask, -1e9))


def test_reordered_arithmetic_agrees(pair):
    baseline, variant = pair("(x @ x) @ x", "x @ (x @ x)")
    assert (baseline.verdict, variant.status) == ("baseline", "ok")
    assert 0 < variant.output_error < 1e-4
    assert not {"random", "ill_conditioned"} & set(findings(variant))


def test_a_mismatch_names_the_output_and_its_size_and_gets_no_verdict(pair):
    _, variant = pair("{'y': x, 'grad': x @ x}", "{'y': x, 'grad': x @ x * 1.01}")
    assert (variant.status, variant.verdict, variant.speedup) == ("mismatch", None, None)
    finding = findings(variant)["mismatch"]
    assert "output['grad']" in finding.message
    assert finding.evidence["error"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("baseline", "variant", "setup"),
    [
        ("x + 1", "x + (1 if next(count) < 3 else 2)", "x = torch.randn(9)"),
        ("x + 1", "x + (1 if next(count) < 20 else 2)", "x = torch.randn(9)"),
        ("x.add_(1)", "x.add_(1 if next(count) < 20 else 2)", "x = torch.zeros(9)"),
        ("x.var(0)", "(x * x).mean(0) - x.mean(0) ** 2", "x = torch.randn(999, 99) + 3000"),
        ("x", "F.dropout(x, 0.1)", "x = torch.randn(99)"),
        ("(F.dropout(x), x)", "(F.dropout(x), x + 1)", "x = torch.randn(99)"),
        ("x.argmax(0)", "x.argmin(0)", "x = torch.randn(9, 9)"),
        ("x @ x", "(x.bfloat16() @ x.bfloat16()).float()", "x = torch.randn(9, 9)"),
        ("x.var(0)", "x.bfloat16().var(0)", "x = torch.randn(99, 99) + 3000"),
    ],
    ids=[
        "from the third call", "after warm-up", "late in a changing state",
        "cancellation in the variant alone", "dropout left on", "beside a random output",
        "indices", "a hidden cast", "a precision that loses everything",
    ],
)  # fmt: skip
def test_wrong_variants_are_caught(pair, baseline, variant, setup):
    assert pair(baseline, variant, setup, max_warmup_s=1.0)[1].status == "mismatch"


def test_mixed_precision_gradients_are_no_mismatch_unless_they_are_wrong(run):
    results = run("""
        from torch import nn

        @tg.workload(compare={"kind": ["single", "inside", "converted", "wrong"]})
        def work(kind):
            dtype = torch.bfloat16 if kind == "converted" else torch.float32
            net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).to(dtype)
            x = torch.randn(64, 64).to(dtype)
            def step():
                with torch.autocast("cpu", enabled=kind in ("inside", "wrong")):
                    loss = net(x).square().mean() * (1.2 if kind == "wrong" else 1)
                return torch.autograd.grad(loss, list(net.parameters()))
            return tg.Step(step, result=lambda gradients: [each.float() for each in gradients])
    """)
    assert [each.status for each in results] == ["ok", "ok", "ok", "mismatch"]
    assert "rounding to bfloat16" in findings(results[1])["ill_conditioned"].message


def test_a_changing_state_is_compared_at_equal_call_counts(pair):
    _, variant = pair("x.add_(1)", "x.add_(2).sub_(1).mul_(1).mul_(1)", "x = torch.zeros(9)", warmup_s=0.01)
    assert (variant.status, variant.output_error) == ("ok", 0)
    assert "checked_early_only" not in findings(variant)


@pytest.mark.parametrize(
    ("baseline", "variant", "setup"),
    [
        ("F.dropout(x).sum()", "(x * (torch.rand(64, 64).t() < 0.5) * 2).sum()", "x = torch.randn(64, 64)"),
        ("x + 1", "x + 1", "x = torch.tensor(numpy.random.default_rng().random(99))"),
        (
            "x + torch.randn(99, generator=torch.manual_seed(0))",
            "x + torch.randn(99).flip(0)",
            "x = torch.randn(99)",
        ),
    ],
    ids=["other numbers", "unseeded setup", "a step that seeds itself"],
)
def test_draws_that_cannot_be_made_equal_leave_a_variant_unconfirmed(pair, baseline, variant, setup):
    _, result = pair(baseline, variant, setup)
    assert (result.agreement, findings(result)["random"].severity) == ("unconfirmed", "warning")


def test_setup_and_step_are_seeded_alike(pair):
    step = "(x, torch.rand(3), random.random(), numpy.random.rand())"
    _, variant = pair(step, step, "x = [torch.rand(3), random.random(), numpy.random.rand()]")
    assert (variant.output_error, findings(variant)["random"].severity) == (0, "info")


def test_an_ill_conditioned_workload_is_a_finding_unless_the_user_set_the_tolerance(pair):
    steps = ("go(lambda x: 3.9 * x * (1 - x))", "go(lambda x: 3.9 * (x - x * x))", CHAOS)
    _, variant = pair(*steps)
    assert (variant.status, "ill_conditioned" in findings(variant)) == ("ok", True)
    assert pair(*steps, rtol=1e-3)[1].status == "mismatch"


@pytest.mark.parametrize(
    ("step", "code"),
    [
        ("None", "no_output"),
        ("(x, object())", "unchecked_output"),
        ("x.mul_(x)", "zero_output"),
        ("x.add_(2).mul_(x)", "non_finite_output"),
    ],
)
def test_outputs_that_prove_nothing(pair, step, code):
    results = pair(step, step, "x = torch.rand(9) / 2")
    assert results[1].agreement == ("confirmed" if step.startswith("x.") else "unconfirmed")
    for result in results:
        assert (result.status, findings(result)[code].severity) == ("ok", "warning")


def test_the_long_form_of_a_step(run):
    plain, converted, declared, skipped = run("""
        @tg.workload(compare={"kind": ["plain", "converted", "declared", "skipped"]})
        def work(kind):
            if kind == "skipped":
                raise tg.Skip("not today")
            x = torch.ones(4)
            if kind == "converted":
                return tg.Step(lambda: x.add_(1), result=lambda y: y / 2, reset=lambda: x.fill_(1), items=4)
            return tg.Step(lambda: x * 3, differs="tripled") if kind == "declared" else x.clone
    """)
    assert (converted.status, converted.items_per_s) == ("ok", pytest.approx(4 / converted.median_s))
    assert (declared.status, declared.differs, declared.output_error) == ("ok", "tripled", 2)
    assert declared.speedup and "tripled" in findings(declared)["differs"].message
    assert (skipped.status, skipped.median_s, plain.verdict) == ("skipped", None, "baseline")


def test_a_yielded_context_stays_open_widens_the_tolerance_and_is_closed(run, tmp_path):
    _, variant = run(f"""
        @tg.workload(compare={{"half": [False, True]}})
        def work(half):
            x = torch.randn(32, 32)
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                yield lambda: (x @ x).float()
            open({str(tmp_path / "closed")!r}, "w").close()
    """)
    assert (variant.status, variant.output_error > 1e-3) == ("ok", True)
    assert (tmp_path / "closed").exists()


@settings(max_examples=30)
@given(
    fill=st.sampled_from([-1e9, -1e4, -100.0, 3e38, 65504.0]),
    size=st.sampled_from([0.1, 1.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    seed=st.integers(0, 99),
)
def test_no_fill_value_hides_an_error(agrees, fill, size, dtype, seed):
    x, mask = size * torch.randn(16, 16, generator=torch.manual_seed(seed)), torch.ones(16, 16).triu(1).bool()
    ours = x.masked_fill(mask, fill)
    assert agrees(ours, (ours * (1 + 1e-7)).to(dtype))
    assert not agrees(ours, (x * 1.2).masked_fill(mask, fill).to(dtype))


@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x.t(), lambda x: x.view(10, 10, 5), lambda x: x[0]]
)
def test_a_column_of_large_numbers_hides_no_error(agrees, arrange):
    generator = torch.manual_seed(0)
    boxes, scores = torch.rand(100, 4, generator=generator) * 640, torch.rand(100, 1, generator=generator)
    ours, theirs = (arrange(torch.cat([boxes, each], 1)) for each in (scores, 1 - scores))
    assert agrees(ours, ours.bfloat16()) and not agrees(ours, theirs.bfloat16())


def test_a_model_output_is_its_tuple_and_caches_are_compared(agrees):
    hf = pytest.importorskip("transformers")
    config = hf.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model, tokens = hf.LlamaForCausalLM(config).eval(), torch.randint(20, (1, 5))
    with torch.no_grad():
        ours, theirs = model(tokens), model(tokens, return_dict=False)
        static = model(tokens, past_key_values=hf.StaticCache(config=config, max_cache_len=9))
    assert agrees(ours, theirs) and agrees(ours, static)
    assert agrees(ours, (ours.logits, [(layer.keys, layer.values) for layer in theirs[1].layers]))
    theirs[1].layers[1].values.neg_()
    assert not agrees(ours, theirs)
    assert not agrees({"mean": tokens}, {"variance": tokens})


def test_noise_in_half_precision_excuses_no_error_that_scales_a_whole_output(tmp_path):
    x, *noises = torch.randn(4, 4096, generator=torch.manual_seed(0))

    def from_x(y):
        return differences(
            *(Snapshot(1, 0, store(each, str(tmp_path))[0]) for each in (x, y)), Tolerance(0.04)
        )

    noise = [from_x(x + 0.2 * noises[0])]
    rounded, scaled = (Fault(1, 0, from_x(y)["output"]) for y in (x + 0.2 * noises[1], 1.25 * x))
    assert within_noise(rounded, noise, imitated=True) and within_noise(scaled, noise)
    assert not within_noise(scaled, noise, imitated=True)
