"""Carries each camera's packets from the recorder to its readers, over a Unix socket."""

import json
import logging
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

log = logging.getLogger(__name__)

# A reader sends its camera's key and a line break. Each message to it is this header, then `size` bytes.
_HEADER = struct.Struct("!BdI")  # kind, at_s, size
_START, _KEYFRAME, _FRAME = range(3)
_MAX_BACKLOG_BYTES = 8 << 20
_SILENCE_S = 1.0
_RETRY_S = 0.2


@dataclass(frozen=True, slots=True)
class StreamStart:
    """A new stream, or a break in it. A keyframe follows."""

    codec: str
    extradata: bytes
    width: int
    height: int
    pixel_aspect: float = 1.0


@dataclass(frozen=True, slots=True)
class FeedPacket:
    """Packets come in decoding order. `at_s` is when the picture is shown, on the segments' clock."""

    data: bytes
    at_s: float
    is_keyframe: bool


@dataclass(frozen=True, slots=True)
class Silence:
    """About a second has passed without a packet."""


def read_feed(feed: Path, key: str, stop: threading.Event) -> Iterator[StreamStart | FeedPacket | Silence]:
    """One camera's packets until `stop` is set, through any number of restarts of the recorder."""
    retries = 0
    while not stop.is_set():
        try:
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(_SILENCE_S)
                link.connect(str(feed))
                link.sendall(key.encode() + b"\n")
                yield from _receive(link, stop)
        except OSError as error:
            log.debug("No feed for %s: %s", key, error)
        retries += 1
        if not stop.wait(_RETRY_S) and retries % round(_SILENCE_S / _RETRY_S) == 0:
            yield Silence()


def _receive(link: socket.socket, stop: threading.Event) -> Iterator[StreamStart | FeedPacket | Silence]:
    unread = bytearray()
    while not stop.is_set():
        if len(unread) >= _HEADER.size:
            kind, at_s, size = _HEADER.unpack_from(unread)
            if len(unread) >= (end := _HEADER.size + size):
                data = bytes(unread[_HEADER.size : end])
                del unread[:end]
                yield _unpack_start(data) if kind == _START else FeedPacket(data, at_s, kind == _KEYFRAME)
                continue
        try:
            received = link.recv(1 << 16)
        except TimeoutError:
            yield Silence()
            continue
        if not received:
            return
        unread += received


def _pack_start(start: StreamStart) -> bytes:
    fields = [start.codec, start.extradata.hex(), start.width, start.height, start.pixel_aspect]
    data = json.dumps(fields).encode()
    return _HEADER.pack(_START, 0, len(data)) + data


def _unpack_start(data: bytes) -> StreamStart:
    codec, extradata, width, height, pixel_aspect = json.loads(data)
    return StreamStart(codec, bytes.fromhex(extradata), width, height, pixel_aspect)


class FeedServer:
    """The recorder's end. It listens from construction until `close`."""

    def __init__(self, path: Path, max_backlog_bytes: int = _MAX_BACKLOG_BYTES) -> None:
        self._path = path
        self._max_backlog_bytes = max_backlog_bytes
        self._closed = threading.Event()
        self._lock = threading.Lock()
        # Replaced and never changed, so that publishing needs no lock.
        self._readers: tuple[_Reader, ...] = ()
        self._listener = _listen(path)
        self._thread = threading.Thread(target=self._accept, name="feed", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def publish(self, key: str, start: StreamStart, packet: FeedPacket) -> None:
        """Never waits. Another `start` object than last time, even an equal one, marks a break."""
        for reader in self._readers:
            if reader.key == key:
                reader.offer(start, packet)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                link, _ = self._listener.accept()
            except TimeoutError:
                continue
            except OSError as error:
                log.warning("The feed cannot accept a reader: %s", error)
                self._closed.wait(_SILENCE_S)
                continue
            threading.Thread(target=self._serve, args=(link,), name="feed reader", daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        reader = None
        try:
            with link:
                link.settimeout(_SILENCE_S)
                with link.makefile("rb") as request:
                    key = request.readline(256).decode(errors="replace").strip()
                reader = _Reader(key, self._max_backlog_bytes)
                with self._lock:
                    self._readers += (reader,)
                while not self._closed.is_set():
                    self._send(link, reader.take())
        except OSError as error:
            log.debug("A reader left the feed: %s", error)
        finally:
            with self._lock:
                self._readers = tuple(other for other in self._readers if other is not reader)

    def _send(self, link: socket.socket, message: bytes) -> None:
        if not message:
            # A reader says nothing after its key, so this finds one that left while its camera was down.
            link.settimeout(0)
            with suppress(BlockingIOError):
                link.recv(1)
                raise ConnectionResetError("it hung up")
            link.settimeout(_SILENCE_S)
        unsent = memoryview(message)
        while unsent and not self._closed.is_set():
            with suppress(TimeoutError):  # A reader may be as slow as it likes.
                unsent = unsent[link.send(unsent) :]


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():  # Left by a recorder that was killed.
            path.unlink()
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen(128)
    except OSError:
        listener.close()
        raise
    listener.settimeout(_RETRY_S)
    return listener


class _Reader:
    """What one reader has yet to be sent."""

    def __init__(self, key: str, max_bytes: int) -> None:
        self.key = key
        self._max_bytes = max_bytes
        self._changed = threading.Condition(threading.Lock())
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._start: StreamStart | None = None

    def offer(self, start: StreamStart, packet: FeedPacket) -> None:
        with self._changed:
            if self._backlog_bytes > self._max_bytes:
                log.warning("Watching of %s fell behind, and skips to the next keyframe", self.key)
                self._backlog.clear()
                self._backlog_bytes, self._start = 0, None
            head = _HEADER.pack(_KEYFRAME if packet.is_keyframe else _FRAME, packet.at_s, len(packet.data))
            if start is not self._start:
                self._start = start if packet.is_keyframe else None
                if self._start is None:
                    return
                head = _pack_start(start) + head
            self._backlog.append(head + packet.data)
            self._backlog_bytes += len(self._backlog[-1])
            self._changed.notify()

    def take(self) -> bytes:
        """The next message, or nothing after a while."""
        with self._changed:
            if not self._backlog:
                self._changed.wait(_SILENCE_S)
            message = self._backlog.popleft() if self._backlog else b""
            self._backlog_bytes -= len(message)
            return message
