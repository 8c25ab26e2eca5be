"""What the reports of `bench` and of the gate conclude."""

import pytest

import torchgauge as tg
from torchgauge.records.base import Failure
from torchgauge.reports import document as d
from torchgauge.reports import to_document
from torchgauge.verdicts import sweeps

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
