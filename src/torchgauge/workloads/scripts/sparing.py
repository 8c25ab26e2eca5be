"""Sparing the checkpoints that are on disk from a script whose own saves are skipped.

After saving, scripts copy the file over their best one, rename it into place, or remove older ones.
"""

import builtins
import functools
import io
import os
import re
import shutil
from collections.abc import Callable
from typing import Any

_CHECKPOINT = re.compile(
    r"\.(pt|pth|safetensors|bin|pkl|onnx)(\.(tar|gz|tmp|bak))?$|checkpoint|ckpt", re.IGNORECASE
)
_CACHES = ("/.cache/", "__pycache__", "torchinductor")
_PATHS = ("src", "dst", "path")
_CHANGERS = {
    os: ("remove", "unlink", "rename", "replace"),
    shutil: ("copyfile", "copy", "copy2", "copytree", "move", "rmtree"),
}


class Sparing:
    """`skips` is asked before each change to a checkpoint, and says whether to leave it out."""

    def __init__(self, skips: Callable[[], bool]) -> None:
        self._skips, self._unwritten = skips, set[str]()

    def install(self) -> None:
        for module, names in _CHANGERS.items():
            for name in names:
                setattr(module, name, self._changing(getattr(module, name)))
        builtins.open = io.open = self._opening(io.open)

    def not_written(self, *arguments: Any) -> None:
        """What a skipped save was given. Such a file is stale or empty, whatever its name."""
        self._unwritten.update(filter(None, map(_path, arguments)))

    def _is_checkpoint(self, path: str) -> bool:
        if any(part in path for part in _CACHES):
            return False
        return path in self._unwritten or bool(_CHECKPOINT.search(os.path.basename(path)))

    def _holds_checkpoint(self, path: str) -> bool:
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        return self._is_checkpoint(path) or any(map(self._is_checkpoint, inside))

    def _changing(self, change: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(change)
        def spare(*args: Any, **kwargs: Any) -> Any:
            # With a folder's descriptor, it is a part of `rmtree`, which has been let through.
            paths = () if kwargs.get("dir_fd") else map(_path, (*args[:2], *map(kwargs.get, _PATHS)))
            if any(map(self._holds_checkpoint, filter(None, paths))) and self._skips():
                return args[1] if args[1:] else kwargs.get("dst")
            return change(*args, **kwargs)

        return spare

    def _opening(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def spare(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if "w" in mode and (path := _path(file)) and self._is_checkpoint(path) and self._skips():
                self._unwritten.add(path)
                file = os.devnull
            return plain(file, mode, *args, **kwargs)

        return spare


def _path(value: Any) -> str | None:
    return os.path.abspath(os.fsdecode(value)) if isinstance(value, str | bytes | os.PathLike) else None
