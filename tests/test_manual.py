"""Checks the links, anchors, commands and code paths in every page of the manual."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from gatepost.cli.app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
PACKAGES = "gatepost|web|agent|camera|vlm_engine|metal|common|tests|benchmarks"
CLI = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """Returns the page without its code blocks, in which `#` starts a comment and not a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Returns the target file and the anchor of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@each_page
def test_links_and_anchors_exist(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)}
    assert {page.resolve() for page in DOCS.rglob("*.md") if page != index} <= listed


def test_every_image_is_used():
    linked = {target for page in PAGES for target, _ in links(page)}
    assert {image.resolve() for image in (DOCS / "images").iterdir()} <= linked


def test_pages_that_the_source_mentions_exist():
    files = [file for package in PACKAGES.split("|") for file in (ROOT / package).rglob("*.py")]
    mentioned = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [name for name in mentioned if not (ROOT / name).exists()] == []


def find_command(words):
    """Returns the command or group that the words start with, and the remaining words."""
    command = CLI
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def parse(words):
    command, arguments = find_command(words)
    assert not hasattr(command, "commands"), f"no such command: {words}"
    command.make_context("gatepost", arguments)


@each_page
def test_commands_in_code_blocks_parse(page):
    script = "".join(code_blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\w+=\S+ )*gatepost (.+)", script, re.MULTILINE)
    lines += re.findall(r"^\$ gatepost (.+)", "".join(code_blocks(page, "console")), re.MULTILINE)
    for line in lines:
        if " [" not in line:  # Brackets mark a synopsis.
            parse(shlex.split(re.split(r" [<|>] ", line)[0], comments=True))


def test_a_wrong_command_does_not_parse():
    with pytest.raises(typer.TyperException):
        parse(["camera", "list", "--all"])


@each_page
def test_commands_in_sentences_exist_and_have_their_options(page):
    for line in re.findall(r"`gatepost ([a-z][^`]*)`", prose(page)):
        command, arguments = find_command(line.split())
        assert not (hasattr(command, "commands") and arguments), f"no such command: {line}"
        options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        assert {word for word in arguments if word.startswith("--")} <= options, line


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    text = "\n".join([*code_blocks(page, "sh"), *re.findall(r"`([^`]+)`", prose(page))])
    assert set(re.findall(r"^make ([\w-]+)", text, re.MULTILINE)) <= targets


@each_page
def test_code_paths_exist(page):
    text = page.read_text()
    paths = re.findall(rf"(?:`|pytest )((?:{PACKAGES})/[a-z0-9_./]+)[` \n]", text)
    modules = re.findall(r"python -m ((?:benchmarks|tests)\.[\w.]+)", text)
    paths += [module.replace(".", "/") for module in modules]
    missing = [path for path in paths if not ((ROOT / path).exists() or (ROOT / f"{path}.py").exists())]
    assert missing == []


@each_page
def test_imports_in_examples_work(page):
    examples = "".join(code_blocks(page, "python"))
    for statement in re.findall(rf"^from (?:{PACKAGES})\b.* import .+", examples, re.MULTILINE):
        exec(statement, {})
