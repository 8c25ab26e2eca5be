"""Which layout of unequal sequences is fastest for basic operations, and what does converting cost?"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torchgauge as tg
from torchgauge.ragged import Ragged, layouts
from torchgauge.ragged.layouts import Layout
from torchgauge.studies import _ragged


class Size(NamedTuple):
    items: int
    shortest: int
    longest: int
    width: int

    def __str__(self) -> str:
        return f"{self.items}x{self.shortest}-{self.longest}x{self.width}"

    def lengths(self) -> list[int]:
        return torch.randint(self.shortest, self.longest + 1, (self.items,)).tolist()

    def batch(self, device: torch.device) -> list[Tensor]:
        return [torch.randn(length, self.width, device=device) for length in self.lengths()]


SMALL = Size(2000, 10, 30, 64)
FULL = [Size(20, 100, 3000, 2560), Size(2000, 10, 30, 256)]


def over(*full: Size, **axes: Any) -> Callable[[Callable[..., Any]], Any]:
    return tg.workload(
        compare={"layout": layouts.ALL}, sweep={**axes, "size": [SMALL]}, presets={"full": {"size": full}}
    )


@over(Size(20, 500, 1500, 25600), *FULL)
def construct(layout: Layout, size: Size, device: torch.device) -> tg.Step:
    """From a list. The loop's layout is that list, and copies nothing."""
    items = size.batch(device)
    return _ragged.step(layout, items, lambda: layout.pack(items), lambda out: layout.unpack(out, items))


@over(*FULL)
def from_packed(layout: Layout, size: Size, device: torch.device) -> tg.Step:
    """From values and offsets, without a copy."""
    items = size.batch(device)
    values, offsets = Ragged(items).to_packed()
    makers: dict[str, Callable[[], Any]] = {
        "loop": lambda: values[None].split(offsets.diff().tolist(), 1),
        "packed": lambda: values[None],
        "jagged": lambda: torch.nested.nested_tensor_from_jagged(values, offsets),
        "ragged": lambda: Ragged.from_packed(values, offsets),
    }
    if layout.name not in makers:
        raise tg.Skip(f"there is no public way to make a {layout} batch without a copy")
    return _ragged.step(layout, items, makers[layout.name], lambda out: layout.unpack(out, items))


@over(*FULL)
def unbind(layout: Layout, size: Size, device: torch.device) -> tg.Step:
    items = size.batch(device)
    (batch,) = _ragged.pack(layout, items)
    return _ragged.step(layout, items, lambda: layout.unpack(batch, items), list)


@tg.workload(
    compare={"layout": layouts.ALL},
    sweep={"groups": [10], "size": [Size(200, 10, 30, 4)]},
    presets={"full": {"groups": [100], "size": [Size(2000, 10, 30, 4)]}},
)
def unbind_two_levels(layout: Layout, groups: int, size: Size, device: torch.device) -> tg.Step:
    nested = [size.batch(device) for _ in range(groups)]
    leaves = [item for group in nested for item in group]
    if layout in (layouts.ragged, layouts.jagged, layouts.strided):
        inner = [_ragged.pack(layout, group)[0] for group in nested]
        kind = torch.jagged if layout is layouts.jagged else torch.strided
        outer = (
            Ragged if layout is layouts.ragged else lambda x: torch.nested.as_nested_tensor(x, layout=kind)
        )
        batch = _ragged.attempt(layout, lambda: outer(inner))
        return _ragged.step(layout, leaves, lambda: [list(group.unbind()) for group in batch.unbind()], list)
    batch = layout.pack(leaves)  # These have one level, so the caller keeps count of the groups.

    def run() -> list[list[Tensor]]:
        flat = layout.unpack(batch, leaves)
        return [flat[start : start + size.items] for start in range(0, len(flat), size.items)]

    return _ragged.step(layout, leaves, run, list)


@over(*FULL, op=["cos_", "product", "matmul", "linear", "embedding"])
def compute(layout: Layout, op: str, size: Size, device: torch.device) -> tg.Step:
    items = size.batch(device)
    width = size.width
    inputs = [items]
    model: Callable[..., Any]
    if op == "cos_":
        model = lambda x: x.cos_()  # noqa: E731
    elif op == "product":
        model, inputs = torch.mul, [items, [torch.randn_like(item) for item in items]]
    elif op == "matmul":
        matrix = torch.randn(width, width, device=device)
        model = lambda x: x @ matrix  # noqa: E731
    elif op == "linear":
        model = nn.Linear(width, width, device=device).requires_grad_(False)
    elif op == "embedding":
        model = nn.Embedding(10_000, width, device=device).requires_grad_(False)
        inputs = [[torch.randint(10_000, (len(item),), device=device) for item in items]]
    else:
        raise tg.Skip(f"there is no operation {op!r} in this study")
    batches = _ragged.pack(layout, *inputs)
    if op == "cos_" and layout not in (layouts.jagged, layouts.strided):
        layout.apply(model, *batches)  # To keep in step with those two, which are tried once in advance.
    return _ragged.step(
        layout, items, lambda: layout.apply(model, *batches), lambda out: layout.unpack(out, items)
    )


@torch.jit.ignore
def in_python(x: Tensor) -> Tensor:
    return x.tanh()


def pair_scores(x: Tensor, y: Tensor) -> Tensor:
    """Mixes the rows of an item, so that only a call per item is right."""
    return in_python(x * y.mean(0))


@over(*FULL)
def scripted(layout: Layout, size: Size, device: torch.device) -> tg.Step:
    """A scripted function of two batches, with a callback into Python, applied item by item."""
    first = size.batch(device)
    second = [torch.randn_like(item) for item in first]
    function = tg.jit_script(pair_scores)
    x, y = _ragged.pack(layout, first, second)
    if layout is layouts.ragged:
        return _ragged.step(layout, first, lambda: x.map(function, y), list)
    if layout is layouts.loop:
        return _ragged.step(layout, first, lambda: list(map(function, first, second)), list)
    return _ragged.step(
        layout, first, lambda: list(map(function, layout.unpack(x, first), layout.unpack(y, second))), list
    )
