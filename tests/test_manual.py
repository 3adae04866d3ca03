"""The manual's links lead somewhere, and its commands are ones that the command line takes."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from gatepost.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if page.name != "README.md" and f"{page.name})" not in readme] == []


def parse(words):
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    assert not hasattr(command, "commands"), f"no such command: {words}"
    command.make_context("gatepost", words)


@each_page
def test_commands_parse(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    for line in re.findall(r"^(?:\w+=\S+ )*gatepost (.+)", blocks, re.MULTILINE):
        if " [" not in line:  # Brackets mark a synopsis.
            parse(shlex.split(re.split(r" [<|>] ", line)[0], comments=True))


def test_a_wrong_command_does_not_parse():
    with pytest.raises(typer.TyperException):
        parse(["camera", "list", "--all"])


@each_page
def test_the_files_and_modules_that_it_names_exist(page):
    text = page.read_text()
    paths = re.findall(
        r"`((?:gatepost|web|agent|camera|vlm_engine|metal|tests|benchmarks)/[a-z0-9_./]+)`", text
    )
    modules = [
        name.replace(".", "/") for name in re.findall(r"python -m ((?:benchmarks|tests)\.[\w.]+)", text)
    ]
    assert [
        name for name in paths + modules if not ((ROOT / name).exists() or (ROOT / f"{name}.py").exists())
    ] == []
