"""Commands in separate processes that share one data folder."""

import io
import json
import os
import signal
import socket
import ssl
import stat
import time
from typing import get_type_hints

import httpx2
import psutil
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from gatepost.instance import find_server, listen
from gatepost.rpc import messages
from gatepost.rpc.handlers import handle, request_types
from gatepost.rpc.server import create_rpc_app
from gatepost.server.http import serving_http
from tests.gatepost.fakes import write_video
from tests.gatepost.server.waiting import until
from vlm_engine import ExpertUse, Status


@pytest.fixture
def serve(spawn):
    def serve(*options):
        process = spawn("serve", "--port", 0, "--json", *options)
        process.startup = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
        process.url = process.startup["url"]
        return process

    return serve


@pytest.fixture
def long_video(tmp_path):
    """While the file "slow" exists, a spawned process needs many minutes to analyse this."""
    (tmp_path / "slow").touch()
    return write_video(tmp_path / "long.mp4", "green", seconds=120)


def engine_of(server):
    return next(child for child in psutil.Process(server.pid).children() if "engine" in child.cmdline())


def wait_for_line(process, words):
    assert any(words in line for line in process.stderr), f"it ended without saying {words!r}"


def test_an_engine_status_keeps_its_expert_ratios_as_json():
    status = Status("m", "cpu", 0, experts=ExpertUse(tokens=2, hits=3, misses=1, read_bytes=10))
    sent = messages.ModelStatuses(models=[status]).model_dump_json()
    experts = json.loads(sent)["models"][0]["experts"]
    assert (experts["hit_rate"], experts["bytes_per_token"]) == (0.75, 5)
    assert messages.ModelStatuses.model_validate_json(sent).models == [status]
    schema = messages.ModelStatuses.model_json_schema(mode="serialization")
    assert set(schema["$defs"]["ExpertUse"]["properties"]) == set(experts)


def test_every_request_has_a_handler_and_the_right_result_type():
    kinds = {kind for name, kind in vars(messages).items() if name.endswith("Request")} - {
        messages.RpcRequest
    }
    assert kinds == set(request_types().values())
    for kind in kinds:
        assert issubclass(kind, messages.RpcRequest[get_type_hints(handle.dispatch(kind))["return"]])


def test_a_command_and_a_serve_of_different_versions_refuse_each_other(run, data):
    """The last release named a request's images differently, so it would have answered without them."""
    old = FastAPI()
    old.post("/{name}")(lambda name: pytest.fail(f"it ran {name}"))
    data.mkdir(exist_ok=True)
    with listen(data) as sock, serving_http(old, sock):
        done = run("generate", "hi")
    assert (done.status, "another version. Restart it" in done.err) == (1, True)
    new = TestClient(create_rpc_app(None, None, None, None))
    assert new.post("/GenerateRequest", json={"prompt": "hi", "max_tokens": 8}).status_code == 404


@pytest.mark.slow
def test_ending_a_command_cancels_its_answer_in_the_engine(serve, spawn, tmp_path):
    serve()
    command, writing = spawn("generate", "go on"), tmp_path / "slow.writing"
    until(writing.exists)
    command.kill()
    until(lambda: not writing.exists())


@pytest.mark.slow
def test_serve_stops_although_a_command_waits_for_a_stopped_engine(serve, spawn, tmp_path):
    server = serve()
    command = spawn("generate", "go on")
    until((tmp_path / "slow.writing").exists)
    (engine := engine_of(server)).suspend()
    try:
        server.terminate()
        assert (server.wait(timeout=30), command.wait(timeout=30)) == (0, 1)
        assert not engine.is_running()
    finally:
        if engine.is_running():
            engine.kill()


def test_commands_use_a_running_serve(run, serve, video, data, tmp_path, monkeypatch):
    server = serve()
    monkeypatch.setattr("gatepost.models.ModelRegistry", None)  # Work in this process would now fail.
    monkeypatch.chdir(tmp_path)
    done = run("analyze", "absent.mp4", video.rename("50%25 \u2028.mp4"), "--camera", "porch", "--json")
    assert (done.status, len(done.errors), len(done.json["events"])) == (2, 1, 2)
    assert run("search", "blue", "--json").json["results"][0]["event_id"] == done.json["events"][1]["id"]
    assert run("ask", "how many people came?", "--json").json["count"] == 2
    reply = run("generate", "one\u2028two", "--json").json
    assert (reply["text"], reply["tokens"]) == ("one\u2028two", [engine_of(server).pid])
    assert run("choose", "Is it?", "Was it?").out == "Is it? no (75%)\nWas it? no (75%)\n"
    assert engine_of(server).nice() > psutil.Process(server.pid).nice()
    assert run("ask", "x" * 2001).status == 2

    assert stat.S_IMODE((data / "serve.sock").stat().st_mode) == 0o600
    assert httpx2.get(f"{server.url}/health", trust_env=False).json() == {"status": "ok"}
    second = run("serve", "--port", 0)
    assert (second.status, "already running" in second.err) == (2, True)
    server.terminate()
    assert (server.communicate(timeout=30), server.returncode) == (("", ""), 0)
    assert not os.path.lexists(data / "serve.sock")


@pytest.mark.slow
def test_serve_drops_an_analysis_whose_client_has_gone(run, serve, spawn, long_video, tmp_path):
    serve()
    client = spawn("analyze", long_video)
    wait_for_line(client, "watching")
    client.send_signal(signal.SIGINT)
    assert client.wait(timeout=30) == 130
    assert "Traceback" not in client.stderr.read()
    # Analyses take turns, so this one is answered only if the first was dropped.
    following = spawn("analyze", tmp_path / "absent.mp4")
    assert following.wait(timeout=30) == 2


@pytest.mark.slow
def test_sigterm_during_an_analysis_tells_the_client(serve, spawn, long_video):
    server = serve()
    client = spawn("analyze", long_video)
    wait_for_line(client, "watching")
    server.terminate()
    assert (server.wait(timeout=30), client.wait(timeout=30)) == (0, 1)
    assert "Run the command again" in client.stderr.read()


@pytest.mark.slow
def test_a_second_analyze_waits_for_the_first(spawn, long_video, video, tmp_path):
    first = spawn("analyze", long_video)
    wait_for_line(first, "watching")
    second = spawn("analyze", video, "--json")
    wait_for_line(second, "Waiting")
    first.send_signal(signal.SIGINT)
    assert first.wait(timeout=30) == 130
    assert "Traceback" not in first.stderr.read()
    (tmp_path / "slow").unlink()
    assert len(json.loads(second.communicate(timeout=30)[0])["events"]) == 2


@pytest.mark.slow
def test_a_long_path_and_a_stale_socket_do_no_harm(run, serve, tmp_path, monkeypatch):
    data = tmp_path / ("long " * 30).strip()
    monkeypatch.setenv("GATEPOST_DATA", str(data))
    killed = serve()
    stale = find_server(data)
    killed.kill()
    killed.wait()
    assert run("generate", "hi", "--json").json["tokens"] == [os.getpid()]
    server = serve()
    assert run("generate", "hi", "--json").json["tokens"] == [engine_of(server).pid]
    server.terminate()
    server.wait(timeout=30)
    assert not stale.parent.exists()


@pytest.mark.slow
def test_serve_finishes_what_an_interrupted_run_left(run, serve, video, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("tests.gatepost.fakes.ColourEmbedder.prepare", interrupt)
    assert run("analyze", video).status == 130

    def described():
        return [event["described_by"] for event in run("events", "--json").json["events"]]

    assert set(described()) == {"tracks"}
    serve()
    deadline = time.monotonic() + 30
    while set(described()) != {"model"}:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_port_in_use_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("serve", "--port", taken.getsockname()[1])
    assert (done.status, done.err.count("\n"), "--port" in done.err) == (2, 1, True)


@pytest.mark.parametrize(
    "options", [("--host", ""), ("--host", "localhost.example"), ("--name", "a b"), ("--tls-key", "key.pem")]
)
def test_a_bad_listening_option_is_named(run, options):
    done = run("serve", "--port", 0, *options)
    assert (done.status, done.err.count("\n"), options[0] in done.err) == (2, 1, True)


@pytest.mark.slow
def test_the_setup_link_makes_the_admin_over_tls_and_is_not_printed_again(serve, data):
    server = serve("--tls")
    page, _, code = server.startup["setup_url"].partition("#")
    assert (page, server.url.startswith("https://127.0.0.1:")) == (f"{server.url}/setup", True)
    admin = {"name": "Ada", "password": "correct horse"}
    with httpx2.Client(verify=ssl.create_default_context(cafile=data / "tls.pem"), trust_env=False) as client:
        replies = [
            client.post(f"{server.url}/api/setup", json=admin | {"code": c}) for c in ("x", code, code)
        ]
    assert [reply.status_code for reply in replies] == [403, 200, 403]
    server.terminate()
    assert code not in server.communicate(timeout=30)[1]
    again = serve("--tls").startup
    assert (again["setup_url"], again["fingerprint"]) == (None, server.startup["fingerprint"])


@pytest.mark.slow
def test_users_and_tokens_change_at_once_in_a_running_serve(run, serve, monkeypatch):
    def with_password(password, *command):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(password.encode())))
        return run("user", *command).status

    with httpx2.Client(base_url=serve().url, trust_env=False) as client:
        made = run("token", "create", "script", "--json").json
        bearer = {"Authorization": f"Bearer {made['token']}"}
        assert client.get("/api/me", headers=bearer).json()["name"] == "script"
        assert [run("token", "revoke", made["id"]).status for _ in range(2)] == [0, 2]
        assert client.get("/api/me", headers=bearer).status_code == 401

        assert [with_password("correct horse", "add", name) for name in ("Ada", "Bob", "bob")] == [0, 0, 2]
        for password, end in (
            ("correct horse", lambda: with_password("battery staple", "reset", "bob")),
            ("battery staple", lambda: run("user", "remove", "bob").status),
        ):
            client.post("/api/login", json={"name": "Bob", "password": password})
            assert (client.get("/api/me").status_code, end()) == (200, 0)
            assert client.get("/api/me").status_code == 401
