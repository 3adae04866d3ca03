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

from agent.browsing.listing import Listing
from agent.errors import AgentError, NotFound
from agent.query.options import with_options
from agent.validation import sanitize_text, validate_time
from camera.types import Label
from web.context import Context, RequestContext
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
"""The body of a stream. It must yield at least every few seconds, if only b"", so that it can be stopped."""

FILTER_HELP = 'A whole filter as JSON, such as {"labels": ["person"], "except_cameras": ["street"]}.'
UNEXPECTED_ERROR = "the cause is in the output of gatepost serve; gatepost doctor may help"
RECHECK_S = 3.0
NDJSON = "application/x-ndjson"


class RequestBody(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class OkResponse(BaseModel):
    ok: bool = True


def _read_listing(
    context: Context,
    camera: str | None = None,
    label: Label | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    protected: bool | None = None,
    whole: Annotated[str, Query(alias="filter", description=FILTER_HELP)] = "",
) -> Listing:
    start, end = (at and validate_time(at, context.agent.zone) for at in (start, end))
    if start and end:
        end = max(start, end)  # The list is empty.
    cameras, labels = [sanitize_text(camera)] if camera else [], [label] if label else []
    return Listing(
        with_options(context.agent.read_filter(whole), cameras, labels, start, end), protected, start
    )


EventFilterParams = Annotated[Listing, Depends(_read_listing)]


def send_file(context: RequestContext, path: Path, media_type: str, name: str | None = None) -> Response:
    """Sends a file, with support for ranges.

    A browser may cache it but must revalidate it, since a login or a privacy mask may change.
    """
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
    """Returns the OpenAPI `responses` of a route that does not respond with JSON."""
    return {200: {"content": {each: {} for each in media_types}}}


def binary_body(media_type: str) -> dict[str, object]:
    """Returns the OpenAPI request body of a route that reads its own body."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"required": True, "content": content}}


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class BoundedStream(Response):
    """A streaming response that is fed from a thread, and counts towards the limit for its kind.

    It stops when the client disconnects. It is aborted, and then sends `on_abort`, when the caller's token is
    revoked or the server stops.

    An error before the first chunk gets a normal error response. With `delay_status`, that holds until the
    first chunk that is not empty.
    """

    def __init__(
        self,
        context: RequestContext,
        kind: RequestKind,
        chunks: Chunks,
        media_type: str,
        headers: Mapping[str, str] | None = None,
        *,
        delay_status: bool = False,
        on_abort: bytes = b"",
    ) -> None:
        super().__init__(headers={"X-Accel-Buffering": "no", **(headers or {})}, media_type=media_type)
        del self.headers["content-length"]
        self._context, self._kind, self._chunks = context, kind, chunks
        self._on_abort, self._is_aborted = on_abort, False
        self._delay_status, self._checked_s = delay_status, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with concurrency_slot(self._context.request, self._kind):
            await self._send_all(receive, send)

    async def _send_all(self, receive: Receive, send: Send) -> None:
        # It has its own limiter, or a few open tabs would use up the threads that render pages.
        limiter, disconnected = anyio.CapacityLimiter(1), asyncio.ensure_future(_wait_for_disconnect(receive))
        try:
            chunk = await anyio.to_thread.run_sync(self._next, limiter=limiter)
            while self._delay_status and chunk == b"" and not disconnected.done():
                chunk = await anyio.to_thread.run_sync(self._next, limiter=limiter)
            if self._delay_status and not chunk:
                raise HTTPException(503, "the request was stopped before it was answered")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while chunk is not None and not disconnected.done():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await anyio.to_thread.run_sync(self._next, limiter=limiter)
            await send({"type": "http.response.body", "body": self._on_abort if self._is_aborted else b""})
        finally:
            disconnected.cancel()
            await anyio.to_thread.run_sync(self._chunks.close, limiter=limiter)

    def _next(self) -> bytes | None:
        context = self._context
        self._is_aborted = context.dashboard.stopping.is_set()
        if not self._is_aborted and time.monotonic() - self._checked_s >= RECHECK_S:
            self._checked_s = time.monotonic()
            self._is_aborted = context.agent.tokens.authenticate(context.secret or "") != context.caller
        return None if self._is_aborted else next(self._chunks, None)


def with_error_line(chunks: Chunks) -> Chunks:
    """Turns an error in a stream of JSON lines into a last line, since the status has been sent."""
    try:
        yield next(chunks, b"")
        try:
            yield from chunks
        except AgentError as error:
            yield json_line({"error": str(error)})
        except Exception:
            log.exception("A response failed after it had started")
            yield json_line({"error": UNEXPECTED_ERROR})
    finally:
        chunks.close()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        log.debug("Ignoring the body of a request for a stream")
