"""Puts the dashboard together."""

from collections import Counter

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi.telemetry import TelemetryConfig
from starlette.types import ASGIApp

from web import api, pages
from web.api import health
from web.context import Dashboard
from web.errors import answer_failures
from web.guards.outer import OuterGuard
from web.v1 import routes as v1

MODEL_ROUTERS = (health.routes, v1.routes)
ROUTERS = (*api.ROUTERS, *pages.ROUTERS, *MODEL_ROUTERS)
NO_TELEMETRY: TelemetryConfig = {"auto_configure": False, "tracing": False, "metrics": False, "logs": False}


def create_app(dashboard: Dashboard) -> ASGIApp:
    """With no host, it serves only the model."""
    app = FastAPI(
        openapi_url=None, telemetry=NO_TELEMETRY, generate_unique_id_function=lambda route: route.name
    )
    app.state.dashboard, app.state.running, app.state.held_bytes = dashboard, Counter(), Counter()
    for routes in ROUTERS if dashboard.host else MODEL_ROUTERS:
        app.include_router(routes)
    app.mount("/static", StaticFiles(packages=[("web", "static")]))
    answer_failures(app)
    return OuterGuard(app, dashboard)
