"""Listens on this machine only, and runs a web application on a thread."""

import asyncio
import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from gatepost.errors import CommandError

CLOSE_CONNECTIONS_S = 3


def loopback_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    refusal = CommandError(
        f"Cannot serve on {host}: the dashboard has no login, so it listens only on this machine "
        "(127.0.0.1, ::1 or localhost)"
    )
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host.strip("[]"))
    except ValueError:
        raise refusal from None
    if not ip.is_loopback:
        raise refusal
    return ip


def listen(ip: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (str(ip), port), family=socket.AF_INET6 if ip.version == 6 else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise CommandError(f"Cannot listen on {ip} port {port}: {cause}. Try another --port.") from error


@contextmanager
def running(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Off the main thread uvicorn leaves signals alone, so that two of them can share a process."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=CLOSE_CONNECTIONS_S,
    )
    server = _QuietServer(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.stopping.set()
        thread.join()


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


class _QuietServer(uvicorn.Server):
    """Sleeps until it is stopped. Uvicorn's own loop wakes ten times a second, which an idle host feels."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = threading.Event()

    async def main_loop(self) -> None:
        await self.on_tick(0)
        await asyncio.to_thread(self.stopping.wait)
