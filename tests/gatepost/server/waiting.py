"""Waits on conditions, for much longer than they ought to take."""

import time

import psutil


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


def is_dead(pid):
    """An orphan stays a zombie where the first process reaps nobody."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
