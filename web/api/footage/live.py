"""Live pictures and video going out, and a phone's pictures coming in."""

import time
from contextlib import closing

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.errors import BadInput, NotFound
from agent.results import Result
from camera.ffmpeg import MAX_SIDE
from camera.sources.jpegs import JpegSplitter
from web.api.shapes import gives, takes
from web.context import Context, RequestContext
from web.flows import Flow, Pieces
from web.guards.access import Access, allow, api_routes
from web.guards.bodies import PHONES_PICTURE, body_of

routes = api_routes("Live")

MASK_CHECK_S = 0.5


class Received(Result):
    camera: str


@routes.get("/cameras/{camera}/picture", response_class=Response, responses=gives("image/jpeg"))
def get_picture(context: Context, camera: str) -> Response:
    """The newest, with its privacy masks. The status is 204 while there is none."""
    jpeg = context.host.picture(context.agent.setup.config(camera).name)
    return Response(jpeg, media_type="image/jpeg") if jpeg else Response(status_code=204)


@routes.get("/cameras/{camera}/video", response_class=Response, responses=gives("video/mp4"))
def get_video(context: Context, camera: str) -> Response:
    """Fragmented MP4, copied from the stream that is watched. A camera with a privacy mask has none."""
    config = context.agent.setup.config(camera)
    if config.layout.privacy or config.is_folder:
        raise HTTPException(409, "a folder, or a camera with a privacy mask, has no live video")
    return Flow(context, "live videos", _until_masked(context, config.key), "video/mp4")


@routes.post("/phone/pictures", openapi_extra=takes("image/jpeg"))
@allow(Access.PHONE)
async def send_picture(context: Context) -> Received:
    """One JPEG from a paired phone. This is all that its token can do."""
    return await run_in_threadpool(_hand_in, context, await body_of(context.request).read(PHONES_PICTURE))


def _until_masked(context: RequestContext, key: str) -> Pieces:
    checked_s = time.monotonic()
    with closing(context.host.video(key)) as pieces:
        for piece in pieces:
            if time.monotonic() - checked_s > MASK_CHECK_S:
                checked_s = time.monotonic()
                if not any(
                    each.key == key and not each.layout.privacy for each in context.agent.setup.configs()
                ):
                    return
            yield piece


def _hand_in(context: RequestContext, data: bytes) -> Received:
    try:
        config = context.agent.setup.config(context.caller.name)
    except NotFound:
        config = None
    if config is None or not config.is_phone:
        raise HTTPException(401, "this phone's camera has been removed", {"WWW-Authenticate": "Bearer"})
    if (picture := next(JpegSplitter().feed(data), None)) is None:
        raise BadInput("that is not a whole JPEG picture")
    if max(picture.width, picture.height) > MAX_SIDE:
        raise BadInput(f"a picture may have at most {MAX_SIDE} x {MAX_SIDE} pixels")
    context.host.hand_in(config.key, picture)
    return Received(camera=config.name)
