"""Takes video files to analyse."""

from contextlib import ExitStack
from datetime import datetime
from typing import Annotated

from fastapi import Query
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.imports import uploads
from agent.imports.uploads import Upload
from agent.results import Result
from camera.video.path_times import DateOrder
from web.api.media import takes
from web.api.shapes import Done
from web.context import Context
from web.guards.access import api_routes
from web.guards.bodies import body_of

routes = api_routes("Footage")


class Uploads(Result):
    uploads: list[Upload]


@routes.get("/uploads")
def list_uploads(context: Context) -> Uploads:
    """Newest first."""
    return Uploads(uploads=context.agent.uploads.all())


@routes.post("/uploads", status_code=202, openapi_extra=takes("application/octet-stream"))
async def upload_video(
    context: Context,
    name: str,
    camera: str | None = None,
    start: datetime | None = None,
    modified: datetime | None = None,
    date_order: DateOrder | None = None,
    sibling: Annotated[list[str] | None, Query()] = None,
) -> Upload:
    """The body is the file, of at most 16 GB. `name` may include folders, which often give its date.

    `modified` dates a file that says nothing of its own time. `date_order` says how to read a date such as
    06-07-2025. `sibling`, up to 20 times, names other files of the same import.
    """
    if (length := context.request.headers.get("content-length")) is None:
        raise HTTPException(411, "an upload needs a Content-Length")
    if int(length) > uploads.MOST_BYTES:
        raise HTTPException(413, uploads.TOO_LARGE)
    upload = context.agent.uploads.new(name, camera, start, date_order, sibling or ())
    with ExitStack() as stack:
        file = stack.enter_context(context.agent.uploads.receiving(upload, int(length), modified))
        async for piece in body_of(context.request).pieces():
            if file.tell() + len(piece) > int(length):
                raise HTTPException(413, "the upload is longer than its Content-Length")
            await run_in_threadpool(file.write, piece)
        await run_in_threadpool(stack.close)  # It waits for the disk.
    return upload


@routes.delete("/uploads/{upload_id}")
def cancel_upload(context: Context, upload_id: str) -> Done:
    """Only while it waits."""
    context.agent.uploads.cancel(upload_id)
    return Done()
