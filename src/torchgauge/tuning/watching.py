"""Surveying a step by running it in this worker."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from torchgauge._torch import compiler, settings
from torchgauge._torch.living import alive
from torchgauge._torch.modes import OperatorMode
from torchgauge._torch.profiler import without_compiler_wrapper
from torchgauge.measure.timing import open_timer
from torchgauge.operators.classes import operator_class
from torchgauge.operators.naming import CallSite, ModuleNames, living_models
from torchgauge.tuning.survey import Model, Survey, models_of, with_variables
from torchgauge.tuning.variables import Variables
from torchgauge.workers import machine
from torchgauge.workers.load import usable_cpus
from torchgauge.workloads.scripts.facts import ScriptEnded
from torchgauge.workloads.sources import Case
from torchgauge.workloads.transforming import optimizers, weights

_PRODUCTS = ("matmul", "convolution", "attention")
_WHOLE_LAYERS = re.compile("transformer|attention|rnn|lstm|gru")
_MOST_CALLS, _ENOUGH_S = 8, 0.3


def survey(case: Case, device_name: str) -> Survey:
    loaders = _note_loaders()
    timer = open_timer(case, device_name)
    with compiler.eagerly():
        timer.advance(1)
        devices = machine.devices_in_use(timer.device)
        structure, clock = _Structure(), _Clock(devices)
        with structure.watching(), suppress(Exception), _Operators(clock) as operators:
            timer.advance(1)
        calls, seconds = 0, dict[str, float]()
        with clock.phases(), suppress(ScriptEnded):
            while calls < _MOST_CALLS and clock.seconds["step"] < _ENOUGH_S:
                with clock.timing("step"):
                    timer.advance(1)
                calls, seconds = calls + 1, dict(clock.seconds)  # What follows a script's loop is no step.
    step_s = seconds.pop("step")
    shares = {name: each / step_s for name, each in seconds.items()}
    shares["outside"] = max(0.0, 1 - sum(shares.values()))
    # Waiting for each operator stretches them all, so they are never counted as more than the step.
    whole_s = max(step_s / calls, sum(operators.seconds.values()))
    shares |= {name: each / whole_s for name, each in operators.seconds.items() if name in _PRODUCTS}

    kind = devices[0].type if devices else "cpu"
    flags, threads = settings.numeric_settings(), torch.get_num_threads()
    found = Survey(
        device=kind,
        models=structure.models(),
        shares=shares,
        is_script=case.source.script is not None,
        trains="backward" in shares,
        in_inference_mode=structure.in_inference_mode,
        float32_products=operators.float32_products,
        scales_loss=any(each.is_enabled() for each in alive(torch.amp.GradScaler)),
        optimizers=structure.optimizers(kind),
        loader_workers=max((each.num_workers for each in loaders), default=None),
        pinned=all(each.pin_memory for each in loaders),
        half_dtypes=settings.half_dtypes(kind),
        can_tf32=kind == "cuda" and torch.cuda.is_tf32_supported() and not flags["tf32_matmul"],
        can_benchmark=kind == "cuda" and not (flags["cudnn_benchmark"] or flags["deterministic"]),
        threads=sorted({1, max(threads // 2, 1), len(usable_cpus())} - {threads}) if kind == "cpu" else [],
    )
    timer.finish()
    return found


def _note_loaders() -> list[DataLoader[Any]]:
    """A list that gets each loader of a map-style dataset. A loop keeps only the iterator alive."""
    loaders, original = list[DataLoader[Any]](), DataLoader.__iter__

    def noting(loader: DataLoader[Any]) -> Any:
        if not isinstance(loader.dataset, IterableDataset) and loader not in loaders:
            loaders.append(loader)
        return original(loader)

    DataLoader.__iter__ = noting  # type: ignore[method-assign, assignment]
    return loaders


class _Clock:
    def __init__(self, devices: list[torch.device]) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._devices, self._depth, self._began = devices, 0, 0.0

    def now(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = self.now()
        yield
        self.seconds[name] += self.now() - began

    @contextmanager
    def phases(self) -> Iterator[None]:
        """Time the outermost calls of modules, backward passes and optimizers."""
        backward = torch.autograd.backward

        def timed_backward(*args: Any, **kwargs: Any) -> None:
            self._enter()
            backward(*args, **kwargs)
            self._leave("backward")

        with (
            mock.patch.object(torch.autograd, "backward", timed_backward),
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(
                lambda module, *_: self._leave("forward" if _has_weights(module) else None), always_call=True
            ),
            register_optimizer_step_pre_hook(self._enter),
            register_optimizer_step_post_hook(lambda *_: self._leave("optimizer")),
        ):
            yield

    def _enter(self, *_: Any) -> None:
        if not self._depth:
            self._began = self.now()
        self._depth += 1

    def _leave(self, name: str | None) -> None:
        if self._depth == 1 and name:
            self.seconds[name] += self.now() - self._began
        self._depth = max(0, self._depth - 1)  # a script may have paused inside a call


class _Operators(OperatorMode):
    def __init__(self, clock: _Clock) -> None:
        super().__init__()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.float32_products, self._clock = False, clock

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        kind = operator_class(f"aten::{name}").name.lower()
        if (kind in _PRODUCTS or _WHOLE_LAYERS.search(name)) and args and isinstance(args[0], torch.Tensor):
            self.float32_products |= args[0].dtype == torch.float32
        began = self._clock.now()
        result = func(*args, **kwargs)
        self.seconds[kind] += self._clock.now() - began
        return result


class _Structure:
    """The modules and optimizers that a call uses, and the user's names for them."""

    def __init__(self) -> None:
        self.in_inference_mode = False
        self._roots = living_models()
        self._names = ModuleNames(owners=self._roots)
        self._stack: list[CallSite | None] = []
        self._modules: dict[str, nn.Module] = {}
        self._variables = Variables()
        self._floats: dict[int, bool] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(lambda each, *_: self._variables.note(each)))
            yield

    def models(self) -> list[Model]:
        found = models_of({name: self._names.classes[name] for name in self._modules})
        found = [each for each in found if _has_weights(self._modules[each.name])]
        for model in found:
            module = self._modules[model.name]
            root = next((each for each in self._roots if any(m is module for m in each.modules())), module)
            model.classes = {path: kind for path, kind in model.classes.items() if _owns(module, path)}
            model.image_dims = {
                each.weight.dim()
                for each in module.modules()
                if isinstance(each, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d)
                and each.weight.stride(1) != 1
            }
            model.place = replace(
                model.place,
                size=weights(root),
                returns_floats=self._floats.get(id(module), False),
                caches=_caches(module),
            )
        known = {each.name: self._variable_of(each) for each in found}
        return with_variables(found, known)

    def optimizers(self, device: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for number, each in enumerate(optimizers(), 1):
            group = each.param_groups[0]
            kinds = [] if group.get("fused") else [k for k in ("fused", "foreach") if k in each.defaults]
            in_use = group.get("foreach") or (group.get("foreach") is None and device == "cuda")
            name = self._variables.of(each) or f"optimizer{f'_{number}' * (number > 1)}"
            found[name] = [kind for kind in kinds if not (kind == "foreach" and in_use)]
        return found

    def _variable_of(self, model: Model) -> str:
        """Workers change the module inside `torch.compile`'s wrapper, so the printed lines must too."""
        module = self._modules[model.name]
        variable, inner = self._variables.of(module), without_compiler_wrapper(module)
        if not variable or inner is module or model.place.path:
            return variable
        return next(f"{variable}.{path}" for path, each in module.named_modules() if each is inner)

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        caller = self._stack[-1] if self._stack else None
        site = self._names.site(module, caller)
        self._stack.append(site if site.name else caller)
        if site.name:
            self._modules.setdefault(site.name, module)
        if caller is None:
            self._variables.note(module)
            self.in_inference_mode |= torch.is_inference_mode_enabled()

    def _leave(self, module: nn.Module, _inputs: Any, output: Any) -> None:
        floats = isinstance(output, torch.Tensor) and output.dtype == torch.float32
        self._floats[id(module)] = self._floats.get(id(module), True) and floats
        del self._stack[-1:]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _caches(model: nn.Module) -> tuple[str, ...]:
    """The outermost holder of each configuration that turns a cache on."""
    found: dict[int, str] = {}
    for path, each in model.named_modules():
        if getattr(config := getattr(each, "config", None), "use_cache", None) is True:
            found.setdefault(id(config), path)
    return tuple(found.values())


def _owns(module: nn.Module, path: str) -> bool:
    try:
        return module.get_submodule(path) is not None
    except AttributeError:
        return False
