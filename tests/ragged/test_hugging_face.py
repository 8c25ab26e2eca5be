"""From a tokenizer's lists, through unmodified language models, to `Trainer`."""

import inspect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchgauge.ragged import Ragged, RaggedError, TokenCollator, fallbacks

IDS = [[5, 7, 2, 9, 4], [3, 8, 8, 6, 2, 11, 12, 5, 9], [4, 13, 6]]
MODELS = ["bert", "roberta", "gpt2", "llama", "qwen2", "qwen3"]


def tiny(name, head="", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 8}
    sizes |= {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    if name.startswith(("llama", "qwen")):
        sizes |= {"num_key_value_heads": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(name, **sizes | options)
    return getattr(transformers, f"AutoModel{head}").from_config(config).double().eval()


def test_lists_of_numbers_and_arrays_are_items():
    assert Ragged(IDS).tolist() == IDS and Ragged(IDS).dtype == torch.long
    assert Ragged([[], [1, 2]]).tolist() == [[], [1, 2]]
    assert Ragged([[1], [2, 0.5]]).tolist() == [[1.0], [2.0, 0.5]]
    assert Ragged([[[0, 1]], [[2, 3], [4, 5]]]).shape[2] == 2
    assert Ragged([np.array(ids, dtype=np.int32)[::-1] for ids in IDS]).tolist() == [ids[::-1] for ids in IDS]
    for bad in ([[1], ["a"]], [[1], 2], [[[1], [2, 3]]], [[1], [None]], [np.zeros(2), np.zeros((2, 2))]):
        with pytest.raises(RaggedError):
            Ragged(bad)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_no_operation_runs_item_by_item(matches_loop, name, cache):
    model = tiny(name, use_cache=cache)
    with fallbacks() as slow:
        matches_loop(
            lambda ids: model(input_ids=ids).last_hidden_state,
            list(map(torch.tensor, IDS)),
            parameters=list(model.parameters()),
            tolerance=1e-5,
        )
        model(input_ids=Ragged(IDS), attention_mask=Ragged([[1] * len(ids) for ids in IDS]))
    assert not slow


@pytest.mark.parametrize("ids", [[[5], *IDS], [[5, 6], [7, 8]]])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_one_token_and_equal_lengths(matches_loop, name, ids):
    model = tiny(name)
    with fallbacks() as slow:
        matches_loop(
            lambda x: model(x).last_hidden_state,
            list(map(torch.tensor, ids)),
            parameters=list(model.parameters()),
            tolerance=1e-5,
        )
    assert not slow


def test_texts_on_both_sides_of_a_sliding_window(matches_loop):
    model = tiny("mistral", sliding_window=4, num_key_value_heads=2, head_dim=4)
    ids, parameters = list(map(torch.tensor, [[5], *IDS])), list(model.parameters())
    matches_loop(lambda x: model(x).last_hidden_state, ids, parameters=parameters, tolerance=1e-5)


def test_one_new_token_among_several_sees_its_cache():
    model, more = tiny("llama"), [[5], [3, 8, 8], [4, 13]]
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    out = model(Ragged(more), **{name: model(Ragged(IDS), use_cache=True)[1]}).last_hidden_state
    whole = [model(torch.tensor([a + b]))[0][0, len(a) :] for a, b in zip(IDS, more, strict=True)]
    assert_close(list(out), whole, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_loss_is_the_mean_over_the_predicted_tokens(name):
    model = tiny(name, "ForCausalLM")
    with fallbacks() as slow:
        loss = model(**TokenCollator(causal_lm=True)([{"input_ids": ids} for ids in IDS])).loss
    sums = [model(x, labels=x).loss * (x.numel() - 1) for x in (torch.tensor([ids]) for ids in IDS)]
    assert_close(loss, sum(sums) / sum(len(ids) - 1 for ids in IDS))
    assert not slow


@pytest.mark.parametrize("name", ["bert", "qwen2"])
def test_classifiers(name):
    model = tiny(name, "ForSequenceClassification")
    batch = TokenCollator()([{"input_ids": ids, "label": len(ids) % 2} for ids in IDS])
    with fallbacks() as slow:
        out = model(**batch)
    logits = torch.cat([model(torch.tensor([ids])).logits for ids in IDS])
    assert_close(out.loss, torch.nn.functional.cross_entropy(logits, batch["labels"]), rtol=1e-5, atol=1e-5)
    assert not slow


def test_the_collator_takes_out_padding_and_names_what_it_cannot_take():
    samples = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [-100, 5, 6], "weight": 0.5},
        {"input_ids": [7, 8, 9], "attention_mask": [1, 1, 1], "labels": [7, 8, 9], "weight": 2.0},
    ]
    batch = {name: field.tolist() for name, field in TokenCollator()(samples).items()}
    assert batch == {"input_ids": [[5, 6], [7, 8, 9]], "labels": [[5, 6], [7, 8, 9]], "weight": [0.5, 2.0]}
    for bad, message in [
        ([], "empty"),
        ([{"text": "a"}], "tokenize"),
        ([{"input_ids": [1], "text": "a"}], "'text'"),
    ]:
        with pytest.raises(RaggedError, match=message):
            TokenCollator()(bad)


def test_trainer_learns_and_evaluates_as_with_padding(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    def padding(samples):
        ids, real = Ragged([sample["input_ids"] for sample in samples]).to_padded(1)
        return {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(~real, -100)}

    def trained(collator):
        torch.manual_seed(0)
        model, data = tiny("llama", "ForCausalLM"), [{"input_ids": ids} for ids in [*IDS, [2, 3]]]
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
        options |= {
            "optim": "sgd",
            "learning_rate": 0.5,
            "report_to": [],
            "save_strategy": "no",
            "use_cpu": True,
        }
        arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
        trainer = transformers.Trainer(model, arguments, collator, data, data)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], model.state_dict()

    assert_close(trained(TokenCollator(causal_lm=True)), trained(padding), rtol=1e-5, atol=1e-5)
