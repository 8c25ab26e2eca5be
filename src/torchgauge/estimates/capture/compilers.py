"""Compilers are left out of a capture, which notes that the step would have used one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchgauge._torch.compiler import pose_as_compiled
from torchgauge._torch.overrides import no_script_fusion


@contextlib.contextmanager
def without_compilers() -> Iterator[set[str]]:
    """Yields the set of compilers that code has asked for."""
    used: set[str] = set()

    def compile(model: Any = None, **_: Any) -> Any:
        if model is None:
            return compile
        if isinstance(model, torch.nn.Module):
            used.add("torch.compile")
            pose_as_compiled(model)
            return model

        # Libraries decorate functions that a given model never calls.
        @functools.wraps(model)
        def eagerly(*args: Any, **kwargs: Any) -> Any:
            used.add("torch.compile")
            return model(*args, **kwargs)

        return eagerly

    def noting(call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            used.add("TorchScript")
            return call(*args, **kwargs)

        return noted

    with (
        mock.patch.object(torch, "compile", compile),
        mock.patch.object(torch.jit.ScriptFunction, "__call__", noting(torch.jit.ScriptFunction.__call__)),
        mock.patch.object(torch.ScriptMethod, "__call__", noting(torch.ScriptMethod.__call__)),
        no_script_fusion(),
    ):
        yield used
