"""The times of a generation's tokens, and a long one from a few of them."""

import pytest
import torch

from torchgauge.estimates import devices
from torchgauge.estimates.capture import generation
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 300}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_attention_heads=4)),
    "window": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**SIZES, num_attention_heads=8, sliding_window=32)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=300, d_model=256, num_layers=1, decoder_start_token_id=0)
    ),
}


@pytest.fixture
def estimate(capture):
    def run(tokens, model="llama", **options):
        def setup():
            net, ids = MODELS[model]().cuda().eval(), torch.randint(3, 300, (64, 16), device="cuda")
            generate, mask = net.generate, torch.ones_like(ids)

            def step():
                made = generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)
                if "num_beams" not in options:
                    assert getattr(made, "sequences", made).shape == (
                        64,
                        tokens + (1 if model == "t5" else 16),
                    )

            return step

        log = capture(setup)
        blank = Estimate(workload="w", point={}, variant={}, device="d", status="ok")
        return log, summarize(PricedStep(log, devices.find("a100-sxm-80")), blank)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static", "disable_compile": True, "do_sample": True},
        {"model": "t5"},
        {"num_beams": 2},
        {"use_cache": False},
    ],
    ids=["dynamic", "static", "t5", "beams", "no cache"],
)
def test_a_few_tokens_stand_for_the_whole_generation(estimate, monkeypatch, options):
    short_log, sampled = estimate(12, **options)
    monkeypatch.setattr(generation, "_LONGEST_IN_FULL", 99)
    whole_log, whole = estimate(12, **options)
    assert len(short_log.events) < len(whole_log.events) / 2 and sampled.tokens == whole.tokens == 12
    for name in (
        "step_s",
        "first_token_s",
        "per_token_s",
        "flops",
        "launches",
        "peak_bytes",
        "reserved_bytes",
    ):
        assert getattr(sampled, name) == pytest.approx(getattr(whole, name), rel=0.03), name
    assert whole.first_token_s + 11 * whole.per_token_s == pytest.approx(whole.step_s, rel=0.04)


def test_a_long_generation_has_a_short_log_and_a_full_cache(estimate):
    (short, _), (log, result) = estimate(12), estimate(2000)
    assert len(log.events) == pytest.approx(len(short.events), rel=0.05) and not log.findings
    assert [64, 4, 2015, 128] in [each.shape for each in result.peak_tensors[:3]]
    assert result.peak_bytes == pytest.approx(3 * 64 * 2015 * 512 * 4, rel=0.03)  # keys, values and a copy
    assert result.step_s == pytest.approx(result.first_token_s + 1999 * result.per_token_s, rel=0.01)


def test_a_static_cache_is_read_whole_for_every_token(estimate):
    _, dynamic = estimate(2000)
    _, static = estimate(2000, cache_implementation="static", disable_compile=True)
    attention = [
        sum(each.flops for each in result.operators if "attention" in each.name)
        for result in (dynamic, static)
    ]
    assert attention[1] / attention[0] == pytest.approx(2, rel=0.2)


def test_a_sliding_window_bounds_the_cache(estimate):
    short, long = (estimate(tokens, "window")[1] for tokens in (100, 2000))
    assert long.peak_bytes == pytest.approx(short.peak_bytes, rel=0.1)


def test_kept_scores_need_every_token(estimate):
    log, result = estimate(10, output_scores=True, return_dict_in_generate=True)
    assert {event.token for event in log.events} >= set(range(1, 11)) and result.tokens == 10


def test_one_token_has_no_later_ones(estimate):
    _, result = estimate(1)
    assert result.first_token_s == pytest.approx(result.step_s, rel=0.1) and result.per_token_s is None


def test_caches_that_are_kept_are_growth(capture):
    def setup():
        net, ids, kept = MODELS["llama"]().cuda().eval(), torch.randint(3, 300, (1, 16), device="cuda"), []
        return lambda: kept.append(net.generate(ids, max_new_tokens=2, return_dict_in_generate=True))

    assert capture(setup).growth_bytes == pytest.approx(2 * 17 * 512 * 4, rel=0.01)
