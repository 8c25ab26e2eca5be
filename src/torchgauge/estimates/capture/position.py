"""Which module and which phase of the step each operator belongs to."""

import bisect
import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchgauge._torch.overrides import next_node_number, running_node
from torchgauge.estimates.capture.calls import tensors_in
from torchgauge.estimates.capture.reads import CannotCapture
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
    """Follows one step through module hooks.

    An operator of the backward pass belongs to the module call that made its autograd node, found by the
    node's sequence number. Backward hooks would do, but they add nodes and forbid in-place operators.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.backward_starts: list[int] = []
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

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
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
        self._floors.append(len(self._stack))
        try:
            yield
        finally:
            self._floors.pop()
            self._ledger.assign((leaf.grad for leaf in self.leaves.values()), "gradients")

    def event(self, call: int, updates_weights: bool) -> Event:
        """The event of an operator that has just been dispatched."""
        fresh = self._floors and self._follow_node()
        visit = self._current()
        nodes = self._claim_nodes(visit) + bool(fresh)
        phase: Phase = "forward"
        if self._floors:
            phase = "backward"
        elif visit is None and (updates_weights or not torch.is_grad_enabled()):
            # Clipping, unscaling and hand-written updates count as the optimizer too.
            phase = "optimizer" if self._optimizing or self.backward_starts else phase
        entered, self._entered = self._entered, 0
        return Event(call, visit.name if visit else "", phase, entered, nodes)

    def order(self) -> ModuleOrder:
        visits = self._backward_visits
        self._order.backward_pre = [each.name for each in sorted(visits, key=lambda v: (v.first, v.depth))]
        self._order.backward_post = [each.name for each in sorted(visits, key=lambda v: (v.last, -v.depth))]
        return self._order

    def _current(self) -> _Visit | None:
        if self._floors and len(self._stack) == self._floors[-1]:
            return self._node_owner
        return self._stack[-1][1] if self._stack else None

    def _claim_nodes(self, visit: _Visit | None) -> int:
        """Give `visit` the autograd nodes made since the last claim."""
        count = next_node_number() - self._bounds[-1]
        if count > 0:
            self._bounds.append(self._bounds[-1] + count)
            self._owners.append(visit)
        return count

    def _follow_node(self) -> bool:
        """Move to the running autograd node, and say whether it is a new one."""
        if (running := running_node()) is None:
            return False
        number, leaf = running
        if leaf is not None:
            # A gradient is accumulated straight after the last node that adds to it.
            self.leaves[id(leaf)] = leaf
            return True
        fresh, self._node = number != self._node, number
        at = bisect.bisect_right(self._bounds, number)
        visit = self._node_owner = self._owners[at] if at < len(self._owners) else None
        while visit is not None:
            if visit.first is None:
                visit.first = self._ledger.clock
                self._backward_visits.append(visit)
            visit.last, visit = self._ledger.clock, visit.parent
        return fresh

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
            self._ledger.assign(module.parameters(), "parameters")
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
        for state in optimizer.state.values():
            held = list(state.values()) if isinstance(state, dict) else state
            self._ledger.assign(tensors_in(held), "optimizer_state")
