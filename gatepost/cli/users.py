"""The `user` and `token` commands."""

from __future__ import annotations

import getpass
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from common.text import format_datetime
from gatepost.cli import inputs, terminal
from gatepost.cli.common import Id, Json, call, open_agent
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from agent.auth.schemas import User


user_app = typer.Typer(help="Manage who can log in, and reset a forgotten password.", rich_markup_mode=None)
token_app = typer.Typer(help="Create and revoke the tokens that programs use.", rich_markup_mode=None)

Name = Annotated[str, Argument(metavar="NAME")]
Role = Annotated[
    Literal["admin", "viewer"], Option(help="A viewer can look, ask and export, but change nothing.")
]


@user_app.command()
def add(name: Name, role: Role = "admin", as_json: Json = False) -> None:
    """Add a user. The password is asked for, or read from stdin."""
    from gatepost.rpc.messages import AddUserRequest

    user = call(AddUserRequest(name=_read_name(name), password=_new_password(), role=role))
    _show_user("Added", user, as_json)


@user_app.command("list")
def list_users(as_json: Json = False) -> None:
    """List the users."""
    with open_agent() as agent:
        found = agent.users.all()
    lines = [f"{each.name} ({each.role})" for each in found]
    advice = "No user yet. gatepost serve prints a link that makes the first."
    terminal.show_result(as_json, {"users": found}, *lines or [advice])


@user_app.command()
def reset(name: Name, as_json: Json = False) -> None:
    """Set a new password for a user, and end their sessions."""
    from gatepost.rpc.messages import ResetPasswordRequest

    with open_agent() as agent:
        name = agent.users.named(_read_name(name)).name
    user = call(ResetPasswordRequest(name=name, password=_new_password()))
    _show_user("Set the password of", user, as_json)


@user_app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Remove a user, and end their sessions."""
    from gatepost.rpc.messages import RemoveUserRequest

    _show_user("Removed", call(RemoveUserRequest(name=_read_name(name))), as_json)


@token_app.command()
def create(name: Name, role: Role = "admin", as_json: Json = False) -> None:
    """Make a token, to send as Authorization: Bearer. It is shown this once."""
    from gatepost.rpc.messages import CreateTokenRequest

    issued = call(CreateTokenRequest(name=_read_name(name), role=role))
    if as_json:
        terminal.show_json(issued)
    else:
        terminal.show_text(issued.token)


@token_app.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    with open_agent() as agent:
        found = agent.tokens.all("token")
    lines = [
        f"{each.id}. {each.name} ({each.role}), "
        + (f"used {format_datetime(each.used_at)}" if each.used_at else "unused")
        for each in found
    ]
    advice = "No token yet. Make one with: gatepost token create NAME"
    terminal.show_result(as_json, {"tokens": found}, *lines or [advice])


@token_app.command()
def revoke(token_id: Id, as_json: Json = False) -> None:
    """Revoke a token. It stops working at once."""
    from gatepost.rpc.messages import RevokeTokenRequest

    call(RevokeTokenRequest(token_id=token_id))
    list_tokens(as_json)


def _read_name(name: str) -> str:
    return inputs.read_text("The name", name)


def _new_password() -> str:
    """Reads a password from a prompt or stdin. An argument would be visible to other users of the machine."""
    from agent.auth.service import MAX_PASSWORD_CHARS

    if not sys.stdin.isatty():
        line = sys.stdin.buffer.readline(4 * MAX_PASSWORD_CHARS + 3).decode(errors="surrogateescape")
        return inputs.read_text("The password", line.rstrip("\r\n"))
    if (password := getpass.getpass("New password: ")) != getpass.getpass("And again: "):
        raise CommandError("the two passwords differ")
    return password


def _show_user(verb: str, user: User, as_json: bool) -> None:
    terminal.show_result(as_json, user, f"{verb} {user.name} ({user.role}).")
