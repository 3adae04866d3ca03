"""Deletes the events that an owner has chosen."""

from collections.abc import Sequence

from sqlmodel import Session, col, delete, select

from agent.browsing.results import Deletion
from agent.site import Site
from agent.spans import Span
from agent.store.alert_tables import AlertRow, CaseRow
from agent.store.health import add_span
from agent.store.keeping import delete_discards, remove_event
from agent.store.pairing import require_media
from agent.store.tables import EventRow, SpanState


def delete_events(site: Site, ids: Sequence[int]) -> Deletion:
    """Each leaves a gap, so that no answer takes its time for quiet. A camera's recording stays."""
    deleted, kept = [], {}
    with site.database.write() as session:
        require_media(session, site.media)
        for key in dict.fromkeys(ids):
            if (event := session.get(EventRow, key)) is None:
                kept[key] = "there is no such event"
            elif event.is_protected or event.is_ongoing:
                kept[key] = "it is protected" if event.is_protected else "it is still going on"
            else:
                _delete(session, event)
                deleted.append(key)
    with site.database.write() as session:
        delete_discards(session, site.media)
    return Deletion(deleted=deleted, kept=kept)


def _delete(session: Session, event: EventRow) -> None:
    """An alert goes with its visit's last event, unless it is marked wrong and so quiets others."""
    for alert in session.exec(select(AlertRow).where(AlertRow.event_id == event.id)).all():
        others = select(CaseRow.event_id).where(CaseRow.alert_id == alert.id, CaseRow.event_id != event.id)
        alert.event_id = session.exec(others.order_by(col(CaseRow.id)).limit(1)).first()
        if alert.event_id is None and alert.state != "wrong":
            session.exec(delete(AlertRow).where(col(AlertRow.id) == alert.id))
    add_span(session, event.camera_id, SpanState.DELETED, Span(event.start_at, event.end_at))
    remove_event(session, event)
