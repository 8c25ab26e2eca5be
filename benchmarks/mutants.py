"""Real models, at small sizes, with right and wrong variants of their steps. `check_mutants.py` runs them.

A variant is a list of changes joined by "+". Dropout stays on in training, which returns only its loss.
"""

import contextlib

import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchgauge as tg

BATCH, CLASSES, LENGTH, VOCABULARY = 8, 10, 16, 200
TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
NARROW = {"channels": (16, 24, 32, 48), "num_classes": CLASSES}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 64), nn.Linear(64, VOCABULARY)
        self.layers = kind(64, 64, 2, batch_first=True, dropout=0.2)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))[0])


class Logits(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        decoder = {"decoder_input_ids": x.flip(1)} if self.net.config.is_encoder_decoder else {}
        return self.net(x, **decoder).logits


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    return nn.Sequential(nn.Embedding(VOCABULARY, 64), layers, nn.Linear(64, VOCABULARY))


def convnext():
    small = {"depths": (1, 1, 2, 1), "dims": (16, 32, 48, 64)}
    return timm.create_model(
        "convnext_atto", **small, num_classes=CLASSES, drop_path_rate=0.1, ls_init_value=0.5
    )


def t5():
    config = hf.T5Config(**TEXT, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
    return Logits(hf.T5ForConditionalGeneration(config))


def bart():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return Logits(hf.BartForConditionalGeneration(hf.BartConfig(**TEXT, **both, d_model=64, use_cache=False)))


# Each has its builder, and the side of its images or None for tokens.
MODELS = {
    "resnet18": (lambda: timm.create_model("resnet18", **NARROW, zero_init_last=False), 40),
    "mobilenet_v3": (lambda: torchvision.models.mobilenet_v3_small(num_classes=CLASSES, width_mult=0.5), 48),
    "vit": (lambda: timm.create_model("vit_tiny_patch16_224", img_size=48, depth=2, num_classes=CLASSES), 48),
    "convnext": (convnext, 32),
    "bert": (lambda: Logits(hf.BertForMaskedLM(hf.BertConfig(**TEXT, **SIZES))), None),
    "gpt2": (lambda: Logits(hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, n_embd=64, n_layer=2, n_head=4))), None),
    "llama": (lambda: Logits(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **SIZES))), None),
    "t5": (t5, None),
    "lstm": (lambda: Recurrent(nn.LSTM), None),
    "encoder": (encoder, None),
}
HELD_OUT = {
    "efficientnet": (lambda: timm.create_model("test_efficientnet", num_classes=CLASSES, drop_rate=0.2), 48),
    "small_vit": (
        lambda: timm.create_model("test_vit3", img_size=64, num_classes=CLASSES, drop_rate=0.1),
        64,
    ),
    "bart": (bart, None),
    "gru": (lambda: Recurrent(nn.GRU), None),
}

MISTAKES = ["no_backward", "no_update", "half_batch", "frozen_layer", "double_rate", "stale_gradients"]
VARIANTS = {
    "training": {
        "right": ["fused", "bf16", "checkpoint", "halves", "fp16_scaled", "bf16+fused+zeros", "compile"],
        "wrong": [*MISTAKES, *(f"bf16+{each}" for each in MISTAKES), "halves_unaveraged", "no_dropout"],
    },
    "inference": {
        "right": ["bf16", "bf16_weights", "halves", "compile"],
        "wrong": ["lost_layer", "bf16+lost_layer", "bf16+last_item", "bf16+scaled", "left_training"],
    },
}


def build(model, changes):
    make, side = (MODELS | HELD_OUT)[model]
    torch.backends.mkldnn.enabled = model != "lstm"  # oneDNN has no LSTM in half precision for many CPUs
    net = make()
    x = torch.randn(BATCH, 3, side, side) if side else torch.randint(2, VOCABULARY, (BATCH, LENGTH))
    y = torch.randint(CLASSES, (BATCH,)) if side else torch.randint(VOCABULARY, (BATCH, LENGTH))
    norms = [each for each in net.modules() if isinstance(each, nn.BatchNorm2d)]
    random = any(getattr(each, name, 0) for each in net.modules() for name in rates(each))
    if any(each.startswith("halves") for each in changes) and norms and "training" in changes:
        raise tg.Skip("batch norm makes two halves another problem")
    if ("no_dropout" in changes and not random) or ("left_training" in changes and not (random or norms)):
        raise tg.Skip("this changes nothing in this model")
    if "fp16_scaled" in changes and side:
        raise tg.Skip("a CPU takes minutes over convolutions' gradients in float16")
    if "compile" in changes and model not in ("gpt2", "encoder", "vit", "small_vit"):
        raise tg.Skip("only some models are compiled, to save time")
    return net, x, y


def rates(module):
    return [name for name in ("p", "dropout", "drop_prob") if isinstance(getattr(module, name, None), float)]


def middle_layer(net):
    weights = [each for each in net.parameters() if each.dim() > 1]
    return weights[len(weights) // 2]


def precision(changes):
    dtype = torch.float16 if "fp16_scaled" in changes else torch.bfloat16 if "bf16" in changes else None
    return torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()


def axes(task):
    variants = ["baseline", *VARIANTS[task]["right"], *VARIANTS[task]["wrong"]]
    return {"compare": {"variant": variants}, "sweep": {"model": [*MODELS, *HELD_OUT]}}


@tg.workload(**axes("training"))
def training(variant, model):
    changes = [*variant.split("+"), "training"]
    net, x, y = build(model, changes)
    if "half_batch" in changes:
        x, y = x[: BATCH // 2], y[: BATCH // 2]
    middle_layer(net).requires_grad_("frozen_layer" not in changes)
    for module in net.modules() if "no_dropout" in changes else ():
        for name in rates(module):
            setattr(module, name, 0.0)
    factor, fused = 2 if "double_rate" in changes else 1, "fused" in changes or None
    if model in ("resnet18", "lstm", "efficientnet"):
        optimizer = torch.optim.SGD(net.parameters(), 1e-2 * factor, momentum=0.9, fused=fused)
    else:
        optimizer = torch.optim.AdamW(net.parameters(), 3e-4 * factor, fused=fused)
    scaler = torch.amp.GradScaler("cpu", enabled="fp16_scaled" in changes)
    call = tg.compile(net) if "compile" in changes else net
    parts = 2 if "halves" in changes or "halves_unaveraged" in changes else 1

    def step():
        total = 0.0
        for inputs, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
            with precision(changes):
                scores = (
                    checkpoint(call, inputs, use_reentrant=False) if "checkpoint" in changes else call(inputs)
                )
                loss = F.cross_entropy(scores.flatten(0, -2), labels.flatten()) / parts
            if "no_backward" not in changes:
                scaler.scale(loss * parts if "halves_unaveraged" in changes else loss).backward()
            total = total + loss.detach()
        if "no_update" not in changes:
            scaler.step(optimizer)
            scaler.update()
        if "stale_gradients" not in changes:
            optimizer.zero_grad(set_to_none="zeros" not in changes)
        return total

    return step


@tg.workload(**axes("inference"))
def inference(variant, model):
    changes = variant.split("+")
    net, x, _ = build(model, changes)
    with torch.no_grad():
        for module in net.modules():  # batch norm gets statistics, as training would give it
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        net(torch.randn_like(x) if x.is_floating_point() else x)
        if "lost_layer" in changes:
            middle_layer(net).zero_()
    net.train("left_training" in changes)
    if "bf16_weights" in changes:
        net, x = net.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    call = tg.compile(net) if "compile" in changes else net

    @torch.no_grad()
    def step():
        with precision(changes):
            scores = torch.cat([call(part) for part in x.chunk(2 if "halves" in changes else 1)])
        if "last_item" in changes:
            scores[-1] = scores[0]
        return scores * 1.25 if "scaled" in changes else scores

    return step
