"""What a worker finds by watching a few more steps closely, once nothing is being timed."""

import msgspec

from torchgauge.records.rows import PeakTensor


class Padding(msgspec.Struct):
    """The padded batches. `shape` is the last one's, with its items along `item_axis`.

    `needed_share` is the padding that would be left if each batch ended with its longest item.
    """

    share: float
    needed_share: float
    batches: int
    shape: list[int]
    dtype: str
    item_axis: int
    length_axis: int
    line: str | None


class Growth(msgspec.Struct):
    """What each step leaves behind on a device. `largest` is one of the tensors that hold the most of it.

    `overflow_steps` counts from the start of the run.
    """

    device: str
    bytes: int
    graph_nodes: int = 0
    overflow_steps: int | None = None
    largest: PeakTensor | None = None
    kept_at: str | None = None


class Recompiles(msgspec.Struct):
    """One function's compilations after the first step, and the compiler's reason for the last.

    It is `ongoing` if one came in the later half of the steps. The compiler `gave_up` at its limit.
    """

    function: str
    line: str | None
    count: int
    seconds: float
    reason: str
    ongoing: bool
    gave_up: bool


class Inspection(msgspec.Struct):
    """`steps` is how many the process had run. `lines` has the user's line by the code of a finding.

    `loading_line` is the dearest line that a loader runs, and `made_at` the line that calls a class.
    The first of `growth` is on the step's own device.
    """

    steps: int = 0
    lines: dict[str, str] = {}
    loading_line: str | None = None
    made_at: dict[str, str] = {}
    padding: Padding | None = None
    growth: list[Growth] = []
    recompiles: list[Recompiles] = []
    peak_bytes: int | None = None
    peak_tensors: list[PeakTensor] = []
