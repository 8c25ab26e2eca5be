"""`trace`: read profiler traces and say where the time goes."""

import os
from collections.abc import Iterable
from pathlib import Path

from torchgauge.errors import InputError
from torchgauge.records.atomic import check_writable
from torchgauge.records.findings import Code, Finding
from torchgauge.records.trace import TraceRecord, TraceResult
from torchgauge.traces.matching import RankCalls, match
from torchgauge.traces.model import load
from torchgauge.traces.ranks import rank_in_name, straggler
from torchgauge.traces.repair import write_repaired
from torchgauge.traces.summary import summarise

PathLike = str | os.PathLike[str]


def trace(
    *traces: PathLike | Iterable[PathLike],
    by_shape: bool = False,
    step: str | None = None,
    repair: PathLike | None = None,
) -> TraceRecord:
    """Read trace files, or folders of them, and return one result per file.

    `by_shape` adds a table of operators by input shape. `step` is the start of the name of the
    annotation that marks a step. `repair` is a path at which to write one trace again as valid JSON.
    """
    given = [
        Path(path) for each in traces for path in ([each] if isinstance(each, str | os.PathLike) else each)
    ]
    if not given:
        raise InputError("give at least one trace, or a folder of traces")
    if repair is not None:
        _check_repair(given, Path(repair))
    files = {path: files_in(path) for path in given}
    labels = file_labels([file for each in files.values() for file in each])
    results: list[TraceResult] = []
    findings: list[Finding] = []
    job: list[RankCalls] | None = [] if len(labels) > 1 else None
    for path, found in files.items():
        read, skipped = [], []
        for file in found:
            try:
                loaded = load(file, inputs=by_shape)
            except InputError as error:
                if file == path:
                    raise
                skipped.append(str(error).replace(str(file), labels[file]))
                continue
            result = summarise(loaded, labels[file], step=step, by_shape=by_shape, job=job)
            del loaded  # or two tables would be in memory while the next is read
            if result.rank is None:
                result.rank = rank_in_name(file.name)
            read.append(result)
        if not read:
            why = f": {skipped[0]}" if skipped else ""
            if any(each.is_dir() for each in path.iterdir()):
                why += " (folders within it are not searched)"
            raise InputError(f"the folder {path} holds no trace{why}")
        results += sorted(read, key=lambda result: (result.rank is None, result.rank))
        findings += [Code.SKIPPED_FILE.info(f"Skipped: {why}.", "") for why in skipped]
    if repair is not None:
        write_repaired(given[0], Path(repair))
    matched, late, doubts = match(job or [], results)
    findings[:0] = doubts
    slow = straggler(results, late)
    if slow:
        findings.insert(0, slow)
    named = slow.evidence["file"] if slow and slow.code == Code.STRAGGLER else None
    return TraceRecord(
        results=results, findings=findings, straggler=named, matched_collectives=matched, late_ranks=late
    )


def files_in(path: Path) -> list[Path]:
    """The file itself, or the visible files of a folder, whatever they are called."""
    try:
        if not path.is_dir():
            return [path]
        return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def file_labels(files: list[Path]) -> dict[Path, str]:
    """Name files by as little of their paths as tells them apart: a result should hold no home folder."""
    parts = {file: Path(os.path.abspath(file)).parts for file in files}
    depth = 1
    while len({each[-depth:] for each in parts.values()}) < len(set(parts.values())):
        depth += 1
    # A name that is not UTF-8 could not be saved as JSON.
    return {
        file: os.fsencode("/".join(each[-depth:])).decode(errors="replace") for file, each in parts.items()
    }


def _check_repair(given: list[Path], out: Path) -> None:
    source = given[0]
    if len(given) > 1 or source.is_dir():
        raise InputError("--repair takes one trace file at a time")
    if str(out) == "-" or any(path.exists() and not path.is_file() for path in (source, out)):
        raise InputError("--repair reads from a file and writes to a file, not a pipe or a folder")
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--repair {out} would overwrite the trace; choose another path")
    check_writable(out)
