"""Answers other processes' commands with this process's service."""

import asyncio
import json
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from agent.schemas import Progress
from gatepost.errors import FAILED, CommandError
from gatepost.rpc.kinds import KINDS
from gatepost.rpc.messages import AnalyzeRequest, OnProgress, RpcClient, RpcFailure, RpcReply
from web.app import NO_TELEMETRY

REPORT_EVERY_S = 0.2

log = logging.getLogger(__name__)


class _RunningCall:
    """One piece of work on a thread. Only its latest progress is kept, so a slow client costs no memory."""

    def __init__(self, work: Callable[[OnProgress], BaseModel], stopping: threading.Event) -> None:
        self._work = work
        self._stopping = stopping
        self._abandoned = threading.Event()
        self._progress: Progress | None = None

    async def replies(self, threads: Executor) -> AsyncIterator[str]:
        outcome = asyncio.wrap_future(threads.submit(self._run))
        try:
            while not (await asyncio.wait([outcome], timeout=REPORT_EVERY_S))[0]:
                yield _line(RpcReply(progress=self._progress))
            yield _line(outcome.result())
        finally:
            self._abandoned.set()

    def _run(self) -> RpcReply[Any]:
        try:
            self._check_still_wanted()
            return RpcReply[Any](result=self._work(self._note))
        except Exception as error:
            log.debug("A command failed", exc_info=True)
            return RpcReply(failure=RpcFailure.of(error))

    def _note(self, progress: Progress) -> None:
        self._check_still_wanted()
        self._progress = progress

    def _check_still_wanted(self) -> None:
        if self._abandoned.is_set() or self._stopping.is_set():
            raise CommandError("The running gatepost serve was stopped. Run the command again.", FAILED)


def _line(reply: RpcReply[Any]) -> str:
    # As ASCII, because the reader also takes U+2028 and its like for ends of lines.
    return json.dumps(reply.model_dump(mode="json")) + "\n"


def create_rpc_app(
    service: RpcClient, threads: Executor, import_thread: Executor, stopping: threading.Event
) -> FastAPI:
    """Imports have a thread to themselves, because it gives up its priority for good."""
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)

    @app.post("/{name}")
    async def respond(name: str, http: Request) -> StreamingResponse:
        if name not in KINDS:
            raise HTTPException(404)
        request: Any = KINDS[name].model_validate_json(await http.body())
        call = _RunningCall(lambda on_progress: service.call(request, on_progress), stopping)
        replies = call.replies(import_thread if isinstance(request, AnalyzeRequest) else threads)
        return StreamingResponse(replies, media_type="application/x-ndjson")

    return app
