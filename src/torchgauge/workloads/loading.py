"""Importing a workload's file or module, as Python would run it."""

import importlib
import linecache
import os
import sys
import types
from pathlib import Path

from torchgauge.errors import unknown
from torchgauge.workloads import Workload, checkouts
from torchgauge.workloads.sources import Source, no_such_target, no_workload, package_root
from torchgauge.workloads.stop import importing_workload

_modules: dict[str, types.ModuleType] = {}


def import_source(source: Source) -> types.ModuleType:
    """A process imports each source once."""
    key = source.path or source.module or ""
    if key not in _modules:
        if source.checkout:
            checkouts.enter(source.checkout)
        _modules[key] = _run_file(source) if source.path else _import(key, source.folder)
    return _modules[key]


def load(source: Source) -> dict[str, Workload]:
    """The workloads that the source names. A script has none, and is not imported."""
    if source.script:
        return {}
    module = import_source(source)
    found = {name: value for name, value in vars(module).items() if isinstance(value, Workload)}
    if not found:
        raise no_workload(source)
    if source.name:
        if source.name not in found:
            raise unknown(f"workload in {source.label},", source.name, found)
        return {source.name: found[source.name]}
    # A workload imported in order to be reused is not run, unless there is no other.
    own = {name: each for name, each in found.items() if each.setup.__module__ == module.__name__} or found
    first_names = {id(each): name for name, each in reversed(own.items())}
    return {name: each for name, each in own.items() if first_names[id(each)] == name}


def remember_text(path: str, text: str) -> None:
    """Tracebacks and TorchScript read source through linecache, which keeps an entry that has no date."""
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)


def _import(name: str, folder: str | None) -> types.ModuleType:
    if not name.startswith("torchgauge."):
        sys.path.insert(0, folder or os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise no_such_target(name) from None
        raise


def _run_file(source: Source) -> types.ModuleType:
    path = Path(source.path or "")
    root, packages = package_root(path)
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root)])
    # After the standard library, which a stray file must not hide, and before an installed copy.
    installed = (at for at, each in enumerate(sys.path) if each.endswith(("site-packages", "dist-packages")))
    sys.path.insert(next(installed, len(sys.path)), os.getcwd())
    sys.argv = [str(path)]

    name = ".".join([*packages, path.stem.replace(".", "_")])
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_workload"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = str(path), ".".join(packages)
    remember_text(str(path), source.text)
    with importing_workload():
        exec(compile(source.text, path, "exec", dont_inherit=True), vars(module))
    return module
