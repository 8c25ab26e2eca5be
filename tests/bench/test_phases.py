"""What starts when, on a simulated machine; and what is said about a GPU, with a stand-in for its driver."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
from simulated import Machine

from torchgauge.measure import cluster, findings, gpus
from torchgauge.measure.points import measure
from torchgauge.measure.results import point_results
from torchgauge.measure.stage import width
from torchgauge.measure.warmup import pilot
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.options import Options
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve

# Measured on an H100 with torch 2.11: a worker's context and first product, loading compiled code from a warm
# cache, and four such workers at once in 3.7 s.
CONTEXT_S, COMPILED_S, CROWDING_S = 0.45, 3.1, 0.2
ON_GPU = {"devices": ["cuda:0"], "device_share": 0.01, "settings": {"threads": 16}}


def results_of(machine, **options):
    options = Options(**options)
    measured = measure(machine, len(machine.costs), options)
    return point_results("w", {}, [{"v": at} for at in range(len(measured))], measured, options)


def codes(result):
    return {finding.code: finding for finding in result.findings}


@pytest.mark.parametrize("seed", range(5))
def test_eager_against_compiled_on_a_gpu_takes_under_25_seconds(seed):
    machine = Machine(
        [40e-6, 80e-6], seed, cores=16, starts=[CONTEXT_S, COMPILED_S], crowding=CROWDING_S, facts=ON_GPU
    )
    # The server imports torch and then the compiler, and two workers describe the GPU and list the cases.
    machine.take("server", 2 * 3.0 + 2 * CONTEXT_S)
    _, compiled = results_of(machine, device="cuda")
    assert machine.now <= 25
    assert (compiled.verdict, compiled.peak_bytes, len(compiled.samples_s)) == ("slower", 64, 6)
    assert sum(what == "start" for what, *_ in machine.events) == 2 + 1 + 2 * 6
    assert machine.resident == 0


@pytest.mark.parametrize("cores", [1, 2, 4, 16])
def test_nothing_else_runs_while_a_turn_is_timed(cores):
    machine = Machine([0.003] * 3, cores=cores, starts=[0.1, 0.1, 0.5])
    results_of(machine)
    timed = [(start, end) for what, start, end in machine.events if what == "timed"]
    others = [(start, end) for what, start, end in machine.events if what != "timed"]
    assert timed == sorted(timed)
    assert not any(start < until and since < end for start, end in timed for since, until in others)
    starts = [start for what, start, _ in machine.events if what == "start"]
    assert (len(set(starts)) < len(starts)) == (cores > 1)


def test_processes_start_together_only_as_memory_and_threads_allow():
    tight = Machine([0.003] * 2, cores=16, memory=300)
    results_of(tight)
    threaded = Machine([0.05] * 2, cores=4, starts=[0.01] * 2, facts={"settings": {"threads": 4}})
    results_of(threaded)
    calls = sorted((start, end) for what, start, end in threaded.events if what == "warm")
    assert tight.most_resident == 2 and all(a[1] <= b[0] for a, b in pairwise(calls))


def test_setups_that_cannot_run_at_once_are_started_in_turn(run, tmp_path):
    results = run(f"""
        import os, time

        @tg.workload(compare={{"n": [1, 2]}})
        def work(n):
            os.mkdir({str(tmp_path / "taken")!r})
            time.sleep(0.2)
            os.rmdir({str(tmp_path / "taken")!r})
            return lambda: 1
    """)
    assert [(each.status, each.peak_bytes is None) for each in results] == [("ok", False)] * 2


@pytest.mark.parametrize(
    ("setup", "together"),
    [
        ("print('ready ' * 200)", True),
        ("torch.save(torch.ones(1), FILE)", False),
        ("held = open(FILE, 'w')", False),
        ("held = socket.create_server(('127.0.0.1', 0))", False),
    ],
)
def test_setups_that_write_files_or_hold_ports_never_start_together(
    launcher, write_workload, setup, together
):
    path = write_workload(f"""
        import socket
        FILE = __file__ + ".pt"

        @tg.workload
        def work():
            held = None
            {setup}
            return lambda: held is None
    """)
    options = Options(warmup_s=0, max_warmup_s=0)
    with WorkerStage(launcher, launcher.plan(resolve(path)).cases, options) as stage:
        stage.cores = 4
        assert (width(stage, [pilot(stage, 0, options)], calling=False) > 1) == together


def test_a_fault_in_company_is_tried_again_one_round_at_a_time():
    machine = Machine([0.003], cores=8, room=1)
    (result,) = results_of(machine)
    assert (result.status, len(result.samples_s), machine.resident) == ("ok", 8, 0)


def test_a_setup_that_cleans_up_has_one_process_at_a_time():
    machine = Machine([0.003], cores=8, facts={"cleans_up": True})
    assert results_of(machine)[0].status == "ok" and machine.most_resident == 1


@pytest.mark.parametrize(
    ("busy", "reasons", "clock", "expected"),
    [
        (0, 0x1, 300, set()),
        (0, 0x4, 1950, set()),
        (60, 0, 1980, {"busy_device"}),
        (0, 0x44, 1200, {"throttled"}),
    ],
    ids=["idle", "capped at full speed", "shared", "hot"],
)
def test_a_shared_or_throttled_gpu_is_reported(monkeypatch, busy, reasons, clock, expected):
    import pynvml

    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-ab-12": 0}.__getitem__,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: reasons,
        "nvmlDeviceGetClockInfo": lambda *_: clock,
        "nvmlDeviceGetMaxClockInfo": lambda *_: 1980,
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=next(readings, busy)),
    }
    readings = iter([100])  # our own work, which the first reading still holds
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    monkeypatch.setattr(gpus, "_SETTLING_S", 0.0)
    baseline, variant = results_of(
        Machine([0.003] * 2, luck=0.2, facts=ON_GPU | {"gpus": ["ab-12"]}), device="cuda"
    )
    assert set(codes(baseline)) & {"busy_device", "throttled"} == expected
    assert not any("--threads" in each.advice for each in baseline.findings + variant.findings)


def test_without_a_driver_nothing_is_said():
    (result,) = results_of(Machine([0.003], facts=ON_GPU | {"gpus": ["none"]}), device="cuda")
    assert result.status == "ok" and not set(codes(result)) & {"busy_device", "throttled"}


def test_a_workload_that_puts_itself_on_a_gpu_is_described_by_it():
    results = results_of(Machine([0.003], facts=ON_GPU))
    launcher = SimpleNamespace(environment="described {}".format)
    assert findings.own_device(results) == "cuda:0"
    assert cluster.described(launcher, results, "the CPU").environment == "described cuda:0"


def test_a_device_side_error_is_found_again_with_launches_blocking(run):
    (result,) = run("""
        import os

        def look_up():
            if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
                raise RuntimeError("CUDA error: device-side assert triggered")

        def multiply():
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")

        @tg.workload
        def work():
            return lambda: (look_up(), multiply())
    """)
    assert "device-side assert" in result.failure.message and "in look_up" in result.failure.traceback
    assert "CUBLAS_STATUS_NOT_INITIALIZED" in result.failure.traceback


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
@pytest.mark.parametrize("usable", [True, False])
def test_an_import_that_opens_the_driver_is_shared_if_a_fork_can_use_the_device(
    tmp_path, monkeypatch, usable
):
    (tmp_path / "driver.py").write_text(f"""
import os, sys
from torchgauge.workers import machine
FILE, PID, CHECK = open(__file__), os.getpid(), os.getenv("PYTORCH_NVML_BASED_CUDA_CHECK")
sys.modules["__main__"]._DRIVER_FILES = (__file__,)
machine.use_gpu = lambda: 1 / {usable}
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Launcher() as launcher:
        launcher.expect("driver")
        with launcher.worker() as worker:
            seen = worker.call(eval, "getattr(__import__('sys').modules.get('driver'), 'CHECK', None)", {})
    assert seen == ("1" if usable else None)


@pytest.mark.gpu
def test_workers_on_a_gpu_inherit_the_compiler():
    with Launcher() as launcher:
        launcher.expect("torch._dynamo", "torch._inductor.compile_fx")
        assert launcher.environment("cuda").device == "cuda"
        with launcher.worker() as worker:
            assert worker.call(eval, "'torch._inductor.compile_fx' in __import__('sys').modules", {})


@pytest.mark.gpu
def test_a_bad_index_is_blamed_on_its_own_line(run):
    (result,) = run("""
        @tg.workload
        def work():
            table, bad = torch.ones(8, 8, device="cuda"), torch.tensor([99], device="cuda")
            def step():
                rows = torch.nn.functional.embedding(bad, table)
                return rows @ table
            return step
    """)
    assert "embedding(bad, table)" in result.failure.traceback
