"""The manual's commands and examples run, and its links lead somewhere.

Each page runs in a folder of its own, which starts with only `examples/`. A block that begins with a comment
such as `# work.py` is saved as that file. The commands then run in order, and after them the Python blocks.
"""

import argparse
import ast
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

import torchgauge as tg
from torchgauge.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What is parsed and not run, as a pattern and its reason. Everything else runs.
NOT_RUN = {
    r"--device cuda": "needs a GPU",
    r"^make gpu-check": "needs a GPU",
    r"--refs ": "needs a git repository",
    r"SLURMCluster": "needs Slurm",
    r"^(make test|\.ci/run)": "would run these tests again",
    r"^make lint": "CI runs it beside these tests",
    r"^(make demo|pip install|source \.venv)": "installs packages, or needs what was installed",
    r"^python scripts/findings_page": "writes into the repository",
    r"^python benchmarks/": "a long benchmark",
    r"^torchgauge (profile gpt|bench (profiler-overhead|ragged-layers)) --threads": "a long benchmark",
}
BRIEF = {
    "bench": {"rounds": 2, "budget": 0.02, "warmup": 0, "max_warmup": 0.05, "threads": 1},
    "profile": {"rounds": 2, "budget": 0.02, "warmup": 0, "steps": 2, "threads": 1},
    "estimate": {},
    "tune": {"time": 30, "threads": 1},
}
BRIEF_PYTHON = f"""
import functools, torchgauge
for name, options in {BRIEF}.items():
    setattr(torchgauge, name, functools.partial(getattr(torchgauge, name), **options))
"""

FENCE = r"^ *(?P<fence>```+|~~~+) *(?P<language>\w*)[^\n]*\n(?P<body>.*?)^ *(?P=fence)$"
CODE = re.compile(rf"{FENCE}|`(?P<span>[^`]+)`", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"(torchgauge|python3?|make|pip|pytest|source) \S|\.ci/run$")
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(text):
    """Every line of a shell block, and whatever looks like a command in any other block or code span."""
    for code in CODE.finditer(text):
        if code["span"]:
            span = " ".join(code["span"].split())
            if COMMAND.match(span) and not only_names_a_command(span):
                yield span
        elif code["language"] not in ("python", "toml"):
            for line in map(str.strip, code["body"].replace("\\\n", " ").splitlines()):
                in_shell = code["language"] in ("sh", "bash", "shell") and line and not line.startswith("#")
                if in_shell or line.startswith("$ ") or COMMAND.match(line):
                    yield line.removeprefix("$ ")


def subcommand(name):
    command = main.get_command(click.Context(main), name)
    assert command, f"torchgauge has no command {name!r}"
    return command


def only_names_a_command(span):
    """As `torchgauge trace` does in a sentence. Its options must still be real."""
    program, *words = shlex.split(span)
    if program != "torchgauge" or words[0].startswith("-"):
        return False
    try:
        subcommand(words[0]).make_context(words[0], words[1:])
    except click.MissingParameter:
        return True
    return False


def blocks(text):
    return [(code["language"], code["body"]) for code in CODE.finditer(text) if code["fence"]]


def python_blocks(text):
    return [body for language, body in blocks(text) if language == "python" and not FILE_NAME.match(body)]


def runs_here(code):
    if ("bench models" in code or "chat.py" in code) and not find_spec("timm"):
        return False
    return not any(re.search(pattern, code) for pattern in NOT_RUN)


def prose(page):
    return re.sub(FENCE, "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def execute(arguments, folder):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=600
    )


def run_command(line, folder):
    program, *words = shlex.split(line, comments=True)
    assert program in ("torchgauge", "python", "pytest"), f"cannot run {line!r}; give the reason in NOT_RUN"
    if program == "torchgauge":
        if words[0] in BRIEF:
            brief = [f"--{name.replace('_', '-')}={value}" for name, value in BRIEF[words[0]].items()]
            end = words.index("--") if "--" in words else len(words)
            words[end:end] = [*brief, "--strict"]
        words = ["-m", "torchgauge", *words]
    if program == "pytest":
        words = ["-m", "pytest", "-p", "torchgauge.testing.plugin", "--torchgauge-quick", *words]
    done = execute(words, folder)
    # Whether the gate passes, and how far a search gets, depend on the machine's speed.
    timed = "--fail-above" in words or ("tune" in words and "--memory" in words)
    allowed = {0, 1} if timed else {1} if "# exits with 1" in line else {0}
    said = f"{line}\n{done.stdout}{done.stderr}"
    assert done.returncode in allowed and "Traceback" not in said, said


class Parsed(Exception):
    pass


def parse_script(path, arguments):
    """Run a script as far as its parser. A script with no parser is only imported."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse_args(parser, arguments)
        raise Parsed

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        try:
            script = runpy.run_path(str(path))
        except ModuleNotFoundError as error:
            if error.name in ("timm", "torchvision", "transformers"):
                pytest.skip(f"{path.name} needs the models extra")
            raise
        if "argparse" not in script:
            assert not arguments, f"{path.name} has no parser to check {arguments} against"
            return
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        with pytest.raises(Parsed):
            script["main"]() if "main" in script else runpy.run_path(str(path), run_name="__main__")


def make_would_run(*targets):
    if not shutil.which("make"):
        pytest.skip("needs make")
    return subprocess.check_output(["make", "--dry-run", "--always-make", *targets], cwd=ROOT, text=True)


def parse_command(line):
    match shlex.split(line, comments=True):
        case ["torchgauge", name, *arguments]:
            target = subcommand(name).make_context(name, arguments).params.get("target")
            study = f"src/torchgauge/studies/{target}.py".replace("-", "_")
            assert not target or (ROOT / target).exists() or (ROOT / study).exists(), line
        case ["python", script, *arguments]:
            parse_script(ROOT / script, arguments)
        case ["make", *targets]:
            assert make_would_run(*targets)
        case ["source", script]:
            assert f"-m venv {script.removesuffix('/bin/activate')}\n" in make_would_run("demo")
        case ["pip", "install", package]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert package.startswith(".") and set(re.findall(r"\w+", package)) <= set(extras), line
        case [".ci/run"]:
            subprocess.run(["bash", "-n", ROOT / ".ci/run"], check=True)
        case _:
            pytest.fail(f"cannot parse {line!r}")


def parse_python(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Attribute(ast.Name("tg"), name), arguments, keywords):
                inspect.signature(getattr(tg, name)).bind(*arguments, **{each.arg: each for each in keywords})


@pytest.fixture(scope="module")
def already_run(tmp_path_factory):
    """Commands with no arguments, such as `calibrate`. They run once, and all pages share what they save."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHGAUGE_HOME", str(tmp_path_factory.mktemp("manual")))
        yield set()


@every_page
def test_a_page_can_be_followed(page, tmp_path, already_run):
    text = page.read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for _, body in blocks(text):
        if name := FILE_NAME.match(body):
            (tmp_path / name[1]).write_text(body)
    for line in filter(runs_here, commands(text)):
        if line not in already_run:
            run_command(line, tmp_path)
        if re.fullmatch(r"torchgauge \S+", line):
            already_run.add(line)
    if examples := list(filter(runs_here, python_blocks(text))):
        (tmp_path / "page.py").write_text("\n\n".join([BRIEF_PYTHON, *examples]))
        done = execute(["page.py"], tmp_path)
        assert done.returncode == 0, done.stderr


def not_run(find):
    return sorted({code for page in PAGES for code in find(page.read_text()) if not runs_here(code)})


@pytest.mark.parametrize("line", not_run(commands))
def test_a_command_that_cannot_run_here_parses(line):
    parse_command(line)


def test_python_that_cannot_run_here_calls_real_functions():
    for source in not_run(python_blocks):
        parse_python(source)


def test_commands_are_found_whatever_their_fence():
    text = (
        "Run `torchgauge\ndevices`, or see `torchgauge trace` and `--json`.\n"
        "```\ntorchgauge studies\ntorchgauge  0.1.0\n```\n"
        "~~~console\n$ ls\nfile\n~~~\n"
        "  ```sh\n  # a remark\n  cat \\\n  file\n  ```\n"
    )
    expected = [["torchgauge", "devices"], ["torchgauge", "studies"], ["ls"], ["cat", "file"]]
    assert [line.split() for line in commands(text)] == expected


@pytest.mark.parametrize(
    "line",
    [
        "torchgauge bench examples/gelu.py --rounds many",
        "torchgauge bench examples/absent.py",
        "python benchmarks/gate.py runs --absent",
        "make absent",
        "pip install '.[absent]'",
    ],
)
def test_a_wrong_command_does_not_parse(line):
    with pytest.raises((AssertionError, click.UsageError, SystemExit, subprocess.CalledProcessError)):
        parse_command(line)


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
