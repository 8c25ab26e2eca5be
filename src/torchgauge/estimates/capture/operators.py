"""The dispatch mode that stands in for every kernel, and logs the calls."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from torchgauge._torch import sparse
from torchgauge._torch.fakes import Operator, TorchDispatchMode, unwatched
from torchgauge._torch.overrides import running_node
from torchgauge.estimates.capture.accesses import Accesses, accesses
from torchgauge.estimates.capture.calls import Facts, facts_of, in_order, spec_of, tensors_in, without_values
from torchgauge.estimates.capture.position import Position
from torchgauge.estimates.capture.reads import CannotCapture, Reads, user_line
from torchgauge.estimates.capture.storages import Ledger, Note
from torchgauge.estimates.capture.values import Evaluator
from torchgauge.records.oplog import Call, Event

_COPIES = ("aten::_to_copy", "aten::copy_")
_BACKENDS: Any = torch.backends
_TF32_SETTINGS = {
    f"aten::{name}": setting
    for setting, names in (
        (_BACKENDS.cuda.matmul, "mm addmm bmm baddbmm addbmm _addmm_activation"),
        (_BACKENDS.cudnn.conv, "convolution convolution_backward"),
        (_BACKENDS.cudnn.rnn, "_cudnn_rnn _cudnn_rnn_backward"),
    )
    for name in names.split()
}
_NOT_DENSE = (
    "aten::_nested_tensor_from",
    "aten::_sparse",
    "aten::_to_sparse",
    "aten::quantize_per",
    "quantized::",
)
_INDEXERS = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_SCATTERS = ("aten::index_put", "aten::index_add", "aten::scatter", "aten::scatter_add")
# The host reads their solver's status.
_CHECKERS = ("aten::_linalg_check_errors", "aten::_linalg_svd", "aten::_linalg_eigh", "aten::linalg_eig")
_SMALLEST_TRACKED_READ = 16384


class Operators(TorchDispatchMode):
    """Runs and logs each operator.

    Attributes:
        routes: Definitions of operators in terms of others, which the log then shows. One may decline a
            call with `NotImplemented`.
        details: By operator, what completes a call from its real arguments.
        guests: By namespace, functions that take over its operators.
        observers: Each is told of every event, with the tensors in the order of its operands.
        wrapped: How many operators have been left to a tensor subclass.
    """

    supports_higher_order_operators = True  # in order to refuse them in plain words

    def __init__(self, ledger: Ledger, reads: Reads) -> None:
        super().__init__()
        self.routes: Mapping[Operator, Callable[..., Any]] = {}
        self.details: Mapping[str, Callable[[Call, Sequence[Any]], Call]] = {}
        self.guests: dict[str, Callable[..., Any]] = {}
        self.observers: list[Callable[[Event, Call, list[torch.Tensor]], None]] = []
        self.wrapped = 0
        self.position: Position | None = None
        self.calls: dict[Call, int] = {}
        self.events: list[Event] = []
        self.mixed_at: str | None = None  # the first line that multiplies a GPU tensor with a CPU one
        self._ledger, self._evaluator, self._touched = ledger, Evaluator(ledger, reads), 0
        self._accesses: dict[int, Accesses] = {}
        self._zeros: set[int] = set()  # the calls that make zeros as a derivative does

    def begin_step(self) -> None:
        self.calls, self.events, self._accesses, self._zeros = {}, [], {}, set()
        self._ledger.begin_step()

    @contextlib.contextmanager
    def unlogged(self) -> Iterator[None]:
        position, self.position = self.position, None
        try:
            yield
        finally:
            self.position = position

    def mark(
        self, call: Call, reads: Sequence[torch.Tensor] = (), writes: Sequence[torch.Tensor] = ()
    ) -> Event | None:
        """Log what is no operator, such as a collective or a wait. Outside a step this does nothing."""
        if self.position is None:
            return None
        with unwatched():
            event = self.position.event(self.calls.setdefault(call, len(self.calls)), False)
            event.reads, event.writes = (
                tuple(self._ledger.note(each).number for each in side) for side in (reads, writes)
            )
            event.operands = event.reads + event.writes
            self._append(event, call, [*reads, *writes])
        return event

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            self.wrapped += 1
            return NotImplemented  # The subclass unwraps itself, and its inner operators come back here.
        if not isinstance(func, Operator):
            raise CannotCapture(
                f"{user_line()[0]} uses {func.name()}, which needs a compiler, and an estimate has none; "
                "estimate an eager equivalent, or measure this step with `bench`"
            )
        facts, kwargs = facts_of(func), kwargs or {}
        with unwatched():
            if guest := self.guests.get(func.namespace):
                return guest(func, args, kwargs)
            if route := self.routes.get(func) or facts.composite:
                with self:
                    if (result := route(*args, **kwargs)) is not NotImplemented:
                        return result
            if facts.name.startswith(("c10d::", "_c10d_functional::")):
                raise CannotCapture(
                    f"{user_line()[0]} communicates with other processes ({facts.name}), and an estimate "
                    "covers one device; give --ranks N to estimate one rank of N"
                )
            if facts.name.startswith(("profiler::", "prim::")):
                return func(*args, **kwargs)
            if facts.name in _SCATTERS and not facts.outs and self._is_blank_gradient(args[0]):
                func = getattr(
                    getattr(torch.ops.aten, f"{func.overloadpacket.__name__}_"), facts.overload or "default"
                )
            return self._run(func, facts_of(func), args, kwargs)

    def _is_blank_gradient(self, tensor: torch.Tensor) -> bool:
        """Derivatives scatter into fresh zeros in place, except under a dispatch mode such as this."""
        if self.position is None or not self.events or running_node() is None:
            return False
        last = self.events[-1]
        return last.call in self._zeros and self._ledger.note(tensor).number in last.writes

    def _run(self, func: Operator, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        ledger = self._ledger
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        ordered = in_order(facts, args, kwargs)
        tensors = tensors_in(ordered)
        device = kwargs.get("device") or (tensors[0].device if tensors else None)
        if device is not None and device.type == "meta":
            return func(*args, **kwargs)
        if facts.name == "aten::_sparse_coo_tensor_with_dims_and_tensors" or any(
            each.is_sparse for each in tensors
        ):
            if facts.name in sparse.WITHOUT_WORK:
                return func(*args, **kwargs)
            with self:
                if (result := sparse.on_sparse_rows(func, tensors, args, kwargs)) is not NotImplemented:
                    return result
        if any(each.layout != torch.strided or each.is_nested or each.is_quantized for each in tensors) or (
            kwargs.get("layout") not in (None, torch.strided) or facts.name.startswith(_NOT_DENSE)
        ):
            raise CannotCapture(
                f"{user_line()[0]} uses sparse, quantized or strided nested tensors ({facts.name}), which an "
                "estimate cannot follow; measure this step with `bench`"
            )
        notes = [ledger.note(tensor, ledger.ambient) for tensor in tensors if not tensor.is_meta]
        from_gpu = any(note.on_gpu for note in notes)
        on_gpu = ledger.requested if ledger.requested is not None else from_gpu if notes else ledger.ambient
        specs = without_values(ordered)
        result, waits = self._evaluator.run(func, args, kwargs, specs, notes, on_gpu)
        if self.position is not None:
            outputs = tensors_in(result)
            made = [ledger.note(tensor, on_gpu) for tensor in outputs]
            place = self._place(facts, notes, made)
            if place == "transfer":
                waits = not ordered[2 if facts.name == "aten::copy_" else 5]
            elif from_gpu and not waits:
                waits = self._waits_unseen(facts.name, ordered)
            setting = _TF32_SETTINGS.get(facts.name) if ledger.gpu else None
            if setting and from_gpu and not self.mixed_at and not all(note.on_gpu for note in notes):
                self.mixed_at = user_line()[0]
            call = Call(
                facts.name, specs, tuple(map(spec_of, outputs)), facts.overload, facts.tag,
                bool(setting and setting.fp32_precision == "tf32"), place, waits and place != "host",
            )  # fmt: skip
            if complete := self.details.get(facts.name):
                call = complete(call, ordered)
            event = self._event(self.position, call, facts, tensors, notes, made)
            self._append(event, call, tensors + outputs)
        return result

    def _waits_unseen(self, name: str, ordered: list[Any]) -> bool:
        """Whether CUDA's version of the operator waits for the device, where a CPU's shows nothing."""
        if name == "aten::lift_fresh":  # a Python list, as in `x[[1, 2]]`
            return ordered[0].dim() > 0
        if name not in _INDEXERS:
            return name in _CHECKERS
        # Indices on the host are uploaded, and a mask is counted unless one number fills it.
        indices = tensors_in(ordered[1])
        fills = len(ordered) > 2 and len(indices) == ordered[2].numel() == 1 and not ordered[3]
        return any(
            (each.dim() and not self._ledger.on_gpu(each)) or (each.dtype == torch.bool and not fills)
            for each in indices
        )

    def _place(
        self, facts: Facts, notes: list[Note], made: list[Note]
    ) -> Literal["device", "host", "transfer"]:
        sides = {note.on_gpu for note in notes + made}
        if facts.name in _COPIES and len(sides) == 2:
            return "transfer"
        return "host" if self._ledger.gpu and True not in sides else "device"

    def _event(
        self, position: Position, call: Call, facts: Facts, tensors: list[torch.Tensor], notes: list[Note],
        made: list[Note],
    ) -> Event:  # fmt: skip
        for tensor, note in zip(tensors, notes, strict=False):
            if isinstance(tensor, torch.nn.Parameter):
                note.role = "parameters"
            if tensor.requires_grad and tensor.is_leaf:
                position.leaves[id(tensor)] = tensor
        updates = bool(facts.mutated and notes) and notes[0].role in ("parameters", "gradients")
        event = position.event(self.calls.setdefault(call, len(self.calls)), updates)
        if facts.tag != "view":
            sizes = [] if facts.shapes_only else [spec.nbytes for spec in call.inputs]
            event.ages = self._touch(sizes, notes)
            self._touch([spec.nbytes for spec in call.outputs or ()], made)
        if self._ledger.of_step is not None:
            if event.call not in self._accesses:
                self._accesses[event.call] = accesses(facts, call)
                self._zeros |= {event.call} if facts.name in ("aten::new_zeros", "aten::zeros") else set()
            _connect(event, self._accesses[event.call], tensors, notes, made)
        return event

    def _append(self, event: Event, call: Call, tensors: list[torch.Tensor]) -> None:
        self.events.append(event)
        self._ledger.clock += 1
        for observe in self.observers:
            observe(event, call, tensors)

    def _touch(self, sizes: list[int], notes: list[Note]) -> tuple[tuple[int, int], ...]:
        pairs = list(zip(sizes, notes, strict=False))
        ages = tuple(
            (size, self._touched - note.last_touch) for size, note in pairs if size >= _SMALLEST_TRACKED_READ
        )
        for size, note in pairs:
            self._touched += size
            note.last_touch = self._touched
        return ages


def _connect(
    event: Event, uses: Accesses, tensors: list[torch.Tensor], notes: list[Note], made: list[Note]
) -> None:
    numbers = (note.number for note in notes)
    operands = [None if each.is_meta else next(numbers) for each in tensors] + [note.number for note in made]
    event.operands, event.grad_enabled = tuple(operands), torch.is_grad_enabled()
    event.reads, event.writes = (
        tuple({number: None for at in places if (number := operands[at]) is not None}) for places in uses
    )
