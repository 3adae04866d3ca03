"""The line between the server and one child. Only those two hold its ends, so it can carry pickles."""

import pickle
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from camera.types import CameraReport

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True, slots=True)
class InitChild:
    log_level: int
    make_work: bytes
    """Still pickled, so that the child's heartbeat starts before its slow imports."""


@dataclass(frozen=True, slots=True)
class MethodCall:
    number: int
    method: Callable[..., object]
    arguments: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class MethodResult:
    number: int
    value: object = None
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class LogLine:
    logger: str
    level: int
    text: str


@dataclass(frozen=True, slots=True)
class Crashed:
    cause: str


@dataclass(frozen=True, slots=True)
class Heartbeat:
    progress: int = 0
    """A count that changes whenever the child's work moves on."""


IpcMessage = InitChild | MethodCall | MethodResult | LogLine | Crashed | Heartbeat | CameraReport


class IpcChannel:
    """Any thread may send, and one receives. Both raise `OSError` once the other end has gone.

    If the socket has a timeout, `on_timeout` is called each time that it passes. It raises to give up.
    """

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._sending = threading.Lock()

    def send(self, message: IpcMessage, on_timeout: Callable[[], None] = lambda: None) -> None:
        body = pickle.dumps(message)
        with self._sending:
            _transfer(self._end.send, memoryview(_LENGTH.pack(len(body)) + body), on_timeout)

    def receive(self, on_timeout: Callable[[], None] = lambda: None) -> IpcMessage:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, on_timeout))
        message: IpcMessage = pickle.loads(self._read(length, on_timeout))
        return message

    def _read(self, length: int, on_timeout: Callable[[], None]) -> bytearray:
        whole = bytearray(length)
        _transfer(self._end.recv_into, memoryview(whole), on_timeout)
        return whole


def _transfer(move: Callable[[memoryview], int], rest: memoryview, on_timeout: Callable[[], None]) -> None:
    while rest:
        try:
            count = move(rest)
        except TimeoutError:
            on_timeout()
            continue
        if not count:
            raise ConnectionResetError("the other process has gone")
        rest = rest[count:]
