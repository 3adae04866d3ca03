"""The site's calendar, and the spans of time that a filter selects."""

from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as some

from agent.query.calendar import DAY, Calendar, Location, Period, TimeError, WeeklyHours, period_of_days
from agent.query.filter import Filter
from agent.query.rule import Schedule
from agent.times import Span, subtract_spans, uncovered
from tests.agent.language.strategies import clocks, moments, seeded, zones

NOW = datetime(2026, 3, 11, 15, 30, tzinfo=UTC)
DARK, LIGHT = (WeeklyHours(hours=hours) for hours in (("sunset", "sunrise"), ("sunrise", "sunset")))
PLACES = {
    "Europe/London": Location(51.51, -0.13),
    "Atlantic/Reykjavik": Location(64.15, -21.94),
    "Europe/Oslo": Location(70.37, 31.11),
    "Arctic/Longyearbyen": Location(78.22, 15.63),
    "Antarctica/McMurdo": Location(-77.85, 166.67),
    "Pacific/Kiritimati": Location(1.87, -157.43),
    "Pacific/Apia": Location(-13.83, -171.77),
    "Pacific/Fiji": Location(-16.8, 179.99),
    "America/Adak": Location(52.9, 173.2),
}
weekly_hours = some.builds(
    WeeklyHours,
    hours=some.none() | some.tuples(clocks, clocks),
    weekdays=some.lists(some.integers(0, 6), max_size=4),
)


def calendar_of(place):
    return Calendar(ZoneInfo(place), PLACES[place])


def at(day, hour):
    return datetime(2026, 3, day, hour, tzinfo=UTC)


def is_in(weekly, moment):
    start, end = weekly.hours or (time(), time())
    days = [
        day for day in (moment.date() - DAY, moment.date()) if day.weekday() in (weekly.weekdays or range(7))
    ]
    ends = {day: datetime.combine(day + DAY * (end <= start), end, UTC) for day in days}
    return any(datetime.combine(day, start, UTC) <= moment < ends[day] for day in days)


@pytest.mark.parametrize(
    ("place", "day", "sunrise", "sunset"),
    [
        ("Europe/London", "06-21", "06-21 04:43", "06-21 21:21"),
        ("Atlantic/Reykjavik", "06-21", "06-21 02:55", "06-22 00:03"),
        ("Pacific/Kiritimati", "03-20", "03-20 06:34", "03-20 18:40"),
        ("Pacific/Apia", "03-20", "03-20 06:31", "03-20 18:38"),
    ],
)
def test_the_sun_rises_and_sets_on_the_local_day(place, day, sunrise, sunset):
    calendar = calendar_of(place)
    for event, expected in (("sunrise", sunrise), ("sunset", sunset)):
        found = calendar.moment(date.fromisoformat(f"2026-{day}"), event)
        error = found - datetime.fromisoformat(f"2026-{expected}").replace(tzinfo=calendar.zone)
        assert abs(error) <= timedelta(minutes=3)


@pytest.mark.parametrize(
    ("place", "month", "weekly"),
    [
        ("Arctic/Longyearbyen", 6, LIGHT),
        ("Arctic/Longyearbyen", 12, DARK),
        ("Antarctica/McMurdo", 6, DARK),
        ("Antarctica/McMurdo", 12, LIGHT),
    ],
)
def test_near_the_poles_a_whole_week_is_light_or_dark(place, month, weekly):
    week = Span(*(datetime(2026, month, day, tzinfo=UTC) for day in (14, 21)))
    assert calendar_of(place).spans([weekly], week) == [week]


@pytest.mark.parametrize("place", PLACES)
def test_every_moment_of_a_year_is_light_or_dark_and_not_both(place):
    calendar, year = calendar_of(place), Span(NOW - 365 * DAY, NOW)
    dark, light = (calendar.spans([each], year) for each in (DARK, LIGHT))
    assert uncovered(year, dark) == light
    assert 0.44 < sum((span.end - span.start for span in dark), timedelta()) / (365 * DAY) < 0.53
    assert all(calendar.contains([LIGHT], span.start) for span in light[::3])


def test_sunset_until_a_fixed_time_is_empty_when_the_sun_sets_later():
    day = Span(*(datetime(2026, 6, day, tzinfo=UTC) for day in (20, 22)))
    assert calendar_of("Europe/London").spans([WeeklyHours(hours=("sunset", time(21)))], day) == []


def test_with_no_location_the_night_is_from_six_to_six():
    assert Calendar(UTC).spans([DARK], Span(at(9, 12), at(10, 12))) == [Span(at(9, 18), at(10, 6))]


@seeded(150)
@given(some.lists(weekly_hours, max_size=3), some.lists(weekly_hours, max_size=2), weekly_hours, some.data())
def test_a_filter_selects_a_moment_only_if_every_field_does(times, left_out, opening_hours, data):
    opening, moment = data.draw(some.sampled_from([None, "open", "closed"])), data.draw(moments)
    found = Filter(also_times=times, except_times=left_out, opening=opening)
    calendar, footage = (
        Calendar(UTC, opening_hours=(opening_hours,)),
        Span(moment - 2 * DAY, moment + 2 * DAY),
    )
    spans = found.spans(footage, footage.end, calendar)
    assert all(earlier.end < later.start for earlier, later in pairwise(spans))
    assert any(span.start <= moment < span.end for span in spans) == (
        (not times or any(is_in(each, moment) for each in times))
        and not any(is_in(each, moment) for each in left_out)
        and (not opening or is_in(opening_hours, moment) == (opening == "open"))
    )


def test_the_nights_of_whole_days_begin_on_them_and_those_of_other_periods_are_cut():
    monday, night = period_of_days(date(2026, 3, 9), 1, UTC), (time(18), time(6))
    assert Filter(periods=[monday], hours=night).spans(None, NOW, Calendar(UTC)) == [
        Span(at(9, 18), at(10, 6))
    ]
    cut = Filter(periods=[Period(start=monday.start, end=monday.end)], hours=night)
    assert cut.spans(None, NOW, Calendar(UTC)) == [Span(at(9, 0), at(9, 6)), Span(at(9, 18), at(10, 0))]


def test_spans_stop_at_the_present_and_open_ends_follow_the_footage():
    footage, calendar = Span(at(1, 0), at(20, 0)), Calendar(UTC)
    assert Filter().spans(footage, NOW, calendar) == [Span(at(1, 0), NOW)]
    assert Filter().spans(None, NOW, calendar) == []
    assert Filter(periods=[Period(end=at(5, 0))]).spans(footage, NOW, calendar) == [Span(at(1, 0), at(5, 0))]
    left_out = [Period(end=at(3, 0)), Period(start=at(9, 0))]
    assert Filter(except_periods=left_out).spans(footage, NOW, calendar) == [Span(at(3, 0), at(9, 0))]


def test_times_that_cannot_be_computed_are_refused():
    with pytest.raises(TimeError, match="No opening hours"):
        Filter(opening="closed").spans(Span(at(1, 0), NOW), NOW, Calendar(UTC))
    with pytest.raises(TimeError, match="two years"):
        Filter(weekdays=[0]).spans(Span(NOW - 800 * DAY, NOW), NOW, Calendar(UTC))


def test_spans_may_overlap_and_overhang():
    def span(start_s, end_s):
        return Span(*(NOW + timedelta(seconds=each) for each in (start_s, end_s)))

    some_spans = [span(-5, 20), span(5, 10), span(15, 40), span(60, 190)]
    assert uncovered(span(0, 100), some_spans) == [span(40, 60)]
    assert subtract_spans(span(0, 100), some_spans, [span(30, 70)]) == [span(0, 30), span(70, 100)]


@seeded(120)
@given(clocks, some.sets(some.integers(0, 6)), moments, zones)
def test_a_schedule_runs_once_on_each_of_its_days_when_the_clock_reaches_its_time(clock, weekdays, now, zone):
    schedule, moment, days = Schedule(job="digest", at=clock, weekdays=tuple(weekdays)), now - 2 * DAY, []
    for _ in range(5):
        run = schedule.next_after(moment, zone)
        before, after = ((run - timedelta(seconds=s)).astimezone(zone).replace(tzinfo=None) for s in (1, 0))
        [day] = {t.date() for t in (before, after) if before < datetime.combine(t.date(), clock) <= after}
        assert moment < run <= moment + timedelta(days=7, hours=1)
        moment, days = run, [*days, day]
    between = (days[0] + n * DAY for n in range((days[-1] - days[0]).days + 1))
    assert days == [day for day in between if day.weekday() in (weekdays or range(7))]
