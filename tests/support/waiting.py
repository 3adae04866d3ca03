"""Waits for something that another thread or process does."""

import time


def wait_until(condition, timeout_s=60):
    """Polls `condition`, and returns its first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.005)
    return result
