"""Plant one cause of slowness at a time, and see whether `profile` ranks it first with 80-120% of the gap.

    python benchmarks/profile_planted.py [NAME ...]

Every workload below has a `clean` and a `planted` variant. The output is a Markdown table, and the
causes of a miss go to standard error.
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchgauge as tg
from torchgauge import units

EXPECTED = {}


def planted(kind, word=""):
    """The cause must be of this kind, and have this word in its name."""

    def define(setup):
        EXPECTED[setup.__name__] = kind, word
        return tg.workload(compare={"fault": {"clean": False, "planted": True}})(setup)

    return define


def mlp(width=256, hidden=256, depth=3):
    blocks = [(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(depth)]
    return nn.Sequential(*(nn.Sequential(*block, nn.LayerNorm(width)) for block in blocks))


def chain(x):
    return (torch.relu(x * 1.5 + 0.5) * x - x.abs()) * 0.25 + 1


@planted("copies")
def copies(fault):
    net, x = mlp().requires_grad_(False), torch.randn(256, 256)

    def step():
        y = x
        for block in net:
            y = block(y.t().contiguous().t().contiguous().clone() if fault else y)
            y = y.t().contiguous().t().contiguous() if fault else y
        return y

    return step


@planted("fusion", "lost")
def lost_fusion(fault):
    run, x, weight = chain if fault else tg.compile(chain), torch.randn(4096, 128), torch.randn(128, 16)
    return lambda: run(x) @ weight


@planted("graph_breaks")
def graph_break(fault):
    def run(x):
        x = chain(x)
        if fault:
            torch._dynamo.graph_break()
        return chain(x)

    run, x = tg.compile(run), torch.randn(256, 256)
    return lambda: run(x)


@planted("python", "loop")
def python_loop(fault):
    net, x = mlp(64, 64, 1).requires_grad_(False), torch.randn(128, 64)
    return (lambda: torch.stack([net(item) for item in x])) if fault else (lambda: net(x))


@planted("recomputation")
def recomputation(fault):
    net, x = mlp(), torch.randn(256, 256, requires_grad=True)

    def step():
        y = x
        for block in net:
            y = checkpoint(block, y, use_reentrant=False) if fault else block(y)
        return torch.autograd.grad(y.square().mean(), [x, *net.parameters()])

    return step


@planted("dtype", "float64")
def slower_dtype(fault):
    dtype = torch.float64 if fault else torch.float32
    net, x = mlp().requires_grad_(False).to(dtype), torch.randn(256, 256)
    return lambda: net(x.to(dtype)).float()


@planted("idle", "sleep")
def sleep(fault):
    net, x = mlp().requires_grad_(False), torch.randn(256, 256)

    def step():
        if fault:
            time.sleep(0.002)
        return net(x)

    return step


@planted("operators", "larger matmuls")
def larger_matmul(fault):
    net, x, weight = mlp().requires_grad_(False), torch.randn(256, 256), torch.randn(256, 1024)
    weight = weight if fault else weight[:, :128].contiguous()
    return lambda: (net(x) @ weight)[:, :128]


@planted("copies")
def large_copies(fault):
    x = torch.randn(3072, 3072)
    return lambda: (x.clone() if fault else x).sum(1)


@planted("copies")
def tiny_copies(fault):
    net, x = mlp(32, 32).requires_grad_(False), torch.randn(8, 32)

    def step():
        y = x
        for _ in range(100 * fault):
            y = y.clone()
        return net(y)

    return step


@planted("fusion", "lost")
def gelu_written_out(fault):
    x = torch.randn(4096, 256)
    return (lambda: 0.5 * x * (1 + torch.erf(x / 2**0.5))) if fault else (lambda: functional.gelu(x))


@planted("fusion", "lost")
def attention_written_out(fault):
    q, k, v = torch.randn(3, 1, 4, 1024, 16)
    if fault:
        return lambda: torch.softmax(q @ k.mT / 4, -1) @ v
    return lambda: functional.scaled_dot_product_attention(q, k, v)


@planted("graph_breaks")
def break_in_module(fault):
    class Breaking(nn.Module):
        def forward(self, x):
            if fault:
                torch._dynamo.graph_break()
            return x + 1

    net = nn.Sequential(mlp(32, 32, 1), Breaking(), mlp(32, 32, 1)).requires_grad_(False)

    def run(x):
        return net[2](net[1](net[0](x)))

    run, x = tg.compile(run, backend="aot_eager"), torch.randn(16, 32)
    return lambda: run(x)


@planted("python", "loop")
def loop_in_training(fault):
    net, x = mlp(128, 128, 2), torch.randn(16, 8, 128)

    def step():
        y = torch.stack([net(item) for item in x]) if fault else net(x)
        return torch.autograd.grad(y.square().mean(), list(net.parameters()))

    return step


@planted("python", "loop")
def item_loop(fault):
    x = torch.randn(256, 16)
    if fault:
        return lambda: torch.tensor([row.sum().item() for row in x])
    return lambda: x.sum(1)


@planted("recomputation")
def run_twice(fault):
    net, x = mlp(64, 64).requires_grad_(False), torch.randn(1024, 64)
    return lambda: [net(x) for _ in range(1 + fault)][-1]


@planted("python")
def busy_python(fault):
    net, x = mlp().requires_grad_(False), torch.randn(256, 256)

    def step():
        sum(number * number for number in range(30_000 * fault))
        return net(x)

    return step


@planted("optimizer")
def extra_optimizer_work(fault):
    net, x = mlp(), torch.randn(16, 256)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-5, **{"foreach" if fault else "fused": True})

    def step():
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def judge(name, clean, result):
    """The cells of a case's row, and whether the planted cause was found."""
    if result.explanation is None:
        print(name, *(each.message for each in clean.findings + result.findings), sep="\n  ", file=sys.stderr)
        return [""] * 5, False
    gap, causes = result.explanation.delta_us, result.explanation.causes
    (kind, word), first = EXPECTED[name], causes[0]
    found = first.kind == kind and word in first.name and 0.8 <= first.delta_us / gap <= 1.2
    for cause in () if found else causes[:5]:
        print(f"{name}: {cause.delta_us:+,.1f} µs, {cause.name}: {cause.detail}", file=sys.stderr)
    rest = next(each for each in causes if each.kind == "unexplained")
    shares = [f"{each.delta_us / gap:.0%}" for each in (first, rest)]
    return [units.microseconds(clean.step_us), units.microseconds(gap), f"`{first.kind}`", *shares], found


def main():
    names, hits = sys.argv[1:] or list(EXPECTED), 0
    if unknown := [name for name in names if name not in EXPECTED]:
        sys.exit(f"no case is named {unknown[0]}; choose from {', '.join(EXPECTED)}")
    print("| Name | Clean step | Gap | Kind ranked first | Its share | Unexplained | Found |")
    print("|---" * 7 + "|")
    for name in names:
        record = tg.profile(f"{__file__}::{name}", threads=1)
        cells, found = judge(name, *record.results)
        hits += found
        print(f"| `{name}` | {' | '.join(cells)} | {'yes' if found else '**no**'} |", flush=True)
    print(f"\nFound {hits} of {len(names)}, on {record.environment}.")
    return int(hits < len(names))


if __name__ == "__main__":
    sys.exit(main())
