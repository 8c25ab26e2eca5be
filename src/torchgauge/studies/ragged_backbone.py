"""Which layout is fastest for a detector's backbone, a dilated ResNet-50, on images of unequal height?

As in DETR, batch norm uses its running statistics, in training too.
"""

from typing import Any

import torch
from torch import Tensor, nn

import torchgauge as tg
from torchgauge.ragged import layouts
from torchgauge.ragged.layouts import Layout
from torchgauge.studies import _ragged

STRIDE = 16
SIZES = {"batch": [4], "shortest": [24], "tallest": [72], "width": [32]}
FULL = {"batch": [20], "shortest": [100], "tallest": [300], "width": [256]}


def images(batch: int, shortest: int, tallest: int, width: int, device: torch.device) -> list[Tensor]:
    heights = torch.randint(shortest, tallest + 1, (batch,)).tolist()
    return [torch.randn(3, height, width, device=device) for height in heights]


def resnet() -> nn.Module:
    try:
        from torchvision.models import resnet50
        from torchvision.models._utils import IntermediateLayerGetter
    except ImportError as error:
        raise tg.Skip("needs torchvision: pip install 'torchgauge[models]'") from error
    network = resnet50(replace_stride_with_dilation=[False, False, True])
    return IntermediateLayerGetter(network, {"layer4": "features"}).eval()


def mask_every_window(model: nn.Module, items: list[Tensor]) -> None:
    """Zero the padding again before each operator that looks at neighbours. The max pool follows a ReLU."""
    heights = torch.tensor([item.shape[1] for item in items], device=items[0].device)
    tallest = max(item.shape[1] for item in items)
    masks = {}
    for stride in (STRIDE, 8, 4, 2, 1):
        rows = torch.arange(-(-tallest // stride), device=heights.device)
        masks[len(rows)] = (rows * stride < heights[:, None])[:, None, :, None]
    for module in model.modules():
        if isinstance(module, nn.MaxPool2d) or (
            isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1)
        ):
            module.register_forward_pre_hook(lambda _, args: args[0] * masks[args[0].shape[2]])


@tg.workload(
    compare={"layout": _ragged.WITH_UNMASKED},
    sweep={"backward": [False, True], **SIZES},
    presets={"full": FULL},
)
def backbone(layout: Layout, backward: bool, device: torch.device, **size: int) -> tg.Step:
    if layout is layouts.packed:
        raise tg.Skip("packed pixels have lost their neighbours")
    items = images(device=device, **size)
    (batch,) = _ragged.pack(layout, items)
    model = resnet().to(device).requires_grad_(backward)
    if layout is layouts.padded:
        mask_every_window(model, items)
    like = [item.new_empty(2048, *(-(-side // STRIDE) for side in item.shape[1:])) for item in items]
    wrong = layout is _ragged.unmasked and layouts.padding_share(items) > 0
    differs = "each convolution spreads the padding further into the image" if wrong else None

    def infer() -> Any:
        return layout.apply(lambda x: model(x)["features"], batch)

    return _ragged.model_step(layout, model, infer, items, like=like, backward=backward, differs=differs)


@tg.workload(compare={"layout": layouts.ALL}, sweep=SIZES, presets={"full": FULL})
def conversion(layout: Layout, device: torch.device, **size: int) -> tg.Step:
    return _ragged.round_trip(layout, images(device=device, **size))
