"""The time parser, by example."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from agent.language.entities import KnownNames, ParseContext, tokenize
from agent.language.query_parser import parse_question
from agent.language.time_parser import take_time
from agent.times import Span, subtract_spans, uncovered

CHICAGO, WEDNESDAY = ZoneInfo("America/Chicago"), "2026-03-04T15:30-06:00"


def spans(phrase, now, zone):
    when = take_time(" ".join(tokenize(phrase)), now, zone).when
    return when and when.spans(Span(now - timedelta(days=30), now), now, zone)


@pytest.mark.parametrize(
    ("phrase", "now", "start", "end"),
    [
        ("yesterday", "2026-03-05T02:00+00:00", "03-03T00:00-06:00", "03-04T00:00-06:00"),
        ("tonight", "2026-03-04T02:00-06:00", "03-03T18:00-06:00", "03-04T02:00-06:00"),
        ("tonight", "2026-03-04T22:00-06:00", "03-04T18:00-06:00", "03-04T22:00-06:00"),
        ("in the last week", WEDNESDAY, "02-25T15:30-06:00", "03-04T15:30-06:00"),
        ("last ten mins", WEDNESDAY, "03-04T15:20-06:00", "03-04T15:30-06:00"),
        ("an hour ago", WEDNESDAY, "03-04T14:15-06:00", "03-04T14:45-06:00"),
        ("after 6pm", WEDNESDAY, "03-03T18:00-06:00", "03-04T00:00-06:00"),
        ("between 4 and 5 today", WEDNESDAY, "03-04T04:00-06:00", "03-04T05:00-06:00"),
        ("today 9.30-10.30", WEDNESDAY, "03-04T09:30-06:00", "03-04T10:30-06:00"),
        ("since 11pm", WEDNESDAY, "03-03T23:00-06:00", "03-04T15:30-06:00"),
        ("since 8 this morning", WEDNESDAY, "03-04T08:00-06:00", "03-04T15:30-06:00"),
        ("since last night", WEDNESDAY, "03-03T18:00-06:00", "03-04T15:30-06:00"),
        ("around midnight", WEDNESDAY, "03-03T23:30-06:00", "03-04T00:30-06:00"),
        ("from thursday to tuesday", WEDNESDAY, "02-26T00:00-06:00", "03-04T00:00-06:00"),
        ("from tuesday to monday", WEDNESDAY, "02-24T00:00-06:00", "03-03T00:00-06:00"),
        ("may 3", "2026-06-01T12:00-05:00", "05-03T00:00-05:00", "05-04T00:00-05:00"),
        ("in may", "2026-06-01T12:00-05:00", "05-01T00:00-05:00", "06-01T00:00-05:00"),
        ("3/4", "2026-04-05T12:00-05:00", "04-03T00:00-05:00", "04-04T00:00-05:00"),
        ("yesterday", "2026-03-09T09:00-05:00", "03-08T00:00-06:00", "03-09T00:00-05:00"),
        ("last 2 hours", "2026-03-08T03:30-05:00", "03-08T00:30-06:00", "03-08T03:30-05:00"),
        ("last 2 days", "2026-03-09T09:00-05:00", "03-07T09:00-06:00", "03-09T09:00-05:00"),
        ("last night", "2026-11-01T09:00-06:00", "10-31T18:00-05:00", "11-01T06:00-06:00"),
        ("last 60 minutes", "2026-11-01T01:30-06:00", "11-01T01:30-05:00", "11-01T01:30-06:00"),
        ("between 1am and 2am", "2026-11-01T09:00-06:00", "11-01T01:00-05:00", "11-01T02:00-06:00"),
        ("before 1am", "2026-11-01T09:00-06:00", "11-01T00:00-05:00", "11-01T01:00-05:00"),
    ],
)
def test_examples(phrase, now, start, end):
    expected = Span(*(datetime.fromisoformat(f"2026-{moment}").astimezone(UTC) for moment in (start, end)))
    assert spans(phrase, datetime.fromisoformat(now).astimezone(UTC), CHICAGO) == [expected]


@pytest.mark.parametrize(
    "words",
    [
        "who sat on the porch",
        "how many people sat",
        "has anyone sat at the table",
        "was the dog in the sun",
        "anyone on sun loungers",
        "a woman in a sun hat",
        "who may have come",
        "this may be a cat",
        "did people march past",
        "were there 2 or 3 people",
        "about 5 cars",
        "the second one",
        "the last person",
        "is this a night vision picture",
    ],
)
def test_ordinary_words_are_no_times(words):
    timed = take_time(words, datetime.fromisoformat(WEDNESDAY), CHICAGO)
    assert (timed.when, timed.rest) == (None, words)


@pytest.mark.parametrize(
    ("words", "cameras"),
    [
        ("anyone at the front or back door", ["Back Door", "Front Door Camera"]),
        ("anyone at the door", ["Back Door", "Front Door Camera"]),
        ("anyone on cam 3 or camera0", ["Camera 3", "cam0"]),
        ("did a car drive by", []),
        ("any cars on the drive", ["drive"]),
        ("was there a dog on the dog camera", ["dog"]),
        ("was there a dog", []),
        ("how many events at 玄関", ["玄関"]),
    ],
)
def test_cameras_are_known_by_their_names(words, cameras):
    names = KnownNames(("Front Door Camera", "Back Door", "Camera 3", "cam0", "drive", "dog", "玄関"))
    query = parse_question(words, ParseContext(names, datetime.fromisoformat(WEDNESDAY), CHICAGO))
    assert (sorted(query.where.cameras), query.subject.description) == (cameras, "")


def test_a_huge_span_does_not_overflow():
    assert spans("in the last 999999 weeks", datetime.fromisoformat(WEDNESDAY), CHICAGO)[0].start.year == 1926


def test_spans_may_overlap_and_overhang():
    def span(start_s, end_s):
        return Span(*(datetime.fromisoformat(WEDNESDAY) + timedelta(seconds=s) for s in (start_s, end_s)))

    some_spans = [span(-5, 20), span(5, 10), span(15, 40), span(60, 190)]
    assert uncovered(span(0, 100), some_spans) == [span(40, 60)]
    assert subtract_spans(span(0, 100), some_spans, [span(30, 70)]) == [span(0, 30), span(70, 100)]
