"""Imports one video file: recognise it, watch it, then run the models on its events."""

import math
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path, PurePath
from typing import Protocol

from sqlmodel import Session, select

from agent.errors import BadInput
from agent.imports.hints import Hints, hints_on_disk
from agent.imports.identity import GIVEN, Claim, identify
from agent.imports.keeper import EventKeeper, Source
from agent.imports.naming import FALLBACK_NAME
from agent.imports.report import report_analysis
from agent.imports.stream import Stream, file_sha256
from agent.imports.substreams import covering_file, find_other_streams
from agent.jobs.runner import JobRunner
from agent.limits import storable
from agent.results import START_NOTES, Analysis, Progress
from agent.site import Site
from agent.store.activities import after
from agent.store.cameras import ensure_camera, find_camera
from agent.store.recordings import from_same_path, leave_neighbours, move_to_start, owners_of_events_in
from agent.store.sidecars import write_sidecar
from agent.store.tables import CameraRow, EventRow, JobKind, RecordingRow
from camera.activity import Activity
from camera.layout import Layout
from camera.video import ClipCutter, Frame, VideoError, VideoFile, find_start

PROGRESS_STEP_S = 0.5


class Watching(Protocol):
    """What an import needs of `camera.watcher.Watcher`."""

    def see(self, frame: Frame) -> list[Activity]: ...

    def finish(self) -> list[Activity]: ...


@dataclass(frozen=True, slots=True)
class ImportRequest:
    path: Path
    camera: str | None
    start: datetime | None
    kinds: Sequence[JobKind]
    progress: Callable[[Progress], None]
    is_watched: bool = False
    """It is from a watched folder, where a file may go on growing after a pause."""
    hints: Hints | None = None
    """From the other files of its import. Without them, the names beside it on the disk are read."""
    original: PurePath | None = None
    """For an upload, the path that it had."""


@dataclass(frozen=True, slots=True)
class Imported:
    recording: RecordingRow
    """As it was found, before it was watched."""
    notice: str | None
    removed_event_ids: list[int]


class Importer:
    def __init__(self, site: Site, jobs: JobRunner, new_watcher: Callable[[Layout], Watching]) -> None:
        self._site = site
        self._jobs = jobs
        self._new_watcher = new_watcher
        # Two imports of the same file at once would each store its events.
        self._one_at_a_time = threading.Lock()

    def take_in(self, request: ImportRequest) -> Imported:
        """Stores the file's events, and only queues their jobs."""
        try:
            with self._one_at_a_time, VideoFile(request.path) as video:
                recording, notice, has_moved = self._register(request, video)
                removed_ids = []
                if recording.finished_at is None or has_moved:
                    removed_ids = self._store_events(request, video, recording, has_moved)
        except VideoError as error:
            raise BadInput(storable(str(error))) from error
        return Imported(recording, notice, removed_ids)

    def run(self, request: ImportRequest) -> Analysis:
        imported = self.take_in(request)
        with self._site.database.read() as session:
            owners = owners_of_events_in(session, session.get_one(RecordingRow, imported.recording.id))
        for kind, owner in product(request.kinds, owners):
            self._jobs.run_for_recording(owner, kind, partial(_report_jobs, request, kind))
        with self._site.database.read() as session:
            analysis = report_analysis(
                session,
                imported.recording.id,
                self._site.zone,
                request.path,
                request.kinds,
                notice=imported.notice,
                already_analysed=imported.recording.finished_at is not None,
            )
        return analysis.model_copy(update={"removed_event_ids": imported.removed_event_ids})

    def _register(self, request: ImportRequest, video: VideoFile) -> tuple[RecordingRow, str | None, bool]:
        """The file's row, any notice, and whether the row was there already and has been moved."""
        claim = Claim(file_sha256(request.path), request.camera, request.start)
        history = self._site.roster.history()
        with self._site.database.write() as session:
            identity = identify(session, claim, self._site.zone, history.former_names)
            if identity.recording and identity.notice:
                self._write_sidecars(session, identity.recording)
        if identity.recording is None:
            recording, camera = self._new_recording(request, claim, video)
            if other := covering_file(recording, find_other_streams(self._site, recording, camera, video)):
                already_stored = (
                    f"this footage is already stored from the camera's {other.width} x {other.height} stream "
                    f"({Path(other.source_path).name}), so it is not counted again"
                )
                return other, already_stored, False
            with self._site.database.write() as session:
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
        found = find_start(request.path, self._site.zone, _hints(request).start, request.original)
        is_better = found.source not in START_NOTES or (found.source, recording.start_source) == (
            "date",
            "modified",
        )
        if not is_better or found.at == recording.start_at:
            return recording, None
        former, now = (
            at.astimezone(self._site.zone).isoformat(timespec="seconds")
            for at in (recording.start_at, found.at)
        )
        with self._site.database.write() as session:
            recording = session.get_one(RecordingRow, recording.id)
            leave_neighbours(session, recording)
            move_to_start(session, recording, found.at)
            recording.start_source = found.source
            self._write_sidecars(session, recording)
        return recording, f"this footage was stored at {former}; its events have moved to {now}"

    def _write_sidecars(self, session: Session, recording: RecordingRow) -> None:
        events = select(EventRow).where(EventRow.recording_id == recording.id)
        for event in session.exec(events.execution_options(populate_existing=True)).all():
            write_sidecar(session, self._site.media, event)

    def _new_recording(
        self, request: ImportRequest, claim: Claim, video: VideoFile
    ) -> tuple[RecordingRow, str]:
        """A row that is not stored yet and has no camera id, and the name of its camera."""
        hints = _hints(request)
        start, start_source = claim.start, GIVEN
        if start is None:
            found = find_start(video.path, self._site.zone, hints.start, request.original)
            start, start_source = found.at, found.source
        recording = RecordingRow(
            camera_id=0,
            camera_given=claim.camera is not None,
            sha256=claim.sha256,
            source_path=storable(str(video.path.absolute())),
            media_token=secrets.token_hex(6),
            start_source=start_source,
            start_at=start,
            end_at=after(start, video.expected_seconds or 0.0),
            analysed_until=start,
            width=video.width,
            height=video.height,
            imported_at=self._site.clock(),
        )
        with self._site.database.read() as session:
            return recording, self._camera_name(session, request, claim.camera or hints.camera)

    def _camera_name(self, session: Session, request: ImportRequest, name: str) -> str:
        """A guess follows a rename, so that the next card joins the camera under its new name."""
        is_unused_guess = request.camera is None and name != FALLBACK_NAME and not find_camera(session, name)
        if is_unused_guess or (request.is_watched and self._site.config(name) is None):
            return self._site.roster.history().current_name(name)
        return name

    def _store_events(
        self, request: ImportRequest, video: VideoFile, recording: RecordingRow, has_moved: bool
    ) -> list[int]:
        """Returns the ids of the events that were joined to an earlier one."""
        with self._site.database.read() as session:
            camera = session.get_one(CameraRow, recording.camera_id).name
            earlier_ids = [*from_same_path(session, recording)] if request.is_watched else []
        for other in find_other_streams(self._site, recording, camera, video):
            with self._site.database.read() as session:
                earlier_ids += owners_of_events_in(session, other)
        config = self._site.config(camera)
        layout = config.layout if config else Layout()
        stream = Stream(self._site, recording, video)
        with ClipCutter(request.path, layout.privacy) as cutter:
            keeper = EventKeeper(
                self._site, Source(recording, stream, cutter, layout, earlier_ids), request.kinds
            )
            if recording.finished_at is None:
                self._watch(request, stream, self._new_watcher(layout), keeper, video.expected_seconds)
                with self._site.database.write() as session:
                    row = session.get_one(RecordingRow, recording.id)
                    row.end_at = row.analysed_until = after(row.start_at, stream.end_s)
                    row.warnings = [storable(warning) for warning in video.warnings]
                    row.finished_at = self._site.clock()
                request.progress(Progress(stage="watch", done=stream.end_s, total=stream.end_s))
            if has_moved:
                keeper.join_stored()
        return keeper.removed_ids

    @staticmethod
    def _watch(
        request: ImportRequest,
        stream: Stream,
        watcher: Watching,
        keeper: EventKeeper,
        expected_s: float | None,
    ) -> None:
        """Always from the first frame: what a watcher makes of a moment depends on all that came before."""
        report_at_s = -math.inf
        for frame in stream.frames():
            if frame.at_s >= report_at_s:
                done_s = min(max(frame.at_s, 0.0), stream.end_s)
                request.progress(Progress(stage="watch", done=done_s, total=expected_s))
                report_at_s = frame.at_s + PROGRESS_STEP_S
            for activity in watcher.see(frame):
                keeper.keep(activity)
        for activity in watcher.finish():
            keeper.keep(activity)


def _hints(request: ImportRequest) -> Hints:
    return request.hints or hints_on_disk([request.path])[request.path.absolute()]


def _report_jobs(request: ImportRequest, kind: JobKind, done: int, total: int) -> None:
    request.progress(Progress(stage=kind.value, done=done, total=total))
