"""A burst of alerts is a few messages and a summary, and a stored message is always sent in the end."""

from datetime import timedelta

import pytest

from agent.notifications.channels import NO_IMAGE_NOTE
from agent.notifications.outbox import Notification, enqueue
from agent.query.rule import Severity
from tests.agent.live import sql

on_sqlite = pytest.mark.only_on("sqlite")


@pytest.fixture
def alert(agent):
    def alert(title, severity=Severity.WARNING, **more):
        with agent._ctx.database.write() as session:
            assert enqueue(agent._ctx, session, Notification(title, "body", severity, **more))

    return alert


def test_a_burst_becomes_five_messages_and_a_summary_but_critical_alerts_are_not_held(rig, agent, alert):
    for number in range(100):
        alert("Yard: person" if number == 70 else "Porch: cat")
        if number % 10 == 0:
            rig.advance(1)
    alert("Porch: fall", Severity.CRITICAL)
    alert("Daily digest", Severity.INFO, is_digest=True)
    at_once = [*["Porch: cat"] * 5, "Porch: fall", "Daily digest"]
    assert (rig.advance(1), agent.destinations.all()[0].pending) == (at_once, 95)
    assert rig.advance(55) == rig.advance(600) == [*at_once, "95 more alerts"]
    assert "Porch: cat (94)\nYard: person (1)" in rig.receiver.messages[-1].body
    alert("Porch: dog")
    assert rig.advance(0)[-1] == "Porch: dog"


@on_sqlite
def test_a_continuing_burst_is_one_message_a_minute(rig, alert):
    for _ in range(60):
        alert("Porch: cat")
        rig.advance(5)
    assert rig.receiver.titles == [*["Porch: cat"] * 5, *["12 more alerts"] * 4]


@on_sqlite
def test_messages_queued_during_an_outage_are_summarised(rig, alert):
    rig.receiver.is_down = True
    for number in range(12):
        alert(f"Porch: {number}")
        rig.advance(120)
    rig.receiver.is_down = False
    assert rig.advance(300) == [*(f"Porch: {number}" for number in range(5)), "7 more alerts"]


@on_sqlite
def test_a_single_held_message_is_sent_unchanged(rig, alert):
    for number in range(6):
        alert(f"Porch: {number}")
    assert (len(rig.advance(1)), rig.advance(60)[-1]) == (5, "Porch: 5")


def test_a_message_made_while_the_clock_was_a_year_ahead_is_sent(rig, site, alert):
    site.now += timedelta(days=365)
    alert("Porch: person")
    site.now -= timedelta(days=365)
    assert rig.advance(0) == ["Porch: person"]


@on_sqlite
def test_stored_messages_are_sent_while_the_database_is_full(rig, site, alert, monkeypatch):
    monkeypatch.setattr("agent.notifications.dispatcher.STOP_WAIT_S", 0)
    alert("first"), alert("second")
    sql(site, "CREATE TRIGGER full BEFORE UPDATE ON messages BEGIN SELECT RAISE(ABORT, 'disk is full'); END")
    assert rig.advance() == rig.advance() == ["first", "second"]


@on_sqlite
def test_the_text_is_sent_if_the_image_cannot_be_written_to_disk(rig, alert, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/full")
    alert("Porch: person", image=b"jpeg")
    assert rig.advance(0) == ["Porch: person"] and NO_IMAGE_NOTE in rig.receiver.messages[0].body
