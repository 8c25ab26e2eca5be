"""What a step returned and changed on one call, as a worker reports it for comparison."""

from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:
    from numpy import ndarray


class Conditions(msgspec.Struct, frozen=True):
    """How a checking process departs from a timed one.

    Attributes:
        masks_kept: Dropout keeps every element, and still scales it.
        jitter: "random" for other random numbers; "rounding" or the name of a precision for other
            rounding errors of that size.
        probe: Which of the jittered runs this is.
    """

    masks_kept: bool = False
    jitter: str | None = None
    probe: int = 0


class Output(msgspec.Struct):
    """One tensor or number that a step returned, and where in a file its values are."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    stored_as: str
    digest: str
    file: str
    offset: int
    keys: tuple[str, ...] = ()


class Scores(msgspec.Struct):
    """The numbers behind an integer output.

    An index picks one of `values` along `dim`. With no `dim`, the output compares or rounds `values`, and
    `margins` says how far each is from going the other way.
    """

    values: Output
    dim: int | None = None
    margins: Output | None = None


class Gradient(msgspec.Struct):
    """A parameter's gradient: some elements, signed sums that cover all of them, and the norm.

    `seen` is where: as an optimizer got it, left in `.grad`, passing through `.grad`, or taken by
    `autograd.grad`. `along` is its dot product with the parameter, which no rearranging changes, and
    `along_scale` the norm of that sum's terms. `rate` is the optimizer's learning rate.
    """

    sample: "ndarray"
    sketch: "ndarray"
    norm: float
    seen: Literal["optimizer", "left", "passing", "taken"]
    along: float = 0.0
    along_scale: float = 0.0
    rate: float | None = None


class ParameterState(msgspec.Struct, kw_only=True):
    """A tensor that the step could train. The arrays are samples of the same elements.

    `before` is as the last checked call left it, and `update` is the norm of the change since. `is_input`
    marks a tensor that is neither an `nn.Parameter` nor `held` by an optimizer.
    """

    name: str
    elements: int
    dtype: str
    held: bool
    is_input: bool
    start: "ndarray"
    before: "ndarray"
    after: "ndarray"
    update: float
    gradient: Gradient | None


class Snapshot(msgspec.Struct):
    """The step's `call`-th call in a process, counting from 1.

    Attributes:
        draws: A digest of the random generators' states after the call, or "" if it drew nothing.
        parameters: Only in a checking process. Later calls keep this order, and may add to the end.
        differentiated: The step runs backward passes, as its pilot showed.
        scales_loss: There is a `GradScaler`.
        scheduled: A scheduler of learning rates has stepped since setup.
        unwatched: There is a leaf that cannot be watched, such as a nested tensor.
        drawn: With masks kept, a digest of the values that torch's other random operators gave.
        peers: The `parameters` of ranks 1 and up.
    """

    call: int
    seconds: float
    outputs: list[Output]
    draws: str = ""
    compiles: int = 0
    unreadable: list[str] = []
    parameters: list[ParameterState] = []
    differentiated: bool = False
    scales_loss: bool = False
    scheduled: bool = False
    unwatched: bool = False
    drawn: str = ""
    scores: dict[str, Scores] = {}
    peers: list[list[ParameterState]] = []
