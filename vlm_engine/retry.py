"""Retries HTTP requests that fail for a temporary reason."""

import math
import re
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar, cast

T = TypeVar("T")


class TemporaryError(Exception):
    """A failure that may go away. `wait_s` is how long the server asked the client to wait."""

    def __init__(self, cause: str, wait_s: float = 0, *, is_worth_retrying: bool = True) -> None:
        super().__init__(cause)
        self.wait_s, self.is_worth_retrying = wait_s, is_worth_retrying


def call_with_retries(
    attempt: Callable[[], T],
    pauses_s: Sequence[float],
    on_retry: Callable[[TemporaryError, float], None],
    *,
    max_pause_s: float,
    deadline_s: float = math.inf,
) -> T:
    """Calls `attempt`, and after each `TemporaryError` waits for the next of `pauses_s` and calls it again.

    It waits longer if the server asks. It raises the last error when the pauses are used up, or when the next
    would be longer than `max_pause_s` or end after `deadline_s`, a time on the monotonic clock.
    """
    from tenacity import RetryCallState, Retrying, retry_if_exception  # Slow to import.

    def error_of(state: RetryCallState) -> TemporaryError:
        return cast(TemporaryError, state.outcome and state.outcome.exception())

    def next_pause_s(state: RetryCallState) -> float:
        return max([error_of(state).wait_s, *pauses_s[state.attempt_number - 1 : state.attempt_number]])

    def should_stop(state: RetryCallState) -> bool:
        is_too_long = state.upcoming_sleep > min(max_pause_s, deadline_s - time.monotonic())
        return is_too_long or state.attempt_number > len(pauses_s)

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, TemporaryError) and error.is_worth_retrying),
        wait=next_pause_s,
        stop=should_stop,
        before_sleep=lambda state: on_retry(error_of(state), state.upcoming_sleep),
        reraise=True,
    )
    return retrying(attempt)


def retry_after_s(header: str, now: datetime) -> float:
    """Parses a Retry-After header, which holds seconds or a date. Anything else gives 0."""
    try:
        if re.fullmatch(r"\d+(\.\d+)?", header.strip()):
            return float(header)
        when = parsedate_to_datetime(header)
        return max(0.0, (when.replace(tzinfo=when.tzinfo or UTC) - now).total_seconds())
    except (ValueError, OverflowError):
        return 0.0
