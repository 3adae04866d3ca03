"""What a browser needs to install the dashboard as an app."""

import io
from functools import cache
from importlib.resources import files

from fastapi import Response
from fastapi.responses import JSONResponse
from PIL import Image, ImageDraw
from starlette.exceptions import HTTPException

from web.guards.access import Access, allow, page_routes

routes = page_routes()

GREEN = "#2f6b55"
SIDES = (180, 192, 512)


@routes.get("/manifest.webmanifest")
@allow(Access.PUBLIC)
def manifest() -> Response:
    icons = [
        {"src": f"/icons/{side}.png", "sizes": f"{side}x{side}", "type": "image/png", "purpose": purpose}
        for side in SIDES[1:]
        for purpose in ("any", "maskable")
    ]
    app = {"id": "/", "name": "Gatepost", "short_name": "Gatepost", "start_url": "/", "display": "standalone"}
    colours = {"background_color": GREEN, "theme_color": GREEN}
    return JSONResponse(app | colours | {"icons": icons}, media_type="application/manifest+json")


@routes.get("/worker.js")
@allow(Access.PUBLIC)
def worker() -> Response:
    """From the root, since a worker governs only what lies below its own address."""
    return Response(files("web").joinpath("static/js/worker.js").read_bytes(), media_type="text/javascript")


@routes.get("/icons/{side}.png")
@allow(Access.PUBLIC)
def icon(side: int) -> Response:
    if side not in SIDES:
        raise HTTPException(404)
    return Response(_draw(side), media_type="image/png", headers={"Cache-Control": "max-age=86400"})


@cache
def _draw(side: int) -> bytes:
    """The figure of static/mark.svg, with the margin that a round icon needs."""
    unit, margin = 24, 5
    picture = Image.new("RGB", ((32 + 2 * margin) * unit,) * 2, GREEN)
    pen = ImageDraw.Draw(picture)

    def placed(*points: tuple[int, int]) -> list[tuple[int, int]]:
        return [((x + margin) * unit, (y + margin) * unit) for x, y in points]

    pen.polygon(placed((7, 26), (7, 11), (10, 7), (13, 11), (13, 26)), "white")
    pen.line(placed((12, 14), (25, 14), (25, 22), (13, 22), (25, 14), (25, 22)), "white", 2 * unit, "curve")
    picture.resize((side, side), Image.Resampling.LANCZOS).save(png := io.BytesIO(), "PNG")
    return png.getvalue()
