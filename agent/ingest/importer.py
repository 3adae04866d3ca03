"""Imports one video file: identifies it, finds its events, and runs the model jobs on them."""

import math
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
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
from agent.ingest.import_writer import ImportSource, ImportWriter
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


@dataclass(frozen=True, slots=True)
class ImportMetadata:
    """A file's hash, with its camera and start if the owner gave them."""

    sha256: str
    camera: str | None
    start: datetime | None


@dataclass(frozen=True, slots=True)
class RecordingMatch:
    """The stored recording that a file is, if any, and a notice for the owner."""

    recording: RecordingRow | None
    notice: str | None = None


def _match_recording(
    session: Session, metadata: ImportMetadata, zone: tzinfo, former_names: Callable[[str], Iterable[str]]
) -> RecordingMatch:
    """Finds the stored recording with the file's content, and applies the camera and start that were given.

    A given value replaces a guessed one. If it contradicts an earlier given value, the file is stored again.
    """
    same_content = recordings_with_hash(session, metadata.sha256)
    camera = None if metadata.camera is None else find_camera(session, metadata.camera)
    if metadata.camera is not None and camera is None:
        # The same command, run again after its camera was renamed, must not bring the old name back.
        names = (session.get_one(CameraRow, stored.camera_id).name for stored in same_content)
        renamed = (name for name in names if fold(metadata.camera) in map(fold, former_names(name)))
        if name := next(renamed, None):
            metadata, camera = replace(metadata, camera=name), find_camera(session, name)

    def same_camera(stored: RecordingRow) -> bool:
        return metadata.camera is None or (camera is not None and camera.id == stored.camera_id)

    def same_start(stored: RecordingRow) -> bool:
        return metadata.start in (None, stored.start_at)

    def place(stored: RecordingRow) -> str:
        name = session.get_one(CameraRow, stored.camera_id).name
        return f'camera "{name}" at {stored.start_at.astimezone(zone).isoformat(timespec="seconds")}'

    for stored in same_content:
        if same_camera(stored) and same_start(stored):
            _apply_metadata(session, stored, metadata)
            return RecordingMatch(stored)
    for stored in same_content:
        if (same_camera(stored) or not stored.camera_given) and (
            same_start(stored) or stored.start_source != GIVEN
        ):
            former = place(stored)
            detach_from_neighbours(session, stored)
            _apply_metadata(session, stored, metadata)
            return RecordingMatch(
                stored, f"this footage was stored under {former}; its events have moved to {place(stored)}"
            )
    if same_content:
        return RecordingMatch(
            None,
            f"the same footage is also stored under {place(same_content[0])}, and both copies are counted",
        )
    return RecordingMatch(None)


def _apply_metadata(session: Session, recording: RecordingRow, metadata: ImportMetadata) -> None:
    if metadata.camera is not None:
        move_to_camera(session, recording, ensure_camera(session, metadata.camera))
        recording.camera_given = True
    if metadata.start is not None:
        if metadata.start != recording.start_at:
            move_to_start(session, recording, metadata.start)
        recording.start_source = GIVEN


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
        with self._ctx.database.read() as session:
            result = read_import_result(
                session,
                imported.recording.id,
                self._ctx.zone,
                request.path,
                request.kinds,
                notice=imported.notice,
                already_analysed=imported.recording.finished_at is not None,
            )
        return result.model_copy(update={"removed_event_ids": imported.removed_event_ids})

    def _register(self, request: ImportRequest, video: VideoFile) -> tuple[RecordingRow, str | None, bool]:
        """Finds or adds the file's row. Also returns any notice, and whether an existing row was moved."""
        metadata = ImportMetadata(file_sha256(request.path), request.camera, request.start)
        history = self._ctx.registry.history()
        with self._ctx.database.write() as session:
            match = _match_recording(session, metadata, self._ctx.zone, history.former_names)
            if match.recording and match.notice:
                self._write_sidecars(session, match.recording)
        if match.recording is None:
            recording, camera = self._new_recording(request, metadata, video)
            if other := covering_file(recording, find_other_streams(self._ctx, recording, camera, video)):
                already_stored = (
                    f"this footage is already stored from the camera's {other.width} x {other.height} stream "
                    f"({Path(other.source_path).name}), so it is not counted again"
                )
                return other, already_stored, False
            with self._ctx.database.write() as session:
                recording.camera_id = ensure_camera(session, self._camera_name(session, request, camera)).id
                session.add(recording)
            return recording, match.notice, False
        recording, notice = self._correct_start(request, match.recording)
        return recording, match.notice or notice, bool(match.notice or notice)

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
        is_better = found.source not in START_NOTES or (found.source, recording.start_source) == (
            "date",
            "modified",
        )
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
        self, request: ImportRequest, metadata: ImportMetadata, video: VideoFile
    ) -> tuple[RecordingRow, str]:
        """Returns a row that is not stored yet and has no camera id, and the name of its camera."""
        hints = _hints(request)
        start, start_source = metadata.start, GIVEN
        if start is None:
            found = find_start(video.path, self._ctx.zone, hints.start, request.original)
            start, start_source = found.at, found.source
        recording = RecordingRow(
            camera_id=0,
            camera_given=metadata.camera is not None,
            sha256=metadata.sha256,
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
            return recording, self._camera_name(session, request, metadata.camera or hints.camera)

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
            writer = ImportWriter(
                self._ctx, ImportSource(recording, frames, cutter, layout, earlier_ids), request.kinds
            )
            if recording.finished_at is None:
                self._run_pipeline(
                    request, frames, self._new_pipeline(layout), writer, video.expected_seconds
                )
                with self._ctx.database.write() as session:
                    row = session.get_one(RecordingRow, recording.id)
                    row.end_at = row.analysed_until = add_seconds(row.start_at, frames.end_s)
                    row.warnings = [sanitize_text(warning) for warning in video.warnings]
                    row.finished_at = self._ctx.clock()
                request.progress(Progress(stage="watch", done=frames.end_s, total=frames.end_s))
            if has_moved:
                writer.join_stored()
        return writer.removed_ids

    @staticmethod
    def _run_pipeline(
        request: ImportRequest,
        frames: ImportFrames,
        pipeline: FramePipeline,
        writer: ImportWriter,
        expected_s: float | None,
    ) -> None:
        """Runs the pipeline over the file. It always starts at the first frame, as the pipeline has state."""
        report_at_s = -math.inf
        for frame in frames.frames():
            if frame.at_s >= report_at_s:
                done_s = min(max(frame.at_s, 0.0), frames.end_s)
                request.progress(Progress(stage="watch", done=done_s, total=expected_s))
                report_at_s = frame.at_s + PROGRESS_STEP_S
            for detected in pipeline.process(frame):
                writer.write(detected)
        for detected in pipeline.finish():
            writer.write(detected)


def _hints(request: ImportRequest) -> PathHints:
    return request.hints or hints_on_disk([request.path])[request.path.absolute()]


def _report_jobs(request: ImportRequest, kind: JobKind, done: int, total: int) -> None:
    request.progress(Progress(stage=kind.value, done=done, total=total))


def read_import_result(
    session: Session,
    recording_id: int,
    zone: tzinfo,
    file: Path,
    kinds: Sequence[JobKind],
    *,
    notice: str | None,
    already_analysed: bool,
) -> ImportResult:
    """Reads the result of an import from the database."""
    row = session.get_one(RecordingRow, recording_id)
    events = newest_events(session, zone, events_in(session, row))[::-1]
    recording = Recording(
        file=sanitize_text(str(file)),
        camera=session.get_one(CameraRow, row.camera_id).name,
        start=row.start_at.astimezone(zone),
        seconds=(row.end_at - row.start_at).total_seconds(),
        width=row.width,
        height=row.height,
        warnings=[*row.warnings, *([notice] if notice else []), *_warnings(session, row, events, kinds)],
        start_source=cast(StartSource, row.start_source),
        already_analysed=already_analysed,
        start_note=START_NOTES.get(row.start_source),
    )
    return ImportResult(recording=recording, events=events)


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
