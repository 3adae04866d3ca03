"""What the commands share: options, start-up, and access to the store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from gatepost.cli import terminal

if TYPE_CHECKING:
    from agent.service import Agent
    from gatepost.rpc.messages import ResultT, RpcRequest
    from gatepost.settings import Settings


LayoutPart = Literal["zones", "lines", "ignore", "privacy"]

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]

MAX_ID = 2**63 - 1
Id = Annotated[int, Argument(metavar="ID", min=1, max=MAX_ID)]

# MERGED
# What every command begins with.


def start() -> Settings:
    """Reads the settings and starts the log."""
    from gatepost.settings.store import configure_engine, load_settings

    terminal.start_logging("warning")
    settings = load_settings()
    terminal.start_logging(settings.log)
    configure_engine(settings)
    return settings


# MERGED
# How these commands reach the store.


def call(request: RpcRequest[ResultT], *, write: bool = True) -> ResultT:
    from gatepost.rpc.client import connect

    with connect(start(), write=write) as service:
        return service.call(request)


@contextmanager
def open_agent() -> Iterator[Agent]:
    """A fresh folder gets its store first, since the rules that a site starts with are in it."""
    from agent.db.database import Database
    from gatepost.app import App
    from gatepost.rpc.client import connect

    settings = start()
    url = settings.database_url.get_secret_value() if settings.database_url else None
    with closing(Database(settings.data, write=False, url=url)) as database:
        is_fresh = not database.exists()
    if is_fresh:
        with connect(settings, write=True):
            pass
    with closing(App(settings)) as service:
        yield service.agent
