"""Reading alerts, and marking them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import tzinfo
from typing import Literal

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select, update

from agent.alerts.preferences import change_preferences, read_preferences
from agent.alerts.results import Alert, AlertState, Preferences
from agent.alerts.visits import Look, is_confident_person
from agent.errors import BadInput, NotFound
from agent.site import Site
from agent.store.alert_tables import AlertRow, CaseRow
from agent.store.cameras import camera_names, named_camera
from agent.store.tables import EventRow
from camera.names import fold

Mark = Literal["new", "acknowledged", "wrong"]


class Inbox:
    def __init__(self, site: Site) -> None:
        self._site = site

    def all(self, *, state: AlertState | None = None, limit: int = 50) -> list[Alert]:
        """Newest first."""
        with self._site.database.read() as session:
            return read_alerts(session, self._site.zone, [col(AlertRow.state) == state] * bool(state), limit)

    def mark(self, ids: Sequence[int], state: Mark) -> list[Alert]:
        """One that is no longer wrong quiets nothing, and those that it had quieted become new."""
        with self._site.database.write() as session:
            for key in ids:
                if (alert := session.get(AlertRow, key)) is None:
                    raise NotFound(f"there is no alert {key}")
                alert.state, alert.quieted_by = state, None
                if (
                    state == "wrong"
                    and alert.look
                    and not is_confident_person(Look.model_validate(alert.look))
                ):
                    alert.has_person = False  # A real one who comes into that event is still news.
            if state != "wrong":
                session.exec(
                    update(AlertRow)
                    .where(col(AlertRow.quieted_by).in_(ids))
                    .values(state="new", quieted_by=None)
                )
            return read_alerts(session, self._site.zone, [col(AlertRow.id).in_(ids)], len(ids))

    def preferences(self) -> Preferences:
        with self._site.database.read() as session:
            return read_preferences(session)

    def prefer(self, **changes: object) -> Preferences:
        with self._site.database.write() as session:
            return change_preferences(session, **changes)

    def set_neighbours(self, first: str, second: str, on: bool) -> Preferences:
        with self._site.database.write() as session:
            pair = [(self._site.config(name) or named_camera(session, name)).name for name in (first, second)]
            if len(folded := set(map(fold, pair))) < 2:
                raise BadInput("a camera is not its own neighbour")
            others = [each for each in read_preferences(session).neighbours if set(map(fold, each)) != folded]
            return change_preferences(session, neighbours=others + [tuple(pair)] * on)


def read_alerts(
    session: Session, zone: tzinfo, conditions: Sequence[ColumnElement[bool]], limit: int
) -> list[Alert]:
    chosen = select(AlertRow, EventRow.description).outerjoin(EventRow).where(*conditions)
    rows = session.exec(
        chosen.order_by(col(AlertRow.start_at).desc(), col(AlertRow.id).desc()).limit(limit)
    ).all()
    cases = select(CaseRow.alert_id, CaseRow.event_id).where(
        col(CaseRow.alert_id).in_(row.id for row, _ in rows)
    )
    events, names = defaultdict[int | None, set[int]](set), camera_names(session)
    for alert_id, event_id in session.exec(cases):
        events[alert_id].add(event_id)
    return [
        Alert.model_validate(
            row.model_dump(
                include={"id", "kind", "title", "reasons", "severity", "certainty", "state", "quieted_by"}
            )
            | {
                "camera": names.get(row.camera_id or 0),
                "at": row.start_at.astimezone(zone),
                "description": description or "",
                "history": row.is_history,
                "event_ids": sorted(events[row.id] | {row.event_id or 0} - {0}),
            }
        )
        for row, description in rows
    ]
