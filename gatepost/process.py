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

log = logging.getLogger(__name__)

NICENESS = 15

_M_ARENA_MAX = -8

MAX_OPEN_FILES = 8192
"""Each camera and each viewer holds a few, and a Mac's default is 256."""
KEEP_AWAKE = ("/usr/bin/caffeinate", "-i", "-s")
"""Holds off idle sleep, and on mains power system sleep too. The display may still turn off."""

# MERGED
# Lets recording, live detection and the dashboard go before work that can wait.


def lower_process_priority() -> None:
    """Call before any thread that does the work has started."""
    _lower(0)


def lower_thread_priority() -> None:
    """For good, and for the threads that this one goes on to start. Only Linux ranks threads this way."""
    if sys.platform == "linux":
        _lower(threading.get_native_id())


def _lower(who: int) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, who, max(os.getpriority(os.PRIO_PROCESS, who), NICENESS))
    except OSError as error:
        log.warning("Models will compete with live detection, since their priority is fixed: %s", error)


# MERGED
# Keeps a process of many threads from holding on to what they have freed.


def limit_malloc_arenas() -> None:
    """Call before any thread starts.

    glibc gives threads up to eight heaps a core. Each keeps as much as 64 MB of freed pictures at its end,
    which `malloc_trim` does not return. Small blocks still come from each thread's own cache, with no lock.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


# MERGED
# Prepares a process that is left running, whether a terminal or a service manager started it.


def raise_open_file_limit() -> None:
    """Child processes inherit it. A limit that is higher already is left alone."""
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


# MERGED
# Waits for SIGTERM or Ctrl-C.


@contextmanager
def stop_signals() -> Iterator[Callable[[float], bool]]:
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
