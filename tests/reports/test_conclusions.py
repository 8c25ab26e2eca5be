"""What the reports of `bench` and of the gate conclude."""

import copy
import random

import pytest

import torchgauge as tg
from torchgauge.measure import findings as about
from torchgauge.measure import sweeps
from torchgauge.records.base import Failure
from torchgauge.records.estimate import Fit
from torchgauge.reports import document as d
from torchgauge.reports import encode, to_document

NOISY = [0.02, 2.0, 0.03, 1.5]


def blocks(record, kind):
    return [block for block in to_document(record).blocks if isinstance(block, kind)]


@pytest.mark.parametrize(
    ("times", "sentence"),
    [
        ({"a": 1.0}, "a takes 1.00 s a call."),
        ({"a": 1.0, "b": 0.5}, "b is fastest, at 2.00× the speed of a (2.00–2.00)."),
        ({"a": 1.0, "b": 0.5, "c": 0.501}, "; it is not clearly ahead of c."),
        ({"a": 1.0, "b": 2.0}, "a, the baseline, is fastest."),
        ({"a": 1.0, "b": 1.01, "c": 2.0}, "a and b run at the same speed, within 2%."),
        ({"a": 1.0, "b": NOISY}, "a could not be told apart from b."),
        (
            {"a": 1.0, "b": NOISY, "c": 0.5},
            "c runs at 2.00× the speed of a (2.00–2.00); b may be faster still.",
        ),
    ],
)
def test_the_conclusion_claims_no_more_than_the_verdicts(bench_of, times, sentence):
    document = to_document(bench_of({1: times}))
    assert len(document.summary) == 1 and document.summary[0].endswith(sentence) and not document.failed


def test_a_variant_with_another_answer_never_wins_and_is_marked_in_charts(bench_of):
    record = bench_of({1: {"a": 1.0, "b": 2.0, "wrong": 0.1, "rough": 0.1}})
    wrong, rough = record.results[2:]
    wrong.status, wrong.speedup, wrong.verdict, rough.differs = "mismatch", None, None, "half precision"
    document = to_document(record)
    assert document.failed and document.summary == [
        "1 of 4 cases gave another answer than the baseline (wrong).",
        "a, the baseline, is fastest.",
    ]
    [samples], [speedups] = blocks(record, d.Distributions), blocks(record, d.Intervals)
    assert [name for name, _ in samples.samples] == ["a", "b", "wrong (mismatch)", "rough (differs)"]
    assert speedups.tones == ["muted", "bad", "warn"]


def test_a_chart_colours_a_speedup_by_its_verdict(bench_of):
    [chart] = blocks(bench_of({1: {"a": 1.0, "within the margin": 0.99, "c": 0.5}}), d.Intervals)
    assert chart.values[1][1].low > 1 and chart.tones == ["muted", "muted", "good"]


def test_a_long_sweep_is_one_table_and_a_tally(bench_of):
    record = bench_of({size: {"a": size * 1.0, "b": 5.0} for size in range(1, 21)})
    assert to_document(record).summary == [
        "Fastest over 20 points: b at 15, a at 4, no clear winner at 1.",
        "The winner changes from a at size=4 to b at size=6.",
    ]
    [table] = blocks(record, d.Table)
    assert [row[:2] for row in table.rows] == [[size, way] for size in range(1, 21) for way in "ab"]
    assert "12 points" in blocks(record, d.Distributions)[-1].note


def test_a_long_sweep_of_one_variant_has_no_winner(bench_of):
    record = bench_of({size: {"a": size * 1.0} for size in range(1, 11)})
    assert to_document(record).summary == ["A call takes from 1.00 s (size=1) to 10.0 s (size=10)."]


def test_a_record_that_was_filtered_in_a_notebook_still_shows(bench_of):
    record = bench_of({size: {"a": size * 1.0, "b": 2.5} for size in range(1, 5)})
    del record.results[4:]
    assert "size=2: a, the baseline, is fastest." in str(record)
    record.results = []
    assert "Nothing could be measured." in str(record)


def test_a_mismatch_at_every_point_is_one_finding(saved):
    [findings] = blocks(tg.load(saved("bench")), d.Findings)
    [subject] = [subject for subject, each in findings.items if each.code == "mismatch"]
    assert subject.count("wrong at size=") == 3


def test_the_gate_says_why_it_failed(bench_of):
    before, after = (bench_of({1: {"a": seconds, "b": 1.0}}) for seconds in (1.0, 2.0))
    broken = after.results[1]
    broken.status, broken.median_s, broken.failure = "failed", None, Failure("exception", "no")
    after.environment.torch = "9.9"
    document = to_document(tg.diff(before, after, fail_above=5))
    assert document.failed and document.summary == [
        "The gate of 5% failed.",
        "Now failing, or giving another answer: w size=1, way=b.",
        "w size=1, way=a takes 100.0% longer.",
        "Cases timed in both runs: 1 slower.",
        "The environments differ, so a change may not be the code's.",
    ]


def test_a_grid_is_drawn_along_its_longest_axis_and_wherever_the_winner_changes(bench_of):
    record = bench_of({n: {"a": 1.0, "b": 0.5 if n == 5 else 2.0} for n in range(6)})
    for each in record.results:
        size, kind = divmod(each.point["size"], 2)
        each.point = {"dtype": ["fp32", "bf16"][kind], "size": size}
    record.crossovers = sweeps.crossovers(record.points(), 0.02)
    assert [chart.title for chart in blocks(record, d.Curves)[::2]] == [
        "Time per call by size (dtype=fp32)",
        "Time per call by size (dtype=bf16)",
        "Time per call by dtype (size=2)",
    ]


def test_a_table_says_why_its_medians_do_not_give_its_speedup(bench_of):
    record = bench_of({1: {"a": 1.0, "b": 0.5}})
    assert not blocks(record, d.Table)[0].note
    record.results[1].median_s = 0.4
    assert "side by side" in blocks(record, d.Table)[0].note


def doubt(record, way, sizes=None):
    """Make one variant unconfirmed, and the other rivals confirmed."""
    for each in record.results:
        if each.verdict != "baseline":
            doubted = each.variant["way"] == way and (sizes is None or each.point["size"] in sizes)
            each.agreement = "unconfirmed" if doubted else "confirmed"
    return record


@pytest.mark.parametrize(
    ("times", "ending"),
    [
        ({"a": 1.0, "b": 0.5}, "the speed of a (2.00–2.00), but the answer of b is unconfirmed."),
        ({"a": 1.0, "b": 0.501, "c": 0.5}, "not clearly ahead of b, but the answer of b is unconfirmed."),
        ({"a": 1.0, "b": NOISY, "c": 0.5}, "b may be faster still, but the answer of b is unconfirmed."),
        ({"a": 1.0, "b": 1.01}, "within 2%, but the answer of b is unconfirmed."),
        (
            {"a": 1.0, "b": 0.1, "c": 0.5},
            "is unconfirmed. Of the confirmed variants, c leads, at 2.00× the speed of a (2.00–2.00).",
        ),
        ({"a": 1.0, "b": 0.8, "c": 0.5}, "c is fastest, at 2.00× the speed of a (2.00–2.00)."),
    ],
)
def test_a_conclusion_says_when_a_leader_is_unconfirmed(bench_of, times, ending):
    assert to_document(doubt(bench_of({1: times}), "b")).summary[0].endswith(ending)


def test_an_unconfirmed_winner_is_marked_in_tallies_crossovers_tables_and_charts(bench_of):
    record = doubt(bench_of({n: {"a": n * 1.0, "b": 5.0} for n in range(1, 21)}), "b", range(6, 10))
    assert to_document(record).summary == [
        "Fastest over 20 points: b at 11, a at 4, b (unconfirmed) at 4, no clear winner at 1.",
        "The winner changes from a at size=4 to b (unconfirmed) at size=6.",
    ]
    assert d.Marked("faster, unconfirmed", "warn") in blocks(record, d.Table)[0].rows[11]
    for chart in blocks(record, d.Curves):
        assert chart.marks[0][2] == "b takes over (unconfirmed)"
        assert [n for n, value in enumerate(dict(chart.lines)["b (unconfirmed)"], 1) if value] == [6, 7, 8, 9]
    chart = blocks(record, d.Intervals)[5]
    assert (chart.values[1][0], chart.tones[1]) == ("b (unconfirmed)", "warn")


def test_every_format_says_unconfirmed_however_long_the_names(bench_of):
    long = "b" * 400
    record = doubt(bench_of({1: {"a" * 400: 1.0, long: 0.1, "c": 0.5}}), long)
    gate = tg.diff(bench_of({1: {"a" * 400: 1.0, long: 1.0}}), record)
    assert "1 faster (1 unconfirmed)" in repr(gate)
    assert blocks(gate, d.Intervals)[0].values[-1][0].endswith("(unconfirmed)")
    for each in (record, gate):
        files = [encode(each, form).decode() for form in ("markdown", "csv", "json")]
        assert all("unconfirmed" in text for text in [repr(each), str(each), each._repr_html_(), *files])


def test_an_interval_from_too_few_rounds_is_never_spelled_out(bench_of):
    record = bench_of({1: {"a": [1.0, 1.0], "b": [0.07, 3.4]}})
    rival = record.results[1]
    rival.findings += about.about_verdict(rival, 0.02)
    assert rival.speedup.high > 1e10 and rival.findings
    for text in (str(record), encode(record, "markdown").decode(), record._repr_html_()):
        assert "2.05× " in text and "(too few rounds)" in text and "e-11" not in text


def gate_rows(record):
    [table] = blocks(record, d.Table)
    return [row[1:6] for row in table.rows if row[5]]


@pytest.mark.parametrize("same_torch", [True, False])
def test_the_gates_speedup_follows_from_the_times_and_drift_beside_it(bench_of, same_torch):
    chance = random.Random(0)

    def run(machine):
        record = bench_of(
            {1: {way: [machine * chance.lognormvariate(0, 0.5) for _ in range(5)] for way in "ab"}}
        )
        for each in record.results:
            each.reference_s = {"compute": [[machine * chance.uniform(0.9, 1.1)] * 2 for _ in range(5)]}
        return record

    for _ in range(10):
        before, after = run(1.0), run(1.4)
        after.environment.torch += "" if same_torch else ".1"
        record = tg.diff(before, after)
        changes = sorted(record.results, key=lambda each: each.speedup.value)
        for (old, new, ratio, drift, speedup), change in zip(gate_rows(record), changes, strict=True):
            assert drift == (pytest.approx(change.drift) if same_torch else None)
            assert (old / new, ratio * (drift or 1)) == pytest.approx((ratio, speedup.value))


def test_a_diff_that_was_saved_with_only_medians_can_be_checked_too(saved):
    record = tg.load(saved("diff-results"))
    assert "The times are medians" in blocks(record, d.Table)[0].note and gate_rows(record)
    for old, new, _, correction, speedup in gate_rows(record):
        assert old / new * correction == pytest.approx(speedup.value)


@pytest.fixture
def estimate_of(saved):
    """An estimate from `{batch: {device: seconds}}`. A negative time is of a step that does not fit."""

    def build(times):
        record = tg.load(saved("estimate"))
        model, record.results = record.results[0], []
        for batch, devices in times.items():
            for device, seconds in devices.items():
                each = copy.copy(model)
                each.point, each.variant, each.device = {"batch": batch}, {}, device
                each.step_s, each.low_s, each.high_s = (abs(seconds) * by for by in (1, 0.9, 1.1))
                each.fits, each.fit, each.items_per_s = seconds > 0, None, None
                record.results.append(each)
        return record

    return build


@pytest.mark.parametrize(
    ("times", "sentence"),
    [
        ({"a": 4, "b": 1, "c": 2}, "b is fastest, at about 2.00× the speed of c."),
        ({"a": 1.1, "b": 1}, "b is fastest, at about 1.10× the speed of a, though their intervals overlap."),
        ({"a": 1, "b": 1}, "b and a tie for fastest."),
        ({"a": -2, "b": 1}, "b is fastest, and the only device on which the step fits."),
        (
            {"a": -1, "b": 2},
            "b is the only device on which the step fits; a would be faster, but has too little memory.",
        ),
        ({"a": -1, "b": -2}, "a would be fastest, but the step fits on none of the devices."),
    ],
)
def test_an_estimate_says_which_device_is_fastest(estimate_of, times, sentence):
    assert to_document(estimate_of({1: times})).summary[0] == sentence


def test_devices_are_ranked_within_a_case_and_only_against_another(estimate_of):
    record = estimate_of({n: {"a": n, "b": 2.5 if n < 5 else -2.5} for n in (1, 2, 4, 8)})
    assert to_document(record).summary[0] == "Fastest device over 4 cases: a in 3, b in 1."
    assert "fastest" not in " ".join(to_document(estimate_of({1: {"a": 1}, 2: {"a": 2}})).summary)


def test_devices_at_their_largest_sizes_are_ranked_by_equal_work(estimate_of):
    record = estimate_of({10: {"small": 1}, 80: {"large": 2}})
    for each in record.results:
        each.fit = Fit("batch", each.point["batch"])
    assert (
        to_document(record).summary[0].startswith("large is fastest, at about 4.00× the speed of small (per")
    )
    record.results[0].items_per_s, record.results[1].items_per_s = 100.0, 300.0
    assert "3.00× the speed of small (per item," in to_document(record).summary[0]
