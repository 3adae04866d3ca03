"""Sends a command's requests to a running `serve`, or handles them in this process."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, cast, get_type_hints

from agent.errors import BadInput, FolderBusy
from gatepost.app import App
from gatepost.errors import FAILED, CommandError
from gatepost.instance import find_server
from gatepost.rpc.handlers import handle
from gatepost.rpc.messages import RPC_VERSION, OnProgress, ResultT, RpcClient, RpcReply, RpcRequest
from gatepost.settings import Settings

READ_TIMEOUT_S = 120
"""A working `serve` sends several lines a second, so this much silence means that it is hung."""
LOCK_RETRY_S = 0.25

log = logging.getLogger(__name__)


@contextmanager
def connect(settings: Settings, *, write: bool = False) -> Iterator[RpcClient]:
    """Yields a client for the running `serve`, or one that does the work in this process.

    With `write`, it waits for the data folder's lock. The holder may be a `serve` that is still starting, so
    it looks for the socket again each time.
    """
    has_warned = False
    while (socket := find_server(settings.data)) is None:
        try:
            app = App(settings, write=write)
        except FolderBusy:
            if not has_warned:
                log.warning("Another gatepost command is writing to %s. Waiting for it.", settings.data)
            has_warned = True
            time.sleep(LOCK_RETRY_S)
            continue
        with closing(app):
            yield InProcessClient(app)
        return
    yield SocketClient(socket)


class InProcessClient:
    """Runs each request's handler in this process."""

    def __init__(self, app: App) -> None:
        self._app = app

    def call(self, request: RpcRequest[ResultT], on_progress: OnProgress | None = None) -> ResultT:
        return cast(ResultT, handle(request, self._app, on_progress or (lambda _: None)))


class SocketClient:
    """Sends each request to a running `serve`, over its Unix socket."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket

    def call(self, request: RpcRequest[ResultT], on_progress: OnProgress | None = None) -> ResultT:
        import httpx2  # Slow to import, and not needed without a running `serve`.

        url = f"http://serve/{RPC_VERSION}/{type(request).__name__}"
        result_type = get_type_hints(handle.dispatch(type(request)))["return"]
        reply_type = cast("type[RpcReply[Any]]", RpcReply.__class_getitem__(result_type))
        transport = httpx2.HTTPTransport(uds=str(self._socket), verify=False)  # No TLS, so load no roots.
        lost = "The running gatepost serve stopped before it had answered. Run the command again."
        try:
            with (
                httpx2.Client(transport=transport, timeout=READ_TIMEOUT_S, trust_env=False) as client,
                client.stream("POST", url, content=request.model_dump_json()) as response,
            ):
                if not response.is_success:
                    raise CommandError("The running gatepost serve is another version. Restart it.", FAILED)
                for reply in map(reply_type.model_validate_json, response.iter_lines()):
                    if failure := reply.failure:
                        if failure.bad_input:
                            raise BadInput(failure.message)
                        raise CommandError(failure.message, failure.status)
                    if reply.result:
                        return cast(ResultT, reply.result)
                    if reply.progress and on_progress:
                        on_progress(reply.progress)
        except httpx2.TransportError as error:
            raise CommandError(lost, FAILED) from error
        raise CommandError(lost, FAILED)
