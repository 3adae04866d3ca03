"""Groups, averages, comparisons and durations over the seeded fortnight, against sums from a plain list."""

from collections import Counter
from datetime import date, timedelta
from itertools import pairwise
from statistics import fmean

import pytest

from agent.ask.service import AskOptions
from agent.query.filter import Filter
from agent.query.question import Question
from tests.agent.ask.week import CHICAGO, FIRST, NOW, OUTAGE, local, period

PEOPLE = ["person"]
TODAY = date(2026, 3, 11)
KEYS = {
    "hour": lambda each: f"{(hour := clock(each).hour):02}:00 to {(hour + 1) % 24:02}:00",
    "day": lambda each: f"{clock(each):%a} {clock(each).day} {clock(each):%b %Y}",
    "weekday": lambda each: f"{clock(each):%A}",
    "week": lambda each: "the week of {0:%a} {0.day} {0:%b %Y}".format(
        clock(each) - timedelta(days=clock(each).weekday())
    ),
    "month": lambda each: f"{clock(each):%B %Y}",
    "camera": lambda each: each.camera,
    "zone": lambda each: each.in_stockroom and "stockroom",
    "label": lambda each: {"person": "people"}.get(each.label, f"{each.label}s"),
}


def clock(track):
    return track.start.astimezone(CHICAGO)


def people(seen, start=FIRST, end=NOW):
    return [each for each in seen if each.label == "person" and start <= each.start < end]


def lengths(tracks):
    return [(each.end - each.start).total_seconds() for each in tracks]


def ask(week, **fields):
    return week[0].ask(Question(**fields))


@pytest.mark.parametrize("per", KEYS)
def test_a_count_for_each_group(week, per):
    tracks = [each for each in week[1] if each.label in ("person", "dog")]
    answer = ask(week, intent="count", labels=["person", "dog"], per=per)
    expected = Counter(filter(None, map(KEYS[per], tracks)))
    assert {each.label: each.count for each in answer.figures if each.count} == expected
    assert answer.count == len(tracks)


@pytest.mark.only_on("sqlite")
class TestOnOneDatabase:
    def test_events_are_counted_once_in_a_group(self, week):
        answer = ask(week, intent="count", labels=PEOPLE, per="camera", measure="events")
        expected = Counter(camera for camera, _ in {(t.camera, t.event_id) for t in people(week[1])})
        assert {each.label: each.count for each in answer.figures} == expected

    def test_exceptions(self, week):
        answer = ask(week, intent="count", except_labels=["car"], except_cameras=["shop"])
        ids = {each.event_id for each in week[1] if each.label != "car" and each.camera != "shop"}
        assert (answer.count, set(answer.event_ids)) == (len(ids), ids)
        assert " cars," not in answer.headline.partition(", with")[2]

    def test_the_busiest_weekday_is_not_the_one_that_occurs_most(self, week):
        days = Counter(clock(each).date() for each in people(week[1]) if clock(each).date() < TODAY)
        means = {
            f"{day:%A}": fmean(n for d, n in days.items() if d.weekday() == day.weekday()) for day in days
        }
        answer = ask(week, intent="busiest", labels=PEOPLE, per="weekday")
        assert {each.label: each.value for each in answer.figures} == pytest.approx(means)
        assert answer.value == max(means.values())

    def test_an_average_leaves_out_the_unfinished_day(self, week):
        answer = ask(week, intent="average", labels=PEOPLE, per="day")
        assert answer.value == pytest.approx(len(people(week[1], end=local("03-11"))) / 16)
        assert "That rests on 16 watched days. I left out 1 day" in answer.answer

    def test_an_average_never_counts_unwatched_time_as_zero(self, week):
        whole = ask(week, intent="average", labels=PEOPLE, per="week")
        from_january = ask(week, intent="average", labels=PEOPLE, per="week", periods=period("01-05"))
        assert whole.value == from_january.value == len(people(week[1], end=local("03-09"))) / 2
        assert [each.watched for each in from_january.figures] == ["none"] * 7 + ["all"] * 3

    def test_a_night_belongs_to_the_day_on_which_it_starts(self, week):
        nights = period("03-02", "03-04")
        answer = ask(week, intent="count", labels=PEOPLE, per="day", periods=nights, hours=["18:00", "06:00"])
        assert [each.count for each in answer.figures] == [
            len(people(week[1], local(f"03-0{day} 18:00"), local(f"03-0{day + 1} 06:00"))) for day in (2, 3)
        ]

    def test_a_chart_marks_what_was_not_watched(self, week):
        hours = period("03-07 01:00", "03-07 03:00")
        question = Question(intent="count", periods=hours)
        figures = week[0].ask(question, options=AskOptions(wants_chart=True)).figures
        assert [each.watched for each in figures] == ["all", "part"]

    def test_a_part_week_is_compared_with_the_same_part_of_a_whole_one(self, week):
        last_week = Filter(labels=PEOPLE, periods=period("03-02", "03-09"))
        answer = ask(
            week, intent="compare", labels=PEOPLE, periods=period("03-09", "03-16"), versus=last_week
        )
        ours, theirs = people(week[1], local("03-09")), people(week[1], local("03-02"), local("03-04 15:30"))
        assert answer.headline == (
            f"{len(ours) - len(theirs)} more: {len(ours)} people this week, "
            f"against {len(theirs)} people by the same time last week."
        )
        whole = people(week[1], local("03-02"), local("03-09"))
        assert [each.count for each in answer.figures] == [len(ours), len(whole)]

    @pytest.mark.parametrize(
        "other", [("02-09", "02-16"), ("02-19", "02-26")], ids=["unwatched", "half watched"]
    )
    def test_unwatched_time_gives_no_verdict(self, week, other):
        answer = ask(
            week, intent="compare", periods=period("03-02", "03-09"), versus=Filter(periods=period(*other))
        )
        assert answer.headline.startswith("I cannot compare")
        assert answer.figures[1].watched != "all"

    def test_a_camera_that_was_down_is_left_out_of_both_sides(self, week):
        first, second = (period(f"{day} 00:00", f"{day} 03:00") for day in ("03-07", "03-06"))
        answer = ask(week, intent="compare", periods=first, versus=Filter(periods=second))
        ours, theirs = (
            len(
                {
                    t.event_id
                    for t in week[1]
                    if each[0].start <= t.start < each[0].end and t.camera != "back-yard"
                }
            )
            for each in (first, second)
        )
        assert f": {ours} events on Sat 7 Mar from 00:00 to 03:00, against {theirs} events" in answer.headline
        assert "I left out back-yard" in answer.answer

    def test_in_against_out(self, week):
        crossing = {"labels": PEOPLE, "lines": ["entrance"]}
        answer = ask(
            week, intent="compare", direction="in", **crossing, versus=Filter(direction="out", **crossing)
        )
        ways = Counter(each.direction for each in week[1])
        assert [each.count for each in answer.figures] == [ways["in"], ways["out"]]
        assert answer.gaps == []  # Only the shop has that line.

    def test_usual_is_the_same_hours_of_earlier_weeks_across_a_clock_change(self, week):
        answer = ask(week, intent="compare", labels=PEOPLE, versus="usual")
        counts = [
            len(people(week[1], local(day), local(f"{day} 15:30"))) for day in ("02-25", "03-04", "03-11")
        ]
        assert [each.count for each in answer.figures] == counts
        assert (answer.count, answer.value) == (counts[2], fmean(counts[:2]))

    def test_a_trend_uses_only_whole_periods(self, week):
        answer = ask(week, intent="compare", labels=PEOPLE, versus="trend", per="week")
        old, new = (
            len(people(week[1], local(a), local(b))) for a, b in pairwise(("02-23", "03-02", "03-09"))
        )
        assert answer.headline.startswith(
            f"About steady: {new} people per week in the latest whole week, against {old} "
        )
        assert ask(week, intent="compare", versus="trend", per="month").headline.startswith(
            "I cannot see a trend"
        )

    @pytest.mark.parametrize(
        ("pick", "measure"), [(None, sum), ("most", max), ("least", min), ("mean", fmean)]
    )
    def test_how_long(self, week, pick, measure):
        answer = ask(week, intent="how_long", labels=PEOPLE, pick=pick)
        assert answer.seconds == pytest.approx(measure(lengths(people(week[1]))))

    def test_how_long_for_each_day(self, week):
        answer = ask(week, intent="how_long", labels=PEOPLE, per="day", periods=period("03-09", "03-11"))
        days = pairwise(map(local, ("03-09", "03-10", "03-11")))
        assert [each.seconds for each in answer.figures] == [
            sum(lengths(people(week[1], *day))) for day in days
        ]

    def test_the_first_of_each_day(self, week):
        answer = ask(week, intent="first", labels=PEOPLE, per="day", periods=period("03-09"))
        assert answer.event_ids == [
            people(week[1], local(day))[0].event_id for day in ("03-09", "03-10", "03-11")
        ]

    def test_a_no_says_how_close_anything_came(self, week):
        shop = {"intent": "whether", "labels": PEOPLE, "cameras": ["shop"]}
        longest = int(max(lengths(each for each in week[1] if each.camera == "shop")))
        assert ask(week, **shop, min_count=3).headline == "No: at most 2 people at once at shop."
        assert (
            ask(week, **shop, dwell_s=300).headline
            == f"No: the longest stay at shop was 1 min {longest - 60} s."
        )

    def test_the_most_at_once(self, week):
        pairs = [key for key, n in Counter(each.event_id for each in people(week[1])).items() if n == 2]
        answer = ask(week, intent="count", labels=PEOPLE, measure="at_once")
        assert (answer.count, answer.event_ids) == (2, pairs)
        assert ask(week, intent="count", labels=PEOPLE, min_count=2).count == len(pairs)

    def test_an_outage_is_never_empty(self, week):
        day = (local("03-07"), local("03-08"))
        dogs = [t for t in week[1] if t.label == "dog" and day[0] <= t.start < day[1]]
        busy = sorted([(each.start, each.end) for each in dogs] + [(OUTAGE.start, OUTAGE.end)])
        empty, reached = [], day[0]
        for start, end in [*busy, (day[1], day[1])]:
            empty += [(start - reached).total_seconds()] * (start > reached)
            reached = max(reached, end)
        fields = {
            "intent": "absent",
            "labels": ["dog"],
            "cameras": ["back-yard"],
            "periods": period("03-07", "03-08"),
        }
        assert ((answer := ask(week, **fields)).count, answer.seconds) == (len(empty), sum(empty))
        assert ask(week, **fields, pick="most").seconds == max(empty)
        assert ask(week, **fields, dwell_s=3 * 3600).count == sum(each >= 3 * 3600 for each in empty)

    def test_days_and_cameras_without(self, week):
        rare = {
            "intent": "absent",
            "labels": ["bicycle"],
            "hours": ["09:00", "12:00"],
            "periods": period("02-20", "03-11"),
        }
        days = {clock(t).date() for t in week[1] if t.label == "bicycle" and 9 <= clock(t).hour < 12} - {
            TODAY
        }
        answer = ask(week, **rare, per="day")
        assert answer.count == 16 - len(days) > 0
        assert "I cannot say for 3 days" in answer.answer
        assert ask(week, intent="absent", labels=["cat"], per="camera").count == 3
