"""Varied models at sizes that suit a small CPU: what `estimate_local.py` holds estimates against."""

import timm
import torch
import torchvision
import transformers
from torch import nn

import torchgauge as tg


def vision(net, batch, side):
    x = torch.randn(batch, 3, side, side)
    return net, lambda: net(x)


def channels_last(net, batch, side):
    net, x = (each.to(memory_format=torch.channels_last) for each in (net, torch.randn(batch, 3, side, side)))
    return net, lambda: net(x)


def language(kind, batch, length, **sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=8192, **sizes)
    net, ids = transformers.AutoModel.from_config(config), torch.randint(8192, (batch, length))
    extra = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    return net, lambda: net(input_ids=ids, **extra).last_hidden_state


def lstm():
    net, x = nn.LSTM(256, 512, 2), torch.randn(48, 16, 256)
    return net, lambda: net(x)[0]


def mlp(batch, width, depth):
    net = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())))
    x = torch.randn(batch, width)
    return net, lambda: net(x)


def encoder():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    x = torch.randn(8, 128, 256)
    return net, lambda: net(x)


LLAMA = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 4, "num_attention_heads": 8}
MODELS = {
    "resnet18": lambda: vision(torchvision.models.resnet18(), 4, 224),
    "resnet50 channels last": lambda: channels_last(torchvision.models.resnet50(), 4, 160),
    "mobilenet_v2": lambda: vision(torchvision.models.mobilenet_v2(), 4, 224),
    "shufflenet_v2": lambda: vision(torchvision.models.shufflenet_v2_x1_0(), 2, 224),
    "efficientnet_b0": lambda: vision(timm.create_model("efficientnet_b0"), 4, 160),
    "convnext_nano": lambda: vision(timm.create_model("convnext_nano"), 2, 192),
    "vit_tiny": lambda: vision(timm.create_model("vit_tiny_patch16_224"), 4, 224),
    "swin_tiny": lambda: vision(timm.create_model("swin_tiny_patch4_window7_224"), 1, 224),
    "bert": lambda: language("bert", 2, 128, num_hidden_layers=3),
    "gpt2": lambda: language("gpt2", 2, 256, n_layer=4, n_embd=384, n_head=6),
    "llama": lambda: language("llama", 2, 128, **LLAMA),
    "t5": lambda: language("t5", 2, 64, num_layers=3, d_model=256, d_ff=1024, num_heads=4),
    "encoder": encoder,
    "lstm": lstm,
    "wide mlp": lambda: mlp(128, 2048, 4),
    "small mlp": lambda: mlp(16, 64, 24),
}


@tg.workload(sweep={"model": list(MODELS), "task": ["inference", "training"]})
def models(model, task):
    net, forward = MODELS[model]()
    net.train(task == "training")
    if task == "inference":
        return torch.no_grad()(forward)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-5)

    def step():
        forward().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
