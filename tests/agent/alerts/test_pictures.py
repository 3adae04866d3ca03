"""When a message gives up its picture, and when it must not."""

import pytest

from agent.language.rule import Severity
from agent.notifications.channels import NO_IMAGE_NOTE, SendResult, send_with_fallback
from agent.notifications.dispatcher import MAX_ATTEMPTS_WITH_IMAGES

LATE = MAX_ATTEMPTS_WITH_IMAGES + 1


@pytest.fixture
def alerted(watch):
    watch.rule("tell me if anyone comes")
    watch.see(0)
    return watch


@pytest.mark.parametrize(
    ("status", "num_tries"),
    [(400, 1), (413, 1), (429, LATE), (502, LATE)],
)
def test_the_text_goes_alone_at_once_on_a_refusal_and_late_on_any_other_fault(alerted, status, num_tries):
    alerted.receiver.picture_status = status
    counts = [len(alerted.wait(300)) for _ in range(num_tries + 1)]
    assert counts == [0] * (num_tries - 1) + [1, 1]
    [message] = alerted.receiver.messages
    assert message.body.endswith(NO_IMAGE_NOTE) and not message.pictures


def test_a_receiver_that_is_slow_over_a_picture_gets_it_once(alerted):
    alerted.receiver.picture_s = 4.5  # Past Apprise's own patience.
    assert alerted.wait() == alerted.wait(300) == ["Porch: person"]
    assert alerted.agent.destinations.all()[0].pending == 0


def test_a_service_without_pictures_does_not_have_them_blamed(monkeypatch):
    errors = iter(["error=400.", None])
    monkeypatch.setattr("agent.notifications.channels.send", lambda *_: next(errors))
    outcome = send_with_fallback("gotify://127.0.0.1/token", "Porch", "A person", Severity.INFO, [b"jpeg"])
    assert outcome == SendResult(is_sent=False, error="error=400.")
