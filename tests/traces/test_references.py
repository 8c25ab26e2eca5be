"""Every reference value of the synthetic quirks and of the public traces."""

import json
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.traces.intervals import union
from torchgauge.traces.model import load
from torchgauge.traces.reader import read

QUIRKS = Path(__file__).parent / "quirks"
CASES = json.loads((QUIRKS / "expected.json").read_text())["quirks"]
READABLE = [name for name, case in CASES.items() if case["outcome"] != "error"]


def top(rows, field, as_field):
    rows = sorted(rows, key=lambda row: (-row[field], row["name"]))[:5]
    return [{"name": row["name"], "calls": row["calls"], as_field: row[field]} for row in rows]


def measured(result):
    operators, kernels = result["operators"], result["kernels"]
    return {
        "events": result["events"],
        "categories": result["categories"],
        "gpu_kernels": sum(row["calls"] for row in kernels),
        "kernel_time_us": result["kernel_time_us"],
        "devices": {
            key: {field: row[field] for field in ("busy_us", "span_us", "idle_us")}
            for key, row in result["devices"].items()
        },
        "top_kernels": top(kernels, "total_us", "total_us"),
        "cpu_ops": sum(row["calls"] for row in operators),
        "top_cpu_ops": top(operators, "self_us", "self_us"),
        "top_cpu_ops_incl_runtime": top(operators, "self_with_runtime_us", "self_us"),
    }


@pytest.mark.parametrize("name", READABLE)
def test_quirk_is_read_and_repaired(name, tmp_path):
    case, out = CASES[name], tmp_path / "repaired.json"
    result = tg.trace(QUIRKS / name, repair=out).to_dict()["results"][0]
    assert measured(result) == case["expected"]
    assert result["truncated"] == (case["outcome"] == "partial")
    if case["outcome"] == "read":
        assert (result["repairs"] > 0) == (not case["valid_json"] or name == "negative_duration.json")
    pieces = case.get("damaged_name_contains", [])
    assert not pieces or any(all(piece in each for piece in pieces) for each in read(QUIRKS / name).names)

    strict = json.loads(out.read_bytes().decode(), parse_constant=pytest.fail)
    assert len(strict["traceEvents"]) == case["expected"]["events"]
    assert measured(tg.trace(out).to_dict()["results"][0]) == case["expected"]


@pytest.fixture(scope="module")
def public(public_data):
    folder = public_data("traces")
    expected = json.loads((folder / "expected.json").read_text())
    record = tg.trace(folder / name for name in expected["traces"]).to_dict()
    return folder, expected, {result["file"]: result for result in record["results"]}


def test_public_traces_match_exactly(public):
    _, expected, results = public
    for name, case in expected["traces"].items():
        result = results[name]
        assert measured(result) == case["expected"], name
        assert (result["repairs"], result["truncated"]) == (0, False), name
        assert sum(result["parts_us"].values()) == pytest.approx(result["step_us"]), name


def test_steps_and_operators_match_the_tensorboard_plugin(public):
    _, expected, results = public
    for name in ("v100_resnet50_workers0.json.gz", "v100_resnet50_workers4.json.gz"):
        _, table, overview = (each["values"] for each in expected["traces"][name]["published"])
        result = results[name]
        assert result["step_us"] == pytest.approx(overview["step_us"], abs=1)
        for part, key in (("input", "dataloader_us"), ("operators", "cpu_exec_us"), ("python", "other_us")):
            assert result["parts_us"][part] == pytest.approx(overview[key], abs=1)
        ours = {row["name"]: row for row in result["operators"]}
        for row in table["by_host_self"] + table["by_device_self"]:
            fields = ("self_us", "total_us", "device_us", "device_total_us")
            theirs = ("host_self_us", "host_total_us", "device_self_us", "device_total_us")
            assert [ours[row["name"]][field] for field in fields] == [row[field] for field in theirs]


def test_device_time_by_operator_matches_tracelens(public):
    _, expected, results = public
    for name in ("h100_qwen.json.gz", "mi300x_qwen.json.gz"):
        ours = {row["name"]: row["device_us"] for row in results[name]["operators"]}
        for row in expected["traces"][name]["published"][1]["values"]["operators"]:
            assert ours[row["name"]] == pytest.approx(row["device_us"], abs=0.5)


@pytest.mark.parametrize(
    ("name", "field", "tolerance"),
    [("mtia_train_large.json.gz", "span_us", 1300), ("h100_qwen.json.gz", "total_time_us", 0.1)],
)
def test_device_time_matches_readers_that_drop_some_events(public, name, field, tolerance):
    folder, expected, _ = public
    theirs = expected["traces"][name]["published"][0]["values"]
    trace = load(folder / name)
    if "mtia" in name:  # HolisticTraceAnalysis leaves out one row of transfers, which have no stream
        kept = trace.events.thread[trace.work] != trace.events.threads.index(("9", "801"))
        # It also rounds each event inwards to whole microseconds.
        trace.events.end_ns = trace.events.end_ns // 1000 * 1000
        trace.events.start_ns = -(-trace.events.start_ns // 1000) * 1000
    else:  # TraceLens leaves out work whose launch is not in the file
        kept = trace.launch[trace.work] >= 0
    busy = union(trace.events, trace.work[kept])
    span = (busy.end[-1] - busy.start[0]) / 1000
    idle = theirs.get("idle_us") or theirs["idle_time_us"]
    assert (span, span - busy.total() / 1000) == pytest.approx((theirs[field], idle), abs=tolerance)


def test_findings_on_public_traces(public):
    codes = {name: {each["code"] for each in result["findings"]} for name, result in public[2].items()}
    assert codes["v100_resnet50_workers0.json.gz"] == {"input_wait"}
    assert codes["v100_resnet50_workers4.json.gz"] == codes["v100_resnet_epoch_ns.json.gz"] == set()
    assert codes["rtx3090_launches_without_kernels.json.gz"] == {"device_not_recorded"}
    assert codes["mi300x_resnet_rccl.json.gz"] == {"exposed_communication", "layout_transposes"}
    assert codes["b200_llm_eager.json.gz"] == {"launch_bound"}


@pytest.mark.parametrize(
    ("index", "first_cause"), [(0, "waiting for input"), (1, "slower matmuls (aten::linear)")]
)
def test_public_pairs(public, index, first_cause):
    folder, expected, _ = public
    pair = expected["pairs"][index]
    record = tg.diff(folder / pair["before"], folder / pair["after"])
    causes = record.explanation.causes
    assert causes[0].name == first_cause
    assert sum(cause.delta_us for cause in causes) == pytest.approx(
        record.after.step_us - record.before.step_us
    )
    kernel_delta = record.after.kernel_time_us - record.before.kernel_time_us
    assert kernel_delta == pytest.approx(pair["kernel_time_delta_us"], abs=1e-6)
    for key, changes in (("kernels", record.kernels), ("cpu_ops", record.operators)):
        for status in ("added", "removed", "common"):
            assert sum(change.status == status for change in changes) == pair[key][status]
        ours = {each.name: (each.before_whole_trace_us, each.after_whole_trace_us) for each in changes}
        for row in pair[key]["top_deltas"]:
            assert ours[row["name"]] == (row["before_us"], row["after_us"])
