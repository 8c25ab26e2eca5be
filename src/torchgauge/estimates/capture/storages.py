"""What is known about each storage: where it is, whether it holds values, and when it lives."""

import bisect
import enum
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchgauge._torch.fakes import is_wrapped, storage_key, unbacked_storage, unwatched
from torchgauge.estimates.capture.calls import spec_of
from torchgauge.estimates.capture.reads import user_line
from torchgauge.records.oplog import Allocation, MemoryRole, SetupAllocation, TensorSpec, item_bytes

_LARGEST_BACKED_BYTES = 4096


class Values(enum.IntEnum):
    """How far a storage's contents can be trusted. An operator's result is no better than its worst input."""

    EXACT = 0
    SAMPLED = 1  # one draw of random data
    ABSENT = 2


@dataclass(slots=True, eq=False)
class Note:
    nbytes: int
    values: Values
    on_gpu: bool
    writable: bool = True
    guess: bool = False  # the answer if code asks for the truth of absent values
    role: MemoryRole | None = None
    born: int = -1
    died: int | None = None
    last_touch: int = 0
    number: int = -1  # its place among the step's storages
    watcher: object = None
    fixed_role: MemoryRole | None = None  # comes before `role`
    spec: TensorSpec | None = None
    module: str = ""
    line: str = ""
    stream: int = 0


def _outside_step() -> tuple[str, str]:
    return "", user_line()[0]


@dataclass
class Ledger:
    """Every storage that a capture has seen and that is still alive.

    Attributes:
        gpu: Whether the target is a GPU. If not, nothing is ever on one.
        everywhere: The workload never asked for the GPU, so all its tensors are taken to be there.
        requested: Where the running torch function was told to put its result, if it was.
        ambient: Whether tensors that the running function makes for itself are on the GPU.
        clock: The number of events logged in this step.
        stream: The current CUDA stream.
        locate: Gives the module and the user's line that are running.
    """

    gpu: bool
    everywhere: bool = False
    requested: bool | None = None
    ambient: bool = True
    clock: int = 0
    real_bytes: int = 0
    live: dict[int, Note] = field(default_factory=dict)
    of_step: list[Note] | None = None
    stream: int = 0
    locate: Callable[[], tuple[str, str]] = _outside_step
    _of_setup: dict[Note, SetupAllocation] = field(default_factory=dict)
    _ticks: Iterator[int] | None = field(default_factory=itertools.count)  # None once the setup has ended

    def note(self, tensor: torch.Tensor, on_gpu: bool = False) -> Note:
        """The note of a tensor's storage. One that was made out of our sight holds real values."""
        with unwatched():  # A lazy module's parameter refuses to show its storage.
            note = self.live.get(storage_key(tensor.untyped_storage()))
            return note or self.enter(tensor, Values.EXACT, on_gpu)

    def enter(self, tensor: torch.Tensor, values: Values, on_gpu: bool, writable: bool = True) -> Note:
        storage = tensor.untyped_storage()
        key = storage_key(storage)
        if key in self.live:
            return self.live[key]
        # Scalars stay on the host unless asked for, as an optimizer's step counts do.
        on_gpu = on_gpu or (self.everywhere and self.requested is None and tensor.dim() > 0)
        note = Note(storage.nbytes(), values, self.gpu and on_gpu, writable)
        with unwatched():
            note.spec = spec_of(tensor)
        note.module, note.line = self.locate()
        return self._add(storage, note)

    def resize(self, storage: torch.UntypedStorage, nbytes: int) -> Note | None:
        """Count a storage as freed and made again at another size, as its `resize_` would."""
        if (old := self.live.get(storage_key(storage))) is None:
            return None
        self._free(storage_key(storage))
        return self._add(storage, replace(old, nbytes=nbytes, died=None))

    def _add(self, storage: torch.UntypedStorage, note: Note) -> Note:
        key = storage_key(storage)
        self.live[key], note.stream = note, self.stream
        note.watcher = weakref.ref(storage, lambda _: self._free(key))
        self.real_bytes += note.nbytes * note.writable
        if self._ticks:
            self._of_setup[note] = SetupAllocation(note.nbytes, next(self._ticks))
        if self.of_step is not None:
            note.born, note.number = self.clock, len(self.of_step)
            self.of_step.append(note)
        return note

    def fake(self, spec: TensorSpec, on_gpu: bool) -> torch.Tensor:
        """A new tensor without values. Call it only where no mode is watching."""
        span = 1 + sum((size - 1) * step for size, step in zip(spec.shape, spec.steps, strict=True))
        nbytes = span * item_bytes(spec.dtype) if spec.numel else 0
        small = nbytes <= _LARGEST_BACKED_BYTES
        storage = (
            torch.zeros(nbytes, dtype=torch.uint8).untyped_storage() if small else unbacked_storage(nbytes)
        )
        tensor = torch.empty(0, dtype=getattr(torch, spec.dtype)).set_(storage, 0, spec.shape, spec.steps)
        self.enter(tensor, Values.ABSENT, on_gpu, small)
        return tensor

    def on_gpu(self, tensor: object) -> bool:
        if not self.gpu or not isinstance(tensor, torch.Tensor):
            return False
        if has_storage(tensor):
            return self.note(tensor).on_gpu
        inner = self.notes([tensor])
        return inner[0].on_gpu if inner else self.everywhere or self.ambient

    def notes(self, tensors: Iterable[object]) -> list[Note]:
        """The notes of those that are tensors, or of what they wrap."""
        return [self.note(each) for each in _unwrapped(tensors)]

    def move_everything(self) -> None:
        self.everywhere = True
        for note in self.live.values():
            note.on_gpu = note.on_gpu or note.nbytes > 8

    def assign(self, tensors: Iterable[object], role: MemoryRole | None, module: str = "") -> None:
        """Give tensors a role, unless they have one, and name the module that owns them."""
        with unwatched():
            for tensor in _unwrapped(tensors):
                note = self.note(tensor)
                note.role, note.module = note.role or role, module or note.module
                if (spec := spec_of(tensor)).nbytes == note.nbytes:
                    note.spec = spec

    def held(self) -> list[int]:
        """The sizes of the storages that take the target's memory now."""
        return [note.nbytes for note in list(self.live.values()) if note.on_gpu or not self.gpu]

    def forget_setup(self) -> None:
        """Take the setup to have made only what is alive now."""
        self._of_setup = {note: each for note, each in self._of_setup.items() if each.died is None}

    def setup(self) -> list[SetupAllocation]:
        """What the setup made on the GPU, for the step that is being logged."""
        found = {note: note.number for note in self.of_step or ()}
        return [
            SetupAllocation(note.nbytes, each.born, each.died, found.get(note))
            for note, each in self._of_setup.items()
            if note.on_gpu and note.nbytes
        ]

    def begin_step(self) -> None:
        self.clock, self.of_step, self._ticks = 0, list(self.live.values()), None
        for number, note in enumerate(self.of_step):
            note.born, note.number = -1, number

    def end_step(self, backward_starts: list[int], optimizer_events: set[int]) -> list[Allocation]:
        """The step's storages, by number. An activation is what a backward pass finds waiting."""
        notes, self.of_step, allocations = self.of_step or [], None, []
        for note in notes:
            born, died = note.born, self.clock + 1 if note.died is None else note.died
            if backward_starts:
                following = bisect.bisect_right(backward_starts, born)
                kept = following < len(backward_starts) and backward_starts[following] < died
            else:
                kept = born not in optimizer_events and died > born + 2
            otherwise: MemoryRole = "inputs" if born < 0 else "activations" if kept else "temporaries"
            allocations.append(
                Allocation(
                    note.nbytes, note.fixed_role or note.role or otherwise, born, died,
                    self.gpu and not note.on_gpu, note.spec, note.module, note.line, note.stream,
                )
            )  # fmt: skip
        return allocations

    def _free(self, key: int) -> None:
        note = self.live.pop(key)
        note.died, note.watcher = self.clock, None
        self.real_bytes -= note.nbytes * note.writable
        if self._ticks and note.on_gpu:
            self._of_setup[note].died = next(self._ticks)
        elif self._ticks:
            del self._of_setup[note]


def _unwrapped(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The plain tensors among these, and inside those that wrap others, as a `DTensor` does."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            continue
        if has_storage(tensor):
            yield tensor
        elif flatten := getattr(type(tensor), "__tensor_flatten__", None):
            with unwatched():
                inner = [getattr(tensor, name) for name in flatten(tensor)[0]]
            yield from _unwrapped(inner)


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a plain strided one on the CPU, rather than a wrapper, sparse, nested or meta."""
    with unwatched():
        plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return (
            plain
            and tensor.is_cpu
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and not is_wrapped(tensor)
        )
