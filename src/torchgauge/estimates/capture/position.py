"""Which module and which phase of the step each operator belongs to."""

import bisect
import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchgauge._torch.living import alive
from torchgauge._torch.overrides import next_node_number, running_node
from torchgauge.estimates.capture.calls import tensors_in
from torchgauge.estimates.capture.reads import CannotCapture, user_line
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.operators.naming import CallSite, ModuleNames, living_models
from torchgauge.records.oplog import Event, ModuleOrder, Phase


@dataclass(eq=False)
class _Visit:
    """One call of a module. `first` and `last` are the events between which its backward nodes ran."""

    name: str
    parent: "_Visit | None"
    depth: int
    first: int | None = None
    last: int = 0


class Position:
    """Follows calls of a step through module hooks.

    An operator of the backward pass belongs to the module call that made its autograd node, found by the
    node's sequence number. Backward hooks would do, but they add nodes and forbid in-place operators.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.backward_starts: list[int] = []
        self.stepped: set[int] = set()  # the optimizers that have stepped in this call
        self.names = ModuleNames(owners=living_models())
        self.leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._ledger, self._order = ledger, ModuleOrder()
        # The running calls. One without a name repeats the site and the visit of its caller.
        self._stack: list[tuple[CallSite | None, _Visit | None, bool]] = []
        self._thread = threading.get_ident()
        self._floors: list[int] = []  # the stack's height when each running backward pass began
        self._optimizing = self._entered = 0
        self._outermost: set[CallSite] = set()
        self._bounds, self._owners = [next_node_number()], list[_Visit | None]([None])
        self._node: int | None = None
        self._node_owner: _Visit | None = None
        self._backward_visits: list[_Visit] = []
        self._lines = [""]  # like `_owners`, the line that made each run of nodes
        self._line = self._node_line = ""
        self._new_node = self._after_backward = False

    def begin_log(self) -> None:
        self.backward_starts = []

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow one call."""
        self.stepped, self._order, self._backward_visits = set(), ModuleOrder(), []
        self._bounds, self._owners, self._lines = [next_node_number()], [None], [""]
        self._entered, self._after_backward = 0, False
        with (
            mock.patch.object(self._ledger, "locate", self._locate),
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            register_optimizer_step_pre_hook(self._enter_optimizer),
            register_optimizer_step_post_hook(self._leave_optimizer),
        ):
            yield

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        self._claim_nodes(self._current())
        self.backward_starts.append(self._ledger.clock)
        self._after_backward = True
        self._floors.append(len(self._stack))
        try:
            yield
        finally:
            self._floors.pop()
            for leaf in list(self.leaves.values()):
                self._ledger.assign([leaf.grad], "gradients", self._owner_of(leaf))

    def optimizers(self) -> set[int]:
        """Those that could train what has run. Each goes by its first parameter, as its wrappers do."""
        found = map(_parameters, alive(torch.optim.Optimizer) if self.backward_starts else ())
        return {each[0] for each in found if any(key in self.leaves for key in each)}

    def skip(self) -> None:
        """Forget the host's work since the last event, as that was not logged."""
        self._entered, self._line = 0, ""

    def event(self, call: int, updates_weights: bool) -> Event:
        """The event of an operator that has just been dispatched."""
        if self._floors:
            self._follow_node()
        visit, line = self._current(), self._line
        if not line and next_node_number() > self._bounds[-1]:
            line = self._running_line()
        nodes = self._claim_nodes(visit, line) + self._new_node
        self._line, self._new_node = "", False
        phase: Phase = "forward"
        if self._floors:
            phase = "backward"
        elif visit is None and (updates_weights or not torch.is_grad_enabled()):
            # Clipping, unscaling and hand-written updates count as the optimizer too.
            phase = "optimizer" if self._optimizing or self._after_backward else phase
        entered, self._entered = self._entered, 0
        name = visit.name if visit else ""
        return Event(call, name, phase, entered, nodes, line=line, stream=self._ledger.stream)

    def order(self) -> ModuleOrder:
        """That of the latest call."""
        visits = self._backward_visits
        self._order.backward_pre = [each.name for each in sorted(visits, key=lambda v: (v.first, v.depth))]
        self._order.backward_post = [each.name for each in sorted(visits, key=lambda v: (v.last, -v.depth))]
        return self._order

    def _locate(self) -> tuple[str, str]:
        if self._floors:
            self._follow_node()
        visit, self._line = self._current(), self._running_line()
        return visit.name if visit else "", self._line

    def _running_line(self) -> str:
        """All of a backward pass runs at one line, so a node goes by the line that made it."""
        in_node = self._floors and len(self._stack) == self._floors[-1] and not torch.is_grad_enabled()
        return self._node_line if in_node and self._node_line else user_line()[0]

    def _owner_of(self, parameter: object) -> str:
        return next((note.module for note in self._ledger.notes([parameter])), "")

    def _current(self) -> _Visit | None:
        if self._floors and len(self._stack) == self._floors[-1]:
            return self._node_owner
        return self._stack[-1][1] if self._stack else None

    def _claim_nodes(self, visit: _Visit | None, line: str = "") -> int:
        """Give `visit` the autograd nodes made since the last claim."""
        count = next_node_number() - self._bounds[-1]
        if count > 0:
            self._bounds.append(self._bounds[-1] + count)
            self._owners.append(visit)
            self._lines.append(line)
        return count

    def _follow_node(self) -> None:
        """Move to the running autograd node."""
        if (running := running_node()) is None:
            return
        number, leaf = running
        if leaf is not None:
            # A gradient is accumulated straight after the last node that adds to it.
            self.leaves[id(leaf)], self._new_node = leaf, True
            return
        self._new_node, self._node = self._new_node or number != self._node, number
        at = bisect.bisect_right(self._bounds, number)
        visit = self._node_owner = self._owners[at] if at < len(self._owners) else None
        self._node_line = self._lines[at] if at < len(self._lines) else ""
        while visit is not None:
            if visit.first is None:
                visit.first = self._ledger.clock
                self._backward_visits.append(visit)
            visit.last, visit = self._ledger.clock, visit.parent

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() != self._thread:
            raise CannotCapture(
                f"{type(module).__name__} is called in another thread, and an estimate follows only one; "
                "call it from the step itself"
            )
        if self._floors:
            self._follow_node()
        parent = self._current()
        self._claim_nodes(parent)
        self._entered += 1
        caller = self._stack[-1][0] if len(self._stack) > (self._floors[-1] if self._floors else 0) else None
        site = self.names.site(module, caller)
        if parent is None and site not in self._outermost:
            self._outermost.add(site)
            for part in module.modules():
                name = site.name_of(part) or site.name
                self._ledger.assign(part.parameters(recurse=False), "parameters", name)
                self._ledger.assign(part.buffers(recurse=False), None, name)
        if not site.name:
            self._stack.append((caller, parent, False))
            return
        self._stack.append((site, _Visit(site.name, parent, parent.depth + 1 if parent else 0), True))
        if not self._floors:
            self._order.forward_pre.append(site.name)

    def _leave(self, *_: Any) -> None:
        if self._stack:
            _site, visit, named = self._stack.pop()
            self._claim_nodes(visit)
            if visit and named and not self._floors:
                self._order.forward_post.append(visit.name)

    def _enter_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizing += 1
        self._ledger.assign(
            (each for group in optimizer.param_groups for each in group["params"]), "parameters"
        )

    def _leave_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizing -= 1
        self.stepped.update(_parameters(optimizer)[:1])
        for parameter, state in optimizer.state.items():
            held = list(state.values()) if isinstance(state, dict) else state
            self._ledger.assign(tensors_in(held), "optimizer_state", self._owner_of(parameter))


def _parameters(optimizer: torch.optim.Optimizer) -> list[int]:
    return [id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
