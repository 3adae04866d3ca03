"""The page that shows each camera's picture and health."""

from fastapi import Response

from web.context import Context
from web.guards.access import page_routes
from web.pages.badges import badges
from web.pages.rendering import render

routes = page_routes()


@routes.get("/live")
def live(context: Context, camera: str | None = None) -> Response:
    cameras = [context.agent.setup.get(camera)] if camera else context.agent.setup.all()
    return render(context, "live.html", {"cameras": cameras, "badges": badges, "is_alone": bool(camera)})
