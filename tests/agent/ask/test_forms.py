"""Questions as forms, over a few events that each test places itself."""

from datetime import time, timedelta

import pytest

from agent.ask.gaps import summarise_gaps
from agent.ask.usual_time import circular_quartiles
from agent.db.alert_tables import AlertRow
from agent.db.cameras import add_span, ensure_camera
from agent.db.events import EventContents, put_contents
from agent.db.modes import record_mode
from agent.db.tables import EventRow, SpanState
from agent.errors import BadInput
from agent.query.filter import Filter
from agent.query.question import Intent, Question
from agent.status import CoverageGap
from agent.times import Span
from camera.types import Box, Label, TrackedObject, TrackPoint
from tests.agent.ask.week import CHICAGO, NOW, local, period
from tests.agent.fakes import FakeSite

pytestmark = pytest.mark.only_on("sqlite")  # test_figures.py makes the same queries on both.

PEOPLE = ["person"]


@pytest.fixture
def site(tmp_path):
    site = FakeSite(tmp_path / "data", CHICAGO)
    site.now = NOW
    return site


def store(agent, *starts, seconds=13, watched=("03-01", "03-11 15:30")):
    """Stores one person at each time, on a camera named Door."""
    path = tuple(TrackPoint(at_s, Box(0.1, 0.1, 0.3, 0.6)) for at_s in (0, seconds))
    track = TrackedObject(Label.PERSON, 0.9, 0, seconds, path, ())
    with agent._database.write() as session:
        camera = ensure_camera(session, "Door").id
        add_span(session, camera, SpanState.WATCHED, Span(*map(local, watched)))
        for start in map(local, starts):
            end = start + timedelta(seconds=seconds)
            event = EventRow(
                camera_id=camera, start_at=start, end_at=end, description="A.", described_by="tracks"
            )
            put_contents(session, event, EventContents(start, (track,), ()))


def test_the_answer_comes_first_then_the_events_then_one_line_on_gaps(agent):
    store(agent, "03-10 15:10", watched=("03-10 01:00", "03-10 23:00"))
    answer = agent.ask(Question(intent="whether", labels=PEOPLE, periods=period("03-10", "03-11")))
    assert answer.answer.splitlines() == [
        "Yes, one person, yesterday at 15:10.",
        "Events: #1.",
        "Searched Door from Tue 10 Mar 2026 00:00 to Wed 11 Mar 2026 00:00 CDT.",
        "Not watched: Door, for 2 h in all.",
    ]
    assert (len(answer.gaps), len(answer.gap_details), answer.reading.source) == (2, 1, "form")


def test_a_no(agent):
    store(agent, "03-10 15:10")
    answer = agent.ask(Question(intent="whether", labels=PEOPLE, cameras=["door"], periods=period("03-11")))
    assert (answer.headline, answer.gap_summary) == ("No, nobody at Door today.", "")
    vehicles = Question(intent="whether", labels=["car", "truck", "bus", "motorcycle"])
    assert agent.ask(vehicles).headline == "No, no vehicles."


def test_the_window_never_runs_past_now(agent):
    store(agent, "03-09 10:00", "03-10 15:10")
    answer = agent.ask(Question(intent="count"), now=local("03-10"))
    assert (answer.window.end, answer.event_ids) == (local("03-10"), [1])


def test_a_usual_time_near_midnight(agent):
    store(agent, "03-02 23:50", "03-04 00:10", "03-04 23:56", "03-06 00:04", "03-07 00:00")
    for pick in (None, "first", "last"):
        answer = agent.ask(Question(intent="typical_time", labels=PEOPLE, pick=pick))
        assert (answer.time_of_day, answer.count) == (time(0), 5)


def test_a_usual_first_and_last_time_say_how_many_days_they_rest_on(agent):
    days = {"03-02": "09:00", "03-03": "09:10", "03-04": "11:00"}
    store(agent, *(f"{day} {at}" for day, first in days.items() for at in (first, "17:00")), "03-11 07:00")
    first, last = (agent.ask(Question(intent="typical_time", pick=pick)) for pick in ("first", "last"))
    assert (first.time_of_day, last.time_of_day, last.event_ids) == (time(9, 10), time(17), [2, 4, 6])
    assert "That rests on 3 days. I left out 1 unfinished" in last.answer
    one_day = agent.ask(Question(intent="typical_time", pick="first", periods=period("03-02", "03-03")))
    assert "rests on only 1 day" in one_day.headline
    assert agent.ask(Question(intent="typical_time")).headline.startswith("There is no usual time")


def test_quartiles_go_round_the_clock():
    assert circular_quartiles([86_000, 400]) == (86_200, 86_400, 86_600)


def test_an_average_of_partly_watched_days_says_so(agent):
    store(agent, "03-09 14:00", "03-09 14:01", watched=("03-09 14:00", "03-09 14:05"))
    answer = agent.ask(Question(intent="average", labels=PEOPLE, periods=period("03-01")))
    assert (answer.value, "No day was watched in full" in answer.answer) == (2, True)
    assert agent.ask(Question(intent="absent", labels=PEOPLE, per="day", periods=period("03-01"))).count == 0


def test_a_rise_and_a_fall(agent):
    store(agent, *(f"03-{day:02} 10:{n:02}" for day in range(1, 12) for n in range(20 if day > 5 else 2)))
    assert agent.ask(Question(intent="compare", versus="trend")).headline.startswith(
        "Going up: 20 events per day"
    )
    sixth = Question(intent="compare", versus="usual", periods=period("03-06", "03-07"))
    assert agent.ask(sixth).headline == "More than usual: 20 events on Fri 6 Mar, where 2 is usual."
    assert "cannot say what is usual" in agent.ask(sixth.changed(periods=period("03-02", "03-03"))).headline


def test_a_stay_that_is_stored_as_several_events_is_one_stay(agent):
    store(agent, "03-10 10:50", "03-10 10:55", "03-10 11:00", seconds=300)
    stay = Question(intent="how_long", labels=PEOPLE)
    assert agent.ask(stay.changed(pick="most")).seconds == agent.ask(stay).seconds == 900
    assert (
        agent.ask(stay.changed(intent="whether", dwell_s=1200)).headline == "No: the longest stay was 15 min."
    )
    assert agent.ask(stay.changed(intent="count", dwell_s=600)).count == 1
    count = stay.changed(intent="count", periods=period("03-10 10:00", "03-10 13:00"))
    assert agent.ask(count).headline == "One person, yesterday at 10:50."
    assert [each.count for each in agent.ask(count.changed(per="hour")).figures] == [1, 0, 0]
    assert agent.ask(count.changed(periods=period("03-10 10:57", "03-10 13:00"))).count == 1
    assert agent.ask(count.changed(measure="events")).count == 3


def test_an_hour_is_not_empty_while_someone_stays(agent):
    store(agent, "03-10 10:50", seconds=5400)
    hours = period("03-10 09:00", "03-10 14:00")
    answer = agent.ask(Question(intent="absent", labels=PEOPLE, per="hour", periods=hours))
    assert answer.headline.endswith(": 09:00 to 10:00 and 13:00 to 14:00.")
    assert [each.count for each in answer.figures] == [0, 1, 1, 1, 0]


def test_someone_who_stays_counts_in_the_most_at_once_of_each_hour(agent):
    store(agent, "03-10 10:50", seconds=5400)
    hours = period("03-10 09:00", "03-10 14:00")
    answer = agent.ask(Question(intent="count", labels=PEOPLE, measure="at_once", per="hour", periods=hours))
    assert [each.count for each in answer.figures] == [0, 1, 1, 1, 0]


def test_while_i_was_away_is_the_latest_time_unless_one_is_given(agent):
    store(agent, "03-09 10:00", "03-09 18:00", "03-10 10:00")
    away = Question(mode="away")
    assert "no record that the mode was away" in agent.ask(away).answer
    with agent._database.write() as session:
        for day in ("03-09", "03-10"):
            record_mode(session, "away", local(f"{day} 09:00"))
            record_mode(session, "home", local(f"{day} 17:00"))
    answer = agent.ask(away)
    assert (answer.event_ids, answer.window.start) == ([3], local("03-10 09:00"))
    assert agent.ask(away.changed(periods=period("03-09"))).event_ids == [1, 3]
    assert "no record that the mode was away then" in agent.ask(away.changed(periods=period("03-11"))).answer


def test_only_alerts(agent):
    store(agent, "03-09 10:00", "03-09 18:00")
    with agent._database.write() as session:
        session.add(
            AlertRow(kind="visit", event_id=2, start_at=local("03-09 18:00"), title="A", severity="info")
        )
    assert agent.ask(Question(alerts_only=True)).event_ids == [2]


def test_a_clock_that_said_1971_does_not_make_a_figure_for_every_hour_since(agent):
    store(agent, "03-09 10:00")
    answer = agent.ask(Question(intent="count", per="day", periods=[{"start": "1971-01-01T00:00Z"}]))
    assert (len(answer.figures), sum(each.count for each in answer.figures)) == (11, 1)


@pytest.mark.parametrize(
    ("topic", "words"),
    [
        ("cameras", "no live camera"),
        ("outages", "There was no outage"),
        ("storage", "is free, and Gatepost uses"),
        ("status", "All is well."),
        ("mode", "The mode is home."),
        ("rules", "Rule 1: "),
    ],
)
def test_questions_about_gatepost_itself(agent, topic, words):
    store(agent, "03-09 10:00")
    answer = agent.ask(Question(intent="health", topic=topic))
    assert (words in answer.answer, answer.intent) == (True, "health"), answer.answer


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"intent": "average", "condition": "Is there a van?"}, 'an average for "Is there a van?"'),
        ({"intent": "count", "per": "day", "condition": "Is there a van?"}, "for each day"),
        ({"intent": "compare", "versus": Filter(condition="Is there a van?")}, "a comparison for"),
        ({"intent": "compare"}, "what to compare"),
        ({"intent": "compare", "versus": "trend", "per": "camera"}, "not by camera"),
        ({"intent": "now", "dwell_s": 60}, "at least 1 min"),
        ({"intent": "health", "topic": "storage", "labels": PEOPLE}, "person"),
        ({"intent": "similar"}, "which event"),
        ({"plates": ["AB12"]}, "number plates"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(site, agent, fields, named):
    store(agent, "03-09 10:00")
    answer = agent.ask(Question(**fields))
    assert (named in answer.answer, answer.reading.status, answer.count) == (True, "unsupported", None)
    assert not site.models.calls


@pytest.mark.parametrize("intent", Intent)
def test_no_option_is_silently_ignored(agent, intent):
    store(agent, "03-09 10:00", "03-09 10:30", "03-10 18:00")
    plain = Question(intent=intent, labels=() if intent == "health" else PEOPLE)
    if intent == "compare":
        plain = plain.changed(versus="usual", periods=period("03-09", "03-10"))
    before = agent.ask(plain)
    options = {
        "per": "camera",
        "pick": "least",
        "measure": "at_once",
        "limit": 2,
        "min_total": 9,
        "topic": "mode",
    }
    for name, value in options.items():
        after = agent.ask(plain.changed(**{name: value}))
        assert any(name in part.fields for part in after.parts)
        assert after.answer != before.answer or before.window is None, name


def test_a_form_with_an_unknown_camera_is_an_error(agent):
    with pytest.raises(BadInput, match="no camera is named Attic"):
        agent.ask(Question(cameras=["Attic"]))


def test_someone_who_cannot_be_recognised_is_never_counted(agent):
    store(agent, "03-09 10:00")
    for intent in ("whether", "count", "average", "how_long"):
        answer = agent.ask(Question(intent=intent, names=["mum"]))
        assert (answer.count, answer.value, answer.seconds, answer.reading.status) == (
            None,
            None,
            None,
            "unsupported",
        )
        assert ([each.status for each in answer.evidence], "cannot tell who" in answer.headline) == (
            ["possible"],
            True,
        )
    assert "cannot tell who" in agent.ask(Question(names=["mum"], periods=period("03-11"))).headline


def test_cameras_that_were_down_together_missed_that_time_once():
    down = Span(local("03-10 10:00"), local("03-10 11:00"))
    gaps = [CoverageGap(name, down, "down") for name in ("Door", "Yard")]
    assert summarise_gaps(gaps, 86_400, 2) == "Gatepost not running: Door and Yard, for 1 h."
