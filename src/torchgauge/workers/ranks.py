"""What the workers of one job tell each other, through torchrun's store. Alone, each hears only itself."""

import functools
import itertools
import time

import torch.distributed

from torchgauge.workers.torchrun import place

_POLL_S, _GONE = 0.001, "gone"
_rounds = itertools.count()


class RankGone(Exception):
    """Another rank will not answer."""


def most(value: float) -> float:
    """The largest of every rank's value, so that all decide alike. Each must ask as often."""
    return max(map(float, gather(f"most/{next(_rounds)}", repr(float(value)).encode(), unless=_GONE)))


def leave() -> None:
    """This rank will ask for `most` no more."""
    if place():
        _store().set(_GONE, "")


def gather(name: str, data: bytes, unless: str | None = None) -> list[bytes]:
    if not (here := place()):
        return [data]
    store, keys = _store(), [f"{name}/{rank}" for rank in range(here.ranks)]
    store.set(keys[here.rank], data)  # type: ignore[arg-type]
    while not store.check(keys):
        if unless and store.check([unless]) and not store.check(keys):
            raise RankGone
        time.sleep(_POLL_S)
    return [store.get(key) for key in keys]


@functools.cache
def _store() -> torch.distributed.Store:
    store, _, _ = next(torch.distributed.rendezvous("env://"))
    return torch.distributed.PrefixStore("torchgauge", store)
