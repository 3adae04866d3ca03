"""The dashboard's routes, over HTTP."""

import re

import pytest

from camera.labels import Label
from web.wording import count_labels, length


def test_an_empty_store_says_what_to_do(client):
    assert "gatepost analyze" in client.get("/").text
    assert "Nothing found" in client.get("/search?q=cat").text
    assert client.get("/search?q=+").headers["location"] == "/"


def test_events_are_grouped_by_the_sites_days(client, events):
    shown = re.findall(r"Today|Yesterday|red coat|green coat|blue coat", client.get("/").text)
    assert shown == ["Today", "blue coat", "green coat", "Yesterday", "red coat"]


def test_pages_follow_on_with_no_gap_or_repeat(client, events, monkeypatch):
    monkeypatch.setattr("web.app.PAGE_SIZE", 2)
    first = client.get("/").text
    second = client.get(re.search(r'href="([^"]+)" rel="next"', first)[1]).text
    assert [re.findall(r"(\w+) coat", page) for page in (first, second)] == [["blue", "green"], ["red"]]
    assert 'rel="next"' not in second


def test_media_is_served_by_id_and_in_ranges(client, agent, events):
    event = events[0]
    assert client.get(f"/events/{event.id}/snapshot").content == agent.snapshot_path(event.id).read_bytes()
    part = client.get(f"/events/{event.id}/clip", headers={"Range": "bytes=10-19"})
    assert (part.status_code, part.content) == (206, agent.clip_path(event.id).read_bytes()[10:20])
    agent.clip_path(event.id).unlink()
    assert client.get(f"/events/{event.id}/clip").status_code == 404


@pytest.mark.parametrize(
    ("address", "status"),
    [
        ("/events/9/clip", 404),
        ("/events/porch.mp4/clip", 400),
        (f"/events/{2**70}/snapshot", 400),
        ("/static/%2e%2e/app.py", 404),
        ("/?before=soon", 400),
        (f"/search?q={'x' * 2001}", 400),
        ("/openapi.json", 404),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_address_gets_a_page_with_a_way_back(client, address, status):
    response = client.get(address)
    assert (response.status_code, "All events" in response.text) == (status, True)
    assert "default-src 'none'" in response.headers["content-security-policy"]


def test_a_crash_shows_no_internals(client, agent, monkeypatch):
    monkeypatch.setattr(agent, "events", lambda **_: 1 / 0)
    response = client.get("/")
    assert (response.status_code, "gatepost doctor" in response.text) == (500, True)
    assert "ZeroDivision" not in response.text


def test_only_this_machines_names_are_answered(client):
    def status(host):
        return client.get("/health", headers={"Host": host}).status_code

    assert {status(host) for host in ("localhost:9000", "127.0.0.1", "[::1]:80")} == {200}
    assert {status(host) for host in ("site.example", "localhost.example", "127.0.0.1.example", "[")} == {400}


def test_short_forms():
    assert count_labels([Label.DOG, Label.PERSON, Label.PERSON]) == ["2 people", "dog"]
    assert [length(s) for s in (0.2, 59.7, 3725)] == ["1 s", "1 min 0 s", "1 h 2 min"]
