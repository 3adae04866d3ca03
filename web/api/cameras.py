"""Routes that set up cameras and phones."""

import base64
from contextlib import closing
from typing import Literal

import segno
from fastapi import Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.cameras.service import Camera, CameraCertificates, CameraUpdate, StoredCamera
from agent.errors import BadInput
from agent.schemas import CameraStatus, Result
from camera.ffmpeg import MAX_SIDE
from camera.layout import Layout
from camera.names import camera_key
from camera.sources.jpeg import JpegSplitter
from web.api.common import (
    NDJSON,
    BoundedStream,
    Chunks,
    OkResponse,
    RequestBody,
    binary_body,
    json_line,
    response_types,
    with_error_line,
)
from web.context import Context, OnvifDevice, RequestContext
from web.hosts import hostname_of, parse_ip
from web.middleware.auth import Access, allow, api_router
from web.middleware.limits import PHONE_FRAME_LIMIT, body_of
from web.versions import Versions, check_version, require_version

router = api_router("Cameras")
phone_router = api_router("Phones")

PREVIEW_S = 60.0


class CameraChangeBody(RequestBody):
    """Changes to a camera. An omitted field stays. An empty user, password or substream removes it."""

    url: str | None = None
    user: str | None = None
    password: str | None = Field(None, repr=False)
    substream_url: str | None = None
    record: Literal["continuous", "events"] | None = None
    audio: bool | None = None
    transport: Literal["tcp", "udp"] | None = None
    mask_recording: bool | None = None

    def as_update(self) -> CameraUpdate:
        login = self.url, self.user, self.password, self.substream_url
        return CameraUpdate(*login, self.record, self.audio, self.transport, self.mask_recording)


class CameraPreviewBody(CameraChangeBody):
    url: str


class NewCameraBody(CameraPreviewBody):
    name: str


class ListedCamera(CameraStatus):
    key: str
    """It identifies the camera in a URL."""


class CamerasResponse(Result):
    cameras: list[ListedCamera]
    stored: list[StoredCamera]
    """Cameras that are not set up: known only from imported files, or removed."""


class RenameBody(RequestBody):
    name: str
    merge: bool = Field(False, description="Adds it to the camera of that name. This cannot be undone.")


class RenameResponse(Result):
    name: str
    key: str
    """It changes with the name."""


class DiscoveryResponse(Result):
    devices: list[OnvifDevice]


@router.get("/cameras")
def list_cameras(context: Context) -> CamerasResponse:
    """Lists the cameras. A viewer gets no `faults`, since those name addresses and folders."""
    hidden: dict[str, object] = {} if context.caller.is_admin else {"faults": []}
    found = [each.model_copy(update=hidden) for each in context.agent.camera_status()]
    cameras = [ListedCamera(**each.model_dump(), key=camera_key(each.name)) for each in found]
    return CamerasResponse(cameras=cameras, stored=context.agent.cameras.stored())


@router.post("/cameras", status_code=201)
def add_camera(context: Context, body: NewCameraBody) -> Camera:
    """Tests a camera and adds it. One that does not respond is added too, and `faults` says why."""
    return context.agent.cameras.add(body.name, body.as_update())


@router.post("/cameras/discover")
def discover_cameras(context: Context) -> DiscoveryResponse:
    """Searches the local network for ONVIF cameras, for three seconds."""
    return DiscoveryResponse(devices=context.system.discover())


@router.post("/cameras/preview", response_class=Response, responses=response_types(NDJSON))
def preview_camera(context: Context, body: CameraPreviewBody) -> Response:
    """Streams `{"stream": {"codec", "width", "height", "fps"}}`, then `{"jpeg": base64}` for a minute."""
    return BoundedStream(context, "previews", with_error_line(_preview(context, body.as_update())), NDJSON)


@router.get("/cameras/{camera}")
@allow(Access.ADMIN)
def get_camera(context: Context, camera: str) -> Camera:
    """Returns a camera, by its key or its name. The password is never returned."""
    return context.agent.cameras.get(camera)


@router.patch("/cameras/{camera}")
def change_camera(context: Context, camera: str, body: CameraChangeBody) -> Camera:
    """Changes a camera. An address on another host needs the password again."""
    with require_version(context, lambda versions: versions.camera(context.agent.cameras.config(camera))):
        return context.agent.cameras.change(camera, body.as_update())


@router.post("/cameras/{camera}/rename")
def rename_camera(context: Context, camera: str, body: RenameBody) -> RenameResponse:
    """Renames a camera, with its events, recordings, masks and rules. A name in use needs `merge`."""
    name = context.agent.cameras.rename(camera, body.name, merge=body.merge)
    return RenameResponse(name=name, key=camera_key(name))


@router.put("/cameras/{camera}/layout")
def draw_layout(context: Context, camera: str, layout: Layout, response: Response) -> Camera:
    """Replaces its zones, lines and masks. Points are fractions of the picture, from its top left."""

    def check(stored: Layout) -> None:
        check_version(context, lambda versions: versions.of(stored))

    updated = context.agent.cameras.set_layout(camera, layout, check)
    response.headers["ETag"] = f'"{Versions(context).of(layout)}"'
    return updated


@router.delete("/cameras/{camera}")
def remove_camera(context: Context, camera: str) -> OkResponse:
    """Removes a camera, even one that is known only from imports. Its footage and events are kept."""
    context.agent.cameras.remove(camera)
    return OkResponse()


def _preview(context: RequestContext, update: CameraUpdate) -> Chunks:
    with closing(context.agent.cameras.preview(update, PREVIEW_S)) as updates:
        for each in updates:
            if isinstance(each, bytes):
                yield json_line({"jpeg": base64.b64encode(each).decode()})
            else:
                stream = {key: getattr(each, key) for key in ("codec", "width", "height", "fps")}
                yield json_line({"stream": stream})


class TrustBody(RequestBody):
    fingerprint: str = Field(max_length=200, description="The `new_fingerprint` to accept.")


@router.get("/cameras/{camera}/certificates")
@allow(Access.ADMIN)
def list_camera_certificates(context: Context, camera: str) -> CameraCertificates:
    """Lists the pinned certificates. While one has a `new_fingerprint`, no password is sent to it."""
    setup = context.agent.cameras
    return setup.certificates.pinned(setup.config(camera))


@router.post("/cameras/{camera}/trust")
def trust_camera_certificate(context: Context, camera: str, body: TrustBody) -> CameraCertificates:
    """Accepts a changed certificate. The camera is connected again within a few seconds."""
    setup = context.agent.cameras
    return setup.certificates.trust(setup.config(camera), body.fingerprint)


class PairPhoneBody(RequestBody):
    name: str
    again: bool = Field(
        False, description="Pair a new phone with an existing camera. The old phone loses access."
    )


class PairPhoneResponse(Result):
    camera: str
    token: str
    url: str
    """The link for the phone to open. It holds the token."""
    qr_rows: list[str]
    """The QR code of `url`, with "1" for dark."""
    warning: str | None


class PhoneFrameResponse(Result):
    camera: str


@phone_router.post("/cameras/pair", status_code=201)
def pair_phone(context: Context, body: PairPhoneBody) -> PairPhoneResponse:
    """Adds a phone as a camera."""
    if not body.again and any(each.key == camera_key(body.name) for each in context.agent.cameras.configs()):
        raise BadInput("there is already a camera of that name")
    key, base = context.agent.cameras.pair_phone(body.name), _base_url_for_phone(context)
    url = f"{base}/phone#{key.token}"
    rows = ["".join(map(str, row)) for row in segno.make_qr(url, error="m").matrix]
    is_usable = base.startswith("https:") and not _is_loopback(base)
    advice = "A phone needs HTTPS and a network address. Start with: gatepost serve --host 0.0.0.0 --tls"
    return PairPhoneResponse(
        camera=key.name, token=key.token, url=url, qr_rows=rows, warning=None if is_usable else advice
    )


@phone_router.post("/phone/pictures", openapi_extra=binary_body("image/jpeg"))
@allow(Access.PHONE)
async def send_picture(context: Context) -> PhoneFrameResponse:
    """Receives one JPEG from a paired phone. This is all that a phone's token can do."""
    jpeg = await body_of(context.request).read(PHONE_FRAME_LIMIT)
    return await run_in_threadpool(_receive_frame, context, jpeg)


def _base_url_for_phone(context: RequestContext) -> str:
    """Picks the address that a phone can most likely use: not loopback, and HTTPS if possible."""
    request = context.request
    used = request.headers.get("origin") or str(request.base_url)
    choices = filter(None, (context.agent.alerts.preferences().link, used, context.dashboard.url))
    usable = sorted((each for each in choices if not _is_loopback(each)), key=lambda url: "https:" not in url)
    return (usable[0] if usable else used).rstrip("/")


def _is_loopback(url: str) -> bool:
    ip = parse_ip(name := hostname_of(url))
    return ip.is_loopback if ip else name == "localhost"


def _receive_frame(context: RequestContext, data: bytes) -> PhoneFrameResponse:
    if (config := context.agent.cameras.phone(context.caller.name)) is None:
        raise HTTPException(401, "this phone's camera has been removed", {"WWW-Authenticate": "Bearer"})
    if (frame := next(JpegSplitter().feed(data), None)) is None:
        raise BadInput("that is not a whole JPEG picture")
    if max(frame.width, frame.height) > MAX_SIDE:
        raise BadInput(f"a picture may have at most {MAX_SIDE} x {MAX_SIDE} pixels")
    context.system.push_frame(config.key, frame)
    return PhoneFrameResponse(camera=config.name)
