"""The parts that many requests and answers share."""

from datetime import datetime
from pathlib import Path as FilePath
from typing import Annotated

from fastapi import Depends, Path, Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field

from agent.browsing.browser import Wanted
from agent.errors import NotFound
from camera.labels import Label
from web.context import RequestContext

LARGEST_ID = 2**63 - 1
MOST_AT_ONCE = 500

Id = Annotated[int, Path(ge=0, le=LARGEST_ID)]
AnyId = Annotated[int, Field(ge=0, le=LARGEST_ID)]
Ids = Annotated[list[AnyId], Field(min_length=1, max_length=MOST_AT_ONCE)]
Limit = Annotated[int, Query(ge=1, le=MOST_AT_ONCE)]
Cursor = Annotated[str | None, Query(description="The `next_cursor` of the page before.")]


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Done(BaseModel):
    ok: bool = True


async def _wanted(
    camera: str | None = None,
    label: Label | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    protected: bool | None = None,
) -> Wanted:
    return Wanted(camera, label, start, end, protected)


Filter = Annotated[Wanted, Depends(_wanted)]


def send_file(context: RequestContext, path: FilePath, media_type: str, name: str | None = None) -> Response:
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


def gives(*media_types: str) -> dict[int | str, dict[str, object]]:
    """For the description of a route that does not answer in JSON."""
    return {200: {"content": {each: {} for each in media_types}}}


def takes(media_type: str) -> dict[str, object]:
    """Likewise, for one that reads its own body."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"required": True, "content": content}}
