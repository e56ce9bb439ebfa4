"""The manual's commands and snippets run, and it names every command, option and note."""

import doctest
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import mclog
from mclog.cli.main import main
from mclog.options import Reading

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")
LOGS = (ROOT / "docs" / "logs.md").read_text("utf-8")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    """Output is a `text` block straight after its command. A line of `…` stands for any lines."""
    shutil.copytree(ROOT / "data", tmp_path / "data")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "COLUMNS": "110", "PYTHONUTF8": "1"}
    text, printed, end, snippets = page.read_text("utf-8"), None, 0, []

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return words(done.stdout)

    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "text" and printed is not None and not text[end : block.start()].strip():
            for stretch in re.split(r"^…$", code, flags=re.M):
                assert words(stretch) in printed
        printed, end = None, block.end()
        if language == "python":
            snippets.append(code)
        elif language == "sh" and "pytest" not in code:
            # The README's first command installs mclog, which is there already.
            printed = run("bash", "-ec", code.rpartition("&& .venv/bin/")[2])
    run(sys.executable, "-c", "\n".join(snippets))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text("utf-8"))
    assert set(listed) == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("name", main.commands)
def test_every_option_is_in_the_reference(name):
    """The options for reading a log are on the page about logs."""
    sections = dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", REFERENCE, re.M))
    rows = [row for row in sections["Shared options"].splitlines() if name in "".join(row.split(" | ")[1:2])]
    documented = sections[name] + "".join(rows) + "--json"
    for option in (param for param in main.commands[name].params if isinstance(param, click.Option)):
        page = LOGS if option.name in Reading.__annotations__ else documented
        assert set(option.opts + option.secondary_opts) <= set(re.findall(r"-[\w-]+", page))


@pytest.mark.parametrize("name", main.commands)
def test_a_command_mirrors_its_function(name):
    keywords = set(inspect.signature(getattr(mclog, name)).parameters) - {"keep_log"}
    if "reading" in keywords:
        keywords = keywords - {"reading"} | set(Reading.__annotations__) - {"regressor", "classifier"}
    assert {param.name for param in main.commands[name].params} - {"as_json"} == keywords


def test_every_note_is_in_the_manual():
    source = "".join(path.read_text("utf-8") for path in Path(mclog.__file__).parent.rglob("*.py"))
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [code for code in re.findall(r'Note\(\s*"(\w+)"', source) if f"`{code}`" not in manual] == []


@pytest.mark.parametrize("name", [name for name in mclog.__all__ if not name.endswith(("Error", "Fit"))])
def test_a_public_call_has_a_docstring_whose_example_runs(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    call = getattr(mclog, name)
    if inspect.isfunction(call):
        described = call.__doc__.partition("Parameters\n")[2].partition("Returns\n")
        assert described[2] and set(inspect.signature(call).parameters) <= set(
            re.findall(r"\w+", described[0])
        )
    example = doctest.DocTestParser().get_doctest(call.__doc__, {"mclog": mclog}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
