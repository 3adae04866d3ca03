"""Users and API tokens."""

from pydantic import Field

from agent.access.results import Key, NewKey, Role, User
from agent.results import Result
from web.api.shapes import Body, Done, Id
from web.context import Context
from web.guards.access import Access, allow, api_routes
from web.versions import unchanged

routes = api_routes("Users")


class NewToken(Body):
    name: str
    role: Role = "viewer"


class NewUser(NewToken):
    password: str = Field(repr=False)


class UserChange(Body):
    role: Role | None = None
    password: str | None = Field(None, repr=False, description="It ends the user's other sessions.")


class Users(Result):
    users: list[User]


class Tokens(Result):
    tokens: list[Key]


@routes.get("/users")
@allow(Access.ADMIN)
def list_users(context: Context) -> Users:
    return Users(users=context.agent.users.all())


@routes.post("/users", status_code=201)
def add_user(context: Context, body: NewUser) -> User:
    return context.agent.users.add(body.name, body.password, body.role)


@routes.patch("/users/{user_id}")
def change_user(context: Context, user_id: Id, body: UserChange) -> Done:
    with unchanged(context, lambda versions: versions.user(context.agent.users.get(user_id))):
        if body.password is not None:
            context.agent.users.set_password(user_id, body.password, spared_key=context.caller.key_id)
        if body.role:
            context.agent.users.set_role(user_id, body.role)
    return Done()


@routes.delete("/users/{user_id}")
def remove_user(context: Context, user_id: Id) -> Done:
    """The last admin cannot go."""
    context.agent.users.remove(user_id)
    return Done()


@routes.get("/tokens")
@allow(Access.ADMIN)
def list_tokens(context: Context) -> Tokens:
    return Tokens(tokens=context.agent.keys.all("token"))


@routes.post("/tokens", status_code=201)
def make_token(context: Context, body: NewToken) -> NewKey:
    """The token is given this once. It is revoked when its maker stops being an admin."""
    maker_id = context.caller.user_id or context.caller.maker_id
    return context.agent.keys.make_token(body.name, body.role, maker_id)


@routes.delete("/tokens/{token_id}")
def revoke_token(context: Context, token_id: Id) -> Done:
    context.agent.keys.revoke("token", token_id)
    return Done()
