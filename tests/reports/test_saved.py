"""Every later version must open the saved results, and must say what is wrong with a damaged one."""

import gzip
import json
import random
import re

import pytest

import torchgauge as tg
from torchgauge.records.base import SCHEMA
from torchgauge.reports import to_document


def leaves(value, place=()):
    """Each value that holds no other, with the keys that lead to it."""
    if not isinstance(value, dict | list) or not value:
        yield place, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, (*place, key))


def changed(fields, place, value):
    copy = inner = json.loads(json.dumps(fields))
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    return json.dumps(copy)


def test_the_current_schema_has_a_result_of_each_kind(saved):
    files = (saved("bench").parents[1] / f"schema-{SCHEMA}").glob("*.json")
    kinds = {tg.load(path).kind for path in files}
    assert kinds == {"bench", "profile", "trace", "diff", "estimate", "calibrate", "devices"}


def test_a_saved_result_opens_with_nothing_lost(each_saved):
    text = each_saved.read_text(encoding="utf-8")
    now = dict(leaves(tg.load(each_saved).to_dict()))
    assert [place for place, value in leaves(json.loads(text)) if now.get(place, ...) != value] == []
    assert not re.search(r"/(tmp|home|root|work|Users)/", text)


def test_a_saved_result_renders_in_every_format(each_saved, tmp_path):
    paths = {form: tmp_path / form for form in ("html", "markdown", "csv")}
    record = tg.report(each_saved, **paths)
    html, markdown, csv = (path.read_text(encoding="utf-8") for path in paths.values())
    words = re.findall("[a-z]{3,}", to_document(record).summary[0])
    for text in (html, markdown, str(record), repr(record), record._repr_html_()):
        assert words and all(word in text for word in words)
    assert "<table" in html and "<table" in record._repr_html_() and "| :-- |" in markdown
    assert len(csv.splitlines()) - 1 == len(record.to_polars()) > 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_opens_as_an_editor_or_powershell_saved_it(saved, tmp_path, encoding):
    fields = json.loads(saved("bench").read_bytes()) | {"added_by_a_later_version": 1}
    (tmp_path / "r.json").write_text(json.dumps(fields, indent=2, sort_keys=True), encoding, newline="\r\n")
    assert tg.load(tmp_path / "r.json") == tg.load(saved("bench"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b" \n", "is empty"),
        (lambda data: data[: len(data) // 2], "is damaged or is not JSON"),
        (lambda data: data + data, "is damaged or is not JSON"),
        (lambda data: b"[" * 100_000, "is damaged or is not JSON"),
        (lambda data: b"\xff\x00\xfe" + data, "is damaged or is not JSON"),
        (gzip.compress, "is gzipped"),
        (lambda data: b"[1, 2]", "is not a torchgauge result"),
        (lambda data: b'{"traceEvents": []}', "is a profiler trace"),
        (lambda data: b"<!doctype html><p>", "is an HTML page"),
    ],
)
def test_a_file_that_is_no_result_is_named_for_what_it_is(saved, tmp_path, damage, message):
    (tmp_path / "r.json").write_bytes(damage(saved("bench").read_bytes()))
    with pytest.raises(tg.InputError, match=f"r.json {message}"):
        tg.load(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("bench", ["schema"], SCHEMA + 1, f"has schema {SCHEMA + 1}.*upgrade"),
        ("bench", ["schema"], 0, "no schema 0"),
        ("bench", ["schema"], "1", "`schema` is '1', not a whole number"),
        ("trace", ["results"], [], "holds no trace"),
        ("bench", ["kind"], "sweep", "of kind 'sweep'"),
        ("bench", ["results", 0, "median_s"], "fast", r"\$.results\[0\].median_s"),
        ("bench", ["results", 0, "median_s"], float("nan"), "NaN is not a finite number"),
        ("bench", ["results", 0, "median_s"], None, "has no time"),
        ("bench", ["results", 0, "median_s"], 1.0, "not the median of its samples"),
        ("bench", ["results", 0, "samples_s", 0], [], "samples must be positive"),
        ("bench", ["results", 1, "speedup", "low"], 1e6, "runs backwards"),
        ("bench", ["results", 1, "speedup", "value"], 1e6, "outside its interval"),
        ("bench", ["results", 1, "variant", "way"], "python", "appears twice"),
        ("estimate", ["results", 0, "step_s"], -1, "negative"),
        ("diff-traces", ["explanation", "delta_us"], 1e9, "causes add up to"),
        ("diff-traces", ["before"], None, "neither two traces nor two results"),
        ("trace", ["results", 0, "memory", 0, "time_us"], [], "memory curve"),
    ],
)
def test_a_newer_or_damaged_result_is_refused_with_the_reason(saved, tmp_path, name, place, value, message):
    (tmp_path / "r.json").write_text(changed(json.loads(saved(name).read_bytes()), place, value))
    with pytest.raises(tg.InputError, match=message):
        tg.load(tmp_path / "r.json")


def test_random_damage_gives_a_report_or_a_message_that_names_the_file(each_saved, tmp_path):
    fields, chance = json.loads(each_saved.read_bytes()), random.Random(0)
    places = [place for place, _ in leaves(fields)]
    for value in [None, 0, -1, 1e300, "", [], {}]:
        place = chance.choice(places)
        (tmp_path / "r.json").write_text(changed(fields, place[: chance.randint(2, 6)], value))
        try:
            tg.report(tmp_path / "r.json", markdown=tmp_path / "r.md", csv=tmp_path / "r.csv")
        except tg.InputError as error:
            assert "r.json" in str(error)
        else:
            assert (tmp_path / "r.md").read_bytes().startswith(b"### ")
