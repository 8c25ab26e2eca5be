"""The names of modules, such as `GPT.blocks.0.attn`, for every command. This module imports torch."""

import itertools
import re
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from torchgauge._torch.living import alive
from torchgauge._torch.profiler import (
    is_exported,
    is_initialised,
    path_without_wrappers,
    without_compiler_wrapper,
)

# Kineto writes names into its JSON without escaping them.
_UNWRITABLE = re.compile(r'["\\\x00-\x1f]')


class CallSite:
    """A module as one chain of callers reaches it. Without a `name`, its calls count as its caller's."""

    def __init__(self, module: nn.Module, name: str, caller: "CallSite | None") -> None:
        self.module, self.name, self.caller = weakref.ref(module), _UNWRITABLE.sub("_", name), caller
        self.callees: dict[int, CallSite] = {}
        self._paths: dict[int, tuple[weakref.ref[nn.Module], str]] | None = None

    def name_of(self, module: nn.Module) -> str | None:
        """The name of a module that this one owns."""
        if self._paths is None:
            owner = self.module()
            members = owner.named_modules() if owner is not None else ()
            self._paths = {id(each): (weakref.ref(each), path) for path, each in members}
        found = self._paths.get(id(module := without_compiler_wrapper(module)))
        if found is None or found[0]() is not module:
            return None
        return ".".join(filter(None, [self.name, _UNWRITABLE.sub("_", path_without_wrappers(found[1]))]))


class ModuleNames:
    """Names modules under the `models` or `owners` that hold them, or else under the module that calls them.

    `classes` has the class behind each name that was given out. No module is kept alive.
    """

    def __init__(self, models: Iterable[nn.Module] = (), owners: Iterable[nn.Module] = ()) -> None:
        self._roots: dict[str, CallSite] = {}
        self._outermost: dict[int, CallSite] = {}
        self._latest: dict[int, CallSite] = {}
        self.classes: dict[str, str] = {}
        self._owners = [weakref.ref(each) for each in owners]
        for model in models:
            if not any(root.name_of(model) for root in self._roots.values()):
                self._add_root(model)

    def site(self, module: nn.Module, caller: CallSite | None) -> CallSite:
        """Name a call. `caller` is the innermost running call that has a name."""
        known = caller.callees if caller else self._outermost
        site = known.get(id(module))
        if site is None or site.module() is not module:
            site = known[id(module)] = self._under(caller, module) if caller else self._at_top(module)
            if site.name:
                self._latest[id(module)], self.classes[site.name] = site, class_name(module)
        return site

    def _under(self, caller: CallSite, module: nn.Module) -> CallSite:
        # A shared module is named under whichever of its owners is calling it.
        name, owner = None, caller
        while (name := owner.name_of(module)) is None and owner.caller:
            owner = owner.caller
        if name == caller.name or (name is None and _is_generated(module)):
            return CallSite(module, "", caller)
        return CallSite(module, name or f"{caller.name}.{class_name(module)}", caller)

    def _at_top(self, module: nn.Module) -> CallSite:
        # Checkpointing calls a block again from the backward pass, where it has no caller.
        if (known := self._latest.get(id(module))) and known.module() is module:
            return known
        for root in self._roots.values():
            if name := root.name_of(module):
                return CallSite(module, name, root)
        if _is_generated(module):
            return CallSite(module, "", None)
        inner = without_compiler_wrapper(module)
        living = (each for reference in self._owners if (each := reference()) is not None)
        root = self._add_root(next((each for each in living if id(inner) in map(id, each.modules())), inner))
        return CallSite(module, root.name_of(module) or root.name, root)

    def _add_root(self, owner: nn.Module) -> CallSite:
        # A module that is made anew in every step takes over the name of the one that has gone.
        kind = class_name(owner)
        names = (kind if number == 1 else f"{kind}#{number}" for number in itertools.count(1))
        free = next(name for name in names if name not in self._roots or self._roots[name].module() is None)
        root = self._roots[free] = CallSite(owner, free, None)
        return root


def living_models() -> list[nn.Module]:
    """The modules in this process that no other owns: a step may call only their parts.

    Graphs come last, since they share their parts with the model that they were made from.
    """
    modules = alive(nn.Module)
    modules = [each for each in modules if is_initialised(each)]
    modules = [each for each in modules if without_compiler_wrapper(each) is each and not _is_generated(each)]
    owned = {id(without_compiler_wrapper(child)) for each in modules for child in each.children()}
    roots = (each for each in modules if id(each) not in owned)
    return sorted(roots, key=lambda each: (isinstance(each, torch.fx.GraphModule), class_name(each)))


def parameter_names() -> dict[int, str]:
    """Each living module's parameters by `id`, as a path from its outermost module."""
    found: dict[int, str] = {}
    for root in living_models():
        for path, parameter in root.named_parameters():
            found.setdefault(id(parameter), f"{class_name(root)}.{path_without_wrappers(path)}")
    return found


def class_name(module: nn.Module) -> str:
    """The user's class, also of a compiled or scripted module."""
    module = without_compiler_wrapper(module)
    scripted = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", "") if scripted else "") or type(module).__name__


def _is_generated(module: nn.Module) -> bool:
    """Whether this is a graph that the compiler made, and no module of the user's."""
    module = without_compiler_wrapper(module)
    if not isinstance(module, torch.fx.GraphModule) or is_exported(module):
        return False
    return type(module).__name__ in ("GraphModule", "<lambda>")
