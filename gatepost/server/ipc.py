"""The messages between the server and a child. Only those two hold the connection, so pickles are safe."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from camera.types import CameraReport


@dataclass(frozen=True, slots=True)
class InitChild:
    log_level: int
    make_service: bytes
    """Still pickled, so that the child's heartbeat starts before its slow imports."""


@dataclass(frozen=True, slots=True)
class SetLogLevel:
    level: int


@dataclass(frozen=True, slots=True)
class MethodCall:
    call_id: int
    method: Callable[..., object]
    args: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class MethodResult:
    call_id: int
    value: object = None
    error: str | None = None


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
    """A count that changes whenever the child makes progress."""


IpcMessage = (
    InitChild | SetLogLevel | MethodCall | MethodResult | LogLine | Crashed | Heartbeat | CameraReport
)

DISCONNECTED = (EOFError, OSError)
"""What sending or receiving raises once the other process has gone."""


class IpcChannel:
    """A connection on which any thread may send, and one thread receives."""

    def __init__(self, connection: "Connection[IpcMessage, IpcMessage]") -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: IpcMessage) -> None:
        with self._sending:
            self._connection.send(message)

    def receive(self) -> IpcMessage:
        return self._connection.recv()

    def close(self) -> None:
        with self._sending:
            self._connection.close()
