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

_OWED = {
    JobKind.EMBED: "cannot be found by picture yet",
    JobKind.DESCRIBE: "could not be described by the model yet",
}

# MERGED
# Which stored recording a file is, given its content and what its owner says of it.


@dataclass(frozen=True, slots=True)
class ImportMetadata:
    """A file's content, with its camera and start where the owner gave them."""

    sha256: str
    camera: str | None
    start: datetime | None


@dataclass(frozen=True, slots=True)
class RecordingMatch:
    recording: RecordingRow | None
    notice: str | None = None


def match_recording(
    session: Session, claim: ImportMetadata, zone: tzinfo, former_names: Callable[[str], Iterable[str]]
) -> RecordingMatch:
    """What an owner says corrects what was guessed. Where it contradicts what was said before, both stand."""
    twins = recordings_with_hash(session, claim.sha256)
    camera = None if claim.camera is None else find_camera(session, claim.camera)
    if claim.camera is not None and camera is None:
        # The same command, run again after its camera was renamed, must not bring the old name back.
        names = (session.get_one(CameraRow, twin.camera_id).name for twin in twins)
        renamed = (name for name in names if fold(claim.camera) in map(fold, former_names(name)))
        if name := next(renamed, None):
            claim, camera = replace(claim, camera=name), find_camera(session, name)

    def same_camera(twin: RecordingRow) -> bool:
        return claim.camera is None or (camera is not None and camera.id == twin.camera_id)

    def same_start(twin: RecordingRow) -> bool:
        return claim.start in (None, twin.start_at)

    def place(twin: RecordingRow) -> str:
        name = session.get_one(CameraRow, twin.camera_id).name
        return f'camera "{name}" at {twin.start_at.astimezone(zone).isoformat(timespec="seconds")}'

    for twin in twins:
        if same_camera(twin) and same_start(twin):
            _adopt(session, twin, claim)
            return RecordingMatch(twin)
    for twin in twins:
        if (same_camera(twin) or not twin.camera_given) and (same_start(twin) or twin.start_source != GIVEN):
            former = place(twin)
            detach_from_neighbours(session, twin)
            _adopt(session, twin, claim)
            return RecordingMatch(
                twin, f"this footage was stored under {former}; its events have moved to {place(twin)}"
            )
    if twins:
        return RecordingMatch(
            None, f"the same footage is also stored under {place(twins[0])}, and both copies are counted"
        )
    return RecordingMatch(None)


def _adopt(session: Session, recording: RecordingRow, claim: ImportMetadata) -> None:
    if claim.camera is not None:
        move_to_camera(session, recording, ensure_camera(session, claim.camera).id)
        recording.camera_given = True
    if claim.start is not None:
        if claim.start != recording.start_at:
            move_to_start(session, recording, claim.start)
        recording.start_source = GIVEN


# MERGED
# Imports one video file: recognise it, watch it, then run the models on its events.


class FramePipeline(Protocol):
    """What an import needs of `camera.pipeline.CameraPipeline`."""

    def process(self, frame: Frame) -> list[DetectedEvent]: ...

    def finish(self) -> list[DetectedEvent]: ...


@dataclass(frozen=True, slots=True)
class ImportRequest:
    path: Path
    camera: str | None
    start: datetime | None
    kinds: Sequence[JobKind]
    progress: Callable[[Progress], None]
    from_watched_folder: bool = False
    """It is from a watched folder, where a file may go on growing after a pause."""
    hints: PathHints | None = None
    """From the other files of its import. Without them, the names beside it on the disk are read."""
    original: PurePath | None = None
    """For an upload, the path that it had."""


@dataclass(frozen=True, slots=True)
class StoredImport:
    recording: RecordingRow
    """As it was found, before it was watched."""
    notice: str | None
    removed_event_ids: list[int]


class Importer:
    def __init__(
        self, ctx: AppContext, jobs: JobRunner, new_pipeline: Callable[[Layout], FramePipeline]
    ) -> None:
        self._ctx = ctx
        self._jobs = jobs
        self._new_pipeline = new_pipeline
        # Two imports of the same file at once would each store its events.
        self._one_at_a_time = threading.Lock()

    def store(self, request: ImportRequest) -> StoredImport:
        """Stores the file's events, and only queues their jobs."""
        try:
            with self._one_at_a_time, VideoFile(request.path) as video:
                recording, notice, has_moved = self._register(request, video)
                removed_ids = []
                if recording.finished_at is None or has_moved:
                    removed_ids = self._store_events(request, video, recording, has_moved)
        except VideoError as error:
            raise BadInput(sanitize_text(str(error))) from error
        return StoredImport(recording, notice, removed_ids)

    def run(self, request: ImportRequest) -> ImportResult:
        imported = self.store(request)
        with self._ctx.database.read() as session:
            owners = owning_recording_ids(session, session.get_one(RecordingRow, imported.recording.id))
        for kind, owner in product(request.kinds, owners):
            self._jobs.run_for_recording(owner, kind, partial(_report_jobs, request, kind))
        with self._ctx.database.read() as session:
            analysis = read_import_result(
                session,
                imported.recording.id,
                self._ctx.zone,
                request.path,
                request.kinds,
                notice=imported.notice,
                already_analysed=imported.recording.finished_at is not None,
            )
        return analysis.model_copy(update={"removed_event_ids": imported.removed_event_ids})

    def _register(self, request: ImportRequest, video: VideoFile) -> tuple[RecordingRow, str | None, bool]:
        """The file's row, any notice, and whether the row was there already and has been moved."""
        claim = ImportMetadata(file_sha256(request.path), request.camera, request.start)
        history = self._ctx.registry.history()
        with self._ctx.database.write() as session:
            identity = match_recording(session, claim, self._ctx.zone, history.former_names)
            if identity.recording and identity.notice:
                self._write_sidecars(session, identity.recording)
        if identity.recording is None:
            recording, camera = self._new_recording(request, claim, video)
            if other := covering_file(recording, find_other_streams(self._ctx, recording, camera, video)):
                already_stored = (
                    f"this footage is already stored from the camera's {other.width} x {other.height} stream "
                    f"({Path(other.source_path).name}), so it is not counted again"
                )
                return other, already_stored, False
            with self._ctx.database.write() as session:
                recording.camera_id = ensure_camera(session, self._camera_name(session, request, camera)).id
                session.add(recording)
            return recording, identity.notice, False
        recording, notice = self._redate(request, identity.recording)
        return recording, identity.notice or notice, bool(identity.notice or notice)

    def _redate(self, request: ImportRequest, recording: RecordingRow) -> tuple[RecordingRow, str | None]:
        """Replaces a guessed start, if the file has now come with a path or a date order that tells more."""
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
        self, request: ImportRequest, claim: ImportMetadata, video: VideoFile
    ) -> tuple[RecordingRow, str]:
        """A row that is not stored yet and has no camera id, and the name of its camera."""
        hints = _hints(request)
        start, start_source = claim.start, GIVEN
        if start is None:
            found = find_start(video.path, self._ctx.zone, hints.start, request.original)
            start, start_source = found.at, found.source
        recording = RecordingRow(
            camera_id=0,
            camera_given=claim.camera is not None,
            sha256=claim.sha256,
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
            return recording, self._camera_name(session, request, claim.camera or hints.camera)

    def _camera_name(self, session: Session, request: ImportRequest, name: str) -> str:
        """A guess follows a rename, so that the next card joins the camera under its new name."""
        is_unused_guess = request.camera is None and name != FALLBACK_NAME and not find_camera(session, name)
        if is_unused_guess or (request.from_watched_folder and self._ctx.camera_config(name) is None):
            return self._ctx.registry.history().current_name(name)
        return name

    def _store_events(
        self, request: ImportRequest, video: VideoFile, recording: RecordingRow, has_moved: bool
    ) -> list[int]:
        """Returns the ids of the events that were joined to an earlier one."""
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
        stream = ImportFrames(self._ctx, recording, video)
        with ClipCutter(request.path, layout.privacy) as cutter:
            keeper = ImportWriter(
                self._ctx, ImportSource(recording, stream, cutter, layout, earlier_ids), request.kinds
            )
            if recording.finished_at is None:
                self._watch(request, stream, self._new_pipeline(layout), keeper, video.expected_seconds)
                with self._ctx.database.write() as session:
                    row = session.get_one(RecordingRow, recording.id)
                    row.end_at = row.analysed_until = add_seconds(row.start_at, stream.end_s)
                    row.warnings = [sanitize_text(warning) for warning in video.warnings]
                    row.finished_at = self._ctx.clock()
                request.progress(Progress(stage="watch", done=stream.end_s, total=stream.end_s))
            if has_moved:
                keeper.join_stored()
        return keeper.removed_ids

    @staticmethod
    def _watch(
        request: ImportRequest,
        stream: ImportFrames,
        watcher: FramePipeline,
        keeper: ImportWriter,
        expected_s: float | None,
    ) -> None:
        """Always from the first frame: what a watcher makes of a moment depends on all that came before."""
        report_at_s = -math.inf
        for frame in stream.frames():
            if frame.at_s >= report_at_s:
                done_s = min(max(frame.at_s, 0.0), stream.end_s)
                request.progress(Progress(stage="watch", done=done_s, total=expected_s))
                report_at_s = frame.at_s + PROGRESS_STEP_S
            for activity in watcher.process(frame):
                keeper.write(activity)
        for activity in watcher.finish():
            keeper.write(activity)


def _hints(request: ImportRequest) -> PathHints:
    return request.hints or hints_on_disk([request.path])[request.path.absolute()]


def _report_jobs(request: ImportRequest, kind: JobKind, done: int, total: int) -> None:
    request.progress(Progress(stage=kind.value, done=done, total=total))


# MERGED
# What an import tells its caller, read back from the store.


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
    row = session.get_one(RecordingRow, recording_id)
    events = newest_events(session, zone, events_in(session, row))[::-1]
    recording = Recording(
        file=sanitize_text(str(file)),
        camera=session.get_one(CameraRow, row.camera_id).name,
        start=row.start_at.astimezone(zone),
        seconds=(row.end_at - row.start_at).total_seconds(),
        width=row.width,
        height=row.height,
        warnings=[*row.warnings, *([notice] if notice else []), *_shortfalls(session, row, events, kinds)],
        start_source=cast(StartSource, row.start_source),
        already_analysed=already_analysed,
        start_note=START_NOTES.get(row.start_source),
    )
    return ImportResult(recording=recording, events=events)


def _shortfalls(
    session: Session, row: RecordingRow, events: Sequence[Event], kinds: Sequence[JobKind]
) -> Iterator[str]:
    if num_clipless := sum(event.clip is None for event in events):
        yield f"no clip could be cut for {num_clipless} of {len(events)} events"
    for kind in kinds:
        owed = [backlog(session, [kind], owner) for owner in owning_recording_ids(session, row)]
        if num_owed := min(sum(each.pending + each.failed for each in owed), len(events)):
            cause = next((each.last_error for each in owed if each.last_error), None)
            yield (
                f"{num_owed} of {len(events)} events {_OWED[kind]} ({cause}); "
                "`gatepost serve`, or analysing the file again, will try again"
            )
