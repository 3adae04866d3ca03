"""Finds a request's client when it came through a reverse proxy.

Any client can send a forwarding header, so one is believed only from this machine, or from an address
through which an admin has come with such a header.
"""

import re
from collections.abc import Collection

from fastapi import Request

from agent.access.clients import KnownClients
from web.guards.hosts import ip_of

_FORWARDED_FOR = re.compile(r"(?:^|;)\s*for=([^;]*)", re.IGNORECASE)
_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([\d.]+):\d+")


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
    return (ip := ip_of(address)) is not None and (ip.is_loopback or address in (own_address, *proxies))


def _hops(request: Request) -> list[str]:
    """From one header only, since a proxy that writes one passes the others on as the client sent them."""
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
    ip = ip_of(text.partition("%")[0])
    return None if ip is None else str((ip.version == 6 and ip.ipv4_mapped) or ip)
