"""What commands ask of users and tokens."""

from typing import TYPE_CHECKING

from pydantic import Field

from agent.access.results import NewKey, Role, User
from gatepost.requests.base import Done, OnProgress, Request

if TYPE_CHECKING:
    from gatepost.local import LocalService


class AddUserRequest(Request[User]):
    name: str
    password: str = Field(repr=False)
    role: Role

    def do(self, service: "LocalService", on_progress: OnProgress) -> User:
        return service.agent.users.add(self.name, self.password, self.role)


class ResetPasswordRequest(Request[User]):
    name: str
    password: str = Field(repr=False)

    def do(self, service: "LocalService", on_progress: OnProgress) -> User:
        user = service.agent.users.named(self.name)
        service.agent.users.set_password(user.id, self.password)
        return user


class RemoveUserRequest(Request[User]):
    name: str

    def do(self, service: "LocalService", on_progress: OnProgress) -> User:
        user = service.agent.users.named(self.name)
        service.agent.users.remove(user.id)
        return user


class MakeTokenRequest(Request[NewKey]):
    name: str
    role: Role

    def do(self, service: "LocalService", on_progress: OnProgress) -> NewKey:
        return service.agent.keys.make_token(self.name, self.role)


class RevokeTokenRequest(Request[Done]):
    token_id: int

    def do(self, service: "LocalService", on_progress: OnProgress) -> Done:
        service.agent.keys.revoke("token", self.token_id)
        return Done()
