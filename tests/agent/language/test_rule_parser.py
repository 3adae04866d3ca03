"""From a sentence to a rule or a schedule."""

from datetime import UTC, datetime

import pytest

from agent.errors import BadInput
from agent.language.entities import KnownNames, ParseContext
from agent.language.rule_parser import is_rule_request, parse_rule

NAMES = KnownNames(("porch", "gate", "shop"), {"stockroom": ("shop",)}, {"entrance": ("shop",)})
CONTEXT = ParseContext(NAMES, datetime(2026, 3, 4, 15, 30, tzinfo=UTC), UTC)
PERSON, VEHICLES = {"labels": ["person"]}, {"labels": ["bus", "car", "motorcycle", "truck"]}
LYING = PERSON | {"condition": "Is there a person lying on the floor?", "severity": "critical"}


def parsed(text):
    proposal = parse_rule(text, CONTEXT)
    return (proposal.rule or proposal.schedule).model_dump(
        mode="json", exclude_defaults=True
    ), proposal.not_understood


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tell me if there is a person", PERSON),
        ("alert me about people", PERSON),
        (
            "notify me when a person or a vehicle appears, no cooldown",
            {"labels": ["bus", "car", "motorcycle", "person", "truck"]},
        ),
        ("any vehicle", VEHICLES),
        ("report anyone outside 9am to 5pm", PERSON | {"hours": ["17:00:00", "09:00:00"]}),
        ("people after 10pm or before 6am", PERSON | {"hours": ["22:00:00", "06:00:00"]}),
        ("tell me if someone fell", LYING),
        (
            "anyone who enters or leaves through the entrance",
            PERSON | {"cameras": ["shop"], "lines": ["entrance"]},
        ),
        ("every morning at 5 send me a digest", {"job": "digest", "at": "05:00:00"}),
        (
            "tell me if anyone stays on the porch for more than 20 minutes",
            {
                "job": "check",
                "every_s": 120,
                "cameras": ["porch"],
                "question": "Is there a person?",
                "held_s": 1200,
            },
        ),
        (
            "tell me if there is a fire in the shop",
            {
                "job": "check",
                "every_s": 120,
                "cameras": ["shop"],
                "question": "Is there a fire?",
                "held_s": 0,
                "severity": "critical",
            },
        ),
        ("let me know if anything moves on the porch", {"cameras": ["porch"]}),
        (
            "tell me if someone is on the porch after 11pm",
            PERSON | {"cameras": ["porch"], "hours": ["23:00:00", "06:00:00"]},
        ),
        (
            "warn me if a dog comes between 9am and 5pm on weekdays",
            {"labels": ["dog"], "hours": ["09:00:00", "17:00:00"], "weekdays": [0, 1, 2, 3, 4]},
        ),
        ("tell me when a truck arrives fri-mon", {"labels": ["truck"], "weekdays": [0, 4, 5, 6]}),
        (
            "alert if anyone is in the stockroom for more than 2 minutes",
            PERSON | {"cameras": ["shop"], "zones": ["stockroom"], "dwell_s": 120},
        ),
        ("tell me if someone loiters at the gate", PERSON | {"cameras": ["gate"], "dwell_s": 30}),
        (
            "ping me when someone comes in through the entrance",
            PERSON | {"cameras": ["shop"], "lines": ["entrance"], "direction": "in"},
        ),
        (
            "urgently tell me if a car shows up while we're away",
            {"labels": ["car"], "mode": "away", "severity": "critical"},
        ),
        (
            "tell me about cats quietly, at most once every 10 minutes",
            {"labels": ["cat"], "severity": "info", "cooldown_s": 600},
        ),
        ("tell me if someone is lying on the floor", LYING),
        ("alert me if anyone falls over", LYING),
        (
            "tell me when someone is carrying a parcel",
            PERSON | {"condition": "Is there a person carrying a parcel?"},
        ),
        (
            "let me know if a white van parks",
            {"labels": ["bus", "car", "truck"], "condition": "Is there a white van parked?"},
        ),
        (
            "tell me if the porch camera goes offline for 5 minutes",
            {"trigger": "camera", "cameras": ["porch"], "dwell_s": 300},
        ),
        (
            "tell me if the gate is open more than 10 min",
            {
                "job": "check",
                "every_s": 120,
                "cameras": ["gate"],
                "question": "Is the gate open?",
                "held_s": 600,
            },
        ),
        (
            "every 30 minutes: is the fire exit clear in the shop?",
            {"job": "check", "every_s": 1800, "cameras": ["shop"], "question": "Is the fire exit clear?"},
        ),
        ("every day at 8 send me what happened overnight", {"job": "digest", "period": "overnight"}),
        ("send me a summary every evening", {"job": "digest", "at": "20:00:00"}),
        (
            "every sunday at 6pm send me a recap of the shop",
            {
                "job": "digest",
                "at": "18:00:00",
                "weekdays": [6],
                "cameras": ["shop"],
                "period": "last 7 days",
            },
        ),
    ],
)
def test_sentences(text, expected):
    assert parsed(text) == (expected, [])


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("tell me if someone is by the cars after 11pm", 'the model judges "by the cars"'),
        ("tell me if anyone comes except the cleaner", '"except the cleaner" is left out'),
        ("tell me when the postman comes", "cannot tell who is who"),
        ("tell me if anyone comes tomorrow", "dates are left out"),
        ("tell me if anyone steals my bike", '"steals my bike"'),
        ("tell me when the dog leaves", "no counting line"),
        ("tell me if anyone comes after 10", "22:00 to 06:00"),
        ("tell me if anyone comes before 7am or after 9pm", "second rule"),
        ("tell me if a person comes to the garage camera", "garage"),
    ],
)
def test_it_says_what_it_could_not_use(text, note):
    try:
        said = " ".join(parsed(text)[1])
    except BadInput as error:
        said = str(error)
    assert note in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tell me", "what to watch for"),
        ("tell me if nobody comes", "does not happen"),
        ("tell me if the bin is full", "which one camera"),
        ("every 5 seconds: is the gate open", "every_s"),
        ("send me a digest at 8am and 6pm", "one time of day"),
        ("stop telling me about cats", "only adds"),
        ("people at night or when we are away", "second rule"),
        ("tell me if the car is gone", '"gone"'),
        ("every hour", "yes/no question"),
    ],
)
def test_what_makes_no_rule_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        parsed(text)


def test_a_question_about_the_past_is_not_a_rule_request():
    assert is_rule_request("tell me if the gate is open more than 10 min")
    assert is_rule_request("let me know when someone comes while we're away")
    assert not any(
        map(
            is_rule_request,
            [
                "tell me if anyone came yesterday",
                "tell me when the dog was last seen",
                "tell me if anyone is here right now",
            ],
        )
    )


def test_a_digest_whose_period_cannot_be_parsed_is_refused():
    with pytest.raises(BadInput, match="could not read the time"):
        parse_rule("send me a digest early morning morning", CONTEXT)
