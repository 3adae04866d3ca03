"""The code that claims a new install, and the limit on guessing it or a password."""

import ipaddress
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from starlette.exceptions import HTTPException

MOST_FAILURES, WITHIN_S = 10, 60
MAX_FAILURES_BY_PROXY = 5 * MOST_FAILURES
"""Of all its clients together. This bounds guessing through a proxy that passes on a forged header."""
MOST_ADDRESSES = 10_000


class SetupCode:
    """It is never stored, so each start has a new one. It is good only while there is no user."""

    def __init__(self) -> None:
        self.text = secrets.token_urlsafe(18)

    def matches(self, typed: str) -> bool:
        return secrets.compare_digest(typed.encode(errors="replace"), self.text.encode())


class Throttle:
    """Limits failed logins, for each client by itself."""

    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        self._clock_s = clock_s
        self._failures: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def attempt(self, address: str, forwarded_for: str | None = None) -> AbstractContextManager[None]:
        """Counts an attempt from `address`, which is a trusted proxy's if it names a client."""
        network = _network_of(address)
        if forwarded_for is None:
            return self._counted({network: MOST_FAILURES})
        client = f"{_network_of(forwarded_for)} behind {network}"
        return self._counted({client: MOST_FAILURES, f"all behind {network}": MAX_FAILURES_BY_PROXY})

    def known_attempt(self, client_id: str) -> AbstractContextManager[None]:
        """Counts an attempt by a known browser or session, which no stranger's failures hold up."""
        return self._counted({f"known {client_id}": MOST_FAILURES})

    @contextmanager
    def _counted(self, limits: dict[str, int]) -> Iterator[None]:
        """It counts as failed until its block ends well, so that many at once get no further."""
        now_s = self._clock_s()
        with self._lock:
            recent = {who: [s for s in self._failures.get(who, ()) if s > now_s - WITHIN_S] for who in limits}
            for who, limit in limits.items():
                if len(recent[who]) >= limit:
                    wait_s = int(recent[who][0] + WITHIN_S - now_s) + 1
                    cause = f"the limit is {limit} failed logins a minute; try again in {wait_s} s"
                    raise HTTPException(429, cause, {"Retry-After": str(wait_s)})
            for who in limits:
                self._failures.pop(who, None)
                self._failures[who] = [*recent[who], now_s]
            while len(self._failures) > MOST_ADDRESSES:
                del self._failures[next(iter(self._failures))]
        yield
        with self._lock:
            for who in limits:
                if now_s in self._failures.get(who, ()):
                    self._failures[who].remove(now_s)


def _network_of(address: str) -> str:
    """One machine can use any address of an IPv6 /64."""
    if ":" not in address or "." in address:
        return address
    return str(ipaddress.ip_network((address.partition("%")[0], 64), strict=False))
