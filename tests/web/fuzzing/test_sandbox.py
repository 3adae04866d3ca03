"""The sandbox itself, tested on a socket and files that these tests make."""

import socket
from concurrent.futures import ThreadPoolExecutor

import av
import pytest

from tests.web.fuzzing.sandbox import SandboxViolation, sandboxed


def test_only_its_own_server_is_looked_up_or_reached(tmp_path, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.socket() as client,
        sandboxed(monkeypatch, own.getsockname(), tmp_path) as sandbox,
    ):
        socket.create_connection(own.getsockname()).close()
        host, port = other.getsockname()
        for action in (
            lambda: socket.getaddrinfo(host, port),
            lambda: client.connect((host, port)),
            lambda: av.open(f"http://{host}:{port}/", timeout=1),
        ):
            with pytest.raises(SandboxViolation):
                action()
    assert [action for action, _ in sandbox.violations] == ["socket.getaddrinfo", "socket.connect", "av.open"]


def test_the_servers_threads_can_use_only_their_own_folder(tmp_path, monkeypatch):
    (own := tmp_path / "own").mkdir()
    (beside := own / ".." / "beside").write_text("kept")
    with sandboxed(monkeypatch, None, own), ThreadPoolExecutor(1) as thread:
        thread.submit((own / "a").write_text, "").result()
        for action in (
            beside.read_text,
            beside.unlink,
            lambda: beside.write_text(""),
            lambda: av.open(beside),
        ):
            with pytest.raises(SandboxViolation):
                thread.submit(action).result()
    assert beside.read_text() == "kept"
