"""Commands in separate processes that share one data folder."""

import json
import os
import signal
import socket
import stat
import time

import httpx
import psutil
import pytest

from gatepost.control.address import find_listener
from gatepost.errors import CommandError
from gatepost.serving.http import loopback_address
from tests.gatepost.fakes import write_video
from tests.gatepost.serving.waiting import until


@pytest.fixture
def serve(spawn):
    def serve():
        process = spawn("serve", "--port", 0, "--json")
        process.url = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))["url"]
        return process

    return serve


@pytest.fixture
def long_video(tmp_path):
    """While the file "slow" exists, a spawned process needs many minutes to watch this."""
    (tmp_path / "slow").touch()
    return write_video(tmp_path / "long.mp4", "green", seconds=120)


def engine_of(server):
    return next(child for child in psutil.Process(server.pid).children() if "engine" in child.cmdline())


def wait_for_line(process, words):
    assert any(words in line for line in process.stderr), f"it ended without saying {words!r}"


def test_ending_a_command_cancels_its_answer_in_the_engine(serve, spawn, tmp_path):
    serve()
    command, writing = spawn("generate", "go on"), tmp_path / "slow.writing"
    until(writing.exists)
    command.kill()
    until(lambda: not writing.exists())


def test_commands_use_a_running_serve(run, serve, video, data, tmp_path, monkeypatch):
    server = serve()
    monkeypatch.setattr("gatepost.models.Models", None)  # Work in this process would now fail.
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
    assert httpx.get(f"{server.url}/health", trust_env=False).json() == {"status": "ok"}
    second = run("serve", "--port", 0)
    assert (second.status, "already running" in second.err) == (2, True)
    server.terminate()
    assert (server.communicate(timeout=30), server.returncode) == (("", ""), 0)
    assert not os.path.lexists(data / "serve.sock")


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


def test_sigterm_during_an_analysis_tells_the_client(serve, spawn, long_video):
    server = serve()
    client = spawn("analyze", long_video)
    wait_for_line(client, "watching")
    server.terminate()
    assert (server.wait(timeout=30), client.wait(timeout=30)) == (0, 1)
    assert "Run the command again" in client.stderr.read()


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


def test_a_long_path_and_a_stale_socket_do_no_harm(run, serve, tmp_path, monkeypatch):
    data = tmp_path / ("long " * 30).strip()
    monkeypatch.setenv("GATEPOST_DATA", str(data))
    killed = serve()
    stale = find_listener(data)
    killed.kill()
    killed.wait()
    assert run("generate", "hi", "--json").json["tokens"] == [os.getpid()]
    server = serve()
    assert run("generate", "hi", "--json").json["tokens"] == [engine_of(server).pid]
    server.terminate()
    server.wait(timeout=30)
    assert not stale.parent.exists()


def test_serve_finishes_what_an_interrupted_run_left(run, serve, video, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tests.gatepost.fakes.ColourExecutor.embed_pictures", interrupt)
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


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_only_loopback_is_served(host):
    with pytest.raises(CommandError, match="no login"):
        loopback_address(host)


def test_loopback_has_several_names():
    found = [str(loopback_address(host)) for host in ("LOCALHOST", "127.0.0.1", "[::1]")]
    assert found == ["127.0.0.1", "127.0.0.1", "::1"]
