"""Lets recording, live detection and the dashboard go before work that can wait."""

import logging
import os
import sys
import threading

NICENESS = 15

log = logging.getLogger(__name__)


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
