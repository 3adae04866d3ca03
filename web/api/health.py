"""The one route that tells a stranger anything, and that is only whether all is well."""

import logging

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from agent.errors import StoreError
from web.context import Context, RequestContext
from web.guards.access import Access, allow, identify, page_routes

log = logging.getLogger(__name__)

routes = page_routes()


@routes.api_route("/health", methods=["GET", "HEAD"])
@allow(Access.PUBLIC)
async def health(context: Context, strict: bool = False) -> Response:
    """Only `strict` makes an error a 503. A proxy must not cut off the dashboard because a camera is down."""
    if context.dashboard.host is None:
        return JSONResponse({"status": "ok"})
    report, is_known = await run_in_threadpool(
        lambda: (context.agent.health.report(), _is_logged_in(context))
    )
    body = report.model_dump(mode="json", include=None if is_known else {"status"})
    return JSONResponse(body, 503 if strict and report.status == "error" else 200)


def _is_logged_in(context: RequestContext) -> bool:
    try:
        return identify(context.dashboard, context.request).caller.kind != "phone"
    except (HTTPException, StoreError) as error:
        log.debug("Only the status is given: %s", error)
        return False
