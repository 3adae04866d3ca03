"""The fence itself, tried on a socket and files that these tests make."""

import socket
from concurrent.futures import ThreadPoolExecutor

import av
import pytest

from tests.web.fuzzing.fence import Trespass, fenced


def test_only_its_own_server_is_looked_up_or_reached(tmp_path, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.socket() as client,
        fenced(monkeypatch, own.getsockname(), tmp_path) as fence,
    ):
        socket.create_connection(own.getsockname()).close()
        host, port = other.getsockname()
        for deed in (
            lambda: socket.getaddrinfo(host, port),
            lambda: client.connect((host, port)),
            lambda: av.open(f"http://{host}:{port}/", timeout=1),
        ):
            with pytest.raises(Trespass):
                deed()
    assert [deed for deed, _ in fence.trespasses] == ["socket.getaddrinfo", "socket.connect", "av.open"]


def test_the_servers_threads_keep_to_their_folder(tmp_path, monkeypatch):
    (own := tmp_path / "own").mkdir()
    (beside := own / ".." / "beside").write_text("kept")
    with fenced(monkeypatch, None, own), ThreadPoolExecutor(1) as thread:
        thread.submit((own / "a").write_text, "").result()
        for deed in (beside.read_text, beside.unlink, lambda: beside.write_text(""), lambda: av.open(beside)):
            with pytest.raises(Trespass):
                thread.submit(deed).result()
    assert beside.read_text() == "kept"
