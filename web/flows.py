"""Responses that last: each is fed from a thread, is bounded in number, and ends with its caller's key."""

import asyncio
import json
import logging
import time
from collections.abc import Generator, Mapping

import anyio
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from agent.errors import AgentError
from web.context import RequestContext
from web.guards.crowds import Kind, counted

Pieces = Generator[bytes, None, None]
"""It gives b"" at least every few seconds, so that it can be ended."""

UNEXPECTED = "the cause is in the output of gatepost serve; gatepost doctor may help"
RECHECK_S = 3.0
NDJSON = "application/x-ndjson"

log = logging.getLogger(__name__)


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Flow(Response):
    """An error before the first piece is answered as any other is.

    If it `holds_status`, empty pieces do not count as that. `farewell` is sent if it is ended early.
    """

    def __init__(
        self,
        context: RequestContext,
        kind: Kind,
        pieces: Pieces,
        media_type: str,
        headers: Mapping[str, str] | None = None,
        *,
        holds_status: bool = False,
        farewell: bytes = b"",
    ) -> None:
        super().__init__(headers={"X-Accel-Buffering": "no", **(headers or {})}, media_type=media_type)
        del self.headers["content-length"]
        self._context, self._kind, self._pieces = context, kind, pieces
        self._farewell, self._is_cut = farewell, False
        self._holds_status, self._checked_s = holds_status, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with counted(self._context.request, self._kind):
            await self._send_all(receive, send)

    async def _send_all(self, receive: Receive, send: Send) -> None:
        # A thread of its own, or a few open tabs would take those that pages are made on.
        own, gone = anyio.CapacityLimiter(1), asyncio.ensure_future(_disconnection(receive))
        try:
            piece = await anyio.to_thread.run_sync(self._next, limiter=own)
            while self._holds_status and piece == b"" and not gone.done():
                piece = await anyio.to_thread.run_sync(self._next, limiter=own)
            if self._holds_status and not piece:
                raise HTTPException(503, "the request was ended before it had been answered")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None and not gone.done():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anyio.to_thread.run_sync(self._next, limiter=own)
            await send({"type": "http.response.body", "body": self._farewell * self._is_cut})
        finally:
            gone.cancel()
            await anyio.to_thread.run_sync(self._pieces.close, limiter=own)

    def _next(self) -> bytes | None:
        context = self._context
        self._is_cut = context.dashboard.stopping.is_set()
        if not self._is_cut and time.monotonic() - self._checked_s >= RECHECK_S:
            self._checked_s = time.monotonic()
            self._is_cut = context.agent.keys.caller(context.secret or "") != context.caller
        return None if self._is_cut else next(self._pieces, None)


def with_error_line(pieces: Pieces) -> Pieces:
    """For lines of JSON, whose status has been sent by the time that they fail."""
    try:
        yield next(pieces, b"")
        try:
            yield from pieces
        except AgentError as error:
            yield json_line({"error": str(error)})
        except Exception:
            log.exception("An answer failed after it had begun")
            yield json_line({"error": UNEXPECTED})
    finally:
        pieces.close()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        log.debug("Ignoring the body of a request for a stream")
