"""The catalogue of findings is closed, true to the command line, and the source of its page."""

import ast
import pickle
import re
import runpy
from pathlib import Path

import click
import pytest

import torchgauge
from torchgauge.cli import main
from torchgauge.records.findings import Code

ROOT = Path(__file__).parents[2]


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
