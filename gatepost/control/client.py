"""Has a running `serve` do a command's work."""

from pathlib import Path

import httpx

from gatepost.control.replies import Reply
from gatepost.errors import FAILED, CommandError
from gatepost.requests.base import OnProgress, Request, Result

SILENCE_S = 120
"""A working `serve` sends several lines a second, so this much silence means that it is stuck."""


class RemoteService:
    def __init__(self, socket: Path) -> None:
        self._socket = socket

    def call(self, request: Request[Result], on_progress: OnProgress | None = None) -> Result:
        name, kind = type(request).__name__, Reply.holding(request.result_type())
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
