"""Bodies that are not JSON: sending a file, and describing the routes that take or give one."""

from pathlib import Path

from fastapi import Response
from fastapi.responses import FileResponse

from agent.errors import NotFound
from web.context import RequestContext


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


def gives(*media_types: str) -> dict[int | str, dict[str, object]]:
    """For the description of a route that does not answer in JSON."""
    return {200: {"content": {each: {} for each in media_types}}}


def takes(media_type: str) -> dict[str, object]:
    """Likewise, for one that reads its own body."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"required": True, "content": content}}
