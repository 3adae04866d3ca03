"""Sends a command's requests to a running `serve`, or handles them in this process."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from agent.errors import FolderBusy
from gatepost.app import App
from gatepost.errors import FAILED, CommandError
from gatepost.instance import find_server
from gatepost.rpc.messages import OnProgress, ResultT, RpcClient, RpcReply, RpcRequest
from gatepost.settings import Settings

log = logging.getLogger(__name__)

SILENCE_S = 120
"""A working `serve` sends several lines a second, so this much silence means that it is stuck."""

RETRY_S = 0.25

# MERGED
# Has a running `serve` do a command's work.


class SocketClient:
    def __init__(self, socket: Path) -> None:
        self._socket = socket

    def call(self, request: RpcRequest[ResultT], on_progress: OnProgress | None = None) -> ResultT:
        name, kind = type(request).__name__, RpcReply.holding(request.result_type())
        transport = httpx.HTTPTransport(uds=str(self._socket), verify=False)  # No TLS, so load no roots.
        lost = "The running gatepost serve stopped before it had answered. Run the command again."
        try:
            with (
                httpx.Client(transport=transport, timeout=SILENCE_S, trust_env=False) as client,
                client.stream("POST", f"http://serve/{name}", content=request.model_dump_json()) as response,
            ):
                if not response.is_success:
                    raise CommandError("The running gatepost serve is another version. Restart it.", FAILED)
                for reply in map(kind.model_validate_json, response.iter_lines()):
                    if reply.failure:
                        raise reply.failure.as_error()
                    if reply.result:
                        return reply.result
                    if reply.progress and on_progress:
                        on_progress(reply.progress)
        except httpx.TransportError as error:
            raise CommandError(lost, FAILED) from error
        raise CommandError(lost, FAILED)


# MERGED
# Finds who should do a command's work: a running `serve` if there is one, or else this process.


@contextmanager
def connect(settings: Settings, *, write: bool = False) -> Iterator[RpcClient]:
    found = _open_or_find_serve(settings, write=write)
    if isinstance(found, App):
        with closing(found):
            yield found
    else:
        yield SocketClient(found)


def _open_or_find_serve(settings: Settings, *, write: bool) -> App | Path:
    """The local service, or a running `serve`'s socket.

    A writer waits for the lock. Its holder may be a `serve` that is still starting, so each try looks for
    the socket again.
    """
    announced = False
    while (socket := find_server(settings.data)) is None:
        try:
            return App(settings, write=write)
        except FolderBusy:
            if not announced:
                log.warning("Another gatepost command is writing to %s. Waiting for it.", settings.data)
            announced = True
            time.sleep(RETRY_S)
    return socket
