"""The memory that kernels and libraries hold, and that no operator's result shows."""

from collections.abc import Iterator, Sequence

from torchgauge.estimates import cpu, gpu
from torchgauge.estimates.gpu_scratch import gpu_scratch
from torchgauge.operators.work import AttentionShape, Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import Allocation, Call, Event, OpLog, item_bytes

_MIB = 2**20
_LARGE_BLAS_WORKSPACE = ("hopper", "blackwell")
_WITH_BIAS = ("aten::addmm", "aten::_addmm_activation", "aten::_scaled_mm")


class Workspace(Allocation, kw_only=True):
    """`optional` marks one that a library does without when memory is short, by taking a slower kernel."""

    made_by: str
    first_use: int
    optional: bool = False


def scratch_bytes(call: Call, work: Work, device: Device) -> list[int]:
    """The buffers that a call holds while it runs, on top of its operands and results."""
    if call.place == "host":
        return []
    own = gpu_scratch(call, work, device) if device.backend == "gpu" else _on_cpu(work, device.units)
    return [size for size in (work.staged_bytes, work.scratch_bytes, *own) if size]


def workspaces(log: OpLog, works: Sequence[Work], device: Device) -> list[Workspace]:
    scratch = [scratch_bytes(call, work, device) for call, work in zip(log.calls, works, strict=True)]
    found = [
        Workspace(
            size, "temporaries", at, at + 1, module=event.module, line=event.line, stream=event.stream,
            made_by=f"workspace of {log.calls[event.call].name}", first_use=at,
            optional=works[event.call].kind == "convolution" and size != works[event.call].staged_bytes,
        )
        for at, event in enumerate(log.events)
        for size in scratch[event.call]
    ]  # fmt: skip
    if device.backend == "gpu":
        found += [*_of_blas(log, works, device), *_unfused_scores(log, works, device)]
    return found


def _of_blas(log: OpLog, works: Sequence[Work], device: Device) -> Iterator[Workspace]:
    """torch keeps one for each thread and stream that multiplies, and backward has a thread of its own."""
    sizes = {
        "cuBLAS": 32 * _MIB if device.architecture in _LARGE_BLAS_WORKSPACE else 8 * _MIB + 2**17,
        "cuBLASLt": _MIB,
    }
    firsts: dict[tuple[str, int, bool], int] = {}
    for at, event in enumerate(log.events):
        if works[event.call].kind == "matmul" and (call := log.calls[event.call]).place == "device":
            for library in list(sizes)[: 1 + (call.name in _WITH_BIAS)]:
                firsts.setdefault((library, event.stream, event.phase == "backward"), at)
    for (library, stream, _), at in firsts.items():
        yield Workspace(
            sizes[library], "temporaries", -1, len(log.events) + 1, stream=stream,
            made_by=f"{library} workspace", first_use=at,
        )  # fmt: skip


def _unfused_scores(log: OpLog, works: Sequence[Work], device: Device) -> Iterator[Workspace]:
    """The log has a fused kernel where this GPU keeps the scores, for as long as the other keeps its sums."""
    for at, event in enumerate(log.events):
        work, call = works[event.call], log.calls[event.call]
        if not isinstance(shape := work.geometry, AttentionShape) or shape.backward:
            continue
        if gpu.attention_kernel(work, device) == "math" and (died := _end_of_sums(log, event)) > at + 1:
            yield Workspace(
                gpu.unfused_attention_bytes(shape), "activations", at + 1, died, module=event.module,
                line=event.line, stream=event.stream, made_by=f"scores of {call.name}", first_use=at,
            )  # fmt: skip


def _end_of_sums(log: OpLog, event: Event) -> int:
    second_result = event.operands[len(log.calls[event.call].inputs) + 1 :][:1]
    return max((log.storages[at].died for at in second_result if at is not None), default=0)


def _on_cpu(work: Work, threads: int) -> list[int]:
    if not isinstance(shape := work.geometry, AttentionShape):
        return cpu.workspace_bytes(work, threads)
    # Each thread of the fused kernel works on a tile of scores, in float32 at least.
    rows = min(256 if shape.queries >= 768 else 64 if shape.queries >= 192 else 32, shape.queries)
    tile, size = rows * min(512, shape.keys), item_bytes(work.dtype)
    sums = 2 * tile if shape.backward else tile + rows * (2 + shape.width)
    return [threads * sums * max(size, 4), threads * tile * size * (1 + shape.backward) * (size < 4)]
