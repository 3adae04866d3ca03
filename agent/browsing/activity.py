"""How many events began in each hour of some days."""

from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta

from sqlalchemy import BigInteger, ColumnElement, type_coerce
from sqlmodel import Session, col, func, select

from agent.ask.answering.figures import SLOT
from agent.browsing.results import DayActivity
from agent.browsing.timeline import span_of_days
from agent.coverage import find_coverage
from agent.site import Site
from agent.spans import Span, uncovered
from agent.store.cameras import camera_names
from agent.store.tables import EPOCH, MICROSECOND, EventRow
from camera.names import fold

Hour = tuple[date, int]


def by_day_and_hour(
    site: Site,
    session: Session,
    camera: str | None,
    conditions: Sequence[ColumnElement[bool]],
    last_day: date,
    num_days: int,
) -> list[DayActivity]:
    span_of_days(site, last_day, 1)
    days = [last_day - timedelta(days=back) for back in reversed(range(num_days))]
    window, counts = span_of_days(site, days[0], num_days), Counter[Hour]()
    slot = type_coerce(col(EventRow.start_at), BigInteger) // (SLOT // MICROSECOND)
    within = (EventRow.start_at >= window.start, EventRow.start_at < window.end)
    for number, count in session.exec(
        select(slot.label("slot"), func.count()).where(*within, *conditions).group_by("slot")
    ):
        counts[_hour(site, number)] += count
    seen = {*counts, *_watched(site, session, camera, window)}
    return [
        DayActivity(
            day=day,
            hours=[counts[day, hour] for hour in range(24)],
            unwatched=[hour for hour in range(24) if (day, hour) not in seen],
        )
        for day in days
    ]


def _watched(site: Site, session: Session, camera: str | None, window: Span) -> set[Hour]:
    now, hours = site.clock(), set()
    so_far = Span(window.start, min(window.end, now))
    for key, name in camera_names(session).items():
        if so_far.start < now and (camera is None or fold(camera) == fold(name)):
            holes = find_coverage(session, {key: name}, so_far, now).holes
            for span in uncovered(so_far, (hole.span for hole in holes if hole.reason != "not_recorded")):
                first, last = ((at - EPOCH) // SLOT for at in (span.start, span.end - MICROSECOND))
                hours |= {_hour(site, number) for number in range(first, last + 1)}
    return hours


def _hour(site: Site, slot: int) -> Hour:
    local = (EPOCH + slot * SLOT).astimezone(site.zone)
    return local.date(), local.hour
