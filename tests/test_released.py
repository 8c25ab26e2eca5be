"""What version 0.1.0 exported or documented is still there. Anything may be added."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from torchgauge.records.findings import Code

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "released-0.1.0.json").read_text())
POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")


@pytest.fixture(scope="module")
def today():
    return SimpleNamespace(**runpy.run_path(str(FIXTURES / "make_released.py")))


def broken(then, now):
    """The parameters through which a call that was valid would now fail, or mean something else."""
    faults, places = [], {name: at for at, (name, *_) in enumerate(now)}
    for at, (name, kind, *default) in enumerate(then):
        if kind in VARIADIC:
            same = [place for place, each in enumerate(now) if each[1] == kind]
            kept = bool(same) and (kind == "var_keyword" or same == [at])
        elif name in places:
            _, new_kind, *new_default = now[places[name]]
            kept = new_kind in (kind, "positional_or_keyword") and default in ([], new_default)
            kept &= kind not in POSITIONAL or places[name] == at
        else:
            kept = False
        faults += [] if kept else [name]
    old = {name for name, *_ in then}
    return faults + [name for name, kind, *default in now if not (name in old or default or kind in VARIADIC)]


def lost(then, now):
    return {key: gone for key, values in then.items() if (gone := set(values) - set(now.get(key, [])))}


def test_names_and_parameters(today):
    roots, faults = today.roots(), {}
    for name, then in RELEASED["names"].items():
        now = today.parameters(today.find(name, roots))
        if then is not None and (now is None or broken(then, now)):
            faults[name] = now and broken(then, now)
    assert faults == {}


@pytest.mark.parametrize(
    ("now", "faults"),
    [
        (lambda a, b=1, new=0, *, newer=0, c=2, **more: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, new=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, /, b=1, *, c=2: 0, ["a"]),
        (lambda a, b=1.0, *, c: 0, ["b", "c"]),
        (lambda a, b=1, *, renamed=2, required: 0, ["c", "required"]),
    ],
)
def test_only_additions_pass_for_the_same_parameters(today, now, faults):
    assert broken(today.parameters(lambda a, b=1, *, c=2: 0), today.parameters(now)) == faults


def test_commands_and_flags(today):
    flags, commands = today.flags(), {name.split()[0] for name in RELEASED["flags"]}
    assert set(RELEASED["flags"]) - set(flags) == set()
    for name, now in flags.items():
        if then := RELEASED["flags"].get(name):
            assert now["takes"] in (then["takes"], then["takes"].replace("a value", "values")), name
            assert then["required"] or (now["default"], now["required"]) == (then["default"], False), name
            assert not now["choices"] or set() < set(then["choices"]) <= set(now["choices"]), name
        else:
            assert not (now["required"] and name.split()[0] in commands), name


def test_json_fields(today):
    assert lost(RELEASED["json_fields"], today.json_fields()) == {}


def test_columns(today):
    assert lost(RELEASED["columns"], today.columns()) == {}


def test_studies_and_devices(today):
    assert lost(RELEASED["built_in"], today.built_in()) == {}


def test_finding_codes():
    assert lost(RELEASED["findings"], {"codes": list(Code)}) == {}
