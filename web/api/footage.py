"""Routes for recorded, uploaded and live video."""

import time
from contextlib import ExitStack, closing
from datetime import date, datetime
from typing import Annotated, Self

from fastapi import Query, Response
from pydantic import Field, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.browsing.schemas import DayActivity, Playable, Timeline
from agent.ingest import uploads
from agent.ingest.uploads import Upload
from agent.media.service import ExportDownload
from agent.schemas import Result
from camera.video.path_times import DateOrder
from web.api.common import (
    BoundedStream,
    Chunks,
    EventFilterParams,
    Ids,
    OkResponse,
    RequestBody,
    binary_body,
    response_types,
    send_file,
)
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, api_router
from web.middleware.limits import body_of, limit_concurrency

router = api_router("Footage")
live_router = api_router("Live")

MASK_CHECK_S = 0.5


class UploadsResponse(Result):
    uploads: list[Upload]


class ActivityResponse(Result):
    days: list[DayActivity]


class ExportBody(RequestBody):
    """Either `ids`, or `camera` with `start` and `end`."""

    ids: Ids | None = None
    camera: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    records: bool = Field(False, description="Pack each video with a record of its SHA-256 and times.")

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if {bool(part) for part in (self.camera, self.start, self.end)} != {self.ids is None}:
            raise ValueError("give either ids, or a camera with a start and an end")
        return self


@router.get("/timeline")
def get_timeline(context: Context, day: date | None = None) -> Timeline:
    """Returns each camera's footage, events and gaps on one day in the site's zone, by default today."""
    return context.agent.browsing.timeline(day or context.now().date())


@router.get("/activity")
def get_activity(
    context: Context,
    filters: EventFilterParams,
    last_day: date | None = None,
    days: Annotated[int, Query(ge=1, le=92)] = 7,
) -> ActivityResponse:
    """Counts events by day and hour."""
    return ActivityResponse(
        days=context.agent.browsing.activity(filters, last_day or context.now().date(), days)
    )


@router.get(
    "/footage",
    dependencies=limit_concurrency("footage requests"),
    response_class=Response,
    responses=response_types("video/mp4"),
)
def get_footage(context: Context, camera: str, start: datetime, end: datetime) -> Response:
    """Sends up to an hour of a camera's recording, from the keyframe before `start`, with ranges."""
    return send_file(context, context.agent.span_path(camera, start, end), "video/mp4")


@router.get("/footage/next")
def find_footage(context: Context, camera: str, at: datetime) -> Playable:
    """Finds the footage at that time, or else the next footage after it."""
    return context.agent.browsing.playable(camera, at)


@router.post("/exports", dependencies=limit_concurrency("exports"))
@allow(Access.VIEWER)
def make_export(context: Context, body: ExportBody) -> ExportDownload:
    """Exports up to 50 events, or an hour of one camera. Download it soon, since it is only cached."""
    if body.camera and body.start and body.end:
        return context.agent.downloads.export_span(body.camera, body.start, body.end, records=body.records)
    return context.agent.downloads.export_events(body.ids or [], records=body.records)


@router.get(
    "/exports/{export_id}", response_class=Response, responses=response_types("video/mp4", "application/zip")
)
def get_export(
    context: Context, export_id: str, name: Annotated[str, Query(max_length=200)] = ""
) -> Response:
    """Downloads an export. `name` is the file name to save it under."""
    path = context.agent.downloads.path(export_id)
    media_type = "application/zip" if path.suffix == ".zip" else "video/mp4"
    return send_file(context, path, media_type, (name.removesuffix(path.suffix) or "export") + path.suffix)


@router.get("/uploads")
def list_uploads(context: Context) -> UploadsResponse:
    """Lists uploads, newest first."""
    return UploadsResponse(uploads=context.agent.uploads.all())


@router.post("/uploads", status_code=202, openapi_extra=binary_body("application/octet-stream"))
async def upload_video(
    context: Context,
    name: str,
    camera: str | None = None,
    start: datetime | None = None,
    modified: datetime | None = None,
    date_order: DateOrder | None = None,
    sibling: Annotated[list[str] | None, Query()] = None,
) -> Upload:
    """Uploads a video of at most 16 GB as the body. `name` may include folders, which often give its date.

    `modified` dates a file that has no other time. `date_order` says how to read a date such as 06-07-2025.
    `sibling`, up to 20 times, names other files of the same import.
    """
    if (length := context.request.headers.get("content-length")) is None:
        raise HTTPException(411, "an upload needs a Content-Length")
    if int(length) > uploads.MAX_UPLOAD_BYTES:
        raise HTTPException(413, uploads.TOO_LARGE)
    upload = context.agent.uploads.new(name, camera, start, date_order, sibling or ())
    with ExitStack() as stack:
        file = stack.enter_context(context.agent.uploads.receiving(upload, int(length), modified))
        async for chunk in body_of(context.request).chunks():
            if file.tell() + len(chunk) > int(length):
                raise HTTPException(413, "the upload is longer than its Content-Length")
            await run_in_threadpool(file.write, chunk)
        await run_in_threadpool(stack.close)  # Closing syncs the file to disk.
    return upload


@router.delete("/uploads/{upload_id}")
def cancel_upload(context: Context, upload_id: str) -> OkResponse:
    """Cancels an upload that is still waiting to be analysed."""
    context.agent.uploads.cancel(upload_id)
    return OkResponse()


@live_router.get("/cameras/{camera}/picture", response_class=Response, responses=response_types("image/jpeg"))
def get_picture(context: Context, camera: str) -> Response:
    """Sends the newest frame, with its privacy masks. The status is 204 while there is none."""
    jpeg = context.system.live_image(context.agent.cameras.config(camera).name)
    return Response(jpeg, media_type="image/jpeg") if jpeg else Response(status_code=204)


@live_router.get("/cameras/{camera}/video", response_class=Response, responses=response_types("video/mp4"))
def get_video(context: Context, camera: str) -> Response:
    """Streams the analysed stream as fragmented MP4. A camera with a privacy mask has no live video."""
    config = context.agent.cameras.config(camera)
    if config.layout.privacy or config.is_folder:
        raise HTTPException(409, "a folder, or a camera with a privacy mask, has no live video")
    return BoundedStream(context, "live videos", _until_masked(context, config.key), "video/mp4")


def _until_masked(context: RequestContext, key: str) -> Chunks:
    """Yields live video until the camera is removed or gets a privacy mask."""
    checked_s = time.monotonic()
    with closing(context.system.live_video(key)) as chunks:
        for chunk in chunks:
            if time.monotonic() - checked_s > MASK_CHECK_S:
                checked_s = time.monotonic()
                if not any(
                    each.key == key and not each.layout.privacy for each in context.agent.cameras.configs()
                ):
                    return
            yield chunk
