"""Keeps generated input inside the test: fakes each network call, and blocks any other."""

import io
import os
import sys
import tempfile
import threading
import zoneinfo
from contextlib import contextmanager
from pathlib import Path

import av
import httpx2

from camera.errors import unreachable_error
from camera.sources.probe import ProbeResult, StreamInfo
from tests.agent.fakes import jpeg
from tests.support.mock_openai import cut_off_network

CAMERA_URL = "rtsp://camera.invalid/main"
PICTURE_HOST = "pictures.invalid:80"

_NETWORK_EVENTS = (
    *("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.getnameinfo"),
    *("socket.gethostbyname", "socket.gethostbyaddr", "subprocess.Popen", "os.system", "os.posix_spawn"),
)
_READS = ("os.listdir", "os.scandir")
_WRITES = ("os.mkdir", "os.remove", "os.rename", "os.utime", "os.chmod", "shutil.rmtree", "sqlite3.connect")
_CODE = (Path(__file__).parents[3], sys.prefix, sys.base_prefix, *zoneinfo.TZPATH)
_active = []


class SandboxViolation(RuntimeError):
    pass


class Sandbox:
    """Blocks network and file access with an audit hook. Files are checked only on the server's threads."""

    def __init__(self, address, folder):
        self.violations = []
        self._address, self._folder, self._tests_thread = address, folder, threading.current_thread()

    def check(self, event, arguments):
        if event in _NETWORK_EVENTS:
            address = arguments[:2] if event == "socket.getaddrinfo" else arguments[-1]
            if address != self._address:
                self.stop(event, address)
        elif event == "open":
            self.check_path(arguments[0], is_write=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event in _READS or event in _WRITES:
            for path in arguments[: 2 if event == "os.rename" else 1]:
                if not (event == "os.remove" and arguments[1] not in (None, -1)):  # A step of `rmtree`.
                    self.check_path(path, is_write=event in _WRITES)

    def check_path(self, path, *, is_write):
        if threading.current_thread() is self._tests_thread or isinstance(path, int):
            return
        real = Path(os.fsdecode(path).removeprefix("file:")).resolve()  # As SQLite and FFmpeg are given it.
        roots = (self._folder, *(() if is_write else _CODE))
        if not any(real.is_relative_to(Path(root).resolve()) for root in roots):
            self.stop("write" if is_write else "read", str(path))

    def stop(self, action, target):
        """Records the violation before raising it, since the product may catch the error."""
        self.violations.append((action, target))
        raise SandboxViolation(action, target)


sys.addaudithook(lambda event, arguments: _active and _active[0].check(event, arguments))


@contextmanager
def sandboxed(monkeypatch, address, folder):
    """Nothing can be looked up or reached but `address`, and nothing but code is read outside `folder`."""
    sandbox, open_media = Sandbox(address, folder), av.open

    def open_own_media(file, *arguments, **options):
        """FFmpeg opens files and connections by itself, where no audit hook sees it."""
        if isinstance(file, str | Path):
            if not (path := str(file).removeprefix("subfile:").removeprefix("file:")).startswith("/"):
                sandbox.stop("av.open", path)
            sandbox.check_path(path, is_write=True)
        return open_media(file, *arguments, **options)

    monkeypatch.setattr(av, "open", open_own_media)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    _active.append(sandbox)
    try:
        yield sandbox
    finally:
        _active.clear()


def fake_network_calls(monkeypatch, folder):
    """`FakeSystem` fakes discovery. A broker's address is only stored, since no MQTT client is started."""

    def try_camera(spellings, pins):
        is_there, findings = spellings[0].url == CAMERA_URL, StreamInfo("h264", 64, 48, 5.0, None)
        return ProbeResult(
            spellings[0], findings if is_there else unreachable_error("it", "the test has no network")
        )

    @contextmanager
    def fetch(*_, **__):
        yield httpx2.Response(200, content=io.BytesIO(jpeg("red")))

    def within_folder(typed):
        return folder / typed.replace("..", "__").lstrip("/")

    monkeypatch.setattr("agent.cameras.service.probe_camera", try_camera)
    monkeypatch.setattr("agent.cameras.service.preview_camera", lambda *_: iter([jpeg("red")]))
    monkeypatch.setattr("camera.sources.url.Path", within_folder)
    monkeypatch.setattr("agent.notifications.channels.send", lambda *_: None)
    monkeypatch.setattr("web.openai.routes.httpx2.stream", fetch)
    cut_off_network(monkeypatch)
