"""Runs other processes' requests inside `serve`, and streams the replies as lines of JSON."""

import asyncio
import json
import logging
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse

from agent.errors import BadInput
from agent.schemas import Progress
from gatepost.app import App
from gatepost.errors import FAILED, CommandError, explain
from gatepost.rpc.handlers import handle, request_types
from gatepost.rpc.messages import RPC_VERSION, AnalyzeRequest, RpcFailure, RpcReply, RpcRequest
from web.app import NO_TELEMETRY

PROGRESS_INTERVAL_S = 0.2

log = logging.getLogger(__name__)


def create_rpc_app(
    app: App, threads: Executor, import_thread: Executor, stopping: threading.Event
) -> FastAPI:
    """Returns the application behind `serve.sock`.

    Imports run on a thread of their own, because it lowers its priority and cannot raise it again.
    """
    api, kinds = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY), request_types()

    @api.post(f"/{RPC_VERSION}/{{name}}")
    async def respond(name: str, http: Request) -> StreamingResponse:
        if name not in kinds:
            raise HTTPException(404)
        request = kinds[name].model_validate_json(await http.body())
        executor = import_thread if isinstance(request, AnalyzeRequest) else threads
        replies = _RunningCall(app, request, stopping).replies(executor)
        return StreamingResponse(replies, media_type="application/x-ndjson")

    return api


class _RunningCall:
    """One request on a thread. Only its latest progress is kept, so a slow client costs no memory."""

    def __init__(self, app: App, request: RpcRequest[Any], stopping: threading.Event) -> None:
        self._app, self._request, self._stopping = app, request, stopping
        self._disconnected = threading.Event()
        self._progress: Progress | None = None

    async def replies(self, executor: Executor) -> AsyncIterator[str]:
        outcome = asyncio.wrap_future(executor.submit(self._run))
        try:
            while not (await asyncio.wait([outcome], timeout=PROGRESS_INTERVAL_S))[0]:
                yield _as_line(RpcReply(progress=self._progress))
            yield _as_line(outcome.result())
        finally:
            self._disconnected.set()

    def _run(self) -> RpcReply[Any]:
        try:
            self._raise_if_cancelled()
            return RpcReply[Any](result=handle(self._request, self._app, self._on_progress))
        except Exception as error:
            log.debug("A command failed", exc_info=True)
            explained = explain(error)
            message = str(explained).encode(errors="replace").decode()
            failure = RpcFailure(
                message=message, status=explained.status, bad_input=isinstance(error, BadInput)
            )
            return RpcReply(failure=failure)

    def _on_progress(self, progress: Progress) -> None:
        self._raise_if_cancelled()
        self._progress = progress

    def _raise_if_cancelled(self) -> None:
        if self._disconnected.is_set() or self._stopping.is_set():
            raise CommandError("The running gatepost serve was stopped. Run the command again.", FAILED)


def _as_line(reply: RpcReply[Any]) -> str:
    # As ASCII, because the client also splits lines at characters such as U+2028.
    return json.dumps(reply.model_dump(mode="json")) + "\n"
