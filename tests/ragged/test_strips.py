"""Windows over images of few channels, without gradients."""

import random
from unittest import mock

import torch
from torch import nn

from torchgauge.ragged import strips


def test_strips_equal_the_loop(matches_loop):
    draw = random.Random(0)

    def pair(least, most):
        return draw.randint(least, most), draw.randint(least, most)

    with torch.no_grad(), mock.patch.object(strips, "by_strip", wraps=strips.by_strip) as used:
        for _ in range(20):
            channels, kernel = draw.randint(1, 4), pair(1, 5)
            items = [torch.randn(channels, *pair(24, 70)) for _ in range(draw.randint(2, 12))]
            padding = tuple(draw.randint(0, side // 2) for side in kernel)
            matches_loop(
                nn.Conv2d(channels, 2, kernel, pair(1, 3), pair(0, 6), pair(2, 3)), items, grad=False
            )
            matches_loop(nn.Conv2d(channels, 3, 7, pair(1, 8), pair(0, 4)), items, grad=False)
            items[0][0, -1, 3] = torch.nan
            matches_loop(nn.MaxPool2d(kernel, pair(1, 6), padding, pair(1, 2)), items, grad=False)
    assert used.call_count == 60


def test_the_result_goes_on_as_in_the_loop(matches_loop):
    conv, items = nn.Conv2d(3, 3, 7), [torch.randn(3, *size) for size in [(30, 40), (25, 33), (50, 31)]]
    with torch.no_grad():
        matches_loop(lambda x: conv(conv(x).relu_()).view(len(x), -1), items, grad=False)
        matches_loop(lambda x: nn.MaxPool2d(2)(conv(x)).flatten(2).mul_(2), items, grad=False)
