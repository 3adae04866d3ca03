import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from vlm_engine import hub
from vlm_engine.errors import ModelError

COMMIT = "a" * 40
NEEDED = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": bytes(range(256)) * 40}
FILES = NEEDED | {"pytorch_model.bin": b"twin", "onnx/model.onnx": b"twin", "onnx/config.json": b"twin"}
FETCH = """
import sys
from vlm_engine import hub, ModelError
try:
    print(hub.is_cached(sys.argv[1]), hub.fetch(sys.argv[1]))
except ModelError as error:
    print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    """Serves one model, acme/tiny. The server's `faults` say how each download of a file goes wrong."""

    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.path.split("?")[0]
        name = path.removeprefix(f"/acme/tiny/resolve/{COMMIT}/")
        if name in FILES:
            self.send_file(name)
        elif path.startswith("/api/models/acme/tiny/tree/"):
            tree = [
                {"type": "file", "path": n, "size": len(data), "oid": "0" * 40} for n, data in FILES.items()
            ]
            self.send(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/acme/tiny"):
            self.send(200, json.dumps({"id": "acme/tiny", "sha": COMMIT}).encode())
        else:
            self.send(404, b"")

    do_HEAD = do_GET

    def send_file(self, name):
        faults = self.server.faults.get(name) if self.command == "GET" else None
        fault = faults.pop(0) if faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        if isinstance(fault, int):
            self.send(fault, b"")
        else:
            self.send(
                206 if start else 200,
                FILES[name][start:],
                hashlib.sha1(FILES[name]).hexdigest(),
                fault == "half",
            )

    def send(self, status, body, etag="", half=False):
        self.send_response(status)
        for header, value in {
            "Content-Length": len(body),
            "ETag": f'"{etag}"',
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if half else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.faults = [], {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    """Fetches in a new process, because the hub's client reads its settings once."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "no_proxy": "127.0.0.1",
    }

    def run(name="acme/tiny"):
        command = [sys.executable, "-c", FETCH, name]
        return subprocess.run(command, env=settings, capture_output=True, text=True, check=True, timeout=60)

    return run


def outcome(result):
    was_cached, folder = result.stdout.strip().split(" ", 1)
    return was_cached == "True", {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_only_what_is_needed_is_downloaded_and_only_once(server, fetch):
    first = fetch()
    assert outcome(first) == (False, NEEDED)
    assert "Downloading acme/tiny" in first.stderr
    server.requests.clear()
    second = fetch()
    assert outcome(second) == (True, NEEDED)
    assert (server.requests, second.stderr) == ([], "")


def test_a_busy_hub_and_a_dropped_connection_are_ridden_out(server, fetch):
    server.faults = {"model.safetensors": [429, "half"]}
    assert outcome(fetch()) == (False, NEEDED)
    assert server.faults == {"model.safetensors": []}


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_half_a_download_is_not_taken_for_a_whole_one(server, fetch, name):
    server.faults = {name: [500]}
    assert "HTTP 500" in fetch().stdout
    assert outcome(fetch()) == (False, NEEDED)


def test_an_unknown_name_or_no_network_is_one_line(server, fetch):
    (line,) = fetch("acme/other").stdout.splitlines()
    assert "acme/other" in line
    assert "no such model" in line
    server.shutdown()
    server.server_close()
    (line,) = fetch().stdout.splitlines()
    assert "cannot be reached" in line


def test_a_folder_must_hold_a_whole_model(tmp_path):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    (tmp_path / "model.safetensors.index.json").write_text(index)
    for name, complaint in [
        ("config.json",) * 2,
        ("1.safetensors", "safetensors weights"),
        ("2.safetensors",) * 2,
    ]:
        assert not hub.is_cached(str(tmp_path))
        with pytest.raises(ModelError, match=f"has no {complaint}"):
            hub.fetch(str(tmp_path))
        (tmp_path / name).touch()
    assert hub.fetch(str(tmp_path)) == tmp_path.resolve()
    with pytest.raises(ModelError, match="does not exist"):
        hub.fetch(str(tmp_path / "absent"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEPOST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_many_callers_build_once(cache):
    builds = []
    together = threading.Barrier(6)

    def build(folder):
        builds.append(folder)
        (folder / "result").write_bytes(bytes(1_000_000))

    def ask(_):
        together.wait()
        return (hub.build_once("thing", build) / "result").stat().st_size

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(ask, range(6))) == {1_000_000}
    assert len(builds) == 1
    assert builds[0].is_relative_to(cache)


def test_a_new_key_replaces_the_old_build(cache):
    for key in ("old", "new"):
        hub.build_once("thing", lambda folder, key=key: (folder / f"{key}.built").touch(), key)
    assert [path.name for path in cache.rglob("*.built")] == ["new.built"]


def test_a_killed_build_is_done_again(cache):
    killed = (
        "import os, vlm_engine.hub as h; h.build_once('thing', lambda f: ((f / 'half').touch(), os._exit(9)))"
    )
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == 9
    folder = hub.build_once("thing", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]
    assert not list(cache.rglob("half"))


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.touch()
    with pytest.raises(ModelError, match=f"Cannot build thing in {cache}"):
        hub.build_once("thing", lambda folder: None)
