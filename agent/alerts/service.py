"""Lists and marks alerts, and holds the notification preferences."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import tzinfo

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select, update

from agent.alerts.create import TrackAppearance, is_confident_person
from agent.alerts.schemas import Alert, AlertMark, AlertState
from agent.context import AppContext
from agent.db.alert_tables import AlertRow, RuleMatchRow
from agent.db.cameras import camera_names, require_camera
from agent.db.modes import record_mode
from agent.db.tables import EventRow
from agent.errors import BadInput, NotFound
from agent.notifications.outbox import change_preferences, read_preferences
from agent.notifications.schemas import Preferences
from camera.names import fold


class AlertService:
    """Lists and marks alerts, and holds the notification preferences."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def all(self, *, state: AlertState | None = None, limit: int = 50) -> list[Alert]:
        """Returns alerts, newest first."""
        conditions = [col(AlertRow.state) == state] if state else []
        with self._ctx.database.read() as session:
            return read_alerts(session, self._ctx.zone, conditions, limit)

    def mark(self, ids: Sequence[int], state: AlertMark) -> list[Alert]:
        """Sets the state of alerts. Removing a "wrong" mark makes the alerts that it quieted new again."""
        with self._ctx.database.write() as session:
            for alert_id in ids:
                if (alert := session.get(AlertRow, alert_id)) is None:
                    raise NotFound(f"there is no alert {alert_id}")
                alert.state, alert.quieted_by = state, None
                appearance = TrackAppearance.model_validate(alert.look) if alert.look else None
                if state == "wrong" and appearance and not is_confident_person(appearance):
                    alert.has_person = False  # A real person who joins the event still gets a message.
            if state != "wrong":
                quieted = update(AlertRow).where(col(AlertRow.quieted_by).in_(ids))
                session.exec(quieted.values(state="new", quieted_by=None))
            return read_alerts(session, self._ctx.zone, [col(AlertRow.id).in_(ids)], len(ids))

    def preferences(self) -> Preferences:
        with self._ctx.database.read() as session:
            return read_preferences(session)

    def update_preferences(self, **changes: object) -> Preferences:
        with self._ctx.database.write() as session:
            preferences = change_preferences(session, **changes)
            record_mode(session, preferences.mode, self._ctx.clock())
            return preferences

    def set_neighbours(self, first: str, second: str, on: bool) -> Preferences:
        """Sets whether one visit can continue from one of these cameras to the other."""
        with self._ctx.database.write() as session:
            pair = [
                (self._ctx.camera_config(name) or require_camera(session, name)).name
                for name in (first, second)
            ]
            if len(folded := set(map(fold, pair))) < 2:
                raise BadInput("a camera cannot be its own neighbour")
            others = [each for each in read_preferences(session).neighbours if set(map(fold, each)) != folded]
            return change_preferences(session, neighbours=[*others, tuple(pair)] if on else others)


def read_alerts(
    session: Session, zone: tzinfo, conditions: Sequence[ColumnElement[bool]], limit: int
) -> list[Alert]:
    """Returns the alerts that meet the conditions, newest first."""
    chosen = select(AlertRow, EventRow.description).outerjoin(EventRow).where(*conditions)
    rows = session.exec(
        chosen.order_by(col(AlertRow.start_at).desc(), col(AlertRow.id).desc()).limit(limit)
    ).all()
    matches = select(RuleMatchRow.alert_id, RuleMatchRow.event_id).where(
        col(RuleMatchRow.alert_id).in_(row.id for row, _ in rows)
    )
    events, names = defaultdict[int | None, set[int]](set), camera_names(session)
    for alert_id, event_id in session.exec(matches):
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
                "muted_by": row.muted_by,
                "mute_text": row.mute_text,
                "event_ids": sorted(events[row.id] | {row.event_id or 0} - {0}),
            }
        )
        for row, description in rows
    ]
