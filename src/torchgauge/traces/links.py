"""Join device work to its launch and operator, and backward nodes to forward operators."""

import numpy as np

from torchgauge.traces.events import DEVICE_WORK, NONE, Events, Ints, Kind, distinct
from torchgauge.traces.nesting import follow, nearest


def launches(events: Events) -> Ints:
    """For device work, the runtime call with the same correlation id."""
    known = events.correlation > 0
    calls = np.flatnonzero(events.of_kind(Kind.RUNTIME) & known)
    work = np.flatnonzero(events.of_kind(*DEVICE_WORK) & known)
    launch = np.full(len(events), NONE, np.int32)
    launch[work] = _match(events, events.correlation, calls, work)
    return launch


def operators(events: Events, parent: Ints, launch: Ints) -> Ints:
    """The innermost operator around each host event, and around the launch of device work."""
    is_operator = events.of_kind(Kind.OPERATOR)
    operator = nearest(parent, is_operator)
    work = np.flatnonzero(events.of_kind(*DEVICE_WORK))
    operator[work] = follow(operator, launch[work])

    # Some launches go unrecorded (Triton's, before torch 2.4), but the work may name its operator
    # in "External id". Some versions put another number there, so first see whether it holds.
    work = work[events.external_id[work] > 0]
    orphans, linked = work[launch[work] < 0], work[operator[work] >= 0]
    agrees = events.external_id[operator[linked]] == events.external_id[linked]
    if len(orphans) and 2 * np.count_nonzero(agrees) >= len(linked):
        named = np.flatnonzero(is_operator & (events.external_id > 0))
        found = _match(events, events.external_id, named, orphans)
        operator[orphans] = np.where(events.start_ns[found] <= events.start_ns[orphans], found, NONE)
    return operator


def forwards(events: Events) -> Ints:
    """For each node of a backward pass, the forward operator that made it.

    Operators that make no node show the number of the next one, so the maker is the last to show it.
    """
    forward = np.full(len(events), NONE, np.int32)
    numbered = np.flatnonzero((events.sequence >= 0) & events.of_kind(Kind.OPERATOR))
    is_node = events.forward_thread[numbered] > 0
    nodes, makers = numbered[is_node], numbered[~is_node]
    by_thread = [makers[events.thread[makers] == each] for each in distinct(events.thread[makers])]
    # Each thread counts for itself, and "Fwd thread id" is no tid: take the thread that fits best.
    for number in distinct(events.forward_thread[nodes]):
        group = nodes[events.forward_thread[nodes] == number]
        fits = [_match(events, events.sequence, rows, group) for rows in by_thread]
        fits = [np.where(events.start_ns[fit] <= events.start_ns[group], fit, NONE) for fit in fits]
        if fits:
            forward[group] = max(fits, key=lambda fit: int(np.count_nonzero(fit >= 0)))
    return forward


def _match(events: Events, key: Ints, sources: Ints, targets: Ints) -> Ints:
    """For each target, the source with its key; of several, the last to start before it."""
    if not len(sources) or not len(targets):
        return np.full(len(targets), NONE)
    sources = sources[np.argsort(events.start_ns[sources], kind="stable")]
    by_key = np.argsort(key[sources], kind="stable")
    keys, wanted = key[sources][by_key], key[targets]
    first = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    index = first
    if (keys[1:] == keys[:-1]).any():
        # One sorted number per source: where its run of equal keys begins, then its rank in time.
        run = np.searchsorted(keys, keys)
        started = np.searchsorted(events.start_ns[sources], events.start_ns[targets], "right")
        latest = np.searchsorted(run * len(keys) + by_key, first * len(keys) + started) - 1
        index = np.maximum(latest, first)
    return np.where(keys[first] == wanted, sources[by_key[index]], NONE)
