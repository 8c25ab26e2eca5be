"""A workload's file together with the neighbours that it imports: what is fingerprinted, and shipped."""

import ast
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from torchgauge.workloads.sources import Source, no_workload, package_root


class Bundle(msgspec.Struct, frozen=True):
    """Source files by their path under the top of the workload's package; `main` is the workload's own."""

    main: str
    files: dict[str, bytes]

    def digest(self) -> str:
        """Changes with the code, and not with a checkout's line endings."""
        texts = sorted((name, data.replace(b"\r\n", b"\n")) for name, data in self.files.items())
        return hashlib.sha256(msgspec.msgpack.encode(texts)).hexdigest()

    def unpack(self, folder: Path) -> Path:
        """Write the files under `folder`, and give the path of the workload's."""
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder / self.main


def bundle(source: Source, file: str) -> Bundle:
    """Follow `import` statements, including those inside functions, as far as they stay in the folder."""
    main = Path(file)
    root, _ = package_root(main)
    if source.module:  # its name says how deep it lies, even in packages with no __init__.py
        root = main.parents[source.module.count(".") + (main.name == "__init__.py")]
    files = {main: source.text.encode() if source.path else main.read_bytes()}
    waiting = [] if (source.module or "").startswith("torchgauge.") else [main]
    while waiting:
        path = waiting.pop()
        packages = [folder / "__init__.py" for folder in path.parents if root in folder.parents]
        for found in [*packages, *_imported(path, files[path], [main.parent, root])]:
            if found not in files and found.is_relative_to(root) and found.is_file():
                files[found] = found.read_bytes()
                waiting.append(found)
    named = {path.relative_to(root).as_posix(): data for path, data in files.items()}
    return Bundle(main.relative_to(root).as_posix(), named)


def refuse_script(source: Source) -> None:
    """Importing a script would run it. So one that cannot hold a workload is refused by its text."""
    file = Path(source.path or Path(*(source.module or "").split(".")).with_suffix(".py").absolute())
    if not file.is_file():
        return
    found, trees = bundle(source, str(file)), {}
    for name, code in found.files.items():
        with suppress(SyntaxError, ValueError):
            trees[name] = ast.parse(source.text if source.path and name == found.main else code)
    words = {word for tree in trees.values() for word in _names(tree)}
    may_hold_one = any(word.lower() == "workload" or "torchgauge.studies" in word for word in words)
    if found.main in trees and not may_hold_one and _does_work(trees[found.main]):
        raise no_workload(source)


def _names(tree: ast.Module) -> set[str]:
    return {
        str(getattr(node, field, "")) for node in ast.walk(tree) for field in ("id", "attr", "name", "module")
    }


def _does_work(tree: ast.Module) -> bool:
    """As it is imported. Calls before its last import, such as those that set `sys.path`, do not count."""
    names = _names(tree)
    loops = any(isinstance(node, ast.For | ast.While) for node in ast.walk(tree)) or names & {"train", "fit"}
    if "torchgauge" in names and not loops:  # a workload that lacks its decorator
        return False
    last = max(
        (each.lineno for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)), default=0
    )
    running = (each for each in tree.body if not isinstance(each, ast.FunctionDef | ast.ClassDef))
    return any(
        isinstance(node, ast.For | ast.While) or (isinstance(node, ast.Call) and node.lineno >= last)
        for each in running
        for node in ast.walk(each)
    )


def _imported(path: Path, code: bytes, search: list[Path]) -> Iterator[Path]:
    """Every file that an import in this code could mean."""
    with suppress(SyntaxError, ValueError, IndexError):  # the worker that imports it will say what is wrong
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                folders, names = search, [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                folders = [path.parents[node.level - 1]] if node.level else search
                names = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
            else:
                continue
            for folder in folders:
                for parts in (name.split(".") for name in names):
                    for end in range(1, len(parts) + 1):
                        yield folder.joinpath(*parts[:end], "__init__.py")
                        yield folder.joinpath(*parts[:end]).with_suffix(".py")
