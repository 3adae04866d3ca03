"""Events as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterable

from fastapi import Response

from agent.browsing.browser import Browser
from agent.browsing.wanted import Wanted
from agent.results import Event
from web.api.media import gives
from web.api.shapes import MOST_ITEMS, Filter
from web.context import Context
from web.flows import Flow, Pieces
from web.guards.access import api_routes

routes = api_routes("Events")

COLUMNS = ("id", "camera", "start", "end", "seconds", "labels", "zones", "description", "protected")
_SIGNS = "=+-@"


@routes.get("/events.csv", response_class=Response, responses=gives("text/csv"))
def export_csv(context: Context, wanted: Filter) -> Response:
    """Newest first. Text that a spreadsheet would run as a formula has an apostrophe put before it."""
    headers = {"Content-Disposition": 'attachment; filename="gatepost-events.csv"'}
    return Flow(context, "CSV exports", _pages(context.agent.browser, wanted), "text/csv", headers)


def harmless(text: str) -> str:
    """Where a semicolon parts the columns, a spreadsheet would begin a cell after each one."""
    parts = re.split(r"(?<=[;\t\r\n])", text)
    return "".join(f"'{part}" if _is_formula(part) else part for part in parts)


def _is_formula(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).lstrip().lstrip('"').startswith(tuple(_SIGNS))


def _pages(browser: Browser, wanted: Wanted) -> Pieces:
    page = browser.events(wanted, MOST_ITEMS)
    # Without the mark, Excel reads UTF-8 as the machine's old code page.
    yield codecs.BOM_UTF8 + _as_csv([COLUMNS, *map(_row, page.events)])
    while page.next_cursor:
        page = browser.events(wanted, MOST_ITEMS, page.next_cursor)
        yield _as_csv(map(_row, page.events))


def _row(event: Event) -> Iterable[object]:
    zones = dict.fromkeys(stay.zone for track in event.tracks for stay in track.zones)
    return (
        event.id,
        harmless(event.camera),
        event.start.isoformat(),
        event.end.isoformat(),
        round(event.end.timestamp() - event.start.timestamp(), 1),
        " ".join(track.label for track in event.tracks),
        harmless(", ".join(zones)),
        harmless(event.description),
        "yes" if event.protected else "no",
    )


def _as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode()
