"""Runs a web application on a thread."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

if TYPE_CHECKING:
    from gatepost.serving.tls import Certificate

CLOSE_CONNECTIONS_S = 3


@contextmanager
def running(app: ASGIApp, listener: socket.socket, certificate: Certificate | None = None) -> Iterator[None]:
    """Off the main thread uvicorn leaves signals alone, so that two of them can share a process."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        ws="none",
        ssl_certfile=certificate.file if certificate else None,
        ssl_keyfile=certificate.key_file if certificate else None,
        timeout_graceful_shutdown=CLOSE_CONNECTIONS_S,
    )
    if listener.family != socket.AF_UNIX:
        # Each connection inherits it. Otherwise a body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _QuietServer(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.stopping.set()
        thread.join()


class _QuietServer(uvicorn.Server):
    """Sleeps until it is stopped. Uvicorn's own loop wakes ten times a second, which an idle host feels."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = threading.Event()

    async def main_loop(self) -> None:
        await self.on_tick(0)
        await asyncio.to_thread(self.stopping.wait)
