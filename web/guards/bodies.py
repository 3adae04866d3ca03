"""Reads a request's body no further than its limit."""

import re

import numpy as np
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import Message

MOST_JSON_BYTES, MOST_LEVELS = 32 * 10**6, 32
MOST_VALUES = 50_000
"""Each that is wrong costs the validator a kilobyte or more."""
MOST_STRANGERS_BYTES = 16 * 10**3

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_CHUNK = 1 << 20


async def read_body(request: Request, most_bytes: int, what: str) -> bytes:
    limit = f"{most_bytes // 10**6} MB" if most_bytes >= 10**6 else f"{most_bytes // 10**3} kB"
    too_large, body = HTTPException(413, f"{what} may have at most {limit}"), bytearray()
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    async for piece in request.stream():
        body += piece
        if len(body) > most_bytes:
            raise too_large
    return bytes(body)


async def with_checked_json(request: Request, most_bytes: int) -> Request:
    """The same request, ready to be read again."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send JSON, with Content-Type: application/json")
    body = await read_body(request, most_bytes, "this JSON request")
    if b"\0" in body:  # Python would read it as UTF-16, whose depth is not counted here.
        raise HTTPException(400, "the JSON must be in UTF-8")
    if (bare := _STRING.sub(b"", body)).count(b",") >= MOST_VALUES:
        raise HTTPException(413, f"JSON may have at most {MOST_VALUES:,} values")
    if _is_too_deep(bare):
        raise HTTPException(400, f"JSON may be at most {MOST_LEVELS} levels deep")

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    return Request(request.scope, replay)


def _is_too_deep(bare: bytes) -> bool:
    steps, depth = np.frombuffer(bare.translate(_AS_STEPS, _NOT_BRACKETS), np.int8), 0
    for start in range(0, len(steps), _CHUNK):
        depths = depth + steps[start : start + _CHUNK].cumsum()
        if depths.max() > MOST_LEVELS:
            return True
        depth = int(depths[-1])
    return False
