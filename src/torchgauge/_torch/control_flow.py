"""`torch.cond` and its kin as plain Python, so that the operators in their branches and bodies are seen."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree


def _cond(_: Any, condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(_: Any, condition: Any, body: Any, carried: Any, others: Sequence[Any], **__: Any) -> Any:
    while condition(*carried, *others):
        last = body(*carried, *others)
        carried = pytree.tree_leaves(last)
    return tuple(carried)


def _stacked(results: Sequence[Any]) -> Any:
    return pytree.tree_map(lambda *parts: torch.stack(parts), *results)


def _slices(sequences: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(each.unbind() for each in sequences), strict=True)


def _scan(_: Any, combine: Any, carried: Any, sequences: Any, others: Sequence[Any], **__: Any) -> Any:
    results = []
    for items in _slices(sequences):
        last, result = combine(*carried, *items, *others)
        carried = pytree.tree_leaves(last)
        results.append(result)
    return last, _stacked(results)


def _map(_: Any, function: Any, sequences: Any, others: Sequence[Any], **__: Any) -> Any:
    return _stacked([function(*items, *others) for items in _slices(sequences)])


def _associative_scan(_: Any, combine: Any, sequences: Any, additional_inputs: Sequence[Any]) -> Any:
    module = importlib.import_module("torch._higher_order_ops.associative_scan")
    return module.generic_associative_scan(combine, sequences, additional_inputs=additional_inputs)


_PLAIN: dict[tuple[str, str], Callable[..., Any]] = {
    ("cond", "cond_op"): _cond,
    ("while_loop", "while_loop_op"): _while_loop,
    ("scan", "scan_op"): _scan,
    ("map", "map_impl"): _map,
    ("associative_scan", "associative_scan_op"): _associative_scan,
}


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (module, name), function in _PLAIN.items():
            operator = getattr(importlib.import_module(f"torch._higher_order_ops.{module}"), name)
            stack.enter_context(mock.patch.object(type(operator), "__call__", function))
        yield
