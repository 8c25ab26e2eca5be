"""Describing a call of an operator without its values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchgauge._torch.fakes import Operator, composite_kernel, schema_of
from torchgauge.records.oplog import Call, Constant, TensorSpec

# They share their input's storage, though their schemas do not say so.
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
_PLAIN = (bool, int, float, complex, str, type(None))


@dataclass(frozen=True)
class Facts:
    """What an operator's schema and tags say.

    Attributes:
        mutated: The positions of the arguments that it writes to.
        outs: Those of them that only receive a result, as `out=` does.
        returned: For each result, the position of the argument that it is, if it is one.
        shapes_only: Whether it reads no more than the shapes of its tensors, as `zeros_like` does.
        by_values: Whether the size of its result, or a Python number that it returns, can depend on values.
    """

    name: str
    overload: str
    tag: Literal["", "view", "pointwise", "reduction"]
    defaults: tuple[tuple[str, Any], ...]
    mutated: tuple[int, ...]
    outs: tuple[int, ...]
    returned: tuple[int | None, ...]
    random: bool
    shapes_only: bool
    composite: Callable[..., Any] | None
    by_values: bool


@functools.cache
def facts_of(operator: Operator) -> Facts:
    schema = schema_of(operator)
    tags = {tag.name for tag in operator.tags}
    aliases = [argument.alias_info for argument in schema.arguments]
    mutated = tuple(at for at, alias in enumerate(aliases) if alias and alias.is_write)
    owners = {frozenset(alias.before_set): at for at, alias in enumerate(aliases) if alias and alias.is_write}
    returned = tuple(
        owners.get(frozenset(result.alias_info.before_set)) if result.alias_info else None
        for result in schema.returns
    )
    view = operator.is_view or "inplace_view" in tags or schema.name in _UNDECLARED_VIEWS
    return Facts(
        schema.name,
        schema.overload_name,
        "view"
        if view
        else "pointwise"
        if "pointwise" in tags
        else "reduction"
        if "reduction" in tags
        else "",
        tuple((argument.name, argument.default_value) for argument in schema.arguments),
        mutated,
        tuple(at for at in mutated if schema.arguments[at].is_out),
        returned,
        "nondeterministic_seeded" in tags,
        schema.name.startswith("aten::new_")
        or (schema.name.startswith("aten::") and schema.name.endswith("_like")),
        composite_kernel(operator),
        not tags.isdisjoint(("dynamic_output_shape", "data_dependent_output")),
    )


def in_order(facts: Facts, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument, in the order of the schema."""
    return [*args, *(kwargs.get(name, default) for name, default in facts.defaults[len(args) :])]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    # Unlike `shape`, `size` also answers for a lazy module's parameter.
    return TensorSpec(tuple(tensor.size()), str(tensor.dtype)[len("torch.") :], tensor.stride())


def without_values(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return spec_of(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(without_values, value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Constant(str(value).removeprefix("torch."))
    if isinstance(value, torch.Generator):
        return None
    return Constant("device" if isinstance(value, torch.device) else "opaque")


def describe(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Call:
    facts = facts_of(operator)
    outputs = tuple(map(spec_of, tensors_in(result)))
    return Call(facts.name, without_values(in_order(facts, args, kwargs)), outputs, facts.overload, facts.tag)
