"""Sending messages: order, retries, and falling back to text when an image fails."""

from datetime import timedelta

import pytest

from agent.notifications.channels import NO_IMAGE_NOTE, SendResult, send_with_fallback
from agent.notifications.dispatcher import MAX_ATTEMPTS_WITH_IMAGES, describe_next_message
from agent.notifications.outbox import MAX_ATTEMPTS
from agent.query.rule import Severity
from tests.agent.fakes import CAPTION
from tests.agent.live import at, sql
from tests.support.webhook_server import SECRET, WebhookServer

ANYONE = "tell me if anyone comes"
LATE = MAX_ATTEMPTS_WITH_IMAGES + 1


@pytest.fixture
def alerted(rig):
    rig.add_rule(ANYONE)
    rig.add_event(0)
    return rig


@pytest.mark.parametrize(
    ("status", "num_tries"),
    [(400, 1), (413, 1), (429, LATE), (502, LATE)],
)
def test_the_text_is_sent_alone_at_once_if_rejected_and_later_on_other_errors(alerted, status, num_tries):
    alerted.receiver.picture_status = status
    counts = [len(alerted.advance(300)) for _ in range(num_tries + 1)]
    assert counts == [0] * (num_tries - 1) + [1, 1]
    [message] = alerted.receiver.messages
    assert message.body.endswith(NO_IMAGE_NOTE) and not message.pictures


@pytest.mark.slow
def test_a_slow_image_upload_is_not_repeated(alerted):
    alerted.receiver.picture_s = 4.5  # Longer than Apprise's default timeout.
    assert alerted.advance() == alerted.advance(300) == ["Porch: person"]
    assert alerted.agent.destinations.all()[0].pending == 0


def test_a_service_without_images_is_not_retried_as_text(monkeypatch):
    errors = iter(["error=400.", None])
    monkeypatch.setattr("agent.notifications.channels.send", lambda *_: next(errors))
    outcome = send_with_fallback("gotify://127.0.0.1/token", "Porch", "A person", Severity.INFO, [b"jpeg"])
    assert outcome == SendResult(is_sent=False, error="error=400.")


@pytest.mark.parametrize("takes_s", [0, 3])
def test_the_model_s_description_is_sent_only_if_it_is_ready_in_time(rig, site, monkeypatch, takes_s):
    generate = site.models.generate

    def slowly(*given):
        site.now += timedelta(seconds=takes_s)
        return generate(*given)

    monkeypatch.setattr(site.models, "generate", slowly)
    rig.add_rule(ANYONE)
    rig.add_event(0)
    describe_next_message(rig.agent._ctx, site.models)
    rig.advance(0)
    [message] = rig.receiver.messages
    assert message.body.startswith(CAPTION) is (takes_s == 0)


@pytest.mark.only_on("sqlite")
def test_a_message_that_cannot_be_marked_as_sent_is_not_sent_again(rig, site, monkeypatch):
    monkeypatch.setattr("agent.notifications.dispatcher.STOP_WAIT_S", 0)
    rig.add_rule(ANYONE)
    rig.add_event(0)
    sql(site, "CREATE TRIGGER full BEFORE UPDATE ON messages BEGIN SELECT RAISE(ABORT, 'disk is full'); END")
    assert rig.advance() == rig.advance() == ["Porch: person"]


def test_messages_keep_their_order_after_an_outage(rig):
    rig.add_rule("tell me if anything moves")
    rig.receiver.is_down = True
    rig.add_event(0, "cat")
    assert not any(rig.advance(200) for _ in range(12))
    rig.receiver.is_down = False
    rig.add_event(2400, "dog")
    assert rig.advance() == ["Porch: cat", "Porch: dog"]


def test_routing_quiet_hours_and_snooze(rig, agent, site):
    rig.add_rule("tell me about dogs")
    rig.add_rule("urgently tell me about people")
    with WebhookServer() as pager:
        agent.destinations.add(pager.url, Severity.CRITICAL)
        choices = [{}, {"quiet_hours": ["07:00", "09:00"]}, {"snoozed_until": at(3000)}]
        for n, changes in enumerate(choices):
            agent.alerts.update_preferences(**changes)
            rig.add_event(400 * n, "dog")
            rig.add_event(400 * n + 200)
            rig.advance()
        assert rig.advance() == ["Porch: dog", "Porch: person", "Porch: person"]
        assert (pager.titles, len(rig.alerts)) == (["Porch: person"] * 2, 6)


def test_a_receiver_that_is_down_for_a_minute_gets_it_once(rig, agent, caplog):
    rig.add_rule(ANYONE)
    rig.receiver.is_down = True
    rig.add_event(0)
    assert not any(rig.advance(2) for _ in range(30))
    [status] = agent.destinations.all()
    assert (status.pending, "503" in status.last_error, rig.receiver.refusals) == (1, True, 6)
    rig.receiver.is_down = False
    assert rig.advance(15) == rig.advance(9999) == ["Porch: person"]
    assert agent.destinations.all()[0].last_error is None and rig.receiver.messages[0].pictures
    assert SECRET not in caplog.text + status.model_dump_json()


@pytest.mark.slow
def test_retries_are_bounded_and_the_failure_shows(rig, agent):
    rig.add_rule(ANYONE)
    rig.receiver.is_down = True
    rig.add_event(0)
    for _ in range(MAX_ATTEMPTS + 3):
        rig.advance(10_000)
    [status] = agent.destinations.all()
    assert (status.pending, status.failed) == (0, 1)
    assert rig.receiver.refusals == 2 * MAX_ATTEMPTS - MAX_ATTEMPTS_WITH_IMAGES  # Late ones go again as text.
