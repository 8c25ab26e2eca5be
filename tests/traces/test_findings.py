"""Each finding fires on a trace that has its cause, alone, and not on a like trace without it."""

import pytest

import torchgauge as tg


def findings(trace):
    return {finding.code: finding for finding in tg.trace(trace).results[0].findings}


def input_wait(trace, start, ill):
    # Loading takes as long either way; what matters is whether the device has work meanwhile.
    trace.note("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start + 10, 400)
    trace.launch(
        "aten::mm", start + (410 if ill else 0), "gemm", start + (420 if ill else 5), 580 if ill else 995
    )


def launch_bound(trace, start, ill):
    for at in range(start, start + 1000, 20):
        trace.launch("aten::mm", at, "gemm", at + 5, 2 if ill else 15 if at == start + 980 else 20)


def device_idle(trace, start, ill):
    trace.op("aten::linalg_inv", start + 10, 800)
    trace.launch(
        "aten::mm", start + (810 if ill else 0), "gemm", start + (820 if ill else 5), 180 if ill else 995
    )


def synchronisation(trace, start, ill):
    trace.launch("aten::mm", start, "gemm", start + 5, 595)
    if ill:
        trace.op("aten::item", start + 10, 595)
        trace.call("cudaStreamSynchronize", start + 12, 590)
    trace.launch(
        "aten::mm", start + (795 if ill else 10), "gemm", start + (800 if ill else 600), 200 if ill else 400
    )


def copies(trace, start, ill):
    trace.launch("aten::copy_", start, "Memcpy HtoD (Pageable -> Device)", start + 5, 300, 8, "gpu_memcpy")
    trace.launch("aten::mm", start + 7, "gemm", start + (305 if ill else 12), 695 if ill else 988)


def unfused_pointwise(trace, start, ill):
    for index in range(8):
        name = "aten::mul" if ill or index % 2 else "aten::mm"
        trace.launch(name, start + 6 * index, "kernel", start + 40 + 120 * index, 120)


def compilation(trace, start, ill):
    trace.note(
        "_compile.compile_inner (dynamo_timed)" if ill else "Torch-Compiled Region: 0/0", start + 1, 200
    )
    trace.launch("aten::mm", start + 205, "gemm", start + 210, 790)


def exposed_communication(trace, start, ill):
    trace.launch("aten::mm", start, "gemm", start + 5, 595 if ill else 995)
    trace.launch("c10d::allreduce_", start + 10, "ncclDevKernel_AllReduce", start + 600, 400, stream=8)


def unrecorded_device_work(trace, start, ill):
    trace.launch("aten::mm", start, "gemm", start + 5, 500 if ill else 995)
    trace.call("cudaDeviceSynchronize", start + 10, 990 if ill else 1)


AT_STAKE = {
    input_wait: 400,
    launch_bound: 895,
    device_idle: 820,
    synchronisation: 200,
    copies: 300,
    unfused_pointwise: 840,
    compilation: 200,
    exposed_communication: 400,
}


@pytest.mark.parametrize("ill", [True, False])
@pytest.mark.parametrize("scenario", AT_STAKE)
def test_finding_needs_its_cause(sketch, scenario, ill):
    trace = sketch()
    for start in trace.steps(3, 1000):
        scenario(trace, start, ill)
    found = findings(trace)
    assert set(found) == ({scenario.__name__} if ill else set())
    for finding in found.values():
        assert finding.evidence["at_stake_us"] == pytest.approx(AT_STAKE[scenario], abs=6)
        assert finding.advice


@pytest.mark.parametrize("ill", [True, False])
def test_waiting_for_an_idle_device_is_not_called_idleness(sketch, ill):
    trace = sketch()
    unrecorded_device_work(trace, next(trace.steps(1, 1000)), ill)
    assert set(findings(trace)) == ({"unrecorded_device_work"} if ill else set())


def test_the_profilers_closing_synchronisation_is_no_finding(sketch):
    trace = sketch()
    trace.launch("aten::mm", 1, "gemm", 6, 1000)
    trace.call("cudaDeviceSynchronize", 10, 1000)
    assert not findings(trace)


def test_gaps_between_kernels_launched_long_before_are_not_the_hosts_fault(sketch):
    trace = sketch()
    trace.call("cudaGraphLaunch", 1, 5, correlation=1)
    for start in range(10, 1000, 10):
        trace.add("kernel", "gemm", start, 6, pid=0, correlation=1)
    assert not findings(trace)


def test_launches_without_device_events_mean_not_recorded(sketch):
    trace = sketch()
    launch_bound(trace, 1000, ill=True)
    trace.events = [event for event in trace.events if event["cat"] != "kernel"]
    assert set(findings(trace)) == {"device_not_recorded"}


@pytest.mark.parametrize(
    ("names", "codes"),
    [
        (["aten::mul", "aten::view", "aten::add", "aten::tanh", "aten::mul"], {"unfused_pointwise"}),
        (["aten::mul", "aten::add", "aten::mm", "aten::tanh", "aten::mul"], set()),
        (["cpp_fused_add_0"] * 5, set()),
        (["aten::copy_", "aten::mm"], {"copies"}),
    ],
)
def test_findings_on_the_cpu(sketch, names, codes):
    trace = sketch()
    for index, name in enumerate(names):
        trace.op(name, 1 + 100 * index, 100)
    assert set(findings(trace)) == codes


@pytest.mark.parametrize(("compute", "slow"), [([500, 500, 900, 500], 2), ([900, 890, 900, 895], None)])
def test_the_straggler_is_the_rank_that_others_wait_for(sketch, tmp_path, compute, slow):
    for rank, busy in enumerate(compute):
        trace = sketch(f"worker{9 - rank}")
        trace.metadata["distributedInfo"] = {"rank": rank, "world_size": 4}
        for start in trace.steps(2, 1000):
            trace.launch("aten::mm", start, "gemm", start + 5, busy)
            trace.launch("c10d::allreduce_", start + 10, "ncclKernel", start + 5 + busy, 995 - busy, stream=8)
        str(trace)
    (tmp_path / "notes.txt").write_text("not a trace")
    record = tg.trace(tmp_path)
    assert [result.rank for result in record.results] == [0, 1, 2, 3]
    assert record.straggler == (slow and f"worker{9 - slow}")
    assert [finding.code for finding in record.findings] == ["straggler"] * bool(slow) + ["skipped_file"]


@pytest.mark.parametrize("cut_at", ["gemm", "cudaLaunchKernel"])
def test_missing_device_events_of_a_cut_off_file_are_not_idleness(sketch, cut_at):
    trace = sketch()
    for start in trace.steps(3, 1000):
        input_wait(trace, start, ill=False)
    trace.events.sort(key=lambda event: event["cat"] == "kernel")
    str(trace)
    text = trace.path.read_text()
    trace.path.write_text(text[: text.rindex(cut_at)])
    assert set(findings(trace.path)) == {"truncated"}


@pytest.mark.parametrize(
    ("outer", "inner", "dur", "codes"),
    [
        ("aten::addmm", "aten::copy_", 500, set()),  # the bias
        ("aten::matmul", "aten::clone", 500, {"copies"}),
        ("aten::mean", "aten::to", 5, set()),  # a Python number
        ("aten::mean", "aten::to", 500, {"copies"}),
    ],
)
def test_copies_that_an_operator_cannot_do_without_are_no_finding(sketch, outer, inner, dur, codes):
    trace = sketch()
    trace.op(outer, 1, 2 * dur)
    trace.op(inner, 2, dur)
    assert set(findings(trace)) == codes


def test_a_slow_runtime_call_is_named_rather_than_its_operator(sketch):
    trace = sketch()
    trace.op("aten::empty", 1, 900)
    trace.call("cudaMalloc", 2, 890)
    trace.launch("aten::mm", 910, "gemm", 920, 80)
    assert "890 µs of it in cudaMalloc" in findings(trace)["device_idle"].message


@pytest.mark.parametrize(
    ("second", "summary"), [(1000, "No rank stands out"), (2000, "Rank 1 is the straggler")]
)
def test_ranks_that_only_the_file_names_give(sketch, cli, second, summary):
    traces = [sketch(f"worker{rank}.1623143089861.pt.trace.json") for rank in (0, 1)]
    for trace, length in zip(traces, (1000, second), strict=True):
        trace.op("aten::mm", next(trace.steps(1, length)), length)
    assert summary in cli("trace", *traces).stdout


@pytest.mark.parametrize("inside", [True, False])
def test_a_wait_between_the_steps_is_not_theirs(sketch, inside):
    trace = sketch()
    for number, start in enumerate(range(1000, 9000, 2000)):
        trace.note(f"ProfilerStep#{number}", start, 1500 if inside else 50)
        trace.launch("aten::mm", start, "gemm", start + 5, 995)
        trace.call("cudaDeviceSynchronize", start + 60, 945)
    assert set(findings(trace)) == ({"synchronisation"} if inside else set())


@pytest.mark.parametrize("phase", ["i", "X"])
def test_allocations_of_either_exporter(sketch, phase):
    trace = sketch()
    trace.op("aten::ones", 1, 100)
    for at, (change, total) in enumerate([(2**28, 2**28), (-(2**28), 0), (4096, 4096)]):
        trace.add("cpu_instant_event", "[memory]", 2 + at, 9999, Bytes=change, Total_Allocated=total)
        trace.events[-1]["ph"] = phase
    result = tg.trace(trace).results[0]
    assert (result.memory[0].peak_bytes, result.span_us) == (2**28, 100)


def test_the_report_opens_with_the_answer_and_the_users_function(sketch):
    trace = sketch()
    for start in trace.steps(3, 1000):
        trace.add("python_function", "/home/someone/train.py(12): fit", start, 1000)
        trace.add("python_function", "torch/utils/data/dataloader.py(700): __next__", start + 5, 410)
        input_wait(trace, start, ill=True)
    record = tg.trace(trace)
    answer = record.results[0].answer
    assert (answer.code, answer.at_stake_us, answer.line) == ("input_wait", 400, "train.py:12 (fit)")
    assert str(record).split("\n\n")[1].startswith(answer.message) and b"someone" not in record.to_json()


@pytest.mark.parametrize(
    ("name", "code"), [("sync", "synchronisation"), ("upload", "copies"), ("clean", None)]
)
def test_a_planted_fault_is_the_answer(public_data, name, code):
    (result,) = tg.trace(public_data("gpu_runs") / "traces" / f"planted_{name}.json.gz").results
    assert [each.code for each in result.findings] == [code] * bool(code)
    assert (result.answer and result.answer.code) == code


@pytest.mark.parametrize(
    ("kept", "grows"), [([1, 1, 1, 1, 1], True), ([9, 0, 0, 0, 0], False), ([1, 2, -2, 1, 1], False)]
)
def test_memory_that_rises_in_every_step(sketch, kept, grows):
    trace = sketch()
    for start, mib in zip(trace.steps(5, 1000), kept, strict=True):
        trace.op("aten::mm", start, 1000)
        trace.add("cpu_instant_event", "[memory]", start + 1, 0, Bytes=mib << 20, Device_Type=1, Device_Id=0)
    found = findings(trace).get("memory_growth")
    assert found.evidence["growth_bytes"] == 1 << 20 if grows else found is None
