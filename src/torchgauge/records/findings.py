"""The closed catalogue of findings."""

from enum import StrEnum
from typing import Any, Literal

import msgspec

Severity = Literal["info", "warning", "error"]


class Finding(msgspec.Struct):
    """Something that the reader of a result should know, and what to do about it. `Code` makes them."""

    code: str
    severity: Severity
    message: str
    advice: str
    evidence: dict[str, Any] = {}


class Code(StrEnum):
    """Every finding that a command can report. Released codes keep their spelling."""

    NO_UNPROFILED_TIME = "no_unprofiled_time"
    POINT_LOST = "point_lost"
    SKIPPED_FILE = "skipped_file"
    TIMED_AFTER_CAPTURE = "timed_after_capture"
    ASKED_ABOUT_GPU = "asked-about-gpu"
    ASSUMED_ON_DEVICE = "assumed-on-device"
    CUDA_ON_CPU = "cuda-on-cpu"
    DAMAGED_DEVICE = "damaged-device"
    DOES_NOT_FIT = "does-not-fit"
    FIT_CUT_SHORT = "fit-cut-short"
    HOST_BOUND = "host-bound"
    LITTLE_EVIDENCE = "little-evidence"
    MIXED_DEVICES = "mixed-devices"
    NO_LARGEST = "no-largest"
    NO_OPERATORS = "no-operators"
    NOT_CHECKED = "not-checked"
    VALUE_READ = "value-read"
    DATA_DEPENDENT = "data-dependent"
    NOT_TIMED = "not-timed"
    PRICED_AS_EAGER = "priced-as-eager"
    SEVERAL_GPUS = "several-gpus"
    STALE_CALIBRATION = "stale-calibration"
    TIGHT_FIT = "tight-fit"
    UNSUPPORTED_DTYPE = "unsupported-dtype"
    WORK_ON_HOST = "work-on-host"
    UNPRICED = "unpriced"
    SKIPPED = "skipped"
    NOISY = "noisy"
    COMPILED_MODULES = "compiled_modules"
    DISTORTED = "distorted"
    DRIFTED = "drifted"
    EMPTY_CAPTURE = "empty_capture"
    MODULES_UNTRACKED = "modules_untracked"
    NO_BASELINE_CAPTURE = "no_baseline_capture"
    NO_LIMITS = "no_limits"
    REGRESSION = "regression"
    STALE_LIMITS = "stale_limits"
    UNEVEN_REPEATS = "uneven_repeats"
    UNEXPLAINED = "unexplained"
    UNLIKE_CAPTURES = "unlike_captures"
    UNPAIRED = "unpaired"
    NO_STEPS = "no_steps"
    ALTERNATING_ROUNDS = "alternating_rounds"
    ANSWER_CHANGED = "answer_changed"
    ANSWERS_NOT_COMPARED = "answers_not_compared"
    BROKEN = "broken"
    BUSY_MACHINE = "busy_machine"
    CASES_ADDED = "cases_added"
    CASES_LOST = "cases_lost"
    CHANGING_STATE = "changing_state"
    CHECKED_EARLY_ONLY = "checked_early_only"
    COMPILE_CACHED = "compile_cached"
    DEVICE_UNUSED = "device_unused"
    DIFFERS = "differs"
    DRIFT_UNKNOWN = "drift_unknown"
    EAGER_FALLBACK = "eager_fallback"
    ENVIRONMENT_DIFFERS = "environment_differs"
    GRAPH_BREAKS = "graph_breaks"
    ILL_CONDITIONED = "ill_conditioned"
    INCOMPLETE = "incomplete"
    MISMATCH = "mismatch"
    NEVER_LEVELLED = "never_levelled"
    NO_BASELINE = "no_baseline"
    NO_OUTPUT = "no_output"
    NO_PEAK_MEMORY = "no_peak_memory"
    NON_FINITE_OUTPUT = "non_finite_output"
    NOTHING_COMPARED = "nothing_compared"
    OTHER_DEVICE = "other_device"
    PAGE_FAULTS = "page_faults"
    RANDOM = "random"
    RECOMPILED = "recompiled"
    SETTINGS_DIFFER = "settings_differ"
    UNCHECKED_OUTPUT = "unchecked_output"
    UNCONFIRMED = "unconfirmed"
    UNEVEN = "uneven"
    ZERO_OUTPUT = "zero_output"
    FAILED = "failed"
    COMPILATION = "compilation"
    COPIES = "copies"
    DEVICE_IDLE = "device_idle"
    DEVICE_NOT_RECORDED = "device_not_recorded"
    EXPOSED_COMMUNICATION = "exposed_communication"
    INPUT_WAIT = "input_wait"
    LAUNCH_BOUND = "launch_bound"
    LAYOUT_TRANSPOSES = "layout_transposes"
    MISALIGNED_MATMUL = "misaligned_matmul"
    NO_EVENTS = "no_events"
    NO_SHAPES = "no_shapes"
    REPAIRED = "repaired"
    STRAGGLER = "straggler"
    STRAGGLER_UNCLEAR = "straggler_unclear"
    SYNCHRONISATION = "synchronisation"
    TRUNCATED = "truncated"
    UNFUSED_POINTWISE = "unfused_pointwise"
    UNRECORDED_DEVICE_WORK = "unrecorded_device_work"

    def finding(
        self, severity: Severity, message: str, advice: str, evidence: dict[str, Any] | None = None
    ) -> Finding:
        return Finding(self.value, severity, message, advice, evidence or {})

    def info(self, message: str, advice: str, evidence: dict[str, Any] | None = None) -> Finding:
        return self.finding("info", message, advice, evidence)

    def warning(self, message: str, advice: str, evidence: dict[str, Any] | None = None) -> Finding:
        return self.finding("warning", message, advice, evidence)

    def error(self, message: str, advice: str, evidence: dict[str, Any] | None = None) -> Finding:
        return self.finding("error", message, advice, evidence)
