"""A few numbers that stand for a case's answer, so that a later run can tell whether it has changed."""

import msgspec


class OutputPrint(msgspec.Struct):
    """`sample` is some elements, and `sums` are sums of all of them with random signs, over the root of their
    number. Fill values and what is not finite are left out of both, and counted in `apart`.
    """

    name: str
    elements: int
    exact: bool
    scale: float
    sample: list[float]
    sums: list[float]
    apart: int = 0

    def __post_init__(self) -> None:
        if self.elements < 0 or self.scale < 0:
            raise ValueError("a fingerprint's sizes cannot be negative")


class Fingerprint(msgspec.Struct, kw_only=True):
    """The first call's outputs, and the norms of all gradients and of all updates on the first calls.

    Attributes:
        rtol: The tolerance of its precision, or the one that the user chose.
        draws: Which random numbers it drew, as a digest. Dropout does not count where its masks were kept.
        repeats: Whether a second process gave the same answer.
        trained: How many numbers the gradients and updates are for.
    """

    rtol: float
    atol: float = 0.0
    draws: str = ""
    repeats: bool = True
    outputs: list[OutputPrint] = []
    trained: int = 0
    gradients: list[float] = []
    updates: list[float] = []
