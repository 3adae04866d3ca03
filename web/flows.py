"""Responses that last: each is fed from a thread, is bounded in number, and ends with its caller's key."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Generator, Mapping
from typing import Literal

import anyio
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from agent.errors import AgentError
from web.context import RequestContext

Kind = Literal["update feeds", "live videos", "questions", "previews", "CSV exports"]
Pieces = Generator[bytes, None, None]
"""It gives b"" at least every few seconds, so that it can be ended."""

MOST_AT_ONCE: dict[Kind, int] = {
    "update feeds": 32,
    "live videos": 16,
    "questions": 4,
    "previews": 2,
    "CSV exports": 2,
}
RECHECK_S = 3.0
NDJSON = "application/x-ndjson"

log = logging.getLogger(__name__)


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Flow(Response):
    """An error before the first piece is answered as any other is."""

    def __init__(
        self,
        context: RequestContext,
        kind: Kind,
        pieces: Pieces,
        media_type: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(headers={"X-Accel-Buffering": "no", **(headers or {})}, media_type=media_type)
        del self.headers["content-length"]
        self._context, self._kind, self._pieces = context, kind, pieces
        self._checked_s = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        running: Counter[Kind] = self._context.request.app.state.flows
        if running[self._kind] >= MOST_AT_ONCE[self._kind]:
            cause = f"there may be at most {MOST_AT_ONCE[self._kind]} {self._kind} at once"
            raise HTTPException(429, cause, {"Retry-After": "5"})
        running[self._kind] += 1
        # A thread of its own, or a few open tabs would take those that pages are made on.
        own, gone = anyio.CapacityLimiter(1), asyncio.ensure_future(_disconnection(receive))
        try:
            piece = await anyio.to_thread.run_sync(self._next, limiter=own)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None and not gone.done():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anyio.to_thread.run_sync(self._next, limiter=own)
            await send({"type": "http.response.body"})
        finally:
            gone.cancel()
            try:
                await anyio.to_thread.run_sync(self._pieces.close, limiter=own)
            finally:
                running[self._kind] -= 1

    def _next(self) -> bytes | None:
        context = self._context
        if context.dashboard.stopping.is_set():
            return None
        if time.monotonic() - self._checked_s >= RECHECK_S:
            self._checked_s = time.monotonic()
            if context.agent.keys.caller(context.secret or "") != context.caller:
                return None
        return next(self._pieces, None)


def with_error_line(pieces: Pieces) -> Pieces:
    """For lines of JSON, whose status has been sent by the time that they fail."""
    try:
        yield next(pieces, b"")
        try:
            yield from pieces
        except AgentError as error:
            yield json_line({"error": str(error)})
    finally:
        pieces.close()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        log.debug("Ignoring the body of a request for a stream")
