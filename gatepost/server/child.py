"""The main program of every child process. It runs one service for as long as the server lives."""

import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn, Protocol, runtime_checkable

from camera.types import HEARTBEAT_S, CameraReport
from gatepost.process import limit_malloc_arenas
from gatepost.server.ipc import (
    DISCONNECTED,
    Crashed,
    Heartbeat,
    InitChild,
    IpcChannel,
    IpcMessage,
    LogLine,
    MethodCall,
    MethodResult,
    SetLogLevel,
)

EXIT_GRACE_S = 0.7
"""How long a child has to close its files once the server has gone, or to send its last messages."""
MAX_UNSENT = 1024

SendReport = Callable[[CameraReport], None]

log = logging.getLogger(__name__)


class ChildService(Protocol):
    def run(self, stop: threading.Event) -> None: ...


@runtime_checkable
class CountsProgress(Protocol):
    def progress(self) -> int:
        """Returns a count that changes whenever the service makes progress. It must never block."""
        ...


class _Outbox:
    """Sends messages and heartbeats on a thread, so that a slow server never blocks the service."""

    def __init__(self, channel: IpcChannel, progress: Callable[[], int]) -> None:
        self._channel, self._progress = channel, progress
        self._heartbeat_due_s = 0.0
        self._unsent: queue.Queue[IpcMessage | None] = queue.Queue(MAX_UNSENT)
        self._num_dropped = 0
        self._thread = threading.Thread(target=self._send_all, name="outbox", daemon=True)
        self._thread.start()

    def put(self, message: IpcMessage | None) -> None:
        try:
            self._unsent.put_nowait(message)
        except queue.Full:
            self._num_dropped += 1

    def close(self) -> None:
        self.put(None)
        self._thread.join(EXIT_GRACE_S)

    def _send_all(self) -> None:
        try:
            while (message := self._next()) is not None:
                self._channel.send(message)
        except DISCONNECTED:
            return  # The listener thread sees this too, and exits the process.

    def _next(self) -> IpcMessage | None:
        if self._num_dropped and self._unsent.empty():
            count, self._num_dropped = self._num_dropped, 0
            log.warning("Dropped %d reports, because the server was not reading them", count)
        if (wait_s := self._heartbeat_due_s - time.monotonic()) <= 0:
            return self._heartbeat()
        try:
            return self._unsent.get(timeout=wait_s)
        except queue.Empty:
            return self._heartbeat()

    def _heartbeat(self) -> Heartbeat:
        self._heartbeat_due_s = time.monotonic() + HEARTBEAT_S
        return Heartbeat(self._progress())


class _LogToServer(logging.Handler):
    """Sends log records to the server. Writing to stderr would block if nothing read it."""

    def __init__(self, outbox: _Outbox) -> None:
        super().__init__()
        self._outbox = outbox

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().isEnabledFor(logging.DEBUG):
            text = self.format(record)
        else:
            text = record.getMessage() + (f": {record.exc_info[1]}" if record.exc_info else "")
        self._outbox.put(LogLine(record.name, record.levelno, text))


class _ChildRunner:
    def __init__(self, channel: IpcChannel) -> None:
        self._channel = channel
        self._stop = threading.Event()
        self._has_service = threading.Event()
        self._service: ChildService | None = None
        self._outbox = _Outbox(channel, self._progress)

    def run(self, init: InitChild) -> NoReturn:
        logging.basicConfig(level=init.log_level, format="%(message)s", handlers=[_LogToServer(self._outbox)])
        # A process cannot work properly once one of its threads has crashed, so it exits to be restarted.
        threading.excepthook = lambda failure: self._crash(failure.exc_value)
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._stop.set).start())
        threading.Thread(target=self._listen, name="listener", daemon=True).start()
        try:
            self._service = service = pickle.loads(init.make_service)(self._outbox.put)
            self._has_service.set()
            service.run(self._stop)
        except Exception as error:  # noqa: BLE001 - It is sent to the server.
            self._crash(error)
        self._exit(0)

    def _progress(self) -> int:
        return self._service.progress() if isinstance(self._service, CountsProgress) else 0

    def _listen(self) -> None:
        try:
            while True:
                match self._channel.receive():
                    case MethodCall() as call:
                        threading.Thread(target=self._answer, args=(call,), daemon=True).start()
                    case SetLogLevel(level):
                        logging.getLogger().setLevel(level)
        except DISCONNECTED:
            self._stop.set()
            time.sleep(EXIT_GRACE_S)
            os._exit(1)

    def _answer(self, call: MethodCall) -> None:
        self._has_service.wait()
        try:
            result = MethodResult(call.call_id, call.method(self._service, *call.args))
        except Exception as error:
            log.debug("A call failed", exc_info=True)
            result = MethodResult(call.call_id, error=str(error) or type(error).__name__)
        try:
            self._channel.send(result)
        except DISCONNECTED as error:
            log.debug("The server has gone, so a result was not sent: %s", error)

    def _crash(self, error: BaseException | None) -> NoReturn:
        log.debug("Crashed", exc_info=error)
        self._outbox.put(Crashed(f"{type(error).__name__}: {error}"))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        self._outbox.close()
        os._exit(status)  # An ordinary exit would wait for a model to finish its answer.


def main() -> None:
    limit_malloc_arenas()
    connection = Connection(int(sys.argv[-1]))
    # If a program that a library starts held it open, the server would not see this process end.
    os.set_inheritable(connection.fileno(), False)
    channel = IpcChannel(connection)
    try:
        init = channel.receive()
    except DISCONNECTED:
        sys.exit(1)
    assert isinstance(init, InitChild)
    _ChildRunner(channel).run(init)


if __name__ == "__main__":
    main()
