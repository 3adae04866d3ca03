"""From a sentence to a rule or a schedule, by example. `test_times_rules.py` has the times."""

import pytest

from agent.language.parser import parse
from agent.query.question import Question
from tests.agent.language.sites import (
    ENTRANCE,
    GATE,
    PERSON,
    PORCH,
    SHOP,
    SITE,
    STOCKROOM,
    VAN,
    VEHICLES,
    fields,
    understood,
)


def hours(start, end):
    return {"hours": [each if each.isalpha() else f"{each}:00" for each in (start, end)]}


def check(question, **others):
    return {"job": "check", "every_s": 120, "question": question} | others


CAR = {"labels": ["car"]}
LYING = PERSON | {"condition": "Is there a person lying on the floor?", "severity": "critical"}
ABSENCE, MUTE, DIGEST = {"trigger": "absence"}, {"trigger": "mute"}, {"job": "digest"}

RULES = {
    # What and where
    "tell me if there is a person": PERSON,
    "alert me about people": PERSON,
    "any vehicle": VEHICLES,
    "notify me when a person or a vehicle appears, no cooldown": {
        "labels": ["bus", "car", "motorcycle", "person", "truck"]
    },
    "let me know if anything moves on the porch": PORCH,
    "buzz me when a truck pulls up at the gate": GATE | {"labels": ["truck"]},
    "anyone who enters or leaves through the entrance": PERSON | ENTRANCE,
    "ping me when someone comes in through the entrance": PERSON | ENTRANCE | {"direction": "in"},
    # Exceptions
    "tell me about anything except cats and birds": {"except_labels": ["bird", "cat"]},
    "alert me about people anywhere but the shop": PERSON | {"except_cameras": ["shop"]},
    "tell me about cars except on sundays": CAR | {"except_times": [{"weekdays": [6]}]},
    # When
    "tell me if someone is on the porch after 11pm": PERSON | PORCH | hours("23:00", "06:00"),
    "tell me if someone comes after 1am": PERSON | hours("01:00", "06:00"),
    "report anyone outside 9am to 5pm": PERSON | hours("17:00", "09:00"),
    "people after 10pm or before 6am": PERSON | hours("22:00", "06:00"),
    "tell me if anyone comes before 7am or after 9pm": PERSON | hours("21:00", "07:00"),
    "warn me if a car comes between 9am and 5pm on weekdays": CAR
    | hours("09:00", "17:00")
    | {"weekdays": [0, 1, 2, 3, 4]},
    "tell me about cars mon-sat urgently": CAR | {"weekdays": [0, 1, 2, 3, 4, 5], "severity": "critical"},
    "tell me about cars mon-wed quietly": CAR | {"weekdays": [0, 1, 2], "severity": "info"},
    "tell me when a car arrives fri-mon": CAR | {"weekdays": [0, 4, 5, 6]},
    "tell me if anyone is in the stockroom while we are closed": PERSON | STOCKROOM | {"opening": "closed"},
    "tell me about cars during opening hours": CAR | {"opening": "open"},
    "tell me about cars between sunset and sunrise": CAR | hours("sunset", "sunrise"),
    "tell me about cars for the next two hours": CAR | {"expires": "2026-03-04T17:30:00+00:00"},
    "tell me if anyone comes tomorrow": PERSON
    | {"starts": "2026-03-05T00:00:00+00:00", "expires": "2026-03-06T00:00:00+00:00"},
    # Amounts
    "alert if anyone is in the stockroom for more than 2 minutes": PERSON | STOCKROOM | {"dwell_s": 120},
    "tell me if someone loiters at the gate": PERSON | GATE | {"dwell_s": 30},
    "tell me if two people come": PERSON | {"min_count": 2},
    "tell me if more than 5 people are in the shop": PERSON | SHOP | {"min_count": 6},
    "tell me if a person and a dog come": {"labels": ["dog", "person"], "together": True},
    # Mode, severity, cooldown and destinations
    "urgently tell me if a car shows up while we're away": CAR | {"mode": "away", "severity": "critical"},
    "tell me about cars quietly, at most once every 10 minutes": CAR
    | {"severity": "info", "cooldown_s": 600},
    "tell me on telegram if a car comes": CAR | {"destinations": [1]},
    "notify Family when a car comes": CAR | {"destinations": [2, 3]},
    # Looks
    "tell me if someone fell": LYING,
    "tell me if someone is lying on the floor": LYING,
    "alert me if anyone falls over": LYING,
    "tell me when someone is carrying a parcel": PERSON
    | {"condition": "Is there a person carrying a parcel?"},
    "let me know if a white van parks": VAN | {"condition": "Is there a white van?"},
    "tell me if someone is by the cars": PERSON | {"condition": "Is there a person by the cars?"},
    "tell me if anyone steals my bike": PERSON | {"condition": "Is there a person taking the bike?"},
    'tell me if someone has a "leaf blower"': PERSON | {"condition": "Is there a person with a leaf blower?"},
    # Absence
    "tell me if nobody is in the shop by 9": ABSENCE | PERSON | SHOP | hours("00:00", "09:00"),
    "warn me if the dog is not seen for 6 hours": ABSENCE | {"labels": ["dog"], "absent_s": 21_600},
    "alert me if there is no movement on the porch for 12 hours": ABSENCE | PORCH | {"absent_s": 43_200},
    # Muting
    "stop telling me about cats": MUTE | {"labels": ["cat"]},
    "mute the gate camera for an hour": MUTE | GATE | {"expires": "2026-03-04T16:30:00+00:00"},
    "ignore cars at the gate": MUTE | CAR | GATE,
    # A camera's health
    "tell me if the porch camera goes offline for 5 minutes": PORCH | {"trigger": "camera", "dwell_s": 300},
    # Periodic checks
    "tell me if anyone stays on the porch for more than 20 minutes": PERSON
    | PORCH
    | check("Is there a person?", held_s=1200),
    "tell me if there is a fire in the shop": SHOP | check("Is there a fire?", held_s=0, severity="critical"),
    "tell me if the gate is open more than 10 min": GATE | check("Is the gate open?", held_s=600),
    "every 30 minutes: is the fire exit clear in the shop?": SHOP
    | check("Is the fire exit clear?", every_s=1800),
    "tell me if there is smoke on the porch or in the shop": {"cameras": ["porch", "shop"]}
    | check("Is there smoke?", held_s=0, severity="critical"),
    # Digests
    "a 9pm digest every day": DIGEST | {"at": "21:00:00"},
    "every morning at 5 send me a digest": DIGEST | {"at": "05:00:00"},
    "every day at 8 send me what happened overnight": DIGEST | {"period": "overnight"},
    "send me a summary every evening": DIGEST | {"at": "20:00:00"},
    "every sunday at 6pm send me a recap of the shop": DIGEST
    | SHOP
    | {"at": "18:00:00", "weekdays": [6], "period": "last 7 days"},
}


@pytest.mark.parametrize("text", RULES)
def test_sentences(text):
    assert fields(understood(text, "rule")) == RULES[text]


@pytest.mark.parametrize(
    ("text", "said"),
    [("tell me when the dog leaves", "no counting line"), ("tell me if anyone comes after 10", "22:00")],
)
def test_a_note_says_what_was_assumed(text, said):
    assert said in " ".join(parse(text, SITE, "rule").notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tell me", "what to watch for"),
        ("every hour", "what to watch for"),
        ("asdf qwer", '"asdf"'),
        ("tell me if nobody comes", "by when or for how long"),
        ("tell me if the bin is full", "which camera"),
        ("tell me if a person comes to the garage camera", '"garage"'),
        ("tell me on slack if a car comes", '"slack"'),
        ("every 5 seconds: is the gate open", "60"),
        ("send me a digest at 8am and 6pm", "one time of day"),
        ("people at night or when we are away", "second"),
        ("tell me about people on the porch or cars at the gate", "second"),
        ("tell me if the car is gone", "by when or for how long"),
        ("mute", "what to mute"),
        ("mute red cars", "not by how something looks"),
    ],
)
def test_what_makes_no_rule_is_refused(text, cause):
    parsed = parse(text, SITE, "rule")
    assert parsed.status != "understood", fields(parsed.form)
    assert cause in parsed.message


@pytest.mark.parametrize(
    ("text", "is_question"),
    [
        ("tell me if the gate is open more than 10 min", False),
        ("let me know when someone comes while we're away", False),
        ("send me a summary every evening", False),
        ("mute the porch until 5", False),
        ("tell me if anyone came yesterday", True),
        ("tell me when the dog was last seen", True),
        ("tell me if anyone is here right now", True),
        ("send me a summary of yesterday", True),
    ],
)
def test_a_request_for_a_rule_is_told_from_a_question(text, is_question):
    assert isinstance(understood(text), Question) == is_question


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("don't tell me about cats, only people", "mute cats and people"),
        ("tell me when everyone has left the shop", "tell me when someone leaves the shop"),
        ("tell me if a different car is at the gate", "tell me if a car is at the gate"),
        ("tell me if someone else is on the porch", "tell me if someone is on the porch"),
        ("tell me if a car drives too quickly", "tell me if a car comes"),
    ],
)
def test_a_small_word_that_changes_the_meaning_is_not_skipped(text, other):
    parsed = parse(text, SITE, "rule")
    assert parsed.status != "understood" or parsed.form != understood(other, "rule")


def test_an_excepted_day_leaves_out_the_night_that_begins_on_it():
    rule = parse("tell me about people after 10pm except fridays and saturdays", SITE, "rule").form
    assert (rule.weekdays, rule.except_times) == ((0, 1, 2, 3, 6), ())


def test_a_length_of_stay_does_not_make_a_comparison_of_two_kinds():
    rule = parse("tell me if a car or a truck stays for more than 2 minutes", SITE, "rule").form
    assert (rule.labels, rule.dwell_s) == (("car", "truck"), 120)
