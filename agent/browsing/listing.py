"""Selects the rows of the lists of events and alerts."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from sqlalchemy import false
from sqlmodel import Session, col, func, select

from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow
from agent.db.filters import Conditions, is_during
from agent.db.tables import MICROSECOND, EventRow
from agent.errors import BadInput
from agent.query.filter import Filter
from agent.selection import Selection, select_events
from agent.times import Span


@dataclass(frozen=True, slots=True)
class Listing:
    """A filter, and what a list adds to it."""

    filter: Filter = field(default_factory=Filter)
    protected: bool | None = None
    began_from: datetime | None = None
    """Leaves out the events that began earlier, so that each is in the list of only one day."""


def event_conditions(ctx: AppContext, session: Session, listing: Listing) -> Conditions:
    """Returns the conditions on `EventRow`."""
    conditions = _select(ctx, session, listing).filter.events(session)
    return [*conditions, col(EventRow.start_at) >= listing.began_from] if listing.began_from else conditions


def alert_conditions(ctx: AppContext, session: Session, listing: Listing) -> Conditions:
    """Returns the conditions on `AlertRow`.

    Cameras and times apply to the alert itself, so they also find an alert with no event, such as for a
    camera that was down. The other fields must hold for one of its events.
    """
    form = listing.filter
    first, last = (session.exec(select(edge(AlertRow.start_at))).one() for edge in (func.min, func.max))
    window = Span(first, last + MICROSECOND) if first and last else Span(ctx.clock(), ctx.clock())
    scope = Filter(**{name: getattr(form, name) for name in _CAMERA_AND_TIME_FIELDS})
    found = select_events(session, scope, None, ctx.calendar, window=window)
    conditions = [is_during(col(AlertRow.start_at), found.spans) if found.spans else false()]
    if form.cameras:
        conditions.append(col(AlertRow.camera_id).in_(found.cameras))
    elif form.except_cameras:
        conditions.append(col(AlertRow.camera_id).in_(found.cameras) | col(AlertRow.camera_id).is_(None))
    if form != scope or listing.protected is not None:
        events = select(_select(ctx, session, listing).filter.matches().subquery().c.event_id)
        joined = select(RuleMatchRow.alert_id).where(col(RuleMatchRow.event_id).in_(events))
        conditions.append(col(AlertRow.event_id).in_(events) | col(AlertRow.id).in_(joined))
    return conditions


_CAMERA_AND_TIME_FIELDS = (
    *("cameras", "except_cameras", "periods", "except_periods"),
    *("hours", "weekdays", "also_times", "except_times", "opening", "mode"),
)


def _select(ctx: AppContext, session: Session, listing: Listing) -> Selection:
    for name in ("names", "except_names", "condition"):
        if getattr(listing.filter, name):
            raise BadInput(f"a list cannot use {name}, which needs a model: search or ask instead")
    found = select_events(session, listing.filter, None, ctx.calendar)
    return replace(found, filter=replace(found.filter, protected=listing.protected))
