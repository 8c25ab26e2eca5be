"""Which layout is fastest for single layers on images of unequal size, and where is padding wrong?"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchgauge as tg
from torchgauge.ragged import Ragged, layouts
from torchgauge.ragged.layouts import Layout
from torchgauge.studies import _ragged

LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda channels: nn.ReLU(),
    "relu_": lambda channels: nn.ReLU(inplace=True),
    "conv1": lambda channels: nn.Conv2d(channels, channels, 1),
    "conv3": lambda channels: nn.Conv2d(channels, channels, 3, padding=1),
    "conv7": lambda channels: nn.Conv2d(channels, channels, 7, padding=3),
    "conv3_dilated": lambda channels: nn.Conv2d(channels, channels, 3, padding=2, dilation=2),
    "batch_norm": nn.BatchNorm2d,
    "max_pool": lambda channels: nn.MaxPool2d(3, stride=2, padding=1),
    "dropout": lambda channels: nn.Dropout(0.1),
    "interpolate": lambda channels: nn.Upsample(scale_factor=2, mode="bilinear"),
}
PER_PIXEL = {"relu", "relu_", "conv1", "batch_norm", "dropout", "cross_entropy"}
PADDING_IS_WRONG = {
    "batch_norm": "the zeros count towards the mean and the variance",
    "max_pool": "a zero beats negative values at the border",
    "interpolate": "the border is blended with zeros, where it should be repeated",
    "cross_entropy": "the padding counts towards the mean",
}
SIZES = {"batch": [8], "channels": [32], "height": [64], "width": [64]}
SIZES |= {"height_deviation": [12], "width_deviation": [12], "seed": [0]}
FULL = {"batch": [16], "channels": [64], "height": [128], "width": [128]}
FULL |= {"height_deviation": [0, 32], "width_deviation": [0, 32]}


def images(device: torch.device, **size: int) -> list[Tensor]:
    torch.manual_seed(size["seed"])
    heights, widths = (
        _ragged.normal_sizes(size["batch"], size[side], size[f"{side}_deviation"])
        for side in ("height", "width")
    )
    return [torch.randn(size["channels"], h, w, device=device) for h, w in zip(heights, widths, strict=True)]


@tg.workload(
    compare={"layout": _ragged.WITH_UNMASKED},
    sweep={"layer": [*LAYERS, "cross_entropy"], **SIZES},
    presets={"full": FULL},
)
def layers(layout: Layout, layer: str, device: torch.device, **size: int) -> tg.Step:
    items = images(device, **size)
    wrong = PADDING_IS_WRONG.get(layer) if layouts.padding_share(items) else None
    if layout is _ragged.unmasked and not wrong:
        raise tg.Skip("needs no mask, so this is the padded variant")
    if layout is layouts.packed and layer not in PER_PIXEL:
        raise tg.Skip("packed pixels have lost their neighbours")
    differs = wrong if layout is _ragged.unmasked else None
    if layer == "cross_entropy":
        return _ragged.step(layout, items, cross_entropy(layout, items), lambda loss: loss, differs)
    if layer not in LAYERS:
        raise tg.Skip(f"there is no layer {layer!r} in this study")

    module = LAYERS[layer](size["channels"]).to(device).requires_grad_(False)
    like = [module(item[None].clone())[0] for item in items]
    (batch,) = _ragged.pack(layout, items)
    model: Callable[[Any], Any] = lambda x: layout.apply(module, x)  # noqa: E731
    if layout is layouts.loop and layer == "batch_norm":
        model = lambda x: pooled(module, x)  # noqa: E731
    elif layout is layouts.padded and wrong:
        model = masked(module, items)
    return _ragged.step(layout, items, lambda: model(batch), lambda out: layout.unpack(out, like), differs)


def pooled(norm: nn.Module, batch: list[Tensor]) -> list[Tensor]:
    """Batch norm over the pixels of all images, which a loop has to gather first."""
    pixels = norm(torch.cat([x.flatten(2) for x in batch], 2)[..., None])
    parts = pixels.split([x[0, 0].numel() for x in batch], 2)
    return [part.reshape(x.shape) for part, x in zip(parts, batch, strict=True)]


def masked(module: nn.Module, items: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """The layer, made right for a padded batch."""
    real = Ragged(items).to_padded(mask_dims=(2, 3))[1]
    if isinstance(module, nn.MaxPool2d):
        padding = ~real
        return lambda x: module(x.masked_fill(padding, -math.inf))
    if not isinstance(module, nn.BatchNorm2d):
        raise tg.Skip("no mask makes this layer right for a padded batch")
    weights = real / real.sum()

    def normalize(x: Tensor) -> Tensor:
        centred = x - (x * weights).sum((0, 2, 3), keepdim=True)
        variance = (centred.square() * weights).sum((0, 2, 3), keepdim=True)
        scale = module.weight[:, None, None] * (variance + module.eps).rsqrt()
        return torch.addcmul(module.bias[:, None, None], centred, scale)

    return normalize


def cross_entropy(layout: Layout, items: list[Tensor]) -> Callable[[], Tensor]:
    """The mean over all real pixels."""
    labels = [torch.randint(len(item), item.shape[1:], device=item.device) for item in items]
    (logits,), (targets,) = _ragged.pack(layout, items), _ragged.pack(layout, labels)
    if layout is layouts.padded:
        targets = Ragged(labels).to_padded(fill=-100)[0]
    if layout is not layouts.loop:
        return lambda: F.cross_entropy(logits, targets)
    pixels = sum(label.numel() for label in labels)
    pairs = list(zip(logits, targets, strict=True))
    return lambda: torch.stack([F.cross_entropy(*pair, reduction="sum") for pair in pairs]).sum() / pixels


@tg.workload(compare={"layout": layouts.ALL}, sweep=SIZES, presets={"full": FULL})
def conversion(layout: Layout, device: torch.device, **size: int) -> tg.Step:
    return _ragged.round_trip(layout, images(device, **size))
