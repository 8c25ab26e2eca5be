"""Findings about what the traced program does. Nearly all state the time at stake in a step."""

from collections.abc import Callable

import numpy as np

from torchgauge import units
from torchgauge.operators.classes import FUSED_KERNEL, Class
from torchgauge.records.answer import weight
from torchgauge.records.findings import Code, Finding
from torchgauge.traces.budget import Budget, Part
from torchgauge.traces.events import Ints, Mask, distinct
from torchgauge.traces.evidence import NOTABLE, Evidence
from torchgauge.traces.growth import memory_growth
from torchgauge.traces.intervals import union
from torchgauge.traces.layouts import layout_transposes, misaligned_matmuls
from torchgauge.traces.model import Trace, among
from torchgauge.traces.nesting import follow, nearest
from torchgauge.traces.optimizers import unfused_optimizer

# Shares of the step at which a finding fires.
_TRACE_OF = 0.01
_LARGE = 0.10
_DOMINANT = 0.25

# The profiler makes a host about this much slower, so waiting for the host ranks at less than it shows.
_HOST_STRETCH = 2
_SHORT_KERNEL_NS = 50_000
_SCALAR_NS = 20_000
_MANY_KERNELS = 10
_LONG_CHAIN = 4
_FUSED = rf"{FUSED_KERNEL}|.*multi_tensor_apply|aten::_foreach"
HOST_PARTS = [Part.RUNTIME, Part.OPERATORS, Part.PYTHON]


def diagnose(trace: Trace, budget: Budget) -> list[Finding]:
    """Run every check; the finding with the most at stake comes first."""
    evidence = Evidence(trace, budget)
    if not evidence.total:
        return []
    # With part of the device's events cut off, its missing work would pass for idle time.
    had_device = not evidence.on_cpu or bool(trace.events.device_names)
    checks = (_compilation,) if trace.events.truncated and had_device else _CHECKS
    findings = [finding for check in checks if (finding := check(evidence))]
    return sorted(findings, key=lambda finding: -weight(finding))


def _input_wait(e: Evidence) -> Finding | None:
    ns = e.parts[Part.INPUT]
    if ns < NOTABLE * e.total:
        return None
    in_process = bool(e.events.named(r".*_SingleProcessDataLoaderIter").any())
    advice = (
        "The DataLoader runs in the training process: set num_workers above 0"
        if in_process
        else "Load ahead in more worker processes (num_workers, persistent_workers=True)"
    )
    return e.finding(
        Code.INPUT_WAIT,
        ns,
        f"Waiting for input takes {e.cost(ns)}{', with the device idle' if e.on_device else ''}.",
        f"{advice}, or make decoding and augmentation cheaper.",
        loads_in_process=in_process,
    )


def _launch_bound(e: Evidence) -> Finding | None:
    if not e.on_device:
        return None
    ns, kernels = e.starved
    if ns < _DOMINANT * e.total or len(kernels) < _MANY_KERNELS:
        return None
    median = float(np.median(e.events.duration_ns[kernels]))
    if median > _SHORT_KERNEL_NS:
        return None
    return e.finding(
        Code.LAUNCH_BOUND,
        ns,
        f"Launch-bound: the device waits {e.cost(ns)} for the host to launch kernels that run for a "
        f"median of {units.microseconds(median / 1000)}.",
        'Launch fewer, larger kernels: CUDA graphs (torch.compile with mode="reduce-overhead"), fusion or a '
        "larger batch. The profiler slows the host, so confirm the gain without it.",
        late_launches=len(kernels),
        median_kernel_us=median / 1000,
        weight=float(ns / e.total / _HOST_STRETCH),
    )


def _device_idle(e: Evidence) -> Finding | None:
    """Idle time that the more specific checks leave unexplained."""
    if not e.on_device or not (e.trace.origin >= 0).any():
        return None
    ns = e.parts[HOST_PARTS].sum() - (e.starved[0] if _launch_bound(e) or _synchronisation(e) else 0)
    if ns < 2 * _DOMINANT * e.total or (ns := ns - e.dry_ns.sum()) < _DOMINANT * e.total:
        return None
    # A slow runtime call (an allocation, a first launch) is at fault itself, not its operator.
    host = np.flatnonzero((e.budget.part == Part.RUNTIME) | (e.budget.part == Part.OPERATORS))
    largest = e.largest(e.budget.row[host], e.budget.ns[host], by_operator=False)
    in_python = 2 * e.parts[Part.PYTHON] > e.parts[HOST_PARTS].sum()
    return e.finding(
        Code.DEVICE_IDLE,
        ns,
        f"The device is idle for {e.cost(ns)} while the host works"
        f"{', mostly outside any operator' if in_python else e.mostly(largest, ns)}.",
        "Warm up before the capture if this is start-up; otherwise move that work to the device or out "
        "of the loop. With with_stack=True, Perfetto shows which Python code it is.",
        host_operators_us=largest,
        weight=float(ns / e.total / _HOST_STRETCH),
    )


def _unrecorded_work(e: Evidence) -> Finding | None:
    ns = e.parts[Part.SYNCHRONISATION]
    if not e.on_device or ns < _DOMINANT * e.total:
        return None
    return e.finding(
        Code.UNRECORDED_DEVICE_WORK,
        ns,
        f"For {e.cost(ns)} the host waits for a device on which the trace shows nothing, so the device "
        "is probably less idle than it looks.",
        "The profiler may have dropped events, or another process may share the device.",
    )


def _synchronisation(e: Evidence) -> Finding | None:
    calls, blocked = e.blocking
    ns = min(e.dry_ns.sum(), e.parts[HOST_PARTS].sum()) if e.on_device else blocked.sum()
    stalls = e.on_device and ns >= NOTABLE * e.total
    if not stalls and blocked.sum() < _LARGE * e.total:
        return None
    largest = e.largest(calls, blocked)
    effect = f"; the device then runs dry for {e.cost(ns)}" if e.on_device else ""
    return e.finding(
        Code.SYNCHRONISATION,
        ns,
        f"Host-device synchronisation blocks the host for {e.cost(blocked.sum())}"
        f"{e.mostly(largest, blocked.sum())}{effect}.",
        "Keep .item(), .cpu(), printing and data-dependent shapes out of the step, and copy with "
        "non_blocking=True from pinned memory.",
        "warning" if stalls else "info",
        calls=len(calls),
        blocked_us=e.per_step(blocked.sum()),
        operators_us=largest,
    )


def _copies(e: Evidence) -> Finding | None:
    budget = e.budget
    if not (e.on_device or e.on_cpu):
        return None
    working = Part.COMPUTE if e.on_device else Part.OPERATORS
    transfers = budget.part == int(Part.TRANSFER)
    copying = transfers | ((budget.part == int(working)) & _avoidable_copies(e.trace)[budget.row])
    ns, moved = budget.ns[copying].sum(), e.parts[Part.TRANSFER]
    if moved < NOTABLE * e.total and ns < 1.5 * _LARGE * e.total:
        return None
    pageable = budget.ns[transfers & e.events.named(r"Memcpy.*Pageable")[budget.row]].sum()
    if 2 * moved < ns:
        advice = (
            "Look for dtype casts, .contiguous() and cat in the step; keep one dtype and layout, or compile."
        )
    elif 2 * pageable > moved:
        advice = "The host memory is pageable: use pin_memory=True and .to(device, non_blocking=True)."
    else:
        advice = "Keep the data on the device, or copy on another stream so that compute hides it."
    largest = e.largest_in(copying)
    return e.finding(
        Code.COPIES,
        ns,
        f"Copies take {e.cost(ns)}{e.mostly(largest, ns)}.",
        advice,
        transfers_us=e.per_step(moved),
        pageable_us=e.per_step(pageable),
        operators_us=largest,
    )


def _avoidable_copies(trace: Trace) -> Mask:
    """Mark copies, but not those that are part of how an operator computes on the CPU."""
    events, own = trace.events, trace.own_class
    copies = trace.op_class == int(Class.COPY)
    if len(trace.work):
        return copies
    rows = np.flatnonzero(copies & ~events.named(r"aten::(item|_local_scalar_dense|is_nonzero)$"))
    bias = (follow(own, trace.parent[rows]) == Class.MATMUL) & events.named("aten::copy_$")[rows]
    caller = nearest(trace.parent, own != int(Class.COPY))[rows]
    # Arithmetic wraps each Python number in a tensor, and casts it.
    scalar = among(follow(own, caller), Class.POINTWISE, Class.REDUCTION) & (trace.self_ns[rows] < _SCALAR_NS)
    copies[:] = False
    copies[rows[~bias & ~scalar]] = True
    return copies


def _pointwise_chains(e: Evidence) -> Finding | None:
    events, trace = e.events, e.trace
    if e.on_device:
        rows = trace.work[np.lexsort((events.start_ns[trace.work], events.thread[trace.work]))]
        spent = e.spent[rows]
    elif e.on_cpu:
        position = _outermost_work(trace)
        rows = trace.host.rows[position]
        spent = trace.host.subtree_sums(e.spent.take(trace.host.rows))[position]
    else:
        return None
    link = (trace.op_class[rows] == Class.POINTWISE) & ~events.named(_FUSED)[rows] & (spent > 0)
    # A chain ends with its thread or stream, and with its step.
    step = np.searchsorted(e.windows.start, events.start_ns[rows], "right")
    joined = link[:-1] & link[1:] & (np.diff(events.thread[rows]) == 0) & (np.diff(step) == 0)
    chain = np.cumsum(np.append(True, ~joined))[: len(rows)]
    length = np.bincount(chain)[chain]
    long = length >= _LONG_CHAIN
    ns = (spent[long] * (1 - 1 / length[long])).sum()
    if ns < NOTABLE * e.total:
        return None
    longest = rows[chain == chain[length.argmax()]][:8]
    operator = trace.operator[longest]
    example = [
        events.names[name][:80] for name in follow(events.name, np.where(operator >= 0, operator, longest))
    ]
    return e.finding(
        Code.UNFUSED_POINTWISE,
        ns,
        f"Chains of up to {length.max()} unfused pointwise operators take {e.cost(spent[long].sum())}; "
        f"one kernel for each chain could save up to {units.microseconds(e.per_step(ns))}.",
        "Each passes over memory again. torch.compile fuses such chains.",
        chains=len(distinct(chain[long])),
        longest=int(length.max()),
        example=example,
    )


def _outermost_work(trace: Trace) -> Ints:
    """The positions in the host forest of operators that touch data and are inside no other such."""
    host = trace.host
    classes = trace.op_class.take(host.rows)
    leaf = host.stop == np.arange(1, len(classes) + 1)
    wraps = among(classes, Class.VIEW, Class.AUTOGRAD, Class.PYTHON, Class.RUNTIME)
    position = np.flatnonzero(~wraps & (leaf | (classes != int(Class.OTHER))))
    reach = np.maximum.accumulate(host.stop[position])
    return position[position >= np.append(0, reach[:-1])]


def _compilation(e: Evidence) -> Finding | None:
    rows = np.flatnonzero((e.trace.own_class == int(Class.COMPILATION)) & e.events.timed)
    ns = e.windows.within(*union(e.events, rows)).sum()
    if ns < _TRACE_OF * e.total:
        return None
    compiling = np.flatnonzero(union(e.events, rows).within(*e.windows))
    return e.finding(
        Code.COMPILATION,
        ns,
        f"Compilation inside the capture takes {e.cost(ns)}, so these are not steady-state times.",
        "Run a few steps before profiling. If it recurs, TORCH_LOGS=recompiles says why.",
        steps=[e.budget.steps.names[index] for index in compiling[:10]],
    )


def _exposed_communication(e: Evidence) -> Finding | None:
    ns = e.parts[Part.COMMUNICATION]
    if ns < NOTABLE * e.total or not (e.on_device or e.on_cpu):
        return None
    return e.finding(
        Code.EXPOSED_COMMUNICATION,
        ns,
        f"Communication that no compute hides takes {e.cost(ns)}.",
        "A collective also waits for the slowest rank, so pass all ranks' traces to look for a straggler. "
        "Otherwise overlap it (bucket sizes, prefetching), or send less (no_sync, lower precision).",
        operators_us=e.largest_in(e.budget.part == int(Part.COMMUNICATION)),
    )


_CHECKS: tuple[Callable[[Evidence], Finding | None], ...] = (
    _input_wait,
    _launch_bound,
    _device_idle,
    _unrecorded_work,
    _synchronisation,
    _copies,
    _pointwise_chains,
    _compilation,
    _exposed_communication,
    misaligned_matmuls,
    layout_transposes,
    unfused_optimizer,
    memory_growth,
)
