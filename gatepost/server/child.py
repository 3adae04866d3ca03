"""The program that every child runs: it does one piece of work for as long as its parent lives."""

import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Protocol, runtime_checkable

from camera.types import HEARTBEAT_S, CameraReport
from gatepost.process import limit_malloc_arenas
from gatepost.server.ipc import (
    Crashed,
    Heartbeat,
    InitChild,
    IpcChannel,
    IpcMessage,
    LogLine,
    MethodCall,
    MethodResult,
)

ORPHAN_GRACE_S = 0.7
MAX_UNSENT = 1024

log = logging.getLogger(__name__)

SendReport = Callable[[CameraReport], None]


class ChildService(Protocol):
    def run(self, stop: threading.Event) -> None: ...


@runtime_checkable
class CountsProgress(Protocol):
    def progress(self) -> int:
        """A count that changes whenever the work moves on. It must never wait."""
        ...


class _Outbox:
    """Sends on a thread of its own, so that a slow server never holds up the work."""

    def __init__(self, link: IpcChannel, progress: Callable[[], int]) -> None:
        self._link, self._progress = link, progress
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
        self._thread.join(ORPHAN_GRACE_S)

    def _send_all(self) -> None:
        try:
            while (message := self._next()) is not None:
                self._link.send(message)
        except OSError:
            return  # The parent has gone, which the listener sees too, and acts on.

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


class _LogToParent(logging.Handler):
    """Writing to stderr here could block the work, if nobody reads it."""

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
    def __init__(self, link: IpcChannel) -> None:
        self._link = link
        self._stop = threading.Event()
        self._made = threading.Event()
        self._work: ChildService | None = None
        self._outbox = _Outbox(link, self._progress)

    def run(self, begin: InitChild) -> NoReturn:
        logging.basicConfig(
            level=begin.log_level, format="%(message)s", handlers=[_LogToParent(self._outbox)]
        )
        # A process that has lost a thread is half alive, and only a restart mends that.
        threading.excepthook = lambda failure: self._crash(failure.exc_value)
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._stop.set).start())
        threading.Thread(target=self._listen, name="listener", daemon=True).start()
        try:
            self._work = work = pickle.loads(begin.make_work)(self._outbox.put)
            self._made.set()
            work.run(self._stop)
        except Exception as error:  # noqa: BLE001 - the parent is told.
            self._crash(error)
        self._exit(0)

    def _progress(self) -> int:
        return self._work.progress() if isinstance(self._work, CountsProgress) else 0

    def _listen(self) -> None:
        try:
            while True:
                if isinstance(message := self._link.receive(), MethodCall):
                    threading.Thread(target=self._answer, args=(message,), daemon=True).start()
        except OSError:
            self._stop.set()
            threading.Event().wait(ORPHAN_GRACE_S)
            os._exit(1)

    def _answer(self, call: MethodCall) -> None:
        self._made.wait()
        try:
            answer = MethodResult(call.number, call.method(self._work, *call.arguments))
        except Exception as error:
            log.debug("A call failed", exc_info=True)
            answer = MethodResult(call.number, failure=str(error) or type(error).__name__)
        try:
            self._link.send(answer)
        except OSError as error:
            log.debug("Nobody is left to answer: %s", error)

    def _crash(self, error: BaseException | None) -> NoReturn:
        log.debug("Crashed", exc_info=error)
        self._outbox.put(Crashed(f"{type(error).__name__}: {error}"))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        self._outbox.close()
        os._exit(status)  # An ordinary exit would wait for a model to finish its answer.


def main() -> None:
    limit_malloc_arenas()
    link = IpcChannel(socket.socket(fileno=int(sys.argv[-1])))
    try:
        begin = link.receive()
    except OSError:
        sys.exit(1)
    assert isinstance(begin, InitChild)
    _ChildRunner(link).run(begin)


if __name__ == "__main__":
    main()
