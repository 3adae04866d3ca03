"""Limits the size, the JSON depth and the concurrency of requests."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import anyio
import numpy as np
from fastapi import Depends, Request, params
from starlette.exceptions import HTTPException

from common.text import MB, format_size

UNCOUNTED_BYTES = 64_000
"""A body this small is not counted, so that large requests never block the dashboard's own."""
READ_TIMEOUT_S = 60.0
"""Without a timeout, a client that has vanished would keep its share of the limit for ever."""

MAX_JSON_DEPTH = 32
MAX_JSON_VALUES = 50_000
"""Each invalid value costs the validator a kilobyte or more."""

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DEPTH_CHUNK = 1 << 20

RequestKind = Literal[
    "update feeds",
    "live videos",
    "questions",
    "previews",
    "CSV exports",
    "chat completions",
    "exports",
    "footage requests",
]


MAX_CONCURRENT: dict[RequestKind, int] = {
    "update feeds": 32,
    "live videos": 16,
    "questions": 4,
    "previews": 2,
    "CSV exports": 2,
    "chat completions": 16,
    "exports": 2,
    "footage requests": 12,
}


@dataclass(frozen=True)
class BodyLimit:
    """The size limit for one body of a kind, and for all such bodies in progress together."""

    what: str
    max_bytes: int
    max_total_bytes: int


JSON_LIMIT = BodyLimit("JSON request", 32 * MB, 64 * MB)
PUBLIC_JSON_LIMIT = BodyLimit("JSON request", 16_000, 0)
PHONE_FRAME_LIMIT = BodyLimit("picture", 8 * MB, 32 * MB)


class BodyReader:
    """Reads one request's body, which counts in `held` until `close`. Only the event loop may use it."""

    def __init__(self, request: Request, held: Counter[BodyLimit]) -> None:
        self._request, self._held, self._reserved = request, held, Counter[BodyLimit]()

    async def read(self, limit: BodyLimit) -> bytes:
        self._reserve(limit, int(self._request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in self.chunks():
            self._reserve(limit, len(body) + len(chunk))
            body += chunk
        return bytes(body)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the body without a size limit, for a handler that does not keep it in memory."""
        stream = self._request.stream()
        while True:
            with anyio.move_on_after(READ_TIMEOUT_S) as timeout:
                chunk = await anext(stream, None)
            if timeout.cancelled_caught:
                raise HTTPException(408, f"nothing more of the request came for {READ_TIMEOUT_S:g} s")
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        self._held.subtract(self._reserved)

    def _reserve(self, limit: BodyLimit, size_bytes: int) -> None:
        if size_bytes > limit.max_bytes:
            raise HTTPException(413, f"this {limit.what} may have at most {format_size(limit.max_bytes)}")
        more_bytes = size_bytes - self._reserved[limit]
        if size_bytes <= UNCOUNTED_BYTES or more_bytes <= 0:
            return
        if self._held[limit] + more_bytes > limit.max_total_bytes:
            cause = (
                f"the {limit.what}s under way may have at most {format_size(limit.max_total_bytes)} in all"
            )
            raise HTTPException(429, cause, {"Retry-After": "5"})
        self._held[limit] += more_bytes
        self._reserved[limit] = size_bytes


def body_of(request: Request) -> BodyReader:
    reader: BodyReader = request.state.body
    return reader


class _ReadRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._read_body = body

    async def body(self) -> bytes:
        return self._read_body


async def with_checked_json(request: Request, limit: BodyLimit) -> Request:
    """Reads the JSON body and checks its size and depth before parsing. Returns a request with that body."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send JSON, with Content-Type: application/json")
    _check_shape(body := await body_of(request).read(limit))
    return _ReadRequest(request, body)


def _check_shape(body: bytes) -> None:
    if b"\0" in body:  # Python would read it as UTF-16, whose depth is not counted here.
        raise HTTPException(400, "the JSON must be in UTF-8")
    # Removing a string briefly costs over 100 bytes, so the count is limited. A key and its value are two.
    without_strings, num_strings = _STRING.subn(b"", body, count=2 * MAX_JSON_VALUES + 1)
    if num_strings > 2 * MAX_JSON_VALUES or without_strings.count(b",") >= MAX_JSON_VALUES:
        raise HTTPException(413, f"JSON may have at most {MAX_JSON_VALUES:,} values")
    if _is_too_deep(without_strings):
        raise HTTPException(400, f"JSON may be at most {MAX_JSON_DEPTH} levels deep")


def _is_too_deep(without_strings: bytes) -> bool:
    steps, depth = np.frombuffer(without_strings.translate(_AS_STEPS, _NOT_BRACKETS), np.int8), 0
    for start in range(0, len(steps), _DEPTH_CHUNK):
        depths = depth + steps[start : start + _DEPTH_CHUNK].cumsum()
        if depths.max() > MAX_JSON_DEPTH:
            return True
        depth = int(depths[-1])
    return False


@contextmanager
def concurrency_slot(request: Request, kind: RequestKind) -> Iterator[None]:
    """Counts a running request of this kind, or raises a 429 if too many are running."""
    running: Counter[RequestKind] = request.app.state.running
    if running[kind] >= MAX_CONCURRENT[kind]:
        raise HTTPException(
            429, f"there may be at most {MAX_CONCURRENT[kind]} {kind} at once", {"Retry-After": "5"}
        )
    running[kind] += 1
    try:
        yield
    finally:
        running[kind] -= 1


def limit_concurrency(kind: RequestKind) -> list[params.Depends]:
    """Returns the dependencies that limit a slow route, whose callers could otherwise take every thread."""

    async def count(request: Request) -> AsyncIterator[None]:
        with concurrency_slot(request, kind):
            yield

    return [Depends(count, scope="function")]
