"""What the reader of a profile should know before trusting it."""

from collections.abc import Iterator

from torchgauge import units
from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.explain.explaining import UNEXPLAINED
from torchgauge.records.base import Failure
from torchgauge.records.device import Device
from torchgauge.records.environment import Environment
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import Limits, ProfileResult

_FASTER_RANK = 0.8
EMPTY = "the capture is empty: the step ran no operator"
_STRETCHED, _DRIFTED = 1.2, 1.4
_UNEXPLAINED_SHARE = 0.25


def about_result(result: ProfileResult) -> Iterator[Finding]:
    stretch = result.paired_distortion or result.distortion
    if stretch and result.distortion and not 1 / _DRIFTED < result.distortion / stretch < _DRIFTED:
        message = (
            f"The machine's speed changed during the run: the recorded steps took {result.distortion:.2f} "
            f"times the usual step, but {stretch:.2f} times the unprofiled steps beside them."
        )
        advice = "The explanation is paired. In the tables, trust shares more than times or rates."
        yield Code.DRIFTED.warning(message, advice, {"paired_distortion": stretch})
    if stretch and stretch > _STRETCHED:
        message = (
            f"The profiler stretched the step {stretch:.2f} times{_against(result, stretch)}, "
            f"with {result.events:,.0f} events a step. Small operators look dearer than they are."
        )
        advice = "Operator and module tables are as recorded. Explanations and rates allow for events' cost."
        yield Code.DISTORTED.info(message, advice, {"distortion": stretch})
    if result.explanation and result.verdict in ("faster", "slower"):
        gap = result.explanation.delta_us
        rest = next(cause.delta_us for cause in result.explanation.causes if cause.kind == UNEXPLAINED)
        if abs(rest) > _UNEXPLAINED_SHARE * abs(gap):
            message = f"{units.microseconds(abs(rest))} is unexplained, {abs(rest / gap):.0%} of the gap."
            advice = "Raise --rounds and --budget, close other programs, or try --threads 1."
            yield Code.UNEXPLAINED.warning(message, advice, {"unexplained_us": rest})
    if result.unpriced:
        message = (
            f"No FLOPs or bytes for {', '.join(result.unpriced[:5])}{', ...' * (len(result.unpriced) > 5)}."
        )
        advice = "The trace lacks an argument, or no formula knows the operator; tg.formula adds one."
        yield Code.UNPRICED.info(message, advice, {"operators": result.unpriced})


def _against(result: ProfileResult, stretch: float) -> str:
    """The overview shows `distortion`, so say why this figure is another."""
    if result.distortion is None or f"{result.distortion:.2f}" == f"{stretch:.2f}":
        return ""
    return f" against the unprofiled steps beside it ({result.distortion:.2f} times against the whole run's)"


def not_profiled(failure: Failure | None, reason: str) -> Finding:
    """For a case that runs without the profiler, and fails or is skipped with it."""
    if failure is None:
        return Code.SKIPPED.info(f"Not profiled: {reason}.", "`bench` times it.", {"reason": reason})
    if failure.message == EMPTY:
        advice = "The step must call torch, in the thread that calls the step: others are not recorded."
        return Code.EMPTY_CAPTURE.error(EMPTY, advice)
    return failure.finding()


def compiled_modules() -> Finding:
    message = "Modules inside compiled code are not called, so their time goes to the module around it."
    return Code.COMPILED_MODULES.info(message, "Compile each block by itself to see them apart.")


def untracked_modules() -> Finding:
    message = "Marking modules would have made this step compile again, so it was profiled without."
    return Code.MODULES_UNTRACKED.warning(message, "Profile the eager variant for time per module.")


def unpaired() -> Finding:
    message = "The processes did not fit in memory together and ran one at a time, so drift is in the causes."
    return Code.UNPAIRED.warning(message, "More --rounds average it out.")


def first_rank_only(ranks: int, distortion: float) -> Finding:
    """The profiler slows a step, so a profiled step that is much shorter is that of a faster rank."""
    message = f"The step's time is the slowest of {ranks} ranks', but the tables are rank 0's."
    advice = "Profile it as a script, with --script, to see every rank."
    if distortion >= _FASTER_RANK:
        return Code.FIRST_RANK_ONLY.info(message, advice)
    message += f" That rank took only {distortion:.0%} as long, so they do not explain the step."
    return Code.FIRST_RANK_ONLY.warning(message, advice)


def no_baseline_capture() -> Finding:
    message = "The baseline could not be profiled, so this variant has no explanation."
    return Code.NO_BASELINE_CAPTURE.warning(message, "Put another variant first with --set.")


def find_limits(name: str | None, environment: Environment) -> tuple[Device | None, list[Finding]]:
    """The device named, else this machine's calibration, else the built-in GPU of its name."""
    if name is not None and name != "cpu":
        device = devices.find(name)
        if (device.backend == "cpu") != (environment.device == "cpu"):
            raise InputError(
                f"the limits of {device.key} do not apply to a step that runs on {environment.device}"
            )
        return device, []
    again = "Run `torchgauge calibrate` with the same --device and --threads, or name a device with --limits."
    try:
        saved = devices.saved_calibration(environment)
    except InputError as error:
        return None, [Code.NO_LIMITS.warning(f"Bounds are left out: {error}.", again)]
    if saved:
        stale = devices.staleness(saved, environment)
        message = f"Bounds come from a stale calibration: {stale}."
        return saved, [Code.STALE_LIMITS.warning(message, again)] if stale else []
    wanted = _squeezed(environment.device_name)
    for device in devices.built_in().values():
        if wanted in (_squeezed(device.name), _squeezed(device.key)):
            return device, []
    message = "This device's limits are not known, so operators have rates and no bounds."
    return None, [Code.NO_LIMITS.info(message, again)]


def limits_of(device: Device | None) -> Limits | None:
    return Limits(device.key, device.flops_per_s, device.bytes_per_s) if device else None


def _squeezed(name: str) -> str:
    words = name.lower().replace("-", " ").split()
    return "".join(word for word in words if word not in ("nvidia", "geforce", "tesla", "amd"))
