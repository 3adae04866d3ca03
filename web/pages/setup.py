"""The pages for logging in, installing the app, and setting Gatepost up."""

import io
import logging
import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import TypeVar

from fastapi import Response
from fastapi.responses import JSONResponse, RedirectResponse
from PIL import Image, ImageDraw
from starlette.exceptions import HTTPException

from agent.errors import AgentError
from web.context import Context, RequestContext
from web.middleware.auth import Access, allow, page_router
from web.pages.rendering import render

log = logging.getLogger(__name__)

router = page_router()

BRAND_COLOUR = "#2f6b55"
ICON_SIZES = (180, 192, 512)

T = TypeVar("T")


@router.get("/setup")
@allow(Access.PUBLIC)
def setup(context: Context) -> Response:
    if context.agent.users.all():
        return RedirectResponse("/", 303)
    return render(context, "entry/setup.html", {})


@router.get("/login")
@allow(Access.PUBLIC)
def login(context: Context, next: str = "/") -> Response:
    if not context.agent.users.all():
        return RedirectResponse("/setup", 303)
    # Only a path on this site is allowed. A browser reads "//host" and "/\\host" as another site.
    is_local = re.fullmatch(r"/(?!/)[\w/?=&%.:+~-]*", next, re.ASCII)
    return render(context, "entry/login.html", {"next": next if is_local else "/"})


@router.get("/phone")
@allow(Access.PUBLIC)
def phone(context: Context) -> Response:
    """Renders the phone's camera page. Its token is in the URL's fragment, so the page holds no secret."""
    return render(context, "entry/phone.html", {})


@router.get("/certificate")
@allow(Access.PUBLIC)
def certificate(context: Context) -> Response:
    return render(context, "entry/certificate.html", {})


@router.get("/certificate.crt")
@allow(Access.PUBLIC)
def certificate_file(context: Context) -> Response:
    """Sends the CA certificate, which is public. This media type makes iOS offer to install it."""
    if context.dashboard.ca_pem is None:
        raise HTTPException(404, "there is a certificate to install only with --tls")
    return Response(context.dashboard.ca_pem, media_type="application/x-x509-ca-cert")


@router.get("/manifest.webmanifest")
@allow(Access.PUBLIC)
def manifest() -> Response:
    icons = [
        {"src": f"/icons/{side}.png", "sizes": f"{side}x{side}", "type": "image/png", "purpose": purpose}
        for side in ICON_SIZES[1:]
        for purpose in ("any", "maskable")
    ]
    app = {"id": "/", "name": "Gatepost", "short_name": "Gatepost", "start_url": "/", "display": "standalone"}
    colours = {"background_color": BRAND_COLOUR, "theme_color": BRAND_COLOUR}
    return JSONResponse(app | colours | {"icons": icons}, media_type="application/manifest+json")


@router.get("/worker.js")
@allow(Access.PUBLIC)
def worker() -> Response:
    """Serves the service worker from the root, since its scope is the path that it is served from."""
    return Response(files("web").joinpath("static/js/worker.js").read_bytes(), media_type="text/javascript")


@router.get("/icons/{side}.png")
@allow(Access.PUBLIC)
def icon(side: int) -> Response:
    if side not in ICON_SIZES:
        raise HTTPException(404)
    return Response(_draw_icon(side), media_type="image/png", headers={"Cache-Control": "max-age=86400"})


@cache
def _draw_icon(side: int) -> bytes:
    """Draws static/mark.svg as a PNG, with the margin that a round icon needs."""
    unit, margin = 24, 5
    image = Image.new("RGB", ((32 + 2 * margin) * unit,) * 2, BRAND_COLOUR)
    draw = ImageDraw.Draw(image)

    def scaled(*points: tuple[int, int]) -> list[tuple[int, int]]:
        return [((x + margin) * unit, (y + margin) * unit) for x, y in points]

    draw.polygon(scaled((7, 26), (7, 11), (10, 7), (13, 11), (13, 26)), "white")
    draw.line(scaled((12, 14), (25, 14), (25, 22), (13, 22), (25, 14), (25, 22)), "white", 2 * unit, "curve")
    image.resize((side, side), Image.Resampling.LANCZOS).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


@router.get("/more")
def more(context: Context) -> Response:
    return render(context, "settings/more.html", {})


@router.get("/welcome")
@allow(Access.ADMIN)
def welcome(context: Context) -> Response:
    values = {
        "downloads": _if_engine_is_up(context.system.downloads) or [],
        "destinations": context.agent.destinations.all(),
    }
    return render(context, "settings/welcome.html", values | _camera_values(context))


@router.get("/cameras")
@allow(Access.ADMIN)
def cameras(context: Context) -> Response:
    values = _camera_values(context) | {"stored": context.agent.cameras.stored()}
    return render(context, "settings/cameras.html", values)


@router.get("/cameras/{camera}")
@allow(Access.ADMIN)
def one_camera(context: Context, camera: str) -> Response:
    service = context.agent.cameras
    found = service.get(camera)
    latest = context.agent.events(camera=found.name, limit=1)
    values = {
        "camera": found,
        "latest": latest[0] if latest else None,
        "others": [each.name for each in service.configs() if each.key != found.key],
        "stored": service.stored(),
        "changed_certificates": service.certificates.changed(service.config(found.key)),
    }
    return render(context, "settings/camera.html", values)


@router.get("/notifications")
@allow(Access.ADMIN)
def notifications(context: Context) -> Response:
    broker, broker_error = context.agent.destinations.broker()
    values = {
        "destinations": context.agent.destinations.all(),
        "broker": broker,
        "broker_error": broker_error,
    }
    return render(context, "settings/notifications.html", values | {"own_url": context.dashboard.url})


@router.get("/engines")
@allow(Access.ADMIN)
def engines(context: Context) -> Response:
    return render(context, "settings/engines.html", {"found": context.agent.engines.all()})


@router.get("/users")
@allow(Access.ADMIN)
def users(context: Context) -> Response:
    keys = context.agent.tokens
    values = {
        "users": context.agent.users.all(),
        "tokens": keys.all("token"),
        "sessions": keys.all("session"),
    }
    return render(context, "settings/users.html", values)


@router.get("/settings")
@allow(Access.ADMIN)
def settings(context: Context) -> Response:
    return render(context, "settings/settings.html", {"listing": context.dashboard.settings.listing()})


@router.get("/account")
def account(context: Context) -> Response:
    sessions = context.agent.tokens.all("session", context.caller.user_id or 0)
    return render(context, "settings/account.html", {"sessions": sessions})


@router.get("/system")
def system(context: Context) -> Response:
    host, is_admin = context.system, context.caller.is_admin
    values: dict[str, object] = {"health": context.agent.health.fresh_report(), "failure": None}
    try:
        values |= {
            "system": host.stats(),
            "storage": context.agent.storage_report(),
            "models": _if_engine_is_up(host.models) if is_admin else None,
            "downloads": (_if_engine_is_up(host.downloads) or []) if is_admin else [],
        }
    except (AgentError, OSError) as error:  # The report is needed most when something is broken.
        values["failure"] = str(error)
    return render(context, "settings/system.html", values)


def _camera_values(context: RequestContext) -> dict[str, object]:
    return {"cameras": context.agent.cameras.all(), "uploads": context.agent.uploads.all()}


def _if_engine_is_up(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except AgentError as error:
        log.info("A page is shown without the engine's part: %s", error)
        return None
