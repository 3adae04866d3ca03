"""Imports one video file: identifies it, finds its events, and runs the model jobs on them."""

import math
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path, PurePath
from typing import Protocol, cast

from sqlmodel import Session, select

from agent.context import AppContext
from agent.db.cameras import ensure_camera, find_camera
from agent.db.events import add_seconds, backlog, newest_events, write_sidecar
from agent.db.recordings import (
    detach_from_neighbours,
    events_in,
    move_to_camera,
    move_to_start,
    owning_recording_ids,
    recording_ids_with_same_path,
    recordings_with_hash,
)
from agent.db.tables import CameraRow, EventRow, JobKind, RecordingRow
from agent.errors import BadInput
from agent.ingest.import_writer import ImportWriter
from agent.ingest.path_hints import FALLBACK_NAME, PathHints, hints_on_disk
from agent.ingest.related_files import ImportFrames, covering_file, file_sha256, find_other_streams
from agent.jobs.runner import JobRunner
from agent.schemas import START_NOTES, Event, ImportResult, Progress, Recording, StartSource
from agent.validation import sanitize_text
from camera.layout import Layout
from camera.names import fold
from camera.types import DetectedEvent
from camera.video import ClipCutter, Frame, VideoError, VideoFile, find_start

GIVEN = "given"

PROGRESS_STEP_S = 0.5

_UNFINISHED = {
    JobKind.EMBED: "cannot be found by picture yet",
    JobKind.DESCRIBE: "could not be described by the model yet",
}


class ImportStopped(Exception):
    """Gatepost is stopping. A `progress` callback raises this to end an import in the middle."""


class FramePipeline(Protocol):
    """The part of `CameraPipeline` that an import uses."""

    def process(self, frame: Frame) -> list[DetectedEvent]: ...

    def finish(self) -> list[DetectedEvent]: ...


@dataclass(frozen=True, slots=True)
class ImportRequest:
    """A file to import. `camera` and `start` are None unless the owner gave them."""

    path: Path
    camera: str | None
    start: datetime | None
    kinds: Sequence[JobKind]
    progress: Callable[[Progress], None]
    from_watched_folder: bool = False
    """A file in a watched folder may grow after a pause, and is then imported again."""
    hints: PathHints | None = None
    """Guesses from the other files of the import. If None, the files beside it on the disk are used."""
    original: PurePath | None = None
    """For an upload, its original path."""


@dataclass(frozen=True, slots=True)
class StoredImport:
    recording: RecordingRow
    """The row as it was before this import analysed the file."""
    notice: str | None
    removed_event_ids: list[int]


class Importer:
    """Imports video files, one at a time."""

    def __init__(
        self, ctx: AppContext, jobs: JobRunner, new_pipeline: Callable[[Layout], FramePipeline]
    ) -> None:
        self._ctx = ctx
        self._jobs = jobs
        self._new_pipeline = new_pipeline
        # Two imports of the same file at once would each store its events.
        self._lock = threading.Lock()

    def store(self, request: ImportRequest) -> StoredImport:
        """Stores the file's events and queues their jobs, without running them."""
        try:
            with self._lock, VideoFile(request.path) as video:
                recording, notice, has_moved = self._register(request, video)
                removed_ids = []
                if recording.finished_at is None or has_moved:
                    removed_ids = self._store_events(request, video, recording, has_moved)
        except VideoError as error:
            raise BadInput(sanitize_text(str(error))) from error
        return StoredImport(recording, notice, removed_ids)

    def run(self, request: ImportRequest) -> ImportResult:
        """Stores the file's events, runs their jobs, and returns the result."""
        imported = self.store(request)
        with self._ctx.database.read() as session:
            owners = owning_recording_ids(session, session.get_one(RecordingRow, imported.recording.id))
        for kind, owner in product(request.kinds, owners):
            self._jobs.run_for_recording(owner, kind, partial(_report_jobs, request, kind))
        return self.result(imported, request.path, request.kinds)

    def result(self, imported: StoredImport, file: Path, kinds: Sequence[JobKind] = ()) -> ImportResult:
        """Reads an import's result from the database. It warns of the unfinished jobs of these `kinds`."""
        zone, notices = self._ctx.zone, [imported.notice] if imported.notice else []
        with self._ctx.database.read() as session:
            row = session.get_one(RecordingRow, imported.recording.id)
            events = newest_events(session, zone, events_in(session, row))[::-1]
            recording = Recording(
                file=sanitize_text(str(file)),
                camera=session.get_one(CameraRow, row.camera_id).name,
                start=row.start_at.astimezone(zone),
                seconds=(row.end_at - row.start_at).total_seconds(),
                width=row.width,
                height=row.height,
                warnings=[*row.warnings, *notices, *_warnings(session, row, events, kinds)],
                start_source=cast(StartSource, row.start_source),
                already_analysed=imported.recording.finished_at is not None,
                start_note=START_NOTES.get(row.start_source),
            )
        return ImportResult(recording=recording, events=events, removed_event_ids=imported.removed_event_ids)

    def _register(self, request: ImportRequest, video: VideoFile) -> tuple[RecordingRow, str | None, bool]:
        """Finds or adds the file's row. Also returns any notice, and whether an existing row was moved."""
        sha256 = file_sha256(request.path)
        with self._ctx.database.write() as session:
            recording, notice = _match_recording(self._ctx, session, request, sha256)
            if recording and notice:
                self._write_sidecars(session, recording)
        if recording:
            recording, start_notice = self._correct_start(request, recording)
            return recording, notice or start_notice, bool(notice or start_notice)
        recording, camera = self._new_recording(request, sha256, video)
        if other := covering_file(recording, find_other_streams(self._ctx, recording, camera, video)):
            already_stored = (
                f"this footage is already stored from the camera's {other.width} x {other.height} stream "
                f"({Path(other.source_path).name}), so it is not counted again"
            )
            return other, already_stored, False
        with self._ctx.database.write() as session:
            # The camera may have been renamed while the streams were compared.
            recording.camera_id = ensure_camera(session, self._camera_name(session, request, camera)).id
            session.add(recording)
        return recording, notice, False

    def _correct_start(
        self, request: ImportRequest, recording: RecordingRow
    ) -> tuple[RecordingRow, str | None]:
        """Replaces a guessed start, if the file now has a path or a date order that gives a better one."""
        is_order_given = request.hints is not None and request.hints.start.is_order_given
        if not (
            recording.start_source in START_NOTES or (is_order_given and recording.start_source == "name")
        ):
            return recording, None
        found = find_start(request.path, self._ctx.zone, _hints(request).start, request.original)
        gains_date = found.source == "date" and recording.start_source == "modified"
        is_better = found.source not in START_NOTES or gains_date
        if not is_better or found.at == recording.start_at:
            return recording, None
        former, now = (
            at.astimezone(self._ctx.zone).isoformat(timespec="seconds")
            for at in (recording.start_at, found.at)
        )
        with self._ctx.database.write() as session:
            recording = session.get_one(RecordingRow, recording.id)
            detach_from_neighbours(session, recording)
            move_to_start(session, recording, found.at)
            recording.start_source = found.source
            self._write_sidecars(session, recording)
        return recording, f"this footage was stored at {former}; its events have moved to {now}"

    def _write_sidecars(self, session: Session, recording: RecordingRow) -> None:
        events = select(EventRow).where(EventRow.recording_id == recording.id)
        for event in session.exec(events.execution_options(populate_existing=True)).all():
            write_sidecar(session, self._ctx.media, event)

    def _new_recording(
        self, request: ImportRequest, sha256: str, video: VideoFile
    ) -> tuple[RecordingRow, str]:
        """Returns a row that is not stored yet and has no camera id, and the name of its camera."""
        hints = _hints(request)
        start, start_source = request.start, GIVEN
        if start is None:
            found = find_start(video.path, self._ctx.zone, hints.start, request.original)
            start, start_source = found.at, found.source
        recording = RecordingRow(
            camera_id=0,
            camera_given=request.camera is not None,
            sha256=sha256,
            source_path=sanitize_text(str(video.path.absolute())),
            media_token=secrets.token_hex(6),
            start_source=start_source,
            start_at=start,
            end_at=add_seconds(start, video.expected_seconds or 0.0),
            analysed_until=start,
            width=video.width,
            height=video.height,
            imported_at=self._ctx.clock(),
        )
        with self._ctx.database.read() as session:
            return recording, self._camera_name(session, request, request.camera or hints.camera)

    def _camera_name(self, session: Session, request: ImportRequest, name: str) -> str:
        """Applies renames to a guessed name, so that the next card goes to the camera under its new name."""
        is_unused_guess = request.camera is None and name != FALLBACK_NAME and not find_camera(session, name)
        if is_unused_guess or (request.from_watched_folder and self._ctx.camera_config(name) is None):
            return self._ctx.registry.history().current_name(name)
        return name

    def _store_events(
        self, request: ImportRequest, video: VideoFile, recording: RecordingRow, has_moved: bool
    ) -> list[int]:
        """Analyses the file if needed. Returns the ids of the events that were merged into earlier ones."""
        with self._ctx.database.read() as session:
            camera = session.get_one(CameraRow, recording.camera_id).name
            earlier_ids = (
                [*recording_ids_with_same_path(session, recording)] if request.from_watched_folder else []
            )
        for other in find_other_streams(self._ctx, recording, camera, video):
            with self._ctx.database.read() as session:
                earlier_ids += owning_recording_ids(session, other)
        config = self._ctx.camera_config(camera)
        layout = config.layout if config else Layout()
        frames = ImportFrames(self._ctx, recording, video)
        with ClipCutter(request.path, layout.privacy) as cutter:
            writer = ImportWriter(self._ctx, recording, frames, cutter, layout, earlier_ids, request.kinds)
            if recording.finished_at is None:
                pipeline = self._new_pipeline(layout)
                for detected in _detect(frames, pipeline, request.progress, video.expected_seconds):
                    writer.write(detected)
                with self._ctx.database.write() as session:
                    row = session.get_one(RecordingRow, recording.id)
                    row.end_at = row.analysed_until = add_seconds(row.start_at, frames.end_s)
                    row.warnings = [sanitize_text(warning) for warning in video.warnings]
                    row.finished_at = self._ctx.clock()
                request.progress(Progress(stage="watch", done=frames.end_s, total=frames.end_s))
            if has_moved:
                writer.join_stored()
        return writer.removed_ids


def _detect(
    frames: ImportFrames, pipeline: FramePipeline, progress: Callable[[Progress], None], total_s: float | None
) -> Iterator[DetectedEvent]:
    """Yields the file's events. It always starts at the first frame, as the pipeline has state."""
    report_at_s = -math.inf
    for frame in frames.frames():
        if frame.at_s >= report_at_s:
            progress(Progress(stage="watch", done=min(max(frame.at_s, 0.0), frames.end_s), total=total_s))
            report_at_s = frame.at_s + PROGRESS_STEP_S
        yield from pipeline.process(frame)
    yield from pipeline.finish()


def _match_recording(
    ctx: AppContext, session: Session, request: ImportRequest, sha256: str
) -> tuple[RecordingRow | None, str | None]:
    """Finds the stored recording with the file's content, and applies the camera and start that were given.

    A given value replaces a guessed one. If it contradicts an earlier given value, the file is stored again.
    Returns the recording, if there is one, and any notice for the owner.
    """
    same_content = recordings_with_hash(session, sha256)
    camera = None if request.camera is None else find_camera(session, request.camera)
    if request.camera is not None and camera is None:
        # The same command, run again after its camera was renamed, must not bring the old name back.
        former_names = ctx.registry.history().former_names
        names = (session.get_one(CameraRow, stored.camera_id).name for stored in same_content)
        renamed = (name for name in names if fold(request.camera) in map(fold, former_names(name)))
        if name := next(renamed, None):
            request, camera = replace(request, camera=name), find_camera(session, name)

    def same_camera(stored: RecordingRow) -> bool:
        return request.camera is None or (camera is not None and camera.id == stored.camera_id)

    def same_start(stored: RecordingRow) -> bool:
        return request.start in (None, stored.start_at)

    def place(stored: RecordingRow) -> str:
        name = session.get_one(CameraRow, stored.camera_id).name
        return f'camera "{name}" at {stored.start_at.astimezone(ctx.zone).isoformat(timespec="seconds")}'

    for stored in same_content:
        if same_camera(stored) and same_start(stored):
            _apply_given(session, stored, request)
            return stored, None
    for stored in same_content:
        if (same_camera(stored) or not stored.camera_given) and (
            same_start(stored) or stored.start_source != GIVEN
        ):
            former = place(stored)
            detach_from_neighbours(session, stored)
            _apply_given(session, stored, request)
            return stored, f"this footage was stored under {former}; its events have moved to {place(stored)}"
    if same_content:
        other = place(same_content[0])
        return None, f"the same footage is also stored under {other}, and both copies are counted"
    return None, None


def _apply_given(session: Session, recording: RecordingRow, request: ImportRequest) -> None:
    if request.camera is not None:
        move_to_camera(session, recording, ensure_camera(session, request.camera))
        recording.camera_given = True
    if request.start is not None:
        if request.start != recording.start_at:
            move_to_start(session, recording, request.start)
        recording.start_source = GIVEN


def _hints(request: ImportRequest) -> PathHints:
    return request.hints or hints_on_disk([request.path])[request.path.absolute()]


def _report_jobs(request: ImportRequest, kind: JobKind, done: int, total: int) -> None:
    request.progress(Progress(stage=kind.value, done=done, total=total))


def _warnings(
    session: Session, row: RecordingRow, events: Sequence[Event], kinds: Sequence[JobKind]
) -> Iterator[str]:
    """Yields a warning for missing clips, and one for each kind of unfinished job."""
    if num_clipless := sum(event.clip is None for event in events):
        yield f"no clip could be cut for {num_clipless} of {len(events)} events"
    for kind in kinds:
        backlogs = [backlog(session, [kind], owner) for owner in owning_recording_ids(session, row)]
        if num_unfinished := min(sum(each.pending + each.failed for each in backlogs), len(events)):
            cause = next((each.last_error for each in backlogs if each.last_error), None)
            yield (
                f"{num_unfinished} of {len(events)} events {_UNFINISHED[kind]} ({cause}); "
                "`gatepost serve`, or analysing the file again, will try again"
            )
