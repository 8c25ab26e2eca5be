"""The scheduling and the statistics, on a simulated machine whose clock we control."""

import pytest
from simulated import Machine

from torchgauge.measure import stats, sweeps
from torchgauge.measure.measurements import Measured
from torchgauge.measure.results import point_results
from torchgauge.measure.rounds import time_rounds
from torchgauge.measure.warmup import pilot
from torchgauge.records.bench import CaseResult, Interval
from torchgauge.records.options import Options


def simulate(machine, **options):
    options = Options(**options)
    cases = [Measured(pilot=pilot(machine, index, options)) for index in range(len(machine.costs))]
    time_rounds(machine, cases, options, chance=machine.chance)
    return point_results("w", {}, [{"v": index} for index in range(len(cases))], cases, options)


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("luck", [0.005, 0.05])
def test_intervals_cover_the_truth_for_all_variants_at_once(luck):
    truths, covered, alarms = [1, 1, 1, 2], 0, 0
    for seed in range(400):
        machine = Machine([0.003] + [0.003 / truth for truth in truths], seed, luck)
        _, *others = simulate(machine, budget_s=0.6, max_warmup_s=0.5)
        covered += all(
            r.speedup.low <= truth <= r.speedup.high for r, truth in zip(others, truths, strict=True)
        )
        alarms += any(each.verdict in ("faster", "slower") for each in others[:3])
    assert covered >= 368
    assert alarms <= 24


def test_five_percent_more_work_is_found_through_the_drift():
    results = [simulate(Machine([0.003, 0.003, 0.00315], seed)) for seed in range(40)]
    assert sum(each[2].verdict == "slower" for each in results) >= 38
    assert sum("never_levelled" in codes(case) for each in results for case in each) <= 3


def test_a_doubtful_difference_gets_as_many_rounds_again():
    results = [simulate(Machine([0.003, 0.00315], seed, luck=0.03))[1] for seed in range(60)]
    once = [simulate(Machine([0.003, 0.00315], seed, luck=0.03), rounds=8)[1] for seed in range(60)]
    assert {len(each.samples_s) for each in results} == {6, 8, 12, 16}
    assert {len(each.samples_s) for each in once} == {8}
    assert sum(each.verdict == "slower" for each in results) >= 5 + sum(
        each.verdict == "slower" for each in once
    )


def test_a_second_look_adds_no_false_alarms():
    results = [simulate(Machine([0.003, 0.003], seed, luck=0.2))[1] for seed in range(400)]
    assert sum(len(each.samples_s) > 8 for each in results) > 200
    assert sum(each.verdict in ("faster", "slower") for each in results) <= 24


@pytest.mark.parametrize("cost", [1e-6, 1e-3, 1.0, 60.0])
def test_steps_from_a_microsecond_to_a_minute(cost):
    machine = Machine([cost, cost / 2], luck=0.002, noise=0, drift=0)
    baseline, variant = simulate(machine)
    assert baseline.median_s == pytest.approx(cost, rel=0.01)
    assert (variant.verdict, variant.speedup.value) == ("faster", pytest.approx(2, rel=0.01))
    assert machine.now < max(10, 70 * cost)


def test_every_turn_has_each_variant_once_in_a_changing_order():
    machine = Machine([0.003] * 3)
    baseline, *_ = simulate(machine)
    turns = [tuple(machine.log[at : at + 3]) for at in range(0, len(machine.log), 3)]
    assert {tuple(sorted(turn)) for turn in turns} == {(0, 1, 2)}
    assert len(set(turns)) == 6
    assert len(baseline.samples_s) == 8
    assert machine.resident == 0


@pytest.mark.parametrize("limit", [{"memory": 150}, {"room": 1}])
def test_variants_that_do_not_fit_together_alternate(limit):
    machine = Machine([0.003, 0.001], **limit)
    _, variant = simulate(machine)
    assert machine.most_resident == 1
    assert (variant.verdict, "alternating_rounds" in codes(variant)) == ("faster", True)


@pytest.mark.parametrize(
    "cost", [lambda call: 0.01 if call < 40 else 0.001, lambda call: 0.001 + 0.02 * 0.97**call]
)
def test_slow_early_calls_stay_out_of_the_samples(cost):
    (result,) = simulate(Machine([cost], luck=0, noise=0, drift=0))
    assert max(map(max, result.samples_s)) < 0.00105
    assert result.first_call_s == cost(0)
    assert codes(result) == []


def test_a_step_that_keeps_slowing_is_reported():
    (result,) = simulate(Machine([lambda call: 1e-3 * (1 + call / 20)]))
    assert "never_levelled" in codes(result)


def test_a_slow_start_is_waited_out_only_while_it_recurs():
    def warm_up_calls(recurs):
        machine = Machine([lambda call: 0.006 if call < 40 else 0.003], luck=0, noise=0, drift=0)
        case = Measured(pilot=pilot(machine, 0, Options()))
        machine.costs = machine.costs if recurs else [0.003]
        time_rounds(machine, [case], Options(), chance=machine.chance)
        assert [block.seconds for blocks in case.rounds for block in blocks] == pytest.approx(
            [0.003] * sum(map(len, case.rounds))
        )
        return case.pilot.warmup_calls

    assert warm_up_calls(recurs=False) <= 25 < 40 < warm_up_calls(recurs=True)


def test_calls_to_repay_a_slow_first_call():
    _, variant = simulate(Machine([0.003, lambda call: 0.001 if call else 2.002], luck=0, noise=0, drift=0))
    assert variant.break_even_calls == 1001


@pytest.mark.parametrize(
    ("cpus", "others", "warned"), [(1, 0.1, False), (1, 0.5, True), (4, 3, False), (4, 3.5, True)]
)
def test_other_programs_are_reported_once_they_leave_the_step_no_cpu(monkeypatch, cpus, others, warned):
    monkeypatch.setattr("torchgauge.measure.scheduler.usable_cpus", lambda: range(cpus))
    machine = Machine([0.003, 0.003])
    machine.others = others
    assert ("busy_machine" in codes(simulate(machine)[0])) == warned


def test_a_noisy_machine_is_undecided_and_says_so():
    variants = [simulate(Machine([0.003, 0.003], seed, luck=0.2))[1] for seed in range(200)]
    assert sum(each.verdict == "undecided" and "noisy" in codes(each) for each in variants) >= 184


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((1.0, 0.99, 1.01), "same"),
        ((1.01, 1.005, 1.015), "same"),
        ((1.015, 1.005, 1.025), "undecided"),
        ((1.05, 0.99, 1.11), "undecided"),
        ((1.05, 1.01, 1.09), "faster"),
        ((0.95, 0.91, 0.99), "slower"),
    ],
)
def test_verdicts(interval, verdict):
    assert stats.verdict(Interval(*interval), 0.02) == verdict


def sweep(speedups):
    def case(size, name, speedup, verdict):
        return CaseResult(
            workload="w",
            point={"size": size},
            variant={"v": name},
            status="ok",
            speedup=speedup,
            verdict=verdict,
        )

    intervals = {size: Interval(value, value * 0.95, value * 1.05) for size, value in speedups.items()}
    points = [
        [case(size, "a", Interval(1, 1, 1), "baseline"), case(size, "b", each, stats.verdict(each, 0.02))]
        for size, each in intervals.items()
    ]
    return [(each.before, each.after, each.winner_after["v"]) for each in sweeps.crossovers(points, 0.02)]


def test_the_winner_changes_only_where_it_is_clearly_beaten():
    assert sweep({1: 0.5, 2: 0.8, 4: 1.5, 8: 2}) == [(2, 4, "b")]
    assert sweep({8: 2, 1: 0.5, 4: 1.01}) == [(1, 8, "b")]
    assert sweep({1: 0.99, 2: 1.01, 4: 0.98, 8: 1.5}) == []
