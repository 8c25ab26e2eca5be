"""Does a JIT fuse pointwise work when the step takes higher derivatives?

The step is a forward pass, then the first and second derivative with respect to the input. The question
and the two TorchScript workarounds come from pytorch/pytorch#82634.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import torchgauge as tg

WIDTH = 512
Derivatives = Callable[[Tensor], tuple[Tensor, ...]]


class Erf(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.erf(x)


class ViewAtEnd(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        y = self.net(x)
        return y.view_as(y)


def mlp() -> nn.Module:
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), Erf())]
    return nn.Sequential(*layers[:-1])


def eager(net: Callable[[Tensor], Tensor]) -> Derivatives:
    def derivatives(x: Tensor) -> tuple[Tensor, ...]:
        y = net(x)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
        return y, first, second

    return derivatives


def script(net: nn.Module) -> Derivatives:
    return eager(tg.jit_script(net))


def script_view(net: nn.Module) -> Derivatives:
    return script(ViewAtEnd(net))


def script_no_inlining(net: nn.Module) -> Derivatives:
    return eager(tg.jit_script(net, inline_autodiff=False))


def compile_network(net: nn.Module) -> Derivatives:
    """Fails, since compiled code has no double backward. The row says so."""
    return eager(tg.compile(net))


def compile_step(net: nn.Module) -> Derivatives:
    return tg.compile(eager(net))


@tg.workload(
    compare={"mode": [eager, script, script_view, script_no_inlining, compile_network, compile_step]},
    sweep={"network": {"erf": Erf, "mlp": mlp}, "rows": [256]},
    presets={"full": {"rows": [50_000]}},
)
def fusion(
    mode: Callable[[nn.Module], Derivatives],
    network: Callable[[], nn.Module],
    rows: int,
    device: torch.device,
) -> tg.Step:
    derivatives = mode(network().to(device))
    x = torch.randn(rows, WIDTH, device=device, requires_grad=True)
    return tg.Step(lambda: derivatives(x), items=rows)
