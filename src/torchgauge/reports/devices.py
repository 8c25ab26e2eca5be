"""The reports of `devices` and `calibrate`."""

from torchgauge import units
from torchgauge.records.device import CalibrationRecord, Device, DevicesRecord
from torchgauge.reports.document import Block, Cell, Column, Document, Findings, Table, View

_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def document(record: DevicesRecord | CalibrationRecord, view: View) -> Document:
    findings = Findings([("", finding) for finding in record.findings])
    if isinstance(record, DevicesRecord):
        advice = (
            "Pass a name to `estimate --device`. `cpu` and `cuda` mean this machine, calibrated on first use."
        )
        return Document("Devices", [advice], [_table(record.results), findings])
    summary = [
        f"Calibrated {record.device.name} with {record.probes:,} operators in "
        f"{units.seconds(record.elapsed_s)}.",
        f"Saved as {record.file}. On another machine, pass a copy of that file to `estimate --device`.",
    ]
    if speed := record.device.host_speed:
        summary.append(f"This host's speed is {speed:.2g}, which `estimate --host-speed` takes for any GPU.")
    errors = Table(
        "Fit to its own measurements",
        [Column("Operators"), Column("Median error", "share")],
        [[kind, error] for kind, error in sorted(record.errors.items())],
    )
    blocks: list[Block] = [_table([record.device]), errors, findings]
    return Document("Calibration", summary, blocks)


def _table(devices: list[Device]) -> Table:
    columns = [
        Column("Device"),
        Column("Name"),
        Column("Memory", "bytes"),
        Column("Usable", "bytes"),
        Column("Bandwidth", "bytes_per_s"),
    ]
    columns += [Column(name.upper(), "number") for name in _PRECISIONS] + [Column("Evidence")]
    rows: list[list[Cell]] = []
    for device in devices:
        rates = [
            device.flops_per_s[name] / 1e12 if name in device.flops_per_s else None for name in _PRECISIONS
        ]
        assumed = [f"assumed {', '.join(device.assumed)}"] if device.assumed else []
        evidence = "; ".join(device.evidence + assumed)
        rows.append(
            [
                device.key,
                device.name,
                device.memory_bytes,
                device.usable_bytes,
                device.bytes_per_s,
                *rates,
                evidence,
            ]
        )
    return Table(
        "",
        columns,
        rows,
        note="Usable memory is what torch sees. "
        "Rates are peak TFLOP/s of matrix products; a blank means no support.",
    )
