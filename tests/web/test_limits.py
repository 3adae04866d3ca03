"""Requests that are too large, too deep, too many or malformed."""

import json
import re
from contextlib import ExitStack

import pytest

from tests.support.waiting import wait_until
from tests.web.unfinished import headers_sent
from web.middleware import limits
from web.middleware.limits import MAX_CONCURRENT

JSON = {"Content-Type": "application/json"}
RULE = b'{"text": "tell me if a dog comes"}'


@pytest.fixture
def begin(agent, dashboard):
    """Sends the headers of an admin's request, and none of its body."""
    token = agent.tokens.create_api_token("script", "admin").token
    with ExitStack() as stack:
        yield lambda path, length: stack.enter_context(headers_sent(dashboard.url, token, path, length))


@pytest.mark.parametrize(
    ("path", "length", "limit"),
    [
        ("/api/login", 16_001, "16 kB"),
        ("/api/rules", 32 * 10**6 + 1, "32 MB"),
        ("/api/uploads?name=a.mp4", 16 * 10**9 + 1, "16 GB"),
    ],
)
def test_a_large_body_is_refused_before_it_is_sent(begin, path, length, limit):
    answer = begin(path, length).getresponse()
    assert (answer.status, limit in json.load(answer)["error"]) == (413, True)


def test_a_body_of_no_stated_length_is_bounded_too(anonymous):
    assert anonymous.post("/api/login", content=iter([b" " * 9000] * 2), headers=JSON).status_code == 413


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[" * 33 + b"]" * 33, "32 levels"),
        (b"[" * 10**6, "32 levels"),
        (("[" * 33).encode("utf-16"), "UTF-8"),
        (b"{", "not valid JSON"),
        (b'{"text": "' + b"[" * 2001 + b'"}', "2,?000"),
        (b'{"text": "who?", "txet": 1}', "txet"),
        (b'{"text": "who?", "about": 1e999}', "about"),
    ],
    ids=range(7),
)
def test_bad_json_is_named(admin, body, cause):
    answer = admin.post("/api/ask", content=body, headers=JSON)
    assert answer.status_code == 400
    assert re.search(cause, answer.json()["error"])


def test_json_with_too_many_values_is_refused_before_validation(admin):
    assert admin.post("/api/events/delete", json={"ids": [None] * 50_001}).status_code == 413


def test_a_form_is_not_taken_for_json(admin):
    assert admin.post("/api/ask", data={"text": "who?"}).status_code == 415


def test_large_bodies_are_bounded_together_and_small_ones_still_pass(admin, begin):
    def status(size):
        return admin.post("/api/rules/propose", content=RULE.ljust(size), headers=JSON).status_code

    def unstated():
        return admin.post("/api/rules/propose", content=iter([RULE.ljust(10**5)]), headers=JSON)

    first, second = (begin(path, 32 * 10**6) for path in ("/v1/chat/completions", "/api/rules"))
    assert all(b"100 Continue" in each.sock.recv(100) for each in (first, second))
    assert status(10**5) == 429
    assert "64 MB" in unstated().json()["error"]
    assert status(1000) == 200
    first.close()
    wait_until(lambda: status(10**5) == 200)
    assert [status(32 * 10**6) for _ in range(2)] == [200, 200]


@pytest.mark.parametrize("path", ["/api/rules", "/api/uploads?name=a.mp4"])
def test_a_stalled_request_body_times_out(begin, tmp_path, monkeypatch, path):
    monkeypatch.setattr(limits, "READ_TIMEOUT_S", 0.05)
    assert begin(path, 10**6).getresponse().status == 408
    assert list(tmp_path.glob("data/uploads/*")) == []


def test_streams_are_limited_and_closing_one_frees_a_slot(admin, camera, system, monkeypatch):
    monkeypatch.setitem(MAX_CONCURRENT, "live videos", 2)

    def status():
        return stack.enter_context(admin.stream("GET", f"/api/cameras/{camera.key}/video")).status_code

    with ExitStack() as stack:
        assert [status() for _ in range(3)] == [200, 200, 429]
        assert admin.get("/").status_code == 200
    wait_until(lambda: system.num_videos == 0)
    with ExitStack() as stack:
        assert status() == 200


def test_exports_are_bounded(admin, events, monkeypatch):
    monkeypatch.setitem(MAX_CONCURRENT, "exports", 1)
    asked = {"ids": [events[0].id]}
    assert [admin.post("/api/exports", json=asked).status_code for _ in range(2)] == [200, 200]
    monkeypatch.setitem(MAX_CONCURRENT, "exports", 0)
    assert admin.post("/api/exports", json=asked).status_code == 429


def test_a_name_that_is_not_unicode_is_refused_like_any_other(admin):
    body = rb'{"cameras": ["\ud800", "b"]}'
    assert admin.post("/api/preferences/neighbours", content=body, headers=JSON).status_code in (400, 404)


@pytest.mark.parametrize("url", [r"mqtt://\ud800", "mqtt://" + "a" * 2000], ids=["not unicode", "long"])
def test_a_brokers_address_is_checked_like_any_other_text(admin, url):
    assert (
        admin.put("/api/notifications/mqtt", content=f'{{"url": "{url}"}}', headers=JSON).status_code == 400
    )
