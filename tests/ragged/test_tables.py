"""A module cuts its own table to a ragged size, and is afterwards what it was."""

import copy
import pickle

import pytest
import torch
from torch import nn

from torchgauge.ragged import Ragged


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.learned = nn.Embedding(12, 4)
        self.register_buffer("fixed", torch.randn(1, 12, 4))

    def forward(self, x, fail=False):
        _, length, _ = x.shape
        if fail:
            raise KeyError
        return x * self.learned.weight[1 : length + 1] + self.fixed[:, : x.size(1)] + self.fixed[0, 2:3]


def items():
    return [torch.randn(length, 4) for length in (3, 1, 0, 7)]


def is_plain(model):
    return type(model.fixed) is torch.Tensor and type(model.learned.weight) is nn.Parameter


def test_buffers_and_parameters_are_cut_to_each_length(matches_loop):
    model = Positions()
    matches_loop(model, items())
    assert is_plain(model)


def test_also_in_a_compiled_model(matches_loop):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), Positions(), nn.Linear(4, 4))
    compiled = torch.compile(model, backend="eager")
    for lengths in (3, 1, 7), (2, 5):
        matches_loop(
            lambda x: (compiled if isinstance(x, Ragged) else model)(x),
            [torch.randn(length, 4) for length in lengths],
            parameters=list(model.parameters()),
        )
    assert is_plain(model[1])


def test_other_slices_stay_in_the_graph():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.sizes, self.scale = (2, 2, 9), nn.Parameter(torch.randn(5))

        def forward(self, x, count=2):
            batch, length, _ = x.shape
            return x.view(batch, length, *self.sizes[:count]) * self.scale[:2]

    torch.compiler.reset()
    model, x = Heads(), Ragged([torch.randn(3, 4), torch.randn(5, 4)])
    torch.testing.assert_close(list(torch.compile(model, backend="eager", fullgraph=True)(x)), list(model(x)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_kept_traceback_harms_neither_copies_nor_later_calls(duplicate):
    model = Positions()
    with pytest.raises(KeyError) as kept:
        model(Ragged(items()), fail=True)
    assert kept.tb and is_plain(duplicate(model))
    assert len(model(Ragged(items()))) == 4
