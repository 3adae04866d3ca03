"""Puts the dashboard together."""

from collections import Counter

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from web import api, pages
from web.context import Dashboard
from web.errors import answer_failures
from web.guards.outer import OuterGuard

ROUTERS = (*api.ROUTERS, *pages.ROUTERS)


def create_app(dashboard: Dashboard) -> ASGIApp:
    app = FastAPI(openapi_url=None, generate_unique_id_function=lambda route: route.name)
    app.state.dashboard, app.state.flows = dashboard, Counter()
    for routes in ROUTERS:
        app.include_router(routes)
    app.mount("/static", StaticFiles(packages=[("web", "static")]))
    answer_failures(app)
    return OuterGuard(app, dashboard)
