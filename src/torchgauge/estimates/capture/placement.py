"""The function mode that lets code name CUDA devices while every tensor stays on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from torchgauge._torch.fakes import unwatched
from torchgauge._torch.overrides import DEVICE_PARSERS, default_device_for, function_modes
from torchgauge.estimates.capture.calls import spec_of
from torchgauge.estimates.capture.reads import Reads
from torchgauge.estimates.capture.storages import Ledger, Values, has_storage

CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_TENSOR: Any = torch.Tensor


def _stored(tensor: Any) -> list[torch.Tensor]:
    """The tensor, or those that a wrapper subclass keeps its data in."""
    if has_storage(tensor):
        return [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    parts = (getattr(tensor, name) for name in names)
    return [each for part in parts if isinstance(part, torch.Tensor) for each in _stored(part)]


class LegacyType(type):
    """Makes stand-ins for `torch.cuda.FloatTensor` and its kin, which are classes, as annotations need."""

    def __call__(cls, *args: Any) -> torch.Tensor:
        return getattr(torch, cls.__name__)(*args).cuda()


class Placement(TorchFunctionMode):
    """Turns requests for a device into notes in the ledger, and answers questions about devices from it."""

    def __init__(self, ledger: Ledger, reads: Reads, gpu: int = 0) -> None:
        super().__init__()
        self.named_gpus: set[int] = set()
        self._ledger, self._reads = ledger, reads
        self._answers: dict[Any, tuple[Any, Any]] = {
            _TENSOR.device.__get__: (torch.device("cuda", gpu), _CPU),
            _TENSOR.is_cuda.__get__: (True, False),
            _TENSOR.is_cpu.__get__: (False, True),
            _TENSOR.get_device: (gpu, -1),
        }
        self._handlers: dict[Any, Callable[..., Any]] = {
            _TENSOR.to: self._to,
            _TENSOR.cuda: lambda tensor, device=None, *_, **options: self._to(
                tensor, device or CUDA, **options
            ),
            _TENSOR.cpu: lambda tensor, **options: self._to(tensor, _CPU, **options),
            _TENSOR.type_as: lambda tensor, other: self._to(tensor, other),
            _TENSOR.type: self._type,
            _TENSOR.record_stream: lambda *_: None,
            _TENSOR.tolist: lambda tensor: self._values_of(tensor).tolist(),
            _TENSOR.numpy: lambda tensor, **options: self._values_of(tensor).numpy(**options),
            _TENSOR.__array__: lambda tensor, *args, **_: numpy.asarray(
                self._values_of(tensor).numpy(), *args
            ),
            _TENSOR.__repr__: self._show,
        }

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A mode is off inside the function that it handles, and users' code that runs there needs it."""
        with contextlib.nullcontext() if self in function_modes() else self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__module__.startswith("torchgauge.ragged") for kind in types):
            return NotImplemented  # It calls torch again on the tensors that store it, with this mode on.
        kwargs = kwargs or {}
        if answers := self._answers.get(func):
            if self._ledger.on_gpu(args[0]) and not args[0].is_meta:
                return answers[0]
            return func(*args)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args)
        if name in DEVICE_PARSERS:  # A device that is given as an index needs a driver.
            first = [torch.device("cuda", each) if type(each) is int else each for each in args[:1]]
            return func(*first, *args[1:], **kwargs)
        if handler := self._handlers.get(func):
            return handler(*args, **kwargs)
        device = kwargs.get("device")
        requested = self._wants_gpu(default_device_for(func) if device is None else device)
        if requested is not None:
            if func in (torch.as_tensor, torch.asarray) and isinstance(args[0], torch.Tensor):
                return self._to(args[0], device or CUDA, kwargs.get("dtype") or args[0].dtype)
            kwargs = kwargs | {"device": _CPU}
            if requested and func in (torch.tensor, torch.as_tensor, torch.asarray):
                return self._upload(func, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        result = self._call(func, args, kwargs, requested)
        if name == "isfinite" and has_storage(result):
            self._ledger.note(result).guess = True
        return result

    def _call(self, func: Any, args: Any, kwargs: Any, requested: bool | None) -> Any:
        ledger = self._ledger
        before = ledger.requested, ledger.ambient
        operands = (
            each[0] if isinstance(each, list | tuple) and each else each for each in (*args, *kwargs.values())
        )
        ledger.ambient = any(map(ledger.on_gpu, operands)) if requested is None else requested
        ledger.requested = requested
        try:
            return func(*args, **kwargs)
        finally:
            ledger.requested, ledger.ambient = before

    def _upload(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Python's data is put together on the host, and then copied."""
        wants_grad = kwargs.pop("requires_grad", False)
        return self._to(self._call(func, args, kwargs, False), CUDA).requires_grad_(bool(wants_grad))

    def _wants_gpu(self, device: Any) -> bool | None:
        """Whether a device argument means the GPU or the CPU; None if there is none, or it means neither."""
        if isinstance(device, torch.Tensor):
            return None if device.is_meta else self._ledger.on_gpu(device)
        if type(device) is int:
            device = torch.device("cuda", device)
        if not isinstance(device, str | torch.device):
            return None
        device = torch.device(device)
        if device.type == "cuda":
            self.named_gpus.add(device.index or 0)
        return {"cuda": self._ledger.gpu, "cpu": False}.get(device.type)

    def _to(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        target = kwargs.get("device", args[0] if args else None)
        requested = self._wants_gpu(target)
        if requested is not None:
            if "device" in kwargs:
                kwargs["device"] = _CPU
            elif not isinstance(target, torch.Tensor):
                args = (_CPU, *args[1:])
            if any(requested != self._ledger.on_gpu(each) for each in _stored(tensor)[:1]):
                kwargs["copy"] = True
                args = args[:2] if isinstance(target, torch.Tensor) else args[:3]
        result = self._call(_TENSOR.to, (tensor, *args), kwargs, requested)
        if requested is not None and not has_storage(result):
            for part in _stored(result):  # A wrapper sees no reason to move its offsets from CPU to CPU.
                self._ledger.note(part).on_gpu = requested
        return result

    def _type(self, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return tensor.type().replace("torch.", "torch.cuda." if self._ledger.on_gpu(tensor) else "torch.")
        if isinstance(dtype, LegacyType):
            return self._to(tensor, CUDA, getattr(torch, dtype.__name__).dtype)
        if isinstance(dtype, str) and ".cuda." in dtype:
            return self._to(tensor, CUDA, getattr(torch, dtype.rpartition(".")[2]).dtype)
        return tensor.type(dtype, *args, **kwargs)

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on the host, for Python to read; zeros if its values are absent."""
        if not has_storage(tensor):
            return tensor
        note = self._ledger.note(tensor)
        if note.values is not Values.EXACT:
            self._reads.add(
                "number" if tensor.is_floating_point() else "branch", note.values is Values.ABSENT
            )
        tensor = self._to(tensor, _CPU)
        if self._ledger.note(tensor).writable:
            return tensor
        zeros = numpy.zeros(max(tensor.numel(), 1) * tensor.element_size(), numpy.uint8)
        with unwatched():
            return torch.frombuffer(zeros, dtype=tensor.dtype)[: tensor.numel()].view(tensor.shape)

    def _show(self, tensor: torch.Tensor, **_: Any) -> str:
        return f"tensor(<{spec_of(tensor)}>, dtype={tensor.dtype})"
