"""What the ragged studies share: the variants, and how a model and some items become a step."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import torchgauge as tg
from torchgauge.ragged import layouts
from torchgauge.ragged.layouts import Layout

Items = Sequence[Tensor]

unmasked = dataclasses.replace(layouts.padded, name="unmasked")
"""Padding with no mask, beside `padded`, which the studies give one wherever it needs one."""

WITH_UNMASKED = {**layouts.ALL, "unmasked": unmasked}


def pack(layout: Layout, *batches: Items) -> list[Any]:
    """Pack some batches. Jagged ones of equal lengths share their offsets, or they could not be combined."""
    packed = [attempt(layout, lambda items=items: layout.pack(items)) for items in batches]  # type: ignore[misc]
    if layout is layouts.jagged and len(packed) > 1:
        # Compiled code also refuses a gradient that lacks the cached lengths which its output has.
        offsets = packed[0].offsets()
        lengths = offsets.diff().tolist()
        packed[1:] = [
            torch.nested.nested_tensor_from_jagged(
                x.values(), offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
            )
            for x in packed[1:]
        ]
    return packed


def attempt(layout: Layout, call: Callable[[], Any]) -> Any:
    """Make what `torch.nested` cannot do a skipped row that says why."""
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # Jagged tensors set off a notice.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        try:
            return call()
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            if layout not in (layouts.jagged, layouts.strided):
                raise
            reason = str(error).strip().partition("\n")[0].partition(". ")[0][:160]
            raise tg.Skip(f"torch.nested cannot run this: {reason or type(error).__name__}") from error


def step(
    layout: Layout,
    items: Items,
    run: Callable[[], Any],
    result: Callable[[Any], Any],
    differs: str | None = None,
    rtol: float | None = None,
) -> tg.Step:
    """A step that reports the share of padding, and the time per real element of `items`."""
    if layout in (layouts.jagged, layouts.strided):
        attempt(layout, lambda: result(run()))
    return tg.Step(
        run,
        result,
        items=sum(item.numel() for item in items),
        differs=differs,
        rtol=rtol,
        notes={"padding": round(layouts.padding_share(items), 2)},
    )


def round_trip(layout: Layout, items: Items) -> tg.Step:
    """The cost of conversion: pack the items and take them out again."""
    return step(layout, items, lambda: layout.unpack(layout.pack(items), items), list)


def model_step(
    layout: Layout,
    model: torch.nn.Module,
    forward: Callable[[], Any],
    items: Items,
    *,
    like: Items,
    backward: bool,
    differs: str | None,
) -> tg.Step:
    """`forward`, whose outputs have the sizes `like`, and perhaps the parameters' gradients after it."""
    if not backward:
        return step(layout, items, forward, lambda out: layout.unpack(out, like), differs)
    (seed,) = pack(layout, [torch.randn(out.shape, device=out.device) for out in like])
    parameters = list(model.parameters())

    def run() -> tuple[Any, Sequence[Tensor]]:
        out = forward()
        return out, torch.autograd.grad(out, parameters, seed)

    # Rounding tips a few of millions of ReLUs the other way, and each moves some elements of a gradient by
    # percents. So it is the gradients' norms that are compared.
    def result(outputs: tuple[Any, Sequence[Tensor]]) -> Any:
        return layout.unpack(outputs[0], like), [grad.norm() for grad in outputs[1]]

    return step(layout, items, run, result, differs, rtol=1e-2)


def normal_sizes(count: int, mean: int, deviation: float) -> list[int]:
    """Sizes around a mean, none less than a quarter of it."""
    return (mean + deviation * torch.randn(count)).round().clamp(min=max(mean // 4, 1)).int().tolist()


def log_normal_lengths(count: int, median: int = 20, longest: int = 256) -> list[int]:
    """Lengths as of sentences: most are short, and a few are very long."""
    return (median * torch.randn(count).exp()).round().clamp(1, longest).int().tolist()
