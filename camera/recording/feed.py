"""Carries each camera's packets from the recorder to its readers, over a Unix socket."""

import json
import logging
import selectors
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

log = logging.getLogger(__name__)

# A reader sends its camera's key and a line break. Each message to it is this header, then `size` bytes.
_HEADER = struct.Struct("!BdfI")  # kind, at_s, delay_s, size
_START, _KEYFRAME, _FRAME = range(3)
_MAX_BACKLOG_BYTES = 8 << 20
_SOCKET_BYTES = 1 << 20
_MAX_KEY_BYTES = 256
_IDLE_S = 1.0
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
    """One compressed frame. Packets come in decoding order, and `at_s` is the Unix time of display."""

    data: bytes
    at_s: float
    is_keyframe: bool
    delay_s: float = 0.0
    """How long before `at_s` it is decoded."""


@dataclass(frozen=True, slots=True)
class FeedIdle:
    """About a second has passed without a packet."""


def read_feed(feed: Path, key: str, stop: threading.Event) -> Iterator[StreamStart | FeedPacket | FeedIdle]:
    """Yields one camera's packets until `stop` is set. It reconnects whenever the recorder restarts."""
    retries = 0
    while not stop.is_set():
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_IDLE_S)
                connection.connect(str(feed))
                connection.sendall(key.encode() + b"\n")
                yield from _receive(connection, stop)
        except OSError as error:
            log.debug("No feed for %s: %s", key, error)
        retries += 1
        if not stop.wait(_RETRY_S) and retries % round(_IDLE_S / _RETRY_S) == 0:
            yield FeedIdle()


def _receive(
    connection: socket.socket, stop: threading.Event
) -> Iterator[StreamStart | FeedPacket | FeedIdle]:
    unread = bytearray()
    while not stop.is_set():
        if len(unread) >= _HEADER.size:
            kind, at_s, delay_s, size = _HEADER.unpack_from(unread)
            if len(unread) >= (end := _HEADER.size + size):
                data = bytes(unread[_HEADER.size : end])
                del unread[:end]
                yield (
                    _unpack_start(data)
                    if kind == _START
                    else FeedPacket(data, at_s, kind == _KEYFRAME, delay_s)
                )
                continue
        try:
            received = connection.recv(1 << 18)
        except TimeoutError:
            yield FeedIdle()
            continue
        if not received:
            return
        unread += received


def _pack_start(start: StreamStart) -> bytes:
    fields = [start.codec, start.extradata.hex(), start.width, start.height, start.pixel_aspect]
    data = json.dumps(fields).encode()
    return _HEADER.pack(_START, 0, 0, len(data)) + data


def _unpack_start(data: bytes) -> StreamStart:
    codec, extradata, width, height, pixel_aspect = json.loads(data)
    return StreamStart(codec, bytes.fromhex(extradata), width, height, pixel_aspect)


class FeedServer:
    """The recorder's end of the feed. It listens from construction until `close`.

    Each camera's thread sends its own packets, which saves waking another thread. The server's thread accepts
    and removes readers, and sends what did not fit in a socket.
    """

    def __init__(self, path: Path, max_backlog_bytes: int = _MAX_BACKLOG_BYTES) -> None:
        self._path = path
        self._max_backlog_bytes = max_backlog_bytes
        # Replaced and never changed, so that publishing needs no lock.
        self._readers: tuple[_Reader, ...] = ()
        self._listener = _listen(path)
        self._closer, self._closed = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="feed", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closer.close()
        self._thread.join()
        for reader in self._readers:
            reader.close()
        self._listener.close()
        self._closed.close()
        self._readers = ()
        self._path.unlink(missing_ok=True)

    def publish(self, key: str, start: StreamStart, packet: FeedPacket) -> None:
        """Sends a packet without blocking. A different `start` object, even an equal one, marks a break."""
        for reader in self._readers:
            if reader.key == key:
                reader.send_packet(start, packet)

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            for each in (self._listener, self._closed):
                selector.register(each, selectors.EVENT_READ)
            while True:
                for reader in self._readers:
                    wants_room = 0 if reader.flush() else selectors.EVENT_WRITE
                    selector.modify(reader.connection, selectors.EVENT_READ | wants_room, reader)
                for ready, events in selector.select(_IDLE_S):
                    if ready.fileobj is self._closed:
                        return
                    if ready.fileobj is self._listener:
                        self._accept(selector)
                    elif events & selectors.EVENT_READ and not ready.data.read_request():
                        self._readers = tuple(other for other in self._readers if other is not ready.data)
                        selector.unregister(ready.fileobj)
                        ready.data.close()

    def _accept(self, selector: selectors.BaseSelector) -> None:
        try:
            reader = _Reader(self._listener.accept()[0], self._max_backlog_bytes)
        except OSError as error:
            log.warning("The feed cannot accept a reader: %s", error)
            time.sleep(_RETRY_S)
            return
        selector.register(reader.connection, selectors.EVENT_READ, reader)
        self._readers += (reader,)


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
    listener.setblocking(False)
    return listener


class _Reader:
    """One reader's connection, and the data that it has not been sent yet."""

    def __init__(self, connection: socket.socket, max_bytes: int) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.connection, self._max_bytes = connection, max_bytes
        self.key: str | None = None
        self._request = b""
        self._lock = threading.Lock()
        self._unsent = memoryview(b"")
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._start: StreamStart | None = None

    def read_request(self) -> bool:
        """Reads the camera's key. Returns whether the reader is still connected."""
        try:
            received = self.connection.recv(_MAX_KEY_BYTES)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._request += received
        if self._request.endswith(b"\n"):
            self.key = self._request.decode(errors="replace").strip()
        return bool(received) and len(self._request) <= _MAX_KEY_BYTES

    def send_packet(self, start: StreamStart, packet: FeedPacket) -> None:
        with self._lock:
            if self._backlog_bytes > self._max_bytes:
                log.warning(
                    "A reader of the feed of %s fell behind, and skips to the next keyframe", self.key
                )
                self._backlog.clear()
                self._backlog_bytes, self._start = 0, None
            kind = _KEYFRAME if packet.is_keyframe else _FRAME
            head = _HEADER.pack(kind, packet.at_s, packet.delay_s, len(packet.data))
            if start is not self._start:
                self._start = start if packet.is_keyframe else None
                if self._start is None:
                    return
                head = _pack_start(start) + head
            self._backlog.append(head + packet.data)
            self._backlog_bytes += len(self._backlog[-1])
        self.flush()

    def flush(self) -> bool:
        """Sends what the socket has room for, and returns whether that was all."""
        with self._lock:
            try:
                while self._unsent or self._backlog:
                    if not self._unsent:
                        self._unsent = memoryview(self._backlog.popleft())
                        self._backlog_bytes -= len(self._unsent)
                    self._unsent = self._unsent[self.connection.send(self._unsent) :]
            except OSError:  # The socket is full, or the reader has left, which `read_request` will find.
                return False
            return True

    def close(self) -> None:
        with self._lock:
            self.connection.close()
