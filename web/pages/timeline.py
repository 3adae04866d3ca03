"""The page that lays out a day of each camera."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from functools import partial

from fastapi import Response

from agent.browsing.results import Timeline
from agent.limits import checked_moment
from agent.results import Gap, Window
from web.context import Context
from web.guards.access import page_routes
from web.pages.rendering import Blank, render

routes = page_routes()


@routes.get("/timeline")
def timeline(
    context: Context, day: Blank[date] = None, camera: str = "", at: Blank[datetime] = None
) -> Response:
    zone = context.dashboard.zone
    at = at and checked_moment(at, zone).astimezone(zone)
    found = context.agent.browser.timeline(day or (at or context.now()).date())
    start_s, end_s = found.start.timestamp(), found.end.timestamp()
    values = {
        "timeline": found,
        "seconds": round(end_s - start_s),
        "hours": [
            (s - start_s, datetime.fromtimestamp(s, zone)) for s in range(int(start_s), int(end_s), 3600)
        ],
        "outline": partial(outline, found),
        "before": found.day - timedelta(days=1),
        "after": found.day + timedelta(days=1),
        "camera": camera,
        "at": at,
    }
    return render(context, "timeline.html", values)


def outline(day: Timeline, spans: Iterable[Window | Gap], top: int, height: int) -> str:
    """An SVG path of one rectangle for each, in seconds of the day. A busy day has thousands."""
    start_s = day.start.timestamp()
    edges = ((span.start.timestamp() - start_s, span.end.timestamp() - start_s) for span in spans)
    return "".join(
        f"M{left:.0f} {top}H{max(right, left + 1):.0f}v{height}H{left:.0f}z" for left, right in edges
    )
