"""What an operator has to do, whatever the device: the result of a formula."""

from typing import Literal

import msgspec

WorkKind = Literal[
    "matmul", "convolution", "attention", "recurrent", "declared",
    "pointwise", "copy", "random", "reduction", "softmax", "norm", "pool", "resample", "index", "sort",
    "view", "unknown",
]  # fmt: skip
# `strided` covers broadcasts and slices, and `transposed` operands that are read across their rows.
Access = Literal["dense", "strided", "transposed", "channels_last"]

_MATRIX_KINDS = frozenset({"matmul", "convolution", "attention", "recurrent", "declared"})


class Product(msgspec.Struct, frozen=True):
    """`batch` independent products of m x k and k x n, `repeats` times in a row.

    `leading` holds the row lengths in memory of the operands, whose alignment decides the kernel, and
    `along_k` says for each whether k is its contiguous dimension.
    """

    batch: int
    m: int
    n: int
    k: int
    repeats: int = 1
    leading: tuple[int, ...] = ()
    along_k: tuple[bool, bool] = (True, True)

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k * self.repeats


class Convolution(msgspec.Struct, frozen=True):
    """Pixels are counted over the whole batch. A transposed convolution is given as its adjoint."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    taps: int
    in_pixels: int
    out_pixels: int
    width: int
    strided: bool
    bias: bool
    passes: tuple[Literal["forward", "input", "weight"], ...]

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.in_channels

    @property
    def weights(self) -> int:
        return self.out_channels * (self.in_channels // self.groups) * self.taps

    @property
    def pass_flops(self) -> float:
        return 2.0 * self.out_pixels * self.weights


class AttentionShape(msgspec.Struct, frozen=True):
    """`heads` counts the query heads of the whole batch. Packed sequences are given as equal ones.

    `backends` are the kernels that may run it, best first. Where a window or a block mask skips scores,
    `keys` are those that a query sees, and `density` is their share of all.
    """

    heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    causal: bool
    masked: bool
    dropout: bool
    grouped: bool
    backward: bool
    backends: tuple[str, ...] = ()
    density: float = 1.0

    @property
    def scores(self) -> int:
        return self.heads * self.queries * self.keys


class Work(msgspec.Struct, frozen=True):
    """The arithmetic and the compulsory memory traffic of one call.

    Attributes:
        flops: A multiply-add counts as two. Other kinds count a nominal few per element.
        dtype: The dtype that the arithmetic is done in.
        elements: The length of the kernel's loop. For a factorization, the FLOPs of a product as slow.
        style: Which member of its kind the operator is, where members differ in speed.
        row: The length of the innermost run of elements, where short runs are slow.
        kernels: How many kernels a GPU launches for it.
        tensors: How many tensors a `foreach` operator loops over.
        staged_bytes: Operands that the kernel cannot read in their layout, and first copies.
        scratch_bytes: Other temporaries that ATen holds during the call. Their traffic is counted already.
        statistics: How many means a batch or group norm takes. Its `row` is the size of one plane.
    """

    kind: WorkKind
    flops: float = 0.0
    read_bytes: float = 0
    written_bytes: float = 0
    dtype: str = "float32"
    elements: float = 0
    style: str = ""
    access: Access = "dense"
    row: int = 0
    kernels: int = 1
    tensors: int = 1
    in_place: bool = False
    staged_bytes: int = 0
    geometry: Product | Convolution | AttentionShape | None = None
    scratch_bytes: int = 0
    statistics: int = 0

    @property
    def bytes(self) -> float:
        return self.read_bytes + self.written_bytes

    @property
    def matrix_flops(self) -> float:
        """The FLOPs that utilisation conventionally counts: products, convolutions and attention."""
        return self.flops if self.kind in _MATRIX_KINDS else 0.0

    @property
    def executed_flops(self) -> float:
        """`flops` less the masked scores that an attention kernel skips."""
        shape = self.geometry
        if isinstance(shape, AttentionShape) and shape.causal and shape.scores:
            side = min(shape.queries, shape.keys)
            kept = side * (side + 1) / 2 + (shape.queries - side) * shape.keys
            return self.flops * kept / (shape.queries * shape.keys)
        return self.flops * (shape.density if isinstance(shape, AttentionShape) else 1.0)


NO_WORK = Work("view", kernels=0)
