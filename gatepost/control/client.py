"""Has a running `serve` do a command's work."""

from pathlib import Path

import httpx

from agent.results import Analysis, Answer, Matches
from gatepost.control.replies import Reply, Result
from gatepost.errors import FAILED, CommandError
from gatepost.service import (
    AnalyzeRequest,
    AskRequest,
    Generated,
    GenerateRequest,
    Message,
    OnProgress,
    SearchRequest,
)

SILENCE_S = 120
"""A working `serve` sends several lines a second, so this much silence means that it is stuck."""


class RemoteService:
    def __init__(self, socket: Path) -> None:
        self._socket = socket

    def analyze(self, request: AnalyzeRequest, on_progress: OnProgress) -> Analysis:
        return self._call("analyze", request, Reply[Analysis], on_progress)

    def search(self, request: SearchRequest) -> Matches:
        return self._call("search", request, Reply[Matches])

    def ask(self, request: AskRequest) -> Answer:
        return self._call("ask", request, Reply[Answer])

    def generate(self, request: GenerateRequest) -> Generated:
        return self._call("generate", request, Reply[Generated])

    def _call(
        self, name: str, request: Message, kind: type[Reply[Result]], on_progress: OnProgress | None = None
    ) -> Result:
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
