"""Runs the dashboard, the control socket and the job backlog until it is told to stop."""

import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import uvicorn
from starlette.types import ASGIApp

from gatepost.connect import open_or_find_serve
from gatepost.control import address
from gatepost.control.server import create_control_app
from gatepost.errors import CommandError
from gatepost.local import LocalService
from gatepost.settings import Settings
from web.app import create_app

MAX_COMMANDS = 32
CLOSE_CONNECTIONS_S = 3


def serve(settings: Settings, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Calls `on_ready` with the dashboard's URL, and returns after SIGTERM or Ctrl-C."""
    ip = loopback_address(host)
    service = open_or_find_serve(settings, write=True)
    if not isinstance(service, LocalService):
        raise CommandError(f"gatepost serve is already running for {settings.data}")
    with ExitStack() as stack:
        stack.enter_context(closing(service))
        web_socket = stack.enter_context(_listen(ip, port))
        stack.enter_context(service.agent.working_in_background())
        threads = stack.enter_context(ThreadPoolExecutor(MAX_COMMANDS, "command"))
        control_socket = stack.enter_context(address.listen(settings.data))
        stopping = threading.Event()
        stack.enter_context(running(create_control_app(service, threads, stopping), control_socket))
        stack.enter_context(running(create_app(service.agent, settings.timezone), web_socket))
        stack.callback(stopping.set)
        name = f"[{ip}]" if ip.version == 6 else ip
        with _until_signalled():
            on_ready(f"http://{name}:{web_socket.getsockname()[1]}")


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


def _listen(ip: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> socket.socket:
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
        proxy_headers=False,
        timeout_graceful_shutdown=CLOSE_CONNECTIONS_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def _until_signalled() -> Iterator[None]:
    """Waits at the end of the block. A second signal then ends the process at once; its work is durable."""
    received: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM)
    for number in signals:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
        while not received:
            time.sleep(0.1)
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
