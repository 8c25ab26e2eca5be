"""Layouts, damage and limits."""

import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchgauge as tg
from torchgauge.traces import limits
from torchgauge.traces.mend import mend
from torchgauge.traces.reader import read

QUIRKS = Path(__file__).parent / "quirks"
BASELINE = (QUIRKS / "baseline.json").read_bytes()

TRAPS = [
    '"',
    "\\",
    "},{",
    '}, {"ph": "X"',
    '"traceEvents": [',
    "]}",
    '", "pid": 1',
    "\n",
    "é",
    "😀",
    "a",
    " ",
]
texts = st.lists(st.sampled_from(TRAPS), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts | st.just("name"), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def events(draw):
    event = {
        "ph": "X",
        "cat": draw(st.sampled_from(["cpu_op", "kernel"])),
        "name": draw(texts),
        "pid": 1,
        "tid": draw(st.sampled_from([1, "1", "stream 7"])),
        "ts": draw(st.integers(1, 10**12)) / 1000,
        "dur": draw(st.integers(0, 10**9)) / 1000,
        "args": {"extra": draw(values)},
        "tts": 1,
    }
    return dict(draw(st.permutations(list(event.items()))))


@st.composite
def files(draw):
    """The bytes of a trace in some layout, its events, and the offset after each."""
    items = draw(st.lists(events(), max_size=5))
    style = {
        "indent": draw(st.sampled_from([None, 1, "\t"])),
        "separators": draw(st.sampled_from([(",", ":"), (", ", ": "), (" ,\r\n", " : ")])),
        "ensure_ascii": draw(st.booleans()),
    }
    metadata = json.dumps({"metadata": {"traceEvents": [{"ph": "X"}], "x": draw(values)}}, **style)[1:-1]
    head, tail = draw(
        st.sampled_from(
            [
                ("[", "]"),
                (f'\ufeff {{{metadata},"traceEvents":[', "]}\n"),
                ('{"traceEvents" : [\n', f"],{metadata}}}"),
            ]
        )
    )
    data, ends = head.encode(), []
    for item in items:
        data += b"," * bool(ends) + json.dumps(item, **style).encode()
        ends.append(len(data))
    return data + tail.encode(), items, len(head.encode()), ends


def rows(table):
    columns = zip(table.name.tolist(), table.start_ns.tolist(), table.duration_ns.tolist(), strict=True)
    return [(table.names[name], start, duration) for name, start, duration in columns]


def wanted(items):
    return [(item["name"], round(item["ts"] * 1000), round(item["dur"] * 1000)) for item in items]


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    path = tmp_path_factory.mktemp("reader") / "any name"

    def run(data, **options):
        path.write_bytes(data)
        return read(path, **options)

    run.path = path
    return run


@given(files(), st.integers(1, 600), st.sampled_from([bytes, gzip.compress]))
def test_layout_and_chunk_size_change_nothing(parse, file, chunk_bytes, pack):
    table = parse(pack(file[0]), chunk_bytes=chunk_bytes)
    assert (rows(table), table.repairs, table.truncated) == (wanted(file[1]), {}, False)


@given(files(), st.integers(1, 600), st.lists(st.floats(0, 1), min_size=8, max_size=8))
@settings(max_examples=40)
def test_a_cut_keeps_exactly_the_whole_events(parse, file, chunk_bytes, places):
    data, items, head, ends = file
    for cut in (head + int(place * (len(data) - head)) for place in places):
        table = parse(data[:cut], chunk_bytes=chunk_bytes)
        assert rows(table) == wanted(items[: sum(end <= cut for end in ends)])


@pytest.mark.parametrize("name", ["baseline", "unescaped_quotes", "unquoted_call_stack"])
def test_a_cut_at_every_byte_is_reported(parse, name):
    data = (QUIRKS / f"{name}.json").read_bytes().rstrip()
    whole = rows(parse(data))
    for cut in range(len(data)):
        if b"[" not in data[:cut]:
            with pytest.raises(tg.InputError, match=r"empty|cut off"):
                parse(data[:cut])
            continue
        table = parse(data[:cut])
        assert table.truncated
        assert rows(table) == whole[: data[:cut].count(b"\n  }")]


def test_a_gzip_cut_at_every_byte_is_reported(parse):
    data, whole = gzip.compress(BASELINE), rows(parse(BASELINE))
    for cut in range(len(data) * 3 // 4, len(data)):
        table = parse(data[:cut])
        assert table.truncated
        assert rows(table) == whole[: len(table)]
    assert len(table) == 7
    bad_checksum = parse(data[:-8] + bytes(8))
    assert (bad_checksum.truncated, rows(bad_checksum)) == (True, whole)


@given(
    st.integers(0, 10**6),
    st.integers(0, 12),
    st.binary(max_size=3) | texts.map(str.encode),
    st.integers(1, 2000),
)
@settings(max_examples=150)
def test_any_damage_to_one_event_spares_the_others(parse, place, removed, inserted, chunk_bytes):
    whole = rows(parse(BASELINE))
    start, end = (
        BASELINE.index(b'"name": "gemm"'),
        BASELINE.index(b'"correlation": 1', BASELINE.index(b"gemm")),
    )
    at = start + place % (end - start)
    data = BASELINE[:at] + inserted + BASELINE[at + removed :]
    found = rows(parse(data, chunk_bytes=chunk_bytes))
    assert (found[:3], found[-3:]) == (whole[:3], whole[-3:])
    assert found == rows(parse(data))
    out = parse.path.with_name("repaired")
    tg.trace(parse.path, repair=out)
    json.loads(out.read_bytes().decode(), parse_constant=pytest.fail)


@given(st.dictionaries(texts, values), st.sampled_from([None, 1]), st.booleans())
def test_mending_leaves_valid_json_alone(value, indent, ascii_only):
    text = json.dumps(value, indent=indent, ensure_ascii=ascii_only).encode()
    mended, end, repairs = mend(text)
    assert (json.loads(mended), end, repairs) == (value, len(text), {})


@pytest.mark.parametrize(
    "name",
    [
        'a 5" disk',
        'say "a", "b" twice',
        '{"name": "x", "id": 3}(7): f',
        'ends with a "quote"',
        "two\nlines",
        "C:\\Users\\me\\new\\x.py(1): f",
        "C:\\Users\\",
        "nul\0",
        "f(['a'], [\"b\"])",
    ],
)
def test_names_written_without_escapes_are_recovered(parse, name):
    for text in (BASELINE, b" ".join(BASELINE.split())):
        table = parse(text.replace(b"gemm", name.encode()))
        assert rows(table)[3] == (name, 1_040_000, 50_000)
        assert len(table) == 7
        assert table.repairs


def test_a_windows_path_that_is_valid_json_keeps_its_separators(parse):
    name = "torch\\nn\\functional.py(9): relu"
    assert (
        name
        in parse(
            BASELINE.replace(b'kernel", "name": "gemm', b'python_function", "name": "' + name.encode())
        ).names
    )


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        (b"},\n  {", b"}\n  {"),
        (b"},\n  {", b"},,\n  {"),
        (b"},\n  {", b"}},\n  {"),
        (b"},\n  {", b"},\0\0\0{"),
        (b"    }\n  },", b"    },"),
        (b"}\n]", b"},\n]"),
        (b"},\n  {", b"}],\n  {"),
        (b'"pid": 100,', b'"pid": 100'),
        (b'"pid"', b"pid"),
        (b'"stream": 7', b'"stream": NaN'),
        (b'"stream": 7', b'"stream": -Infinity'),
        (b'"stream": 7', b'"stream": 0x7f'),
        (b'"stream": 7', b'"stream": [1, , nan, 2,]'),
        (b'"stream": 7', b'"stream": "\xff"'),
        (b'"stream": 7', b'"stream": "\\ud800"'),
        (b'"stream": 7', b'"stream": ["a"b", "c"]'),
        (b'"schemaVersion": 1', b'"note": {"a": "b"c", oops'),
        (b'"trace.json"', b'"C:\\Users\\trace.json"'),
        (b'"trace.json"\n}', b'"trace.json"\n}\nSaved.'),
    ],
)
def test_other_damage_is_repaired_and_counted(parse, sound, damaged):
    assert sound in BASELINE
    table = parse(BASELINE.replace(sound, damaged))
    assert (rows(table), table.truncated) == (rows(parse(BASELINE)), False)
    assert table.repairs


def test_an_event_torn_in_the_middle_is_counted_as_lost(parse):
    torn = (
        BASELINE[: BASELINE.index(b"gemm") + 2]
        + BASELINE[BASELINE.rindex(b"{", 0, BASELINE.index(b"aten::relu")) :]
    )
    table, whole = parse(torn), rows(parse(BASELINE))
    assert (rows(table), table.repairs) == (whole[:3] + whole[4:], {"unreadable event": 1})


@pytest.mark.parametrize(
    ("sound", "odd"),
    [
        (b'"correlation": 1', b'"correlation": "1"'),
        (b'"correlation": 1', b'"correlation": 18000000000000000001'),
        (b'"External id": 1', b'"External id": [null]'),
        (b'"device": 0', b'"device": "0"'),
        (b'"dur": 50', b'"dur": "50.0"'),
        (b'"ts": 1040', b'"ts": 1.04e3'),
        (b'"pid": 0', b'"pid": null'),
        (b'{\n      "External id": 1\n    }', b"null"),
    ],
)
def test_values_of_unusual_types_are_understood(parse, sound, odd):
    parse(BASELINE)
    usual = tg.trace(parse.path)
    parse(BASELINE.replace(sound, odd))
    assert tg.trace(parse.path) == usual


@pytest.mark.parametrize(
    "odd", ['"ts": null', '"ts": "soon"', '"ts": 1e30', '"ts": [1, 2]', '"dur": 1.8e19', '"dur": NaN']
)
def test_an_unusable_time_is_a_call_that_adds_nothing(parse, odd):
    table = parse(BASELINE.replace(b'"ts": 1040' if "ts" in odd else b'"dur": 50', odd.encode()))
    assert table.repairs["unusable time"] == 1
    result = tg.trace(parse.path).results[0]
    assert (len(result.kernels), result.kernel_time_us, result.devices["0"].span_us) == (2, 20, 20)


@given(
    st.lists(st.integers(1, 2 * 10**18) | st.integers(2**42 * 1000, 2**43 * 1000), min_size=1), st.booleans()
)
def test_nanoseconds_are_exact(parse, times, trim):
    texts = [f"{ns // 1000}.{ns % 1000:03}" for ns in times]
    texts = [text.rstrip("0").rstrip(".") for text in texts] if trim else texts
    data = "[" + ",".join(f'{{"ph": "X", "ts": {text}, "dur": 1}}' for text in texts) + "]"
    assert parse(data.encode()).start_ns.tolist() == times


@pytest.mark.parametrize(
    "encode",
    [
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.decode().encode("utf-16-be"),
        lambda data: data.decode().encode("utf-32"),
        lambda data: gzip.compress(data.decode().encode("utf-8-sig")),
        lambda data: gzip.compress(data[:500]) + gzip.compress(data[500:]) + bytes(9),
    ],
)
def test_encodings(parse, encode):
    for chunk_bytes in (1, 7, 4096):
        table = parse(encode(BASELINE), chunk_bytes=chunk_bytes)
        assert (rows(table), table.truncated) == (rows(parse(BASELINE)), False)


@pytest.mark.parametrize("name", ["gemm", "relu_kernel"])
@pytest.mark.parametrize("suffix", ["", '"'])
def test_an_event_larger_than_a_chunk(parse, name, suffix):
    long = "k" * 700_000 + suffix
    table = parse(BASELINE.replace(name.encode(), long.encode()))
    assert (len(table), long in table.names) == (7, True)


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("trace.json", BASELINE)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as file:
            file.add(QUIRKS / "baseline.json", "trace.json")
    return buffer.getvalue()


REFUSED = {
    "is empty": b" \n",
    "broken gzip": b"\x1f\x8b\x08",
    "not a JSON object": b"name,calls\n",
    "no list of events": b"[1, 2]",
    'no "ph" field': b'[{"name": "a"}]',
    'without a "traceEvents" list': b'{"traceEvents": null}',
    "execution trace": (QUIRKS / "execution_trace_not_a_profile.json").read_bytes(),
    "saved result": b'{"schema": 1, "kind": "bench"}',
    "zip archive": archive("zip"),
    "tar archive": archive("tar"),
    "several traces": BASELINE + BASELINE,
    "nests JSON beyond": BASELINE.replace(b'"stream": 7', b'"stream": ' + b"[" * 100_000 + b"]" * 100_000),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_no_trace_is_refused_with_its_cause(parse, cause):
    with pytest.raises(tg.InputError, match=cause):
        parse(REFUSED[cause])


@pytest.mark.parametrize(
    ("head", "filler"),
    [
        (b"", b" "),
        (b"[", b" "),
        (b'[{"name": "', b"a"),
        (b'{"x": "', b"a"),
        (b"[{}", b"\0"),
        (b'{"traceEvents":[]', b" "),
    ],
)
def test_endless_text_is_refused(parse, monkeypatch, head, filler):
    monkeypatch.setattr(limits, "EVENT_BYTES", limits.MIB)
    with pytest.raises(tg.InputError, match="limit of 1 MiB"):
        parse(gzip.compress(head + filler * 6 * limits.MIB, 1))


@pytest.mark.parametrize(
    ("limit", "message"), [("TRACE_BYTES", "larger than"), ("EXPANSION_GRACE_BYTES", "expands")]
)
def test_size_limits(parse, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, limits.MIB)
    with pytest.raises(tg.InputError, match=message):
        parse(gzip.compress(b"[" + b'{"ph":"M"},' * 10**6))
