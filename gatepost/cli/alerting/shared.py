"""How these commands reach the store, and read lengths of time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from gatepost.cli import common
from gatepost.errors import CommandError

if TYPE_CHECKING:
    from datetime import time

    from agent.service import Agent
    from gatepost.service import Request, Result

MAX_ID = 2**63 - 1
LONGEST_S = 7 * 86_400
Id = Annotated[int, Argument(metavar="ID", min=1, max=MAX_ID)]
_UNITS_S = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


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


def read_seconds(what: str, text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|min|m|h|d|)", text.strip().lower())
    if not match or (seconds := float(match[1]) * _UNITS_S[match[2]]) > LONGEST_S:
        raise CommandError(f"{what}: {text!r} is not a length such as 30s, 10m or 2h, of up to 7d")
    return seconds


def read_clock(what: str, text: str) -> time:
    from datetime import time

    if not (match := re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d))?", text.strip())):
        raise CommandError(f"{what}: {text!r} is not a time of day such as 22:30")
    return time(int(match[1]), int(match[2] or 0))
