"""Operating-system settings for a long-running process."""

import ctypes
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

NICENESS = 15
"""For work that can wait, so that recording, live detection and the dashboard go first."""
_M_ARENA_MAX = -8

MAX_OPEN_FILES = 8192
"""Each camera and each viewer holds a few, and a Mac's default is 256."""
KEEP_AWAKE = ("/usr/bin/caffeinate", "-i", "-s")
"""Prevents idle sleep, and on mains power system sleep too. The display may still turn off."""

log = logging.getLogger(__name__)


def lower_process_priority() -> None:
    """Lowers this process's priority. Call it before starting any thread."""
    _lower_priority(0)


def lower_thread_priority() -> None:
    """Permanently lowers the priority of this thread and of those that it starts. Only Linux can do this."""
    if sys.platform == "linux":
        _lower_priority(threading.get_native_id())


def _lower_priority(who: int) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, who, max(os.getpriority(os.PRIO_PROCESS, who), NICENESS))
    except OSError as error:
        log.warning(
            "Models will compete with live detection, because their priority cannot be lowered: %s", error
        )


def limit_malloc_arenas() -> None:
    """Makes all threads share one heap. Call it before starting any thread.

    glibc gives threads up to eight heaps a core. Each keeps as much as 64 MB of freed images at its end,
    which `malloc_trim` does not return. Small blocks still come from each thread's own cache, with no lock.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def raise_open_file_limit() -> None:
    """Raises the limit to `MAX_OPEN_FILES` if it is lower. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (ValueError, OSError) as error:
        log.warning("Only %d files can be open at once, which many cameras may exceed: %s", soft, error)


@contextmanager
def preventing_sleep() -> Iterator[None]:
    """Keeps a Mac awake. `caffeinate -w` ends by itself if this process is killed."""
    caffeinate = None
    if sys.platform == "darwin":
        try:
            caffeinate = subprocess.Popen([*KEEP_AWAKE, "-w", str(os.getpid())], stdin=subprocess.DEVNULL)
        except OSError as error:
            log.warning("Cannot keep this Mac awake, and nothing is recorded while it sleeps: %s", error)
    try:
        yield
    finally:
        if caffeinate:
            caffeinate.terminate()
            caffeinate.wait()


@contextmanager
def stop_signals() -> Iterator[Callable[[float], bool]]:
    """Yields a function that waits some seconds for SIGTERM or Ctrl-C, and returns whether one came.

    After the block, a second signal ends the process at once. That is safe, since its work is durable.
    """
    numbers = (signal.SIGINT, signal.SIGTERM)
    # Unlike a sleep, this wakes the main thread whichever thread the signal was delivered to.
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
