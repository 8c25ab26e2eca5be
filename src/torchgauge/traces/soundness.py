"""Findings about the file itself: how far its numbers can be trusted."""

import numpy as np

from torchgauge.records.findings import Code, Finding
from torchgauge.traces.events import DEVICE_WORK, HOST, Kind
from torchgauge.traces.model import Trace
from torchgauge.traces.scan import LOST


def soundness(trace: Trace) -> list[Finding]:
    """Say what is cut off, repaired or not recorded."""
    events = trace.events
    findings = []
    if events.truncated:
        findings.append(
            Code.TRUNCATED.warning(
                f"The file is cut off, or its compression is damaged; {events.count:,} events are whole.",
                "Totals may be too low, and device events, which are written last, may be missing. "
                "Let the export finish before the job ends, or copy the file again.",
                {"events": events.count},
            )
        )
    if events.repairs:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in events.repairs.items())
        lost = events.repairs.get(LOST, 0)
        findings.append(
            Code.REPAIRED.finding(
                "warning" if lost else "info",
                f"The file is damaged: {kinds}. "
                + ("Unreadable events are left out." if lost else "Every event is counted."),
                "`torchgauge trace --repair OUT` writes a copy that is valid JSON.",
                {"repairs": dict(events.repairs)},
            )
        )
    has_work = events.of_kind(*DEVICE_WORK).any()
    if not has_work and not events.of_kind(*HOST).any():
        found = sorted(events.categories, key=lambda name: -events.categories[name])[:3]
        others = f", only events of other kinds ({', '.join(name[:40] for name in found)})" if found else ""
        findings.append(
            Code.NO_EVENTS.warning(
                f"The trace holds no PyTorch operators, annotations or device work{others}.",
                "Check that torch.profiler wrote it, that the code ran inside the profiler, and that its "
                "schedule reached an active step.",
                {"events": events.count},
            )
        )
    launches = np.count_nonzero(events.of_kind(Kind.RUNTIME) & events.named(r"\w*Launch"))
    if launches and not has_work and not events.truncated:
        findings.append(
            Code.DEVICE_NOT_RECORDED.warning(
                f"The trace has {launches:,} launches but no device events, so it shows only the host: "
                "the device's time is unknown, not zero.",
                "Profile with ProfilerActivity.CUDA, and check that CUPTI loads and has permission.",
                {"launches": int(launches)},
            )
        )
    return findings
