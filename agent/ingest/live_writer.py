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
_SPAN_STATES = {
    "clear": SpanState.WATCHED,
    "frozen": SpanState.FROZEN,
    "covered": SpanState.COVERED,
    "unanalysed": SpanState.UNANALYSED,
}
_CAMERA_STATES = {"clear": "watching", "frozen": "frozen", "covered": "covered", "unanalysed": "not_analysed"}

SNAPSHOT_ONLY_BYTES = 32 * 2**20
"""Once this much is buffered, further events keep only one image each."""
MAX_BYTES = 64 * 2**20
ABANDONED_AFTER_S = 30.0
"""An open event that has had no report for this long is closed."""
_TRACK_POINT_BYTES = 300
_REPORT_BYTES = 2000


@dataclass(frozen=True, slots=True)
class CameraUptime:
    """One camera's latest reports, and the spans of time made from them that are not stored yet."""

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
        return _CAMERA_STATES[analysis.state] if (analysis := self.current_analysis) else "not_analysed"

    @property
    def is_recording(self) -> bool:
        return (
            self.connection is not None
            and self.connection.is_online
            and self.connection.recording_error is None
        )

    @property
    def errors(self) -> list[str]:
        connection, analysis = self.connection, self.current_analysis
        if connection is None:
            return []
        # The recorder writes only while packets arrive, so an offline camera's recording error is old.
        found = (
            connection.error,
            connection.recording_error if connection.is_online else None,
            analysis.error if analysis else None,
        )
        return [error for error in found if error]

    def with_analysis(self, report: AnalysisReport) -> "CameraUptime":
        return replace(self, analysis=report).with_span(
            _SPAN_STATES[report.state], report.since_s, report.until_s
        )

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
        # An outage takes a while to detect, and began at the last packet.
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
        # Time with no stored span counts as not watched, so it is safe to drop spans when over the limit.
        return replace(self, unstored=(*(others if len(others) < MAX_UNSTORED else ()), (state, span)))

    def without(self, stored: "CameraUptime") -> "CameraUptime":
        done = set(stored.unstored)
        return replace(self, unstored=tuple(entry for entry in self.unstored if entry not in done))


@dataclass(frozen=True, slots=True)
class EventUpdate:
    """The latest state of one event. Its folder identifies the event."""

    folder: str
    report: EventReport
    num_bytes: int


@dataclass(frozen=True, slots=True)
class _OpenEvent:
    folder: str
    end_s: float
    reported_s: float


class ReportBuffer:
    """Holds reports until they are stored. It is thread-safe, and its lock is never held during I/O."""

    def __init__(self, on_event: Callable[[], None]) -> None:
        self._on_event = on_event
        self._lock = threading.Lock()
        self._uptimes: dict[str, CameraUptime] = defaultdict(CameraUptime)
        self._open: dict[str, _OpenEvent] = {}
        self._updates: dict[str, EventUpdate] = {}
        self._num_bytes = 0

    def add(self, report: CameraReport) -> None:
        """Adds a report. It never waits for the database or the disk."""
        with self._lock:
            match report:
                case ConnectionReport():
                    self._uptimes[report.camera] = self._uptimes[report.camera].with_connection(report)
                case AnalysisReport():
                    self._uptimes[report.camera] = self._uptimes[report.camera].with_analysis(report)
                case EventReport():
                    self._hold(self._folder_for(report), report)
                    self._on_event()

    def unstored(self) -> tuple[list[EventUpdate], dict[str, CameraUptime]]:
        """Returns the events in the order in which they began, and each camera's uptime at that moment."""
        with self._lock:
            return list(self._updates.values()), dict(self._uptimes)

    def open_folders(self) -> set[str]:
        """Returns the folders of the events that are still being reported, or are not stored yet."""
        since_s = time.monotonic() - ABANDONED_AFTER_S
        with self._lock:
            return {
                *self._updates,
                *(event.folder for event in self._open.values() if event.reported_s > since_s),
            }

    def release(self, update: EventUpdate, *, is_lost: bool = False) -> None:
        """Drops an update that was stored. If it could not be stored, its time is marked as not analysed."""
        with self._lock:
            if self._updates.get(update.folder) is update:
                self._num_bytes -= self._updates.pop(update.folder).num_bytes
            if is_lost:
                self._mark_lost(update.report)

    def release_uptimes(self, stored: Mapping[str, CameraUptime], current_keys: set[str]) -> None:
        with self._lock:
            for key, uptime in stored.items():
                self._uptimes[key] = self._uptimes[key].without(uptime)
                if key not in current_keys and not self._uptimes[key].unstored:
                    del self._uptimes[key]

    def _folder_for(self, report: EventReport) -> str:
        detected, known = report.event, self._open.pop(report.camera, None)
        # An event that starts after the open one's end is a new one: perception restarted in between.
        if known and detected.start_s <= known.end_s:
            folder = known.folder
        else:
            folder = str(event_folder(from_unix(detected.start_s), secrets.token_hex(6), 1))
        if not report.is_final:
            self._open[report.camera] = _OpenEvent(folder, detected.end_s, time.monotonic())
        return folder

    def _hold(self, folder: str, report: EventReport) -> None:
        earlier = self._updates.get(folder)
        others_bytes = self._num_bytes - (earlier.num_bytes if earlier else 0)
        if others_bytes > SNAPSHOT_ONLY_BYTES:
            report = replace(report, event=_with_snapshot_only(report.event))
        update = EventUpdate(folder, report, _num_bytes(report.event))
        if others_bytes and others_bytes + update.num_bytes > MAX_BYTES:
            log.warning("Too many events are waiting for the database, so one from %s is lost", report.camera)
            self._mark_lost(report)
        else:
            self._updates[folder] = update
            self._num_bytes = others_bytes + update.num_bytes

    def _mark_lost(self, report: EventReport) -> None:
        self._uptimes[report.camera] = self._uptimes[report.camera].with_span(
            SpanState.UNANALYSED, report.event.start_s, report.event.end_s
        )


def _with_snapshot_only(detected: DetectedEvent) -> DetectedEvent:
    tracks = tuple(replace(track, crops=()) for track in detected.tracks)
    return replace(detected, tracks=tracks, frames=detected.frames[:1])


def _num_bytes(detected: DetectedEvent) -> int:
    images = [*detected.frames, *(crop for track in detected.tracks for crop in track.crops)]
    num_points = sum(len(track.path) for track in detected.tracks)
    return _REPORT_BYTES + _TRACK_POINT_BYTES * num_points + sum(len(image.jpeg) for image in images)


class LiveWriter:
    """Stores buffered events at once, and the cameras' status once per heartbeat.

    `folder_errors` is the `errors` of the `FolderWatcher`.
    """

    def __init__(
        self, ctx: AppContext, buffer: ReportBuffer, folder_errors: Mapping[str, str], heartbeat_s: float
    ) -> None:
        self._ctx = ctx
        self._buffer = buffer
        self._folder_errors = folder_errors
        self._heartbeat_s = heartbeat_s
        self._last_heartbeat_s = -math.inf
        self._configs: dict[str, CameraConfig] | None = None
        self.registry_error: str | None = None
        self._names: dict[str, str] = {}
        self._has_stored_names = self._has_had_cameras = False

    def cameras(self) -> list[CameraConfig]:
        """Returns the cameras as they were when `cameras.json` could last be read."""
        return list((self._configs or {}).values())

    def write(self, *, is_last: bool = False) -> None:
        updates, uptimes = self._buffer.unstored()
        self._reload_cameras()
        # Events go first, so that time is never stored as watched while its events are missing.
        for update in updates:
            self._store(update)
        if is_last or time.monotonic() - self._last_heartbeat_s >= self._heartbeat_s:
            with self._ctx.database.write() as session:
                self._reload_cameras()  # A rename may have been stored while this waited.
                _close_abandoned(self._ctx, session, () if is_last else self._buffer.open_folders())
                self._store_status(session, uptimes, is_last)
            self._buffer.release_uptimes(uptimes, set(self._configs or uptimes))
            self._last_heartbeat_s = time.monotonic()

    def _reload_cameras(self) -> None:
        try:
            self._configs, self.registry_error = self._ctx.camera_configs(), None
        except StoreError as error:
            if str(error) != self.registry_error:
                log.warning("Keeping the cameras' previous settings: %s", error)
            self.registry_error = str(error)
        else:
            self._has_had_cameras |= bool(self._configs)
            # Removing the last camera leaves the file in place, so something else has deleted it.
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
            _store_update(self._ctx, self._names.get(key, key), update)
        except Exception as error:
            is_refused = isinstance(error.__cause__, IntegrityError | DataError)
            if isinstance(error, StoreError | OSError) and not is_refused:
                raise
            # The report itself is bad, and must not block the later ones for ever.
            log.exception("An event on %s cannot be stored", key)
            self._buffer.release(update, is_lost=True)
        else:
            self._buffer.release(update)

    def _store_status(self, session: Session, uptimes: Mapping[str, CameraUptime], is_last: bool) -> None:
        rows, configs = live_cameras(session), self._configs or {}
        for key in sorted({*configs, *uptimes} & set(self._names)):
            camera_id = ensure_current_camera(session, self._ctx.registry, self._names[key]).id
            uptime = uptimes.get(key, CameraUptime())
            for state, span in uptime.unstored:
                add_span(session, camera_id, state, span)
            if config := configs.get(key):
                row = rows.pop(camera_id, None)
                row = row or LiveCameraRow(camera_id=camera_id, heard_at=self._start_time(uptime))
                self._update_row(session, row, config, uptime)
                if is_last:
                    row.state, row.is_recording = "down", False
                session.add(row)
        if self._configs is not None:
            for row in rows.values():
                row.state, row.is_recording, row.removed_at = "down", False, row.heard_at

    def _start_time(self, uptime: CameraUptime) -> datetime:
        return self._ctx.clock() if uptime.first_report_s is None else from_unix(uptime.first_report_s)

    def _update_row(
        self, session: Session, row: LiveCameraRow, config: CameraConfig, uptime: CameraUptime
    ) -> None:
        if uptime.first_report_s is not None or config.is_folder:
            resumed_at = self._start_time(uptime)
            if row.heard_at < resumed_at and not row.removed_at and not config.is_folder:
                add_span(session, row.camera_id, SpanState.DOWN, Span(row.heard_at, resumed_at))
            row.removed_at = None
        row.privacy = [area.model_dump(mode="json") for area in config.layout.privacy]
        if config.is_folder:
            error = self._folder_errors.get(config.key)
            row.state, row.faults = ("offline", [error]) if error else ("watching", [])
            row.heard_at = self._ctx.clock()
            return
        row.state, connection, analysis = uptime.state, uptime.connection, uptime.current_analysis
        row.is_recording, row.faults = uptime.is_recording, uptime.errors
        row.decoding = analysis.decoding if analysis else None
        if connection:
            row.heard_at = from_unix(connection.at_s)
            row.seen_at = (
                from_unix(connection.received_until_s) if connection.received_until_s else row.seen_at
            )


def _store_update(ctx: AppContext, camera: str, update: EventUpdate) -> None:
    """Stores an event's latest state: new files, then rows, then deleting unused files. Safe to repeat."""
    detected = update.report.event
    start, end = from_unix(detected.start_s), from_unix(detected.end_s)
    files = _write_images(ctx, camera, update)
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
        event.description, event.described_by = sentence_from_tracks(detected.tracks), "tracks"
        event.is_ongoing = True
        store_event(session, ctx.media, event, EventContents(EPOCH, detected.tracks, files))
        session.add(PendingEventRow(event_id=event.id))
        # An event that was closed as abandoned already has jobs, for its earlier state.
        session.exec(delete(JobRow).where(col(JobRow.event_id) == event.id))
        if update.report.is_final:
            _close(ctx, session, event)
    delete_unused_images(ctx.media.path(update.folder), (image_file.name for image_file in files))


def _close_abandoned(ctx: AppContext, session: Session, open_folders: Collection[str]) -> None:
    """Closes the events that a crash or a stop left open, as they were last stored."""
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


def _write_images(ctx: AppContext, camera: str, update: EventUpdate) -> tuple[ImageFile, ...]:
    """Writes an event's images. If the disk is full or missing, the event is stored without the new ones."""
    detected, folder = update.report.event, ctx.media.path(update.folder)
    # A database error is raised outside the `try`, so the event stays buffered with all its images.
    with ctx.database.read() as session:
        try:
            require_media(session, ctx.media)
            with ctx.media.writing_folder(PurePosixPath(update.folder)):
                return write_images(folder, detected)
        except StoreError as error:
            log.warning("An event on %s lacks pictures: %s", camera, error)
    return _earlier_frames(ctx, update) or tuple(
        image_file
        for image_file, jpeg in image_files(detected)
        if file_equals(folder / image_file.name, jpeg)
    )


def _earlier_frames(ctx: AppContext, update: EventUpdate) -> tuple[ImageFile, ...]:
    """Returns the whole frames that an earlier update stored."""
    with ctx.database.read() as session:
        event_id = session.exec(select(EventRow.id).where(EventRow.folder == update.folder)).first()
        return tuple(
            ImageFile(PurePosixPath(row.file).name, row.taken_at.timestamp(), None, row.rank)
            for row in (image_rows(session, event_id) if event_id else ())
            if row.track_id is None
        )
