"""The formats that people read."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest

from common import text

AT = datetime(2026, 3, 3, 14, 5, 9, tzinfo=ZoneInfo("Europe/Paris"))


def test_times_and_dates():
    assert text.format_weekday_time(AT) == "Tue 14:05"
    assert text.format_date(AT, long=True) == "Tuesday 3 March 2026"
    assert text.format_datetime(AT) == "Tue 3 Mar 2026 14:05"
    assert text.format_datetime(AT, seconds=True, year=False, zone=True) == "Tue 3 Mar 14:05:09 CET"


@pytest.mark.parametrize(
    ("today", "shown"),
    [
        (date(2026, 3, 2), "Tomorrow 14:05"),
        (date(2026, 3, 3), "Today 14:05"),
        (date(2026, 3, 4), "Yesterday 14:05"),
        (date(2026, 3, 5), "Tue 3 Mar 14:05"),
        (date(2027, 3, 3), "Tue 3 Mar 2026 14:05"),
    ],
)
def test_a_relative_time_has_its_year_only_in_another_year(today, shown):
    assert text.format_relative_datetime(AT, today) == shown


@pytest.mark.parametrize(
    ("seconds", "exact", "rough"),
    [
        (-5, "under a second", "1 minute"),
        (0.2, "under a second", "1 minute"),
        (59.6, "1 min", "1 minute"),
        (200, "3 min 20 s", "3 minutes"),
        (3605, "1 h", "1 hour"),
        (216_000, "2 d 12 h", "2.5 days"),
    ],
)
def test_durations(seconds, exact, rough):
    assert (text.format_duration(seconds), text.format_rough_duration(seconds)) == (exact, rough)


def test_sizes_counts_lists_and_sentences():
    assert [text.format_size(n) for n in (4000, 2e6, 2.54e9, 1e12)] == ["4 kB", "2 MB", "2.5 GB", "1 TB"]
    assert text.format_count(1200, "event") == "1,200 events"
    assert [text.format_count(n, "person", "people") for n in (1, 2)] == ["1 person", "2 people"]
    assert [text.format_list("abc"[:n], "or") for n in range(4)] == ["", "a", "a or b", "a, b or c"]
    assert [text.as_sentence(each) for each in ("", "no disk", "why?")] == ["", "No disk.", "Why?"]
