"""The time parser: examples, and what must hold at any moment in any zone."""

from datetime import UTC, datetime, time, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from agent.ask.query import Query, Unanswerable
from agent.ask.reading.parse import Setting, parse
from agent.ask.reading.places import Names
from agent.ask.reading.words import split
from agent.ask.times.names import LOOSE_PARTS, MONTHS, PARTS, WEEKDAYS
from agent.ask.times.phrases import take_time
from agent.ask.times.when import BadTime
from agent.spans import Span, uncovered, without

CHICAGO, WEDNESDAY = ZoneInfo("America/Chicago"), "2026-03-04T15:30-06:00"
# Changes at midnight, of half an hour, and in the south; and offsets that are no whole hour.
ZONES = "America/Chicago Europe/London America/Havana America/Santiago Australia/Lord_Howe Asia/Kathmandu UTC"
CHANGES = ("2026-03-08", "2026-03-29", "2026-04-05", "2026-09-06", "2026-10-04", "2026-10-25", "2026-11-01")
zones = some.sampled_from([ZoneInfo(name) for name in ZONES.split()])
moments = some.one_of(
    some.integers(1_600_000_000, 2_000_000_000).map(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
    some.builds(
        lambda day, minutes: datetime.fromisoformat(f"{day}T00:00Z") + timedelta(minutes=minutes),
        some.sampled_from(CHANGES),
        some.integers(-1440, 3 * 1440),
    ),
)
VOCABULARY = [
    *WEEKDAYS, *MONTHS, *PARTS, *LOOSE_PARTS,
    *"""last this next past since before after between and to from until around at on in the ago week
    weekend month year days hours min nights today yesterday tonight overnight noon midnight half quarter
    every each a few 0 1 2 3 12 13 24 31 99 2026 0000 999999 2pm 12am 14:30 2.30 3/4 31/2 0/0 2026-03-08
    1.1.0000 2-4 3ish 4th vs than how many cars was there he it second one event who what camera porch
    down still""".split(),  # noqa: SIM905
]  # fmt: skip
often = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def spans(phrase, now, zone):
    when = take_time(" ".join(split(phrase)), now, zone).when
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


@often
@given(some.lists(some.sampled_from(VOCABULARY), min_size=1, max_size=7), moments, zones)
def test_any_words_give_ordered_spans_in_the_past_or_a_reason(words, now, zone):
    assert isinstance(parse(" ".join(words), Setting(Names(("porch",)), now, zone)), Query | Unanswerable)
    try:
        found = spans(" ".join(words), now, zone) or []
    except BadTime as error:
        assert str(error).endswith(".")
        return
    assert all(span.start < span.end <= now for span in found)
    assert all(earlier.end < later.start for earlier, later in pairwise(found))


@often
@given(some.text(max_size=60), moments, zones)
def test_any_text_is_read_or_declined(text, now, zone):
    assert isinstance(parse(text, Setting(Names(("porch", "(.*")), now, zone)), Query | Unanswerable)


@often
@given(moments, zones)
def test_days_and_their_parts_meet_without_gap_or_overlap(now, zone):
    days = [spans(each, now, zone)[0] for each in ("the day before yesterday", "yesterday")]
    parts = [spans(f"yesterday {each}", now, zone)[0] for each in ("morning", "afternoon", "evening")]
    assert all(a.end == b.start for a, b in [*pairwise(days), *pairwise(parts)])
    assert (parts[0].start, parts[-1].end) == (days[1].start, days[1].end)
    first, last = (at.astimezone(zone).date() for at in (days[1].start, days[1].end - timedelta(seconds=1)))
    assert (
        first
        == last
        == now.astimezone(zone).date() - timedelta(days=1)
        != days[1].end.astimezone(zone).date()
    )


@often
@given(moments, zones, some.integers(1, 2000))
def test_hours_are_time_elapsed(now, zone, hours):
    assert spans(f"in the last {hours} hours", now, zone) == [Span(now - timedelta(hours=hours), now)]


@often
@given(
    moments,
    zones,
    some.integers(1, 300),
    some.sampled_from(["%Y-%m-%d", "%d %B", "%b %d", "%B %d, %Y", "%a %d %b %Y"]),
)
def test_a_date_is_that_day_however_it_is_spelt(now, zone, back, form):
    day = now.astimezone(zone).date() - timedelta(days=back)
    [span] = spans(f"on {day.strftime(form)}", now, zone)
    assert {at.astimezone(zone).date() for at in (span.start, span.end - timedelta(seconds=1))} == {day}


@often
@given(moments, zones, some.sampled_from(sorted(WEEKDAYS)))
def test_last_weekday_is_within_the_seven_days_before_today(now, zone, name):
    day = spans(f"last {name}", now, zone)[0].start.astimezone(zone).date()
    assert day.weekday() == WEEKDAYS[name]
    assert 1 <= (now.astimezone(zone).date() - day).days <= 7


@often
@given(moments, zones, some.integers(4, 21))
def test_a_daily_window_keeps_to_the_wall_clock(now, zone, hour):
    found = spans(
        f"between {hour:02}:00 and {hour + 1}:30 last week".replace(f" {hour:02}:00", f" {hour:02}00"),
        now,
        zone,
    )
    assert [(s.start.astimezone(zone).time(), s.end.astimezone(zone).time()) for s in found] == [
        (time(hour), time(hour + 1, 30))
    ] * 7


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
    names = Names(("Front Door Camera", "Back Door", "Camera 3", "cam0", "drive", "dog", "玄関"))
    query = parse(words, Setting(names, datetime.fromisoformat(WEDNESDAY), CHICAGO))
    assert (sorted(query.where.cameras), query.subject.description) == (cameras, "")


def test_a_huge_span_does_not_overflow():
    assert spans("in the last 999999 weeks", datetime.fromisoformat(WEDNESDAY), CHICAGO)[0].start.year == 1926


def test_spans_may_overlap_and_overhang():
    def span(start_s, end_s):
        return Span(*(datetime.fromisoformat(WEDNESDAY) + timedelta(seconds=s) for s in (start_s, end_s)))

    some_spans = [span(-5, 20), span(5, 10), span(15, 40), span(60, 190)]
    assert uncovered(span(0, 100), some_spans) == [span(40, 60)]
    assert without(span(0, 100), some_spans, [span(30, 70)]) == [span(0, 30), span(70, 100)]
