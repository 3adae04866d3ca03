"""The dashboard's routes."""

from datetime import tzinfo
from typing import Annotated

from fastapi import APIRouter, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from agent.clock import Clock, system_clock
from agent.errors import AgentError, BadInput, NotFound
from agent.service import Agent
from camera.live.roster import RosterError
from web.cards import card_at_moment, cards_by_day
from web.footage import footage_routes, unfinished_clip_url
from web.guard import Guard
from web.live import Preview, live_routes
from web.pages import Pages

PAGE_SIZE = 24
NUM_RESULTS = 12
LARGEST_ID = 2**63 - 1

EventId = Annotated[int, Path(ge=0, le=LARGEST_ID)]


def create_app(agent: Agent, zone: tzinfo, preview: Preview, clock: Clock = system_clock) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    pages = Pages(zone)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(_page_routes(agent, pages, zone, clock))
    app.include_router(_media_routes(agent, clock))
    app.include_router(live_routes(agent, pages, zone, preview))
    app.include_router(footage_routes(agent, pages, zone, clock))
    app.mount("/static", StaticFiles(packages=[("web", "static")]))
    _show_errors_as_pages(app, pages)
    return Guard(app)


def _page_routes(agent: Agent, pages: Pages, zone: tzinfo, clock: Clock) -> APIRouter:
    routes = APIRouter()

    @routes.get("/")
    def events(before: Annotated[int | None, Query(ge=0, le=LARGEST_ID)] = None) -> Response:
        found = agent.events(limit=PAGE_SIZE + 1, before=before)
        shown = found[:PAGE_SIZE]
        values = {
            "days": cards_by_day(shown, zone, clock()),
            "is_first_page": before is None,
            "older_url": f"/?before={shown[-1].id}" if len(found) > PAGE_SIZE else None,
        }
        return pages.render("events.html", values)

    @routes.get("/search")
    def search(q: str = "") -> Response:
        if not q.strip():
            return RedirectResponse("/")
        matches = agent.search(q, limit=NUM_RESULTS)
        cards = [card_at_moment(agent.event(match.event_id), match.at, zone) for match in matches.results]
        return pages.render("search.html", {"query": q, "cards": cards, "warnings": matches.warnings})

    return routes


def _media_routes(agent: Agent, clock: Clock) -> APIRouter:
    """A request gives only an id. The store says which file that is."""
    routes = APIRouter(prefix="/events/{event_id}")

    @routes.get("/snapshot")
    def snapshot(event_id: EventId) -> Response:
        return FileResponse(agent.snapshot_path(event_id), media_type="image/jpeg")

    @routes.get("/clip")
    def clip(event_id: EventId) -> Response:
        if url := unfinished_clip_url(agent.event(event_id), clock()):
            return RedirectResponse(url)
        return FileResponse(agent.clip_path(event_id), media_type="video/mp4")

    return routes


def _show_errors_as_pages(app: FastAPI, pages: Pages) -> None:
    def show(_: Request, error: Exception) -> Response:
        match error:
            case NotFound():
                return pages.error(404, str(error))
            case BadInput():
                return pages.error(400, str(error))
            case RequestValidationError():
                return pages.error(400, "Part of this address is not valid.")
            case HTTPException():
                return pages.error(error.status_code, "The dashboard has nothing at this address.")
            case AgentError() | RosterError():
                return pages.error(500, str(error))
        return pages.error(500, "The cause is in the output of gatepost serve. gatepost doctor may help.")

    for kind in (AgentError, RosterError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, show)
