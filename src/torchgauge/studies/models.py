"""Does compiling pay for a torchvision, timm or Hugging Face model? Choose it with --set model=timm:resnet18.

Weights are random, so nothing is downloaded but a Hugging Face model's configuration. `size` is the side
of an image or the length of a sequence; `native` is the model's own image size, or 128 tokens.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import torchgauge as tg

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
Built = tuple[nn.Module, dict[str, Tensor]]


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise tg.InputError(
            f"this model needs {name}, which is in torchgauge's `models` extra: pip install {name}"
        ) from None


def from_torchvision(name: str, batch: int, size: int | None) -> Built:
    zoo = library("torchvision").models
    if name not in zoo.list_models():
        raise tg.InputError(f"torchvision has no model {name!r}; see torchvision.models.list_models()")
    family = zoo.get_model_builder(name).__module__
    if any(part in family for part in (".detection", ".optical_flow")):
        raise tg.InputError(f"{name} does not take a plain batch of images; write a workload file for it")
    options = {"weights_backbone": None} if ".segmentation" in family else {}
    if size and name.startswith("vit_"):
        options = {"image_size": size}  # type: ignore[dict-item]
    side = size or (299 if name == "inception_v3" else 224)
    frames = (16,) if ".video" in family else ()
    return zoo.get_model(name, **options), {"": torch.randn(batch, 3, *frames, side, side)}


def from_timm(name: str, batch: int, size: int | None) -> Built:
    timm = library("timm")
    if not timm.is_model(name):
        raise tg.InputError(f"timm has no model {name!r}; see timm.list_models()")
    fixed = size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    net = timm.create_model(name, **({"img_size": size} if fixed else {}))
    channels, *sides = net.pretrained_cfg["input_size"]
    return net, {"": torch.randn(batch, channels, *([size, size] if size else sides))}


def from_hub(name: str, batch: int, size: int | None) -> Built:
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise tg.InputError(
            f"cannot get the configuration of {name!r}: {str(error).splitlines()[0]}"
        ) from None
    config.use_cache = False
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    net = (kind(config) if kind else transformers.AutoModel.from_config(config)).float()

    def tokens(length: int) -> Tensor:
        return torch.randint(config.get_text_config().vocab_size, (batch, length))

    def images() -> Tensor:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = size or getattr(vision, "image_size", 224)
        height, width = side if isinstance(side, list | tuple) else (side, side)
        return torch.randn(batch, getattr(vision, "num_channels", 3), height, width)

    makers: dict[str, Callable[[], Tensor]] = {
        "input_ids": lambda: tokens(size or 128),
        "pixel_values": images,
        "input_values": lambda: torch.randn(batch, size or 16_000),
        "input_features": lambda: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions),
    }
    if net.main_input_name not in makers:
        raise tg.InputError(f"{name} takes {net.main_input_name}; write a workload file for it")
    inputs = {net.main_input_name: makers[net.main_input_name]()}
    if (
        hasattr(net, "get_image_features")
        and net.main_input_name == "input_ids"
        and hasattr(net, "logit_scale")
    ):
        inputs = {"input_ids": tokens(32), "pixel_values": images()}
    if config.is_encoder_decoder and hasattr(config.get_text_config(), "vocab_size"):
        inputs["decoder_input_ids"] = tokens(size if size and "input_ids" in inputs else 128)
    return net, inputs


def build(model: str, batch: int, size: int | str) -> Built:
    builders = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hub}
    source, _, name = model.partition(":")
    if source not in builders or not name:
        raise tg.InputError(f"model {model!r} must be torchvision:NAME, timm:NAME or hf:NAME")
    if size != "native" and type(size) is not int:
        raise tg.InputError(f"size must be a whole number or native, not {size!r}")
    return builders[source](name, batch, size if isinstance(size, int) else None)


def main_output(output: Any) -> Tensor:
    while not isinstance(output, Tensor):
        output = next(iter(output.values())) if isinstance(output, Mapping) else output[0]
    return output


def check_choice(axis: str, value: str, *known: str) -> None:
    if value not in known:
        raise tg.InputError(f"{axis} must be {' or '.join(known)}, not {value!r}")


@tg.workload(
    compare={"mode": [tg.eager, tg.compile]},
    sweep={
        "model": ["torchvision:resnet18"],
        "task": ["inference"],
        "batch": [1],
        "size": ["native"],
        "precision": ["fp32"],
        "memory_format": ["contiguous"],
    },
    presets={"full": {"task": ["inference", "training"], "batch": [64], "precision": ["bf16"]}},
)
def models(
    mode: Callable[[nn.Module], nn.Module],
    model: str,
    task: str,
    batch: int,
    size: int | str,
    precision: str,
    memory_format: str,
    device: torch.device,
) -> tg.Step:
    check_choice("task", task, "inference", "training")
    check_choice("precision", precision, *PRECISIONS)
    check_choice("memory_format", memory_format, "contiguous", "channels_last")
    net, inputs = build(model, batch, size)
    layout = torch.channels_last if memory_format == "channels_last" else torch.preserve_format
    net = net.to(device=device, memory_format=layout).train(task == "training")  # type: ignore[call-overload]
    inputs = {
        name: x.to(device, memory_format=layout if x.dim() == 4 else torch.preserve_format)
        for name, x in inputs.items()
    }
    positional = [inputs.pop("")] if "" in inputs else []
    call, dtype = mode(net), PRECISIONS[precision]

    def forward() -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            return main_output(call(*positional, **inputs))

    if task == "inference":
        return tg.Step(torch.no_grad()(forward), items=batch)

    # A small rate keeps the weights near their start, so that variants stay comparable after many steps.
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-6, momentum=0.9)

    def train() -> tuple[Tensor, Tensor]:
        optimizer.zero_grad()
        output = forward()
        scores = output.float().reshape(-1, output.size(-1))
        loss = nn.functional.cross_entropy(scores, torch.arange(len(scores), device=device) % scores.size(1))
        loss.backward()
        optimizer.step()
        return loss.detach(), output.detach()

    def with_gradient(outputs: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        gradient = next(each.grad for each in net.parameters() if each.grad is not None)
        return {"loss": outputs[0], "scores": outputs[1], "first gradient": gradient}

    return tg.Step(train, result=with_gradient, items=batch)
