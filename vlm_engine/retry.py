"""Reads how long a server asks a client to wait."""

from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

PAUSES_S = (1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
LONGEST_WAIT_S = 300.0
"""The hub counts requests in windows of this length. A server that asks for more is given up on."""


class Setback(Exception):
    """A failure that may pass. `wait_s` is how long the server asked to be left alone."""

    def __init__(self, cause: str, wait_s: float = 0.0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


@dataclass
class Backoff:
    """Gives up after too many failures in a row. Getting further than ever before starts the count again."""

    furthest: int = 0
    num_failures: int = 0

    def pause_s(self, setback: Setback, reached: int) -> float | None:
        if reached > self.furthest:
            self.furthest, self.num_failures = reached, 0
        self.num_failures += 1
        if self.num_failures > len(PAUSES_S) or setback.wait_s > LONGEST_WAIT_S:
            return None
        return max(PAUSES_S[self.num_failures - 1], setback.wait_s)


def retry_after_s(header: str, now: datetime) -> float:
    """A Retry-After header holds seconds or a date. One that holds neither asks for nothing."""
    try:
        if header.strip().isdecimal():
            return float(header)
        when = parsedate_to_datetime(header)
        return max(0.0, (when.replace(tzinfo=when.tzinfo or UTC) - now).total_seconds())
    except (ValueError, OverflowError):
        return 0.0
