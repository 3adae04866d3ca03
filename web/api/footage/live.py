"""Live pictures and video."""

import time
from contextlib import closing

from fastapi import Response
from starlette.exceptions import HTTPException

from web.api.media import gives
from web.context import Context, RequestContext
from web.flows import Flow, Pieces
from web.guards.access import api_routes

routes = api_routes("Live")

MASK_CHECK_S = 0.5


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
