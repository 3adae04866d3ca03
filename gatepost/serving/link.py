"""The line between the server and one child. Only those two hold its ends, so it can carry pickles."""

import pickle
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from camera.live.reports import Report

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True, slots=True)
class Begin:
    log_level: int
    make_work: bytes
    """Still pickled, so that the child's heartbeat starts before its slow imports."""


@dataclass(frozen=True, slots=True)
class Call:
    number: int
    method: Callable[..., object]
    arguments: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Answer:
    number: int
    value: object = None
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class Logged:
    logger: str
    level: int
    text: str


@dataclass(frozen=True, slots=True)
class Crashed:
    cause: str


@dataclass(frozen=True, slots=True)
class Heartbeat:
    pass


Message = Begin | Call | Answer | Logged | Crashed | Heartbeat | Report


class Link:
    """Any thread may send, and one receives. Both raise `OSError` once the other end has gone."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        body = pickle.dumps(message)
        with self._sending:
            self._end.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Message:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        message: Message = pickle.loads(self._read(length))
        return message

    def _read(self, length: int) -> bytearray:
        whole = bytearray(length)
        rest = memoryview(whole)
        while rest:
            if not (count := self._end.recv_into(rest)):
                raise ConnectionResetError("the other process has gone")
            rest = rest[count:]
        return whole
