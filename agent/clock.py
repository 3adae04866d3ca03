"""The clock that is handed to everything that needs the time."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], datetime]


def system_clock() -> datetime:
    return datetime.now(UTC)


def steady_seconds() -> float:
    """Read a clock that nobody can set, and that goes on while the host sleeps.

    That is CLOCK_BOOTTIME on Linux and CLOCK_MONOTONIC on macOS. `time.monotonic` stops during sleep on both.
    """
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def from_unix(seconds: float) -> datetime:
    """To the millisecond, like every time that is taken from video."""
    return datetime.fromtimestamp(round(seconds, 3), UTC)
