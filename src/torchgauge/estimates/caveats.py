"""What a reader should know about an estimate before trusting it."""

from collections.abc import Callable, Iterator

from torchgauge import units
from torchgauge.estimates.intervals import evidence_for
from torchgauge.estimates.steps import PricedStep, Timeline
from torchgauge.records.estimate import Estimate
from torchgauge.records.findings import Code, Finding

_HOST_BOUND, _NOTABLE, _WORTH_COMPILING = 0.3, 0.25, 1.05


def findings(step: PricedStep, timeline: Timeline, result: Estimate) -> Iterator[Finding]:
    log, device = step.log, step.device

    def share(chosen: Callable[[int], bool]) -> float:
        calls = set(filter(chosen, range(len(log.calls))))
        seconds = sum(
            each for event, each in zip(log.events, timeline.seconds, strict=True) if event.call in calls
        )
        return seconds / (result.step_s or 1)

    yield from _compiling(result)
    if not any(work.bytes or work.flops for work in step.works):
        yield Code.NO_OPERATORS.warning("The step runs no tensor operation, so there was nothing to price.",
            "An estimate sees torch's operators only; measure other code with `bench`.",
        )  # fmt: skip
    if unmeasured := {
        log.calls[at].name
        for at, work in enumerate(step.works)
        if work.kind == "unknown" and at not in step.measured
    }:
        part = share(lambda at: log.calls[at].name in unmeasured)
        yield Code.UNPRICED.warning(
            f"No formula for {', '.join(sorted(unmeasured))}: priced by bytes alone "
            f"({units.share(part)} of the step), "
            "which is too little for heavy arithmetic.",
            "Register one with @tg.formula, or time it with --method operators.",
            {"operators": sorted(unmeasured), "share": part},
        )
    if device.backend != "gpu":
        return
    on_device = [work for call, work in zip(log.calls, step.works, strict=True) if call.place == "device"]
    for dtype in sorted({work.dtype for work in on_device if work.matrix_flops}):
        if device.peak_flops_per_s(dtype) is None:
            yield Code.UNSUPPORTED_DTYPE.warning(
                f"{device.name} has no {dtype} matrix support: the step may be emulated or fail "
                "there, and was "
                "priced at the float32 rate.",
                "Use a dtype that it has (see `torchgauge devices`), or another device.",
                {"dtype": dtype},
            )
    if (waiting := (result.host_s or 0) / (result.step_s or 1)) > _HOST_BOUND:
        host = (
            f"a host of speed {units.number(device.host_speed)}"
            if device.host_speed
            else "a Xeon server, and hosts differ twofold"
        )
        yield Code.HOST_BOUND.info(
            f"The GPU waits for the host for {units.share(waiting)} of the step. Launch and Python "
            f"costs are those of {host}.",
            "A larger batch, torch.compile or CUDA graphs would use the GPU better."
            + " --host-speed prices another host." * (not device.host_speed),
            {"share": waiting},
        )
    if (
        left := share(lambda at: log.calls[at].place == "host" and step.works[at].bytes > 4096)
    ) > _NOTABLE / 2:
        yield Code.WORK_ON_HOST.warning(
            f"{units.share(left)} of the step is work on CPU tensors, priced roughly for an "
            "unknown processor.",
            "Check that the model and its inputs are moved to the device.",
            {"share": left},
        )
    guessed = share(
        lambda at: at not in step.measured and bool(step.kernel_s[at])
        and evidence_for(log.calls[at], step.works[at], device) == "gpu.none"
    )  # fmt: skip
    if (
        solving := share(lambda at: at not in step.measured and step.works[at].style == "factorization")
    ) > _NOTABLE:
        yield Code.LITTLE_EVIDENCE.warning(
            f"{units.share(solving)} of the step is matrix factorisations, whose speed on a GPU we have "
            "not measured.",
            "On such a GPU, --method operators times them.",
            {"share": solving},
        )
    elif guessed > _NOTABLE and waiting < 1 - _NOTABLE:
        calibrating = (
            " If you can get such a GPU for a minute, run `torchgauge calibrate --device cuda --name NAME` "
            "there, and pass the file that it saves to --device."
        )
        yield Code.LITTLE_EVIDENCE.info(
            f"No measurement of {device.name} covers {units.share(guessed)} of this step; that part "
            "follows other GPUs.",
            "The interval allows for this." + calibrating * (device.origin != "calibration"),
            {"share": guessed},
        )


def _compiling(result: Estimate) -> Iterator[Finding]:
    if not result.uncompiled_s or not result.step_s:
        return
    gain = result.uncompiled_s / result.step_s
    times = (
        f"about {units.seconds(result.step_s)} a step, against {units.seconds(result.uncompiled_s)} without"
    )
    if gain >= _WORTH_COMPILING:
        yield Code.COMPILING_PAYS.info(
            f"Compiling pays: {times} ({units.number(gain)}× the speed).",
            "Libraries take other paths under the compiler, so compare tg.eager with tg.compile for the "
            "exact pair.",
            {"speedup": gain},
        )
    else:
        yield Code.COMPILING_GAINS_LITTLE.warning(
            f"Compiling {'gains little' if gain >= 1 else 'loses'}: {times}.",
            "Measure both with `bench` before paying for compilation.",
            {"speedup": gain},
        )
