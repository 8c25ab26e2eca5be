"""`--parallel`: applying DDP or FSDP2 to a step that was written for one GPU."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchgauge._torch import distributed
from torchgauge._torch.living import alive
from torchgauge.estimates.capture.reads import CannotCapture
from torchgauge.records.job import Strategy
from torchgauge.workloads import Step


@contextlib.contextmanager
def applied(strategy: Strategy, step: Step, start_group: Callable[[], None]) -> Iterator[None]:
    from torch.distributed.tensor.experimental import implicit_replication

    models, trained, all_used = _models_of(step)
    if not models:
        raise CannotCapture(
            f"the step calls no module with parameters, so --parallel {strategy} finds no model"
        )
    start_group()
    # FSDP takes no scalars, and neither strategy sees a weight outside the modules that are called.
    inside = {each for model in models for each in model.parameters()}
    scalars = {each for each in inside if strategy == "fsdp" and not each.dim()}
    whole = (trained - inside) | scalars
    for weight in whole:
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(_sum_gradient)
    if strategy == "fsdp":
        _shard(models, scalars)
    else:
        for model in models:
            if any(each.requires_grad for each in model.parameters()):
                distributed.replicate(model, find_unused_parameters=not all_used)
    del trained, inside  # They hold the weights from before sharding.
    with implicit_replication() if whole and strategy == "fsdp" else contextlib.nullcontext():
        yield


def _sum_gradient(weight: torch.Tensor) -> None:
    assert weight.grad is not None
    torch.distributed.all_reduce(weight.grad)


def _models_of(step: Step) -> tuple[list[nn.Module], set[nn.Parameter], bool]:
    """The outermost modules that the step calls, the weights it trains, and whether all get a gradient."""
    called: dict[int, nn.Module] = {}
    used, trained = [True], set[nn.Parameter]()

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        trained.update(weights)
        used.append(all(each.grad is not None for each in weights if each.requires_grad))

    with (
        register_module_forward_pre_hook(lambda module, _: called.update({id(module): module})),
        register_optimizer_step_pre_hook(check),
    ):
        step.run()
    if step.reset:
        step.reset()
    inner = {
        id(each) for module in called.values() for child in module.children() for each in child.modules()
    }
    models = [each for at, each in called.items() if at not in inner and [*each.parameters()]]
    return models, trained, all(used)


def _shard(models: list[nn.Module], ignored: set[nn.Parameter]) -> None:
    from torch.distributed.fsdp import fully_shard

    places = [
        (module, name, weight)
        for model in models
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
    ]
    for model in models:
        uses = _uses(model)
        for block in _blocks(model):
            # A weight that is shared with the rest of the model has to be gathered with it.
            if all(uses[weight] == count for weight, count in _uses(block).items()):
                fully_shard(block, ignored_params=ignored)
        fully_shard(model, ignored_params=ignored)
    # Sharding makes new parameters, which must take the place of the old in the optimizers and other lists.
    successors = {id(weight): getattr(module, name) for module, name, weight in places}
    for optimizer in alive(torch.optim.Optimizer):
        for _, _, weight in places:
            optimizer.state.pop(weight, None)
    for holder in gc.get_objects():
        if type(holder) is list and not successors.keys().isdisjoint(map(id, holder)):
            holder[:] = [successors.get(id(each), each) for each in holder]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers."""
    holders = [child for child in module.children() if [*child.parameters()]]
    listed = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    total = sum(each.numel() for each in module.parameters())
    for child in holders:
        container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        # One that holds nearly everything, such as the body between an embedding and a head, is looked into.
        inner = list(_blocks(child))
        dominant = inner and 2 * sum(each.numel() for each in child.parameters()) > total
        yield from [child] if listed and not container and not dominant else inner
