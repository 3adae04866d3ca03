"""The code that claims a new install, and the limit on guessing it or a password."""

import ipaddress
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

MOST_FAILURES, WITHIN_S = 10, 60
MOST_ADDRESSES = 10_000


class SetupCode:
    """It is never stored, so each start has a new one. It is good only while there is no user."""

    def __init__(self) -> None:
        self.text = secrets.token_urlsafe(18)

    def matches(self, typed: str) -> bool:
        return secrets.compare_digest(typed.encode(errors="replace"), self.text.encode())


class Throttle:
    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        self._clock_s = clock_s
        self._failures: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def attempt(self, address: str) -> Iterator[None]:
        """It counts as failed until its block ends well, so that many at once get no further."""
        who, now_s = _network_of(address), self._clock_s()
        with self._lock:
            recent = [at_s for at_s in self._failures.get(who, ()) if at_s > now_s - WITHIN_S]
            if len(recent) >= MOST_FAILURES:
                wait_s = int(recent[0] + WITHIN_S - now_s) + 1
                cause = f"the limit is {MOST_FAILURES} failed logins a minute; try again in {wait_s} s"
                raise HTTPException(429, cause, {"Retry-After": str(wait_s)})
            self._failures.pop(who, None)
            self._failures[who] = [*recent, now_s]
            if len(self._failures) > MOST_ADDRESSES:
                del self._failures[next(iter(self._failures))]
        yield
        with self._lock:
            if now_s in self._failures.get(who, ()):
                self._failures[who].remove(now_s)


def _network_of(address: str) -> str:
    """One machine can use any address of an IPv6 /64."""
    if ":" not in address or "." in address:
        return address
    return str(ipaddress.ip_network((address.partition("%")[0], 64), strict=False))
