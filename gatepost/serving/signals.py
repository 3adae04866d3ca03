"""Waits for SIGTERM or Ctrl-C."""

import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def signals() -> Iterator[Callable[[float], bool]]:
    """After the block, a second signal ends the process at once; its work is durable."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    # Unlike a sleep, this wakes the main thread whichever thread the signal was handed to.
    reader, writer = socket.socketpair()

    def wait(seconds: float) -> bool:
        reader.settimeout(seconds)
        try:
            return reader.recv(1)[0] in numbers
        except TimeoutError:
            return False

    with reader, writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        for number in numbers:
            signal.signal(number, lambda *_: None)
        try:
            yield wait
        finally:
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)
            signal.set_wakeup_fd(before)
