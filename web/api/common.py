"""Parameter types, and file and stream responses, that the routes share."""

import asyncio
import json
import logging
import time
from collections.abc import Generator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import Depends, Query, Response
from fastapi import Path as PathParam
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from agent.browsing.service import ListFilter
from agent.errors import AgentError, NotFound
from camera.types import Label
from web.context import RequestContext
from web.middleware.limits import RequestKind, concurrency_slot

log = logging.getLogger(__name__)

MAX_ID = 2**63 - 1
MAX_ITEMS = 500

Id = Annotated[int, PathParam(ge=0, le=MAX_ID)]
AnyId = Annotated[int, Field(ge=0, le=MAX_ID)]
Ids = Annotated[list[AnyId], Field(min_length=1, max_length=MAX_ITEMS)]
Limit = Annotated[int, Query(ge=1, le=MAX_ITEMS)]
Cursor = Annotated[str | None, Query(description="The `next_cursor` of the page before.")]

Chunks = Generator[bytes, None, None]
"""It gives b"" at least every few seconds, so that it can be ended."""

UNEXPECTED_ERROR = "the cause is in the output of gatepost serve; gatepost doctor may help"
RECHECK_S = 3.0
NDJSON = "application/x-ndjson"

# MERGED
# The parts that many requests and answers share.


class RequestBody(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class OkResponse(BaseModel):
    ok: bool = True


async def _wanted(
    camera: str | None = None,
    label: Label | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    protected: bool | None = None,
) -> ListFilter:
    return ListFilter(camera, label, start, end, protected)


EventFilterParams = Annotated[ListFilter, Depends(_wanted)]

# MERGED
# Bodies that are not JSON: sending a file, and describing the routes that take or give one.


def send_file(context: RequestContext, path: Path, media_type: str, name: str | None = None) -> Response:
    """In ranges if asked. A browser may keep it, but must ask first, since a login or a mask may change."""
    try:
        status = path.stat()
    except FileNotFoundError:
        raise NotFound("that file has just been removed") from None
    headers = {"Cache-Control": "private, no-cache"}
    response = FileResponse(path, headers=headers, media_type=media_type, filename=name, stat_result=status)
    if context.request.headers.get("if-none-match") == response.headers["etag"]:
        return Response(status_code=304, headers=headers | {"ETag": response.headers["etag"]})
    return response


def response_types(*media_types: str) -> dict[int | str, dict[str, object]]:
    """For the description of a route that does not answer in JSON."""
    return {200: {"content": {each: {} for each in media_types}}}


def binary_body(media_type: str) -> dict[str, object]:
    """Likewise, for one that reads its own body."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"required": True, "content": content}}


# MERGED
# Responses that last: each is fed from a thread, is bounded in number, and ends with its caller's key.


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class BoundedStream(Response):
    """An error before the first piece is answered as any other is.

    If it `holds_status`, empty pieces do not count as that. `farewell` is sent if it is ended early.
    """

    def __init__(
        self,
        context: RequestContext,
        kind: RequestKind,
        pieces: Chunks,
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
        with concurrency_slot(self._context.request, self._kind):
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
            self._is_cut = context.agent.tokens.authenticate(context.secret or "") != context.caller
        return None if self._is_cut else next(self._pieces, None)


def with_error_line(pieces: Chunks) -> Chunks:
    """For lines of JSON, whose status has been sent by the time that they fail."""
    try:
        yield next(pieces, b"")
        try:
            yield from pieces
        except AgentError as error:
            yield json_line({"error": str(error)})
        except Exception:
            log.exception("An answer failed after it had begun")
            yield json_line({"error": UNEXPECTED_ERROR})
    finally:
        pieces.close()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        log.debug("Ignoring the body of a request for a stream")
