"""Fills in the templates, which escape every value."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar
from urllib.parse import urlencode

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BeforeValidator

from agent.ask.answering.finding import GAP_WORDS
from camera.names import camera_key
from web import wording
from web.context import RequestContext
from web.guards.cookies import csrf_token
from web.versions import Versions

T = TypeVar("T")
Blank = Annotated[T | None, BeforeValidator(lambda typed: typed or None)]
"""A form sends a field that was left empty as an empty string."""

_templates = Environment(
    loader=PackageLoader("web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"words": wording, "camera_key": camera_key, "gap_words": GAP_WORDS}


def render(
    context: RequestContext, template: str, values: Mapping[str, object], status: int = 200
) -> HTMLResponse:
    frame = {
        "path": context.request.url.path,
        "csrf": csrf_token(context.secret) if context.secret else "",
        "num_new": context.agent.browser.count_new_alerts() if context.known_caller else 0,
        "preferences": context.agent.alerts.preferences() if context.known_caller else None,
        "health_status": context.agent.health.last_status if context.known_caller else "ok",
        "outflows": context.agent.engines.outflows() if context.known_caller else [],
    }
    return HTMLResponse(fragment(context, template, {**frame, **values}), status)


def fragment(context: RequestContext, template: str, values: Mapping[str, object]) -> str:
    """Part of a page."""
    now, caller, query = context.now(), context.known_caller, dict(context.request.query_params)

    def amended(path: str = "", **changes: Any) -> str:
        """This page's address, with other values."""
        kept = {name: value for name, value in (query | changes).items() if value not in (None, "")}
        return (path or context.request.url.path) + (f"?{urlencode(kept)}" if kept else "")

    return _templates.get_template(template).render(
        now=now,
        zone=str(context.dashboard.zone),
        user=caller,
        is_admin=bool(caller and caller.is_admin),
        amended=amended,
        versions=Versions(context),
        moment=lambda at: wording.moment(at.astimezone(now.tzinfo), now.date()),
        **values,
    )
