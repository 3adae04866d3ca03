"""The times of rules and digests, and opening hours, by example."""

from datetime import time

import pytest

from agent.language.times import (
    OpeningHoursUnknown,
    read_active,
    read_digest,
    read_opening_hours,
    read_period,
)
from agent.query.calendar import Location, TimeError
from tests.agent.language.test_times import CHICAGO, phrases_of, shown, site, table


def active(text, kind="sighting", context=None):
    wanted, _, excepted = text.partition("except")
    phrases = [wanted.split()] if kind == "mute" else phrases_of(wanted)
    return read_active(phrases, phrases_of(excepted), context or site(), kind)


def brief(weekly):
    return (
        str(weekly)
        .replace(", every day", "")
        .replace(",", "")
        .replace(" to ", "-")
        .replace("all day on ", "")
    )


def described(reading):
    """Formats a reading as "22:00-06:00 on Mon + Sat, not 12:00-13:00, until Thu 12 06:00"."""
    assert not reading.times.periods
    parts = [" + ".join(map(brief, reading.times.weekly_times)), reading.times.opening]
    parts += [f"not {brief(each)}" for each in reading.times.except_times]
    limits = {"from": reading.starts, "until": reading.expires}
    parts += [f"{name} {at.astimezone(CHICAGO):%a %d %H:%M}" for name, at in limits.items() if at]
    return ", ".join(filter(None, parts)) or "always"


@pytest.mark.parametrize(
    ("text", "expected"),
    table("""
    24/7; any time; every day; from now on | always
    after 10pm; after 10; after 10pm or before 6am; late at night; 22:00-06:00; every night 10-6 | 22:00-06:00
    after 1am | 01:00-06:00
    after midnight; before 6 | 00:00-06:00
    between midnight and 5 | 00:00-05:00
    before 7am or after 9pm; after 9 or before 7 | 21:00-07:00
    at night; overnight; after closing at 6 | 18:00-06:00
    during the day | 06:00-18:00
    after dark; from dusk till dawn; after sunset; outside daylight hours; when it is dark | sunset-sunrise
    between sunset and 11pm | sunset-23:00
    outside 9am to 5pm; after hours (5pm-9am) | 17:00-09:00
    after 3pm on school days; mon to fri after 3 | 15:00-00:00 on Mon Tue Wed Thu Fri
    fri-mon; from friday to monday; on fridays, saturdays, sundays and mondays | Mon Fri Sat Sun
    on sunday; on sundays; every sun; all day on sundays | Sun
    at weekends; at the weekend; sat and sun | Sat Sun
    friday nights; on friday night | 18:00-06:00 on Fri
    friday nights between 1 and 4 | 01:00-04:00 on Sat
    after 10pm on mondays and all day at weekends | 22:00-06:00 on Mon + Sat Sun
    mondays after 10pm and weekends | 22:00-06:00 on Mon + Sat Sun
    at night and on weekends | 18:00-06:00 + Sat Sun
    mon 9-5, sat 10-2 | 09:00-17:00 on Mon + 10:00-14:00 on Sat
    from friday 6pm to monday 8am | 18:00-00:00 on Fri + Sat Sun + 00:00-08:00 on Mon
    outside 9-6 thu to sat; outside opening hours (9-6 thu to sat) | not 09:00-18:00 on Thu Fri Sat
    on sundays outside 9-5 | Sun, not 09:00-17:00
    at night except on fridays | 18:00-06:00, not Fri
    except between 12 and 1 | not 12:00-13:00
    for the next two hours | until Wed 11 17:30
    today; for the rest of the day; until midnight | until Thu 12 00:00
    until tomorrow; until 6am; until morning | until Thu 12 06:00
    until friday; through friday; from now until friday; till the 13th | until Sat 14 00:00
    tonight; for the night | 18:00-06:00, until Thu 12 06:00
    tonight between 1 and 4 | 01:00-04:00, until Thu 12 04:00
    from 10pm to 6am tomorrow | 22:00-06:00, until Thu 12 06:00
    tomorrow | from Thu 12 00:00, until Fri 13 00:00
    tomorrow between 9 and 5 | 09:00-17:00, from Thu 12 09:00, until Thu 12 17:00
    today and friday this week | Wed Fri, until Sat 14 00:00
    this weekend; for the weekend | Sat Sun, until Mon 16 00:00
    next weekend | Sat Sun, from Sat 21 00:00, until Mon 23 00:00
    next week | from Mon 16 00:00, until Mon 23 00:00
    after 11pm this week | 23:00-06:00, until Mon 16 06:00
    from april 3 to april 10 | from Fri 03 00:00, until Sat 11 00:00
    starting monday; from monday | from Mon 16 00:00
    """),
)
def test_when_a_rule_is_active(text, expected):
    assert described(active(text)) == expected


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    table("""
    absence | by 10 | 00:00-10:00
    absence | by 6 | 00:00-18:00
    absence | by 9:15 on weekdays | 00:00-09:15 on Mon Tue Wed Thu Fri
    absence | by 10 tomorrow | 00:00-10:00, until Thu 12 11:00
    mute | for an hour | until Wed 11 16:30
    mute | for an hour from 5pm | from Wed 11 17:00, until Wed 11 18:00
    mute | for 2 weeks starting monday | from Mon 16 00:00, until Mon 30 00:00
    mute | until 5 | until Wed 11 17:00
    mute | until 7 tomorrow morning | until Thu 12 07:00
    mute | till lunch , 12:30 | until Thu 12 12:30
    sighting | after the sunset | sunset-sunrise
    sighting | in the night or on weekend | 18:00-06:00 + Sat Sun
    sighting | on mondays, between 9 and 11 those days | 09:00-11:00 on Mon
    sighting | for the next 2 weeks overnight | 18:00-06:00, until Wed 25 15:30
    mute | through sunday night | until Mon 16 06:00
    sighting | 11p-6a | 23:00-06:00
    mute | until 5 every day | 00:00-17:00
    mute | until 5pm friday | until Fri 13 17:00
    mute | until friday | until Fri 13 06:00
    mute | until wednesday | until Wed 18 06:00
    mute | over the weekend | Sat Sun, until Mon 16 00:00
    """),
)
def test_deadlines_and_mutes(kind, text, expected):
    assert described(active(text, kind)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    table("""
    after hours; after closing; while we are closed; except during business hours | closed
    during opening hours on saturdays | Sat, open
    before opening | 00:00-10:00, closed
    after hours or at weekends | not 09:00-17:00 on Thu Fri
    """),
)
def test_a_rule_can_follow_the_opening_hours_once_they_are_set(text, expected):
    assert described(active(text, context=site(opening="thu-fri 9-5, sat 10-2"))) == expected
    with pytest.raises(OpeningHoursUnknown, match="none are set"):
        active(text)


def test_a_rule_says_how_it_read_doubtful_times():
    assert active("after 11pm").notes == ()
    assert active("after 10").notes == ('I took "after 10" to mean 22:00 to 06:00.',)
    assert active("until friday").notes == ('I took "until friday" to mean until Sat 14 Mar 00:00.',)
    assert "sunset as 18:00" in active("after dark").notes[0]
    assert active("after dark", context=site(location=Location(51.5, 0))).notes == ()


@pytest.mark.parametrize(
    ("kind", "text", "reason"),
    table("""
    sighting | yesterday | in the past
    sighting | this morning | in the past
    sighting | tomorrow and april 20 | a rule for each
    sighting | except tomorrow | repeat each week
    sighting | from next week, until tomorrow | over before it begins
    absence | by friday | needs a time of day
    mute | for a while | could not read
    """),
)
def test_what_makes_no_rule_is_refused(kind, text, reason):
    with pytest.raises(TimeError, match=reason):
        active(text, kind)


@pytest.mark.parametrize(
    ("text", "at", "weekdays", "period"),
    table("""
    9pm, every day; nightly; every night at 9; evening, at 9 | 21:00 | | last 24 hours
    daily; every morning; first thing every morning; | 08:00 | | last 24 hours
    every morning at 5 | 05:00 | | last 24 hours
    at the end of each day | 18:00 | | last 24 hours
    mon-wed at 7; daily, on mondays, tuesdays and wednesdays at 7am | 07:00 | 012 | last 24 hours
    every sunday at 6pm; weekly, on sunday at 6 in the evening | 18:00 | 6 | last 7 days
    daily at 7pm, monday to wednesday | 19:00 | 012 | last 24 hours
    every night by 9:15 | 21:15 | | last 24 hours
    weekly | 08:00 | 0 | last 7 days
    every monday morning, last week; every monday, of the previous week | 08:00 | 0 | last week
    every monday, of the weekend | 08:00 | 0 | the weekend
    every monday, at 8am, on saturday | 08:00 | 0 | on saturday
    every day at 8, overnight; every morning, at night; every morning, of the night | 08:00 | | overnight
    every day at 8, in the afternoon | 08:00 | | in the afternoon
    every morning, after hours | 08:00 | | after hours in the last 24 hours
    every night at 11, this evening | 23:00 | | this evening
    """),
)
def test_when_a_digest_is_sent_and_what_it_covers(text, at, weekdays, period):
    found = read_digest(phrases_of(text), site())
    expected = time.fromisoformat(at), tuple(map(int, weekdays)), period
    assert (found.at, found.weekdays, found.period) == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    table("""
    at 8am and 6pm; at 8 and 6; every morning and evening | one time of day
    at sunset | fixed time
    tomorrow at 8; every morning, this evening | in the future
    every day, before march 1 | recent period
    """),
)
def test_what_makes_no_digest_is_refused(text, reason):
    with pytest.raises(TimeError, match=reason):
        read_digest(phrases_of(text), site())


@pytest.mark.parametrize(
    ("text", "expected"),
    table("""
    last 24 hours; the previous day | 10 15:30-now
    last 7 days; the past week | 04 15:30-now
    overnight; over night; in night; about last night | 10 18:00-11 06:00
    in the past couple days | 09 15:30-now
    last half hour | 11 15:00-now
    yesterday between 9 and 5 | 10 09:00-17:00
    during business hours | 11 09:00-now
    """),
)
def test_periods_that_earlier_releases_stored(text, expected):
    assert shown(read_period(text, site())) == expected


@pytest.mark.parametrize("text", ["", "cats", "yesterday cats", "2 hours"])
def test_a_period_must_be_a_time(text):
    with pytest.raises(TimeError):
        read_period(text, site())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("mon-tue 9-17:30, sat 10am-2pm", "09:00-17:30 on Mon Tue + 10:00-14:00 on Sat"),
        ("Mon\N{EN DASH}Tue: 08:00\N{EN DASH}18:00; Sun closed", "08:00-18:00 on Mon Tue"),
        ("9-5 mon, wed, 10-2 sat", "09:00-17:00 on Mon Wed + 10:00-14:00 on Sat"),
        ("mon, wed 9-12, 1-5", "09:00-12:00 on Mon Wed + 13:00-17:00 on Mon Wed"),
        ("12-3 and 6-10", "12:00-15:00 + 18:00-22:00"),
        ("open daily 6-10", "06:00-22:00"),
        ("9-5, sat all day, closed sundays", "09:00-17:00 on Mon Tue Wed Thu Fri + Sat"),
        ("fri-sat 6pm-2am", "18:00-02:00 on Fri Sat"),
        ("24/7", "all day"),
        ("weekends 24 hours", "Sat Sun"),
    ],
)
def test_opening_hours(text, expected):
    assert " + ".join(map(brief, read_opening_hours(text))) == expected


@pytest.mark.parametrize(
    "text", ["soon", "mon-fri", "yesterday 9-5", "at 9", "9-25:00", "sun closed", "9-5," * 600]
)
def test_what_is_not_opening_hours_is_refused(text):
    with pytest.raises(TimeError):
        read_opening_hours(text)
