"""What is known about each storage: where it is, whether it holds values, and when it lives."""

import enum
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from torchgauge._torch.fakes import is_wrapped, storage_key, unbacked_storage, unwatched
from torchgauge.records.oplog import Allocation, MemoryRole, TensorSpec, item_bytes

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


@dataclass
class Ledger:
    """Every storage that a capture has seen and that is still alive.

    Attributes:
        gpu: Whether the target is a GPU. If not, nothing is ever on one.
        everywhere: The workload never asked for the GPU, so all its tensors are taken to be there.
        requested: Where the running torch function was told to put its result, if it was.
        ambient: Whether tensors that the running function makes for itself are on the GPU.
        clock: The number of events logged in this step.
    """

    gpu: bool
    everywhere: bool = False
    requested: bool | None = None
    ambient: bool = True
    clock: int = 0
    real_bytes: int = 0
    live: dict[int, Note] = field(default_factory=dict)
    of_step: list[Note] | None = None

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
        note = self.live[key] = Note(storage.nbytes(), values, self.gpu and on_gpu, writable)
        note.watcher = weakref.ref(storage, lambda _: self._free(key))
        self.real_bytes += note.nbytes * writable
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
        return self.note(tensor).on_gpu if has_storage(tensor) else self.everywhere or self.ambient

    def move_everything(self) -> None:
        self.everywhere = True
        for note in self.live.values():
            note.on_gpu = note.on_gpu or note.nbytes > 8

    def assign(self, tensors: Iterable[object], role: MemoryRole) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and has_storage(tensor):
                note = self.note(tensor)
                note.role = note.role or role

    def begin_step(self) -> None:
        self.clock, self.of_step = 0, list(self.live.values())
        for number, note in enumerate(self.of_step):
            note.born, note.number = -1, number

    def end_step(self, backward_starts: list[int], optimizer_events: set[int]) -> list[Allocation]:
        """The step's storages, by number. An activation is what a backward pass finds waiting."""
        notes, self.of_step, allocations = self.of_step or [], None, []
        for note in notes:
            born, died = note.born, self.clock + 1 if note.died is None else note.died
            if backward_starts:
                kept = any(born < start < died for start in backward_starts)
            else:
                kept = born not in optimizer_events and died > born + 2
            role = note.role or ("inputs" if born < 0 else "activations" if kept else "temporaries")
            allocations.append(Allocation(note.nbytes, role, born, died, self.gpu and not note.on_gpu))
        return allocations

    def _free(self, key: int) -> None:
        note = self.live.pop(key)
        note.died, note.watcher = self.clock, None
        self.real_bytes -= note.nbytes * note.writable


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
