"""Prepares a process that is left running, whether a terminal or a service manager started it."""

import logging
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

OPEN_FILES = 8192
"""Each camera and each viewer holds a few, and a Mac's default is 256."""
KEEP_AWAKE = ("/usr/bin/caffeinate", "-i", "-s")
"""Holds off idle sleep, and on mains power system sleep too. The display may still turn off."""

log = logging.getLogger(__name__)


def raise_open_file_limit() -> None:
    """Child processes inherit it. A limit that is higher already is left alone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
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
