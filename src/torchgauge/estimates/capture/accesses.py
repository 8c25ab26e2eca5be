"""Which of a call's tensors it reads, and which it writes."""

from typing import NamedTuple

from torchgauge.estimates.capture.calls import Facts
from torchgauge.records.oplog import Call, specs_in

# Their schemas say that they change their first argument, but not that they ignore what it held.
_OVERWRITERS = frozenset(
    f"aten::{name}_"
    for name in (
        "copy", "fill", "zero", "_foreach_copy", "_foreach_zero", "bernoulli", "cauchy", "exponential",
        "geometric", "log_normal", "normal", "random", "uniform",
    )
)  # fmt: skip
# In training they update the running statistics, though their schemas do not say so.
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")
_STATISTICS, _TRAINING = (3, 4), 5


class Accesses(NamedTuple):
    """Positions among the call's inputs and then its outputs."""

    reads: list[int]
    writes: list[int]


def accesses(facts: Facts, call: Call) -> Accesses:
    if facts.tag == "view":
        return Accesses([], [])
    unread = facts.outs + (0,) * (facts.shapes_only or call.name in _OVERWRITERS)
    changed = facts.mutated + (_STATISTICS if call.name in _BATCH_NORMS and call.arg(_TRAINING) else ())
    arguments = [place for place, argument in enumerate(call.args) for _ in specs_in(argument)]
    outputs = range(len(arguments), len(arguments) + len(call.outputs or ()))
    return Accesses(
        [at for at, place in enumerate(arguments) if place not in unread],
        [*outputs, *(at for at, place in enumerate(arguments) if place in changed)],
    )
