"""Reads every example in the tables of docs/reference/sentences.md."""

import re
from pathlib import Path

import pytest

from agent.language.parser import parse
from agent.query.question import Question
from tests.agent.language.sites import SITE, understood

PAGE = Path(__file__).parents[3] / "docs/reference/sentences.md"
STATUSES = {"When Gatepost asks back": "unclear", "What Gatepost cannot tell": "unsupported"}
RULE = "tell me if someone comes {}"
SENTENCES = {"Rules": "{}", "Options": RULE, "In a rule": RULE, "In a question": "how many cars {}"}
"""The sentence around the examples under each heading, where they are not whole ones."""


def examples():
    for section in re.split(r"^#+ ", PAGE.read_text(), flags=re.MULTILINE)[1:]:
        for cell in re.findall(r"^\|([^|]*)\|", section, re.MULTILINE):
            for example in re.findall(r"`([^`]+)`", cell):
                yield section.partition("\n")[0], example


@pytest.mark.parametrize(("heading", "example"), list(examples()))
def test_an_example_is_read_as_its_section_says(heading, example):
    sentence = SENTENCES.get(heading, "{}")
    parsed = parse(sentence.format(example), SITE)
    assert parsed.status == STATUSES.get(heading, "understood"), parsed.message
    if heading in SENTENCES:
        assert isinstance(parsed.form, Question) == (heading == "In a question")
    if sentence != "{}":
        assert parsed.form != understood(sentence.format(""))


def test_the_examples_are_found():
    assert {*STATUSES, *SENTENCES, "Other languages"} <= {heading for heading, _ in examples()}
