"""Rewrites that turn the log of a capture into the log of what a real run would do."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from torchgauge.records.oplog import OpLog

# A pass leaves its argument unchanged, since one capture is priced many times. It may add calls and storages,
# but keeps the indices of those that exist, by which formulas and measured times are found.
Pass = Callable[[OpLog], OpLog]

_ACCUMULATORS = frozenset(
    f"aten::{name}" for name in ("add", "index_put", "index_add", "scatter", "scatter_add")
)


def accumulate_in_place(log: OpLog) -> OpLog:
    """Let a sum of gradients take over the memory of its first term, if nothing else holds that term.

    Autograd does this when it can, but never while a dispatch mode is watching.
    """
    storages = list(log.storages)
    for at, event in enumerate(log.events):
        if event.phase == "backward" and not event.grad_enabled and event.reads and event.writes:
            term, total = storages[event.reads[0]], storages[event.writes[0]]
            if log.calls[event.call].name in _ACCUMULATORS and (term.nbytes, term.died) == (
                total.nbytes,
                at + 1,
            ):
                storages[event.writes[0]] = replace(total, born=at + 1)
    return replace(log, storages=storages)


EAGER: tuple[Pass, ...] = (accumulate_in_place,)


def after(passes: Sequence[Pass], log: OpLog) -> OpLog:
    for rewrite in passes:
        log = rewrite(log)
    return log
