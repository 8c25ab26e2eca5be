"""The backward pass is linear in the items. Work is counted, so that no test depends on speed."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchgauge.ragged import Ragged, pieces
from torchgauge.ragged.arguments import leaves

MODELS = """
x = x[:, 0]
x = x.max(1)[0]
x = x[:, 1:].cumsum(1).flip(1)
x = x.mean(1).flip(1)
x = torch.cat(x.unbind())
x = torch.stack(x.mean(1).unbind())
x = x.map(torch.sin)
x = x[::2]
x = x[torch.arange(len(x)).flip(0)]
x = torch.cat([x, x])
x = torch.cat(x.split(2))
x = F.pad(x, (0, 0, 1, 1))
x = F.group_norm(x.mT, 2)
x = Ragged.from_padded(*x.to_padded())
x = torch.cat(Ragged([[item] for item in x]).unbind())
x = x * x.size(1)
x[:, 0] = 0
x[:, 1:] += x[:, :1].clone()
x[x > 0] = 0
x.cumsum_(1)
x[:, 0].relu_()
x.diagonal(0, 1, 2).mul_(2)
first = x[:, 0]; x.mul_(2); x = first
y = torch.zeros_like(x); y[:, 1:] = x[:, :-1]; x = y
""".strip().splitlines()


class Elements(TorchDispatchMode):
    """Counts the elements that operators write."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += 1 if func.is_view else sum(x.numel() for x in leaves(result) if torch.is_tensor(x))
        return result


def engine_steps(root):
    """Autograd goes through all the outputs of a node for each gradient that it delivers there."""
    arrivals, pending = {}, [root]
    while pending:
        for node, output in pending.pop().next_functions:
            if node is not None:
                if node not in arrivals:
                    pending.append(node)
                arrivals.setdefault(node, []).append(output)
    return sum(len(outputs) * (max(outputs) + 1) for outputs in arrivals.values())


def run(source, x):
    names = {"torch": torch, "F": F, "Ragged": Ragged, "x": x * 1}
    exec(source, names)
    return names["x"]


def work(source, n):
    x = Ragged([torch.randn(2 + item % 3, 2) for item in range(n)]).requires_grad_()
    loss = run(source, x).sum()
    steps = engine_steps(loss.grad_fn)
    with Elements() as elements:
        loss.backward()
    return steps, elements.count


@pytest.fixture
def small_stages(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_OUTPUTS", 4)


@pytest.mark.usefixtures("small_stages")
@pytest.mark.parametrize("source", MODELS)
def test_four_times_the_items_take_about_four_times_the_work(source):
    for few, many in zip(work(source, 48), work(source, 192), strict=True):
        assert many <= 5.5 * few


def test_so_they_do_with_stages_of_the_real_size():
    for few, many in zip(work("x = x[:, 0]", 300), work("x = x[:, 0]", 1200), strict=True):
        assert many <= 5 * few


@pytest.mark.usefixtures("small_stages")
@pytest.mark.parametrize("source", [*MODELS[:4], *MODELS[-8:]])
def test_the_gradients_are_the_loops(matches_loop, source):
    matches_loop(lambda x: run(source, x), [torch.randn(2 + item % 3, 2) for item in range(19)])


def test_second_derivatives_pass_through_a_write_to_every_item():
    def model(values):
        x = Ragged.from_packed(values, [0, 2, 5]).sin()
        x[:, 1:] *= x[:, :1].clone()
        return x.to_packed()[0]

    assert torch.autograd.gradgradcheck(model, torch.randn(5, 2, requires_grad=True))


def test_a_write_to_a_leaf_is_refused_and_changes_nothing():
    x = Ragged([torch.ones(2), torch.ones(3)]).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        x[:, 0] = 0
    assert_close(x.to_packed()[0], torch.ones(5))
