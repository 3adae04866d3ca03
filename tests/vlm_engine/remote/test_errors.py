"""Servers that are busy, slow or broken, or that echo the API key."""

import logging
import socket
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from PIL import Image

from tests.support.mock_openai import (
    CUT,
    DONE,
    DRIP,
    ELSEWHERE,
    KEY,
    STALL,
    Answer,
    cut_off_network,
    event,
    fails,
    mock_server,
    piece,
    says,
    whole,
)
from vlm_engine import ModelError
from vlm_engine.remote import Endpoint, RemoteEngine, RequestLimits, Unavailable

HALF = piece(content="Hel")


@pytest.mark.parametrize("headers", [{"Retry-After": "7"}, {"retry-after-ms": "7000", "Retry-After": "9"}])
def test_a_429_is_retried_after_the_pause_that_it_asks_for(server, engine, pauses, headers):
    server.script = [fails(429, headers=headers), says("Hello.")]
    assert (engine.generate("hi").text, pauses) == ("Hello.", [7])


def test_a_long_wait_given_as_a_date_is_passed_on_and_not_slept(server, engine, pauses):
    later = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    server.script = [fails(429, headers={"Retry-After": later})]
    with pytest.raises(Unavailable) as caught:
        engine.generate("hi")
    assert 3000 < caught.value.wait_s <= 3600
    assert (len(server.bodies), pauses) == (1, [])


@pytest.mark.parametrize(
    ("answer", "cause", "num_requests"),
    [
        (fails(429, "slow down", {"Retry-After": "soon"}), "429: slow down", 3),
        (fails(429, "pay up", code="insufficient_quota"), "pay up", 1),
        (fails(503, "Loading model"), "Loading model", 3),
        (whole(b"<html>Bad gateway</html>", 502), "answered 502$", 3),
        (whole({"error": "model not found"}, 404), "404: model not found", 1),
        (fails(400, "the context is\ntoo small"), "context is too small", 1),
        (fails(500, "image input is not supported"), "image input", 1),
        (Answer([HALF, CUT]), "cut short", 3),
        (Answer([HALF, b'data: {"choi']), "cut short", 3),
        (Answer([HALF, event({"error": {"message": "out of memory"}})]), "out of memory", 3),
        (Answer([b"data: \xff\x00 what\n\n"]), "not a chat completion", 1),
        (Answer([event({"choices": [{"delta": {"content": 7}}]})]), "not a chat completion", 1),
        (Answer([b"data: " + b"[" * 10**5 + b"\n\n"]), "not a chat completion", 1),
        (whole(b"<html>Welcome</html>"), "not a chat completion", 1),
        (whole({"status": "ok"}), "not a chat completion", 1),
        (Answer([DONE]), "empty", 1),
        (Answer([piece(refusal="I cannot help")]), "declined", 1),
    ],
)
def test_each_failure_is_named_and_retried_only_if_it_is_temporary(
    server, engine, answer, cause, num_requests
):
    server.script = [answer]
    with pytest.raises(ModelError, match=cause):
        engine.generate("hi")
    assert len(server.bodies) == num_requests


def test_nothing_of_a_cut_answer_is_left_in_its_retry(server, engine):
    server.script = [Answer([HALF, CUT]), says("Hello.")]
    assert engine.generate("hi").text == "Hello."


def test_an_answer_that_had_finished_survives_a_cut_connection(server, engine):
    server.script = [Answer([HALF, piece("stop"), CUT])]
    assert (engine.generate("hi").text, len(server.bodies)) == ("Hel", 1)


@pytest.mark.parametrize(
    ("parts", "limits", "cause"),
    [
        ([STALL], RequestLimits(first_token_s=0.2), "written nothing"),
        ([DRIP], RequestLimits(first_token_s=0.2), "written nothing"),
        ([HALF, STALL], RequestLimits(stall_s=0.2), "stalled"),
        ([HALF, DRIP], RequestLimits(stall_s=0.2), "stalled"),
        ([HALF, DRIP], RequestLimits(total_s=0.2), "not finished"),
        ([b"data: " + b"x" * 5000, STALL], RequestLimits(reply_bytes=1000), "longer than 1,000 bytes"),
    ],
)
def test_each_limit_ends_a_request_that_would_never_end(server, pauses, parts, limits, cause):
    server.script = [Answer(parts)]
    with pytest.raises(ModelError, match=cause):
        RemoteEngine(Endpoint(server.url, "tiny"), limits).generate("hi")
    assert pauses == []


def test_a_server_that_never_sends_headers_and_one_that_has_gone(pauses):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = Endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}", "tiny")
        with pytest.raises(Unavailable, match="written nothing"):
            RemoteEngine(endpoint, RequestLimits(first_token_s=0.2)).generate("hi")
        silent.shutdown(socket.SHUT_RDWR) if sys.platform == "linux" else silent.close()
        with pytest.raises(Unavailable, match="cannot be reached"):
            RemoteEngine(endpoint).generate("hi")
    assert len(pauses) == 2 and pauses[0] < pauses[1]


def test_neither_a_redirect_nor_a_proxy_takes_the_key_elsewhere(server, engine, monkeypatch):
    with mock_server() as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        server.script = [whole(b"{}", 307, {"Location": f"{other.url}/chat/completions"})]
        with pytest.raises(ModelError, match="redirects are not followed"):
            engine.generate("hi")
    assert (server.keys, other.keys) == ([f"Bearer {KEY}"], [])


@pytest.mark.parametrize(
    "answer",
    [
        fails(401, f"Incorrect API key provided: {KEY[:16]}***"),
        fails(400, f"{'x' * 268} {KEY}"),
        fails(503, f"bad {KEY}", {"X-Echo": KEY}),
        Answer([event({"error": KEY})]),
        whole(KEY.encode()),
        says(KEY[:9], KEY[9:]),
    ],
)
def test_a_key_that_the_server_repeats_is_never_shown(server, engine, caplog, answer):
    caplog.set_level(logging.DEBUG)
    server.script, shown = [answer], [repr(vars(engine))]
    for ask in (lambda: engine.generate("hi"), lambda: engine.choose(["Is it?"])):
        try:
            shown.append(repr(ask()))
        except ModelError as error:
            shown += traceback.format_exception(error)
    assert KEY[:12] not in "".join(shown) + caplog.text


@pytest.mark.parametrize(
    ("url", "model", "is_here"),
    [
        ("http://localhost:11434", "m", True),
        ("http://[::1]:8080/v1/", "m", True),
        ("http://127.0.0.1:11434", "qwen3-vl:235b-cloud", False),
        ("http://127.0.0.1.invalid/v1", "m", False),
        ("http://localhost.invalid/v1", "m", False),
        ("http://192.0.2.7:8080", "m", False),
    ],
)
def test_only_loopback_is_this_machine(url, model, is_here):
    assert Endpoint(url, model).may_see_pictures == is_here


@pytest.mark.parametrize(
    "url",
    [
        "",
        "ftp://a",
        "a:80",
        "http://",
        "http://a:99999",
        "http://[1]",
        f"http://u:{KEY}@a",
        f"http://a?k={KEY}",
    ],
)
def test_a_bad_address_is_refused_and_not_quoted(url):
    with pytest.raises(ModelError, match="address") as caught:
        Endpoint(url, "m")
    assert KEY not in str(caught.value)


def test_images_leave_the_machine_only_if_allowed(monkeypatch):
    sent, images = cut_off_network(monkeypatch), [Image.new("RGB", (8, 8))]
    text_only = RemoteEngine(Endpoint(ELSEWHERE, "m"))
    for ask in (lambda: text_only.generate("hi", images), lambda: text_only.choose(["Is it?"], images)):
        with pytest.raises(ModelError, match="not been allowed to see pictures"):
            ask()
    assert sent == []
    with pytest.raises(Unavailable):
        RemoteEngine(Endpoint(ELSEWHERE, "m", sends_pictures=True)).generate("hi", images)
    assert b"data:image/jpeg;base64," in sent[0].content


def test_it_runs_without_mlx(server):
    code = (
        "import sys; from vlm_engine.remote import *;"
        f"RemoteEngine(Endpoint({server.url!r}, 'm')).generate('hi'); sys.exit('mlx' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
