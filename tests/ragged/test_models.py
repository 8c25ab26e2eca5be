"""Whole models that were written with no thought of ragged batches."""

import pytest
import torch

from torchgauge.ragged import Ragged, fallbacks, ragged_slices

IMAGES = [(33, 40), (47, 34), (36, 39)]


def images():
    return [torch.randn(3, *size) for size in IMAGES]


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_torchvision(matches_loop, name):
    model = pytest.importorskip("torchvision").models.get_model(name, num_classes=5).eval()
    with fallbacks() as slow:
        matches_loop(model, images(), tolerance=1e-7)
    assert not slow


def test_convnext(matches_loop):
    convnext = pytest.importorskip("torchvision.models.convnext")
    blocks = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 2)]
    matches_loop(convnext.ConvNeXt(blocks, layer_scale=1.0, num_classes=5).eval(), images())


def test_a_segmentation_head_resizes_to_each_image(matches_loop):
    segmentation = pytest.importorskip("torchvision.models.segmentation.deeplabv3")

    class Backbone(torch.nn.Conv2d):
        def forward(self, x):
            return {"out": super().forward(x)}

    model = segmentation.DeepLabV3(Backbone(3, 4, 3, stride=4), segmentation.ASPP(4, [2, 5], 6)).eval()
    matches_loop(model, images())


def test_a_vision_transformer_resamples_its_positions(matches_loop):
    options = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "num_classes": 3}
    model = pytest.importorskip("timm.models").VisionTransformer(dynamic_img_size=True, **options).eval()
    with ragged_slices():
        matches_loop(model, [torch.randn(3, *size) for size in [(8, 12), (20, 8), (12, 12)]], tolerance=1e-5)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_language_models(matches_loop, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(name, vocab_size=20, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.AutoModel.from_config(config).double().eval()
    with ragged_slices():
        matches_loop(
            lambda tokens: model(input_ids=tokens).last_hidden_state,
            [torch.randint(20, (length,)) for length in (5, 9, 3)],
            parameters=list(model.parameters()),
            tolerance=1e-5,
        )


@pytest.mark.gpu
def test_on_a_gpu(matches_loop):
    convolutions = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3), torch.nn.MaxPool2d(3, 2), torch.nn.GroupNorm(2, 8)
    )
    matches_loop(convolutions.cuda(), [image.cuda() for image in images()], tolerance=1e-7)
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).cuda()
    sequences = [torch.randn(size, 8, device="cuda") for size in (3, 9, 5, 4)]
    matches_loop(lambda x: encoder(x).cumsum(1), sequences, tolerance=1e-7)
    assert Ragged(images()).cuda().to_padded()[1].is_cuda
