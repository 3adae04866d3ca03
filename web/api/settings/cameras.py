"""Finding, trying, adding, changing and renaming cameras."""

import base64
from contextlib import closing
from typing import Literal

from fastapi import Response
from pydantic import Field

from agent.cameras.choices import Choices
from agent.cameras.setup import Camera, StoredCamera
from agent.results import CameraStatus, Result
from camera.layout import Layout
from camera.names import camera_key
from web.api.media import gives
from web.api.shapes import Body, Done
from web.context import Context, RequestContext
from web.flows import NDJSON, Flow, Pieces, json_line, with_error_line
from web.guards.access import Access, allow, api_routes
from web.host import FoundCamera
from web.versions import Versions, check_version, unchanged

routes = api_routes("Cameras")

PREVIEW_S = 60.0


class CameraChange(Body):
    """What is left out stays as it is. An empty user, password or substream takes it away."""

    url: str | None = None
    user: str | None = None
    password: str | None = Field(None, repr=False)
    substream_url: str | None = None
    record: Literal["continuous", "events"] | None = None
    audio: bool | None = None
    transport: Literal["tcp", "udp"] | None = None
    mask_recording: bool | None = None

    def as_choices(self) -> Choices:
        login = self.url, self.user, self.password, self.substream_url
        return Choices(*login, self.record, self.audio, self.transport, self.mask_recording)


class CameraTrial(CameraChange):
    url: str


class NewCamera(CameraTrial):
    name: str


class ListedCamera(CameraStatus):
    key: str
    """It stands for the camera in an address."""


class Cameras(Result):
    cameras: list[ListedCamera]
    stored: list[StoredCamera]
    """Those that are not set up: known only from imported files, or removed."""


class NewName(Body):
    name: str
    merge: bool = Field(False, description="Adds it to the camera of that name. This cannot be undone.")


class Renamed(Result):
    name: str
    key: str
    """It changes with the name."""


class Found(Result):
    devices: list[FoundCamera]


@routes.get("/cameras")
def list_cameras(context: Context) -> Cameras:
    """A viewer gets no `faults`, since those name addresses and folders."""
    hidden: dict[str, object] = {} if context.caller.is_admin else {"faults": []}
    found = [each.model_copy(update=hidden) for each in context.agent.camera_status()]
    cameras = [ListedCamera(**each.model_dump(), key=camera_key(each.name)) for each in found]
    return Cameras(cameras=cameras, stored=context.agent.setup.stored())


@routes.post("/cameras", status_code=201)
def add_camera(context: Context, body: NewCamera) -> Camera:
    """It is tried first. One that does not answer is stored all the same, and `faults` says why."""
    return context.agent.setup.add(body.name, body.as_choices())


@routes.post("/cameras/discover")
def discover_cameras(context: Context) -> Found:
    """Asks the local network for ONVIF cameras, for three seconds."""
    return Found(devices=context.host.discover())


@routes.post("/cameras/preview", response_class=Response, responses=gives(NDJSON))
def preview_camera(context: Context, body: CameraTrial) -> Response:
    """Lines of `{"stream": {"codec", "width", "height", "fps"}}`, then of `{"jpeg": base64}` for a minute."""
    return Flow(context, "previews", with_error_line(_preview(context, body.as_choices())), NDJSON)


@routes.get("/cameras/{camera}")
@allow(Access.ADMIN)
def get_camera(context: Context, camera: str) -> Camera:
    """By its key or its name. The password is never given."""
    return context.agent.setup.get(camera)


@routes.patch("/cameras/{camera}")
def change_camera(context: Context, camera: str, body: CameraChange) -> Camera:
    """An address on another host needs the password again."""
    with unchanged(context, lambda versions: versions.camera(context.agent.setup.config(camera))):
        return context.agent.setup.change(camera, body.as_choices())


@routes.post("/cameras/{camera}/rename")
def rename_camera(context: Context, camera: str, body: NewName) -> Renamed:
    """Its events, recordings, masks and rules go with it. A name that is in use needs `merge`."""
    name = context.agent.setup.rename(camera, body.name, merge=body.merge)
    return Renamed(name=name, key=camera_key(name))


@routes.put("/cameras/{camera}/layout")
def draw_layout(context: Context, camera: str, layout: Layout, response: Response) -> Camera:
    """Replaces its zones, lines and masks. Points are fractions of the picture, from its top left."""

    def check(stored: Layout) -> None:
        check_version(context, lambda versions: versions.layout(stored))

    drawn = context.agent.setup.draw(camera, layout, check)
    response.headers["ETag"] = f'"{Versions(context).layout(layout)}"'
    return drawn


@routes.delete("/cameras/{camera}")
def remove_camera(context: Context, camera: str) -> Done:
    """Any camera, also one that is known only from imports. Its footage and events are kept."""
    context.agent.setup.remove(camera)
    return Done()


def _preview(context: RequestContext, chosen: Choices) -> Pieces:
    with closing(context.agent.setup.preview(chosen, PREVIEW_S)) as news:
        for each in news:
            if isinstance(each, bytes):
                yield json_line({"jpeg": base64.b64encode(each).decode()})
            else:
                yield json_line(
                    {"stream": {key: getattr(each, key) for key in ("codec", "width", "height", "fps")}}
                )
