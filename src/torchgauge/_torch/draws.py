"""Changing the random numbers that a step draws, in a process that checks it."""

import hashlib
import itertools
from typing import Any

import torch

from torchgauge._torch.modes import OperatorMode

aten = torch.ops.aten


def draw_as_eager_does() -> None:
    """Have code that is compiled from now on call torch's own random operators."""
    import torch._inductor.config

    torch._inductor.config.fallback_random = True


def _draws(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


class OtherRandomNumbers(OperatorMode):
    """Reseeds before each random operator, which also reaches a step that seeds itself."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seeds = itertools.count(seed * 1_000_003)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _draws(func):
            (kwargs.get("generator") or torch).manual_seed(next(self._seeds))
        return func(*args, **kwargs)


class KeptMasks(OperatorMode):
    """Dropout that keeps every element, and scales it as ever, so that another rate still shows.

    Compiled code stays compiled. `own_generator` notes a draw that torch's global generators do not show, and
    `drawn` is a digest of what was drawn besides masks, element by element.
    """

    own_generator, drawn = False, ""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.bernoulli_.float or func is aten.bernoulli.p:
            kept = float((args[1] if args[1:] else kwargs.get("p", 0.5)) > 0)
            return (args[0] if func is aten.bernoulli_.float else torch.empty_like(args[0])).fill_(kept)
        if func is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            return args[0] * (1 / (1 - args[1])), torch.ones_like(args[0], dtype=torch.bool)
        if "attention" in func.__name__:
            names = [formal.name for formal in func._schema.arguments]
            given = dict(zip(names, args, strict=False)) | kwargs
            if "value" in given and 0 < given.get("dropout_p", 0) < 1:
                return _attend_to_all(func, given)
        result = func(*args, **kwargs)
        if _draws(func) and "attention" not in func.__name__ and isinstance(result, torch.Tensor):
            self.own_generator |= kwargs.get("generator") is not None
            some = result.detach().reshape(-1)[:: max(result.numel() // 64, 1)].tolist()
            self.drawn = hashlib.sha1(repr((self.drawn, some)).encode(), usedforsecurity=False).hexdigest()
        return result


def _attend_to_all(func: Any, given: dict[str, Any]) -> Any:
    """A fused attention kernel, or its backward. Scaling the values does what scaling the weights would."""
    scale = 1 / (1 - given["dropout_p"])
    results = func(**given | {"dropout_p": 0.0, "value": given["value"] * scale})
    if "backward" in func.__name__ and results[2] is not None:
        results[2].mul_(scale)
    return results
