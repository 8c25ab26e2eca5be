"""A capture runs compiled code eagerly, and notes which graph the compiler would put each operator in."""

import bisect
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace

from torchgauge._torch import compile_rules, nests
from torchgauge._torch.fakes import unwatched
from torchgauge._torch.living import alive
from torchgauge._torch.overrides import next_node_number, no_script_fusion, on_gradients, running_node
from torchgauge._torch.profiler import is_initialised
from torchgauge.estimates.capture import breaks
from torchgauge.estimates.capture.calls import spec_of
from torchgauge.estimates.capture.reads import user_line
from torchgauge.estimates.capture.storages import Ledger, has_storage
from torchgauge.estimates.compiled.doubts import CompilerDoubts
from torchgauge.estimates.compiled.marks import GraphMark, GraphMarks, TracedGraph
from torchgauge.estimates.compiled.rewriting import compiled_log
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, Event, OpLog

_VALUE_READS = ("aten::_local_scalar_dense", "aten::equal", "aten::allclose")
_RUN_AS_WRITTEN = ("eager", "aot_eager")


@dataclass(eq=False)
class _Compiled:
    """One use of `torch.compile`. `shapes` has those of each call that differed."""

    mode: str
    replayed: bool
    whole: bool
    dynamic: bool | None
    sites: breaks.BreakSites = field(default_factory=breaks.BreakSites)
    shapes: set[frozenset[tuple[int, ...]]] = field(default_factory=set)


@dataclass
class _CompiledCall:
    """A call of compiled code.

    Attributes:
        node: The autograd node that made the call, if one did.
        shapes: Those of its arguments, and of its attention, which shows a cache that grows.
    """

    compiled: _Compiled
    frame: FrameType
    node: int | None
    autocast: str | None
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    graph: TracedGraph | None = None
    stretch: tuple[int, ...] | None = None


class Compilers:
    """Stands in for `torch.compile`, and rewrites the log of a step that used it."""

    def __init__(self, device: Device, ledger: Ledger) -> None:
        self._device, self._ledger = device, ledger
        self._marks, self._doubts = GraphMarks(), CompilerDoubts()
        self._running: list[_CompiledCall] = []
        # The autograd nodes numbered below each bound, and from the one before, belong to that graph.
        self._bounds: list[int] = []
        self._owners: list[TracedGraph | None] = []

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        signature, script = inspect.signature(torch.compile), torch.jit.ScriptFunction

        def compile(model: Any = None, **options: Any) -> Any:
            signature.bind(model, **options)
            return functools.partial(compile, **options) if model is None else self._compile(model, **options)

        def noting(call: Callable[..., Any]) -> Callable[..., Any]:
            def noted(*args: Any, **kwargs: Any) -> Any:
                self._doubts.unfollowed.add("TorchScript")
                return call(*args, **kwargs)

            return noted

        with (
            mock.patch.object(torch, "compile", compile),
            mock.patch.object(torch.compiler, "is_compiling", self._answer),
            mock.patch.object(torch.compiler, "is_dynamo_compiling", self._answer),
            mock.patch.object(script, "__call__", noting(script.__call__)),
            mock.patch.object(torch.ScriptMethod, "__call__", noting(torch.ScriptMethod.__call__)),
            no_script_fusion(),
            on_gradients(lambda gradients: None if self._running else self._note_returned(gradients)),
            compile_rules.dynamo_left_out(lambda: self._doubts.unfollowed.add("Dynamo, called directly")),
        ):
            yield

    def begin_step(self) -> None:
        self._marks = GraphMarks()

    def is_compiling(self) -> bool:
        """Whether the running code would be traced. Recomputation in a compiled backward pass is."""
        if running := self._innermost():
            return breaks.untraced(breaks.trail_from(running.frame)[0]) is None
        return self._backward_graph() is not None

    def see(self, event: Event, call: Call, tensors: list[torch.Tensor]) -> None:
        """Mark the event that has just been logged."""
        if not self._bounds:
            return
        running = self._innermost()
        graph = self._forward_graph(running, call) if running else self._backward_graph()
        if self._running and not running and breaks.untraced(self._trail()) is None:
            self._break(self._running[-1], "the backward pass", self._trail())
        self._claim_nodes(graph)
        if graph is not None:
            offsets = tuple(int(each.storage_offset()) for each in tensors)
            self._marks.events[self._ledger.clock - 1] = GraphMark(graph, running is None, offsets)
            if graph.replayed:
                self._note_static(filter(compile_rules.has_static_address, tensors))

    def rewrite(self, log: OpLog) -> OpLog:
        """The log as the compiled step would run, with findings on what could not be followed."""
        if any(mark.graph.replayed for mark in self._marks.events.values()):
            for module in filter(is_initialised, alive(torch.nn.Module)):
                self._note_static([*module.parameters(recurse=False), *module.buffers(recurse=False)])
        if self._marks.events:
            try:
                log = compiled_log(log, self._marks, self._device, self._doubts)
            except Exception as error:  # The eager log is still worth having, with a warning.
                self._doubts.graphs = 0
                self._doubts.unfollowed.add(f"torch.compile, which we could not follow: {error!r}")
        return replace(log, findings=log.findings + list(self._doubts.findings(self._device)))

    def _compile(
        self, model: Any, backend: Any = "inductor", mode: str | None = None, options: Any = None,
        fullgraph: bool = False, dynamic: bool | None = None, disable: bool = False, **_: Any,
    ) -> Any:  # fmt: skip
        if disable:
            return model
        if mode not in (None, "default", *compile_rules.modes()):
            raise RuntimeError(f"torch.compile has no mode {mode!r}")
        settings = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        replayed = mode in ("reduce-overhead", "max-autotune") or settings.pop("triton.cudagraphs", False)
        compiled = _Compiled(mode or "default", bool(replayed) and self._ledger.gpu, fullgraph, dynamic)
        unheeded = [f"the option {name}" for name in settings]
        unheeded += [f"the tuned kernels of {mode}"] * ("max-autotune" in compiled.mode)

        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def run(*args: Any, **kwargs: Any) -> Any:
                if compile_rules.is_switched_off() or self.is_compiling():
                    return function(*args, **kwargs)
                # Only now, since libraries decorate functions that a given model never calls.
                if backend in ("inductor", None):
                    self._doubts.unheeded.update(unheeded)
                    return self._call(compiled, function, args, kwargs)
                if (name := getattr(backend, "__name__", backend)) not in _RUN_AS_WRITTEN:
                    self._doubts.unfollowed.add(f"the backend {name}")
                return function(*args, **kwargs)

            return run

        if isinstance(model, torch.nn.Module):
            return compile_rules.posing_as_compiled(model, wrap)
        return wrap(model)

    def _call(self, compiled: _Compiled, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        kind, caching = "cuda" if self._ledger.gpu else "cpu", torch.is_autocast_cache_enabled()
        lower = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        self._claim_nodes(None)
        running = _CompiledCall(
            compiled, sys._getframe(), _node(), lower if torch.is_autocast_enabled(kind) else None
        )
        with unwatched():
            running.shapes.update(
                tuple(each.shape) for each in nests.tensors((args, kwargs)) if not each.is_nested
            )
        self._running.append(running)
        try:
            # The compiler casts a weight anew in each graph, and frees the copy after its last use.
            torch.set_autocast_cache_enabled(False)
            with breaks.noting_side_effects(self._side_effect):
                result = function(*args, **kwargs)
            self._note_returned(result)
            if running.graph is not None:
                self._note_results(running.graph, nests.tensors(result))
            self._note_limits(running)
            return result
        finally:
            torch.set_autocast_cache_enabled(caching)
            self._claim_nodes(running.graph)
            self._running.pop()
            del running  # It holds this frame, and so the arguments.

    def _note_limits(self, running: _CompiledCall) -> None:
        compiled = running.compiled
        compiled.shapes.add(frozenset(running.shapes))
        if compiled.dynamic or len(compiled.shapes) > 1:
            self._doubts.changing_shapes = True
        if compile_rules.has_memory_budget():
            self._doubts.unheeded.add("activation_memory_budget")

    def _innermost(self) -> _CompiledCall | None:
        """The compiled call that is running, unless it has since started a backward pass."""
        if self._running and (self._running[-1].node == _node() or compile_rules.traces_gradients()):
            return self._running[-1]
        return None

    def _trail(self) -> breaks.Trail:
        return breaks.trail_from(self._running[-1].frame)[0]

    def _forward_graph(self, running: _CompiledCall, call: Call) -> TracedGraph | None:
        trail, compiled = self._trail(), running.compiled
        if outside := breaks.untraced(trail):
            self._break(running, outside[1], trail[: outside[0]])
            return None
        reads_values = call.name in _VALUE_READS or _is_sized_by_values(call)
        # An optimizer reads its count of steps, which the compiler moves to the device.
        counts_steps = call.name in _VALUE_READS and breaks.in_torch(trail) and not call.waits
        if reads_values and not (counts_steps or compiled.whole or compile_rules.traces_scalars()):
            self._break(running, "a use of a tensor's values in Python", trail)
            return None
        if "attention" in call.name:
            running.shapes.update(spec.shape for spec in call.inputs)
        stretch = compiled.sites.stretch(trail)
        if stretch is None:
            running.graph = None
        elif running.graph is None or stretch != running.stretch:
            running.graph = TracedGraph(compiled.replayed, running.autocast)
        running.stretch = stretch
        return running.graph

    def _backward_graph(self) -> TracedGraph | None:
        if (number := _node()) is None or (at := bisect.bisect_right(self._bounds, number)) == len(
            self._owners
        ):
            return None
        graph = self._owners[at]
        return None if graph is None or breaks.is_hook(breaks.trail_from_engine()) else graph

    def _claim_nodes(self, graph: TracedGraph | None) -> None:
        """Give `graph` the autograd nodes made since the last claim."""
        if self._owners and self._owners[-1] is graph:
            self._bounds[-1] = next_node_number()
        else:
            self._bounds.append(next_node_number())
            self._owners.append(graph)

    def _break(self, running: _CompiledCall, reason: str, trail: breaks.Trail) -> None:
        running.graph = None
        running.compiled.sites.add(trail)
        if reason != breaks.DISTRIBUTED_HOOK:  # Those are meant to run between graphs.
            place = breaks.place_of(trail) or user_line()[0]
            self._doubts.breaks.setdefault((reason, place), running.compiled.whole)

    def _side_effect(self, reason: str) -> None:
        if running := self._innermost():
            trail, handled = breaks.trail_from(running.frame)
            if not handled and breaks.is_traced_call(trail, reason):
                self._break(running, reason, trail)

    def _answer(self) -> bool:
        """`torch.compiler.is_compiling()`. Libraries then take other paths, but torch's need a tracer."""
        return bool(self._bounds) and not breaks.torch_asks(sys._getframe(1)) and self.is_compiling()

    def _note_returned(self, result: Any) -> None:
        if self._marks.events:
            with unwatched():
                self._marks.returned.update(note.number for note in self._ledger.notes(nests.tensors(result)))

    def _note_results(self, graph: TracedGraph, results: list[torch.Tensor]) -> None:
        with unwatched():
            for tensor in filter(has_storage, results):
                storage = self._ledger.note(tensor).number
                graph.results[storage] = spec_of(tensor)
                if tensor.grad_fn is not None:
                    graph.differentiable.add(storage)

    def _note_static(self, tensors: Any) -> None:
        self._marks.static.update(self._ledger.note(each).number for each in tensors if has_storage(each))


def _is_sized_by_values(call: Call) -> bool:
    """Eager code also waits to upload indices, to count a mask that it writes through, and for errors."""
    if not call.waits or call.place != "device" or call.tag == "view" or "linalg" in call.name:
        return False
    if "index" not in call.name:
        return True
    return call.name == "aten::index" and any(each.dtype == "bool" for each in call.inputs[1:])


def _node() -> int | None:
    node = running_node()
    return node and node[0]
