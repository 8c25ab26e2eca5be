"""A first convolution over images of few channels."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchgauge.ragged import Ragged, patches
from torchgauge.ragged.ops import convolution


def images(draw, channels=3):
    sides = [(draw.randint(24, 40), draw.randint(24, 40)) for _ in range(3)]
    return [torch.randn(channels, *each, dtype=torch.float64) for each in sides]


@pytest.mark.parametrize("seed", range(15))
def test_values_and_two_derivatives_equal_the_loops(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(patches, "_MOST_ELEMENTS", draw.choice([1, 3000, 1 << 17]))
    kernel, stride, padding, dilation = (
        (draw.randint(a, b), draw.randint(a, b)) for a, b in [(2, 5), (1, 3), (0, 3), (1, 2)]
    )
    if seed % 3 == 0:  # As a vision transformer cuts them, from images of any size.
        monkeypatch.setattr(convolution, "_ONEDNN_ELEMENTS", 0)
        kernel = stride = (draw.randint(4, 9), draw.randint(4, 9))
        padding, dilation = seed // 9, 1
    items = images(draw, channels := draw.randint(1, 7))
    layer = nn.Conv2d(channels, 9, kernel, stride, padding, dilation, bias=seed % 2).double()

    def results(outs):
        weights = list(layer.parameters())
        first = torch.autograd.grad(sum(out.sin().sum() for out in outs), weights, create_graph=True)
        return outs, first, torch.autograd.grad(first[0].square().sum(), weights)

    with mock.patch.object(patches, "by_patches", wraps=patches.by_patches) as used:
        ours = results(list(layer(Ragged(items)).relu_()))
    assert_close(ours, results([layer(item[None])[0].relu_() for item in items]))
    assert used.called


def test_images_that_need_gradients_and_autocast_take_another_way():
    items = [each.float().requires_grad_() for each in images(random.Random(0))]
    layer = nn.Conv2d(3, 8, 3).float()
    ours = torch.autograd.grad(layer(Ragged(items)).sum(), items)
    assert_close(ours, torch.autograd.grad(sum(layer(item[None]).sum() for item in items), items))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert layer(Ragged(items)).dtype == torch.bfloat16


@pytest.mark.parametrize("channels", [3, 9])
def test_odd_settings_do_not_spoil_later_calls(matches_loop, channels):
    items = [torch.randn(channels, 27, side) for side in (26, 31, 37 + channels)]
    weight = torch.randn(channels, channels, 3, 3)
    with pytest.raises(TypeError, match="max_pool2d"):
        F.max_pool2d(Ragged(items), (2.0, 2.0))
    for two in np.int64(2), (np.int64(2), np.int64(2)), 2:
        for layer in (
            nn.MaxPool2d(two),
            nn.AvgPool2d(two),
            lambda x, two=two: F.conv2d(x, weight, stride=two),
            lambda x, two=two: F.conv_transpose2d(x, weight, stride=two),
        ):
            assert type(layer(Ragged(items)).size(2)) is int
            matches_loop(lambda x, layer=layer: layer(x).flatten(2), items)


@pytest.mark.parametrize("channels", [3, 9])
@pytest.mark.parametrize(
    "options",
    [{"dilation": 0}, {"dilation": -1}, {"padding": "SAME"}, {"bias": (1,)}, {"bias": (1, 8)}],
    ids=str,
)
def test_a_kernel_of_one_tap_refuses_what_torch_does(channels, options):
    items, weight = images(random.Random(0), channels), torch.randn(8, channels, 1, 1)
    options = {name: torch.ones(value) if name == "bias" else value for name, value in options.items()}
    for x in items[0][None], Ragged(items):
        with pytest.raises(RuntimeError, match=next(iter(options))):
            F.conv2d(x, weight, **options)


def test_a_dilated_kernel_of_one_tap(matches_loop):
    matches_loop(nn.Conv2d(9, 4, 1, dilation=2), images(random.Random(0), 9))
