"""Limits failed logins for each client, also behind a reverse proxy.

Any client can send a forwarding header. So one is trusted only from this machine, or from an address through
which an admin has come with such a header.
"""

import ipaddress
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from fastapi import Request
from starlette.exceptions import HTTPException

from agent.auth.service import KnownClients
from web.hosts import parse_ip

MAX_FAILURES, FAILURE_WINDOW_S = 10, 60
MAX_FAILURES_BY_PROXY = 5 * MAX_FAILURES
"""For all clients of one proxy. It limits guessing through a proxy that passes on a forged header."""
MAX_ADDRESSES = 10_000

_FORWARDED_FOR = re.compile(r"(?:^|;)\s*for=([^;]*)", re.IGNORECASE)
_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([\d.]+):\d+")


class SetupCode:
    """The code that creates the first admin. It is never stored, so each start has a new one."""

    def __init__(self) -> None:
        self.text = secrets.token_urlsafe(18)

    def matches(self, code: str) -> bool:
        return secrets.compare_digest(code.encode(errors="replace"), self.text.encode())


class LoginThrottle:
    """Limits the failed logins of each client separately."""

    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        self._clock_s = clock_s
        self._failures: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def attempt(self, address: str, forwarded_for: str | None = None) -> AbstractContextManager[None]:
        """Counts an attempt from `address`. If that is a trusted proxy, `forwarded_for` is its client."""
        network = _network_of(address)
        if forwarded_for is None:
            return self._counted({network: MAX_FAILURES})
        client = f"{_network_of(forwarded_for)} behind {network}"
        return self._counted({client: MAX_FAILURES, f"all behind {network}": MAX_FAILURES_BY_PROXY})

    def known_attempt(self, client_id: str) -> AbstractContextManager[None]:
        """Counts an attempt by a known browser or session, which others' failures cannot block."""
        return self._counted({f"known {client_id}": MAX_FAILURES})

    @contextmanager
    def _counted(self, limits: dict[str, int]) -> Iterator[None]:
        """Counts the attempt as failed until the block succeeds, so that parallel guesses are limited too."""
        now_s = self._clock_s()
        with self._lock:
            recent = {
                key: [s for s in self._failures.get(key, ()) if s > now_s - FAILURE_WINDOW_S]
                for key in limits
            }
            for key, limit in limits.items():
                if len(recent[key]) >= limit:
                    wait_s = int(recent[key][0] + FAILURE_WINDOW_S - now_s) + 1
                    cause = f"the limit is {limit} failed logins a minute; try again in {wait_s} s"
                    raise HTTPException(429, cause, {"Retry-After": str(wait_s)})
            for key in limits:
                self._failures.pop(key, None)
                self._failures[key] = [*recent[key], now_s]
            while len(self._failures) > MAX_ADDRESSES:
                del self._failures[next(iter(self._failures))]
        yield
        with self._lock:
            for key in limits:
                if now_s in self._failures.get(key, ()):
                    self._failures[key].remove(now_s)


def _network_of(address: str) -> str:
    """Returns an IPv4 address unchanged, or the /64 of an IPv6 one, all of which one machine can use."""
    if ":" not in address or "." in address:
        return address
    return str(ipaddress.ip_network((address.partition("%")[0], 64), strict=False))


def peer_address(request: Request) -> str:
    """Returns the address at the other end of the connection."""
    return (request.client and _parse_address(request.client.host)) or ""


def forwarded_client(request: Request, proxies: Collection[str]) -> str | None:
    """Returns the client that a trusted proxy names, or None for a direct client.

    Each proxy appends the address that it saw. So the client is the last one that is not a proxy, and
    whatever stands before it may be forged.
    """
    if not _is_trusted(request, peer_address(request), proxies):
        return None
    client = None
    for hop in reversed(_hops(request)):
        if (address := _parse_address(hop)) is None:
            break
        client = address
        if not _is_trusted(request, client, proxies):
            break
    return client


def learn_proxy(request: Request, known: KnownClients) -> None:
    """Remembers the proxy, if any, that passed on this request. Call it only for an admin's request."""
    peer = peer_address(request)
    if peer and _hops(request) and not _is_trusted(request, peer, known.proxies()):
        known.add_proxy(peer)


def _is_trusted(request: Request, address: str, proxies: Collection[str]) -> bool:
    own_address = _parse_address((request.scope.get("server") or ("",))[0])
    return (ip := parse_ip(address)) is not None and (ip.is_loopback or address in (own_address, *proxies))


def _hops(request: Request) -> list[str]:
    """Returns the addresses in only one header, since a proxy writes one and passes on the others."""
    for name in ("x-forwarded-for", "x-real-ip"):
        if lines := request.headers.getlist(name):
            return ",".join(lines).split(",")
    elements = [each for line in request.headers.getlist("forwarded") for each in line.split(",")]
    return [found[1] if (found := _FORWARDED_FOR.search(each)) else "" for each in elements]


def _parse_address(text: str) -> str | None:
    """Returns the address in one spelling, without quotes, a port, a zone or an IPv4-mapped prefix."""
    text = text.strip().strip('"')
    if found := _WITH_PORT.fullmatch(text):
        text = found[1] or found[2]
    ip = parse_ip(text.partition("%")[0])
    return None if ip is None else str((ip.version == 6 and ip.ipv4_mapped) or ip)
