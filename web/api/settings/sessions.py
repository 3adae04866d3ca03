"""Claiming a new install, logging in and out, and one's own account."""

import re
from contextlib import AbstractContextManager

from fastapi import Response
from pydantic import Field
from starlette.exceptions import HTTPException

from agent.access.results import Key, KeyKind, Role, User
from agent.errors import BadInput
from agent.results import Result
from web.api.shapes import Body, Done, Id
from web.context import Context, RequestContext
from web.guards.access import Access, allow, api_routes
from web.guards.cookies import (
    csrf_token,
    delete_cookies,
    read_browser_cookies,
    set_browser_cookie,
    set_cookie,
)
from web.guards.proxies import forwarded_client, learn_proxy, peer_address

routes = api_routes("Sessions")

_BROWSERS = {"Edg": "Edge", "Firefox|FxiOS": "Firefox", "Chrom|CriOS": "Chrome", "Safari": "Safari"}
_DEVICES = {
    "iPhone": "iPhone",
    "iPad": "iPad",
    "Android": "Android",
    "Mac": "Mac",
    "Windows": "Windows",
    "Linux": "Linux",
}


class Login(Body):
    name: str
    password: str = Field(repr=False)


class Claim(Login):
    code: str = Field(repr=False, description="From the link that `gatepost serve` printed.")


class PasswordChange(Body):
    current: str = Field(repr=False)
    password: str = Field(repr=False)


class LoggedIn(User):
    csrf_token: str
    """With the cookie, every request that changes something carries this as X-CSRF-Token."""


class Me(Result):
    kind: KeyKind
    name: str
    role: Role | None


class Sessions(Result):
    sessions: list[Key]


@routes.post("/setup")
@allow(Access.PUBLIC)
def claim(context: Context, body: Claim, response: Response) -> LoggedIn:
    """Makes the first admin, and logs in."""
    with _attempt(context):
        if context.agent.users.all():
            raise HTTPException(403, "Gatepost has been set up already")
        if not context.dashboard.setup_code.matches(body.code):
            raise HTTPException(403, "that set-up link is not the one that gatepost serve printed last")
    user = context.agent.users.add(body.name, body.password, "admin", only_if_first=True)
    return _open_session(context, user, response)


@routes.post("/login")
@allow(Access.PUBLIC)
def log_in(context: Context, body: Login, response: Response) -> LoggedIn:
    with _login_attempt(context, body.name):
        if (user := context.agent.users.check(body.name, body.password)) is None:
            raise HTTPException(401, "the name or the password is wrong")
    return _open_session(context, user, response)


@routes.post("/logout")
@allow(Access.VIEWER)
def log_out(context: Context, response: Response) -> Done:
    context.agent.keys.revoke("session", context.caller.key_id, _own_id(context))
    delete_cookies(context.request, response)
    return Done()


@routes.get("/me")
def get_me(context: Context) -> Me:
    return Me(kind=context.caller.kind, name=context.caller.name, role=context.caller.role)


@routes.put("/me/password")
@allow(Access.VIEWER)
def change_password(context: Context, body: PasswordChange, response: Response) -> Done:
    """It ends one's other sessions."""
    user_id = _own_id(context)
    with context.dashboard.throttle.known_attempt(f"session {context.caller.key_id}"):
        if context.agent.users.check(context.caller.name, body.current) is None:
            raise BadInput("the current password is wrong")
    context.agent.users.set_password(user_id, body.password, spared_key=context.caller.key_id)
    _remember_browser(context, context.caller.name, response)
    return Done()


@routes.get("/sessions")
def list_sessions(context: Context) -> Sessions:
    """An admin gets everyone's."""
    return Sessions(sessions=context.agent.keys.all("session", _whose(context)))


@routes.delete("/sessions/{session_id}")
@allow(Access.VIEWER)
def end_session(context: Context, session_id: Id) -> Done:
    context.agent.keys.revoke("session", session_id, _whose(context))
    return Done()


def _whose(context: RequestContext) -> int | None:
    """None is anyone's. A viewer's token gets 0, which is nobody's."""
    return None if context.caller.is_admin else context.caller.user_id or 0


def _own_id(context: RequestContext) -> int:
    if context.caller.user_id is None:
        raise BadInput("a token has no session or password")
    return context.caller.user_id


def _attempt(context: RequestContext) -> AbstractContextManager[None]:
    client = forwarded_client(context.request, context.agent.known_clients.proxies())
    return context.dashboard.throttle.attempt(peer_address(context.request), client)


def _login_attempt(context: RequestContext, name: str) -> AbstractContextManager[None]:
    """A browser in which this user has logged in before has a limit of its own, wherever it is."""
    for token in read_browser_cookies(context.request):
        if browser_id := context.agent.known_clients.browser_id(name, token):
            return context.dashboard.throttle.known_attempt(f"browser {browser_id}")
    return _attempt(context)


def _remember_browser(context: RequestContext, name: str, response: Response) -> None:
    set_browser_cookie(context.request, response, context.agent.known_clients.new_browser_token(name))


def _open_session(context: RequestContext, user: User, response: Response) -> LoggedIn:
    request = context.request
    key = context.agent.keys.open_session(user.id, _name_browser(request.headers.get("user-agent", "")))
    set_cookie(request, response, key.token)
    _remember_browser(context, user.name, response)
    if user.role == "admin":
        learn_proxy(request, context.agent.known_clients)
    return LoggedIn(**dict(user), csrf_token=csrf_token(key.token))


def _name_browser(user_agent: str) -> str:
    browser, device = (
        next((name for sign, name in names.items() if re.search(sign, user_agent)), None)
        for names in (_BROWSERS, _DEVICES)
    )
    return " on ".join(filter(None, (browser or "A browser", device)))
