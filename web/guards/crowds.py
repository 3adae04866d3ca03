"""Bounds how many of each slow or lasting kind of request run at once."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Literal

from fastapi import Depends, Request, params
from starlette.exceptions import HTTPException

Kind = Literal[
    "update feeds",
    "live videos",
    "questions",
    "previews",
    "CSV exports",
    "chat completions",
    "exports",
    "cuts of footage",
]


MOST_AT_ONCE: dict[Kind, int] = {
    "update feeds": 32,
    "live videos": 16,
    "questions": 4,
    "previews": 2,
    "CSV exports": 2,
    "chat completions": 16,
    "exports": 2,
    "cuts of footage": 12,
}


@contextmanager
def counted(request: Request, kind: Kind) -> Iterator[None]:
    running: Counter[Kind] = request.app.state.running
    if running[kind] >= MOST_AT_ONCE[kind]:
        raise HTTPException(
            429, f"there may be at most {MOST_AT_ONCE[kind]} {kind} at once", {"Retry-After": "5"}
        )
    running[kind] += 1
    try:
        yield
    finally:
        running[kind] -= 1


def bounded(kind: Kind) -> list[params.Depends]:
    """The dependencies of a slow route, whose callers could otherwise take every thread."""

    async def count(request: Request) -> AsyncIterator[None]:
        with counted(request, kind):
            yield

    return [Depends(count, scope="function")]
