"""Rules, alerts, destinations and schedules from the command line, with and without `serve`."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.waiting import wait_until
from tests.support.webhook_server import SECRET, WebhookServer


@pytest.fixture
def receiver():
    with WebhookServer() as running:
        yield running


def test_a_rule_is_shown_tried_saved_and_raises_history_for_review(run, video, receiver):
    text = "tell me if anyone comes"
    refused = run("rule", "add", text)
    assert (refused.status, "What: person" in refused.out, "--yes" in refused.err) == (2, True, True)
    refused = run("rule", "add", f"{text} except the cleaner", "--yes")
    assert (refused.status, "the cleaner" in refused.err) == (2, True)
    added = run("rule", "add", text, "--yes", "--cooldown", "2s", "--severity", "info", "--json").json
    assert (added["id"], added["rule"]["cooldown_s"], added["rule"]["severity"]) == (4, 2, "info")
    run("notify", "add", receiver.url)
    run("analyze", video, "--start", "2026-03-02T08:00", "--no-describe")
    assert run("rule", "try", "anyone in red", "--json").json["event_ids"] == [2, 1]
    assert "porch: person (new, history)" in run("alert", "list").out
    assert [each["state"] for each in run("alert", "ack", 1, 2, "--json").json["alerts"]] == [
        "acknowledged"
    ] * 2
    assert run("alert", "list", "--state", "new", "--json").json == {"alerts": []}
    assert [each["enabled"] for each in run("rule", "off", 1, "--json").json["rules"]] == [
        False,
        True,
        True,
        True,
    ]
    assert len(run("rule", "remove", 4, "--json").json["rules"]) == 3
    assert run("notify", "list", "--json").json["destinations"][0]["pending"] == 0


def test_a_destination_is_tested_and_its_secret_is_never_shown(run, receiver, monkeypatch):
    monkeypatch.setenv("GATEPOST_LOG", "debug")
    shown = [run("notify", "add", receiver.url, "--json"), run("notify", "test")]
    receiver.is_down = True
    shown += [
        run("notify", "test", 1),
        run("notify", "mqtt", f"mqtt://me:{SECRET}@127.0.0.1:9"),
        run("notify", "list"),
    ]
    assert ([each.status for each in shown], receiver.titles) == ([0, 0, 1, 0, 0], ["Gatepost test"])
    assert not any(SECRET in each.out + each.err for each in shown)


def test_preferences_and_schedules_are_kept(run):
    for command in (("mode", "away"), ("notify", "quiet", "22-7:30"), ("notify", "snooze", "2h")):
        assert run(*command).status == 0
    kept = run("notify", "list", "--json").json
    assert (kept["mode"], kept["quiet_hours"]) == ("away", ["22:00:00", "07:30:00"])
    assert "snoozed until" in run("doctor").out
    [changed] = run("schedule", "set", 1, "--at", "7:15", "--days", "sat,sun", "--json").json["schedules"]
    assert (changed["next_run"][11:16], changed["schedule"]["weekdays"]) == ("07:15", [5, 6])
    assert "Copied" in run("schedule", "run", 5).out
    assert len(run("schedule", "history", 5, "--json").json["runs"]) == 1
    assert len(run("schedule", "remove", 2, "--json").json["schedules"]) == 4


@pytest.mark.slow
def test_a_pending_message_is_delivered_after_kill_9(run, spawn, video, receiver):
    run("analyze", video, "--no-describe")
    receiver.is_down = True
    first = spawn("serve", "--port", 0, "--json")
    json.loads(first.stdout.readline())
    assert run("notify", "add", receiver.url).status == run("schedule", "run", 1).status == 0
    wait_until(lambda: run("notify", "list", "--json").json["destinations"][0]["last_error"])
    assert any(
        each["name"] == "alerts" and each["status"] == "fault"
        for each in run("doctor", "--json").json["checks"]
    )
    first.kill()
    first.wait()
    receiver.is_down = False
    json.loads(spawn("serve", "--port", 0, "--json").stdout.readline())
    wait_until(lambda: receiver.titles == ["Daily digest"])


@pytest.mark.slow
def test_a_refused_image_fails_notify_test_but_is_only_a_note_in_doctor(run, spawn, video, receiver):
    run("analyze", video, "--no-describe", "--start", (datetime.now(UTC) - timedelta(minutes=5)).isoformat())
    receiver.picture_status = 413
    run("notify", "add", receiver.url)
    tested = run("notify", "test")
    assert (tested.status, "not the picture" in tested.out) == (1, True)
    json.loads(spawn("serve", "--port", 0, "--json").stdout.readline())
    assert run("schedule", "run", 1).status == 0
    wait_until(lambda: run("notify", "list", "--json").json["destinations"][0]["last_error"])
    [check] = [each for each in run("doctor", "--json").json["checks"] if each["name"] == "alerts"]
    assert (check["status"], "not the picture" in check["detail"]) == ("note", True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("rule", "add", "x" * 2001, "--yes"), "2,000"),
        (("rule", "add", "any dog", "--yes", "--cooldown", "soon"), "--cooldown"),
        (("rule", "add", "send me a digest every day", "--yes", "--cooldown", "5m"), "has no cooldown"),
        (("rule", "remove", 99), "no rule 99"),
        (("rule", "try", "send me a digest every day"), "is a schedule"),
        (("alert", "ack", 99), "no alert 99"),
        (("alert", "neighbours", "a", "b"), "camera named a"),
        (("notify", "add", "nonsense://secret"), "not an Apprise address"),
        (("notify", "test"), "no destination yet"),
        (("notify", "quiet", "late"), "time of day"),
        (("notify", "mqtt", "http://host"), "mqtt://"),
        (("schedule", "set", 1, "--every", "5m"), "periodic check"),
        (("schedule", "run", 99), "no schedule 99"),
        (("mode", "holiday"), "holiday"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, cause):
    done = run(*arguments)
    assert (done.status, len(done.errors), cause in done.errors[0]) == (2, 1, True)
