"""A model hub on loopback, which can drop, stall and rate-limit requests."""

import hashlib
import json
import re
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

COMMIT = "a" * 40
PAGE = 4


class MockHub(ThreadingHTTPServer):
    """Serves `repos`. `faults[name]` lists how the next requests fail, for a file or for "listing".

    A fault is a status, a status with headers, or one of: "cut" (after a quarter of the file), "drop" (before
    any of it), "stall", "no ranges", "damaged" and "login page".
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.next_page_url = self.url
        """Where a listing's next page is said to be. A mirror may name the hub that it copies."""
        self.redirect_url = None
        """If set, requests for files are redirected there, as to a CDN."""
        self.repos = {}
        self.faults = defaultdict(list)
        self.requests = []
        self.request_headers = []
        self.starts = defaultdict(list)
        """For each file, the byte from which each request asked for it."""
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


@contextmanager
def running_hub(downloads, monkeypatch, chunk_bytes=2**16):
    """Points this process and its children at a new hub, and at an empty cache of downloads.

    This process writes downloads in chunks of `chunk_bytes`, so that a small file can be partly downloaded.
    """
    from huggingface_hub import close_session, constants

    import vlm_engine.hub.download  # noqa: F401 - It sets the chunk size, so it must come first.

    hub = MockHub()
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(downloads), "no_proxy": "127.0.0.1"}
    for name, value in (variables | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}).items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(downloads),
        "HF_HUB_OFFLINE": False,
        "DOWNLOAD_CHUNK_SIZE": chunk_bytes,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    close_session()
    try:
        yield hub
    finally:
        hub.close()
        close_session()


def skip_pauses(monkeypatch):
    """Makes retries immediate. Returns a list that collects Gatepost's pauses, but not huggingface_hub's."""
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    no_sleep = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    for module in ("file_download", "utils._http"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", no_sleep)
    return pauses


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.request_headers.append(dict(self.headers))
        api = re.fullmatch(r"/api/models/(.+)/(revision|tree)/\w+(?:\?from=(\d+))?", self.path)
        file = re.fullmatch(rf"/(.+)/resolve/{COMMIT}/(.+)", self.path)
        files = self.server.repos.get((api or file or ["", ""])[1])
        faults = self.server.faults[file[2] if file else "listing"]
        fault = faults.pop(0) if faults else None
        if files is None:
            self.send(404)
        elif isinstance(fault, int):
            self.send(fault)
        elif isinstance(fault, tuple):
            self.send(fault[0], headers=fault[1])
        elif fault == "login page":
            self.send(200, b"<html>")
        elif file and self.server.redirect_url:
            self.send(302, headers={"Location": self.server.redirect_url + self.path})
        elif file:
            self.send_file(file[2], files[file[2]], fault)
        elif api[2] == "tree":
            self.send_tree(files, int(api[3] or 0))
        else:
            self.send(200, json.dumps({"id": api[1], "sha": COMMIT}).encode())

    def send_tree(self, files, first):
        tree = [
            {"type": "file", "path": name, "size": len(data)}
            | ({"lfs": {"oid": hashlib.sha256(data).hexdigest()}} if name.endswith(".safetensors") else {})
            for name, data in files.items()
        ]
        link = f'<{self.server.next_page_url}{self.path.split("?")[0]}?from={first + PAGE}>; rel="next"'
        more = {"Link": link} if first + PAGE < len(tree) else {}
        self.send(200, json.dumps(tree[first : first + PAGE]).encode(), more)

    def send_file(self, name, data, fault):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts[name].append(start)
        start = 0 if fault == "no ranges" else start
        body = data[start:][::-1] if fault == "damaged" else data[start:]
        sent = {"cut": len(data) // 4, "stall": len(data) // 4, "drop": 0}.get(fault)
        self.send(206 if start else 200, body, sent=sent)
        if fault == "stall":
            self.server.closing.wait()

    def send(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for header, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass
