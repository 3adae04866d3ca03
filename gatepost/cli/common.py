"""What the commands share: options, start-up, and access to the database."""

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
FilterJson = Annotated[
    str,
    Option(
        "--filter", metavar="JSON", help="""A whole filter, such as '{"min_count": 2}'.""", show_default=False
    ),
]

MAX_ID = 2**63 - 1
Id = Annotated[int, Argument(metavar="ID", min=1, max=MAX_ID)]


def start() -> Settings:
    """Loads the settings and starts logging. Most commands begin with this."""
    from gatepost.settings.store import configure_engine, load_settings

    terminal.start_logging("warning")
    settings = load_settings()
    terminal.start_logging(settings.log)
    configure_engine(settings)
    return settings


def call(request: RpcRequest[ResultT], settings: Settings | None = None, *, write: bool = True) -> ResultT:
    """Sends a request to a running `serve`, or else handles it in this process.

    A command that has already called `start` passes its settings.
    """
    from gatepost.rpc.client import connect

    with connect(settings or start(), write=write) as client:
        return client.call(request)


@contextmanager
def open_agent() -> Iterator[Agent]:
    """Opens the database for reading. It creates a new one first, since that holds the default rules."""
    from agent.db.database import Database
    from gatepost.rpc.client import connect

    settings = start()
    with closing(Database(settings.data, write=False, url=settings.database)) as database:
        is_fresh = not database.exists()
    if is_fresh:
        with connect(settings, write=True):
            pass
    with read_only_agent(settings) as agent:
        yield agent


@contextmanager
def read_only_agent(settings: Settings) -> Iterator[Agent]:
    """Opens the database for reading. A new data folder reads as empty, and is not created."""
    from gatepost.app import App

    with closing(App(settings)) as app:
        yield app.agent
