"""What the parser does with a sentence that it cannot read, or that needs what Gatepost does not have."""

import pytest

from agent.language.parser import MAX_WORDS, parse
from agent.query.filter import MAX_TEXT_CHARS
from tests.agent.language.sites import PERSON, PORCH, SITE, fields, understood


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("how many blorpy cars were there", ("blorpy",)),
        ("was anyone juggling on the porch", ("juggling",)),
        ("tell me if a person zigzags at the gate", ("zigzags",)),
        ("tell me if a dog comes, wibble wobble", ("wibble", "wobble")),
        ("mute the porch forthwith", ("forthwith",)),
        ("send me a sparkling digest every day", ("sparkling",)),
    ],
)
def test_unknown_words_are_named_and_each_choice_is_understood(text, words):
    parsed = parse(text, SITE)
    assert (parsed.status, parsed.unknown_words) == ("unclear", words)
    assert all(f'"{word}"' in parsed.message for word in words)
    assert parsed.choices
    for choice in parsed.choices:
        assert type(understood(choice.text)) is type(parsed.form)
    assert not parsed.form.condition


def test_the_choices_are_to_look_for_a_word_or_to_leave_it_out():
    choices = parse("tell me if someone is juggling on the porch", SITE).choices
    looks = PERSON | PORCH | {"condition": "Is there a person juggling?"}
    assert [fields(understood(each.text)) for each in choices][-2:] == [looks, PERSON | PORCH]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("did Priya come home", "priya"),
        ("was the plumber on the porch", "plumber"),
        ("when did my sister leave", "sister"),
        ("were there any unknown people", "unknown"),
        ("was anyone here except Oleg", "oleg"),
        ("tell me when Priya arrives", "priya"),
        ("tell me when priya is at the gate", "priya"),
        ("tell me when grandma comes", "grandma"),
        ("tell me if a stranger is on the porch", "stranger"),
        ("tell me if anyone comes except the cleaner", "the cleaner"),
        ("tell me when my car comes", "my car"),
        ("tell me when our van comes", "our van"),
        ("mute the gardener", "gardener"),
    ],
)
def test_a_name_is_unsupported_and_is_never_a_look(text, name):
    parsed = parse(text, SITE)
    assert parsed.status == "unsupported", parsed
    assert name in parsed.message.lower()
    assert not (parsed.form and parsed.form.condition)
    assert all(not understood(each.text).condition for each in parsed.choices)


@pytest.mark.parametrize("name", ["Priya", "Mark", "Bob", "Rose", "Bill", "Will", "Kitty", "Carl", "Don"])
@pytest.mark.parametrize("text", ["tell me when {} is on the porch", "was {} at the gate with a dog"])
def test_a_first_name_is_not_read_as_a_word_that_it_resembles(text, name):
    parsed = parse(text.format(name), SITE)
    assert parsed.status != "understood", fields(parsed.form)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("did the dog bark", "sounds"),
        ("tell me if you hear glass breaking", "sounds"),
        ("what was the number plate of the truck", "number plates"),
        ("tell me when plate AB12 CDE arrives", "number plates"),
        ("delete all the clips", "no orders"),
        ("open the gate", "no orders"),
        ("why did the man come", "not why"),
        ("will anyone come tomorrow", "only what the cameras have seen"),
    ],
)
def test_what_gatepost_cannot_do_is_unsupported(text, cause):
    parsed = parse(text, SITE)
    assert parsed.status == "unsupported"
    assert cause in parsed.message


@pytest.mark.parametrize("expect", ["question", "rule", "either"])
@pytest.mark.parametrize("text", ["", " \n", "?!", "🙂🙂", "asdf qwer", "the of a", "\0", '""', "x" * 2000])
def test_nonsense_is_unclear_and_gets_no_choices(text, expect):
    parsed = parse(text, SITE, expect)
    assert (parsed.status, parsed.choices) == ("unclear", ())
    assert 0 < len(parsed.message) < 200


def test_the_length_of_a_sentence_is_limited():
    assert understood("any cars".ljust(MAX_TEXT_CHARS)).labels == ("car",)
    for text, cause in [("any cars".ljust(MAX_TEXT_CHARS + 1), "2,000"), ("cars " * (MAX_WORDS + 1), "long")]:
        parsed = parse(text, SITE)
        assert (parsed.status, parsed.form) == ("unclear", None)
        assert cause in parsed.message


@pytest.mark.parametrize(
    "text",
    [
        "tell me if more than 999999 people come",
        "tell me if nobody comes for 999 days",
        "tell me about cars at most once every 99 weeks",
        "the last 999999 cars",
    ],
)
def test_an_amount_that_is_too_large_is_refused(text):
    assert parse(text, SITE).status == "unclear"
