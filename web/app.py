"""Builds the web application, with its security middleware and its error responses."""

from collections import Counter
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from fastapi.telemetry import TelemetryConfig
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent.errors import AgentError, BadInput, NotFound
from agent.inference.requests import ChatRefusal
from agent.validation import sanitize_text
from camera.errors import CameraConfigError
from vlm_engine.errors import ModelError
from web import api, pages
from web.api import system
from web.api.common import UNEXPECTED_ERROR
from web.api.openapi import openapi_router
from web.context import Dashboard, RequestContext
from web.hosts import hostname_of, own_names, parse_ip
from web.middleware.auth import SAFE_METHODS
from web.openai import routes as openai
from web.openai.protocol import ChatRejected, error_body
from web.pages.rendering import render

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' blob:; media-src 'self' blob:; "
    "script-src 'self'; connect-src 'self'; style-src 'self'; manifest-src 'self'; worker-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Permissions-Policy": "camera=(self), microphone=(), geolocation=()",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
UNKNOWN_HOST = "Gatepost does not answer to this name. Use its IP address, or start serve with --name NAME."

MODEL_ROUTERS = (system.health_router, openai.router)
ROUTERS = (*api.ROUTERS, openapi_router, *pages.ROUTERS, *MODEL_ROUTERS)
NO_TELEMETRY: TelemetryConfig = {"auto_configure": False, "tracing": False, "metrics": False, "logs": False}

JSON_PATH_PREFIXES = ("/api/", "/metrics", "/openapi.json", "/static/")
ERROR_TITLES = {
    400: "That request cannot be used",
    403: "Only an admin can open this page",
    500: "Something went wrong",
}


class SecurityMiddleware:
    """Keeps other web sites out: checks the Host and the Origin, and sets security headers.

    The Host check stops DNS rebinding. A site can point its own name at this machine, but its requests then
    carry that name.
    """

    def __init__(self, app: ASGIApp, dashboard: Dashboard) -> None:
        self._app, self._agent = app, dashboard.agent
        self._names = {name.lower().rstrip(".") for name in (*own_names(), *dashboard.names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if is_static else "no-store")
            await send(message)

        app, headers, is_static = self._app, Headers(scope=scope), scope["path"].startswith("/static/")
        if not await self._is_allowed_host(hostname_of(f"//{headers.get('host', '')}")):
            app = _error_response(scope, 400, UNKNOWN_HOST)
        elif scope.get("method") not in SAFE_METHODS and _is_cross_site(headers):
            app = _error_response(scope, 403, "another site cannot make changes here")
        await app(scope, receive, send_with_headers)

    async def _is_allowed_host(self, name: str) -> bool:
        if name in self._names or parse_ip(name):
            return True
        link = (await run_in_threadpool(self._agent.alerts.preferences)).link
        return bool(name and link) and name == hostname_of(link or "")


def _error_response(scope: Scope, status: int, cause: str) -> JSONResponse:
    is_openai = scope["path"].startswith("/v1/")
    return JSONResponse(error_body(ChatRefusal(status, cause)) if is_openai else {"error": cause}, status)


def _is_cross_site(headers: Headers) -> bool:
    """Returns whether another site sent the request. A client that is not a browser sends neither header."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def create_app(dashboard: Dashboard) -> ASGIApp:
    """Builds the application. If `dashboard.system` is None, it serves only `/v1` and `/health`."""
    app = FastAPI(
        openapi_url=None, telemetry=NO_TELEMETRY, generate_unique_id_function=lambda route: route.name
    )
    app.state.dashboard, app.state.running, app.state.held_bytes = dashboard, Counter(), Counter()
    for router in ROUTERS if dashboard.system else MODEL_ROUTERS:
        app.include_router(router)
    app.mount("/static", StaticFiles(packages=[("web", "static")]))
    _add_exception_handlers(app)
    return SecurityMiddleware(app, dashboard)


def _add_exception_handlers(app: FastAPI) -> None:
    expected = (
        AgentError,
        CameraConfigError,
        ModelError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        ChatRejected,
    )
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _handle_exception)


def _handle_exception(request: Request, error: Exception) -> Response:
    """Responds with the cause: as JSON to a program, and as a page to a browser."""
    (status, cause), url = _status_and_cause(error), request.url
    cause = sanitize_text(cause)
    headers = error.headers if isinstance(error, HTTPException) else None
    if url.path.startswith("/v1/") or request.app.state.dashboard.system is None:
        param = _field_path(error.errors()[0]) if isinstance(error, RequestValidationError) else None
        refusal = (
            error.refusal if isinstance(error, ChatRejected) else ChatRefusal(status, cause, param=param)
        )
        headers = {"Retry-After": "5"} if refusal.status == HTTPStatus.TOO_MANY_REQUESTS else headers
        return JSONResponse(error_body(refusal), refusal.status, headers)
    if url.path.startswith(JSON_PATH_PREFIXES) or request.method != "GET":
        return JSONResponse({"error": cause}, status, headers)
    if status == HTTPStatus.UNAUTHORIZED:
        back = url.path + (f"?{url.query}" if url.query else "")
        return RedirectResponse("/login" + (f"?{urlencode({'next': back})}" if back != "/" else ""), 303)
    # The navigation around a page reads the database, which may be what has failed.
    context = getattr(request.state, "context", None) if status < 500 else None
    context = context or RequestContext(request.app.state.dashboard, request)
    title = ERROR_TITLES.get(status, HTTPStatus(status).phrase.capitalize())
    return render(context, "error.html", {"title": title, "cause": cause}, status)


def _status_and_cause(error: Exception) -> tuple[int, str]:
    match error:
        case NotFound():
            return 404, str(error)
        case BadInput():
            return 400, str(error)
        case RequestValidationError():
            return 400, _describe_validation_error(error.errors()[0])
        case HTTPException(status_code=404):
            return 404, "there is nothing at this address"
        case HTTPException():
            return error.status_code, error.detail
        case ClientDisconnect():
            return 400, "the request was cut short"
        case AgentError() | CameraConfigError() | ModelError():
            return 503, str(error)
    return 500, UNEXPECTED_ERROR


def _describe_validation_error(error: Mapping[str, object]) -> str:
    """Names the field and the cause. It never includes the value, which may be a password."""
    if error["type"] == "json_invalid":
        return "that is not valid JSON"
    return f"{_field_path(error) or 'the request'}: {str(error['msg']).removeprefix('Value error, ')}"


def _field_path(error: Mapping[str, object]) -> str | None:
    assert isinstance(error["loc"], tuple)
    return ".".join(str(part)[:40] for part in error["loc"][1:]).encode(errors="replace").decode() or None
