"""Buffers the reports of live cameras in bounded memory, and writes them to the database."""

import logging
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import PurePosixPath

from sqlalchemy.exc import DataError, IntegrityError
from sqlmodel import Session, col, delete, select

from agent.context import AppContext
from agent.db.alert_tables import PendingEventRow
from agent.db.cameras import STALE_AFTER, add_span, camera_names, ensure_current_camera, live_cameras
from agent.db.events import (
    CLIP_PADDING,
    EventContents,
    ImageFile,
    delete_unused_images,
    event_files,
    file_equals,
    image_files,
    image_rows,
    store_event,
    write_images,
)
from agent.db.media_folder import event_folder
from agent.db.media_marker import require_media
from agent.db.tables import EPOCH, EventRow, JobKind, JobRow, LiveCameraRow, SpanState
from agent.errors import StoreError
from agent.jobs.queue import new_job
from agent.media.clips import clip_start
from agent.times import Span, from_unix
from agent.vision.captioner import sentence_from_tracks
from camera.config import CameraConfig
from camera.names import camera_key
from camera.types import (
    HEARTBEAT_S,
    AnalysisReport,
    CameraReport,
    ConnectionReport,
    DetectedEvent,
    EventReport,
)

log = logging.getLogger(__name__)

MAX_REPORT_GAP_S = 3 * HEARTBEAT_S
MAX_UNSTORED = 2000
_SIGHTS = {
    "clear": SpanState.WATCHED,
    "frozen": SpanState.FROZEN,
    "covered": SpanState.COVERED,
    "unanalysed": SpanState.UNANALYSED,
}
_STATES = {"clear": "watching", "frozen": "frozen", "covered": "covered", "unanalysed": "not_analysed"}

SNAPSHOT_ONLY_BYTES = 32 * 2**20
MAX_BYTES = 64 * 2**20
ABANDONED_AFTER_S = 30.0
_SIGHTING_BYTES = 300
_REPORT_BYTES = 2000

# MERGED
# Turns one camera's reports into spans of time. It touches no file and no row.


@dataclass(frozen=True, slots=True)
class CameraUptime:
    first_report_s: float | None = None
    connection: ConnectionReport | None = None
    analysis: AnalysisReport | None = None
    unstored: tuple[tuple[SpanState, Span], ...] = ()

    @property
    def current_analysis(self) -> AnalysisReport | None:
        if self.connection is None or self.analysis is None or not self.connection.is_online:
            return None
        return (
            self.analysis
            if self.connection.at_s - self.analysis.until_s <= STALE_AFTER.total_seconds()
            else None
        )

    @property
    def state(self) -> str:
        if self.connection is None:
            return "down"
        if not self.connection.is_online:
            return "offline"
        return _STATES[sight.state] if (sight := self.current_analysis) else "not_analysed"

    @property
    def is_recording(self) -> bool:
        return (
            self.connection is not None
            and self.connection.is_online
            and self.connection.recording_error is None
        )

    @property
    def errors(self) -> list[str]:
        link, sight = self.connection, self.current_analysis
        if link is None:
            return []
        # The recorder tries to write only while packets come, so an offline camera's recording fault is old.
        found = (link.error, link.recording_error if link.is_online else None, sight.error if sight else None)
        return [fault for fault in found if fault]

    def with_analysis(self, report: AnalysisReport) -> "CameraUptime":
        return replace(self, analysis=report).with_span(_SIGHTS[report.state], report.since_s, report.until_s)

    def with_connection(self, report: ConnectionReport) -> "CameraUptime":
        before, after = self.connection, replace(self, connection=report)
        if before is None:
            return replace(after, first_report_s=report.at_s)
        has_restarted = before.received_until_s is not None and report.received_until_s is None
        if has_restarted or report.at_s - before.at_s > MAX_REPORT_GAP_S:
            return after.with_span(SpanState.DOWN, before.at_s, report.at_s)
        if before.recording_error or report.recording_error:
            after = after.with_span(SpanState.NOT_RECORDED, before.at_s, report.at_s)
        if before.is_online and report.is_online:
            return after.with_span(SpanState.ONLINE, before.at_s, report.at_s)
        # Silence takes a while to be sure of, and began with the last packet.
        since_s = (
            min(before.at_s, report.received_until_s or before.at_s) if before.is_online else before.at_s
        )
        return after.with_span(SpanState.OFFLINE, since_s, report.at_s)

    def with_span(self, state: SpanState, since_s: float, until_s: float) -> "CameraUptime":
        if until_s <= since_s:
            return self  # The clock was set back.
        span, others = Span(from_unix(since_s), from_unix(until_s)), []
        for entry in self.unstored:
            if entry[0] is state and entry[1].touches(span):
                span = span.joined(entry[1])
            else:
                others.append(entry)
        # Time of which nothing is stored reads as not watched, so forgetting it all claims nothing false.
        return replace(self, unstored=(*(others if len(others) < MAX_UNSTORED else ()), (state, span)))

    def without(self, stored: "CameraUptime") -> "CameraUptime":
        done = set(stored.unstored)
        return replace(self, unstored=tuple(entry for entry in self.unstored if entry not in done))


# MERGED
# Holds the reports of live cameras in bounded memory, until they can be stored.


@dataclass(frozen=True, slots=True)
class EventUpdate:
    """The latest state of one event, which its folder stands for."""

    folder: str
    report: EventReport
    num_bytes: int


@dataclass(frozen=True, slots=True)
class _OpenEvent:
    folder: str
    end_s: float
    heard_s: float


class ReportBuffer:
    """Safe to share between threads. Its lock is never held across I/O."""

    def __init__(self, on_event: Callable[[], None]) -> None:
        self._on_activity = on_event
        self._lock = threading.Lock()
        self._timelines: dict[str, CameraUptime] = defaultdict(CameraUptime)
        self._open: dict[str, _OpenEvent] = {}
        self._updates: dict[str, EventUpdate] = {}
        self._num_bytes = 0

    def add(self, report: CameraReport) -> None:
        """Never waits for the database or the disk."""
        with self._lock:
            match report:
                case ConnectionReport():
                    self._timelines[report.camera] = self._timelines[report.camera].with_connection(report)
                case AnalysisReport():
                    self._timelines[report.camera] = self._timelines[report.camera].with_analysis(report)
                case EventReport():
                    self._hold(self._folder_for(report), report)
                    self._on_activity()

    def unstored(self) -> tuple[list[EventUpdate], dict[str, CameraUptime]]:
        """Events in the order in which they opened, and the timelines as of the same moment."""
        with self._lock:
            return list(self._updates.values()), dict(self._timelines)

    def open_folders(self) -> set[str]:
        """Those of the events that perception is still reporting on, or that have yet to be stored."""
        since_s = time.monotonic() - ABANDONED_AFTER_S
        with self._lock:
            return {
                *self._updates,
                *(event.folder for event in self._open.values() if event.heard_s > since_s),
            }

    def release(self, update: EventUpdate, *, is_lost: bool = False) -> None:
        with self._lock:
            if self._updates.get(update.folder) is update:
                self._num_bytes -= self._updates.pop(update.folder).num_bytes
            if is_lost:
                self._mark_lost(update.report)

    def release_uptimes(self, stored: Mapping[str, CameraUptime], current_keys: set[str]) -> None:
        with self._lock:
            for key, timeline in stored.items():
                self._timelines[key] = self._timelines[key].without(timeline)
                if key not in current_keys and not self._timelines[key].unstored:
                    del self._timelines[key]

    def _folder_for(self, report: EventReport) -> str:
        activity, known = report.event, self._open.pop(report.camera, None)
        # What starts after the open event's end is another one: perception was restarted in between.
        if known and activity.start_s <= known.end_s:
            folder = known.folder
        else:
            folder = str(event_folder(from_unix(activity.start_s), secrets.token_hex(6), 1))
        if not report.is_final:
            self._open[report.camera] = _OpenEvent(folder, activity.end_s, time.monotonic())
        return folder

    def _hold(self, folder: str, report: EventReport) -> None:
        earlier = self._updates.get(folder)
        others_bytes = self._num_bytes - (earlier.num_bytes if earlier else 0)
        if others_bytes > SNAPSHOT_ONLY_BYTES:
            report = replace(report, event=_with_snapshot_only(report.event))
        update = EventUpdate(folder, report, _num_bytes(report.event))
        if others_bytes and others_bytes + update.num_bytes > MAX_BYTES:
            log.warning("Too many events are waiting for the store, so one from %s is lost", report.camera)
            self._mark_lost(report)
        else:
            self._updates[folder] = update
            self._num_bytes = others_bytes + update.num_bytes

    def _mark_lost(self, report: EventReport) -> None:
        self._timelines[report.camera] = self._timelines[report.camera].with_span(
            SpanState.UNANALYSED, report.event.start_s, report.event.end_s
        )


def _with_snapshot_only(activity: DetectedEvent) -> DetectedEvent:
    tracks = tuple(replace(track, crops=()) for track in activity.tracks)
    return replace(activity, tracks=tracks, frames=activity.frames[:1])


def _num_bytes(activity: DetectedEvent) -> int:
    pictures = [*activity.frames, *(crop for track in activity.tracks for crop in track.crops)]
    num_sightings = sum(len(track.path) for track in activity.tracks)
    return _REPORT_BYTES + _SIGHTING_BYTES * num_sightings + sum(len(picture.jpeg) for picture in pictures)


# MERGED
# Writes what the intake holds to the store: events at once, and all cameras' health once a heartbeat.


class LiveWriter:
    """`folder_faults` is kept by the watcher of folders: by camera key, why one cannot be imported from."""

    def __init__(
        self, ctx: AppContext, intake: ReportBuffer, folder_faults: Mapping[str, str], heartbeat_s: float
    ) -> None:
        self._ctx = ctx
        self._intake = intake
        self._folder_faults = folder_faults
        self._heartbeat_s = heartbeat_s
        self._beat_s = -math.inf
        self._configs: dict[str, CameraConfig] | None = None
        self.registry_error: str | None = None
        self._names: dict[str, str] = {}
        self._has_stored_names = self._has_had_cameras = False

    def cameras(self) -> list[CameraConfig]:
        """As they were when the roster could last be read."""
        return list((self._configs or {}).values())

    def write(self, *, is_last: bool = False) -> None:
        updates, timelines = self._intake.unstored()
        self._follow_roster()
        # Events go first: time must not read as watched while what was seen in it is still missing.
        for update in updates:
            self._store(update)
        if is_last or time.monotonic() - self._beat_s >= self._heartbeat_s:
            with self._ctx.database.write() as session:
                self._follow_roster()  # A rename may have been stored while this waited.
                close_abandoned(self._ctx, session, () if is_last else self._intake.open_folders())
                self._store_health(session, timelines, is_last)
            self._intake.release_uptimes(timelines, set(self._configs or timelines))
            self._beat_s = time.monotonic()

    def _follow_roster(self) -> None:
        try:
            self._configs, self.registry_error = self._ctx.camera_configs(), None
        except StoreError as error:
            if str(error) != self.registry_error:
                log.warning("Going on with the cameras as they were: %s", error)
            self.registry_error = str(error)
        else:
            self._has_had_cameras |= bool(self._configs)
            # Removing the last camera leaves the file, so the owner may not know of this.
            if self._has_had_cameras and not self._configs and not self._ctx.registry.path.exists():
                self.registry_error = f"no camera is recorded, because {self._ctx.registry.path} is gone"
        if not self._has_stored_names:
            with self._ctx.database.read() as session:
                self._names = {camera_key(name): name for name in camera_names(session).values()}
            self._has_stored_names = True
        self._names |= {key: config.name for key, config in (self._configs or {}).items()}

    def _store(self, update: EventUpdate) -> None:
        key = update.report.camera
        try:
            store_update(self._ctx, self._names.get(key, key), update)
        except Exception as error:
            is_refused = isinstance(error.__cause__, IntegrityError | DataError)
            if isinstance(error, StoreError | OSError) and not is_refused:
                raise
            # The report itself is at fault, and must not hold up those behind it for ever.
            log.exception("An event on %s cannot be stored", key)
            self._intake.release(update, is_lost=True)
        else:
            self._intake.release(update)

    def _store_health(self, session: Session, timelines: Mapping[str, CameraUptime], is_last: bool) -> None:
        rows, configs = live_cameras(session), self._configs or {}
        for key in sorted({*configs, *timelines} & set(self._names)):
            camera_id = ensure_current_camera(session, self._ctx.registry, self._names[key]).id
            timeline = timelines.get(key, CameraUptime())
            for state, span in timeline.unstored:
                add_span(session, camera_id, state, span)
            if config := configs.get(key):
                row = rows.pop(camera_id, None)
                row = row or LiveCameraRow(camera_id=camera_id, heard_at=self._now(timeline))
                self._describe(session, row, config, timeline)
                if is_last:
                    row.state, row.is_recording = "down", False
                session.add(row)
        if self._configs is not None:
            for row in rows.values():
                row.state, row.is_recording, row.removed_at = "down", False, row.heard_at

    def _now(self, timeline: CameraUptime) -> datetime:
        return self._ctx.clock() if timeline.first_report_s is None else from_unix(timeline.first_report_s)

    def _describe(
        self, session: Session, row: LiveCameraRow, config: CameraConfig, timeline: CameraUptime
    ) -> None:
        if timeline.first_report_s is not None or config.is_folder:
            resumed_at = self._now(timeline)
            if row.heard_at < resumed_at and not row.removed_at and not config.is_folder:
                add_span(session, row.camera_id, SpanState.DOWN, Span(row.heard_at, resumed_at))
            row.removed_at = None
        row.privacy = [area.model_dump(mode="json") for area in config.layout.privacy]
        if config.is_folder:
            fault = self._folder_faults.get(config.key)
            row.state, row.faults = ("offline", [fault]) if fault else ("watching", [])
            row.heard_at = self._ctx.clock()
            return
        row.state, link, sight = timeline.state, timeline.connection, timeline.current_analysis
        row.is_recording, row.faults = timeline.is_recording, timeline.errors
        row.decoding = sight.decoding if sight else None
        if link:
            row.heard_at = from_unix(link.at_s)
            row.seen_at = from_unix(link.received_until_s) if link.received_until_s else row.seen_at


# MERGED
# Opens, updates and closes the events of live cameras.


def store_update(ctx: AppContext, camera: str, update: EventUpdate) -> None:
    """New files, then the rows, then the files that they no longer name. Safe to repeat."""
    activity = update.report.event
    start, end = from_unix(activity.start_s), from_unix(activity.end_s)
    shots = _write_pictures(ctx, camera, update)
    key = camera_key(ctx.registry.history().current_name(camera))
    playable_from = clip_start(ctx.media, key, start - CLIP_PADDING, end + CLIP_PADDING)
    with ctx.database.write() as session:
        event = session.exec(select(EventRow).where(EventRow.folder == update.folder)).first()
        event = event or EventRow(
            camera_id=ensure_current_camera(session, ctx.registry, camera).id,
            folder=update.folder,
            start_at=start,
            end_at=end,
            description="",
            described_by="tracks",
        )
        event.start_at, event.end_at, event.kept_since = start, end, end
        event.clip_start_at, event.clip_end_at = playable_from, playable_from and end + CLIP_PADDING
        event.description, event.described_by = sentence_from_tracks(activity.tracks), "tracks"
        event.is_ongoing = True
        store_event(session, ctx.media, event, EventContents(EPOCH, activity.tracks, shots))
        session.add(PendingEventRow(event_id=event.id))
        # An event that was given up for abandoned has jobs already, which were for its earlier state.
        session.exec(delete(JobRow).where(col(JobRow.event_id) == event.id))
        if update.report.is_final:
            _close(ctx, session, event)
    delete_unused_images(ctx.media.path(update.folder), (shot.name for shot in shots))


def close_abandoned(ctx: AppContext, session: Session, open_folders: Collection[str]) -> None:
    """Closes, as they last stood, the events that a crash or a stop left open."""
    ongoing = select(EventRow).where(col(EventRow.is_ongoing).is_(True))
    for event in session.exec(ongoing.order_by(col(EventRow.id))).all():
        if event.folder and event.folder not in open_folders:
            _close(ctx, session, event)
            session.add(PendingEventRow(event_id=event.id))
            delete_unused_images(ctx.media.path(event.folder), event_files(session, event))


def _close(ctx: AppContext, session: Session, event: EventRow) -> None:
    event.is_ongoing = False
    if image_rows(session, event.id):
        session.add_all(new_job(event.id, kind, ctx.clock()) for kind in JobKind)


def _write_pictures(ctx: AppContext, camera: str, update: EventUpdate) -> tuple[ImageFile, ...]:
    """An event without pictures is better than none, so a full or missing disk costs only those."""
    activity, folder = update.report.event, ctx.media.path(update.folder)
    # A database that is away fails outside the `try`, so the event waits for it with all its pictures.
    with ctx.database.read() as session:
        try:
            require_media(session, ctx.media)
            with ctx.media.writing_folder(PurePosixPath(update.folder)):
                return write_images(folder, activity)
        except StoreError as error:
            log.warning("An event on %s lacks pictures: %s", camera, error)
    return _surviving(ctx, update) or tuple(
        shot for shot, jpeg in image_files(activity) if file_equals(folder / shot.name, jpeg)
    )


def _surviving(ctx: AppContext, update: EventUpdate) -> tuple[ImageFile, ...]:
    """The whole frames that an earlier update stored."""
    with ctx.database.read() as session:
        event_id = session.exec(select(EventRow.id).where(EventRow.folder == update.folder)).first()
        return tuple(
            ImageFile(PurePosixPath(row.file).name, row.taken_at.timestamp(), None, row.rank)
            for row in (image_rows(session, event_id) if event_id else ())
            if row.track_id is None
        )
