"""Spelling an operator out in simpler ones, by running torch's own decomposition on meta tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchgauge._torch.compile_rules import decompositions, outside_any_capture
from torchgauge._torch.fakes import TorchDispatchMode, storage_key
from torchgauge.estimates.capture.calls import describe, facts_of, in_order, spec_of, tensors_in
from torchgauge.estimates.compiled.kinds import listed, treatment_of
from torchgauge.records.oplog import Call, Constant, TensorSpec


class Slot(NamedTuple):
    """A tensor in a recipe. The first storages are those of the operator's inputs, in order."""

    storage: int
    spec: TensorSpec
    offset: int


class Recipe(NamedTuple):
    """Calls, each with its inputs and then its outputs."""

    steps: list[tuple[Call, list[Slot]]]
    results: list[Slot]


def recipe_of(call: Call) -> Recipe | None:
    """None if the compiler takes the operator whole."""
    namespace, _, name = call.name.partition("::")
    if namespace != "aten" or listed(call.name) or call.tag == "view" or call.waits:
        return None
    operator = getattr(getattr(torch.ops.aten, name, None), call.overload or "default", None)
    if operator not in decompositions():
        return None
    with outside_any_capture():
        tracer = _Tracer()
        try:
            named = dict(zip(dict(facts_of(operator).defaults), map(tracer.rebuilt, call.args), strict=True))
            with tracer:
                results = [tracer.slot(each) for each in tensors_in(operator(**named))]
        except Exception:
            # It needs values, or a real device. Kept whole, the operator has the price of its eager kernel.
            return None
    fusable = all(treatment_of(step) != "library" for step, _ in tracer.steps)
    return Recipe(tracer.steps, results) if fusable and _fits(results, call) else None


def _fits(results: list[Slot], call: Call) -> bool:
    """Eager kernels return some tensors that were not asked for, or are for their own use, after the rest."""
    pairs = zip(results, call.outputs or (), strict=False)
    return all(slot.spec.numel == spec.numel or not slot.spec.numel for slot, spec in pairs)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Call, list[Slot]]] = []
        self._storages: dict[int, tuple[int, torch.Tensor]] = {}

    def rebuilt(self, argument: Any) -> Any:
        if isinstance(argument, TensorSpec):
            dtype = getattr(torch, argument.dtype)
            tensor = torch.empty_strided(argument.shape, argument.steps, dtype=dtype, device="meta")
            self.slot(tensor)
            return tensor
        if isinstance(argument, Constant):
            return torch.device("meta") if argument.name == "device" else getattr(torch, argument.name)
        return list(map(self.rebuilt, argument)) if isinstance(argument, tuple) else argument

    def slot(self, tensor: torch.Tensor) -> Slot:
        key = storage_key(tensor.untyped_storage())
        number, _ = self._storages.setdefault(key, (len(self._storages), tensor))
        return Slot(number, spec_of(tensor), int(tensor.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(func), kwargs or {}
        whole = facts.tag == "view" or listed(facts.name)
        rule = facts.composite or (
            None if whole else _OWN_RULES.get(facts.name) or decompositions().get(func)
        )
        if rule:
            with self:
                if (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if facts.tag != "view":
            tensors = tensors_in(in_order(facts, args, kwargs)) + tensors_in(result)
            self.steps.append((describe(func, args, kwargs, result), list(map(self.slot, tensors))))
        return result


def _loss_gradient(
    grad: torch.Tensor, scores: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None,
    reduction: int, ignored: int, total: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """Inductor turns the scatter of torch's definition into a comparison, which fuses with the softmax."""
    dim = min(1, scores.dim() - 1)
    grad = grad / total if reduction == 1 else grad
    target, grad = target.unsqueeze(dim), grad.unsqueeze(dim) if grad.dim() else grad
    classes = torch.arange(scores.shape[dim], device=scores.device).view(-1, *[1] * (scores.dim() - dim - 1))
    grad = torch.where(target != ignored, -grad, 0)
    return torch.where(classes == target, grad if weight is None else grad * weight.view(classes.shape), 0)


_OWN_RULES: dict[str, Callable[..., Any]] = {
    "aten::nll_loss_backward": _loss_gradient,
    "aten::nll_loss2d_backward": _loss_gradient,
}
