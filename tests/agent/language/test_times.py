"""Numbers, durations, and the times of questions, by example."""

import ast
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from agent.language import times
from agent.language.times import (
    TIME_WORDS,
    find_time_phrases,
    read_duration,
    read_number,
    read_opening_hours,
    read_past,
    split_time_words,
)
from agent.query.calendar import Calendar, Location, TimeError
from agent.query.reading import KnownNames, ParseContext
from agent.times import Span

CHICAGO, WEDNESDAY = ZoneInfo("America/Chicago"), "2026-03-11T15:30-05:00"


def site(now=WEDNESDAY, zone=CHICAGO, location=None, opening=""):
    now = datetime.fromisoformat(now) if isinstance(now, str) else now
    return ParseContext(
        KnownNames(), now.astimezone(UTC), Calendar(zone, location, read_opening_hours(opening))
    )


def phrases_of(text):
    """Returns the time phrases of a text that holds nothing else."""
    words = split_time_words(text)
    found = find_time_phrases(words)
    claimed = {index for each in found for index in each}
    assert [word for index, word in enumerate(words) if index not in claimed and word != ","] == []
    return [words[each.start : each.stop] for each in found]


def read(text, context=None, previous=None, **options):
    wanted, _, excepted = text.partition("except")
    return read_past(phrases_of(wanted), phrases_of(excepted), context or site(), previous, **options)


def spans(text, context):
    return read(text, context).times.spans(footage(context), context.now, context.calendar)


def footage(context):
    return Span(context.now - timedelta(days=9), context.now)


def shown(found, context=None):
    """Formats a filter's spans as "10 14:00-16:00, 10 18:00-11 06:00", with the month unless it is March."""
    context = context or site()

    def stamp(at, *, has_day=True):
        at = at.astimezone(CHICAGO)
        return at.strftime(("%d %H:%M" if at.month == 3 else "%b %d %H:%M") if has_day else "%H:%M")

    return ", ".join(
        f"{stamp(span.start)}-"
        + ("now" if span.end == context.now else stamp(span.end, has_day=_day(span.start) != _day(span.end)))
        for span in found.spans(footage(context), context.now, context.calendar)
    )


def _day(at):
    return at.astimezone(CHICAGO).date()


def table(text):
    """Reads lines of "one way; another way | what they mean"."""
    rows = (line.split("|") for line in text.strip().splitlines())
    return [(way.strip(), *map(str.strip, meaning)) for ways, *meaning in rows for way in ways.split(";")]


@pytest.mark.parametrize(
    ("text", "value", "length"),
    [
        *(("12 cars", 12, 1), ("1.5", 1.5, 1), ("zero", 0, 1), ("twenty five people", 25, 2)),
        *(
            ("a couple of dogs", 2, 3),
            ("a dozen", 12, 2),
            ("two hundred and five", 205, 4),
            ("ten five", 10, 1),
        ),
    ],
)
def test_numbers(text, value, length):
    assert read_number(["over", *text.split()], 1) == (value, 1 + length)


@pytest.mark.parametrize(
    ("text", "seconds"),
    table("""
    10 min; 10mins; ten minutes; 10m | 600
    2h; 2 hrs; a couple of hours | 7200
    half an hour; half hour; a half hour; 1/2 hour | 1800
    an hour and a half; 1h30; 1h 30m; 1.5 hours; one and a half hours; 1 hour and 30 minutes | 5400
    a quarter of an hour | 900
    a minute; minute | 60
    a few minutes | 180
    90s | 90
    hour; an hour | 3600
    a day; twenty four hours | 86400
    0 seconds | 0
    """),
)
def test_durations(text, seconds):
    words = ["for", *text.split(), "or", "more"]
    assert read_duration(words, 1) == (int(seconds), len(words) - 2)


@pytest.mark.parametrize(
    "text", ["", "5pm", "2-4", "14:30", "3rd", "a", "hours", "s", "a car", "4x4", "\u0663"]
)
def test_other_words_are_no_numbers_or_durations(text):
    assert (read_number(text.split(), 0), read_duration(text.split(), 0)) == (None, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    table("""
    today; earlier; earlier today; all day; todays | 11 00:00-now
    yesterday; on tues; 1 day back | 10 00:00-11 00:00
    all day yesterday; tuesday this week; on the 10th; 10 march | 10 00:00-11 00:00
    3 days ago; on sun; 3/8; 8.3.2026; 2026-03-08; march the eighth; sunday the 8th | 08 00:00-09 00:00
    the day before yesterday; like two days ago; on monday march 9th | 09 00:00-10 00:00
    last wednesday; a week ago today; last week on wednesday; same day last week | 04 00:00-05 00:00
    2 fridays ago; friday 2 weeks ago | Feb 27 00:00-Feb 28 00:00
    the friday before last; the 27th of last month | Feb 27 00:00-Feb 28 00:00
    2 or 3 days ago; sunday and monday; sun-mon; 8th to 9th march; march 8 and 9 | 08 00:00-10 00:00
    march 2-5; between march 2 and 5 | 02 00:00-06 00:00
    from march 2 to thursday; after march 1 and before friday | 02 00:00-06 00:00
    this week; all week; since monday; monday onwards; between monday and now | 09 00:00-now
    last week; the week of march 4 | 02 00:00-09 00:00
    the week before last; last to last week | Feb 23 00:00-02 00:00
    over the weekend; last weekend; this weekend; sat and sun | 07 00:00-09 00:00
    this month; since the start of the month; in march; march 1 to march 20 | 01 00:00-now
    in february; last month | Feb 01 00:00-01 00:00
    in the first week of march | 01 00:00-08 00:00
    at the end of last week | 06 00:00-09 00:00
    on boxing day; the day after christmas | Dec 26 00:00-Dec 27 00:00
    before march 4; until march 3 | 02 14:30-04 00:00
    from monday on; since 9.3.2026 | 09 00:00-now
    since the first of the month | 01 00:00-now
    on 9.03; monday afternoon, that day | 09 00:00-10 00:00
    the night from sunday to monday; on sunday, that night | 08 18:00-09 06:00
    this night | 10 18:00-11 06:00
    between 1 and 5 in the night | 11 01:00-05:00
    yesterday from 8 in the evening until 6 this morning | 10 20:00-11 06:00
    today since 10 | 11 10:00-now
    yesterday from 13h to 15h | 10 13:00-15:00
    just now, in the last 10 minutes | 11 15:20-now
    from sunday evening, about 7, till monday 8pm | 08 19:00-09 20:00
    ever; of all time; every day | 02 14:30-now
    in the last 2 hours; past 2hrs | 11 13:30-now
    since 2 hours; since 2 hours ago; in the last couple of hours or so | 11 13:30-now
    in the last hour and a half; last 90 mins | 11 14:00-now
    over the past couple of days; from last 2 days; in the last 1-2 days | 09 15:30-now
    recently; last 24h | 10 15:30-now
    just now; less than 10 minutes ago | 11 15:20-now
    within the hour | 11 14:30-now
    more than a day ago | 02 14:30-10 00:00
    on tue, wed or fri last week | 03 00:00-05 00:00, 06 00:00-07 00:00
    an hour ago; about an hour ago | 11 14:15-14:45
    between 2 and 3 hours ago | 11 12:30-13:30
    this time yesterday | 10 15:00-16:00
    this morning; today morning; in the morning; before noon; this mornings | 11 00:00-12:00
    last night; overnight; all night | 10 18:00-11 06:00
    yesterday night; last nights; in the night; from dusk till dawn | 10 18:00-11 06:00
    late last night; last night after 10 | 10 22:00-11 06:00
    wednesday night | 04 18:00-05 06:00
    sat night; on the night of the 7th | 07 18:00-08 06:00
    in the last two nights | 09 18:00-10 06:00, 10 18:00-11 06:00
    today or last night | 10 18:00-now
    yesterday pm; yesterday afternoon and evening | 10 12:00-11 00:00
    this morning and afternoon | 11 00:00-now
    yesterday morning and this afternoon | 10 00:00-12:00, 11 12:00-now
    two days ago around lunchtime | 09 11:30-14:00
    in the early hours of this morning; in the middle of the night | 11 00:00-05:00
    while i was at work; during business hours | 11 09:00-now
    while we slept; while we were asleep | 10 23:00-11 07:00
    at 9am; at 9; morning 9; nine oclock this morning; 0900; at oh nine hundred | 11 08:45-09:15
    at 930; half nine; at half past nine; nine thirty am; at 9 30; 9.30am; at 9h30 | 11 09:15-09:45
    at quarter past three yesterday afternoon; yesterday 15:15; yesterday at 1515 hours | 10 15:00-15:30
    at ten to six; at 5:50 in the evening; 17.50 | 10 17:35-18:05
    around 3ish yesterday; yesterday at about 3 | 10 14:30-15:30
    at 3 last night; 3am in the morning; tuesday night at 3am | 11 02:45-03:15
    at 3 or 4 in the morning | 11 02:45-03:15, 11 03:45-04:15
    around midnight | 10 23:30-11 00:30
    just after midnight | 11 00:00-00:30
    after midnight; after midnight last night | 11 00:00-06:00
    after 6pm; 6pm onwards; yesterday evening | 10 18:00-11 00:00
    between 2 and 4 yesterday; yesterday 2-4 | 10 14:00-16:00
    from 14:00 to 16:00 on tuesday; 2 til 4pm yesterday | 10 14:00-16:00
    between 1 and 4 last night; between 1 and 4 in the morning; after 1am but before 4 | 11 01:00-04:00
    between 4 and 5 today | 11 04:00-05:00
    yesterday 8-22:00 | 10 08:00-22:00
    today 9.30-10.30 | 11 09:30-10:30
    between 10pm and 6am this morning; from 10pm to 6am today; from 10pm yesterday to 6am | 10 22:00-11 06:00
    before 7am or after 9pm yesterday | 10 00:00-07:00, 10 21:00-11 00:00
    outside 9-5 yesterday; outside business hours yesterday | 10 00:00-09:00, 10 17:00-11 00:00
    after closing yesterday | 10 17:00-11 09:00
    since 8; since 8 this morning; since i left at 8; from 8 till now | 11 08:00-now
    since 9pm yesterday; since 9pm | 10 21:00-now
    since last night; since sunset | 10 18:00-now
    since lunch | 11 11:30-now
    between friday 6pm and monday 8am; from 6pm on friday until 8am on monday | 06 18:00-09 08:00
    from thursday to tuesday | 05 00:00-11 00:00
    from tuesday to monday | 03 00:00-10 00:00
    after 6pm this week; in the evenings this week | 09 18:00-10 00:00, 10 18:00-11 00:00
    9-11 each day since tuesday; tue to today 9-11 | 10 09:00-11:00, 11 09:00-11:00
    on tuesdays; every tuesday; tuesday this month; the last 2 tuesdays | 03 00:00-04 00:00, 10 00:00-11 00:00
    tuesday mornings | 03 00:00-12:00, 10 00:00-12:00
    this week except tuesday; this week except yesterday | 09 00:00-10 00:00, 11 00:00-now
    yesterday except at lunchtime | 10 00:00-11:30, 10 14:00-11 00:00
    yesterday except 11:30-2 on tuesday march 10 | 10 00:00-11:30, 10 14:00-11 00:00
    yesterday except outside opening hours | 10 09:00-17:00
    """),
)
def test_what_a_question_s_times_mean(text, expected):
    assert shown(read(text).times) == expected


@pytest.mark.parametrize(
    ("phrase", "now", "start", "end"),
    [
        ("yesterday", "03-05T02:00+00:00", "03-03T00:00-06:00", "03-04T00:00-06:00"),
        ("tonight", "03-04T02:00-06:00", "03-03T18:00-06:00", "03-04T02:00-06:00"),
        ("tonight", "03-04T22:00-06:00", "03-04T18:00-06:00", "03-04T22:00-06:00"),
        ("overnight", "03-04T21:00-06:00", "03-03T18:00-06:00", "03-04T06:00-06:00"),
        ("overnight", "03-04T02:00-06:00", "03-03T18:00-06:00", "03-04T02:00-06:00"),
        ("this evening", "03-04T01:00-06:00", "03-03T18:00-06:00", "03-04T00:00-06:00"),
        ("in the last week", "03-04T15:30-06:00", "02-25T15:30-06:00", "03-04T15:30-06:00"),
        ("may 3", "06-01T12:00-05:00", "05-03T00:00-05:00", "05-04T00:00-05:00"),
        ("in may", "06-01T12:00-05:00", "05-01T00:00-05:00", "06-01T00:00-05:00"),
        ("3/4", "04-05T12:00-05:00", "04-03T00:00-05:00", "04-04T00:00-05:00"),
        ("yesterday", "03-09T09:00-05:00", "03-08T00:00-06:00", "03-09T00:00-05:00"),
        ("last 2 hours", "03-08T03:30-05:00", "03-08T00:30-06:00", "03-08T03:30-05:00"),
        ("last 2 days", "03-09T09:00-05:00", "03-07T09:00-06:00", "03-09T09:00-05:00"),
        ("last night", "11-01T09:00-06:00", "10-31T18:00-05:00", "11-01T06:00-06:00"),
        ("last 60 minutes", "11-01T01:30-06:00", "11-01T01:30-05:00", "11-01T01:30-06:00"),
        ("between 1am and 2am", "11-01T09:00-06:00", "11-01T01:00-05:00", "11-01T02:00-06:00"),
        ("before 1am", "11-01T09:00-06:00", "11-01T00:00-05:00", "11-01T01:00-05:00"),
    ],
)
def test_the_time_of_asking_and_daylight_saving(phrase, now, start, end):
    expected = Span(*(datetime.fromisoformat(f"2026-{moment}") for moment in (start, end)))
    assert spans(phrase, site(f"2026-{now}")) == [expected]


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    table("""
    yesterday from 9 to noon | after 10 | 10 10:00-12:00
    yesterday from 9 to noon | before 10 | 10 09:00-10:00
    yesterday from 9 to noon | after 6pm | 10 18:00-11 00:00
    yesterday from 9 to noon | on monday | 09 09:00-12:00
    yesterday from 9 to noon | the day before | 09 09:00-12:00
    yesterday from 9 to noon | same time last week | 03 09:00-12:00
    yesterday from 9 to noon | all day | 10 00:00-11 00:00
    yesterday from 9 to noon | in the last hour | 11 14:30-now
    yesterday from 9 to noon | on tuesdays | 03 09:00-12:00, 10 09:00-12:00
    since 8 | after 10 | 11 10:00-now
    last night | after 2 | 11 02:00-06:00
    last night | in the early hours | 11 00:00-05:00
    last night | today | 11 00:00-now
    last night | the night before | 09 18:00-10 06:00
    monday | the next day | 10 00:00-11 00:00
    monday | that night | 09 18:00-10 06:00
    this week | the week before | 02 00:00-09 00:00
    last week | the day before | 01 00:00-02 00:00
    this month | the month before | Feb 01 00:00-01 00:00
    today | same time last week | 04 00:00-15:30
    this week except tuesday | before 1am | 09 00:00-01:00, 11 00:00-01:00
    on tuesdays | after 11pm | 03 23:00-04 00:00, 10 23:00-11 00:00
    this week | except tuesday | 09 00:00-10 00:00, 11 00:00-now
    """),
)
def test_a_follow_up_keeps_what_it_does_not_replace(first, then, expected):
    assert shown(read(then, previous=read(first).times, is_follow_up=True).times) == expected


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("after 6pm", "09 18:00-10 00:00"),
        ("yesterday", "10 00:00-11 00:00"),
        ("overnight", "10 18:00-11 06:00"),
    ],
)
def test_a_new_question_keeps_only_the_days(then, expected):
    assert shown(read(then, previous=read("monday morning").times).times) == expected


def test_the_sun_is_real_where_the_location_is_known():
    context = site(location=Location(41.88, -87.63))
    assert shown(read("after dark yesterday", context).times, context) == "10 18:51-11 07:09"
    assert shown(read("yesterday at dusk", context).times, context) == "10 17:51-19:51"
    assert read("after dark yesterday", context).notes == ()
    assert "No location is set" in read("after dark yesterday").notes[0]


def test_opening_hours_are_the_site_s_or_else_assumed():
    context = site(opening="mon-fri 8-12, 1-6")
    reading = read("after closing on monday", context)
    assert (reading.times.opening, reading.notes) == ("closed", ())
    assert shown(reading.times, context) == "09 18:00-10 08:00"
    assert shown(read("before opening today", context).times, context) == "11 00:00-08:00"
    assert "09:00 to 17:00" in read("after closing").notes[0]


@pytest.mark.parametrize(
    ("text", "note"),
    table("""
    between 2 and 4 | I took "between 2 and 4" to mean 14:00 to 16:00.
    at 9am | I took "at 9am" to mean 08:45 to 09:15.
    since 8 | I took "8" to mean 08:00.
    3/4 | I took "3/4" to mean Wednesday 4 March.
    last friday | I took "last friday" to mean Friday 6 March.
    recently | I took "recently" to mean the last 24 hours.
    during lunch | I took "during lunch" to mean 11:30 to 14:00.
    """),
)
def test_it_says_how_it_read_a_doubtful_time(text, note):
    assert read(text).notes == (note,)


@pytest.mark.parametrize(
    ("text", "reason"),
    table("""
    tomorrow; tonight; next week; today after 6pm; 2999-12-31 | is in the future
    at 25:00; 13am | no such time
    feb 30; 31/2; the 31st of last month | no such date
    march 5 to march 2 | ends before it begins
    today, yesterday; at 3pm at 5pm | two different times
    the day before | which day
    yesterday and on weekends | only one repeats
    this morning in the afternoon | not in the part of the day
    yesterday except every day | cannot leave out
    """),
)
def test_what_cannot_be_read_is_refused(text, reason):
    with pytest.raises(TimeError, match=reason):
        read(text)


def test_a_word_that_is_left_over_in_a_phrase_is_refused():
    with pytest.raises(TimeError, match='could not read the time in "yesterday blorp"'):
        read_past([["yesterday", "blorp"]], [], site())


@pytest.mark.parametrize(
    "text",
    """who sat on the porch; how many people sat; has anyone sat at the table; was the dog in the sun;
    anyone on sun loungers; a woman in a sun hat; who may have come; this may be a cat; did people march past;
    were there 2 or 3 people; about 5 white vans; 2-4 people; the second one; the 2nd car; the last person;
    last time; last seen; the last 5 events; is this a night vision picture; for 10 minutes; after 2h;
    right now; yet; usually; so far; per day; per night; by hour; which weekday; busiest hour; once a night;
    an average day; at one point; from one camera; at least 3; up to 5 people; eating lunch; in a dark jacket;
    a christmas tree; half the people; good morning; am i home; after closing the gate; anyone outside;
    what was the first thing; when was the last day anyone came; every 30 minutes; 3d printer""".split(";"),  # noqa: SIM905
)
def test_other_words_are_not_claimed(text):
    assert find_time_phrases(text.split()) == []


@pytest.mark.parametrize(
    "marked",
    [
        "who came in [yesterday]",
        "is _ on [today]",
        "did anyone come by [last week]",
        "what about [yesterday]",
        "anyone outside [at night] , [on weekdays]",
        "a car drove past [2 hours ago]",
        "[this week] vs [last week]",
        "cars [in the last 2 hours] or dogs",
        "[on mon , wed and fri] , thanks",
        "the last person [last night]",
    ],
)
def test_a_phrase_has_only_its_own_small_words(marked):
    words = re.sub(r"[\[\]]", "", marked).split()
    found = [" ".join(words[each.start : each.stop]) for each in find_time_phrases(words)]
    assert found == re.findall(r"\[(.*?)\]", marked)


def test_a_huge_length_does_not_overflow():
    assert read("in the last 999999 weeks").times.periods[0].start.year == 1926


def test_a_flood_of_times_is_left_unclaimed_or_refused():
    words = ["monday", "and"] * 200
    found = find_time_phrases(words)
    assert found[-1].stop < 300
    with pytest.raises(TimeError, match="too many times"):
        read_past([words[each.start : each.stop] for each in found], [], site())


def test_every_word_that_the_grammar_takes_is_listed():
    """Typos are corrected to these words, and these words are never corrected."""
    taken = set()
    for path in Path(times.__file__).parent.glob("*grammar.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and re.search(r"\.take$|^Phrases", ast.unparse(call.func)):
                [argument] = call.args
                parts = argument.keys if isinstance(argument, ast.Dict) else [argument]
                nodes = (node for part in parts for node in ast.walk(part))
                texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
                taken.update(re.findall(r"\b[a-z]+\b", " ".join(map(str, texts))))
    assert len(taken) > 100
    assert taken - TIME_WORDS == set()
