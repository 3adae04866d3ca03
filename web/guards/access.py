"""Who may call each route. Unless it says otherwise, a viewer may read it and only an admin may change it."""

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
from web.guards.bodies import JSON, STRANGERS_JSON, BodyReader
from web.guards.cookies import csrf_token, read_cookie
from web.guards.json_shape import with_checked_json
from web.guards.outer import SAFE_METHODS
from web.guards.proxies import learn_proxy

Handler = TypeVar("Handler", bound=Callable[..., Any])

NO_DATABASE = (
    "the database cannot be read, so logins cannot be checked. Recording does not need it. "
    "To see the cause and what to do, run gatepost doctor on Gatepost's machine"
)


class Access(StrEnum):
    PUBLIC = auto()
    PHONE = auto()
    VIEWER = auto()
    ADMIN = auto()


_CHOSEN: dict[Callable[..., Any], Access] = {}


def allow(access: Access) -> Callable[[Handler], Handler]:
    """It goes under the route's decorator."""

    def mark(handler: Handler) -> Handler:
        _CHOSEN[handler] = access
        return handler

    return mark


def access_of(handler: Callable[..., Any], methods: Collection[str]) -> Access:
    return _CHOSEN.get(handler, Access.VIEWER if set(methods) <= set(SAFE_METHODS) else Access.ADMIN)


def api_routes(tag: str) -> APIRouter:
    return APIRouter(prefix="/api", tags=[tag], route_class=GuardedRoute)


def page_routes() -> APIRouter:
    return APIRouter(include_in_schema=False, route_class=GuardedRoute)


class GuardedRoute(APIRoute):
    """It admits the caller before any of the body is read, which a dependency could not."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A body counts until its answer has been sent, since a stream keeps what was made of it."""
        request = Request(scope, receive)
        with closing(BodyReader(request, request.app.state.held_bytes)) as request.state.body:
            await super().handle(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, access = super().get_route_handler(), access_of(self.endpoint, self.methods or ())
        limit = STRANGERS_JSON if access is Access.PUBLIC else JSON

        async def guarded(request: Request) -> Response:
            dashboard: Dashboard = request.app.state.dashboard
            request.state.context = RequestContext(dashboard, request)
            if access is not Access.PUBLIC:
                request.state.context = context = await run_in_threadpool(identify, dashboard, request)
                _check_access(context, access)
            return await handle(await with_checked_json(request, limit) if self.body_field else request)

        return guarded


def identify(dashboard: Dashboard, request: Request) -> RequestContext:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    has_bearer = scheme.lower() == "bearer"  # A proxy in front may have a Basic login of its own.
    secret = bearer.strip() if has_bearer else read_cookie(request)
    try:
        caller = dashboard.agent.keys.caller(secret) if secret else None
    except StoreError as error:  # Its text names the database, and this may be a stranger.
        raise StoreError(NO_DATABASE) from error
    if caller is None or has_bearer == (caller.kind == "session"):
        cause = "that token is not known, or has been revoked" if has_bearer else "log in first"
        raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
    if not has_bearer and request.method not in SAFE_METHODS:
        shown = request.headers.get("x-csrf-token", "")
        if not hmac.compare_digest(shown.encode(), csrf_token(secret).encode()):
            raise HTTPException(403, "this page is out of date: load it again")
    if caller.is_admin:
        learn_proxy(request, dashboard.agent.known_clients)
    return RequestContext(dashboard, request, secret, caller)


def _check_access(context: RequestContext, access: Access) -> None:
    is_phone = context.caller.kind == "phone"
    if is_phone != (access is Access.PHONE):
        raise HTTPException(
            403, "a phone's token can only send video" if is_phone else "that is for a paired phone"
        )
    if access is Access.ADMIN and not context.caller.is_admin:
        raise HTTPException(403, "only an admin can do that")
