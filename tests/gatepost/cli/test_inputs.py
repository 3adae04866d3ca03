"""Times, lengths and days as they are typed in options, in any zone."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as some

from agent.errors import BadInput
from gatepost.cli.inputs import read_clock, read_seconds, read_time, read_weekdays
from gatepost.errors import CommandError
from tests.agent.language.strategies import clocks, moments, retyped, seeded, zones

WITH_OFFSET = ("%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%d %H:%M:%S %z", "%Y%m%dT%H%M%S%z")
UNITS_S = {"": 1, "s": 1, " s": 1, "m": 60, " min": 60, "h": 3600, " d": 86_400}
DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
PIECES = [
    *"0129:-+., TZWsmhd\n\ud800٣",
    "2026-03-08",
    "0001-01-01",
    "9999-12-31",
    "02:30",
    "24",
    "mon",
    "all",
]


@seeded(150)
@given(some.data(), moments, zones, zones, some.sampled_from(WITH_OFFSET))
def test_a_time_with_an_offset_is_that_instant_in_any_zone(data, moment, written_in, zone, form):
    for text in (moment.astimezone(written_in).strftime(form), f"{moment:%Y-%m-%dT%H:%M:%S}Z"):
        assert read_time("--at", data.draw(retyped(text)), zone) == moment


@seeded(120)
@given(moments, zones)
def test_a_time_without_an_offset_is_its_first_occurrence_in_the_zone(moment, zone):
    local = moment.astimezone(zone)
    repeated = local.replace(fold=0).utcoffset() - local.utcoffset()
    assert read_time("--at", f"{local:%Y-%m-%d %H:%M:%S}", zone) == moment - repeated


@seeded(120)
@given(moments, zones)
def test_a_date_is_the_first_instant_of_that_day_even_where_midnight_is_skipped(moment, zone):
    day = moment.astimezone(zone).date()
    start = read_time("--start", str(day), zone)
    assert (start - timedelta(seconds=1)).astimezone(zone).date() < start.astimezone(zone).date() == day


@seeded(50)
@given(moments, zones, some.sampled_from(["+01:00", "-06:00"]))
def test_the_offset_of_a_date_is_not_taken_for_its_time(moment, zone, offset):
    with pytest.raises(CommandError, match="is not a time"):
        read_time("--start", f"{moment.date()}{offset}", zone)


@seeded(100)
@given(some.data(), some.integers(0, 7 * 86_400) | some.integers(0, 200), some.sampled_from(list(UNITS_S)))
def test_a_length_is_read_up_to_a_week(data, count, unit):
    text, seconds = data.draw(retyped(f"{count}{unit}")), count * UNITS_S[unit]
    if seconds <= 7 * 86_400:
        assert read_seconds("--every", text) == seconds
    else:
        with pytest.raises(CommandError, match="up to 7d"):
            read_seconds("--every", text)


@seeded(100)
@given(some.data(), clocks, some.lists(some.integers(0, 6), min_size=1), some.integers(3, 9))
def test_a_time_of_day_and_a_list_of_days_are_read_back(data, at, days, letters):
    assert read_clock("--at", data.draw(retyped(f"{at.hour}:{at:%M}"))) == at
    listed = data.draw(retyped(", ".join(DAYS[day][:letters] for day in days)))
    assert read_weekdays("--days", listed) == tuple(sorted(set(days)))
    assert read_weekdays("--days", data.draw(retyped("all"))) == ()


@pytest.mark.parametrize("text", ["monthly", "mon-fri", "sat sun"])
def test_what_only_begins_like_a_day_is_not_that_day(text):
    with pytest.raises(CommandError, match="a list such as"):
        read_weekdays("--days", text)


@seeded(200)
@given(some.text(max_size=30) | some.lists(some.sampled_from(PIECES), max_size=6).map("".join), zones)
def test_any_text_is_read_or_refused_in_one_line(text, zone):
    for read in (read_seconds, read_clock, read_weekdays, lambda *given: read_time(*given, zone)):
        try:
            assert read("--it", text) is not None
        except (CommandError, BadInput) as error:
            assert str(error).isprintable()
