"""Finding where a script's setup ends, and where each of its steps does."""

import ast
import inspect
import os
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import reduce
from typing import Any

import torch
from torch import nn

from torchgauge._torch import stepping
from torchgauge._torch.profiler import without_compiler_wrapper
from torchgauge._torch.stepping import RAISED, Positional
from torchgauge.workloads.scripts import reading

DECORATOR = "__torchgauge_step__"
OPTIMIZER = "optimizer"

_MAKES_OPTIMIZER = re.compile(r"(^|\.)optim\.|(?i:optimi[sz]er)|(^|\.)(SGD|Adam\w*|RMSprop)$|Trainer$")
# A critic may step five times for each step of its generator. An optimizer that waits longer is not in use.
_PATIENCE = 8
_TRACERS = ("torch.jit._trace", "torch.fx._symbolic_trace", "torch.export.", "torch.onnx.")
_SURE_AFTER = 3
_MOST_SEARCHES = 50


class Losses(list[torch.Tensor]):
    """The numbers that a step differentiated."""


class Finder:
    """Calls `running` at the first call of a module, `ready` once the script has built what it trains, and
    `ended` with each step's output.

    An optimizer's step ends a step. With several, the one that completes their round does. With none, it is
    the call of the largest module that no other calls. `named` overrides all that.
    """

    def __init__(
        self,
        named: str | None,
        running: Callable[[], None],
        ready: Callable[[], None],
        ended: Callable[[Any], None],
    ) -> None:
        self.rule, self.backward_passes, self.skipped_update = "", 0, False
        self.elsewhere = False
        """Whether an optimizer stepped in another thread."""
        self.calls: Counter[str] = Counter()
        """The outermost modules that were called while we looked, by class."""
        self._named, self._ready, self._ended = named if named != OPTIMIZER else None, ready, ended
        self._running: Callable[[], None] | None = running
        self._waits, self._is_ready = named == OPTIMIZER, False
        self._thread: int | None = threading.get_ident()
        self._losses, self._output, self._scaled, self._passes = Losses(), None, False, 0

        self._unused: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._last: weakref.ref[Any] | None = None
        self._inside: list[Any] = []
        self._updating = self._differentiating = 0
        self._trains = self._updated = self._due = False

        self._looking = ExitStack()
        self._root: nn.Module | None = None
        self._others: Counter[int] = Counter()
        self._depth = self._root_depth = self._root_calls = self._function_depth = self._searches = 0
        self._found_function, self._largest, self._bypassed_at = False, 0, 0

    def install(self) -> None:
        os.register_at_fork(after_in_child=lambda: setattr(self, "_thread", None))
        stepping.watch_optimizers(self._made, self._enter_update, self._leave_update)
        stepping.watch(torch.amp.GradScaler, "step", self._enter_scaler, self._leave_update)
        stepping.watch(torch.amp.GradScaler, "scale", self._scaling)
        stepping.watch(torch.autograd, "backward", self._enter_backward, self._leave_backward)
        self._looking.enter_context(stepping.watching_modules(self._enter_module, self._leave_module))

    def stop_looking(self) -> None:
        """Keep to the module that has been found, and spare every other our hook."""
        self._looking.close()

    @property
    def has_optimizer(self) -> bool:
        return self._trains

    def is_here(self) -> bool:
        """Whether this is the script's own thread, and not a loader's worker."""
        return threading.get_ident() == self._thread

    def mark_functions(self, tree: ast.Module) -> None:
        """Decorate the script's functions that `--step` names. Nested ones can be reached no other way."""
        for name, node in _definitions(tree, ""):
            if self._named and f".{name}".endswith(f".{self._named}"):
                node.decorator_list.insert(0, ast.copy_location(ast.Name(DECORATOR, ast.Load()), node))
                self._found_function = True

    def decorate(self, function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self.decorate(function.__func__))
        self._found_function = True
        return stepping.around(function, self._enter_function, self._leave_function)

    def _set_up(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            self._ready()

    def _end(self, rule: str) -> None:
        self.rule, self.backward_passes, self._passes = rule, self._passes, 0
        output = [self._losses or self._output]
        self._losses, self._output = Losses(), None
        self._ended(output.pop())
        self.skipped_update = False

    # Optimizers

    def _made(self, optimizer: Any) -> None:
        self._trains = True
        if optimizer not in self._counts:
            self._unused.add(optimizer)
            self._last = None

    def _enter_scaler(self, args: Positional) -> None:
        """A `GradScaler` may skip the update, and the iteration is over all the same."""
        self._enter_update(args[1:], updates=False)

    def _enter_update(self, args: Positional, updates: bool = True) -> None:
        if self._named:
            return self._search(None) if self.is_here() else None
        if not (self.is_here() or self._differentiating):  # on a GPU, autograd has threads of its own
            self.elsewhere = True
            return None
        if not self._differentiating:
            self.stop_looking()
            self._set_up()
        self._updating += 1
        self._updated |= updates
        self._inside += args[:1]
        return None

    def _leave_update(self, _: Positional, result: Any) -> None:
        if self._named or not (self.is_here() or self._differentiating):
            return
        self._updating -= 1
        if self._updating:
            return
        inside, self._inside = self._inside, []
        self.skipped_update |= not self._updated
        self._updated = False
        if result is not RAISED and inside and self._completes_round(inside):
            self._due = True
            self._end_if_due()

    def _completes_round(self, inside: list[Any]) -> bool:
        """`inside` has the optimizer that the script stepped, and then those that it wraps."""
        outer = inside[0]
        self._unused -= inside
        self._counts[outer] = self._counts.get(outer, 0) + 1
        last = self._last and self._last()
        if last is None and not self._unused:
            last = outer
        elif self._counts[outer] >= _PATIENCE * (1 if last is None else 4):
            last = list(self._counts)[-1]
            self._unused.clear()
        self._last = None if last is None else weakref.ref(last)
        return last is outer

    def _end_if_due(self) -> None:
        if self._due and not self._differentiating:
            *others, last = (type(each).__name__ for each in self._counts)
            self._due, self._root = False, None
            self._counts.clear()
            rule = f"from the end of one {last}.step() to the end of the next"
            self._end(rule + (f", with {len(others) + 1} optimizers in it" if others else ""))

    def _scaling(self, args: Positional) -> None:
        if self.is_here() and args[1:]:
            self._scaled = self._note_loss(args[1])

    def _enter_backward(self, args: Positional) -> None:
        if not self.is_here():
            return
        if not self._differentiating:
            if self._named:
                self._search(None)
            elif self._trains:
                self.stop_looking()
                self._set_up()
            self._passes += 1
            if not self._scaled:
                self._note_loss(args[0])
            self._scaled = False
        self._differentiating += 1

    def _leave_backward(self, _: Positional, result: Any) -> None:
        if self.is_here():
            self._differentiating -= 1
            self._end_if_due()  # for optimizers that step inside the backward pass

    def _note_loss(self, loss: Any) -> bool:
        loss = loss[0] if isinstance(loss, tuple | list) and len(loss) == 1 else loss
        if known := isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.data)
        return known

    # Modules

    def _enter_module(self, args: Positional) -> None:
        if not self.is_here():
            return
        self._depth += 1
        module = args[0]
        if running := self._running:
            self._running = None
            running()
        if module is self._root and not self._root_depth:
            # `generate` looks `__call__` up once, which it did before the root was chosen.
            self._bypassed_at = self._depth
            self._enter_root(args)
        elif self._named:
            self._search(module)
        elif self._depth == 1 and not self._root_depth and not _is_tracing() and (size := _size(module)):
            self.calls[_class_name(module)] += 1
            if self._trains:
                if torch.is_grad_enabled():  # and not an evaluation before the training
                    self.stop_looking()
                    self._set_up()
            elif not self._waits:
                self._consider(module, size)

    def _leave_module(self, args: Positional, result: Any) -> None:
        if self.is_here():
            if self._depth == self._bypassed_at:
                self._bypassed_at = 0
                self._leave_root(args, result)
            self._depth -= 1
            if args[0] is self._root and self._root_calls == 1:
                self._output = result

    def _consider(self, module: nn.Module, size: int) -> None:
        """A larger module takes over, and so does one that loops while the largest stands idle."""
        if self._root is None:
            to_come = reading.calls_to_come(reading.stack(), surely=True)
            self._waits = any(map(_MAKES_OPTIMIZER.search, to_come))
            if self._waits:
                return
        self._others[id(module)] += 1
        loops = self._others[id(module)] >= _PATIENCE
        if module is not self._root and (loops or size > self._largest):
            self._largest = max(size, self._largest)
            self._choose(module)

    def _choose(self, module: nn.Module, running: bool = True) -> None:
        self._root, self._root_calls = module, int(running)
        self._others.clear()
        stepping.watch_module(module, self._enter_root, self._leave_root)
        if running:
            self._set_up()

    def _enter_root(self, args: Positional) -> None:
        module: nn.Module = args[0]
        if self.is_here() and module is self._root:
            self._root_depth += 1
            if self._root_depth > 1 or self._differentiating:  # checkpointing calls it again
                return
            self._root_calls += 1
            self._others.clear()
            if self._root_calls == _SURE_AFTER or self._named:
                self.stop_looking()
            if self._root_calls == 1:
                self._set_up()
            elif self._named or not self._trains:
                self._end(f"from one call of {_class_name(module)} to the next")

    def _leave_root(self, args: Positional, result: Any) -> None:
        if self.is_here() and args[0] is self._root:
            self._root_depth -= 1
            if not self._differentiating:
                self._output = result

    # What --step names

    def _search(self, module: nn.Module | None) -> None:
        """Look for the name from where the script now is, which may be inside the very function."""
        assert self._named
        if self._found_function or self._root is not None:
            return
        if module is not None and _class_name(module) == self._named.rpartition(".")[2]:
            self._choose(module)
            return
        if self._depth > (module is not None) or self._searches >= _MOST_SEARCHES:
            return
        self._searches += 1
        self.calls.update([_class_name(module)] if module is not None else [])
        for owner, name in _owners(self._named, module):
            found = getattr(owner, name)
            if isinstance(found, nn.Module):
                self._choose(found, running=found is module)
                return
            if callable(found) and not inspect.isclass(found):
                self._replace(owner, name)
                return

    def _replace(self, owner: Any, name: str) -> None:
        if not (inspect.ismodule(owner) or inspect.isclass(owner) or name in getattr(owner, "__dict__", {})):
            owner = type(owner)
        plain = inspect.getattr_static(owner, name)
        watched = self.decorate(plain)
        setattr(owner, name, watched)
        for importer in reading.users_modules():
            vars(importer).update({alias: watched for alias, each in vars(importer).items() if each is plain})
        self.stop_looking()
        self._set_up()

    def _enter_function(self, _: Positional) -> None:
        if self.is_here():
            self._function_depth += 1
            self.stop_looking()
            self._set_up()

    def _leave_function(self, _: Positional, result: Any) -> None:
        if self.is_here():
            self._function_depth -= 1
            if not self._function_depth and result is not RAISED:
                self._output = result
                self._end(f"from one return of {self._named}() to the next")


def _size(module: nn.Module) -> int:
    """Losses and image transforms are modules too, and have no weights."""
    lazy = nn.parameter.is_lazy  # type: ignore[attr-defined]
    weights = sum(1 if lazy(each) else each.numel() for each in module.parameters())
    # A frozen or quantized model has them where `parameters` does not look.
    hidden = (
        isinstance(m, torch.jit.ScriptModule) or ".quantized." in type(m).__module__ for m in module.modules()
    )
    return weights or int(any(hidden))


def _is_tracing() -> bool:
    """Whether the call is torch's own, to make a graph of the model."""
    return any(str(frame.f_globals.get("__name__")).startswith(_TRACERS) for frame in reading.frames())


def _class_name(module: nn.Module) -> str:
    return type(without_compiler_wrapper(module)).__name__


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.FunctionDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        named = isinstance(child, ast.FunctionDef | ast.ClassDef)
        yield from _definitions(child, f"{prefix}{child.name}." if named else prefix)  # type: ignore[attr-defined]


class _Variables:
    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)


def _owners(path: str, module: nn.Module | None) -> Iterator[tuple[Any, str]]:
    """The objects that have what a dotted name may mean, each with the name's last part."""
    *way, name = path.replace(":", ".").split(".")
    running = [frame for frame in reading.frames() if frame.f_code.co_name != "<module>"]
    selves = [each for frame in running if (each := frame.f_locals.get("self")) is not None]
    users = [_Variables(frame.f_locals) for frame in running if reading.is_users(frame.f_code.co_filename)]
    classes = {kind.__name__: type(each) for each in [*selves, module] for kind in type(each).__mro__}
    starts = [
        *reading.users_modules(),
        *users,
        *([_Variables(classes), _Variables(sys.modules)] if way else []),
        *([] if module is None else [without_compiler_wrapper(module)]),
        *(each for each in selves if not type(each).__module__.startswith("torchgauge")),
    ]
    for start in starts:
        with suppress(AttributeError):
            owner = reduce(getattr, way, start)
            # A function in a frame's variables cannot be replaced there.
            if isinstance(getattr(owner, name), nn.Module) or not isinstance(owner, _Variables):
                yield owner, name
