"""A ragged size never passes for one number."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchgauge.ragged import Ragged, RaggedError


def sequences():
    return [torch.randn(length, 4) for length in (5, 3, 9)]


@pytest.mark.parametrize(
    "number",
    [
        "len(x[0])",
        "len(x[-1])",
        "len(x[:1][0])",
        "x[-1:].size(1)",
        "x[0:1].shape[1]",
        "len(next(iter(x)))",
        "x[0].shape[0]",
        "x[0].size()[-2]",
        "x[0].size(0)",
        "x[0].size(dim=-2)",
        "x[0].numel()",
        "x[0].shape.numel()",
        "torch.numel(x[0])",
        "math.sqrt(len(x[0]))",
        "max(*x[0].shape)",
        "len(x[0, :, 0])",
        "len(x[0, 1:])",
        "len(x[0][:, 0])",
        "x[0].T.shape[1]",
        "len(x[0].flatten())",
        "len(x.select(0, 0))",
        "len(x.sin()[0])",
        "(lambda y: len(y[0]))(x)",
        "[len(x[0]) for _ in 'a'][0]",
        "{3: 2, 9: 4}.get(x.size(1), 1)",
        "1 + (x.size(1) in {3, 9})",
        "1 + (x.size(1) in [3, 9])",
        "1 + (x.shape[1:] in {(3, 4)})",
        "functools.cache(abs)(x.size(1))",
        "1 + bool(x.size(1) == np.int64(3))",
        "1 + bool(x.size(1) == torch.tensor(3))",
        "torch.tensor(x.size(1))",
        "torch.tensor(x.shape)[1]",
    ],
)
def test_a_model_that_makes_a_number_of_one_raises(number):
    names = {"torch": torch, "math": math, "np": np, "functools": functools}
    with pytest.raises(RaggedError):
        eval(f"lambda x: x.sum(1) / ({number})", names)(Ragged(sequences()))


def test_so_does_a_module_that_finds_its_batch_in_a_dictionary():
    class Mean(torch.nn.Module):
        def forward(self, inputs):
            length = len(inputs["tokens"][0])
            return inputs["tokens"].sum(1) / length

    batch = Ragged(sequences())
    with pytest.raises(RaggedError, match=r"x\[0\] in forward\(\).*x\.size\(1\)"):
        Mean()({"tokens": batch})
    assert batch.sum(1).shape == (3, 4)


@pytest.mark.parametrize(
    "number",
    [
        "x.size(1)",
        "np.int64(2) * x.size(1)",
        "np.prod(x.shape[1:])",
        "x[0].shape[-1]",
        "x[0].size(1)",
        "len(x[0, 0])",
        "len(x[0][0])",
        "len(x[0, :2])",
        "x[0].dim()",
        "len(x.mean(1)[0])",
        "len(f'{x[0].shape} {x[0]}'[:3])",
    ],
)
def test_other_numbers_are_the_loops(matches_loop, number):
    matches_loop(eval(f"lambda x: x.sum(1) / ({number})", {"np": np}), sequences())


def test_looking_at_items_is_no_model():
    items = sequences()
    batch = Ragged(items)
    assert (type(batch[0]), len(batch[0])) == (torch.Tensor, 5)

    def first_length(x):
        return len(x[0])

    def describe(x):
        assert_close(x[0], items[0])
        assert x[0].shape == items[0].shape
        return [len(x[i]) for i in range(len(x))], len(x.unbind()[0]), x.sum(1).shape

    def one_at_a_time(x, model=lambda part: part.sum(1) / len(part[0])):
        pieces = [model(x[i : i + 1]) for i in range(len(x))] + [model(x[:1])]
        return [(x.sum() * len(item)).dim() for item in x], len(pieces), next(iter(x)).dim(), x.sin().dim()

    assert one_at_a_time(batch) == ([0, 0, 0], 4, 2, 3)
    assert first_length(batch) == 5
    assert describe(batch) == ([5, 3, 9], 5, (3, 4))


def test_the_first_item_inside_a_model_is_a_view_with_gradients():
    def model(x):
        x = x * 1
        x[0].mul_(2)
        return x[0].sum() + (x + x[0].sum(0)).sum()

    batch = Ragged([torch.ones(2, 1), torch.ones(3, 1)]).requires_grad_()
    model(batch).backward()
    assert batch.grad.tolist() == [[[14], [14]], [[1], [1], [1]]]
