"""The manual's examples run, its commands parse, and its links lead somewhere."""

import gzip
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from torchgauge.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WORK = """
import torch
import torchgauge as tg

@tg.workload(compare={"copies": [0, 4]})
def work(copies):
    net, x = torch.nn.Linear(64, 64), torch.randn(64, 64)
    return lambda: net(torch.stack([x] * (1 + copies))[0])
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture
def folder(tmp_path):
    """The files that the examples take the reader to have."""
    trace = (ROOT / "tests/traces/quirks/baseline.json").read_bytes()
    (tmp_path / "run.pt.trace.json.gz").write_bytes(gzip.compress(trace))
    (tmp_path / "before.json").write_bytes(trace)
    (tmp_path / "after.json").write_bytes(trace)
    (tmp_path / "work.py").write_text(WORK)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pages_with("python")
def test_python_examples_run(page, folder):
    (folder / "page.py").write_text("\n\n".join(blocks(page, "python")))
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


@pages_with("sh")
def test_commands_use_real_options(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["torchgauge"] and not words[1].startswith("-"):
            command = main.get_command(click.Context(main), words[1])
            assert command, line
            command.make_parser(click.Context(command)).parse_args(words[2:])
        for script in re.findall(r"(?:benchmarks|examples)/\w+\.py", line):
            assert (ROOT / script).exists(), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
