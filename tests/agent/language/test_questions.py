"""From a sentence to a question, by example. `test_times.py` has the times."""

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
    after,
    fields,
    searched,
    understood,
)

CAR, DOG = {"labels": ["car"]}, {"labels": ["dog"]}
COUNT, WHETHER = {"intent": "count"}, {"intent": "whether"}
YESTERDAY, TODAY = "3 00:00 to 4 00:00", "4 00:00 to 4 15:30"

QUESTIONS = {
    # What to compute
    "show me dogs at the gate": DOG | GATE,
    "how many cars and trucks": COUNT | {"labels": ["car", "truck"]},
    "was there a vehicle at the gate": WHETHER | VEHICLES | GATE,
    "when did you last see a dog": DOG | {"intent": "last"},
    "the first 3 cars": CAR | {"intent": "first", "limit": 3},
    "recap of the porch": PORCH | {"intent": "summarise"},
    "is the gate open": GATE | {"intent": "now", "prompt": "Is the gate open?"},
    "anything like event 12": {"intent": "similar", "event_ids": [12]},
    # Exceptions
    "how many animals except cats": COUNT
    | {"labels": ["animal", "bird", "cat", "dog"], "except_labels": ["cat"]},
    "list everything but birds": {"except_labels": ["bird"]},
    "how many dogs apart from on the porch": COUNT | DOG | {"except_cameras": ["porch"]},
    "people in the shop but not in the stockroom": PERSON | SHOP | {"except_zones": ["stockroom"]},
    # Averages, usual times and trends
    "average number of cars per day": CAR | {"intent": "average", "per": "day"},
    "how many dogs do we get a week on average": DOG | {"intent": "average", "per": "week"},
    "what time does the dog usually come": DOG | {"intent": "typical_time"},
    "when does the first car normally arrive": CAR | {"intent": "typical_time", "pick": "first"},
    "is the shop getting busier": SHOP | {"intent": "compare", "versus": "trend"},
    "were there more cars than usual": CAR | {"intent": "compare", "versus": "usual"},
    # Grouping
    **{
        f"how many cars {words}": COUNT | CAR | {"per": per}
        for words, per in [
            ("per hour", "hour"),
            ("by day of the week", "weekday"),
            ("per week", "week"),
            ("by camera", "camera"),
            ("in each zone", "zone"),
        ]
    },
    "quietest day at the gate": GATE | {"intent": "busiest", "pick": "least", "per": "day"},
    "which camera saw the most dogs": DOG | {"intent": "busiest", "pick": "most", "per": "camera"},
    # Absences
    "when was nobody in the stockroom": PERSON | STOCKROOM | {"intent": "absent"},
    "which days had no cars": CAR | {"intent": "absent", "per": "day"},
    "longest time with no people in the shop": PERSON | SHOP | {"intent": "absent", "pick": "most"},
    # Length of stay
    "how long were people in the stockroom": PERSON | STOCKROOM | {"intent": "how_long"},
    "longest stay on the porch": PORCH | {"intent": "how_long", "pick": "most"},
    "did a car wait at the gate for over 2 minutes": WHETHER | CAR | GATE | {"dwell_s": 120},
    "people who stayed less than 10 seconds": PERSON | {"max_dwell_s": 10},
    # Number at once
    "were there more than 4 people on the porch at once": WHETHER | PERSON | PORCH | {"min_count": 5},
    "most people in the shop at the same time": COUNT | PERSON | SHOP | {"measure": "at_once"},
    "did at least 20 cars come": WHETHER | CAR | {"min_total": 20},
    "were there a dog and a cat together": WHETHER | {"labels": ["cat", "dog"], "together": True},
    # In against out
    "how many people entered the shop": COUNT | PERSON | ENTRANCE | {"direction": "in"},
    "how many people left the shop": COUNT | PERSON | ENTRANCE | {"direction": "out"},
    "how many people came in vs went out": PERSON
    | ENTRANCE
    | {"intent": "compare", "direction": "in", "versus": PERSON | ENTRANCE | {"direction": "out"}},
    "cars vs dogs at the gate": CAR | GATE | {"intent": "compare", "versus": DOG | GATE},
    # The mode
    "who came while I was away": PERSON | {"mode": "away"},
    "how many cars while we were home": COUNT | CAR | {"mode": "home"},
    # Gatepost itself
    "is the porch camera online": PORCH | {"intent": "health"},
    "has the gate camera been offline": GATE | {"intent": "health", "topic": "outages"},
    "how full is the disk": {"intent": "health", "topic": "storage"},
    "is the system ok": {"intent": "health", "topic": "status"},
    "what mode are we in": {"intent": "health", "topic": "mode"},
    "what rules do I have": {"intent": "health", "topic": "rules"},
    # Looks, and a named object
    "was there a blue van": WHETHER | VAN | {"condition": "Is there a blue van?"},
    "people carrying a ladder": PERSON | {"condition": "Is there a person carrying a ladder?"},
    "people without a helmet": PERSON
    | {"condition": "Is there a person with a helmet?", "negate_condition": True},
    'people wearing a "Sombrero"': PERSON | {"condition": "Is there a person wearing a Sombrero?"},
    'was there a "hot air balloon"': WHETHER | {"condition": "Is there a hot air balloon?"},
    "when did our van last come": {"intent": "last", "names": ["our van"]},
    # Typing mistakes, dictation, politeness and fragments
    "how mnay trukcs at the gaet": COUNT | GATE | {"labels": ["truck"]},
    "uh so could you please tell me how many dogs there were, thanks": COUNT | DOG,
    "ppl stockroom": PERSON | STOCKROOM,
    "porch": PORCH,
    "cuántos perros hubo": COUNT | DOG,
}


@pytest.mark.parametrize("text", QUESTIONS)
def test_sentences(text):
    form = understood(text)
    assert isinstance(form, Question)
    assert fields(form) == QUESTIONS[text]


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("gate 2pm", "4 13:45 to 4 14:15"),
        ("cars this week except tuesday", f"2 00:00 to 3 00:00, {TODAY}"),
        ("what happened yesterday while I was at work", "3 09:00 to 3 17:00"),
        ("tell me if anyone came yesterday", YESTERDAY),
    ],
)
def test_a_time_is_read_from_among_other_words(text, time):
    form = understood(text)
    assert (searched(form), form.condition) == (time, "")


def test_each_side_of_a_comparison_has_its_own_time():
    form = understood("cars at the gate today vs yesterday")
    assert (searched(form), searched(form.versus)) == (TODAY, YESTERDAY)
    assert form.versus.changed(periods=form.periods) == form.as_filter()


@pytest.mark.parametrize(
    ("text", "expected", "time"),
    [
        ("and today?", COUNT | PERSON | PORCH, TODAY),
        ("what about the gate", COUNT | PERSON | GATE, YESTERDAY),
        ("and dogs?", COUNT | DOG | PORCH, YESTERDAY),
        ("were there any cars", WHETHER | CAR, YESTERDAY),
    ],
)
def test_a_follow_up_keeps_what_it_does_not_change(text, expected, time):
    form = understood(text, state=after("how many people were on the porch yesterday"))
    assert (fields(form.changed(periods=())), searched(form)) == (expected, time)


def test_an_hour_in_a_follow_up_is_inside_the_earlier_hours():
    form = understood("how many of them were after 10?", state=after("how many people from 9 to noon"))
    assert (form.intent, form.labels, searched(form)) == ("count", ("person",), "4 10:00 to 4 12:00")


def test_a_position_refers_to_the_last_list():
    state = after("show me people")
    assert understood("show me the second one", state=state).event_ids == (12,)
    assert "only 3" in parse("show me the fifth one", SITE, state=state).message
    assert parse("show me the second one", SITE).status == "unclear"


def test_a_question_about_one_event_asks_the_model_about_it():
    form = parse("was he carrying a bag", SITE, about=7).form
    assert (form.intent, form.event_ids, form.prompt) == ("inspect", (7,), "Was he carrying a bag?")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("how many trukcs", '"trukcs" as "trucks"'),
        ("dogs in the garden", "Backyard"),
        ("was anyone loitering", "30 seconds"),
        ("when did the dog leave", "no counting line"),
    ],
)
def test_a_note_says_what_was_assumed(text, said):
    parsed = parse(text, SITE)
    assert parsed.status == "understood"
    assert said in " ".join(parsed.notes)
