"""The tensors that are alive at a step's peak of memory."""

from collections import Counter

from torchgauge.estimates.memory import Footprint
from torchgauge.estimates.workspaces import Workspace
from torchgauge.records.oplog import OpLog, TensorSpec
from torchgauge.records.rows import PeakTensor

_MOST_LISTED = 2000
_RESHAPES = ("aten::view", "aten::_unsafe_view")


def peak_tensors(memory: Footprint) -> list[PeakTensor]:
    """Largest first, and summing to the peak. Past a few thousand, the smallest are summed by role."""
    now = memory.peak_at
    alive = [
        at for at, each in enumerate(memory.allocations) if each.born <= now < each.died and memory.sizes[at]
    ]
    alive.sort(key=lambda at: -memory.sizes[at])
    rest: Counter[str] = Counter()
    for at in alive[_MOST_LISTED:]:
        rest[memory.allocations[at].role] += memory.sizes[at]
    listed = [described(memory, at) for at in alive[:_MOST_LISTED]]
    listed += [PeakTensor(size, role=role, made_by="smaller tensors") for role, size in rest.items()]
    return sorted(listed, key=lambda each: -each.bytes)


def described(memory: Footprint, at: int) -> PeakTensor:
    log, each = memory.log, memory.allocations[at]
    tensor = PeakTensor(memory.sizes[at], role=each.role, module=each.module or None, line=each.line or None)
    spec = each.spec
    if isinstance(each, Workspace):
        tensor.made_by = each.made_by
    elif 0 <= each.born < len(log.events) and at in (event := log.events[each.born]).operands:
        tensor.made_by = log.calls[event.call].name
        spec = _as_reshaped(log, at) or spec
    if spec is not None:
        tensor.shape, tensor.dtype = list(spec.shape), spec.dtype
    return tensor


def _as_reshaped(log: OpLog, at: int) -> TensorSpec | None:
    """A linear layer multiplies flat rows and at once gives them their shape, which is what users know."""
    storage = log.storages[at]
    for event in log.events[storage.born + 1 : storage.born + 2]:
        call = log.calls[event.call]
        if call.name in _RESHAPES and call.outputs and event.operands[:1] == (at,):
            wider = storage.spec and len(call.outputs[0].shape) > len(storage.spec.shape)
            if wider and event.module == storage.module and storage.role != "gradients":
                return call.outputs[0]
    return None
