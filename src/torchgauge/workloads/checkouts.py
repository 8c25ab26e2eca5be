"""Making a worker find the repository's code in one checkout, however else it is installed."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from torchgauge.workloads.scripts.reading import is_library
from torchgauge.workloads.sources import Checkout

_KEPT = ("torch", "torchgauge", "__main__")


@functools.cache
def enter(checkout: Checkout) -> None:
    os.chdir(checkout.folder)
    sys.dont_write_bytecode = True  # some folders are links into the working tree
    tops = [
        folder for folder in (checkout.folder, checkout.root, f"{checkout.root}/src") if os.path.isdir(folder)
    ]
    sys.path[:] = dict.fromkeys([*tops, *(_moved(checkout, each) or each for each in sys.path)])
    # For the processes that the code starts by itself.
    inherited = (
        _moved(checkout, each) or each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*tops, *inherited]))
    sys.meta_path.insert(0, _Redirection(checkout))
    # The fork server may have imported it, if a library does.
    own = {file.parent.name for top in tops for file in Path(top).glob("*/__init__.py")}
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__") or ""
        if top not in (*_KEPT, *sys.stdlib_module_names) and (top in own or _moved(checkout, file)):
            del sys.modules[name]


def _moved(checkout: Checkout, path: str) -> str | None:
    """The counterpart of a path into the working tree. An environment that lies there is no part of it."""
    if not os.path.isabs(path) or is_library(path) or Path(path).is_relative_to(checkout.root):
        return None
    if not (real := Path(path).resolve()).is_relative_to(checkout.repository):
        return None
    return str(checkout.root / real.relative_to(checkout.repository))


class _Redirection:
    """An editable install may map a package to the working tree by a finder, which `sys.path` cannot undo."""

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None or name.partition(".")[0] in _KEPT:
            return spec
        if spec.origin is None and spec.submodule_search_locations:  # a package with no __init__.py
            folders = spec.submodule_search_locations
            spec.submodule_search_locations = [_moved(self._checkout, each) or each for each in folders]
        elif moved := _moved(self._checkout, spec.origin or ""):
            if not os.path.exists(moved):
                raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
            return importlib.util.spec_from_file_location(name, moved)
        return spec
