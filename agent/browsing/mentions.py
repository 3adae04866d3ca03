"""Removes what alerts, messages, digests and conversations say about events that are being deleted."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlmodel import Session, col, delete, select

from agent.alerts.inbox import read_alerts
from agent.alerts.looks import looks_of
from agent.alerts.results import Alert
from agent.delivery.bursts import HELD
from agent.schedules.digest import alert_line, line_stamp
from agent.site import Site
from agent.store.alert_tables import AlertRow, CaseRow, MessageRow, RuleRow, RunRow, ScheduleRow
from agent.store.tables import CameraRow, EventRow, TrackRow
from agent.store.turns import erase_turns_about
from agent.vocabulary import KIND_OF_LABEL
from camera.labels import Label

DELETED_MESSAGE = "Its event has been deleted."
MAX_ALERTS = 1000
_SUMMARY_TITLE = re.compile(r"\d+ more alerts")


def remove_mentions(site: Site, session: Session, events: Sequence[EventRow]) -> None:
    """Call it in the transaction that deletes the events, while their rows are still there."""
    ids = {event.id for event in events}
    with_cases = select(CaseRow.alert_id).where(col(CaseRow.event_id).in_(ids))
    theirs = col(AlertRow.event_id).in_(ids) | col(AlertRow.id).in_(with_cases)
    alerts = session.exec(select(AlertRow).where(theirs)).all()
    starts = {alert.start_at for alert in alerts}
    by_id = {event.id: event for event in events}
    plain_titles = {
        alert.title: _plain_title(session, by_id[alert.event_id])
        for alert in alerts
        if alert.event_id in by_id
    }
    for alert in alerts:
        _detach_alert(site, session, alert, ids)
    for title in session.exec(select(AlertRow.title).where(col(AlertRow.title).in_(plain_titles)).distinct()):
        del plain_titles[title]  # It is another alert's too.
    digests = _DigestEditor(site, session, starts, _own_descriptions(session, events))
    _edit_messages(session, by_id, digests, plain_titles)
    for run in session.exec(select(RunRow)).all():
        run.summary = digests.edit(run.summary)
    erase_turns_about(session, ids)


def _detach_alert(site: Site, session: Session, alert: AlertRow, ids: Collection[int]) -> None:
    """An alert goes with its visit's last event, unless it is marked wrong and so quiets others."""
    cases = select(CaseRow.event_id, RuleRow.text).join(RuleRow).where(CaseRow.alert_id == alert.id)
    left = session.exec(cases.where(col(CaseRow.event_id).not_in(ids)).order_by(col(CaseRow.id))).all()
    if left:
        alert.reasons = list(dict.fromkeys(text for _, text in left))
        if alert.state != "wrong":
            looks = looks_of(session, site.media, left[0][0])
            alert.look = looks[0].model_dump(mode="json") if looks else None
    if alert.event_id not in ids:
        return
    if left:
        event = session.get_one(EventRow, left[0][0])
        alert.event_id, alert.camera_id, alert.title = event.id, event.camera_id, _plain_title(session, event)
    elif alert.state == "wrong":
        camera = session.get_one(CameraRow, session.get_one(EventRow, alert.event_id).camera_id)
        alert.event_id, alert.title, alert.reasons = None, f"{camera.name}: a deleted event", []
    else:
        session.exec(delete(AlertRow).where(col(AlertRow.id) == alert.id))


def _plain_title(session: Session, event: EventRow) -> str:
    """The camera and the kind of thing, with nothing that a model said."""
    labels = session.exec(select(TrackRow.label).where(TrackRow.event_id == event.id)).all()
    label = min(map(Label, labels), key=lambda each: each is not Label.PERSON, default=None)
    what = KIND_OF_LABEL[label].one if label else "something"
    return f"{session.get_one(CameraRow, event.camera_id).name}: {what}"


def _own_descriptions(session: Session, events: Sequence[EventRow]) -> set[str]:
    """Those that no other event shares."""
    texts = {event.description for event in events} - {""}
    others = col(EventRow.id).not_in([event.id for event in events]) & col(EventRow.description).in_(texts)
    return texts - set(session.exec(select(EventRow.description).where(others).distinct()))


class _DigestEditor:
    """Takes the deleted events' lines out of a digest, and leaves its counts.

    A line names no event, and its description may have been rewritten since. So it is also known by the
    minute of its alert, unless it is just what another alert of that minute says.
    """

    def __init__(
        self, site: Site, session: Session, starts: Collection[datetime], descriptions: Collection[str]
    ) -> None:
        self._stamps = tuple(line_stamp(start.astimezone(site.zone)) for start in starts)
        self._endings = tuple(f". {text}" for text in descriptions)
        others: list[Alert] = []
        for minute in {start.replace(second=0, microsecond=0) for start in starts}:
            same_minute = col(AlertRow.start_at).between(minute, minute + timedelta(minutes=1))
            others += read_alerts(session, site.zone, [same_minute], MAX_ALERTS)
        self._kept_lines = set(map(alert_line, others))

    def edit(self, text: str) -> str:
        return "\n".join(line for line in text.split("\n") if not self._is_theirs(line))

    def _is_theirs(self, line: str) -> bool:
        return line not in self._kept_lines and (
            line.startswith(self._stamps) or line.endswith(self._endings)
        )


def _edit_messages(
    session: Session, events: dict[int, EventRow], digests: _DigestEditor, plain_titles: dict[str, str]
) -> None:
    """An alert that is still queued is sent, since deleting must silence nothing, but without its details."""
    digest_titles = set(session.exec(select(ScheduleRow.text)))
    texts = select(MessageRow.id, MessageRow.title, MessageRow.body, MessageRow.event_ids)
    for key, title, body, event_ids in session.exec(texts).all():
        is_summary = bool(_SUMMARY_TITLE.fullmatch(title))
        is_alert = len(event_ids) == 1 and not is_summary and title not in digest_titles
        edited = body if is_alert else digests.edit(body)
        for old, plain in plain_titles.items() if is_summary else ():
            edited = edited.replace(f"{old} (", f"{plain} (")
        if edited == body and events.keys().isdisjoint(event_ids):
            continue
        message = session.get_one(MessageRow, key)
        message.body, message.event_ids = edited, [each for each in event_ids if each not in events]
        if is_alert:
            is_queued = message.state in ("pending", HELD)
            message.title = _plain_title(session, events[event_ids[0]]) if is_queued else ""
            message.body, message.describes, message.picture = DELETED_MESSAGE, False, None
