"""A phone as a camera: pairing it, and taking its pictures."""

import segno
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.errors import BadInput
from agent.results import Result
from camera.ffmpeg import MAX_SIDE
from camera.names import camera_key
from camera.sources.jpegs import JpegSplitter
from web.api.media import takes
from web.api.shapes import Body
from web.context import Context, RequestContext
from web.guards.access import Access, allow, api_routes
from web.guards.bodies import PHONES_PICTURE, body_of
from web.guards.hosts import ip_of, name_in

routes = api_routes("Phones")


class NewPhone(Body):
    name: str
    again: bool = Field(False, description="For a camera that has a phone already, which is then shut out.")


class Pairing(Result):
    camera: str
    token: str
    url: str
    """For the phone to open. It holds the token."""
    qr_rows: list[str]
    """The QR code of `url`, with "1" for dark."""
    warning: str | None


class Received(Result):
    camera: str


@routes.post("/cameras/pair", status_code=201)
def pair_phone(context: Context, body: NewPhone) -> Pairing:
    """Adds a phone as a camera."""
    if not body.again and any(each.key == camera_key(body.name) for each in context.agent.setup.configs()):
        raise BadInput("there is already a camera of that name")
    key, base = context.agent.setup.pair_phone(body.name), _address_for_a_phone(context)
    url = f"{base}/phone#{key.token}"
    rows = ["".join(map(str, row)) for row in segno.make_qr(url, error="m").matrix]
    is_usable = base.startswith("https:") and not _is_loopback(base)
    advice = "A phone needs HTTPS and a network address. Start with: gatepost serve --host 0.0.0.0 --tls"
    return Pairing(
        camera=key.name, token=key.token, url=url, qr_rows=rows, warning=None if is_usable else advice
    )


@routes.post("/phone/pictures", openapi_extra=takes("image/jpeg"))
@allow(Access.PHONE)
async def send_picture(context: Context) -> Received:
    """One JPEG from a paired phone. This is all that its token can do."""
    return await run_in_threadpool(_hand_in, context, await body_of(context.request).read(PHONES_PICTURE))


def _address_for_a_phone(context: RequestContext) -> str:
    request = context.request
    used = request.headers.get("origin") or str(request.base_url)
    choices = filter(None, (context.agent.alerts.preferences().link, used, context.dashboard.url))
    usable = sorted((each for each in choices if not _is_loopback(each)), key=lambda url: "https:" not in url)
    return (usable[0] if usable else used).rstrip("/")


def _is_loopback(url: str) -> bool:
    ip = ip_of(name := name_in(url))
    return ip.is_loopback if ip else name == "localhost"


def _hand_in(context: RequestContext, data: bytes) -> Received:
    if (config := context.agent.setup.phone(context.caller.name)) is None:
        raise HTTPException(401, "this phone's camera has been removed", {"WWW-Authenticate": "Bearer"})
    if (picture := next(JpegSplitter().feed(data), None)) is None:
        raise BadInput("that is not a whole JPEG picture")
    if max(picture.width, picture.height) > MAX_SIDE:
        raise BadInput(f"a picture may have at most {MAX_SIDE} x {MAX_SIDE} pixels")
    context.host.hand_in(config.key, picture)
    return Received(camera=config.name)
