"""The search, with a judge whose speeds and answers the tests decide."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchgauge as tg
from torchgauge import units
from torchgauge.records import transforms as kinds
from torchgauge.records.bench import Interval
from torchgauge.records.tune import TuneRecord
from torchgauge.tuning.judging import Confirmed
from torchgauge.tuning.moves import moves_for
from torchgauge.tuning.points import Tuner
from torchgauge.tuning.survey import Survey, models_of, with_variables
from torchgauge.workloads.sources import Case, Source

NET = {"Net": "Net"} | {
    f"Net.layers.{at}{part}": kind
    for at in range(3)
    for part, kind in [("", "Block"), (".norm", "BatchNorm2d")]
}


def survey(**changes):
    (model,) = with_variables(models_of(NET), {})
    model.image_dims = {4}
    usual = {
        "device": "cuda", "models": [model], "trains": True, "float32_products": True, "can_tf32": True,
        "can_benchmark": True, "half_dtypes": ["bfloat16", "float16"], "optimizers": {"optimizer": ["fused"]},
        "shares": {"convolution": 0.5, "attention": 0.2, "optimizer": 0.2},
    }  # fmt: skip
    return Survey(**usual | changes)


class Judge:
    """`speed`, `wrong` and `size` take a candidate's phrases. Each candidate costs one second."""

    runs, device = True, None

    def __init__(self, speed, wrong=lambda _: None, size=lambda _: 100, noise=0.0, seed=0, time_s=1000):
        self.speed, self.wrong, self.size, self.noise, self.left = speed, wrong, size, noise, time_s
        self.chance, self.raced, self.survey = random.Random(seed), set(), survey()

    def spare_s(self):
        return self.left

    def start(self, baseline):
        self.baseline = baseline
        return self.survey

    def ratio(self, candidate, other, width):
        value = self.speed(set(candidate.changes)) / self.speed(set(other.changes))
        value *= math.exp(self.chance.gauss(0, self.noise))
        return Interval(value, value * math.exp(-width * self.noise), value * math.exp(width * self.noise))

    def race(self, leader, rivals):
        self.left -= len(rivals)
        self.raced |= set(rivals)
        return {each: self.ratio(each, leader, 1) for each in rivals}

    def approve(self, candidate):
        if fault := self.wrong(set(candidate.changes)):
            candidate.refuse(fault, "as the test says")
        return not fault

    def peak(self, candidate):
        candidate.peak_bytes = self.size(set(candidate.changes))
        return candidate.peak_bytes

    def log(self, candidate):
        return None

    def confirm(self, winner):
        if winner is self.baseline:
            return Confirmed(Interval(1, 1, 1), False, 1.0)
        speedup = self.ratio(winner, self.baseline, 2)
        return Confirmed(speedup, speedup.low > 1 and speedup.value > 1.02, 1.0, output_error=0.01)


def product(factors):
    return lambda changes: math.prod(factors.get(each, 1.0) for each in changes)


def tuner(judge, limit=None, exact=False):
    return Tuner(judge, Case(Source("work.py"), "work", {}, {}), limit, exact, 8, lambda what: None)


def tune(judge, **options):
    made = tuner(judge, **options)
    made.run()
    return made.result()


def fates(result):
    return {" + ".join(each.changes): each.fate for each in result.tried}


def codes(result):
    return [each.code for each in result.findings]


PHRASES = ["TF32", "channels last", "cuDNN benchmark mode", "fused optimizer", "autocast to bfloat16"]


@given(st.lists(st.sampled_from([0.5, 1.0, 1.01, 1.2, 2.0]), min_size=6, max_size=6))
def test_independent_changes_are_kept_if_and_only_if_they_gain(values):
    factors = dict(zip([*PHRASES, "compile the model"], values, strict=True))
    result = tune(judge := Judge(product(factors)))
    assert set(result.best.changes) == {name for name, factor in factors.items() if factor > 1.1}
    assert result.best.gains == pytest.approx([factors[each] for each in result.best.changes])
    assert len(judge.raced) < 30  # of the 1,344 in the grid
    assert [*fates(result).values()].count("best") == 1


def test_a_change_that_another_makes_idle_is_left_out():
    def speed(changes):
        halved = 3 if "autocast to bfloat16" in changes else 2 if "TF32" in changes else 1
        return halved * (1.5 if "compile the model" in changes else 1.2 if "channels last" in changes else 1)

    result = tune(Judge(speed))
    assert result.best.changes == ["compile the model", "autocast to bfloat16"]
    assert result.best.speedup.value == pytest.approx(4.5)
    assert "0.01 of their scale" in result.findings[codes(result).index("precision_lowered")].message


def test_graphs_are_tried_even_where_compiling_loses_and_may_make_autocast_pay():
    def speed(changes):
        if "compile the model with CUDA graphs" in changes:
            return 4 * (1.5 if "autocast to bfloat16" in changes else 1)
        return 0.9 ** len(changes)

    assert tune(Judge(speed)).best.changes == ["compile the model with CUDA graphs", "autocast to bfloat16"]


@pytest.mark.parametrize("fault", ["mismatch", "unconfirmed"])
def test_a_refused_answer_never_wins(fault):
    factors = {"autocast to bfloat16": 3, "autocast to float16 with loss scaling": 2.5, "channels last": 1.3}
    result = tune(Judge(product(factors), lambda changes: "autocast to bfloat16" in changes and fault))
    assert fates(result)["autocast to bfloat16"] == fault
    assert result.best.speedup.value == pytest.approx(1.3 * (2.5 if fault == "mismatch" else 1))


def test_exact_leaves_out_lower_precision():
    result = tune(Judge(product(dict.fromkeys(PHRASES, 1.5))), exact=True)
    assert set(result.best.changes) == {"channels last", "cuDNN benchmark mode", "fused optimizer"}
    assert fates(result)["lower precision"] == "not_tried"


def test_the_luckiest_of_many_is_not_proposed():
    results = [tune(Judge(lambda _: 1.0, noise=0.03, seed=seed)) for seed in range(200)]
    assert sum("not_repeated" in fates(each).values() for each in results) > 100
    assert sum(bool(each.best.changes) for each in results) <= 10
    assert all(each.best.code == "" for each in results if not each.best.changes)


def test_the_search_stops_when_its_time_is_spent():
    result = tune(Judge(product({"channels last": 2, "compile the model": 2}), time_s=3))
    assert result.best.changes == ["channels last"] and "out_of_time" in codes(result)
    assert fates(result)["channels last + compile the model"] == "out_of_time"


def test_an_interrupt_keeps_the_best_so_far():
    def speed(changes):
        if any("compile" in each for each in changes):
            raise KeyboardInterrupt
        return 2 if "channels last" in changes else 1

    with pytest.raises(KeyboardInterrupt):
        (made := tuner(Judge(speed))).run()
    result = made.result()
    assert result.best.changes == ["channels last"] and "torch.channels_last" in result.best.code
    assert result.best.speedup.low < 1.9 and "tuning_interrupted" in codes(result)


def test_a_limit_refuses_what_is_faster_and_larger():
    size = product({"fused optimizer": 3, "channels last": 1.5})
    judge = Judge(product({"fused optimizer": 2, "channels last": 1.2}), size=lambda c: int(100 * size(c)))
    result = tune(judge, limit=200)
    assert (result.best.changes, result.best.fits) == (["channels last"], True)
    assert fates(result)["fused optimizer"] == "over_limit"


@pytest.mark.parametrize("limit", [120, 80])
@pytest.mark.parametrize(("gain", "kept"), [(3, True), (1.2, False)])
def test_a_change_over_the_limit_is_tried_with_checkpoints(limit, gain, kept):
    half, whole = "autocast to bfloat16", "checkpoint layers.*"
    size = product({half: 1.5, whole: 0.4})
    result = tune(Judge(product({half: gain, whole: 0.75}), size=lambda c: int(100 * size(c))), limit=limit)
    if kept or limit < 100:
        assert result.best.changes == [whole, half] and result.best.gains == pytest.approx([0.75, gain])
    else:
        assert result.best.changes == [] and fates(result)[f"{whole} + {half}"] == "slower"
    assert result.best.fits


@pytest.mark.parametrize("trains", [True, False])
def test_a_change_over_the_limit_needs_no_checkpoints_once_another_has_made_room(trains):
    size = product({"channels last": 1.5, "autocast to bfloat16": 0.6, "checkpoint layers.*": 0.4})
    speed = product({"channels last": 1.06, "compile the model": 1.5, "checkpoint layers.*": 0.75})
    judge = Judge(speed, size=lambda c: int(100 * size(c) * (0.5 if "compile the model" in c else 1)))
    judge.survey.trains = trains
    best = tune(judge, limit=110).best
    assert best.changes == ["channels last", "compile the model"] and best.fits


@pytest.mark.parametrize("seed", range(40))
def test_any_search_ends_with_an_approved_result_within_the_limit(seed):
    def draw(kind, changes):
        return random.Random(f"{seed} {kind} {sorted(changes)}").random() if changes else 0.5

    def wrong(changes):
        return "mismatch" if draw("wrong", changes) < 0.4 else None

    judge = Judge(
        lambda c: 0.5 + draw("speed", c), wrong, lambda c: int(50 + 100 * draw("size", c)), 0.05, seed
    )
    best = tune(judge, limit=100).best
    assert judge.left > 800 and best.fits and not wrong(set(best.changes))


def test_a_doubtful_gain_is_raced_again_on_top_of_the_winner():
    class Doubting(Judge):
        def ratio(self, candidate, other, width):
            value = super().ratio(candidate, other, width).value
            return Interval(value, value / (1.2 if other is self.baseline else 1), value * 1.2)

    result = tune(Doubting(product({"channels last": 2, "fused optimizer": 1.1})))
    assert result.best.changes == ["fused optimizer", "channels last"]


def test_with_no_log_every_block_is_checkpointed():
    judge = Judge(
        product({"checkpoint layers.*": 0.75}), size=lambda c: 40 if "checkpoint layers.*" in c else 100
    )
    result = tune(judge, limit=50)
    assert (result.best.changes, result.best.speedup.value) == (["checkpoint layers.*"], 0.75)
    assert {"not_planned", "statistics_recomputed"} <= set(codes(result))
    assert [(each.peak_bytes, each.slowdown) for each in result.curve] == [
        (100, 1),
        (40, pytest.approx(4 / 3)),
    ]


def test_a_peak_that_is_not_known_does_not_pass():
    result = tune(Judge(product({"channels last": 2}), size=lambda _: None), limit=50)
    record = TuneRecord(target="work.py", environment=None, time_s=9, results=[result], complete=True)
    assert result.best.fits is None and "no_peak_memory" in codes(result) and not record.passed()


def test_a_plan_that_fits_is_kept_when_the_baseline_has_no_peak():
    judge = Judge(lambda c: 0.9 ** len(c), size=lambda c: 40 if "checkpoint layers.*" in c else None)
    best = tune(judge, limit=50).best
    assert (best.changes, best.fits) == (["checkpoint layers.*"], True)


@pytest.mark.parametrize("time_s", [1, 9, 14])
def test_a_plan_is_found_however_little_time_is_left_to_race_it(time_s):
    size = lambda changes: 40 if "checkpoint layers.*" in changes else 100  # noqa: E731
    result = tune(Judge(product(dict.fromkeys(PHRASES, 1.5)), size=size, time_s=time_s), limit=50)
    assert result.best.fits and [*fates(result).values()].count("best") == 1


def test_a_plan_that_fails_in_its_race_never_wins():
    class Failing(Judge):
        def race(self, leader, rivals):
            for each in rivals:
                each.refuse("failed", "as the test says")
            return {}

    result = tune(Failing(product({}), size=lambda c: 40 if "checkpoint layers.*" in c else 100), limit=50)
    assert (result.best.changes, result.best.fits) == ([], False)


@pytest.mark.parametrize("when", ["race", "confirm"])
def test_a_leader_that_fails_gives_way_to_the_one_before(when):
    class Failing(Judge):
        def fails(self, leader, now):
            if now == when and "fused optimizer" in leader.changes:
                leader.refuse("failed", "as the test says")
            return leader.fault

        def race(self, leader, rivals):
            return {} if self.fails(leader, "race") else super().race(leader, rivals)

        def confirm(self, winner):
            return None if self.fails(winner, "confirm") else super().confirm(winner)

    result = tune(Failing(product({"channels last": 2, "fused optimizer": 1.2})))
    assert (result.best.changes, result.best.speedup.value) == (["channels last"], 2)
    assert fates(result)["fused optimizer + channels last"] == "failed"


def test_what_pays_only_in_16_bits_is_found():
    def speed(changes):
        rest = product({"channels last": 1.3, "cuDNN attention": 1.2})(changes)
        return 2 * rest if "autocast to bfloat16" in changes else 1 / rest

    assert tune(Judge(speed)).best.speedup.value == pytest.approx(2 * 1.3 * 1.2)


def test_a_change_that_replaces_another_is_credited_with_all_that_it_gives():
    factors = {"compile each block": 1.5, "compile the model": 2, "compile the model with CUDA graphs": 3}
    assert tune(Judge(product(factors))).best.gains == [pytest.approx(3)]


def test_the_profile_rules_out_what_cannot_help():
    moves = moves_for(
        survey(device="cpu", half_dtypes=[], can_tf32=False, shares={"matmul": 0.97, "optimizer": 0.01}),
        False,
        2,
    )
    assert (moves.switches, moves.compilers) == ([], [])
    assert set(moves.left_out) == {"lower precision", "fused optimizer", "compile"}
    starved = moves_for(survey(loader_workers=0, shares={"outside": 0.5}), True, 16)
    assert {kinds.LoaderWorkers(2), kinds.LoaderWorkers(8), kinds.PinnedMemory()} <= set(starved.switches)


def test_a_result_is_saved_and_shown_in_every_format(tmp_path, cli):
    judge = Judge(product({"channels last": 2}))
    judge.survey.models[0].place = kinds.Place("Net", variable="<b>```net")
    environment = tg.load(
        next((tmp_path / __file__).parents[1].glob("fixtures/results/schema-1/bench*"))
    ).environment
    record = TuneRecord(target="work.py", environment=environment, time_s=9, results=[tune(judge)])
    record.save(tmp_path / "tuned.json")
    assert tg.load(tmp_path / "tuned.json") == record
    paths = {form: tmp_path / f"tuned.{form}" for form in ("html", "markdown", "csv")}
    tg.report(tmp_path / "tuned.json", **paths)
    line = "<b>```net.to(memory_format=torch.channels_last)"
    assert (
        f"\n{line}\n" in str(record)
        and f"````python\nimport torch\n\n{line}\n````" in paths["markdown"].read_text()
    )
    for page in (paths["html"].read_text(), record._repr_html_()):
        assert "&lt;b&gt;```net.to(" in page and "<b>```" not in page
    assert "channels last,2" in paths["csv"].read_text()


@pytest.mark.parametrize(
    ("given", "size"),
    [("24GiB", 24 * 2**30), ("1.5 gb", 1.5e9), ("500M", 5e8), (4096, 4096), (2e9, 2e9), ("7 B", 7)],
)
def test_sizes(given, size):
    assert units.parse_size(given, "--memory") == size


@pytest.mark.parametrize(
    "options", [{"memory": each} for each in ("", "GiB", "-1", 0, "1,5GiB", "2 gigs", True, 1e99)]
)
def test_a_bad_size_is_refused(options):
    with pytest.raises(tg.InputError, match="--memory takes"):
        tg.tune("gpt", **options)


@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf, "60"])
def test_a_bad_time_is_refused(seconds):
    with pytest.raises(tg.InputError, match="--time must"):
        tg.tune("gpt", time=seconds)
