"""When schedules run, and what each job does."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, time, timedelta

import pytest

from agent.ask.visual import LiveVision
from agent.db.cameras import add_span
from agent.db.tables import SpanState
from agent.language.rule import Schedule
from agent.schedules.digest import agrees_with_counts
from agent.times import Span
from camera.types import Label
from tests.agent.alerts.conftest import Watch
from tests.agent.ask.week import CHICAGO, OUTAGE, seed
from tests.agent.fakes import START, jpeg
from tests.agent.live import DAY_S, FAST_INTERVALS, NO_MIN_FREE, at, sql, wait_until
from tests.agent.retention.rounds import age
from tests.camera.scenes import ColourDetector

DAILY, WEEKLY, REVIEW, RETENTION, BACKUP = range(1, 6)


@pytest.mark.parametrize("first", ["2026-03-06", "2026-10-30"])
@pytest.mark.parametrize("clock", [time(1, 30), time(2, 30), time(8)])
def test_a_clock_change_neither_skips_nor_doubles_a_run(first, clock):
    moment, days = datetime.fromisoformat(first).replace(tzinfo=CHICAGO).astimezone(UTC), []
    for _ in range(5):
        moment = Schedule(job="backup", at=clock).next_after(moment, CHICAGO)
        days.append(moment.astimezone(CHICAGO).date())
        assert moment.astimezone(CHICAGO).time() in (clock, time(3))
    assert days == [days[0] + timedelta(days=n) for n in range(5)]


def test_runs_missed_while_the_machine_was_off_happen_once(site, agent):
    def runs():
        return [len(each.runs) for each in agent.schedules.all(9)]

    site.now = datetime.now(UTC) - timedelta(days=20)
    for key in range(1, 6):
        agent.schedules.change(key, enabled=key != WEEKLY)
    site.now = datetime.now(UTC)
    with agent.live(lambda: NO_MIN_FREE, FAST_INTERVALS):
        wait_until(lambda: runs() == [1, 0, 1, 1, 1])
    for key in range(1, 6):
        agent.schedules.run_if_due(key)
    assert runs() == [1, 0, 1, 1, 1]
    assert not any(run.failed for each in agent.schedules.all() for run in each.runs)


def test_a_digest_s_figures_are_the_store_s_against_the_usual_with_the_gaps(site):
    site, seen = seed(site.data, site.url)
    site.now = OUTAGE.end + timedelta(hours=5, minutes=25)

    def people(days_ago):
        return sum(
            each.label == "person" and 0 < (site.now - each.start) / timedelta(days=1) - days_ago <= 1
            for each in seen
        )

    site.models.tool_calls = [json.dumps({"sentence": f"The cameras saw {people(0) + 1} people."})]
    with site.open() as agent:
        text = agent.schedules.run_now(DAILY).summary
        assert f"{people(0)} people (usually {round(sum(map(people, range(1, 8))) / 7)})" in text
        assert "Camera offline: back-yard from Sat 7 Mar 2026 02:00 to 02:35" in text
        assert "The cameras saw" not in text
        site.models.tool_calls = [json.dumps({"sentence": f"The cameras saw {people(0)} people."})]
        assert "The cameras saw" in agent.schedules.run_now(DAILY).summary


def test_a_quiet_night_is_reported_and_an_unwatched_one_is_not_called_quiet(watch, agent):
    watch.run(0, 60)
    agent.schedules.run_now(DAILY)
    watch.rule("tell me about people")
    watch.see(100, frames=["red"])
    agent.schedules.run_now(DAILY)
    watch.site.now = at(3 * DAY_S)
    agent.schedules.run_now(DAILY)
    watch.wait()
    quiet, busy, blind = (each for each in watch.receiver.messages if each.title == "Daily digest")
    assert "quiet in what was watched" in quiet.body
    assert ("1 alert:\nMon 08:01 Porch: person" in busy.body, busy.pictures) == (True, [jpeg("red")])
    assert "I cannot say" in blind.body


@pytest.mark.parametrize(
    ("sentence", "is_true"),
    [
        ("It was busier than usual, with 9 people and two cars.", True),
        ("The cameras saw 2 people.", False),
        ("It was quiet.", False),
        ("A dog visited.", False),
        ("Bob came by.", False),
        ("There were 9 suspicious people.", False),
        ("It was a busy day <b>", False),
        ("", False),
    ],
)
def test_a_narrative_must_check_out(sentence, is_true):
    assert agrees_with_counts(sentence, {Label.PERSON: 9, Label.CAR: 2}, {Label.PERSON: 2.0}) is is_true


@pytest.fixture
def looking(site, receiver):
    """Runs a standing check every two minutes, on pictures of these colours. Returns when it told what."""
    showing = {}
    site.eyes, site.now = LiveVision(lambda: ColourDetector({}), showing.get), START
    with site.open() as agent:
        watch = Watch(site, agent, receiver)

        def run(text, *colours):
            key, told = watch.rule(text), {}
            for n, colour in enumerate(colours, 1):
                showing["Porch"] = colour and jpeg(colour)
                watch.run(120 * n - 4, 120 * n)
                agent.schedules.run_if_due(key)
                told |= {n: titles[-1]} if len(titles := watch.wait(0)) > len(told) else {}
            return told

        yield run


def test_a_standing_check_alerts_on_a_change_of_state(looking):
    told = looking("every 2 minutes: is the porch red?", "red", "red", "blue", "blue", None, "red")
    assert told == {
        1: "Porch: Is the porch red? Yes",
        3: "Porch: Is the porch red? No",
        6: "Porch: Is the porch red? Yes",
    }


def test_a_state_must_last_as_long_as_was_asked(looking):
    told = looking(
        "tell me if the porch is red for more than 4 minutes", "red", "red", "blue", *["red"] * 4, "blue"
    )
    assert told == {6: "Porch: Is the porch red? Yes, for 4 min", 8: "Porch: Is the porch red? No"}


def test_a_check_that_cannot_see_says_so(looking):
    assert looking("tell me if the porch is red", *[None] * 7) == {5: "Porch: Is the porch red? Cannot tell"}


def test_the_review_settles_doubts_renews_jobs_and_flags_the_unusual(watch, agent, site):
    watch.rule("tell me if someone is wearing red")
    watch.see(-3 * DAY_S, "dog")
    watch.see(-2 * DAY_S)
    for start_s, label, colour in (
        (0, "person", "red"),
        (100, "person", "blue"),
        (200, "dog", "grey"),
        (300, "car", "grey"),
    ):
        watch.see(start_s, label, frames=[colour] * 3, crop=colour)
    watch.wait(60)
    with agent._database.write() as session:
        add_span(session, 1, SpanState.WATCHED, Span(at(-9 * DAY_S), at(0)))
    sql(site, "UPDATE jobs SET state = 'failed' WHERE event_id = 1")
    sent = len(watch.wait())
    for _ in range(2):
        agent.schedules.run_now(REVIEW)
    assert [(each.certainty, each.title) for each in watch.alerts[1:]] == [
        ("confirmed", "Porch: a person wearing red"),
        ("doubted", "Porch: a person wearing red"),
        ("tracked", "Porch: car at an unusual hour"),
    ]
    assert (agent.backlog().failed, len(watch.wait())) == (0, sent)


def test_the_backup_opens_and_a_failure_keeps_the_last_one(watch, agent, site, monkeypatch):
    watch.see(0)
    assert not agent.schedules.run_now(BACKUP).failed
    monkeypatch.setattr("agent.schedules.jobs.SPARE_BYTES", 10**18)
    assert "no room" in agent.schedules.run_now(BACKUP).summary
    with closing(sqlite3.connect(site.data / "backup" / "gatepost.db")) as copy:
        assert copy.execute("SELECT count(*) FROM events").fetchone() == (1,)
    assert [run.failed for run in agent.schedules.all(9)[BACKUP - 1].runs] == [True, False]


def test_retention_keeps_an_alert_that_has_its_event_or_quiets_others(watch, agent, site):
    watch.rule("tell me about people")
    for start_s in (0, 200, 400):
        watch.see(start_s)
    agent.alerts.mark([2], "wrong")
    sql(site, "UPDATE alerts SET event_id = NULL WHERE id > 1")
    watch.wait()
    watch.run_retention()
    watch.run_retention(31 * DAY_S)
    agent.schedules.run_now(RETENTION)
    assert len(watch.alerts) == 3, "the clock alone ages nothing"
    sql(site, "UPDATE events SET is_protected = true")
    age(watch)
    agent.schedules.run_now(RETENTION)
    assert ([each.id for each in watch.alerts], sql(site, "SELECT count(*) FROM messages")) == (
        [1, 2],
        [(0,)],
    )
