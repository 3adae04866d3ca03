"""The clock that is handed to everything that needs the time."""

from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], datetime]


def system_clock() -> datetime:
    return datetime.now(UTC)


def from_unix(seconds: float) -> datetime:
    """To the millisecond, like every time that is taken from video."""
    return datetime.fromtimestamp(round(seconds, 3), UTC)
