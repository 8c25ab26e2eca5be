"""The operators that a calibration times: layers of random shapes, forward and backward.

They are written as ordinary torch code and captured, so their calls look like those of any workload.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn import functional

from torchgauge._torch.fast_paths import safe_softmax
from torchgauge.estimates.capture.session import FakeRun
from torchgauge.operators.formulas import work_of
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call
from torchgauge.workloads import Step

_CHANNELS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_WIDTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_SIDES = (7, 8, 14, 16, 28, 32, 56, 64, 112)
_UNARY: tuple[Callable[..., Any], ...] = (
    torch.relu,
    torch.sigmoid,
    torch.tanh,
    torch.erf,
    torch.exp,
    torch.sqrt,
    torch.sin,
    torch.clone,
    functional.silu,
    functional.gelu,
    functional.hardswish,
    functional.hardtanh,
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: x**1.5,
    lambda x: x * 2,
    lambda x: x + x.detach(),
    lambda x: x * x[0],
    lambda x: torch.where(x > 0, x, 0.0),
    lambda x: x.masked_fill(x[0] > 0, 0.0),
    lambda x: x.t().contiguous(),
    lambda x: x.t() + x.detach().view(x.shape[::-1]),
    lambda x: x[:, ::2] * 2,
    lambda x: x[:, : x.shape[1] // 2].contiguous(),
    lambda x: x.bfloat16(),
    lambda x: x * x.detach().bfloat16(),
    lambda x: torch.cat([x, x], 1),
    torch.zeros_like,
    lambda x: x.detach().mul_(2),
    lambda x: x.detach().add_(x.detach() + 1),
    lambda x: x.sum(0),
    lambda x: x.sum(1),
    torch.sum,
    lambda x: x.detach().var(1),
    lambda x: x.detach().var(0),
    lambda x: x.argmax(1),
    lambda x: x.detach().norm(),
    lambda x: x.detach().cumsum(1),
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(1),
    lambda x: x.softmax(0),
    lambda x: safe_softmax(x, 1),
    lambda x: functional.layer_norm(x, x.shape[1:], x[0], x[1]),
    lambda x: functional.dropout(x, 0.1),
    torch.rand_like,
    torch.randn_like,
    lambda x: x[:256].detach().topk(4),
    lambda x: x[:64].detach().sort(),
    lambda x: functional.embedding(torch.zeros(len(x), dtype=torch.long), x),
    lambda x: x.gather(1, torch.zeros(x.shape, dtype=torch.long)),
    lambda x: torch.fft.rfft(x.detach().float()),
)
_SPATIAL: tuple[Callable[..., Any], ...] = (
    lambda x, w: functional.batch_norm(x, w.detach().float(), w.detach().float(), w.float(), w.float(), True),
    lambda x, w: functional.batch_norm(x.detach(), *[w.detach().float()] * 4),
    lambda x, w: functional.group_norm(x, 8, w, w),
    lambda x, w: functional.max_pool2d(x, 3, 2, 1),
    lambda x, w: functional.max_pool2d(x, 2),
    lambda x, w: functional.avg_pool2d(x, 3, 1, 1),
    lambda x, w: functional.avg_pool2d(x, 2),
    lambda x, w: x * x.mean((2, 3), keepdim=True),
    lambda x, w: functional.interpolate(x[:, :16], scale_factor=2, mode="bilinear"),
    lambda x, w: functional.interpolate(x[:, :16], scale_factor=2),
)


class _Probes:
    """`scale` stretches the sizes, so that a faster device is kept as busy as a slow one.

    Most probes are in the first of `dtypes`.
    """

    def __init__(self, scale: float, dtypes: list[torch.dtype]) -> None:
        self._chance, self._scale, self._dtypes = random.Random(0), scale, dtypes

    def run(self) -> None:
        for dtype in self._dtypes:
            main = dtype == self._dtypes[0]
            for _ in range(45 if main else 6):
                self._linear(dtype, 1.0 if main else 0.1)
            for _ in range(16 if main else 3):
                self._batched(dtype, 1.0 if main else 0.1)
            for _ in range(16 if main else 3):
                self._attention(dtype, 1.0 if main else 0.1)
            if dtype != torch.float64:
                for style in (
                    "point",
                    "window",
                    "depthwise",
                    "point",
                    "window",
                    "depthwise",
                    "stem",
                    "grouped",
                ):
                    for _ in range(18 if main else 1):
                        self._convolution(style, dtype, 1.0 if main else 0.05)
        for rows, width in ((1, 32), (1, 128), (4, 16), (8, 96), (24, 48), (32, 128), (64, 32)):
            x, weight = self._tensor(rows, width), self._tensor(width, width)
            self._both_ways(functional.linear(x, weight, self._tensor(width)))
        for function in _UNARY:
            for elements in (1e3, 1e5, 6e5, 3e6):
                width = self._chance.choice((32, 64, 128, 256, 768, 1024))
                rows = max(
                    2,
                    round(
                        self._between(0.6, 1.6) * elements * (self._scale if elements > 1e5 else 1) / width
                    ),
                )
                self._both_ways(function(self._tensor(rows, width)))
        for function in _UNARY[:10]:
            self._both_ways(function(self._tensor(512, 512, dtype=torch.bfloat16)))
        for rows in (4096, 8192, 16384):
            self._both_ways(self._tensor(rows, 1024) + self._tensor(rows, 1024))
        for function in _SPATIAL:
            for last in (False, False, False, True, True):
                image = self._image(
                    self._chance.choice(_CHANNELS[2:9]), self._between(1e5, 2e6) * self._scale, last
                )
                self._both_ways(function(image, self._tensor(image.shape[1])))
        for batch, width, length in (
            (1, 256, 32),
            (4, 512, 16),
            (16, 128, 64),
            (32, 256, 24),
            (64, 384, 8),
            (8, 64, 99),
        ):
            self._both_ways(
                torch.nn.LSTM(width, width, dtype=self._dtypes[0])(self._tensor(length, batch, width))[0]
            )

    def run_large(self) -> None:
        """What takes the time in steps on a GPU, and would take too long on a CPU."""
        dtype = self._dtypes[0]
        for function in _UNARY:
            self._both_ways(function(self._tensor(round(self._between(1e3, 1e4)), 768)))
        for _ in range(12):
            self._linear(dtype, 2.0 if dtype == torch.float32 else 8.0)
        for rows, words in ((512, 50257), (2048, 30522), (1024, 128256)):
            scores = functional.linear(self._tensor(rows, 768), self._tensor(words, 768))
            self._both_ways(scores.float().log_softmax(1))
        for length, width in ((256, 64), (1024, 64), (2048, 128)):
            query, key, value = (self._tensor(4096 // length, 16, length, width) for _ in range(3))
            mask = self._tensor(length, length).detach()
            choices: list[dict[str, Any]] = [{"is_causal": True}, {"dropout_p": 0.1}, {"attn_mask": mask}]
            for options in choices:
                self._both_ways(functional.scaled_dot_product_attention(query, key, value, **options))
        for count, width in ((120, 256), (24, 1024), (6, 2048)):
            weights = [self._tensor(width, width) for _ in range(count)]
            for weight in weights:
                weight.grad = torch.empty_like(weight)
            torch.optim.AdamW(weights, foreach=True).step()
            torch.optim.AdamW(weights, fused=True).step()

    def _between(self, low: float, high: float) -> float:
        return math.exp(self._chance.uniform(math.log(low), math.log(high)))

    def _tensor(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self._dtypes[0]).requires_grad_()

    def _both_ways(self, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.backward(torch.empty_like(result))

    def _image(
        self, channels: int, elements: float, last: bool, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A batch of about `elements`, with the largest sides from a random few that allow it."""
        sides = [
            side for side in (*_SIDES, *((160, 224) * 4 * (channels < 5))) if channels * side**2 <= elements
        ]
        side = max(self._chance.choices(sides or _SIDES[:1], k=2))
        shape = (
            max(1, min(round(elements / (channels * side**2)), round(32 * self._scale))),
            channels,
            side,
            side,
        )
        layout = torch.channels_last if last else torch.contiguous_format
        return torch.empty(shape, dtype=dtype or self._dtypes[0], memory_format=layout).requires_grad_()

    def _linear(self, dtype: torch.dtype, share: float) -> None:
        most = 1.2e9 * self._scale * share
        k, n = self._chance.choices([width for width in _WIDTHS if width**2 * 40 < most], k=2)
        rows = (
            1
            if self._chance.random() < 0.1
            else round(self._between(2, min(most / (2 * k * n), 8192 * self._scale)))
        )
        if self._chance.random() < 0.4:
            rows = max(rows, round(min(most / (2 * k * n), 2048 * self._scale)))
        x, weight, bias = (self._tensor(*shape, dtype=dtype) for shape in ((rows, k), (n, k), (n,)))
        self._both_ways(functional.linear(x, weight, bias))

    def _heads(self, dtype: torch.dtype, share: float) -> list[torch.Tensor]:
        length, width = (
            self._chance.choice((16, 49, 64, 128, 197, 256, 512)),
            self._chance.choice((32, 64, 64, 128)),
        )
        heads = max(
            2, min(512, round(self._between(2e7, 4e8) * self._scale * share / (2 * length**2 * width)))
        )
        return [self._tensor(1, heads, length, width, dtype=dtype) for _ in range(3)]

    def _batched(self, dtype: torch.dtype, share: float) -> None:
        query, key, _ = self._heads(dtype, share)
        self._both_ways(query @ key.transpose(-1, -2))

    def _attention(self, dtype: torch.dtype, share: float) -> None:
        query, key, value = self._heads(dtype, share)
        causal = self._chance.random() < 0.3
        self._both_ways(functional.scaled_dot_product_attention(query, key, value, is_causal=causal))

    def _convolution(self, style: str, dtype: torch.dtype, share: float) -> None:
        choose = self._chance.choice
        at = self._chance.randrange(len(_CHANNELS) - (0 if style in ("point", "depthwise") else 2))
        inner = outer = _CHANNELS[at]
        kernel, stride, groups = 3, choose((1, 1, 1, 2)), 1
        if style == "point":
            kernel, stride = 1, choose((1,) * 7 + (2,))
            outer = choose(_CHANNELS[max(0, at - 5) : at + 6])
        elif style == "window":
            outer = choose(_CHANNELS[max(0, at - 2) : min(at + 3, 11)])
        elif style == "depthwise":
            kernel, groups = choose((3, 3, 5, 7)), inner
        elif style == "stem":
            inner, outer = 3, choose((16, 32, 64, 96))
            kernel, stride = choose(((3, 1), (3, 2), (7, 2), (4, 4)))
        else:
            groups = inner // choose((4, 8))
        weight = self._tensor(outer, inner // groups, kernel, kernel, dtype=dtype)
        pixels = self._between(8e6, 1.5e9) * share * stride**2 / (2 * weight.numel())
        most = self._between(1e5, 4e6) * share / max(inner, outer / stride**2)
        image = self._image(
            inner, inner * min(pixels, most) * self._scale, self._chance.random() < 0.35, dtype
        )
        image.requires_grad_(style != "stem")
        self._both_ways(functional.conv2d(image, weight, None, stride, (kernel - 1) // 2, 1, groups))


def probe_calls(device: Device) -> list[Call]:
    """The distinct calls of every probe, as `device` would run them."""
    if device.backend == "gpu":
        halves = [torch.bfloat16] * ("bf16" in device.flops_per_s) + [torch.float16]
        probes = [_Probes(48.0, [torch.float32]), _Probes(48.0, halves)]
    else:
        scale = min(max(device.units / 2, 0.7), 8.0)
        probes = [_Probes(scale, [torch.float32, torch.bfloat16, torch.float16, torch.float64])]

    def run() -> None:
        for each in probes:
            each.run()
            if device.backend == "gpu":
                each.run_large()

    with FakeRun(device) as capture:
        log = capture.step(Step(run), warm_up=False)
    calls = [call for call in log.calls if call.tag != "view" and call.place == "device"]
    if device.backend == "cpu":
        return calls
    return list(dict.fromkeys(replace(call, tf32=tf32) for call in calls for tf32 in _tf32_choices(call)))


def _tf32_choices(call: Call) -> tuple[bool, ...]:
    """Float32 products are timed both ways, whatever torch's flags are."""
    work = work_of(call)
    follows = work and work.dtype == "float32" and work.kind in ("matmul", "convolution", "recurrent")
    return (False, True) if follows else (False,)
