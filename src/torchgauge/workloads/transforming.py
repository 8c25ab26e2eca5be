"""Applying transforms to what a setup has built, by running the lines that users are given for them."""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset

from torchgauge._torch import compiler
from torchgauge._torch.living import alive
from torchgauge.errors import unknown
from torchgauge.operators.naming import class_name, living_models
from torchgauge.records import transforms as kinds
from torchgauge.records.transforms import Place, Transform
from torchgauge.workloads import recipes


def install(transforms: Sequence[Transform]) -> None:
    """Before the setup: what can only be chosen as a loader is made."""
    chosen: dict[str, Any] = {}
    for change in transforms:
        if isinstance(change, kinds.LoaderWorkers):
            chosen["num_workers"] = change.count
        elif isinstance(change, kinds.PinnedMemory):
            chosen["pin_memory"] = True
    if not chosen:
        return
    original = DataLoader.__init__

    @functools.wraps(original)
    def changed(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        # Every worker would read the whole of an iterable dataset.
        if not isinstance(call.arguments["dataset"], IterableDataset):
            call.arguments.update(chosen)
        original(*call.args, **call.kwargs)

    DataLoader.__init__ = changed  # type: ignore[method-assign]


def apply(transforms: Sequence[Transform], device: torch.device, run: Callable[[], Any]) -> Callable[[], Any]:
    """After the setup. Gives what to call in place of `run`.

    A worker holds one case, so every living model and optimizer is that case's.
    """
    gc.collect()
    models = living_models()
    if device.type == "cpu":  # the setup may have chosen a GPU by itself
        device = next((x.device for each in models for x in each.parameters() if not x.is_cpu), device)

    def execute(change: Transform, **variables: Any) -> dict[str, Any]:
        exec(recipes.code([change], device.type), variables)
        return variables

    for change in recipes.ordered(transforms):
        if isinstance(change, kinds.Compiling):
            compiler.note_request()
        if isinstance(change, kinds.OptimizerKernels):
            for optimizer in optimizers():
                if change.kind in optimizer.defaults and not optimizer.param_groups[0].get("fused"):
                    execute(replace(change, variables=("optimizer",)), optimizer=optimizer)
        elif not isinstance(change, kinds.OnModels):
            execute(change)
        else:
            done = set[tuple[int, tuple[str, ...]]]()  # Each of two twins' places leads to both.
            for place in change.places or dict.fromkeys(Place(class_name(each)) for each in models):
                alone = replace(change, places=(replace(place, variable="model"),))
                if not place.root:
                    run = execute(alone, model=run)["model"]
                for model in _found(place, models) if place.root else ():
                    if (id(model), place.parts) not in done:
                        done.add((id(model), place.parts))
                        execute(alone, model=model)
            if isinstance(change, kinds.Autocasting) and change.scales_loss:
                _scale_losses(device)
    return run


def optimizers() -> list[Any]:
    """Those that are alive, without any that only wrap another, as Accelerate's and Lightning's do."""
    return [each for each in alive(torch.optim.Optimizer) if "param_groups" in vars(each)]


def weights(module: torch.nn.Module) -> int | None:
    """None until a lazy module knows."""
    sizes = [None if torch.nn.parameter.is_lazy(each) else each.numel() for each in module.parameters()]  # type: ignore[attr-defined]
    return None if None in sizes else sum(filter(None, sizes))


def _found(place: Place, models: list[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    roots = [each for each in models if class_name(each) == place.root]
    if not roots:
        raise LookupError(unknown("class of model", place.root, sorted(set(map(class_name, models)))))
    for root in [each for each in roots if weights(each) == place.size] or roots:
        yield root.get_submodule(place.path)


def _scale_losses(device: torch.device) -> None:
    """Do what the recipe asks users to write in their step."""
    scaler, backward = torch.amp.GradScaler(device.type), torch.Tensor.backward
    torch.Tensor.backward = lambda loss, *args, **kwargs: backward(scaler.scale(loss), *args, **kwargs)  # type: ignore[method-assign]
    (optimizer,) = optimizers()
    step, unscaled = optimizer.step, False

    def unscale() -> None:
        nonlocal unscaled
        if not unscaled:
            scaler.unscale_(optimizer)
        unscaled = True

    def clipping(clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        unscale()
        return clip(*args, **kwargs)

    @functools.wraps(step)
    def scaled_step() -> None:
        nonlocal unscaled
        unscale()
        optimizer.step = step
        scaler.step(optimizer)
        scaler.update()
        optimizer.step, unscaled = scaled_step, False

    optimizer.step = scaled_step
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        setattr(torch.nn.utils, name, functools.partial(clipping, getattr(torch.nn.utils, name)))
