"""Operators' measured times, kept from run to run."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import msgspec

from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.operators.formulas import work_of
from torchgauge.operators.work import NO_WORK
from torchgauge.records.atomic import write_atomically
from torchgauge.records.device import Device
from torchgauge.records.environment import Environment
from torchgauge.records.files import home
from torchgauge.records.findings import Code, Finding
from torchgauge.records.oplog import Call, OpLog


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


class OperatorTimes:
    """One file per calibration, so that calibrating again also starts the timings afresh."""

    def __init__(self, environment: Environment, device: Device) -> None:
        stamp = _digest((devices.machine_of(environment), device.coefficients))
        self._path = home() / "operators" / f"{devices.local_key(environment)}-{stamp}.json"

    def measure(
        self, log: OpLog, timer: Callable[[list[Call]], list[float | str]]
    ) -> tuple[dict[int, float], list[Finding]]:
        """Seconds by call, with `timer` for what the cache lacks."""
        keys = {at: _digest(call) for at, call in enumerate(log.calls) if _worth_timing(call)}
        known = self._read()
        missing = [at for at, key in keys.items() if key not in known]
        timed = timer([log.calls[at] for at in missing]) if missing else []
        fresh = {at: each for at, each in zip(missing, timed, strict=True) if isinstance(each, float)}
        # The code behind a user's own operator can change while its name stays.
        self._add(
            {keys[at]: seconds for at, seconds in fresh.items() if log.calls[at].name.startswith("aten::")}
        )
        reasons = {
            log.calls[at].name: each for at, each in zip(missing, timed, strict=True) if isinstance(each, str)
        }
        findings = [
            Code.NOT_TIMED.info(
                f"{name} could not be run by itself ({reason}), so the cost model priced it.",
                "Compare with a real run, using --check.",
                {"operator": name},
            )
            for name, reason in reasons.items()
        ]
        return {at: known[key] for at, key in keys.items() if key in known} | fresh, findings

    def _read(self) -> dict[str, float]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, float])
        except (OSError, msgspec.DecodeError):
            return {}

    def _add(self, times: dict[str, float]) -> None:
        if times:
            with suppress(OSError, InputError):  # A cache that cannot be written only costs time.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path, msgspec.json.encode(self._read() | times))


def _worth_timing(call: Call) -> bool:
    # A kernel that torch.compile would generate does not exist to be run.
    return call.place == "device" and not call.name.startswith("inductor::") and work_of(call) != NO_WORK
