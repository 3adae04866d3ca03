"""Identifies the caller from a cookie or a token, and checks their role.

Unless a route says otherwise with `allow`, a viewer may read it and only an admin may change it.
"""

import hashlib
import hmac
from collections.abc import Callable, Collection, Coroutine
from contextlib import closing
from enum import StrEnum, auto
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from agent.errors import StoreError
from web.context import Dashboard, RequestContext
from web.middleware.limits import JSON_LIMIT, PUBLIC_JSON_LIMIT, BodyReader, with_checked_json
from web.rate_limit import learn_proxy

SAFE_METHODS = ("GET", "HEAD")

COOKIE_S = 400 * 86_400
"""The longest that browsers allow. A session that is idle expires sooner."""

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

NO_DATABASE = (
    "the database cannot be read, so logins cannot be checked. Recording does not need it. "
    "To see the cause and what to do, run gatepost doctor on Gatepost's machine"
)


def read_cookie(request: Request) -> str:
    """Returns the session's secret, or an empty string."""
    return next(filter(None, map(request.cookies.get, _cookie_names(request))), "")


def set_cookie(request: Request, response: Response, secret: str) -> None:
    is_secure = _is_secure(request)
    secure_name, plain_name = _cookie_names(request)
    name = secure_name if is_secure else plain_name
    # Lax, so that the link in an alert opens its event. No GET changes anything.
    response.set_cookie(name, secret, COOKIE_S, secure=is_secure, httponly=True, samesite="lax")
    # On localhost the secure cookie is sent over HTTP too, and it would be preferred.
    if not is_secure and secure_name in request.cookies:
        response.delete_cookie(secure_name, secure=True)


def read_browser_cookies(request: Request) -> list[str]:
    return [token for name in _cookie_names(request) if (token := request.cookies.get(f"{name}_browser"))]


def set_browser_cookie(request: Request, response: Response, token: str) -> None:
    """Marks a browser as known. The cookie outlasts a logout, and is sent only with a login."""
    is_secure = _is_secure(request)
    name = f"{_cookie_names(request)[0 if is_secure else 1]}_browser"
    response.set_cookie(
        name, token, COOKIE_S, path="/api/login", secure=is_secure, httponly=True, samesite="strict"
    )


def delete_cookies(request: Request, response: Response) -> None:
    for name, is_secure in zip(_cookie_names(request), (True, False), strict=True):
        if name in request.cookies:
            response.delete_cookie(name, secure=is_secure)


def csrf_token(secret: str) -> str:
    return hmac.new(secret.encode(), b"csrf", hashlib.sha256).hexdigest()


def _is_secure(request: Request) -> bool:
    return request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")


def _cookie_names(request: Request) -> tuple[str, str]:
    """Returns the cookie's names for HTTPS and for HTTP. A page on HTTP cannot replace a secure cookie.

    They include the port, since cookies ignore ports and two Gateposts on one machine would log each other
    out.
    """
    name = f"gatepost_{request.scope['server'][1]}"
    return f"{name}_tls", name


class Access(StrEnum):
    PUBLIC = auto()
    PHONE = auto()
    VIEWER = auto()
    ADMIN = auto()


_ACCESS_OVERRIDES: dict[Callable[..., Any], Access] = {}


def allow(access: Access) -> Callable[[Endpoint], Endpoint]:
    """Sets the access that a route needs. Put it below the route's decorator."""

    def mark(handler: Endpoint) -> Endpoint:
        _ACCESS_OVERRIDES[handler] = access
        return handler

    return mark


def required_access(handler: Callable[..., Any], methods: Collection[str]) -> Access:
    return _ACCESS_OVERRIDES.get(
        handler, Access.VIEWER if set(methods) <= set(SAFE_METHODS) else Access.ADMIN
    )


def api_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/api", tags=[tag], route_class=AuthenticatedRoute)


def page_router() -> APIRouter:
    return APIRouter(include_in_schema=False, route_class=AuthenticatedRoute)


class AuthenticatedRoute(APIRoute):
    """Authenticates the caller before any of the body is read, which a FastAPI dependency could not do."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Counts the body against the memory limit until the response ends, since a stream may keep it."""
        request = Request(scope, receive)
        with closing(BodyReader(request, request.app.state.held_bytes)) as request.state.body:
            await super().handle(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, access = super().get_route_handler(), required_access(self.endpoint, self.methods or ())
        limit = PUBLIC_JSON_LIMIT if access is Access.PUBLIC else JSON_LIMIT

        async def authenticated(request: Request) -> Response:
            dashboard: Dashboard = request.app.state.dashboard
            request.state.context = RequestContext(dashboard, request)
            if access is not Access.PUBLIC:
                request.state.context = context = await run_in_threadpool(authenticate, dashboard, request)
                _check_access(context, access)
            return await handle(await with_checked_json(request, limit) if self.body_field else request)

        return authenticated


def authenticate(dashboard: Dashboard, request: Request) -> RequestContext:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    has_bearer = scheme.lower() == "bearer"  # A proxy in front may have a Basic login of its own.
    secret = bearer.strip() if has_bearer else read_cookie(request)
    try:
        caller = dashboard.agent.tokens.authenticate(secret) if secret else None
    except StoreError as error:  # Its message names the database, and the caller is unknown.
        raise StoreError(NO_DATABASE) from error
    if caller is None or has_bearer == (caller.kind == "session"):
        cause = "that token is not known, or has been revoked" if has_bearer else "log in first"
        raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
    if not has_bearer and request.method not in SAFE_METHODS:
        sent_token = request.headers.get("x-csrf-token", "")
        if not hmac.compare_digest(sent_token.encode(), csrf_token(secret).encode()):
            raise HTTPException(403, "this page is out of date: load it again")
    if caller.is_admin:
        learn_proxy(request, dashboard.agent.known_clients)
    return RequestContext(dashboard, request, secret, caller)


def _check_access(context: RequestContext, access: Access) -> None:
    is_phone = context.caller.kind == "phone"
    if is_phone != (access is Access.PHONE):
        raise HTTPException(
            403, "a phone's token can only send video" if is_phone else "only a paired phone can do that"
        )
    if access is Access.ADMIN and not context.caller.is_admin:
        raise HTTPException(403, "only an admin can do that")
