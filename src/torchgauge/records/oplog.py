"""The operator log: what one step would run and allocate, before any device is chosen."""

import math
from typing import Any, Literal

import msgspec

from torchgauge.records.findings import Finding
from torchgauge.records.job import Job

Backend = Literal["cpu", "gpu"]
Phase = Literal["forward", "backward", "optimizer"]
MemoryRole = Literal[
    "parameters", "gradients", "optimizer_state", "activations", "temporaries", "inputs",
    "gathered_parameters", "buckets",
]  # fmt: skip
PHASES: tuple[Phase, ...] = ("forward", "backward", "optimizer")
# Only a job of several ranks has these.
PARALLEL_ROLES: tuple[MemoryRole, ...] = ("gathered_parameters", "buckets")
ROLES: tuple[MemoryRole, ...] = (
    "parameters", "gradients", "optimizer_state", "inputs", "activations", "temporaries", *PARALLEL_ROLES,
)  # fmt: skip

_ITEM_BYTES = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "complex128": 16, "complex64": 8, "complex32": 4,
    "int64": 8, "int32": 4, "int16": 2, "uint64": 8, "uint32": 4, "uint16": 2,
}  # fmt: skip


def item_bytes(dtype: str) -> int:
    """The size of an element. Every dtype not listed (bool, 8-bit and packed types) takes one byte."""
    return _ITEM_BYTES.get(dtype, 1)


class TensorSpec(msgspec.Struct, frozen=True):
    """A tensor without its values. `dtype` is torch's name (`float32`); no strides means contiguous."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, worked out where they were not given."""
        if self.strides is not None:
            return self.strides
        return tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    @property
    def nbytes(self) -> int:
        """The bytes of distinct elements: an expanded dimension counts once."""
        if self.strides is None or not self.numel:
            return self.numel * item_bytes(self.dtype)
        distinct = math.prod(size for size, step in zip(self.shape, self.strides, strict=True) if step)
        return distinct * item_bytes(self.dtype)

    @property
    def channels_last(self) -> bool:
        """Whether this is an image or volume whose channels vary fastest."""
        if self.strides is None or len(self.shape) not in (4, 5):
            return False
        return self.strides[1] == 1 and self.strides[-1] >= self.shape[1] and self.strides[-1] > 1

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) or "scalar"


class Constant(msgspec.Struct, frozen=True):
    """An argument such as a dtype, a layout or a memory format, by its name in `torch`."""

    name: str


class Call(msgspec.Struct, frozen=True):
    """One use of an operator.

    Attributes:
        name: `aten::addmm`.
        args: Every argument in the order of the schema: a `TensorSpec`, a `Constant`, a scalar, None,
            or a tuple of those. Trailing ones may be left out.
        outputs: The tensors returned, or None where they are not known, as in a profiler trace.
        overload: `Tensor` in `aten::add.Tensor`.
        tag: What torch's schema says about the operator, for those that no formula names.
        tf32: Whether a float32 product may use TF32.
        place: `host` for work that a GPU step leaves on the CPU, `transfer` for a copy between the two.
        waits: Whether the host has to wait for the device, as it does for `.item()`.
        backends: For attention, the kernels that its arguments and the user's switches allow, best first.
        density: For attention over packed sequences or blocks, the share of all scores that it computes.
    """

    name: str
    args: tuple[Any, ...]
    outputs: tuple[TensorSpec, ...] | None = None
    overload: str = ""
    tag: Literal["", "view", "pointwise", "reduction"] = ""
    tf32: bool = False
    place: Literal["device", "host", "transfer"] = "device"
    waits: bool = False
    backends: tuple[str, ...] = ()
    density: float | None = None

    def arg(self, index: int, default: Any = None) -> Any:
        value = self.args[index] if index < len(self.args) else None
        return default if value is None else value

    @property
    def inputs(self) -> list[TensorSpec]:
        return specs_in(self.args)


def specs_in(value: Any) -> list[TensorSpec]:
    if isinstance(value, TensorSpec):
        return [value]
    if isinstance(value, tuple | list):
        return [spec for item in value for spec in specs_in(item)]
    return []


class Event(msgspec.Struct):
    """An operator at its place in the step.

    Attributes:
        call: An index into the log's calls.
        entered: The module calls that began since the previous event, which is host work.
        nodes: Likewise for autograd nodes.
        ages: For each large operand, its bytes and the bytes that other operators touched since its last
            use, which says whether it is still in a cache.
        operands: For each of the call's inputs and then its outputs, an index into the log's storages. Views
            of one tensor have the same index, and a meta tensor has None.
        reads: The storages whose values it uses. A view uses none, nor does `zeros_like`.
        writes: The storages that it makes or changes.
        grad_enabled: Whether autograd was recording. In a backward pass it is for recomputation, and with
            `create_graph`.
        issued: How the host starts it: from Python, from compiled code, or by replaying a CUDA graph.
        line: The user's line behind it, if it makes a storage. In a backward pass, that of the forward one.
        weight: How often it runs in a step. It is 1/4 where the log holds a period of four steps, and 100
            in a generated token that stands for a hundred.
        token: In a generation, the number of the token that it works on, from 1.
        stream: The CUDA stream. 0 is the default one.
        mark: Names a CUDA event or a collective, for the events that record it or await it.
    """

    call: int
    module: str
    phase: Phase
    entered: int = 0
    nodes: int = 0
    ages: tuple[tuple[int, int], ...] = ()
    operands: tuple[int | None, ...] = ()
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    grad_enabled: bool = False
    issued: Literal["eager", "compiled", "graph"] = "eager"
    line: str = ""
    weight: float = 1.0
    token: int = 0
    stream: int = 0
    mark: int = 0


class Allocation(msgspec.Struct):
    """A storage that is alive during events `born` to `died - 1`. `born` is -1 if it predates the step.

    Attributes:
        on_host: Whether a GPU step leaves it on the CPU.
        spec: The tensor that it was made for.
        module: The module that made it, or that owns it.
        line: The user's line that made it.
        stream: The stream that it was made on. The caching allocator keeps each stream's blocks apart.
    """

    nbytes: int
    role: MemoryRole
    born: int
    died: int
    on_host: bool = False
    spec: TensorSpec | None = None
    module: str = ""
    line: str = ""
    stream: int = 0


class SetupAllocation(msgspec.Struct):
    """A storage that the setup made on the GPU. `born` and `died` only order these among themselves.

    `died` is None if it outlived the setup, and `storage` is its index if the logged step still found it.
    """

    nbytes: int
    born: int
    died: int | None = None
    storage: int | None = None


class ModuleOrder(msgspec.Struct):
    """Module names in the order in which their calls are entered (pre) and left (post)."""

    forward_pre: list[str] = []
    forward_post: list[str] = []
    backward_pre: list[str] = []
    backward_post: list[str] = []


class OpLog(msgspec.Struct):
    """One step, or one period of a step whose calls differ.

    Attributes:
        declared: Maps a call's index to the FLOPs and bytes that a user's formula gave.
        setup: What was allocated before the first step, which shapes the allocator's cache.
        allocator: The settings of the allocator that the workload ran under, as in `PYTORCH_ALLOC_CONF`.
        period: How many calls of the step the log holds.
        earlier_steps: How many calls came before those.
        growth_bytes: What each step keeps for good.
        generated: How many tokens each generation in the log adds to its sequences.
        uncompiled: The same operators without the compiler, where the step uses one.
        job: The job of which this is one rank's step.
    """

    backend: Backend
    calls: list[Call]
    events: list[Event]
    storages: list[Allocation]
    module_order: ModuleOrder
    declared: dict[int, tuple[float, float]] = {}
    findings: list[Finding] = []
    items: float | None = None
    module_classes: dict[str, str] = {}
    setup: list[SetupAllocation] = []
    allocator: str = ""
    period: int = 1
    earlier_steps: int = 1
    growth_bytes: int = 0
    generated: list[int] = []
    uncompiled: "OpLog | None" = None
    job: Job | None = None

    @property
    def allocations(self) -> list[Allocation]:
        """The storages that take the target's memory."""
        return [each for each in self.storages if each.nbytes and not each.on_host]
