"""Keeps generated input inside the test: fakes each outward step, and stops whatever gets past those."""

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

_OUTWARD = (
    *("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.getnameinfo"),
    *("socket.gethostbyname", "socket.gethostbyaddr", "subprocess.Popen", "os.system", "os.posix_spawn"),
)
_READS = ("os.listdir", "os.scandir")
_WRITES = ("os.mkdir", "os.remove", "os.rename", "os.utime", "os.chmod", "shutil.rmtree", "sqlite3.connect")
_CODE = (Path(__file__).parents[3], sys.prefix, sys.base_prefix, *zoneinfo.TZPATH)
_standing = []


class Trespass(RuntimeError):
    pass


class Fence:
    """Files are the business only of other threads than the test's own, which are the server's."""

    def __init__(self, address, folder):
        self.trespasses = []
        self._address, self._folder, self._tests_thread = address, folder, threading.current_thread()

    def check(self, event, arguments):
        if event in _OUTWARD:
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

    def stop(self, deed, target):
        """It is noted too, since the product may catch the error."""
        self.trespasses.append((deed, target))
        raise Trespass(deed, target)


sys.addaudithook(lambda event, arguments: _standing and _standing[0].check(event, arguments))


@contextmanager
def fenced(monkeypatch, address, folder):
    """Nothing can be looked up or reached but `address`, and nothing but code is read outside `folder`."""
    fence, open_media = Fence(address, folder), av.open

    def open_own_media(file, *arguments, **options):
        """FFmpeg opens files and connections by itself, where no audit hook sees it."""
        if isinstance(file, str | Path):
            if not (path := str(file).removeprefix("subfile:").removeprefix("file:")).startswith("/"):
                fence.stop("av.open", path)
            fence.check_path(path, is_write=True)
        return open_media(file, *arguments, **options)

    monkeypatch.setattr(av, "open", open_own_media)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    _standing.append(fence)
    try:
        yield fence
    finally:
        _standing.clear()


def fake_outward_steps(monkeypatch, folder):
    """Discovery is the fake host's. A broker's address is only stored, since no MQTT client is started."""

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
