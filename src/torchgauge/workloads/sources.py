"""Where a workload comes from, and the references that workers rebuild cases from."""

import ast
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import msgspec

from torchgauge.errors import InputError, unknown
from torchgauge.records.base import Label, Labels
from torchgauge.records.transforms import Transform
from torchgauge.workloads.definition import Workload
from torchgauge.workloads.grids import selection

Target = str | os.PathLike[str] | Workload
AsScript = str | os.PathLike[str] | bool | None
Arguments = str | Sequence[object]

REF = "ref"
"""The axis whose labels are revisions."""
_STUDIES = Path(__file__).parents[1] / "studies"


class Script(msgspec.Struct, frozen=True):
    """How to run a source as `__main__`. `step` names the function or module that makes a step."""

    arguments: tuple[str, ...] = ()
    step: str | None = None
    vary: tuple[tuple[str, tuple[Label, ...]], ...] = ()


class Checkout(msgspec.Struct, frozen=True):
    """One revision of `repository`, in the folder `root`. `folder` stands for the current one."""

    repository: str
    root: str
    folder: str


class Source(msgspec.Struct, frozen=True):
    """A file or a dotted module, and perhaps one workload in it, or else a `script`.

    A file's text travels along, so that editing it during a run cannot change what is measured.
    `label` is the name for reports, and has no folder in it.
    """

    label: str
    name: str | None = None
    module: str | None = None
    path: str | None = None
    text: str = ""
    folder: str | None = None  # where to look for `module`, in place of the current folder
    script: Script | None = None
    checkout: Checkout | None = None


class Case(msgspec.Struct, frozen=True):
    """One variant at one point."""

    source: Source
    workload: str
    point: Labels
    variant: Labels
    preset: str | None = None
    seed: int = 0
    transforms: tuple[Transform, ...] = ()


class Plan(msgspec.Struct):
    """The cases of a target: a list per point, with the baseline first."""

    points: list[list[Case]]
    file: str = ""

    @property
    def cases(self) -> list[Case]:
        return [case for point in self.points for case in point]


def studies() -> dict[str, str]:
    """The built-in studies, with the first line of each one's docstring."""
    return {
        name: (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
        for name, path in _study_files().items()
    }


def resolve(
    target: Target | None,
    script: AsScript = False,
    args: Arguments = (),
    step: str | None = None,
    vary: Mapping[str, Any] | None = None,
) -> Source:
    """Find `file.py`, `file.py::name`, a dotted module, a study, or the file of a decorated function.

    `script` is a file or "-m module" to run as a script, or True if `target` is.
    """
    if script:
        if (script is True) == (target is None):
            raise InputError("give one script to run, as in --script train.py, and its arguments after --")
        return _of_script(target if script is True else script, args, step, vary or {})
    for what, given in (("arguments after --", args), ("--step", step), ("--vary", vary)):
        if given:
            raise InputError(
                f"only a script takes {what}; add --script, or choose a workload's cases with --set"
            )
    if target is None:
        raise InputError("give a workload's file, a study, or --script train.py")
    if isinstance(target, Workload):
        return _of_object(target)
    if not isinstance(target, str | os.PathLike):
        raise InputError(
            f"expected a workload, its file or a study's name, not {type(target).__name__}; "
            "tg.compare times plain callables"
        )
    place, _, name = os.fspath(target).partition("::")
    if place in _study_files():
        return Source(place, name or None, module=f"torchgauge.studies.{place.replace('-', '_')}")
    path = Path(place).expanduser()
    if os.path.isfile(path) or place.endswith(".py") or os.sep in place:
        return _of_file(path, name or None)
    if not all(part.isidentifier() for part in place.split(".")):
        raise no_such_target(place)
    return Source(place, name or None, module=place)


def package_root(file: Path) -> tuple[Path, list[str]]:
    """The folder above the packages that hold the file, and those packages' names."""
    root, packages = file.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    return root, packages


def no_such_target(name: str) -> InputError:
    return unknown("file, module or study", name, _study_files())


def no_workload(source: Source) -> InputError:
    script = source.label if source.path else f"-m {source.label}"
    return InputError(
        f"{source.label} has no workload; to measure it as it is, use --script {script}, "
        "or else decorate a setup function with @tg.workload"
    )


def _study_files() -> dict[str, Path]:
    return {path.stem.replace("_", "-"): path for path in sorted(_STUDIES.glob("[!_]*.py"))}


def _of_file(path: Path, name: str | None) -> Source:
    return Source(path.name, name, path=os.path.abspath(path), text=read_text(path))


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16") if data[:2] in (b"\xff\xfe", b"\xfe\xff") else decode_source(data)
        ast.parse(text, path.name)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from None
    return text


def _of_script(script: object, args: Arguments, step: str | None, vary: Mapping[str, Any]) -> Source:
    if not isinstance(script, str | os.PathLike):
        raise InputError(f'a script is a file or "-m module", not a {type(script).__name__}')
    if not (step is None or (isinstance(step, str) and all(map(str.isidentifier, re.split("[.:]", step))))):
        raise InputError(f"--step takes the name of a function or a module, such as train_step, not {step!r}")
    if not isinstance(vary, Mapping):
        raise InputError(f'vary takes values by name, as in {{"workers": [0, 4]}}, not {vary!r}')
    try:
        words = shlex.split(args) if isinstance(args, str) else list(map(str, args))
    except (TypeError, ValueError):
        raise InputError(f"args must be a list of the script's arguments, not {args!r}") from None
    how = Script(tuple(words), step, tuple((axis, tuple(each)) for axis, each in selection(vary).items()))
    place = os.fspath(script)
    if os.path.basename(place.removeprefix("-m").strip()) in ("torchrun", "torch.distributed.run"):
        raise InputError(
            "give the script itself, and --ranks N; "
            "or run `torchrun ... -m torchgauge profile --script train.py`"
        )
    if not place.startswith("-m"):
        return msgspec.structs.replace(_of_file(Path(place).expanduser(), None), script=how)
    module = place[2:].strip()
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"-m takes a dotted module, not {module!r}")
    return Source(module, module=module, script=how)


def _of_object(workload: Workload) -> Source:
    module = sys.modules.get(workload.setup.__module__)
    file = getattr(module, "__file__", None)
    names = [name for name, value in getattr(module, "__dict__", {}).items() if value is workload]
    if not (module and names and file and os.path.isfile(file)):
        raise InputError(
            f"workers import a workload from its file, and {workload.name} is not at the top level of one; "
            "move it there, or use tg.compare for callables in a notebook"
        )
    return _of_file(Path(file), names[0])
