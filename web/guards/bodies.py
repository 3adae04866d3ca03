"""Reads a request's body no further than its limit, and bounds what all those under way hold together."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

import anyio
from fastapi import Request
from starlette.exceptions import HTTPException

MB = 10**6
UNCOUNTED_BYTES = 64_000
"""The server buffers as much for any connection. So large requests never shut out the dashboard's own."""
SILENCE_S = 60.0
"""A sender that has vanished would otherwise keep its room for ever."""


@dataclass(frozen=True)
class BodyLimit:
    what: str
    most_bytes: int
    most_together_bytes: int


JSON = BodyLimit("JSON request", 32 * MB, 64 * MB)
STRANGERS_JSON = BodyLimit("JSON request", 16_000, 0)
PHONES_PICTURE = BodyLimit("picture", 8 * MB, 32 * MB)


class BodyReader:
    """For one request. Its body counts in `held` until this is closed. Only the event loop uses either."""

    def __init__(self, request: Request, held: Counter[BodyLimit]) -> None:
        self._request, self._held, self._own = request, held, Counter[BodyLimit]()

    async def read(self, limit: BodyLimit) -> bytes:
        self._make_room(limit, int(self._request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in self.pieces():
            self._make_room(limit, len(body) + len(piece))
            body += piece
        return bytes(body)

    async def pieces(self) -> AsyncIterator[bytes]:
        """For a handler that keeps none of them in memory."""
        stream = self._request.stream()
        while True:
            with anyio.move_on_after(SILENCE_S) as waiting:
                piece = await anext(stream, None)
            if waiting.cancelled_caught:
                raise HTTPException(408, f"nothing more of the request came for {SILENCE_S:g} s")
            if piece is None:
                return
            yield piece

    def close(self) -> None:
        self._held.subtract(self._own)

    def _make_room(self, limit: BodyLimit, size_bytes: int) -> None:
        if size_bytes > limit.most_bytes:
            raise HTTPException(413, f"this {limit.what} may have at most {_spelt(limit.most_bytes)}")
        more_bytes = size_bytes - self._own[limit]
        if size_bytes <= UNCOUNTED_BYTES or more_bytes <= 0:
            return
        if self._held[limit] + more_bytes > limit.most_together_bytes:
            cause = f"the {limit.what}s under way may have at most {_spelt(limit.most_together_bytes)} in all"
            raise HTTPException(429, cause, {"Retry-After": "5"})
        self._held[limit] += more_bytes
        self._own[limit] = size_bytes


def body_of(request: Request) -> BodyReader:
    reader: BodyReader = request.state.body
    return reader


def _spelt(size_bytes: int) -> str:
    return f"{size_bytes // MB} MB" if size_bytes >= MB else f"{size_bytes // 1000} kB"
