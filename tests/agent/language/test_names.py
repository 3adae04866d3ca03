"""The owner's names for places, in questions, rules and searches."""

import pytest

from agent.errors import BadInput
from agent.language.parser import parse
from agent.language.search import parse_search
from agent.query.filter import Filter
from agent.query.reading import KnownNames
from tests.agent.language.sites import PORCH, SITE, STOCKROOM, fields, searched, site, understood

CAMERAS = ("Front Door Camera", "Back Door", "Camera 3", "cam0", "drive", "dog", "玄関")
ODD_CAMERAS = ("Zoë's Room", "A/B #1", "(.*", "🐕", "🚗", "Barn 🐴", "Shed+", "Shed-", "2", "Sunday", "Дом")


@pytest.mark.parametrize(
    ("text", "cameras"),
    [
        ("anyone at the front or back door", ["Back Door", "Front Door Camera"]),
        ("anyone at the door", ["Front Door Camera"]),
        ("anyone at the backdoor", ["Back Door"]),
        ("anyone on cam 3 or camera0", ["Camera 3", "cam0"]),
        ("did a car drive by", []),
        ("any cars on the drive", ["drive"]),
        ("was there a dog on the dog camera", ["dog"]),
        ("was there a dog", []),
        ("how many events at 玄関", ["玄関"]),
    ],
)
def test_cameras_are_known_by_their_names(text, cameras):
    form = understood(text, context=site(KnownNames(CAMERAS)))
    assert (sorted(form.cameras), form.condition) == (cameras, "")


@pytest.mark.parametrize("camera", ["drive", "dog", "玄関", *ODD_CAMERAS])
def test_any_camera_can_be_named_as_it_is_spelt(camera):
    context = site(KnownNames(CAMERAS + ODD_CAMERAS))
    question = understood(f"how many cars on the {camera} camera", context=context)
    rule = understood(f"tell me if a car is on the {camera} camera", context=context)
    chosen, words = parse_search(f"red car on the {camera} camera", context)
    assert fields(question) == {"labels": ["car"], "cameras": [camera], "intent": "count"}
    assert fields(rule) == {"labels": ["car"], "cameras": [camera]}
    assert (fields(chosen), words) == ({"cameras": [camera]}, "red car")


@pytest.mark.parametrize(
    ("text", "cameras"),
    [
        ("cars in the barn", ("Barn 🐴",)),
        ("cars in zoes room", ("Zoë's Room",)),
        ("cars at a b 1", ("A/B #1",)),
        ("cars at 🐕\N{VARIATION SELECTOR-16}", ("🐕",)),
        ("cars on camera 2", ("2",)),
        ("were there 2 cars", ()),
        ("cars at 2", ()),
        ("cars on sunday", ()),
    ],
)
def test_symbols_can_be_left_out_and_a_name_with_another_meaning_needs_the_word_camera(text, cameras):
    form = understood(text, context=site(KnownNames(ODD_CAMERAS)))
    assert (form.cameras, form.labels, form.condition) == (cameras, ("car",), "")


@pytest.mark.parametrize(
    ("text", "expected", "words"),
    [
        ("woman in a red jacket", {}, "woman in a red jacket"),
        ("zorbing unicyclist on the porch", PORCH, "zorbing unicyclist"),
        ("a ladder in the stockroom", STOCKROOM, "a ladder"),
        ("umbrella except on the porch", {"except_cameras": ["porch"]}, "umbrella"),
        ("animals except cats", {"except_labels": ["cat"]}, "animals"),
        ("fox at night", {}, "fox at night"),
        ("man without a hat", {}, "man without a hat"),
        ("bike in the garage", {}, "bike in the garage"),
    ],
)
def test_a_search_keeps_every_word_that_is_no_filter(text, expected, words):
    chosen, rest = parse_search(text, SITE)
    assert (fields(chosen), rest) == (expected, words)


def test_a_search_takes_a_day_and_a_named_object():
    chosen, words = parse_search("red jacket yesterday", SITE)
    assert (searched(chosen), words) == ("3 00:00 to 4 00:00", "red jacket")
    assert parse_search("our van", SITE)[0] == Filter(names=("our van",))


def test_a_search_that_excepts_its_only_camera_is_refused():
    with pytest.raises(BadInput, match="also excepted"):
        parse_search("dogs on the porch except on the porch", SITE)


def test_a_place_that_does_not_exist_is_named_and_the_real_ones_are_offered():
    parsed = parse("was anyone in the attic", SITE)
    assert parsed.status == "unclear"
    assert '"attic"' in parsed.message and "stockroom" in parsed.message
    offered = [understood(each.text).cameras for each in parsed.choices]
    assert offered == [(), ("porch",), ("gate",), ("shop",)]


def test_a_name_is_found_with_its_own_punctuation():
    name = "Gate #1: St. Anne's"
    parsed = parse(f"tell me if someone is at {name} after 10pm", site(KnownNames((name, "porch"))), "rule")
    assert (parsed.status, parsed.form.cameras) == ("understood", (name,))
