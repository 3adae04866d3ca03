"""Runs ingestion under `serve`: the threads for live cameras and watched folders, and their health."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlmodel import Session, col, delete, select

from agent.context import AppContext
from agent.db.cameras import STALE_AFTER, ensure_current_camera, find_camera
from agent.db.media_marker import MediaState, require_media
from agent.db.tables import FolderFileRow, JobKind
from agent.errors import BadInput, StoreError
from agent.health.checks import camera_problems
from agent.health.report import STARTING, HealthMonitor, Problem
from agent.ingest.importer import Importer, ImportRequest, ImportStopped
from agent.ingest.live_writer import CameraUptime, LiveWriter, ReportBuffer
from agent.ingest.path_hints import PathHints, find_hints
from agent.periodic import WorkerLoop
from agent.retention.service import RetentionService
from agent.schemas import CameraStatus, Progress
from agent.status import camera_status
from agent.times import from_unix
from agent.validation import sanitize_text
from camera.config import CameraConfig
from camera.recording.connection import CONNECTING
from camera.types import HEARTBEAT_S
from camera.video import VideoError, find_videos
from common.text import as_sentence

log = logging.getLogger(__name__)

RETRY_AFTER_S = 300.0

START_S = 60.0
"""How long a new camera may take to connect and be analysed before that is an error."""

STORE_LATE_S = 4 * HEARTBEAT_S
"""If no heartbeat has been stored for this long, the cameras' status is read from memory."""


@dataclass(frozen=True, slots=True)
class _Version:
    """Identifies a version of a file from its metadata, without reading it."""

    content: str
    access: str
    """Also changes with the file's permissions, so a refused file is retried once it is readable."""

    @classmethod
    def of(cls, path: Path) -> "_Version | None":
        try:
            found = path.stat()
        except OSError as error:
            log.debug("Skipping %s: %s", path, error.strerror)
            return None
        content = f"{found.st_size}:{found.st_mtime_ns}"
        return cls(content, f"{content}:{found.st_mode}:{found.st_uid}:{found.st_gid}")


class FolderWatcher:
    """Polls the watched folders, and imports each new file once it has stopped changing."""

    def __init__(self, ctx: AppContext, importer: Importer, stop: threading.Event, settle_s: float) -> None:
        self.errors: dict[str, str] = {}
        """Why a folder cannot be imported from, by camera key."""
        self._ctx = ctx
        self._importer = importer
        self._stop = stop
        self._settle_s = settle_s
        self._unchanged_since: dict[str, dict[tuple[Path, _Version], float]] = {}
        self._retry_at: dict[tuple[str, Path], float] = {}

    def poll(self) -> None:
        for config in self._ctx.camera_configs().values():
            if config.is_folder:
                try:
                    self._poll(config)
                except ImportStopped:
                    return

    def _poll(self, config: CameraConfig) -> None:
        try:
            found = find_videos(config.folder)
        except VideoError as error:
            self._set_error(config, str(error))
            return
        now_s = time.monotonic()
        self._retry_at = {entry: at_s for entry, at_s in self._retry_at.items() if at_s > now_s}
        if not any(key == config.key for key, _ in self._retry_at):
            self.errors.pop(config.key, None)
        earlier = self._unchanged_since.get(config.key, {})
        waiting = {entry: earlier.get(entry, now_s) for entry in self._new_files(config, found)}
        self._unchanged_since[config.key] = waiting
        due = {
            path: version
            for (path, version), since_s in waiting.items()
            if now_s - since_s > self._settle_s and (config.key, path) not in self._retry_at
        }
        hints = find_hints(list(due), found, on_disk=True) if due else {}
        for path, version in due.items():
            # The imports before this one may have taken minutes.
            if self._ctx.camera_config(config.name) is None:
                return
            if _Version.of(path) == version:
                self._import(config, path, version, hints[path])

    def _new_files(self, config: CameraConfig, found: list[Path]) -> list[tuple[Path, _Version]]:
        with self._ctx.database.read() as session:
            camera = find_camera(session, config.name)
            columns = select(FolderFileRow.path, FolderFileRow.version, FolderFileRow.fault)
            rows = session.exec(columns.where(FolderFileRow.camera_id == camera.id)).all() if camera else []
        present = {os.fsencode(path): path for path in found if not path.is_relative_to(self._ctx.media.data)}
        # Forget only refused files, because an empty folder may be a disk that is not mounted.
        if camera and (gone := [name for name, _, message in rows if message and name not in present]):
            with self._ctx.database.write() as session:
                for name in gone:
                    self._forget(session, camera.id, name)
        known = {name: version for name, version, _ in rows}
        return [
            (path, version)
            for name, path in present.items()
            if (version := _Version.of(path)) and known.get(name) not in (version.content, version.access)
        ]

    def _import(self, config: CameraConfig, path: Path, version: _Version, hints: PathHints) -> None:
        message = None
        try:
            self._check_stop()
            request = ImportRequest(
                path,
                config.name,
                None,
                tuple(JobKind),
                self._check_stop,
                from_watched_folder=True,
                hints=hints,
            )
            self._importer.store(request)
        except BadInput as error:
            message = str(error)
            log.warning("Camera %s: %s", config.name, message)
        except ImportStopped:
            raise
        except Exception as error:
            # A missing model or a full disk is not the file's fault, so it gets another try.
            log.debug("Importing %s failed", path, exc_info=True)
            self._retry_at[config.key, path] = time.monotonic() + RETRY_AFTER_S
            self._set_error(config, " ".join(f"importing is held up: {error}".split()))
            return
        with self._ctx.database.write() as session:
            camera_id = ensure_current_camera(session, self._ctx.registry, config.name).id
            name = os.fsencode(path)
            self._forget(session, camera_id, name)
            known_as = version.access if message else version.content
            session.add(FolderFileRow(camera_id=camera_id, path=name, version=known_as, fault=message))

    @staticmethod
    def _forget(session: Session, camera_id: int, name: bytes) -> None:
        ours = (col(FolderFileRow.camera_id) == camera_id) & (col(FolderFileRow.path) == name)
        session.exec(delete(FolderFileRow).where(ours))

    def _check_stop(self, _: Progress | None = None) -> None:
        if self._stop.is_set():
            raise ImportStopped

    def _set_error(self, config: CameraConfig, message: str) -> None:
        if self.errors.get(config.key) != sanitize_text(message):
            log.warning("Camera %s: %s", config.name, message)
        self.errors[config.key] = sanitize_text(message)


class LiveHealth:
    """Reports the cameras' health from memory, so that it works while the database is down."""

    def __init__(
        self,
        ctx: AppContext,
        buffer: ReportBuffer,
        writer: LiveWriter,
        folder_errors: Mapping[str, str],
        elapsed_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ctx, self._buffer, self._writer, self._folder_errors = ctx, buffer, writer, folder_errors
        self._elapsed_s = elapsed_s
        self._starting_until_s: dict[str, float] = {}

    def cameras(self) -> list[CameraStatus]:
        uptimes = self._buffer.unstored()[1]
        return [self._status(config, uptimes) for config in self._writer.cameras()]

    def problems(self) -> Iterator[Problem]:
        if message := self._writer.registry_error:
            yield Problem(
                component="cameras",
                kind="settings_unreadable",
                level="error",
                summary="The cameras' settings cannot be read",
                detail=as_sentence(message),
                remedy="Correct cameras.json in the data folder, or restore it from a backup.",
            )
        uptimes, configs, overloaded = self._buffer.unstored()[1], self._writer.cameras(), []
        for key in self._starting_until_s.keys() - {config.key for config in configs}:
            self._starting_until_s.pop(key, None)  # If it is added again, it starts again.
        for config in configs:
            camera = self._status(config, uptimes)
            analysis = uptimes.get(config.key, CameraUptime()).current_analysis
            if analysis and analysis.is_overloaded:
                overloaded.append(camera.name)
            if self._is_starting(config.key, camera):
                summary = f"{camera.name} is starting"
                yield Problem(
                    component="cameras", kind=STARTING, level="notice", summary=summary, camera=camera.name
                )
                continue
            for problem in camera_problems(camera, is_folder=config.is_folder):
                if not (camera.name in overloaded and problem.kind in ("not_analysed", "fallback")):
                    yield problem
        if overloaded:
            yield Problem(
                component="service",
                kind="overloaded",
                level="warning",
                summary="This machine cannot keep up with its cameras",
                detail=f"Events may be late or missed on: {', '.join(overloaded)}. Recording goes on.",
                remedy="Give the cameras substreams, mask areas that always move, or stop other programs.",
            )

    def _is_starting(self, key: str, camera: CameraStatus) -> bool:
        if camera.state == "watching":
            self._starting_until_s[key] = 0.0
        until_s = self._starting_until_s.setdefault(key, self._elapsed_s() + START_S)
        is_connecting = camera.state in ("down", "not_analysed") or camera.faults == [CONNECTING]
        return is_connecting and self._elapsed_s() < until_s

    def _status(self, config: CameraConfig, uptimes: Mapping[str, CameraUptime]) -> CameraStatus:
        uptime = uptimes.get(config.key, CameraUptime())
        if uptime.connection and self._ctx.clock() - from_unix(uptime.connection.at_s) > STALE_AFTER:
            uptime = CameraUptime()
        state, errors = uptime.state, uptime.errors
        connection, analysis = uptime.connection, uptime.current_analysis
        if config.is_folder:
            message = self._folder_errors.get(config.key)
            state, errors = ("offline", [message]) if message else ("watching", [])
        seen_s = connection.received_until_s if connection else None
        return CameraStatus(
            name=config.name,
            online=state not in ("down", "offline"),
            state=state,  # type: ignore[arg-type]
            recording=uptime.is_recording,
            decoding=analysis.decoding if analysis else None,
            last_seen=from_unix(seen_s).astimezone(self._ctx.zone) if seen_s else None,
            faults=errors,
        )


def store_problems(writing: WorkerLoop) -> Iterator[Problem]:
    """Reports a full, locked or unreachable database, which `writing` finds when it stores a heartbeat."""
    if writing.since_success_s > STALE_AFTER.total_seconds():
        cause = as_sentence(writing.failure or "it is not answering")
        yield Problem(
            component="store",
            kind="store_unwritable",
            level="error",
            summary="The database cannot be written",
            detail=f"Events and their alerts are held up. {cause}",
            remedy="Make room on the data folder's disk, close any program that has the database open, "
            "or start the database server.",
        )


def stored_camera_problems(ctx: AppContext) -> Iterator[Problem]:
    """Reports the cameras' problems from the last stored heartbeat, for a process that is not `serve`."""
    folders = {config.name for config in ctx.camera_configs().values() if config.is_folder}
    for camera in camera_status(ctx):
        yield from camera_problems(camera, is_folder=camera.name in folders)


def _refused_file_problems(ctx: AppContext) -> Iterator[Problem]:
    """Reports the files in watched folders that could not be imported."""
    folders = {config.name for config in ctx.camera_configs().values() if config.is_folder}
    if folders:
        stored = stored_camera_problems(ctx)
        yield from (each for each in stored if each.camera in folders and each.level == "notice")


@dataclass(frozen=True, slots=True)
class LiveIntervals:
    """How often each thread runs. Tests shorten them."""

    heartbeat_s: float = HEARTBEAT_S
    retention_s: float = 20.0
    folder_poll_s: float = 5.0
    folder_settle_s: float = 10.0
    """How long a file in a watched folder must stay unchanged before it is imported."""


class LiveIngest:
    """The threads that store live reports, import from watched folders and apply retention.

    `on_stored` is called after each write. Their health checks are added to `monitor`.
    """

    def __init__(
        self,
        ctx: AppContext,
        importer: Importer,
        retention: RetentionService,
        intervals: LiveIntervals,
        on_stored: Callable[[], None],
        monitor: HealthMonitor,
    ) -> None:
        self.monitor = monitor
        self._ctx, self._retention, self._on_stored = ctx, retention, on_stored
        self._stop = threading.Event()
        folders = FolderWatcher(ctx, importer, self._stop, intervals.folder_settle_s)
        self._write_loop = WorkerLoop("storing events", self._write, intervals.heartbeat_s)
        self._folder_loop = WorkerLoop("watching folders", folders.poll, intervals.folder_poll_s)
        self._retention_loop = WorkerLoop("retention", retention.run, intervals.retention_s)
        self._buffer = ReportBuffer(on_event=self._write_loop.wake)
        self._writer = LiveWriter(ctx, self._buffer, folders.errors, intervals.heartbeat_s)
        self._health = LiveHealth(ctx, self._buffer, self._writer, folders.errors)

    @contextmanager
    def running(self) -> Iterator[ReportBuffer]:
        """Runs the threads until the block ends. Yields the buffer that takes the cameras' reports."""
        _check_media(self._ctx)
        self._add_health_checks()
        with (
            self._folder_loop.running(self._stop),
            self._retention_loop.running(self._stop, last=self._retention.close),
            self._write_loop.running(self._stop, last=lambda: self._writer.write(is_last=True)),
        ):
            yield self._buffer

    def buffered_status(self) -> list[CameraStatus]:
        """Returns the cameras' status from memory if the stored one is out of date, and otherwise nothing."""
        return self._health.cameras() if self._write_loop.since_success_s > STORE_LATE_S else []

    def _write(self) -> None:
        self._writer.write()
        self._on_stored()

    def _add_health_checks(self) -> None:
        monitor = self.monitor
        monitor.set_cameras(self._health.cameras)
        monitor.set_check("cameras", self._health.problems, is_slow=False)
        monitor.set_check("database", lambda: store_problems(self._write_loop), is_slow=False)
        monitor.set_check("watched folders", lambda: _refused_file_problems(self._ctx), is_slow=True)
        monitor.set_check("retention", self._retention.problems, is_slow=False)
        monitor.watch_loop(self._folder_loop, "cameras", "error")
        monitor.watch_loop(self._retention_loop, "disk", "warning")


def _check_media(ctx: AppContext) -> None:
    """Logs at once if the media folder is missing or belongs to another database."""
    try:
        with ctx.database.read() as session:
            if require_media(session, ctx.media) is MediaState.FOREIGN:
                log.warning("%s", MediaState.FOREIGN.explain(ctx.media))
    except StoreError as error:
        log.warning("%s", error)
