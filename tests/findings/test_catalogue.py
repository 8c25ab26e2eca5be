"""The catalogue of findings is closed, true to the command line, the source of its page, and tested."""

import ast
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

import torchgauge
from torchgauge.cli import main
from torchgauge.records.base import Failure
from torchgauge.records.findings import Code

ROOT = Path(__file__).parents[2]
FIRED_BY = tomllib.loads((Path(__file__).parent / "fired_by.toml").read_text())


def command(name):
    return main.get_command(click.Context(main), name)


def test_the_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "findings_page.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/findings_page.py"


def test_entries_name_real_commands_and_their_flags():
    for code in Code:
        assert code.commands and all(map(command, code.commands)), code
        text = f"{code.meaning} {code.remedy}"
        named = [*code.commands, *re.findall(r"torchgauge (\w+)", text)]
        flags = {flag for name in named for option in command(name).params for flag in option.opts}
        assert set(re.findall(r"--[a-z-]+", text)) <= flags, code
        assert code.meaning.endswith(".") and code.remedy.endswith(".") and "|" not in text, code


def test_a_code_is_its_text():
    assert all(name == code.upper().replace("-", "_") for name, code in Code.__members__.items())
    assert pickle.loads(pickle.dumps(Code.TIGHT_FIT)) is Code("tight-fit")
    code = Code.TIGHT_FIT.info("message", "advice").code
    assert (type(code), code) == (str, "tight-fit")
    with pytest.raises(ValueError, match="tight_fit"):
        Code("tight_fit")


def test_only_the_catalogue_makes_findings():
    package = Path(torchgauge.__file__).parent
    makers = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "Finding"
    }
    assert makers == {"records/findings.py"}


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600).stdout


def test_every_code_lists_a_test():
    assert set(map(str, Code)) == set(FIRED_BY), "name a test for each code in fired_by.toml"


def test_every_listed_test_exists(request):
    names = {item.name for item in request.session.items}
    if not names >= set(FIRED_BY.values()):  # only a part of the suite is running
        names = {line.partition("::")[2] for line in run_pytest(ROOT, "--collect-only").splitlines()}
    assert {code: name for code, name in FIRED_BY.items() if name not in names} == {}


def test_a_listed_test_passes_only_if_the_product_fires_its_code(tmp_path):
    bodies = {
        "failed": "Failure('exit', 'gone').finding()",
        "noisy": "Failure('exit', 'gone').finding()",
        "uneven": "Code.UNEVEN.info('made by the test', '')",
        "random": "pytest.skip()",
        "broken": "pytest.xfail()",
    }
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "findings").mkdir()
    (tmp_path / "findings" / "fired_by.toml").write_text(
        "".join(f'{code} = "test_{code}"\n' for code in bodies)
    )
    (tmp_path / "test_listed.py").write_text(
        f"import pytest\nfrom {Failure.__module__} import Failure\nfrom {Code.__module__} import Code\n"
        + "".join(f"def test_{code}(): {body}\n" for code, body in bodies.items())
    )
    outcomes = re.findall(r"^([A-Z]+) \S+::test_(\w+)", run_pytest(tmp_path, "-rA"), re.MULTILINE)
    assert {code: word for word, code in outcomes} == dict.fromkeys(bodies, "FAILED") | {"failed": "PASSED"}
