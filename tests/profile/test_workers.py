"""`profile` through real worker processes."""

import json

import pytest

import torchgauge as tg
from torchgauge.explain.findings import about_result
from torchgauge.explain.overhead import OPTIONS, Trial, option_cost
from torchgauge.explain.profiling import trace_paths
from torchgauge.records.profile import Detail, ProfileResult
from torchgauge.workloads.sources import Case, Source


def calls(result):
    return {each.name: each.calls for each in result.operators}


def cause(result, kind):
    return next(each for each in result.explanation.causes if each.kind == kind)


def test_scripting_runs_more_matmuls(profile_target, tmp_path):
    chosen = {"mode": ["eager", "script"], "network": ["mlp"], "rows": [8]}
    eager, script = profile_target("fusion", chosen, traces=tmp_path)
    assert eager.explanation is None and eager.steps == script.steps == 3
    products = [
        sum(calls(each).get(name, 0) for name in ("aten::mm", "aten::addmm")) for each in (eager, script)
    ]
    assert products[0] == 14 and products[1] > 14
    assert any(
        f"{products[1]:.0f} matmuls where eager runs 14" in each.detail for each in script.explanation.causes
    )
    assert script.explanation.delta_us == pytest.approx(script.step_us - eager.step_us)
    assert eager.distortion == pytest.approx(eager.profiled_step_us / eager.step_us)
    assert [each.class_name for each in eager.modules[1:3]] == ["Linear", "Erf"]
    assert sum(each.delta_us for each in script.explanation.causes) == pytest.approx(
        script.explanation.delta_us
    )

    assert sorted(path.name for path in tmp_path.iterdir()) == [eager.trace_file, script.trace_file]
    assert eager.trace_file == "fusion,network=mlp,rows=8,mode=eager.json"
    kept = tg.trace(tmp_path / eager.trace_file).results[0]
    assert len(kept.steps) == 3 and [each.name for each in kept.modules] == [
        m.name for m in eager.modules[:-2]
    ]
    assert {each.name: each.self_us / 3 for each in kept.operators} == pytest.approx(
        {each.name: each.self_us for each in eager.operators}
    )


FAULTS = """
import os, signal, time

@tg.workload(compare={"way": ["fine", "crash", "raise", "skip", "wrong", "own", "sleep"]})
def work(way):
    if way == "skip":
        raise tg.Skip("not here")
    x = torch.ones(4)

    def step():
        if way == "crash" and torch.autograd._profiler_enabled():
            os.kill(os.getpid(), signal.SIGSEGV)
        if way == "raise":
            raise KeyError("broken")
        if way == "own":
            with torch.profiler.profile():
                pass
        if way == "sleep":
            time.sleep(0.02)
        return x.sin() + (way == "wrong")

    return tg.Step(step, reset=lambda: x.fill_(1))
"""


def test_faults_are_rows(profile_target, write_workload):
    results = {each.variant["way"]: each for each in profile_target(write_workload(FAULTS))}
    assert {way: each.status for way, each in results.items()} == {
        "fine": "ok", "crash": "failed", "raise": "failed", "skip": "skipped", "wrong": "ok",
        "own": "skipped", "sleep": "ok",
    }  # fmt: skip
    assert results["wrong"].findings[0].code == "mismatch" and results["wrong"].explanation
    crash = results["crash"]
    assert crash.failure.message.startswith("under the profiler, crashed with SIGSEGV")
    assert crash.step_us > 0 and crash.profiled_step_us is None and crash.explanation is None
    assert "profiler of its own" in results["own"].findings[0].message
    assert "aten::fill_" not in calls(results["fine"]) and calls(results["fine"])["aten::sin"] == 1
    assert cause(results["sleep"], "idle").delta_us > 10_000


def test_an_empty_capture_fails_and_leaves_no_explanation(profile_target, write_workload):
    source = """
    @tg.workload(compare={"way": ["empty", "fine"]})
    def work(way):
        return lambda: [torch.ones(1)][:0] if way == "fine" else []
    """
    empty, fine = profile_target(write_workload(source))
    assert (empty.status, empty.findings[0].code) == ("failed", "empty_capture")
    assert fine.status == "ok" and "no_baseline_capture" in {each.code for each in fine.findings}


def test_one_process_at_a_time_with_stacks_and_a_formula(profile_target, write_workload):
    source = """
    @torch.library.custom_op("mine::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    tg.formula("mine::twice")(lambda x: 3 * x.numel)

    @tg.workload(compare={"custom": [False, True]})
    def work(custom):
        x = torch.ones(5)
        def step():
            return twice(x) if custom else x * 2
        return step
    """
    plain, custom = profile_target(write_workload(source), alternate=True, detail=Detail(True, True, True))
    assert custom.explanation and "unpaired" in {each.code for each in custom.findings}
    assert [(each.name, each.flops) for each in custom.work] == [("mine::twice", 15)]
    assert plain.functions[0].name.startswith("step (work.py:")


def test_inductor_kernels_are_named(profile_target, write_workload):
    source = """
    @tg.workload(compare={"mode": [tg.eager, tg.compile]})
    def work(mode):
        run, x = mode(lambda x: (x * 2).sin() + 1), torch.ones(4096)
        return lambda: run(x)
    """
    _, compiled = profile_target(write_workload(source))
    (kernel,) = compiled.kernels
    assert (kernel.calls, kernel.replaces) == (1, ["aten::add", "aten::mul", "aten::sin"])
    assert [(each.bytes, each.flops) for each in compiled.work] == [(2 * 4 * 4096, None)]
    assert cause(compiled, "fusion").detail.startswith(
        f"1 fused kernel ({kernel.name}) where eager runs 3 calls"
    )
    assert cause(compiled, "compile").name == "compile guards and wrappers"


def test_overhead_has_a_row_for_every_option(profile_target, write_workload):
    source = """
    import os, sys

    @tg.workload
    def work():
        x = torch.ones(4, 4)
        def step():
            if sys.getprofile() is not None:  # only with stacks
                os.abort()
            return x @ x + 1
        return step
    """
    (result,) = profile_target(write_workload(source), overhead=True)
    rows = {each.option: each for each in result.overhead}
    assert list(rows) == list(OPTIONS) and result.operator_calls == 2
    assert {name for name, row in rows.items() if row.status != "ok"} == {"stacks", "all four", "device only"}
    assert "SIGABRT" in rows["stacks"].reason and rows["device only"].status == "skipped"
    plain = rows["plain"]
    assert plain.per_operator_us.value == pytest.approx(plain.per_step_us.value / 2)
    assert all(
        each.low <= each.value <= each.high for each in (plain.start_stop_us, plain.parse_us, plain.export_us)
    )


def test_overhead_intervals_are_over_processes():
    def trial(recorded_s):
        return Trial(1.0, recorded_s, 0.003, 0.0, None, None)

    cost = option_cost("plain", [[trial(2.0), trial(2.0), trial(9.0)], [trial(4.0)]], operator_calls=1e6)
    assert cost.per_operator_us.value == pytest.approx(2) and cost.parse_us is None
    assert cost.per_operator_us.high == pytest.approx(2 + 12.706, abs=1e-3)


def test_the_study_under_profile(profile_target):
    chosen = {
        "profiler": ["none", "plain", "legacy", "device"],
        "chain": ["loop"],
        "mode": ["eager"],
        "length": [8],
    }
    none, plain, legacy, device = profile_target("profiler-overhead", chosen)
    assert none.status == "ok" and calls(none)["aten::mm"] == 8
    assert [each.status for each in (plain, legacy, device)] == ["skipped"] * 3
    assert plain.step_us and legacy.step_us and not device.step_us


@pytest.mark.parametrize(
    ("overall", "paired", "codes"), [(2.8, 0.96, ["drifted"]), (1.6, 1.5, ["distorted"])]
)
def test_drift_is_told_from_the_profilers_stretch(overall, paired, codes):
    result = ProfileResult(
        workload="w", point={}, variant={}, status="ok", distortion=overall, paired_distortion=paired
    )
    assert [each.code for each in about_result(result)] == codes


def test_trace_names_are_safe_and_distinct(tmp_path):
    labels = ["a/b", "a b", "A_B", "../../x", "é" * 300, "é" * 301]
    cases = [Case(Source("w"), "w", {}, {"v": label}) for label in labels]
    paths = list(trace_paths(cases, tmp_path).values())
    assert len({path.name.casefold() for path in paths}) == len(labels)
    assert all(path.parent == tmp_path and len(path.name.encode()) < 255 for path in paths)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"traces": __file__}, "it is a file"),
        ({"traces": f"{__file__}/below"}, "cannot keep traces"),
        ({"steps": 0}, "steps must be"),
        ({"rounds": 1}, "rounds must be"),
        ({"budget": float("nan")}, "budget must be"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, words):
    with pytest.raises(tg.InputError, match=words):
        tg.profile("fusion", **options)


def test_the_command(cli, write_workload, tmp_path):
    source = """
    @tg.workload(compare={"copies": [0, 3]})
    def work(copies):
        net, x = torch.nn.Linear(8, 8), torch.ones(8)
        return lambda: net([x.clone() for _ in range(copies)] and x if copies else x)
    """
    quick = [
        "--rounds",
        2,
        "--steps",
        2,
        "--warmup",
        0,
        "--threads",
        1,
        "--traces",
        tmp_path / "new" / "folder",
    ]
    done = cli(
        "profile", write_workload(source), *quick, "--json", tmp_path / "p.json", "--csv", tmp_path / "p.csv"
    )
    assert done.returncode == 0, done.stderr
    assert "3 calls where copies=0 runs none" in " ".join(done.stdout.split())
    record = json.loads((tmp_path / "p.json").read_text())
    assert record["kind"] == "profile" and str(tmp_path) not in json.dumps(record)
    contract = {
        "workload",
        "point",
        "variant",
        "status",
        "step_us",
        "profiled_step_us",
        "operators",
        "kernels",
        "modules",
    }
    assert all(contract <= set(result) for result in record["results"])
    assert len(list((tmp_path / "new" / "folder").iterdir())) == 2
    assert "causes" in (tmp_path / "p.csv").read_text()
