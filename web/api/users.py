"""Routes for logins, sessions, users and API tokens."""

import re
from contextlib import AbstractContextManager

from fastapi import Response
from pydantic import Field
from starlette.exceptions import HTTPException

from agent.auth.schemas import IssuedToken, Role, TokenInfo, TokenKind, User
from agent.errors import BadInput
from agent.schemas import Result
from web.api.common import Id, OkResponse, RequestBody
from web.context import Context, RequestContext
from web.middleware.auth import (
    Access,
    allow,
    api_router,
    csrf_token,
    delete_cookies,
    read_browser_cookies,
    set_browser_cookie,
    set_cookie,
)
from web.rate_limit import forwarded_client, learn_proxy, peer_address
from web.versions import require_version

session_router = api_router("Sessions")
user_router = api_router("Users")

_BROWSERS = {"Edg": "Edge", "Firefox|FxiOS": "Firefox", "Chrom|CriOS": "Chrome", "Safari": "Safari"}
_DEVICES = ("iPhone", "iPad", "Android", "Mac", "Windows", "Linux")


class LoginBody(RequestBody):
    name: str
    password: str = Field(repr=False)


class SetupBody(LoginBody):
    code: str = Field(repr=False, description="From the link that `gatepost serve` printed.")


class PasswordChangeBody(RequestBody):
    current: str = Field(repr=False)
    password: str = Field(repr=False)


class LoginResponse(User):
    csrf_token: str
    """With the cookie, every request that changes something carries this as X-CSRF-Token."""


class MeResponse(Result):
    kind: TokenKind
    name: str
    role: Role | None


class SessionsResponse(Result):
    sessions: list[TokenInfo]


@session_router.post("/setup")
@allow(Access.PUBLIC)
def claim(context: Context, body: SetupBody, response: Response) -> LoginResponse:
    """Creates the first admin, and logs in."""
    with _address_attempt(context):
        if context.agent.users.all():
            raise HTTPException(403, "Gatepost has been set up already")
        if not context.dashboard.setup_code.matches(body.code):
            raise HTTPException(403, "that set-up link is not the one that gatepost serve printed last")
    user = context.agent.users.add(body.name, body.password, "admin", only_if_first=True)
    return _open_session(context, user, response)


@session_router.post("/login")
@allow(Access.PUBLIC)
def log_in(context: Context, body: LoginBody, response: Response) -> LoginResponse:
    with _login_attempt(context, body.name):
        if (user := context.agent.users.authenticate(body.name, body.password)) is None:
            raise HTTPException(401, "the name or the password is wrong")
    return _open_session(context, user, response)


@session_router.post("/logout")
@allow(Access.VIEWER)
def log_out(context: Context, response: Response) -> OkResponse:
    context.agent.tokens.revoke("session", context.caller.token_id, _require_user_id(context))
    delete_cookies(context.request, response)
    return OkResponse()


@session_router.get("/me")
def get_me(context: Context) -> MeResponse:
    return MeResponse(kind=context.caller.kind, name=context.caller.name, role=context.caller.role)


@session_router.put("/me/password")
@allow(Access.VIEWER)
def change_password(context: Context, body: PasswordChangeBody, response: Response) -> OkResponse:
    """Changes the caller's password, and ends their other sessions."""
    user_id = _require_user_id(context)
    with context.dashboard.throttle.known_attempt(f"session {context.caller.token_id}"):
        if context.agent.users.authenticate(context.caller.name, body.current) is None:
            raise BadInput("the current password is wrong")
    context.agent.users.set_password(user_id, body.password, keep_session_id=context.caller.token_id)
    _remember_browser(context, context.caller.name, response)
    return OkResponse()


@session_router.get("/sessions")
def list_sessions(context: Context) -> SessionsResponse:
    """Lists the caller's sessions. An admin gets those of all users."""
    return SessionsResponse(sessions=context.agent.tokens.all("session", _visible_user_id(context)))


@session_router.delete("/sessions/{session_id}")
@allow(Access.VIEWER)
def end_session(context: Context, session_id: Id) -> OkResponse:
    context.agent.tokens.revoke("session", session_id, _visible_user_id(context))
    return OkResponse()


def _visible_user_id(context: RequestContext) -> int | None:
    """Returns the user whose sessions the caller may see, or None for all users.

    A viewer's API token has no user, so it gets 0, which matches no session.
    """
    return None if context.caller.is_admin else context.caller.user_id or 0


def _require_user_id(context: RequestContext) -> int:
    if context.caller.user_id is None:
        raise BadInput("a token has no session or password")
    return context.caller.user_id


def _address_attempt(context: RequestContext) -> AbstractContextManager[None]:
    client = forwarded_client(context.request, context.agent.known_clients.proxies())
    return context.dashboard.throttle.attempt(peer_address(context.request), client)


def _login_attempt(context: RequestContext, name: str) -> AbstractContextManager[None]:
    """Counts a login attempt. A browser in which this user has logged in before has its own limit."""
    for token in read_browser_cookies(context.request):
        if browser_id := context.agent.known_clients.browser_id(name, token):
            return context.dashboard.throttle.known_attempt(f"browser {browser_id}")
    return _address_attempt(context)


def _remember_browser(context: RequestContext, name: str, response: Response) -> None:
    set_browser_cookie(context.request, response, context.agent.known_clients.new_browser_token(name))


def _open_session(context: RequestContext, user: User, response: Response) -> LoginResponse:
    request = context.request
    key = context.agent.tokens.open_session(user.id, _describe_browser(request.headers.get("user-agent", "")))
    set_cookie(request, response, key.token)
    _remember_browser(context, user.name, response)
    if user.role == "admin":
        learn_proxy(request, context.agent.known_clients)
    return LoginResponse(**dict(user), csrf_token=csrf_token(key.token))


def _describe_browser(user_agent: str) -> str:
    browser = next(
        (name for pattern, name in _BROWSERS.items() if re.search(pattern, user_agent)), "A browser"
    )
    device = next((name for name in _DEVICES if name in user_agent), None)
    return f"{browser} on {device}" if device else browser


class NewTokenBody(RequestBody):
    name: str
    role: Role = "viewer"


class NewUserBody(NewTokenBody):
    password: str = Field(repr=False)


class UserChangeBody(RequestBody):
    role: Role | None = None
    password: str | None = Field(None, repr=False, description="It ends the user's other sessions.")


class UsersResponse(Result):
    users: list[User]


class TokensResponse(Result):
    tokens: list[TokenInfo]


@user_router.get("/users")
@allow(Access.ADMIN)
def list_users(context: Context) -> UsersResponse:
    return UsersResponse(users=context.agent.users.all())


@user_router.post("/users", status_code=201)
def add_user(context: Context, body: NewUserBody) -> User:
    return context.agent.users.add(body.name, body.password, body.role)


@user_router.patch("/users/{user_id}")
def change_user(context: Context, user_id: Id, body: UserChangeBody) -> OkResponse:
    with require_version(context, lambda versions: versions.user(context.agent.users.get(user_id))):
        if body.password is not None:
            context.agent.users.set_password(user_id, body.password, keep_session_id=context.caller.token_id)
        if body.role:
            context.agent.users.set_role(user_id, body.role)
    return OkResponse()


@user_router.delete("/users/{user_id}")
def remove_user(context: Context, user_id: Id) -> OkResponse:
    """Removes a user. The last admin cannot be removed."""
    context.agent.users.remove(user_id)
    return OkResponse()


@user_router.get("/tokens")
@allow(Access.ADMIN)
def list_tokens(context: Context) -> TokensResponse:
    return TokensResponse(tokens=context.agent.tokens.all("token"))


@user_router.post("/tokens", status_code=201)
def make_token(context: Context, body: NewTokenBody) -> IssuedToken:
    """Creates a token, which is returned only once. It is revoked if its creator stops being an admin."""
    maker_id = context.caller.user_id or context.caller.creator_id
    return context.agent.tokens.create_api_token(body.name, body.role, maker_id)


@user_router.delete("/tokens/{token_id}")
def revoke_token(context: Context, token_id: Id) -> OkResponse:
    context.agent.tokens.revoke("token", token_id)
    return OkResponse()
