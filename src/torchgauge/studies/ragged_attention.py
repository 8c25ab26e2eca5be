"""Which layout is fastest for stock attention modules on sequences of unequal length?"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import torchgauge as tg
from torchgauge.ragged import layouts
from torchgauge.ragged.layouts import Layout
from torchgauge.studies import _ragged

MOST_PACKED_ROWS = 8192
Forward = Callable[[Any, Tensor | None, Tensor | None], Any]


def attend(
    layout: Layout, model: nn.Module, forward: Forward, items: list[Tensor], backward: bool
) -> tg.Step:
    """`forward(x, attention mask, key padding mask)` gets whichever mask makes the layout right."""
    model.train(backward).requires_grad_(backward)
    (batch,) = _ragged.pack(layout, items)
    apart = padding = None
    if layout is layouts.padded:
        padding = layouts.padding_mask(items)
    if layout is layouts.packed:
        if batch.shape[1] > MOST_PACKED_ROWS:
            raise tg.Skip(
                f"the mask that keeps packed items apart would have {batch.shape[1]} rows and columns"
            )
        owner = torch.repeat_interleave(torch.tensor([len(item) for item in items], device=batch.device))
        apart = owner[:, None] != owner
    wrong = layout is _ragged.unmasked and layouts.padding_share(items) > 0
    differs = "without a mask, real positions attend to the padding" if wrong else None

    def infer() -> Any:
        return layout.apply(lambda x: forward(x, apart, padding), batch)

    return _ragged.model_step(layout, model, infer, items, like=items, backward=backward, differs=differs)


@tg.workload(
    compare={"layout": _ragged.WITH_UNMASKED},
    sweep={"backward": [False, True], "batch": [8], "side": [12], "deviation": [2]},
    presets={"full": {"batch": [2, 8, 16], "side": [30], "deviation": [0, 5]}},
)
def detr(
    layout: Layout, backward: bool, batch: int, side: int, deviation: float, device: torch.device
) -> tg.Step:
    """Self-attention over flattened feature maps."""
    model = nn.MultiheadAttention(256, 8, batch_first=True, device=device)
    heights, widths = (_ragged.normal_sizes(batch, side, deviation) for _ in range(2))
    items = [torch.randn(h * w, 256, device=device) for h, w in zip(heights, widths, strict=True)]

    def forward(x: Any, apart: Tensor | None, padding: Tensor | None) -> Any:
        return model(x, x, x, attn_mask=apart, key_padding_mask=padding, need_weights=False)[0]

    return attend(layout, model, forward, items, backward)


@tg.workload(
    compare={"layout": _ragged.WITH_UNMASKED},
    sweep={"backward": [False, True], "batch": [32], "width": [64]},
    presets={"full": {"batch": [64], "width": [64, 256]}},
)
def encoder(layout: Layout, backward: bool, batch: int, width: int, device: torch.device) -> tg.Step:
    """One encoder layer, on log-normal lengths."""
    model = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, device=device)
    items = [torch.randn(length, width, device=device) for length in _ragged.log_normal_lengths(batch)]
    return attend(layout, model, model, items, backward)


@tg.workload(
    compare={"layout": layouts.ALL},
    sweep={"batch": [32], "width": [64]},
    presets={"full": {"batch": [64], "width": [64, 256]}},
)
def conversion(layout: Layout, batch: int, width: int, device: torch.device) -> tg.Step:
    lengths = _ragged.log_normal_lengths(batch)
    return _ragged.round_trip(layout, [torch.randn(length, width, device=device) for length in lengths])
