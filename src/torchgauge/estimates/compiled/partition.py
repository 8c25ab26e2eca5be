"""What the forward pass saves, and what the backward pass computes again: AOTAutograd's minimum cut."""

import copy
import math
from collections.abc import Sequence

import numpy
from scipy.sparse import csgraph, csr_array

from torchgauge.estimates.compiled import kinds
from torchgauge.estimates.compiled.values import Edge, GraphPiece, Value, needed, users_of
from torchgauge.records.oplog import OpLog

_ENDLESS = 2**30  # scipy's capacities have 32 bits
_SOURCE, _SINK = 0, 1

Users = dict[Value, list[Value]]


def partition(pieces: Sequence[GraphPiece], log: OpLog) -> None:
    """Drop dead values, and leave each piece with only edges among its own."""
    _prune(pieces)
    trained = {piece.graph for piece in pieces if piece.backward}
    joint = [piece for piece in pieces if piece.graph in trained or piece.recomputes]
    if not trained:
        return
    values = sorted((value for piece in joint for value in piece.values), key=lambda value: value.serial)
    users, sides = users_of(values), _forward_pieces(values, log)
    late = _after_cut(values, users, sides, log)
    for piece in joint:
        piece.values = []
    for value in values:
        if value.piece.backward and value not in late:
            value.piece = sides[value] or value.piece
        value.piece.values.append(value)
    for piece in joint:
        if piece.backward:
            _make_self_contained(piece, late)
    _prune(joint)


def _prune(pieces: Sequence[GraphPiece]) -> None:
    every = (value for piece in pieces for value in piece.values if value.kind != "input")
    live = needed(every)
    for piece in pieces:
        piece.values = [value for value in piece.values if value in live]


def _forward_pieces(values: list[Value], log: OpLog) -> dict[Value, GraphPiece | None]:
    """For each value that a forward piece could compute, which one. A constant has None."""
    sides: dict[Value, GraphPiece | None] = {}
    for value in values:
        if not value.piece.backward:
            sides[value] = value.piece
        elif value.kind in ("pointwise", "reduction", "alias") and not value.leaves:
            free = not log.events[value.at].grad_enabled and all(edge.value in sides for edge in value.edges)
            if free and len(found := {sides[edge.value] for edge in value.edges} - {None}) < 2:
                sides[value] = next(iter(found), None)
    return sides


def _after_cut(
    values: list[Value], users: Users, sides: dict[Value, GraphPiece | None], log: OpLog
) -> set[Value]:
    """The values that the backward pass computes. Of equal cuts this takes the one that computes least."""
    free = [value for value in values if value in sides and value.kind != "library"]
    entry = {value: 2 + 2 * place for place, value in enumerate(free)}
    weights, banned = _weights(free, users, log), _banned(free, users)
    wanted = [value for value in free if any(each not in sides for each in users[value])]
    unit = max(1.0, 2 * sum(4 * value.behind_aliases().nbytes for value in wanted) / _ENDLESS)
    edges = {(entry[value] + 1, _SINK): _ENDLESS for value in wanted}
    for value in free:
        edges[entry[value], entry[value] + 1] = math.ceil(min(weights[value] / unit, _ENDLESS))
        if value in banned:
            edges[_SOURCE, entry[value]] = _ENDLESS
        edges.update({(entry[value] + 1, entry[each]): _ENDLESS for each in users[value] if each in entry})
    size, (starts, ends) = 2 + 2 * len(free), numpy.array([*edges, (_SINK, _SOURCE)], numpy.int32).T
    network = csr_array((numpy.array([*edges.values(), 0], numpy.int32), (starts, ends)), shape=(size, size))
    left = network.astype(numpy.int64) - csgraph.maximum_flow(network, _SOURCE, _SINK).flow
    reaching = set(csgraph.breadth_first_order((left > 0).T, _SINK, return_predecessors=False).tolist())
    return {value for value in values if value not in sides} | {
        value for value in free if entry[value] in reaching and value not in banned
    }


def _is_fusible(value: Value) -> bool:
    return (
        value.kind in ("pointwise", "reduction", "alias", "empty")
        and value.name not in kinds.NEVER_RECOMPUTED
    )


def _fuses_into(value: Value, user: Value) -> bool:
    return user.name == "cat" or (_is_fusible(value) and _is_fusible(user))


def _weights(values: list[Value], users: Users, log: OpLog) -> dict[Value, float]:
    """Saving costs a read, and a write unless the value is stored anyway. Late values cost less."""
    distances: dict[Value, float] = {}
    weights: dict[Value, float] = {}
    for value in reversed(values):
        steps = (distances.get(each, 0 if each.piece.backward else 1) for each in users[value])
        distances[value] = 0 if value.piece.backward else 1 + min(steps, default=math.inf)
        stored = value.kind == "input" or value.leaves or not _is_fusible(value)
        stored = stored or any(
            not _fuses_into(value, user) and not edge.viewed
            for user in users[value]
            for edge in user.edges
            if edge.value is value
        )
        weights[value] = value.nbytes * 1.1 ** max(min(distances[value], 100), 1) * (1 if stored else 2)
        if value.kind == "alias":
            weights[value] = math.inf
        elif (
            value.kind == "input" and value.home is not None and log.storages[value.home].role == "parameters"
        ):
            weights[value] = 0
    return weights


def _banned(values: list[Value], users: Users) -> set[Value]:
    """The forward values that the backward pass may not compute again."""
    forward = [value for value in values if not value.piece.backward]
    banned = {
        value
        for value in forward
        if not _is_fusible(value)
        or (value.kind == "reduction" and 4 * value.nbytes < value.span * value.count * 4)
        or _stored_in_backward(value, users)
    }
    # Nor may it where a value is used on both sides of a call that cannot fuse, as a residual is.
    barriers: dict[Value, float] = {}
    for value in reversed(forward):
        onward = [each for each in users[value] if not each.piece.backward]
        barriers[value] = min(
            (barriers.get(each, math.inf) if _fuses_into(value, each) else each.serial for each in onward),
            default=math.inf,
        )
        first = min((barriers.get(each, each.serial) for each in onward), default=math.inf)
        if value.kind != "input" or len(onward) > 1:
            banned.update(each for each in onward if each.serial > first and _is_fusible(each))
    return {value for value in banned if value.kind != "alias"}


def _stored_in_backward(value: Value, users: Users) -> bool:
    return any(
        _stored_in_backward(user, users)
        if user.kind == "alias"
        else user.piece.backward and user.name != "cat" and not _is_fusible(user)
        for user in users[value]
    )


def _make_self_contained(piece: GraphPiece, late: set[Value]) -> None:
    """Give the piece an input for each saved value, and its own copy of what it computes again."""
    own, piece.values = piece.values, []
    twins = {value: value for value in own}
    for value in own:
        missing, waiting = set(), [value]
        while waiting:
            for edge in waiting.pop().edges:
                if edge.value not in twins and edge.value not in missing:
                    missing.add(edge.value)
                    waiting += [edge.value] * (edge.value in late)
        for other in sorted(missing, key=lambda each: each.serial):
            twins[other] = _twin(other, piece, other in late)
        for each in (*(twins[other] for other in sorted(missing, key=lambda each: each.serial)), value):
            each.edges = [Edge(twins[edge.value], *edge[1:]) for edge in each.edges]
            each.into = each.into and twins[each.into]
            piece.values.append(each)


def _twin(value: Value, piece: GraphPiece, recomputed: bool) -> Value:
    if recomputed:
        twin = copy.copy(value)
        twin.piece, twin.home, twin.saved = piece, None, False
        return twin
    value.saved = True
    return Value("input", "", value.spec, [], value.at, piece, value.spec.numel, source=value)
