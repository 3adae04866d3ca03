"""Keeps other web sites away: checks the Host and the Origin, and sets the headers that bind a browser."""

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from web.context import Dashboard
from web.guards.hosts import ip_of, name_in, own_names
from web.v1.chats import Refusal
from web.v1.replies import error_of

SAFE_METHODS = ("GET", "HEAD")
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' blob:; media-src 'self' blob:; "
    "script-src 'self'; connect-src 'self'; style-src 'self'; manifest-src 'self'; worker-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Permissions-Policy": "camera=(self), microphone=(), geolocation=()",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
UNKNOWN_HOST = "Gatepost does not answer to this name. Use its IP address, or start serve with --name NAME."


class OuterGuard:
    """A site can point its own name at this machine, but its requests then carry that name as their Host."""

    def __init__(self, app: ASGIApp, dashboard: Dashboard) -> None:
        self._app, self._agent = app, dashboard.agent
        self._names = {name.lower().rstrip(".") for name in (*own_names(), *dashboard.names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if is_static else "no-store")
            await send(message)

        app, headers, is_static = self._app, Headers(scope=scope), scope["path"].startswith("/static/")
        if not await self._is_ours(name_in(f"//{headers.get('host', '')}")):
            app = _refusal(scope, 400, UNKNOWN_HOST)
        elif scope.get("method") not in SAFE_METHODS and _is_from_elsewhere(headers):
            app = _refusal(scope, 403, "another site cannot make changes here")
        await app(scope, receive, send_with_headers)

    async def _is_ours(self, name: str) -> bool:
        if name in self._names or ip_of(name):
            return True
        link = (await run_in_threadpool(self._agent.alerts.preferences)).link
        return bool(name and link) and name == name_in(link or "")


def _refusal(scope: Scope, status: int, cause: str) -> JSONResponse:
    is_openai = scope["path"].startswith("/v1/")
    return JSONResponse(error_of(Refusal(status, cause)) if is_openai else {"error": cause}, status)


def _is_from_elsewhere(headers: Headers) -> bool:
    """A script that is no browser sends neither header."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
