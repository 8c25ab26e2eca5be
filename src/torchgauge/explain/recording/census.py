"""The tensors that are alive between two steps."""

import gc
import time
import weakref
from functools import partial

import torch

from torchgauge._torch import allocations, nests
from torchgauge._torch.living import alive
from torchgauge.explain.lifetimes import MemoryBlock
from torchgauge.operators.naming import living_models, parameter_names


class Census:
    """`blocks` has the storages that Python can reach. Each learns when it dies, by `perf_counter_ns`.

    `nodes` has the sequence numbers of the autograd nodes that those tensors hold.
    """

    def __init__(self) -> None:
        gc.collect()  # what only a cycle holds is no growth
        tensors, roles = _tensors_with_roles()
        found: dict[tuple[str, int], MemoryBlock] = {}
        self._watchers: list[object] = []
        for tensor, storage in allocations.with_storages(tensors):
            if (key := (str(storage.device), storage.data_ptr())) not in found:
                found[key] = MemoryBlock(*key, storage.nbytes())
                self._watchers.append(weakref.ref(storage, partial(_died, found[key])))
            block = found[key]
            block.show(*allocations.shape_and_dtype(tensor))
            block.role, block.module = roles.get(id(tensor), (block.role, block.module))
        self.blocks = list(found.values())
        self.nodes = allocations.nodes_held_by(tensors)

    def close(self) -> None:
        self._watchers.clear()


def _died(block: MemoryBlock, _: object) -> None:
    block.died_ns = time.perf_counter_ns()


def _tensors_with_roles() -> tuple[list[torch.Tensor], dict[int, tuple[str, str | None]]]:
    """A gradient has no Python object until it is asked for, so the list comes after the roles."""
    modules = {key: path.rpartition(".")[0] for key, path in parameter_names().items()}
    parameters = [each for model in living_models() for each in model.parameters()]
    known = [(each, "parameters", each) for model in living_models() for each in model.buffers()]
    for optimizer in alive(torch.optim.Optimizer):
        for parameter in (p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]):
            parameters.append(parameter)
            state = nests.tensors(optimizer.state.get(parameter))
            known += [(each, "optimizer_state", parameter) for each in state]
    known += [(each, "parameters", each) for each in parameters]
    known += [(each.grad, "gradients", each) for each in parameters if each.is_leaf and each.grad is not None]
    roles = {id(allocations.local_part(each)): (role, modules.get(id(owner))) for each, role, owner in known}
    return alive(torch.Tensor), roles
