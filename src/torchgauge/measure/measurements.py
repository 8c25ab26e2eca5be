"""Raw observations that workers send to the parent. Verdicts and findings are pure functions of these."""

import msgspec

from torchgauge.measure.checks.witnessed import Snapshot
from torchgauge.records.base import Failure, Labels
from torchgauge.records.bench import Agreement
from torchgauge.records.findings import Finding
from torchgauge.records.fingerprint import Fingerprint
from torchgauge.workloads.scripts.facts import Reach, ScriptFacts


class TimedBlock(msgspec.Struct):
    """Consecutive timed calls.

    `seconds` and `wall_s`, which includes untimed resets, are per call. The counters cover all the calls.
    """

    calls: int
    seconds: float
    wall_s: float
    page_faults: int = 0
    system_s: float = 0.0
    compiles: int = 0


def kernel_share(blocks: list[TimedBlock]) -> float:
    return min(1.0, sum(each.system_s for each in blocks) / sum(each.seconds * each.calls for each in blocks))


class StepFacts(msgspec.Struct, kw_only=True):
    """What a process knows about its step after warming it up.

    A `self_contained` setup wrote no file and holds no port or lock. One that `cleans_up` yields.
    `gpus` has the UUIDs of its CUDA devices.
    """

    items: float | None = None
    differs: str | None = None
    notes: Labels = {}
    rtol: float | None = None
    atol: float | None = None
    self_contained: bool = False
    cleans_up: bool = False
    settings: Labels = {}
    devices: list[str] = []
    gpus: list[str] = []
    process_bytes: int = 0
    device_share: float = 0.0
    device_idle: bool = False
    compile_requested: bool = False
    graphs: int = 0
    compile_cache_hits: int = 0
    graph_breaks: list[str] = []
    fallbacks: list[str] = []
    script: ScriptFacts | None = None


class Pilot(msgspec.Struct, kw_only=True):
    """What a variant's first process found, which sets how later ones are warmed up and timed.

    `start_s` covers setup and the first call. `precisions` are those that the outputs' dtypes may hide:
    autocast, TF32, and what `result` converts from.
    """

    facts: StepFacts
    start_s: float = 0.0
    first_call_s: float
    step_s: float
    wall_s: float
    page_faults: float = 0.0
    kernel_share: float = 0.0
    warmup_calls: int
    levelled: bool
    snapshots: list[Snapshot]
    precisions: list[str] = []
    differentiates: bool = False
    trains: bool = False
    reach: Reach | None = None


class Checked(msgspec.Struct):
    """How a variant's outputs compare with the baseline's. `error` is relative to their scale."""

    mismatch: bool = False
    agreement: Agreement | None = None
    error: float | None = None
    findings: list[Finding] = []


class Load(msgspec.Struct):
    """While a point was timed, for `seconds`, other programs took `others_s` of the time of our `cpus`.

    They kept a GPU busy for `others_on_gpu` of the time. In `throttled_share` of the turns its clock was held
    down, to `clock_share` of the highest at worst.
    """

    cpus: int
    seconds: float = 0.0
    others_s: float = 0.0
    others_on_gpu: float = 0.0
    throttled_share: float = 0.0
    clock_share: float = 1.0
    throttled_by: list[str] = []


class Measured(msgspec.Struct, kw_only=True):
    """Everything observed of one case. `rounds[i][j]` was timed in the same turn for every variant.

    `first_snapshot` and `last_snapshot` are of the first and the last call of the timed processes.
    `risk_share` is the part of the allowed rate of false alarms that its interval may use.
    """

    pilot: Pilot | None = None
    rounds: list[list[TimedBlock]] = []
    reference_s: list[dict[str, list[float]]] = []
    first_snapshot: Snapshot | None = None
    last_snapshot: Snapshot | None = None
    last_facts: StepFacts | None = None
    peak_bytes: int | None = None
    check: Checked = msgspec.field(default_factory=Checked)
    fingerprint: Fingerprint | None = None
    alternated: bool = False
    risk_share: float = 1.0
    load: Load | None = None
    failure: Failure | None = None
    skipped: str | None = None

    @property
    def samples_s(self) -> list[list[float]]:
        return [[block.seconds for block in process] for process in self.rounds]

    @property
    def running(self) -> bool:
        return self.failure is None and self.skipped is None
