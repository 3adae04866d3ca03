"""Deletes the events that an owner has chosen, with every copy and mention of them."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlmodel import Session, col, delete, func, select

from agent.alerts.create import load_appearances
from agent.alerts.schemas import Alert
from agent.alerts.service import read_alerts
from agent.browsing.schemas import Deletion, EventRecording
from agent.context import AppContext
from agent.db import backend
from agent.db.alert_tables import AlertRow, MessageRow, RuleMatchRow, RuleRow, RunRow, ScheduleRow
from agent.db.cameras import add_span
from agent.db.conversations import erase_turns_about
from agent.db.database import DATABASE_NAME, STORE_ID, read_meta
from agent.db.events import (
    CLIP_PADDING,
    SIDECAR_NAME,
    delete_file,
    delete_pending_files,
    delete_unused_images,
    live_events_near,
    remove_event,
)
from agent.db.filters import purge_deleted_words
from agent.db.media_marker import require_media
from agent.db.sqlite import BACKUP_FOLDER, SqliteBackend
from agent.db.tables import (
    MAX_ID,
    CameraRow,
    EventRow,
    PendingDeleteRow,
    ReferenceImageRow,
    RetentionClass,
    SegmentRow,
    SpanState,
    TrackRow,
)
from agent.db.vectors import update_index
from agent.errors import StoreError
from agent.language.vocabulary import KIND_OF_LABEL
from agent.media.cache import ClipCache
from agent.media.clips import find_segments
from agent.media.segment_index import drop_segment
from agent.notifications.outbox import HELD
from agent.retention.state import ProtectedSpans
from agent.schedules.digest import alert_line, line_stamp
from agent.times import Span, from_unix
from camera.names import camera_key
from camera.recording.segments import is_being_written
from camera.types import Label
from common.drafts import remove_dead_drafts

log = logging.getLogger(__name__)

STILL_RECORDING = "its recording is still being written, so try again in a minute"

DELETED_MESSAGE = "Its event has been deleted."
MAX_ALERTS = 1000
_SUMMARY_TITLE = re.compile(r"\d+ more alerts")


@dataclass(frozen=True, slots=True)
class DeleteOptions:
    erase_recording: bool
    erase_names: bool
    dry_run: bool


def delete_events(ctx: AppContext, ids: Sequence[int], options: DeleteOptions) -> Deletion:
    """Deletes the events that are neither protected nor ongoing. Each leaves a gap in the coverage."""
    # Choosing and deleting share one transaction, so an event cannot be protected in between.
    with ctx.database.read() if options.dry_run else ctx.database.write() as session:
        require_media(session, ctx.media)
        events, segments, kept = _choose(ctx, session, ids, options)
        protected = ProtectedSpans.read(session)
        erasable = [segment for segment in segments if not protected.cover(segment)]
        result = Deletion(
            deleted=[event.id for event in events],
            kept=kept,
            recording=_describe_recording(session, events, segments, erasable),
            names=_reference_names(session, events),
            erased_recording=options.erase_recording,
            erased_names=options.erase_names,
            dry_run=options.dry_run,
        )
        if options.dry_run or not events:
            return result
        folders = {event.id: event.folder for event in events}
        if options.erase_recording:
            # Segments go first, so that after a kill the owner can still find the events and repeat this.
            _erase_segments(ctx, session, erasable)
        _delete_rows(ctx, session, events, options)
    return result.model_copy(update={"warnings": _delete_copies(ctx, folders, options)})


def _delete_copies(ctx: AppContext, folders: dict[int, str | None], options: DeleteOptions) -> list[str]:
    """Deletes the copies outside the database. A step that fails adds a warning, and the rest still run."""
    cache, ids, warnings = ClipCache(ctx.media), set(folders), []
    steps: list[Callable[[], None]] = [
        lambda: _delete_files(ctx, folders),
        lambda: cache.remove_if(lambda origin: not ids.isdisjoint(origin.event_ids)),
        lambda: _delete_from_nightly_copy(ctx, folders, options),
        ctx.database.truncate_wal,
    ]
    for step in steps:
        try:
            step()
        except (StoreError, OSError) as error:
            warnings.append(f"a copy of what was deleted may be left on the disk: {error}")
            log.warning("%s", warnings[-1])
    return warnings


def _choose(
    ctx: AppContext, session: Session, ids: Sequence[int], options: DeleteOptions
) -> tuple[list[EventRow], list[SegmentRow], dict[int, str]]:
    """Returns the events to delete, the segments that show them, and why each other event is kept."""
    events, segments, kept = [], dict[str, SegmentRow](), {}
    for key in dict.fromkeys(ids):
        if (event := session.get(EventRow, key) if 0 < key <= MAX_ID else None) is None:
            kept[key] = "there is no such event"
        elif event.is_protected or event.is_ongoing:
            kept[key] = "it is protected" if event.is_protected else "it is still going on"
        else:
            found = _segments_of(ctx, session, event)
            if options.erase_recording and any(is_being_written(ctx.media.path(file)) for file in found):
                kept[key] = STILL_RECORDING
            else:
                events.append(event)
                segments |= found
    return events, list(segments.values()), kept


def _segments_of(ctx: AppContext, session: Session, event: EventRow) -> dict[str, SegmentRow]:
    """Returns the event's segments by file. One that is not indexed yet gets a row that is not stored."""
    span = Span(event.start_at - CLIP_PADDING, event.end_at + CLIP_PADDING)
    indexed = select(SegmentRow).where(
        SegmentRow.camera_id == event.camera_id,
        SegmentRow.end_at > span.start,
        SegmentRow.start_at < span.end,
    )
    rows = {row.file: row for row in session.exec(indexed)}
    key = camera_key(session.get_one(CameraRow, event.camera_id).name)
    for segment in find_segments(ctx.media, key, span):
        if (file := ctx.media.relative_name(segment.path)) not in rows:
            rows[file] = SegmentRow(
                camera_id=event.camera_id,
                file=file,
                start_at=from_unix(segment.start_s),
                end_at=from_unix(segment.end_s),
                size_bytes=segment.size_bytes,
                worth=RetentionClass.EVENT,
                kept_since=from_unix(segment.end_s),
            )
    return rows


def _describe_recording(
    session: Session,
    events: Sequence[EventRow],
    segments: Sequence[SegmentRow],
    erasable: Sequence[SegmentRow],
) -> EventRecording:
    def seconds(rows: Sequence[SegmentRow]) -> int:
        return round(sum((row.end_at - row.start_at).total_seconds() for row in rows))

    shown = {
        event.id
        for row in erasable
        for event in live_events_near(session, row.camera_id, row.start_at, row.end_at)
    }
    return EventRecording(
        seconds=seconds(erasable),
        protected_seconds=seconds(segments) - seconds(erasable),
        other_event_ids=sorted(shown - {event.id for event in events}),
    )


def _reference_names(session: Session, events: Sequence[EventRow]) -> list[str]:
    of_events = col(ReferenceImageRow.event_id).in_([event.id for event in events])
    names = (
        select(func.min(ReferenceImageRow.name)).where(of_events).group_by(col(ReferenceImageRow.folded_name))
    )
    return sorted(session.exec(names))


def _erase_segments(ctx: AppContext, session: Session, segments: Sequence[SegmentRow]) -> None:
    for segment in segments:
        try:
            delete_file(path := ctx.media.path(segment.file), num_folders=1)
        except OSError as error:
            raise StoreError(f"cannot erase {path}, so no event was deleted: {error.strerror}") from error
        session.add(segment)  # One that was not indexed yet may hold other events' clips too.
        session.flush()
        drop_segment(session, segment)


def _delete_rows(
    ctx: AppContext, session: Session, events: Sequence[EventRow], options: DeleteOptions
) -> None:
    _remove_mentions(ctx, session, events)
    if options.erase_names:
        session.exec(
            delete(ReferenceImageRow).where(
                col(ReferenceImageRow.event_id).in_([event.id for event in events])
            )
        )
    for event in events:
        add_span(session, event.camera_id, SpanState.DELETED, Span(event.start_at, event.end_at))
        remove_event(session, event)
    purge_deleted_words(session)
    update_index(session)


def _delete_files(ctx: AppContext, folders: dict[int, str | None]) -> None:
    """Deletes the events' files, and any unused images and drafts that a kill left in their folders."""
    with ctx.database.write() as session:
        for folder in map(ctx.media.path, filter(None, folders.values())):
            delete_unused_images(folder, keep=())
            remove_dead_drafts(folder)
            (folder / f".{SIDECAR_NAME}.part").unlink(missing_ok=True)  # Earlier releases' draft.
        errors = delete_pending_files(session, ctx.media)
    if errors:
        raise StoreError(errors[0])


def _delete_from_nightly_copy(
    ctx: AppContext, folders: dict[int, str | None], options: DeleteOptions
) -> None:
    """Deletes the events from the nightly backup, so that restoring it does not bring them back."""
    copy = SqliteBackend(ctx.media.data / BACKUP_FOLDER / DATABASE_NAME)
    if copy.revision() != backend.latest_revision():
        return
    with ctx.database.read() as session:
        store_id = read_meta(session, STORE_ID)
    with copy.writing() as connection, Session(connection) as session:
        rows = session.exec(select(EventRow).where(col(EventRow.id).in_(folders))).all()
        # After a restore, an id may have been given out twice.
        events = [event for event in rows if event.folder == folders[event.id]]
        if events and read_meta(session, STORE_ID) == store_id:
            _delete_rows(ctx, session, events, options)
            # By the time it is restored, those names may be new files.
            session.exec(delete(PendingDeleteRow))
            session.flush()


def _remove_mentions(ctx: AppContext, session: Session, events: Sequence[EventRow]) -> None:
    """Removes what alerts, notifications, digests and conversations say about the events.

    Call it in the transaction that deletes the events, while their rows still exist.
    """
    ids = {event.id for event in events}
    with_matches = select(RuleMatchRow.alert_id).where(col(RuleMatchRow.event_id).in_(ids))
    of_events = col(AlertRow.event_id).in_(ids) | col(AlertRow.id).in_(with_matches)
    alerts = session.exec(select(AlertRow).where(of_events)).all()
    starts = {alert.start_at for alert in alerts}
    by_id = {event.id: event for event in events}
    plain_titles = {
        alert.title: _plain_title(session, by_id[alert.event_id])
        for alert in alerts
        if alert.event_id in by_id
    }
    for alert in alerts:
        _detach_alert(ctx, session, alert, ids)
    for title in session.exec(select(AlertRow.title).where(col(AlertRow.title).in_(plain_titles)).distinct()):
        del plain_titles[title]  # Another alert has the same title.
    digests = _DigestEditor(ctx, session, starts, _unique_descriptions(session, events))
    _edit_messages(session, by_id, digests, plain_titles)
    for run in session.exec(select(RunRow)).all():
        run.summary = digests.edit(run.summary)
    erase_turns_about(session, ids)


def _detach_alert(ctx: AppContext, session: Session, alert: AlertRow, ids: Collection[int]) -> None:
    """Detaches an alert from the deleted events, and deletes it if it has no other event.

    An alert that is marked wrong is kept, because it suppresses similar alerts.
    """
    matches = (
        select(RuleMatchRow.event_id, RuleRow.text).join(RuleRow).where(RuleMatchRow.alert_id == alert.id)
    )
    remaining = session.exec(
        matches.where(col(RuleMatchRow.event_id).not_in(ids)).order_by(col(RuleMatchRow.id))
    ).all()
    if remaining:
        alert.reasons = list(dict.fromkeys(text for _, text in remaining))
        if alert.state != "wrong":
            appearances = load_appearances(session, ctx.media, remaining[0][0])
            alert.look = appearances[0].model_dump(mode="json") if appearances else None
    if alert.event_id not in ids:
        return
    if remaining:
        event = session.get_one(EventRow, remaining[0][0])
        alert.event_id, alert.camera_id, alert.title = event.id, event.camera_id, _plain_title(session, event)
    elif alert.state == "wrong":
        camera = session.get_one(CameraRow, session.get_one(EventRow, alert.event_id).camera_id)
        alert.event_id, alert.title, alert.reasons = None, f"{camera.name}: a deleted event", []
    else:
        session.exec(delete(AlertRow).where(col(AlertRow.id) == alert.id))


def _plain_title(session: Session, event: EventRow) -> str:
    """Returns a title of the camera and the kind of object, with nothing that a model wrote."""
    labels = session.exec(select(TrackRow.label).where(TrackRow.event_id == event.id)).all()
    label = min(map(Label, labels), key=lambda each: each is not Label.PERSON, default=None)
    what = KIND_OF_LABEL[label].one if label else "something"
    return f"{session.get_one(CameraRow, event.camera_id).name}: {what}"


def _unique_descriptions(session: Session, events: Sequence[EventRow]) -> set[str]:
    """Returns the events' descriptions that no other event shares."""
    texts = {event.description for event in events} - {""}
    others = col(EventRow.id).not_in([event.id for event in events]) & col(EventRow.description).in_(texts)
    return texts - set(session.exec(select(EventRow.description).where(others).distinct()))


class _DigestEditor:
    """Removes the deleted events' lines from a digest, and leaves its counts.

    A line has no event id, and the event's description may have been rewritten since. So a line also matches
    by the minute of its alert, unless it is exactly the line of another alert in that minute.
    """

    def __init__(
        self, ctx: AppContext, session: Session, starts: Collection[datetime], descriptions: Collection[str]
    ) -> None:
        self._stamps = tuple(line_stamp(start.astimezone(ctx.zone)) for start in starts)
        self._endings = tuple(f". {text}" for text in descriptions)
        others: list[Alert] = []
        for minute in {start.replace(second=0, microsecond=0) for start in starts}:
            same_minute = col(AlertRow.start_at).between(minute, minute + timedelta(minutes=1))
            others += read_alerts(session, ctx.zone, [same_minute], MAX_ALERTS)
        self._kept_lines = set(map(alert_line, others))

    def edit(self, text: str) -> str:
        return "\n".join(line for line in text.split("\n") if not self._is_deleted(line))

    def _is_deleted(self, line: str) -> bool:
        return line not in self._kept_lines and (
            line.startswith(self._stamps) or line.endswith(self._endings)
        )


def _edit_messages(
    session: Session, events: dict[int, EventRow], digests: _DigestEditor, plain_titles: dict[str, str]
) -> None:
    """Removes the events' details from notifications. A queued alert is still sent, without them."""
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
