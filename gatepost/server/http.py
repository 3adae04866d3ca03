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
from gatepost.server.chat import LocalChatService
from gatepost.server.children import ProcessGroup
from gatepost.server.listener import BindOptions, Listener, StartupInfo, open_listener
from gatepost.server.system import ServerSystem, process_problems, worker_problems
from gatepost.server.watchdog import CHECK_INTERVAL_S
from gatepost.settings import Settings
from gatepost.settings.dashboard import DashboardSettings, settings_problems
from vlm_engine.memory import trim_heap
from web.app import create_app
from web.context import Dashboard

if TYPE_CHECKING:
    from gatepost.server.tls import ServerCertificate


log = logging.getLogger(__name__)

MAX_COMMANDS = 32
SHUTDOWN_TIMEOUT_S = 3


def run_server(
    app: App,
    children: ProcessGroup,
    listener: Listener,
    on_ready: Callable[[StartupInfo], None],
    faults: FaultAlerts,
) -> None:
    """Runs the background work, the command socket and the dashboard until SIGTERM or Ctrl-C."""
    agent, settings, store = app.agent, app.settings, app.settings_store
    stopping = threading.Event()
    workers = app.cluster.workers if app.cluster else None
    system = ServerSystem(agent, children, store, (lambda: workers.latest().status()) if workers else None)
    dashboard = Dashboard(
        agent,
        system,
        DashboardSettings(store),
        listener.url,
        listener.names,
        stopping=stopping,
        ca_pem=listener.ca_pem,
        chats=children.chats,
    )
    with ExitStack() as stack:
        reports = stack.enter_context(
            agent.live(lambda: store.state().retention, link=listener.url, faults=faults)
        )
        agent.health.set_check("processes", lambda: process_problems(children.statuses()), is_slow=False)
        agent.health.set_check("models", children.engine.problems, is_slow=False)
        agent.health.set_check("settings", lambda: settings_problems(store), is_slow=True)
        if workers:
            agent.health.set_check(
                "workers", lambda: worker_problems(workers.latest().status()), is_slow=True
            )
        stack.callback(children.stop)  # Before `reports` is closed, so that their last ones are stored.
        children.start_analysis(reports.add)
        stack.enter_context(agent.running_jobs(stopping))
        threads = stack.enter_context(ThreadPoolExecutor(MAX_COMMANDS, "command"))
        import_thread = stack.enter_context(ThreadPoolExecutor(1, "import"))
        rpc_socket = stack.enter_context(instance.listen(settings.data))
        rpc_app = create_rpc_app(app, threads, import_thread, stopping)
        stack.enter_context(serving_http(rpc_app, rpc_socket))
        stack.enter_context(serving_http(create_app(dashboard), listener.sock, listener.certificate))
        stack.callback(children.stop)  # First, to end each request that waits for a child, even a hung one.
        stack.callback(stopping.set)
        with stop_signals() as wait_for_signal:
            # After the #, so that the code is in no request and no proxy's log.
            setup_url = None if agent.users.all() else f"{listener.url}/setup#{dashboard.setup_code.text}"
            on_ready(listener.startup_info(setup_url=setup_url))
            while not wait_for_signal(CHECK_INTERVAL_S):
                logging.getLogger().setLevel(store.current.log.upper())
                children.restart_hung()
                trim_heap()  # Otherwise an import or a question leaves 100 MB allocated.


def serve_engine(settings: Settings, options: BindOptions, on_ready: Callable[[StartupInfo], None]) -> None:
    """Runs `engine serve`: the model's API in one process with no cameras, until SIGTERM or Ctrl-C.

    It only reads the store, to check tokens, so other commands keep working.
    """
    if find_server(settings.data):
        raise CommandError("gatepost serve is running, and already shares its model under /v1")
    with closing(App(settings, write=True)) as app:  # So that there is a store to read.
        if not app.agent.tokens.all("token"):
            log.warning("Clients need a token. Make one with: gatepost token create NAME --role viewer")
    raise_open_file_limit()
    with (
        preventing_sleep(),
        closing(App(settings)) as app,
        open_listener(options, settings.data) as listener,
    ):
        engine, certificate = app.engine, listener.certificate
        assert isinstance(engine, LocalEngine)
        dashboard = Dashboard(
            app.agent,
            None,
            DashboardSettings(app.settings_store),
            listener.url,
            listener.names,
            chats=LocalChatService(engine.models.vlm),
        )
        with (
            serving_http(create_app(dashboard), listener.sock, certificate),
            stop_signals() as wait_for_signal,
        ):
            on_ready(listener.startup_info("/v1"))
            while not wait_for_signal(RELEASE_MEMORY_INTERVAL_S):
                logging.getLogger().setLevel(app.settings.log.upper())
                engine.release_memory()
            dashboard.stopping.set()


@contextmanager
def serving_http(
    application: ASGIApp, sock: socket.socket, certificate: ServerCertificate | None = None
) -> Iterator[None]:
    """Serves an application on a thread. There uvicorn leaves signals alone, so two can run at once."""
    config = uvicorn.Config(
        application,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        ws="none",
        ssl_certfile=certificate.file if certificate else None,
        ssl_keyfile=certificate.key_file if certificate else None,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
    )
    if sock.family != socket.AF_UNIX:
        # Each connection inherits it. Otherwise a body waits 40 ms for its headers to be acknowledged.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _QuietServer(config)
    thread = threading.Thread(target=server.run, args=([sock],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.stopping.set()
        thread.join()


class _QuietServer(uvicorn.Server):
    """Sleeps until it is stopped. Uvicorn's own loop wakes ten times a second, which costs idle CPU."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = threading.Event()

    async def main_loop(self) -> None:
        await self.on_tick(0)
        await asyncio.to_thread(self.stopping.wait)
