"""`diff` of saved results, on simulated runs of a machine that changes speed between them."""

import json
import math
import random
from statistics import median

import msgspec
import pytest
import torch

import torchgauge as tg
from torchgauge.measure.checks import fingerprints
from torchgauge.measure.checks.outputs import Tolerance
from torchgauge.measure.checks.snapshots import store
from torchgauge.measure.checks.witnessed import Snapshot
from torchgauge.measure.points import measure_point
from torchgauge.records.bench import BenchRecord, CaseResult
from torchgauge.records.environment import Environment
from torchgauge.records.fingerprint import Fingerprint
from torchgauge.records.options import Options
from torchgauge.workloads.sources import resolve

ENVIRONMENT = Environment(
    torchgauge="0", torch="2.9", python="3", system="", cpu="", cores=2, memory_bytes=1, threads=2,
    device="cpu", device_name="",
)  # fmt: skip


def case(name="a", work=1.0, machine=1.0, chance=None, status="ok"):
    chance = chance or random.Random(0)
    result = CaseResult(workload="w", point={}, variant={"v": name}, status=status)
    if status == "ok":
        result.fingerprint = Fingerprint(rtol=1e-4)
        speeds = [machine * chance.lognormvariate(0, 0.1) for _ in range(10)]
        result.samples_s = [
            [work * speed * chance.lognormvariate(0, 0.02) for _ in range(5)] for speed in speeds
        ]
        result.median_s = median(map(median, result.samples_s))
        for kernel in ("compute", "memory", "dispatch"):
            result.reference_s[kernel] = [
                [s * chance.lognormvariate(0, 0.02) for _ in range(5)] for s in speeds
            ]
    return result


def run(*cases, **fields):
    return BenchRecord(**{"target": "w", "environment": ENVIRONMENT, "results": list(cases)} | fields)


def codes(record):
    return {finding.code for finding in record.findings}


@pytest.mark.parametrize(("work", "passes"), [(1.0, True), (1.3, False)])
def test_the_gate_sees_through_drift_of_forty_percent(work, passes):
    chance, right = random.Random(1), 0
    for _ in range(100):
        before, after = (case("a", each, math.exp(chance.uniform(-0.2, 0.2)), chance) for each in (1.0, work))
        right += tg.diff(run(before), run(after), fail_above=5).passed == passes
    assert right >= 97


def test_the_speedup_is_corrected_and_the_drift_is_stated():
    (change,) = tg.diff(run(case()), run(case(work=0.5, machine=2))).results
    assert (change.speedup.value, change.drift) == pytest.approx((2, 2), rel=0.05)
    assert (change.verdict, change.before_s) == ("faster", pytest.approx(change.after_s))


def test_another_torch_is_not_mistaken_for_drift():
    newer = msgspec.structs.replace(ENVIRONMENT, torch="2.14")
    record = tg.diff(run(case()), run(case(machine=1.5), environment=newer), fail_above=5)
    assert record.results[0].speedup.value == pytest.approx(1 / 1.5)
    assert (record.results[0].verdict, codes(record)) == ("undecided", {"environment_differs", "noisy"})
    assert "torch: 2.9 to 2.14" in record.findings[0].message


def test_added_and_lost_cases_are_named_and_do_not_fail_the_gate():
    record = tg.diff(run(case("a"), case("old")), run(case("new"), case("a")), fail_above=5)
    assert {each.code: each.evidence["cases"] for each in record.findings} == {
        "cases_lost": ["w v=old"],
        "cases_added": ["w v=new"],
    }
    assert record.passed and len(record.results) == 1


@pytest.mark.parametrize(
    ("after", "code"),
    [
        (run(case("a"), case("b", status="failed")), "broken"),
        (run(case("a"), case("b", status="mismatch")), "broken"),
        (run(case("a"), complete=False), "incomplete"),
        (run(case("c")), "nothing_compared"),
    ],
)
def test_what_else_fails_the_gate(after, code):
    record = tg.diff(run(case("a"), case("b")), after, fail_above=5)
    assert not record.passed and code in codes(record)


def test_the_command(cli, tmp_path):
    run(case()).save(tmp_path / "before.json")
    slower = json.dumps(run(case(work=1.3)).to_dict(), indent=2, sort_keys=True)
    (tmp_path / "after.json").write_text(slower, encoding="utf-16")
    failed = cli("diff", "before.json", "after.json", "--fail-above", 5, "--json", "d.json", cwd=tmp_path)
    assert failed.returncode == 1 and "w v=a takes 30.0% longer" in failed.stdout
    assert tg.load(tmp_path / "d.json").rows()[0]["verdict"] == "slower"
    assert cli("diff", "before.json", "after.json", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "damaged"),
        (lambda text: text.replace('"schema":1', '"schema":99'), "upgrade"),
        (lambda text: text.replace('"samples_s":[[', '"samples_s":[[-'), "positive times"),
        (lambda text: '{"traceEvents": []}', "not a saved result"),
        (lambda text: "", "empty"),
    ],
)
def test_bad_files(tmp_path, damage, message):
    run(case()).save(tmp_path / "good.json")
    (tmp_path / "bad.json").write_text(damage((tmp_path / "good.json").read_text()))
    with pytest.raises(tg.InputError, match=message):
        tg.diff(tmp_path / "good.json", tmp_path / "bad.json")


COMMITS = """
from torch import nn

@tg.workload(sweep={{"commit": {commits}}})
def work(commit):
    net = nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.1), nn.GELU(), nn.Linear(64, 8))
    x = torch.randn(64, 32)
    def step():
        with torch.autocast("cpu", enabled=commit == "autocast"):
            y = torch.cat([net(part) for part in x.chunk(2 if commit == "halves" else 1)]).float()
        net.zero_grad()
        if commit != "no_backward":
            y.square().mean().backward()
        y = y.detach() * {{"times_100": 100, "times_1.01": 1.01, "negated": -1}}.get(commit, 1)
        y[-1] *= commit != "one_row"
        return y.masked_fill(x[:, :8] > 1, -1e9)
    return step
"""


@pytest.fixture(scope="module")
def commits(launcher, tmp_path_factory):
    path = tmp_path_factory.mktemp("commits") / "work.py"
    names = ["first", "halves", "autocast", "times_100", "times_1.01", "negated", "one_row", "no_backward"]
    path.write_text("import torch\nimport torchgauge as tg\n" + COMMITS.format(commits=names))
    options = Options(rounds=2, budget_s=0.01, warmup_s=0.0, max_warmup_s=0.05)
    results = [measure_point(launcher, cases, options)[0] for cases in launcher.plan(resolve(path)).points]
    return {
        each.point["commit"]: msgspec.structs.replace(case(), fingerprint=each.fingerprint)
        for each in results
    }


def test_the_gate_fails_when_a_commit_changes_the_answer(commits):
    records = {
        name: tg.diff(run(commits["first"]), run(each), fail_above=5) for name, each in commits.items()
    }
    assert [name for name, each in records.items() if each.passed] == ["first", "halves", "autocast"]
    assert codes(records["halves"]) == set() and codes(records["times_100"]) == {"answer_changed"}
    assert "another answer" in str(records["times_100"]) and "longer" not in str(records["times_100"])
    assert len(msgspec.json.encode(commits["first"].fingerprint)) < 1000


def test_answers_that_cannot_be_compared_get_a_note(commits):
    older = tg.diff(
        run(msgspec.structs.replace(case(), fingerprint=None)), run(commits["times_100"]), fail_above=5
    )
    reseeded = tg.diff(run(commits["first"]), run(commits["negated"], options=Options(seed=1)), fail_above=5)
    for record in (older, reseeded):
        assert record.passed and codes(record) == {"answers_not_compared"}


def test_a_fingerprint_counts_changed_indices_and_sees_a_gross_change_through_other_draws(tmp_path):
    def print_of(value, draws=""):
        snapshot = Snapshot(1, 0, store(value, str(tmp_path))[0], draws)
        return fingerprints.fingerprint([snapshot], Tolerance(), repeats=True)

    ids = torch.randint(50_000, (4096,), generator=torch.manual_seed(0))
    one, many = (torch.where(torch.arange(4096) < count, ids + 1, ids) for count in (1, 400))
    assert fingerprints.change(print_of(ids), print_of(one)) is None
    assert "of its elements" in fingerprints.change(print_of(ids), print_of(many))
    assert fingerprints.change(print_of(1.4), print_of(1.5, "other")) is None
    assert "scale" in fingerprints.change(print_of(1.4), print_of(140.0, "other"))
