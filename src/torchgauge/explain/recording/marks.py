"""A range around every call of a module, named by the module's path.

Hooks would do, but compiled code guards on them and `nn.TransformerEncoderLayer` leaves its fast path
for them. So `Module.__call__` is wrapped instead.
"""

import gc
import itertools
import re
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchgauge._torch import profiler
from torchgauge.traces.modules import ANNOTATION_PREFIX

# Kineto writes names into its JSON without escaping them.
_UNWRITABLE = re.compile(r'["\\\x00-\x1f]')


class _Place:
    """A module as one chain of callers reaches it. Without a `label` its calls are not marked."""

    def __init__(self, module: nn.Module, name: str, caller: "_Place | None", marked: bool = True) -> None:
        self.module, self.name, self.caller = weakref.ref(module), name, caller
        self.label = ANNOTATION_PREFIX + _UNWRITABLE.sub("_", name) if marked else ""
        self.callees: dict[int, _Place] = {}
        self._paths: dict[int, tuple[weakref.ref[nn.Module], str]] | None = None

    def name_of(self, module: nn.Module) -> str | None:
        """The name of a module that this one owns."""
        if self._paths is None:
            owner = self.module()
            members = owner.named_modules() if owner is not None else ()
            self._paths = {id(each): (weakref.ref(each), path) for path, each in members}
        found = self._paths.get(id(module))
        if found is None or found[0]() is not module:
            return None
        return ".".join(filter(None, [self.name, profiler.path_without_wrappers(found[1])]))


class _Running(threading.local):
    place: _Place | None = None


class ModuleMarks:
    """Names modules under the `models` that own them, or else under the first module that calls them."""

    def __init__(self, models: Iterable[nn.Module] = (), owners: Iterable[nn.Module] = ()) -> None:
        self._roots: dict[str, _Place] = {}
        self._outermost: dict[int, _Place] = {}
        self._latest: dict[int, _Place] = {}
        self.classes: dict[str, str] = {}
        self._owners = [weakref.ref(each) for each in owners]
        for model in models:
            if not any(root.name_of(model) for root in self._roots.values()):
                self._add_root(model)

    @contextmanager
    def marking(self) -> Iterator[None]:
        call, running, outermost, place_of = nn.Module.__call__, _Running(), self._outermost, self._place_of
        compiling = torch.compiler.is_dynamo_compiling
        open_range, close_range = profiler.open_range, profiler.close_range

        def marked_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiling():
                return call(module, *args, **kwargs)
            caller = running.place
            place = (caller.callees if caller else outermost).get(id(module))
            if place is None or place.module() is not module:
                place = place_of(module, caller)
            if not place.label:
                return call(module, *args, **kwargs)
            running.place, handle = place, open_range(place.label)
            try:
                return call(module, *args, **kwargs)
            finally:
                close_range(handle)
                running.place = caller

        profiler.hide_from_compiler(marked_call, with_callees=False)
        profiler.hide_from_compiler(ModuleMarks._place_of, with_callees=True)
        with profiler.module_calls_through(marked_call):
            yield

    def _place_of(self, module: nn.Module, caller: _Place | None) -> _Place:
        if caller is None:
            place = self._outermost[id(module)] = self._name_outermost(module)
        else:
            place = caller.callees[id(module)] = self._latest[id(module)] = self._name_under(caller, module)
        if place.label:
            self.classes[place.label.removeprefix(ANNOTATION_PREFIX)] = _class_name(module)
        return place

    def _name_under(self, caller: _Place, module: nn.Module) -> _Place:
        # A shared module is named under whichever of its owners is calling it.
        name, owner = None, caller
        while (name := owner.name_of(module)) is None and owner.caller:
            owner = owner.caller
        marked = name != caller.name and (name is not None or not _is_generated(module))
        return _Place(module, name or f"{caller.name}.{_class_name(module)}", caller, marked)

    def _name_outermost(self, module: nn.Module) -> _Place:
        # Checkpointing calls a block again from the backward pass, where it has no caller.
        if (known := self._latest.get(id(module))) and known.module() is module and known.label:
            return known
        for root in self._roots.values():
            if name := root.name_of(module):
                return _Place(module, name, root)
        if _is_generated(module):
            return _Place(module, "", None, marked=False)
        living = (each for reference in self._owners if (each := reference()) is not None)
        owner = next((each for each in living if any(part is module for part in each.modules())), module)
        root = self._add_root(owner)
        return root if owner is module else _Place(module, root.name_of(module) or root.name, root)

    def _add_root(self, owner: nn.Module) -> _Place:
        # A module that is made anew in every step takes over the name of the one that has gone.
        kind = _class_name(owner)
        names = (kind if number == 1 else f"{kind}#{number}" for number in itertools.count(1))
        free = next(name for name in names if name not in self._roots or self._roots[name].module() is None)
        root = self._roots[free] = _Place(owner, free, None)
        return root


def living_models() -> list[nn.Module]:
    """The modules in this process that no other owns: a step may call only their parts."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    modules = [each for each in modules if "_modules" in vars(each) and not _is_generated(each)]
    owned = {id(child) for each in modules for child in each.children()}
    return [each for each in modules if id(each) not in owned]


def _class_name(module: nn.Module) -> str:
    module = profiler.without_compiler_wrapper(module)
    scripted = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", "") if scripted else "") or type(module).__name__


def _is_generated(module: nn.Module) -> bool:
    """Whether this is a graph that the compiler made, and no module of the user's."""
    module = profiler.without_compiler_wrapper(module)
    if not isinstance(module, torch.fx.GraphModule) or profiler.is_exported(module):
        return False
    return type(module).__name__ in ("GraphModule", "<lambda>")
