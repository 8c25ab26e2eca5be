"""`torch.autograd.grad` and `backward`, which see a batch as the tensors that store it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch import Ragged
from ..dispatch import TorchOp, handles
from ..errors import RaggedError


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _stored(values: Sequence[Any]) -> list[Tensor]:
    return [
        tensor
        for value in values
        for tensor in (value._data.tensors if isinstance(value, Ragged) else [value])
    ]


def _seeds(outputs: Sequence[Any], grads: Any) -> list[Tensor | None]:
    """The gradient to start from, for each stored tensor of the outputs."""
    seeds: list[Tensor | None] = []
    for output, grad in zip(outputs, [None] * len(outputs) if grads is None else _listed(grads), strict=True):
        if not isinstance(output, Ragged):
            seeds.append(grad.to_dense() if isinstance(grad, Ragged) else grad)
        elif grad is not None:
            seeds += output._arranged(grad)
        elif output.numel() == 1:
            seeds += map(torch.ones_like, output._data.tensors)
        else:
            raise RaggedError(
                f"backward from a batch of shape {output.shape} needs a gradient, or a reduction first"
            )
    return seeds


@handles(torch.autograd.backward)
def _backward(
    func: TorchOp,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    outputs = _listed(tensors)
    inputs = _stored(_listed(inputs)) or None if inputs is not None else None
    func(_stored(outputs), _seeds(outputs, grad_tensors), retain_graph, create_graph, inputs=inputs)


@handles(Tensor.backward)
def _tensor_backward(func: TorchOp, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(torch.autograd.backward, tensor, gradient, **options)


@handles(torch.autograd.grad)
def _grad(
    func: TorchOp, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any
) -> tuple[Any, ...]:
    if options.get("is_grads_batched"):
        raise RaggedError("torch.autograd.grad with is_grads_batched=True does not take a Ragged")
    outputs, inputs = _listed(outputs), _listed(inputs)
    grads = iter(func(_stored(outputs), _stored(inputs), _seeds(outputs, grad_outputs), **options))
    return tuple(
        x._gradient([next(grads) for _ in x._data.tensors]) if isinstance(x, Ragged) else next(grads)
        for x in inputs
    )


@handles(Tensor.retain_grad)
def _retain_grad(func: TorchOp, x: Ragged) -> None:
    for tensor in x._data.tensors:
        tensor.retain_grad()


@handles(Tensor.register_hook)
def _register_hook(func: TorchOp, x: Ragged, hook: Callable[[Ragged], Ragged | None]) -> Any:
    if len(x._data.tensors) > 1:
        raise RaggedError(
            "register_hook needs a packed batch; register it on Ragged(batch.unbind()), and use that"
        )
    # A stand-in without values, so that the graph does not keep the batch, and with it itself, alive.
    like = x._holding([torch.empty(()).expand(x._data.tensors[0].shape)])

    def on_values(grad: Tensor) -> Tensor | None:
        changed = hook(like._holding([grad]))
        return None if changed is None else like._arranged(changed)[0]

    return x._data.tensors[0].register_hook(on_values)
