"""Everything that makes torch choose and answer as it would on the device, with nothing real to run on."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from torchgauge._torch import overrides, sparse
from torchgauge._torch.control_flow import plain_control_flow
from torchgauge._torch.cuda_attention import answering_for_kernels
from torchgauge._torch.cuda_kernels import cuda_preludes, cuda_routes
from torchgauge._torch.fakes import Operator, spelled_out, spelled_out_routes, watched
from torchgauge._torch.fast_paths import FastPaths
from torchgauge._torch.flex import flex_attention
from torchgauge.estimates.capture.attention import AttentionChoices
from torchgauge.estimates.capture.autocast import cuda_autocast
from torchgauge.estimates.capture.cuda_api import pretend_cuda
from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.placement import Placement
from torchgauge.estimates.capture.storages import Ledger, Values
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call

_SYNCHRONIZE = Call("cuda::synchronize", (), (), tag="view", waits=True)
_ENVIRONMENT = {
    # Modes belong to one thread, and transformers would load a checkpoint, for real, in others.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    # Seeing a GPU, it would download kernels for it, which cannot run here.
    "USE_HUB_KERNELS": "0",
}


@contextlib.contextmanager
def pretend_machine(
    device: Device, ledger: Ledger, operators: Operators, placement: Placement
) -> Iterator[list[str]]:
    """Yields the list of the questions asked so far that another GPU would answer otherwise."""

    def has_values(tensor: torch.Tensor) -> bool:
        return ledger.note(tensor).values is Values.EXACT

    def in_python(operator: Operator, args: Any, kwargs: Any) -> Any:
        with watched(), placement.resumed(), operators:
            return spelled_out(operator)(*args, **kwargs)

    operators.guests["torch_nn"] = in_python  # such as the chunked linear layer with its loss
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        fast_paths, attention = FastPaths(ledger.on_gpu), AttentionChoices(device.architecture, ledger)
        operators.routes = fast_paths.routes() | spelled_out_routes() | sparse.ROUTES
        if ledger.gpu:
            operators.details = attention.details()
            operators.routes |= cuda_preludes(ledger.on_gpu)
            routes = cuda_routes(ledger.on_gpu, attention.run)
            operators.routes |= routes  # for inference mode, which skips autograd's kernels
            enter(overrides.kernels("AutogradCPU", routes))
            enter(cuda_autocast(ledger))
            enter(overrides.around_saving_hooks(placement.resumed))
            enter(overrides.devices_as_python_sees_them())
        enter(mock.patch.object(torch.overrides, "has_torch_function", _overridden_by_subclass))
        enter(fast_paths.packing())
        enter(answering_for_kernels(attention.has_kernel))
        enter(plain_control_flow())
        enter(flex_attention(torch.compiler.is_compiling, has_values, operators.unlogged))
        enter(mock.patch.dict(os.environ, _ENVIRONMENT))
        yield enter(pretend_cuda(device, ledger, lambda: operators.mark(_SYNCHRONIZE)))


def _overridden_by_subclass(values: Any) -> bool:
    """`has_torch_function` without our mode, which would otherwise turn off the attention fast paths."""
    return any(
        isinstance(each, torch.Tensor) and type(each) not in (torch.Tensor, torch.nn.Parameter)
        for each in values
    )
