"""How these commands reach the store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from gatepost.cli import common

if TYPE_CHECKING:
    from agent.service import Agent
    from gatepost.requests.base import Request, Result

MAX_ID = 2**63 - 1
Id = Annotated[int, Argument(metavar="ID", min=1, max=MAX_ID)]


def call(request: Request[Result], *, write: bool = True) -> Result:
    from gatepost.connect import connect

    with connect(common.start(), write=write) as service:
        return service.call(request)


@contextmanager
def reading() -> Iterator[Agent]:
    """A fresh folder gets its store first, since the rules that a site starts with are in it."""
    from agent.store.database import Database
    from gatepost.connect import connect
    from gatepost.local import LocalService

    settings = common.start()
    url = settings.database_url.get_secret_value() if settings.database_url else None
    with closing(Database(settings.data, write=False, url=url)) as database:
        is_fresh = not database.exists()
    if is_fresh:
        with connect(settings, write=True):
            pass
    with closing(LocalService(settings)) as service:
        yield service.agent
