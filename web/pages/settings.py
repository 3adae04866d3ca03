"""The pages on which Gatepost is set up."""

import logging
from collections.abc import Callable
from typing import TypeVar

from fastapi import Response

from agent.browsing.wanted import Wanted
from agent.errors import AgentError
from web.context import Context, RequestContext
from web.guards.access import Access, allow, page_routes
from web.pages.badges import badges
from web.pages.rendering import render

routes = page_routes()

T = TypeVar("T")

log = logging.getLogger(__name__)


@routes.get("/more")
def more(context: Context) -> Response:
    return render(context, "settings/more.html", {})


@routes.get("/welcome")
@allow(Access.ADMIN)
def welcome(context: Context) -> Response:
    values = {
        "downloads": _if_engine_is_up(context.host.downloads) or [],
        "destinations": context.agent.destinations.all(),
    }
    return render(context, "settings/welcome.html", values | _sources(context))


@routes.get("/cameras")
@allow(Access.ADMIN)
def cameras(context: Context) -> Response:
    return render(
        context, "settings/cameras.html", _sources(context) | {"stored": context.agent.setup.stored()}
    )


@routes.get("/cameras/{camera}")
@allow(Access.ADMIN)
def one_camera(context: Context, camera: str) -> Response:
    found = context.agent.setup.get(camera)
    latest = context.agent.browser.events(Wanted(found.name), 1).events
    others = [each.name for each in context.agent.setup.configs() if each.key != found.key]
    values = {"camera": found, "badges": badges, "latest": latest[0] if latest else None, "others": others}
    values["stored"] = context.agent.setup.stored()
    values["changed_certificates"] = context.agent.setup.certificates.changed(
        context.agent.setup.config(found.key)
    )
    return render(context, "settings/camera.html", values)


@routes.get("/notifications")
@allow(Access.ADMIN)
def notifications(context: Context) -> Response:
    broker, fault = context.agent.destinations.broker()
    values = {"destinations": context.agent.destinations.all(), "broker": broker, "broker_fault": fault}
    return render(context, "settings/notifications.html", values | {"own_url": context.dashboard.url})


@routes.get("/engines")
@allow(Access.ADMIN)
def engines(context: Context) -> Response:
    return render(context, "settings/engines.html", {"found": context.agent.engines.all()})


@routes.get("/users")
@allow(Access.ADMIN)
def users(context: Context) -> Response:
    keys = context.agent.keys
    values = {
        "users": context.agent.users.all(),
        "tokens": keys.all("token"),
        "sessions": keys.all("session"),
    }
    return render(context, "settings/users.html", values)


@routes.get("/account")
def account(context: Context) -> Response:
    sessions = context.agent.keys.all("session", context.caller.user_id or 0)
    return render(context, "settings/account.html", {"sessions": sessions})


@routes.get("/system")
def system(context: Context) -> Response:
    host, is_admin = context.host, context.caller.is_admin
    values: dict[str, object] = {"health": context.agent.health.fresh_report(), "failure": None}
    try:
        values |= {
            "system": host.system(),
            "storage": context.agent.storage_report(),
            "models": _if_engine_is_up(host.models) if is_admin else None,
            "downloads": (_if_engine_is_up(host.downloads) or []) if is_admin else [],
        }
    except (AgentError, OSError) as error:  # The report is needed most when something is broken.
        values["failure"] = str(error)
    return render(context, "settings/system.html", values)


def _sources(context: RequestContext) -> dict[str, object]:
    return {"cameras": context.agent.setup.all(), "uploads": context.agent.uploads.all(), "badges": badges}


def _if_engine_is_up(ask: Callable[[], T]) -> T | None:
    try:
        return ask()
    except AgentError as error:
        log.info("A page goes without the engine's part: %s", error)
        return None
