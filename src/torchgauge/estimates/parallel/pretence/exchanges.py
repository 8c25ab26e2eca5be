"""What a collective does in a capture: it is logged, and answered as if every rank held the same values."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torchgauge._torch import distributed
from torchgauge._torch.fakes import Operator
from torchgauge.estimates.capture.calls import facts_of, in_order, spec_of, tensors_in
from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.reads import CannotCapture, user_line
from torchgauge.estimates.capture.storages import Values
from torchgauge.estimates.parallel.collectives import Collective
from torchgauge.estimates.parallel.pretence.streams import Marker
from torchgauge.estimates.parallel.schedule import WAIT
from torchgauge.estimates.parallel.uniformity import DIFFERENT_PROGRAMS
from torchgauge.records.oplog import MemoryRole

# By a word in the operator's name, first match first.
_OPERATIONS = {
    "allreduce": "all_reduce", "allgather": "all_gather", "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all", "broadcast": "broadcast", "reduce": "reduce", "gather": "gather",
    "scatter": "scatter", "barrier": "all_reduce",
}  # fmt: skip
# Of what FSDP's collectives read and write.
_FSDP_ROLES: dict[str, tuple[MemoryRole | None, MemoryRole]] = {
    "all_gather": (None, "gathered_parameters"),
    "reduce_scatter": ("buckets", "gradients"),
}
_Tensors = Sequence[torch.Tensor]


class Exchanges:
    def __init__(self, marker: Marker, operators: Operators, per_node: int) -> None:
        self._marker, self._ledger, self._operators = marker, marker.ledger, operators
        self._per_node = per_node
        self._marks: dict[tuple[int, int], int] = {}
        self._groups: dict[str, tuple[int, int, int]] = {}

    def guests(self) -> dict[str, Callable[..., Any]]:
        return {"c10d": self._collective} | dict.fromkeys(distributed.BUILT_OF_OTHERS, self._open_up)

    def wait(self, results: _Tensors) -> None:
        """The current stream waits for the collective that gives these."""
        if results and (mark := self._marks.pop(_address(results[0]), 0)):
            self._marker.log(WAIT, mark)

    def _open_up(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        with self._operators:
            return distributed.own_kernel(operator)(*args, **kwargs)

    def _collective(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        facts = facts_of(operator)
        if (operation := next((to for word, to in _OPERATIONS.items() if word in facts.name), None)) is None:
            refuse(f"point-to-point send or recv ({facts.name}), as a pipeline does")
        named = dict(zip(dict(facts.defaults), in_order(facts, args, kwargs), strict=True))
        # The results come first, and then the inputs, unless they are the same.
        buffers = list(named.values())[: list(named).index("process_group")]
        writes, reads = tensors_in(buffers[0]), tensors_in(buffers[-1])
        name, ranks, nodes, local = self._group(named["process_group"])
        summed = "reduce_op" in named and distributed.is_sum(named["reduce_op"])
        self._answer(reads, writes, ranks if summed else 1)
        if ranks > 1 and (reads or writes):
            size = max(sum(spec_of(each).nbytes for each in side) for side in (reads, writes))
            blocks = "barrier" in facts.name or not any(map(self._ledger.on_gpu, [*reads, *writes]))
            specs = tuple(map(spec_of, reads)), tuple(map(spec_of, writes))
            call = Collective(operation, size, ranks, nodes, local, name).call(*specs, blocks)
            mark = self._marker.log(call, next(self._marker.numbers), reads, writes)
            self._marks[_address((writes or reads)[0])] = mark
        self._name_buffers(operation, reads, writes)
        return distributed.finished(operator, buffers[0], writes or reads)

    def _group(self, boxed: Any) -> tuple[str, int, int, int]:
        """Its name, its size, its nodes, and its ranks in this node."""
        group = distributed.unboxed(boxed)
        if (name := group.group_name) not in self._groups:
            nodes = [rank // self._per_node for rank in torch.distributed.get_process_group_ranks(group)]
            here = torch.distributed.get_rank() // self._per_node
            self._groups[name] = len(nodes), len(set(nodes)), nodes.count(here)
        return name, *self._groups[name]

    def _answer(self, reads: _Tensors, writes: _Tensors, factor: int) -> None:
        sources, targets = ([self._ledger.note(each) for each in side] for side in (reads, writes))
        values = max((note.values for note in sources), default=Values.ABSENT)
        if values is Values.ABSENT or not all(note.writable for note in targets):
            for note in targets:
                note.values = Values.ABSENT
            return
        for at, (target, note) in enumerate(zip(writes, targets, strict=True)):
            source = reads[at % len(reads)].detach().flatten()
            if source.numel() and (factor > 1 or target is not reads[at % len(reads)]):
                filled = source.repeat(-(-target.numel() // source.numel()))[: target.numel()]
                target.data.copy_((filled * factor if factor > 1 else filled).view(target.shape))
            note.values = max(note.values, values)

    def _name_buffers(self, operation: str, reads: _Tensors, writes: _Tensors) -> None:
        if operation in _FSDP_ROLES and distributed.called_by_fsdp():
            for tensors, role in zip((reads, writes), _FSDP_ROLES[operation], strict=True):
                for note in self._ledger.notes(tensors) if role else ():
                    note.fixed_role = role


def _address(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise CannotCapture(f"{user_line()[0]} uses {what}. {DIFFERENT_PROGRAMS}")
