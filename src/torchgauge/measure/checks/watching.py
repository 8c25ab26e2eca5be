"""Watching a step train: the gradient that each parameter gets, and how far it then moves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchgauge._torch import compiler, modes
from torchgauge._torch.living import alive
from torchgauge.measure.checks import parameters, summaries
from torchgauge.measure.checks.precision import dtype_name
from torchgauge.measure.checks.witnessed import Gradient, ParameterState
from torchgauge.operators.naming import parameter_names


class _Watched:
    def __init__(self, tensor: torch.Tensor, name: str | None, held: bool) -> None:
        self.tensor, self.held = tensor, held
        self.name = name or f"a tensor of shape {list(tensor.shape)}"
        self.start = self.before = summaries.sample(values := parameters.whole(tensor))
        self.sketch, _ = summaries.sketch(values)
        self.gradient: Gradient | None = None
        self.replaced = False

    def note(self, gradient: torch.Tensor | None, seen: Any, factor: float = 1.0, rate: Any = None) -> None:
        """What an optimizer got first is final. Gradients that never reach `.grad` add up."""
        earlier = self.gradient
        if gradient is None or (earlier and earlier.seen == "optimizer"):
            return
        if seen == "taken" and earlier and earlier.seen != "taken":
            return
        gradient = parameters.whole(gradient)
        sample, (sketch, norm) = summaries.sample(gradient), summaries.sketch(gradient)
        if seen == "left" and not norm:  # zero_grad(set_to_none=False)
            return
        along, along_scale = summaries.dot(gradient, parameters.whole(self.tensor))
        if seen == "taken" and earlier:
            along += earlier.along
            sample, sketch = sample + earlier.sample, sketch + earlier.sketch
            norm = float(numpy.linalg.norm(sketch))
        self.gradient = Gradient(
            sample * factor,
            sketch * factor,
            norm * factor,
            seen,
            along * factor,
            along_scale * factor,
            None if rate is None else float(rate),
        )

    def state(self) -> ParameterState:
        tensor, before, sketch = self.tensor, self.before, self.sketch
        values = parameters.whole(tensor)
        self.before, (self.sketch, _) = summaries.sample(values), summaries.sketch(values)
        return ParameterState(
            name=self.name,
            elements=tensor.numel(),
            dtype=dtype_name(tensor.dtype),
            held=self.held,
            is_input=not (self.held or isinstance(tensor, torch.nn.Parameter)),
            start=self.start,
            before=before,
            after=self.before,
            update=float(numpy.linalg.norm(self.sketch - sketch)),
            gradient=None if self.replaced else self.gradient,
        )


class Training:
    """Made after setup. Hooks are in place only inside `watching`, and `states` then says what they saw."""

    def __init__(self) -> None:
        held = {id(x) for each in alive(torch.optim.Optimizer) for x in parameters.held_by(each)}
        names = parameter_names()
        with _as_stored():
            tensors = parameters.trainable() + parameters.sharded(names, held)
            found = [_Watched(x, names.get(id(x)), id(x) in held) for x in tensors]
        found.sort(key=lambda each: (each.name, each.start.tobytes()))
        self._watched = {id(each.tensor): each for each in found}
        self._first = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        arriving, added = compiler.never_compiled(_arriving), compiler.never_compiled(_added)
        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(compiler.never_compiled(self._stepping)))
            for each in self._watched.values():
                each.gradient = None
                if each.tensor.requires_grad:
                    hooks.enter_context(each.tensor.register_hook(partial(arriving, each)))
                    hooks.enter_context(each.tensor.register_post_accumulate_grad_hook(partial(added, each)))
            yield

    def states(self) -> list[ParameterState]:
        with _as_stored():
            for each in self._watched.values():
                if each.gradient and each.gradient.seen == "passing":
                    each.note(each.tensor.grad, "left")
            if self._first:
                self._find_replaced()
            self._first = False
            return [each.state() for each in self._watched.values()]

    def _stepping(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """With a closure, the gradients that the optimizer gets are those that the closure makes."""
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            return self._note_gradients(optimizer)
        note = compiler.never_compiled(self._note_gradients)

        def watched_closure() -> Any:
            loss = closure()
            note(optimizer)
            return loss

        if args[1:]:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": watched_closure}

    def _note_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        with _as_stored():
            # A fused optimizer unscales the gradients itself.
            scale = getattr(optimizer, "grad_scale", None)
            factor = 1.0 if scale is None else 1 / float(scale)
            for group in optimizer.param_groups:
                for x in filter(parameters.is_readable, group["params"]):
                    if id(x) not in self._watched:  # made by the step itself, as lazy modules do
                        self._watched[id(x)] = _Watched(x, parameter_names().get(id(x)), held=True)
                    self._watched[id(x)].held = True
                    self._watched[id(x)].note(x.grad, "optimizer", factor, group.get("lr"))

    def _find_replaced(self) -> None:
        """A functional step makes new tensors and leaves the old ones, which then tell nothing."""
        if loose := [each for each in self._watched.values() if each.gradient and not each.held]:
            new = {x.shape for x in parameters.trainable() if id(x) not in self._watched}
            for each in loose:
                each.replaced = each.tensor.shape in new


def _arriving(watched: _Watched, gradient: torch.Tensor | None) -> None:
    with _as_stored():
        if gradient is not None and (gradient.is_sparse or parameters.is_readable(gradient)):
            watched.note(gradient, "taken")


def _added(watched: _Watched, x: torch.Tensor) -> None:
    with _as_stored():
        watched.note(x.grad, "passing")


@contextmanager
def _as_stored() -> Iterator[None]:
    """Read tensors as they are, whatever modes the step runs under."""
    with torch.no_grad(), modes.suspended():
        yield
