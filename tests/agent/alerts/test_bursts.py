"""A burst of alerts is a few messages and a summary, and nothing holds a stored message back for ever."""

from datetime import timedelta

import pytest

from agent.language.rule import Severity
from agent.notifications.channels import NO_IMAGE_NOTE
from agent.notifications.outbox import Notification, enqueue
from tests.agent.live import sql

on_sqlite = pytest.mark.only_on("sqlite")


@pytest.fixture
def alert(agent):
    def alert(title, severity=Severity.WARNING, **more):
        with agent._ctx.database.write() as session:
            assert enqueue(agent._ctx, session, Notification(title, "body", severity, **more))

    return alert


def test_a_hundred_alerts_are_five_messages_and_a_summary_but_a_critical_one_goes(watch, agent, alert):
    for number in range(100):
        alert("Yard: person" if number == 70 else "Porch: cat")
        if number % 10 == 0:
            watch.wait(1)
    alert("Porch: fall", Severity.CRITICAL)
    alert("Daily digest", Severity.INFO, is_digest=True)
    at_once = [*["Porch: cat"] * 5, "Porch: fall", "Daily digest"]
    assert (watch.wait(1), agent.destinations.all()[0].pending) == (at_once, 95)
    assert watch.wait(55) == watch.wait(600) == [*at_once, "95 more alerts"]
    assert "Porch: cat (94)\nYard: person (1)" in watch.receiver.messages[-1].body
    alert("Porch: dog")
    assert watch.wait(0)[-1] == "Porch: dog"


@on_sqlite
def test_a_flood_that_goes_on_is_one_message_a_minute(watch, alert):
    for _ in range(60):
        alert("Porch: cat")
        watch.wait(5)
    assert watch.receiver.titles == [*["Porch: cat"] * 5, *["12 more alerts"] * 4]


@on_sqlite
def test_what_piled_up_for_a_destination_that_was_down_is_summarised(watch, alert):
    watch.receiver.is_down = True
    for number in range(12):
        alert(f"Porch: {number}")
        watch.wait(120)
    watch.receiver.is_down = False
    assert watch.wait(300) == [*(f"Porch: {number}" for number in range(5)), "7 more alerts"]


@on_sqlite
def test_one_alert_past_the_first_few_goes_whole(watch, alert):
    for number in range(6):
        alert(f"Porch: {number}")
    assert (len(watch.wait(1)), watch.wait(60)[-1]) == (5, "Porch: 5")


def test_a_message_made_while_the_clock_was_a_year_ahead_is_sent(watch, site, alert):
    site.now += timedelta(days=365)
    alert("Porch: person")
    site.now -= timedelta(days=365)
    assert watch.wait(0) == ["Porch: person"]


@on_sqlite
def test_a_full_database_holds_back_none_of_the_messages_that_it_has(watch, site, alert, monkeypatch):
    monkeypatch.setattr("agent.notifications.dispatcher.STOP_WAIT_S", 0)
    alert("first"), alert("second")
    sql(site, "CREATE TRIGGER full BEFORE UPDATE ON messages BEGIN SELECT RAISE(ABORT, 'disk is full'); END")
    assert watch.wait() == watch.wait() == ["first", "second"]


@on_sqlite
def test_with_no_room_for_a_temporary_picture_the_text_goes(watch, alert, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/full")
    alert("Porch: person", image=b"jpeg")
    assert watch.wait(0) == ["Porch: person"] and NO_IMAGE_NOTE in watch.receiver.messages[0].body
