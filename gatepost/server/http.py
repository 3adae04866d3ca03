"""Runs the HTTP servers of `serve` and `engine serve`."""

from __future__ import annotations

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from agent.alerts.faults import FaultAlerts
from gatepost import instance
from gatepost.app import App
from gatepost.engine import RELEASE_MEMORY_INTERVAL_S, LocalEngine
from gatepost.errors import CommandError
from gatepost.instance import find_server
from gatepost.process import preventing_sleep, raise_open_file_limit, stop_signals
from gatepost.rpc.server import create_rpc_app
from gatepost.server.children import ProcessGroup
from gatepost.server.listener import BindOptions, Listener, StartupInfo, open_listener
from gatepost.server.supervisor import CHECK_INTERVAL_S
from gatepost.server.system import ServerSystem, process_problems, worker_problems
from gatepost.settings import Settings
from gatepost.settings.dashboard import DashboardSettings, settings_problems
from vlm_engine.memory import trim_heap
from web.app import create_app
from web.context import Dashboard

if TYPE_CHECKING:
    from gatepost.server.tls import ServerCertificate


log = logging.getLogger(__name__)

MAX_COMMANDS = 32

CLOSE_CONNECTIONS_S = 3

# MERGED
# The server's own work: the store's background tasks, the control socket and the dashboard.


def run_server(
    service: App,
    children: ProcessGroup,
    door: Listener,
    on_ready: Callable[[StartupInfo], None],
    faults: FaultAlerts,
) -> None:
    agent, settings, store = service.agent, service.settings, service.settings_store
    stopping = threading.Event()
    roll = service.cluster.workers if service.cluster else None
    host = ServerSystem(agent, children, store, (lambda: roll.latest().status()) if roll else None)
    dashboard = Dashboard(
        agent,
        host,
        DashboardSettings(store),
        door.url,
        door.names,
        stopping=stopping,
        ca_pem=door.ca_pem,
        chats=children.guests,
    )
    with ExitStack() as stack:
        intake = stack.enter_context(
            agent.live(lambda: store.current.retention, link=door.url, faults=faults)
        )
        agent.health.set_check("processes", lambda: process_problems(children.statuses()), is_slow=False)
        agent.health.set_check("models", children.engine.problems, is_slow=False)
        agent.health.set_check("settings", lambda: settings_problems(store), is_slow=True)
        if roll:
            agent.health.set_check("workers", lambda: worker_problems(roll.latest().status()), is_slow=True)
        stack.callback(children.stop)  # Before the intake closes, so that their last reports are stored.
        children.start_watching(intake.add)
        stack.enter_context(agent.running_jobs(stopping))
        threads = stack.enter_context(ThreadPoolExecutor(MAX_COMMANDS, "command"))
        import_thread = stack.enter_context(ThreadPoolExecutor(1, "import"))
        control_socket = stack.enter_context(instance.listen(settings.data))
        control = create_rpc_app(service, threads, import_thread, stopping)
        stack.enter_context(serving_http(control, control_socket))
        stack.enter_context(serving_http(create_app(dashboard), door.sock, door.certificate))
        stack.callback(children.ask_to_stop)  # Whoever waits for a model is let go at once.
        stack.callback(stopping.set)
        with stop_signals() as wait_for_signal:
            # After the #, so that the code is in no request and no proxy's log.
            setup_url = None if agent.users.all() else f"{door.url}/setup#{dashboard.setup_code.text}"
            on_ready(door.startup_info(setup_url=setup_url))
            while not wait_for_signal(CHECK_INTERVAL_S):
                logging.getLogger().setLevel(store.current.log.upper())
                children.restart_stalled()
                trim_heap()  # An import or a look would otherwise leave 100 MB behind for good.


# MERGED
# `engine serve`: the model and its API in one process, with no cameras.


def serve_engine(settings: Settings, listening: BindOptions, on_ready: Callable[[StartupInfo], None]) -> None:
    """It only reads the store, for tokens, so other commands go on working. It returns after a signal."""
    if find_server(settings.data):
        raise CommandError("gatepost serve is running, and already shares its model under /v1")
    with closing(App(settings, write=True)) as service:  # So that there is a store to read.
        if not service.agent.tokens.all("token"):
            log.warning("Clients need a token. Make one with: gatepost token create NAME --role viewer")
    raise_open_file_limit()
    with (
        preventing_sleep(),
        closing(App(settings)) as service,
        open_listener(listening, settings.data) as door,
    ):
        engine, certificate = service.engine, door.certificate
        assert isinstance(engine, LocalEngine)
        shared = Dashboard(
            service.agent,
            None,
            DashboardSettings(service.settings_store),
            door.url,
            door.names,
            chats=engine.guests,
        )
        with serving_http(create_app(shared), door.sock, certificate), stop_signals() as wait_for_signal:
            on_ready(door.startup_info("/v1"))
            while not wait_for_signal(RELEASE_MEMORY_INTERVAL_S):
                logging.getLogger().setLevel(service.settings.log.upper())
                engine.release_memory()
            shared.stopping.set()


# MERGED
# Runs a web application on a thread.


@contextmanager
def serving_http(
    app: ASGIApp, listener: socket.socket, certificate: ServerCertificate | None = None
) -> Iterator[None]:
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
