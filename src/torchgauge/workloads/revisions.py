"""Git revisions as variants, each in a folder of its own. The repository is only read."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from torchgauge.errors import InputError
from torchgauge.workloads import sources
from torchgauge.workloads.sources import REF, Checkout, Plan, Source

Refs = str | Sequence[str]

WORKING_TREE = "."
_SUBMODULE = "160000"
_MOST_COPIED_FILES, _MOST_COPIED_BYTES = 1000, 2**25


class Revisions:
    """Making this refuses whatever git does not know, and changes nothing."""

    def __init__(self, source: Source, refs: Refs) -> None:
        names = refs.split(",") if isinstance(refs, str) else refs
        if (
            not isinstance(names, Sequence)
            or len(names) < 2
            or not all(isinstance(n, str) and n.strip() for n in names)
        ):
            raise InputError(
                f"--refs takes two revisions or more, as in main,HEAD or HEAD,. and not {refs!r}"
            )
        self._source, self._repository = source, _repository(source)
        self.commits: dict[str, str] = {}
        """By label. A revision that is given again, to see the noise, is numbered."""
        seen = Counter[str]()
        for name in map(str.strip, names):
            seen[name] += 1
            self.commits[name if seen[name] == 1 else f"{name} ({seen[name]})"] = self._commit(name)

    def check_out(self, folder: Path) -> dict[str, Source]:
        """The source in each revision, by label."""
        made = {}
        for number, (label, commit) in enumerate(self.commits.items()):
            root = folder.resolve() / f"revision-{number}" / self._repository.name
            root.mkdir(parents=True)
            try:
                if commit == WORKING_TREE:
                    _copy_tracked(self._repository, root)
                else:
                    _export(self._repository, commit, root, root.with_name(".index"))
                made[label] = self._source_in(root, commit)
            except OSError as error:
                raise InputError(f"cannot check {label} out in {folder.parent}: {error.strerror}") from None
        return made

    def _commit(self, name: str) -> str:
        if name == WORKING_TREE:
            return name
        try:
            return _git(self._repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")[
                0
            ].strip()
        except InputError:
            remote = _git(
                self._repository, "for-each-ref", "--format=%(refname:short)", f"refs/remotes/*/{name}"
            )
            hint = (
                f"did you mean {remote[0].split()[0]}?"
                if remote
                else "if the clone is shallow, fetch it first"
            )
            raise InputError(f"unknown revision {name!r} in {self._repository.name}: {hint}") from None

    def _source_in(self, root: Path, commit: str) -> Source:
        repository, source = self._repository, self._source
        file = Path(source.path).resolve() if source.path else None
        moved = root / file.relative_to(repository) if file and file.is_relative_to(repository) else None
        if file and moved and not moved.exists():  # it is newer than the revision, and so may its helpers be
            moved.parent.mkdir(parents=True, exist_ok=True)
            for each in {file, *file.parent.glob("*.py")}:
                if not (moved.parent / each.name).exists():
                    shutil.copy(each, moved.parent)
        _bring_untracked(repository, root, with_code=commit == WORKING_TREE)
        here = Path.cwd()
        if here.is_relative_to(repository):
            (here := root / here.relative_to(repository)).mkdir(parents=True, exist_ok=True)
        source = replace(source, checkout=Checkout(str(repository), str(root), str(here)))
        return replace(source, path=str(moved), text=sources.read_text(moved)) if moved else source


def paired(plan: Plan, revisions: dict[str, Source]) -> Plan:
    """Every case becomes a point, so that each variant is compared with itself in the other revisions."""
    if any(REF in case.point | case.variant for case in plan.cases):
        raise InputError(f"--refs adds an axis named {REF!r}, and there is one already; rename it")
    points = [
        [
            replace(case, source=source, point=case.point | case.variant, variant={REF: label})
            for label, source in revisions.items()
        ]
        for case in plan.cases
    ]
    return Plan(points, plan.file)


def _repository(source: Source) -> Path:
    """The one that holds the target, or else the current folder."""
    if not shutil.which("git"):
        raise InputError("--refs needs git, which is not installed")
    reason = ""
    for folder in (*([Path(source.path).resolve().parent] if source.path else []), Path.cwd()):
        try:
            return Path(_git(folder, "rev-parse", "--show-toplevel")[0].removesuffix("\n")).resolve()
        except InputError as error:
            reason = "" if "not a git repository" in str(error) else f" ({error})"
    raise InputError(f"--refs needs a git repository, and {source.label} is not in one{reason}")


def _export(repository: Path, commit: str, root: Path, index: Path) -> None:
    """Through an index of our own, since a worktree would be entered in the repository."""
    _git(repository, "read-tree", commit, index=index)
    _git(repository, "checkout-index", "--all", f"--prefix={root}{os.sep}", index=index)
    index.unlink()
    for entry in _git(repository, "ls-tree", "-r", "-z", commit):
        facts, _, name = entry.partition("\t")
        if facts.startswith(_SUBMODULE) and (repository / name / ".git").exists():
            _export(repository / name, facts.split()[2], root / name, index)


def _copy_tracked(repository: Path, root: Path) -> None:
    for name in set(_git(repository, "ls-files", "-z", "--recurse-submodules")):
        if (file := repository / name).is_file() or file.is_symlink():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, root / name, follow_symlinks=False)


def _bring_untracked(repository: Path, root: Path, with_code: bool) -> None:
    """Data and built extensions are in no revision, and every one needs them. New modules belong to none."""
    listing = ("ls-files", "-z", "--others", "--directory")
    new = set(_git(repository, *listing, "--exclude-standard"))
    for name in _git(repository, *listing):
        path, link = repository / name, root / name
        is_code = name in new and (path.suffix == ".py" or (path / "__init__.py").exists())
        if "__pycache__" not in link.parts and (with_code or not is_code) and not root.is_relative_to(path):
            _bring(path, link)


def _bring(path: Path, to: Path) -> None:
    """Copy what is small, so that a script's logs stay in its checkout, and link the rest."""
    to.parent.mkdir(parents=True, exist_ok=True)
    small = not os.path.lexists(to) and _is_small(path)
    if small and path.is_dir():
        to.mkdir()
    if to.is_dir() and not to.is_symlink() and path.is_dir():
        for each in path.iterdir():
            if each.name != "__pycache__":
                _bring(each, to / each.name)
    elif small and path.is_file():
        shutil.copy2(path, to)
    elif not os.path.lexists(to):
        to.symlink_to(path)


def _is_small(path: Path) -> bool:
    if path.is_symlink() or not os.access(path, os.R_OK):
        return False
    size = path.stat().st_size
    for count, each in enumerate(path.rglob("*") if path.is_dir() else ()):
        size += each.lstat().st_size
        if count >= _MOST_COPIED_FILES or size > _MOST_COPIED_BYTES:
            return False
    return size <= _MOST_COPIED_BYTES


def _git(folder: Path, *arguments: str, index: Path | None = None) -> list[str]:
    """What git prints, split at NULs."""
    # A git hook that runs us sets these for its own repository.
    variables = {
        k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    variables |= {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"} | (
        {"GIT_INDEX_FILE": str(index)} if index else {}
    )
    command = ["git", "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise InputError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return [each for each in os.fsdecode(done.stdout).split("\0") if each]
