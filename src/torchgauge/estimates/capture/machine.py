"""Everything that makes torch choose and answer as it would on the device, with nothing real to run on."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from torchgauge._torch import overrides
from torchgauge._torch.cuda_kernels import cuda_routes
from torchgauge._torch.fast_paths import fast_path_routes
from torchgauge.estimates.capture.autocast import cuda_autocast
from torchgauge.estimates.capture.cuda_api import pretend_cuda
from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.placement import Placement
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.records.device import Device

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
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        operators.routes = fast_path_routes(ledger.gpu)
        if ledger.gpu:
            routes = cuda_routes(ledger.on_gpu)
            operators.routes |= routes  # for inference mode, which skips autograd's kernels
            enter(overrides.kernels("AutogradCPU", routes))
            enter(cuda_autocast(ledger))
            enter(overrides.around_saving_hooks(placement.resumed))
            enter(overrides.devices_as_python_sees_them())
        enter(mock.patch.object(torch.overrides, "has_torch_function", _overridden_by_subclass))
        enter(overrides.no_nested_fast_path())
        enter(mock.patch.dict(os.environ, _ENVIRONMENT))
        yield enter(pretend_cuda(device, ledger))


def _overridden_by_subclass(values: Any) -> bool:
    """`has_torch_function` without our mode, which would otherwise turn off the attention fast paths."""
    return any(
        isinstance(each, torch.Tensor) and type(each) not in (torch.Tensor, torch.nn.Parameter)
        for each in values
    )
