"""The one route that tells a stranger anything."""

from web.guards.access import Access, allow, page_routes

routes = page_routes()


@routes.api_route("/health", methods=["GET", "HEAD"])
@allow(Access.PUBLIC)
async def health() -> dict[str, str]:
    return {"status": "ok"}
