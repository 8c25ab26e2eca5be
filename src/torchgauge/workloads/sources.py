"""Where a workload comes from, and the references that workers rebuild cases from."""

import ast
import os
import sys
from importlib.util import decode_source
from pathlib import Path

import msgspec

from torchgauge.errors import InputError, unknown
from torchgauge.records.base import Labels
from torchgauge.records.transforms import Transform
from torchgauge.workloads.definition import Workload

Target = str | os.PathLike[str] | Workload

_STUDIES = Path(__file__).parents[1] / "studies"


class Source(msgspec.Struct, frozen=True):
    """A file or a dotted module, and perhaps one workload in it.

    A file's text travels along, so that editing it during a run cannot change what is measured.
    `label` is the name for reports, and has no folder in it.
    """

    label: str
    name: str | None = None
    module: str | None = None
    path: str | None = None
    text: str = ""
    folder: str | None = None  # where to look for `module`, in place of the current folder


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


def resolve(target: Target) -> Source:
    """Find `file.py`, `file.py::name`, a dotted module, a study, or the file of a decorated function."""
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


def _study_files() -> dict[str, Path]:
    return {path.stem.replace("_", "-"): path for path in sorted(_STUDIES.glob("[!_]*.py"))}


def _of_file(path: Path, name: str | None) -> Source:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16") if data[:2] in (b"\xff\xfe", b"\xfe\xff") else decode_source(data)
        ast.parse(text, path.name)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from None
    return Source(path.name, name, path=os.path.abspath(path), text=text)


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
