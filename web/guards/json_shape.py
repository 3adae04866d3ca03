"""Refuses JSON that is too deep or has too many values, before a parser builds any of it."""

import re

import numpy as np
from fastapi import Request
from starlette.exceptions import HTTPException

from web.guards.bodies import BodyLimit, body_of

MOST_LEVELS = 32
MOST_VALUES = 50_000
"""Each that is wrong costs the validator a kilobyte or more."""

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_CHUNK = 1 << 20


class _ReadRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._read_body = body

    async def body(self) -> bytes:
        return self._read_body


async def with_checked_json(request: Request, limit: BodyLimit) -> Request:
    """The same request, ready to be read again."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send JSON, with Content-Type: application/json")
    _check_shape(body := await body_of(request).read(limit))
    return _ReadRequest(request, body)


def _check_shape(body: bytes) -> None:
    if b"\0" in body:  # Python would read it as UTF-16, whose depth is not counted here.
        raise HTTPException(400, "the JSON must be in UTF-8")
    # Each string that is taken out costs over 100 bytes meanwhile. A value and its key are two.
    bare, num_strings = _STRING.subn(b"", body, count=2 * MOST_VALUES + 1)
    if num_strings > 2 * MOST_VALUES or bare.count(b",") >= MOST_VALUES:
        raise HTTPException(413, f"JSON may have at most {MOST_VALUES:,} values")
    if _is_too_deep(bare):
        raise HTTPException(400, f"JSON may be at most {MOST_LEVELS} levels deep")


def _is_too_deep(bare: bytes) -> bool:
    steps, depth = np.frombuffer(bare.translate(_AS_STEPS, _NOT_BRACKETS), np.int8), 0
    for start in range(0, len(steps), _CHUNK):
        depths = depth + steps[start : start + _CHUNK].cumsum()
        if depths.max() > MOST_LEVELS:
            return True
        depth = int(depths[-1])
    return False
