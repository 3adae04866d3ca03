"""From words to a query, with no store."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from agent.ask.parse import parse
from agent.ask.query import Intent, Query, Unanswerable
from agent.spans import Span, uncovered, without

CHICAGO = ZoneInfo("America/Chicago")
WEDNESDAY = "2026-03-04T15:30-06:00"
CAMERAS = ["Door", "back-door", "car park", "dog", "2", "玄関"]


def understood(text, now=WEDNESDAY):
    return parse(text, CAMERAS, datetime.fromisoformat(now), CHICAGO)


@pytest.mark.parametrize(
    ("text", "intent", "kinds", "cameras"),
    [
        ("What happened?", Intent.LIST, "", []),
        ("whats been going on", Intent.LIST, "", []),
        ("what's happened at the back door", Intent.LIST, "", ["back-door"]),
        ("anything happen last night?", Intent.LIST, "", []),
        ("give me a summary of yesterday", Intent.LIST, "", []),
        ("what happened in this video", Intent.LIST, "", []),
        ("what animals did you see", Intent.LIST, "animals", []),
        ("what is in the video", Intent.LIST, "", []),
        ("describe the footage", Intent.LIST, "", []),
        ("what did the camera see", Intent.LIST, "", []),
        ("which animals came", Intent.LIST, "animals", []),
        ("who came", Intent.LIST, "people", []),
        ("who's been at the back door today", Intent.LIST, "people", ["back-door"]),
        ("how many people entered", Intent.COUNT, "people", []),
        ("how many guests walked in", Intent.COUNT, "people", []),
        ("how many cars passed the camera", Intent.COUNT, "cars", []),
        ("how many cars drove into the car park", Intent.COUNT, "cars", ["car park"]),
        ("how many people came", Intent.COUNT, "people", []),
        ("HOW MANY VISITORS CAME TO THE DOOR TODAY?!", Intent.COUNT, "people", ["Door"]),
        ("how many people are in the video", Intent.COUNT, "people", []),
        ("how many cars drove past in the last 2 hours", Intent.COUNT, "cars", []),
        ("how many cars in the car park", Intent.COUNT, "cars", ["car park"]),
        ("number of vehicles on door and back door", Intent.COUNT, "vehicles", ["back-door", "Door"]),
        ("how many people, dogs and lorries were there", Intent.COUNT, "people dogs trucks", []),
        ("how many times did the dog come by", Intent.COUNT, "dogs", []),
        ("how many events on camera 2", Intent.COUNT, "", ["2"]),
        ("how many events at 玄関", Intent.COUNT, "", ["玄関"]),
        ("was there a dog", Intent.WHETHER, "dogs", []),
        ("was there a cat on the dog camera", Intent.WHETHER, "cats", ["dog"]),
        ("did anyone come", Intent.WHETHER, "people", []),
        ("any cats or birds this morning", Intent.WHETHER, "cats birds", []),
        ("was there any activity", Intent.WHETHER, "", []),
    ],
)
def test_questions_within_reach(text, intent, kinds, cameras):
    query = understood(text)
    assert isinstance(query, Query), query
    assert (query.intent, [kind.many for kind in query.kinds]) == (intent, kinds.split())
    assert list(query.cameras) == cameras


@pytest.mark.parametrize(
    "text",
    [
        "how many people wore red",
        "how many people came between 2 and 4",
        "how many people came at 2",
        "how many different people came",
        "how many women came",
        "how many people left",
        "how many people came before yesterday",
        "how many people came today and yesterday",
        "how many people came last month",
        "how many people came in the last 1.5 hours",
        "how many people came at night",
        "how many people came this evening",
        "how many people went from door to back door",
        "how many people came with a dog",
        "how many events had people",
        "how many",
        "what happened in the kitchen",
        "what happened on 3 march",
        "what happened to the car",
        "was there a person in a car",
        "was there a dog and a cat",
        "was there no dog",
        "was there a white van",
        "did my package come",
        "is anyone there now",
        "who sat on the porch",
        "who came with the dog",
        "how many people entered the room",
        "how many people walked into the garden",
        "how many people crossed the road",
        "what happened to the camera",
        "is the camera recording",
        "what can you do",
        "when did the dog come",
        "🐕",
    ],
)
def test_no_condition_is_dropped(text):
    assert isinstance(understood(text), Unanswerable)


@pytest.mark.parametrize(
    ("phrase", "now", "start", "end"),
    [
        ("today", WEDNESDAY, "03-04T00:00-06:00", "03-04T15:30-06:00"),
        ("yesterday", WEDNESDAY, "03-03T00:00-06:00", "03-04T00:00-06:00"),
        ("yesterday", "2026-03-05T02:00+00:00", "03-03T00:00-06:00", "03-04T00:00-06:00"),
        ("yesterday evening", WEDNESDAY, "03-03T18:00-06:00", "03-04T00:00-06:00"),
        ("last night", WEDNESDAY, "03-03T18:00-06:00", "03-04T06:00-06:00"),
        ("tonight", "2026-03-04T02:00-06:00", "03-03T18:00-06:00", "03-04T02:00-06:00"),
        ("tonight", "2026-03-04T22:00-06:00", "03-04T18:00-06:00", "03-04T22:00-06:00"),
        ("this morning", WEDNESDAY, "03-04T00:00-06:00", "03-04T12:00-06:00"),
        ("this afternoon", WEDNESDAY, "03-04T12:00-06:00", "03-04T15:30-06:00"),
        ("this week", WEDNESDAY, "03-02T00:00-06:00", "03-04T15:30-06:00"),
        ("last week", WEDNESDAY, "02-23T00:00-06:00", "03-02T00:00-06:00"),
        ("in the last week", WEDNESDAY, "02-25T15:30-06:00", "03-04T15:30-06:00"),
        ("in the past hour", WEDNESDAY, "03-04T14:30-06:00", "03-04T15:30-06:00"),
        ("last ten mins", WEDNESDAY, "03-04T15:20-06:00", "03-04T15:30-06:00"),
        ("on tues", WEDNESDAY, "03-03T00:00-06:00", "03-04T00:00-06:00"),
        ("wednesday", WEDNESDAY, "03-04T00:00-06:00", "03-04T15:30-06:00"),
        ("last wednesday", WEDNESDAY, "02-25T00:00-06:00", "02-26T00:00-06:00"),
        ("wednesday night", WEDNESDAY, "02-25T18:00-06:00", "02-26T06:00-06:00"),
        ("since friday", WEDNESDAY, "02-27T00:00-06:00", "03-04T15:30-06:00"),
        ("yesterday", "2026-03-09T09:00-05:00", "03-08T00:00-06:00", "03-09T00:00-05:00"),
        ("last 2 hours", "2026-03-08T03:30-05:00", "03-08T00:30-06:00", "03-08T03:30-05:00"),
        ("last 2 days", "2026-03-09T09:00-05:00", "03-07T09:00-06:00", "03-09T09:00-05:00"),
        ("last night", "2026-11-01T09:00-06:00", "10-31T18:00-05:00", "11-01T06:00-06:00"),
        ("last 60 minutes", "2026-11-01T01:30-06:00", "11-01T01:30-05:00", "11-01T01:30-06:00"),
    ],
)
def test_time_phrases(phrase, now, start, end):
    expected = Span(*(datetime.fromisoformat(f"2026-{moment}") for moment in (start, end)))
    assert understood(f"what happened {phrase}", now).window == expected
    assert understood(f"{phrase} how many cars", now).window == expected


def test_the_room_is_what_the_only_camera_sees():
    query = parse("how many people came into the room", ["hall"], datetime.fromisoformat(WEDNESDAY), CHICAGO)
    assert (query.intent, query.cameras) == (Intent.COUNT, ())


def test_a_huge_span_does_not_overflow():
    assert understood("what happened in the last 999999 weeks").window.start.year == 1926


def test_spans_may_overlap_and_overhang():
    def span(start_s, end_s):
        return Span(*(datetime.fromisoformat(WEDNESDAY) + timedelta(seconds=s) for s in (start_s, end_s)))

    spans = [span(-5, 20), span(5, 10), span(15, 40), span(60, 190)]
    assert uncovered(span(0, 100), spans) == [span(40, 60)]
    assert without(span(0, 100), spans, [span(30, 70)]) == [span(0, 30), span(70, 100)]
