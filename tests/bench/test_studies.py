import pytest
import torch

from torchgauge import InputError
from torchgauge.studies import models
from torchgauge.workloads.sources import resolve, studies


def test_every_study_is_listed_and_plans_at_both_sizes(cli, launcher):
    listing = cli("studies").stdout
    for name in studies():
        assert name in listing
        assert launcher.plan(resolve(name)).cases and launcher.plan(resolve(name), preset="full").cases


def test_fusion_agrees_everywhere_and_says_why_one_variant_fails(run):
    results = {each.variant["mode"]: each for each in run("fusion", {"network": "erf", "rows": 8})}
    assert "double backward" in results.pop("compile_network").failure.message
    assert {each.status for each in results.values()} == {"ok"} and len(results) == 5
    assert not {"graph_breaks", "eager_fallback"} & {each.code for each in results["compile_step"].findings}


def test_checkpointing_gives_the_same_loss_in_less_memory(run):
    plain, checkpointed = run("gpt", {"width": 32, "vocab": 64, "batch": 4, "length": 32})
    assert (checkpointed.status, checkpointed.output_error) == ("ok", pytest.approx(0, abs=1e-5))
    assert checkpointed.peak_bytes < plain.peak_bytes


@pytest.mark.parametrize(
    ("model", "task", "precision"),
    [("torchvision:squeezenet1_1", "training", "fp32"), ("timm:test_vit", "inference", "bf16")],
)
def test_models_by_name(model, task, precision):
    pytest.importorskip(model.partition(":")[0])
    step = models.models(lambda net: net, model, task, 2, 64, precision, "channels_last", torch.device("cpu"))
    output = step.run()
    assert (output[1] if task == "training" else output).shape == (2, 1000)


@pytest.mark.parametrize("kind", ["BertConfig", "T5Config", "ViTConfig"])
def test_hugging_face_models_get_the_inputs_that_they_take(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    getattr(transformers, kind)(**sizes, intermediate_size=8, image_size=32).save_pretrained(tmp_path)
    settings = ("training", 2, "native", "fp32", "contiguous", torch.device("cpu"))
    step = models.models(lambda net: net, f"hf:{tmp_path}", *settings)
    assert step.result(step.run())["first gradient"].any()


@pytest.mark.parametrize("model", ["resnet18", "timm:no_such_net", "torchvision:no_such_net"])
def test_unknown_models(model):
    with pytest.raises(InputError):
        models.build(model, 1, "native")
