"""Imports one video file: recognise it, watch it, then run the models on its events."""

import hashlib
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Protocol

from sqlmodel import select

from agent.errors import BadInput
from agent.imports.identity import GIVEN, Claim, identify
from agent.imports.keeper import EventKeeper, Source
from agent.imports.naming import default_camera_name
from agent.imports.report import report_analysis
from agent.jobs.runner import JobRunner
from agent.limits import storable
from agent.results import Analysis, Progress
from agent.site import Site
from agent.store.activities import after
from agent.store.cameras import ensure_camera
from agent.store.recordings import from_same_path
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


class Importer:
    def __init__(self, site: Site, jobs: JobRunner, new_watcher: Callable[[Layout], Watching]) -> None:
        self._site = site
        self._jobs = jobs
        self._new_watcher = new_watcher
        # Two imports of the same file at once would each store its events.
        self._one_at_a_time = threading.Lock()

    def take_in(self, request: ImportRequest) -> tuple[RecordingRow, str | None]:
        """Stores the file's events, and only queues their jobs. Returns its row as found, and any notice."""
        try:
            with self._one_at_a_time, VideoFile(request.path) as video:
                recording, notice = self._register(request, video)
                if recording.finished_at is None:
                    self._watch(request, video, recording)
        except VideoError as error:
            raise BadInput(storable(str(error))) from error
        return recording, notice

    def run(self, request: ImportRequest) -> Analysis:
        recording, notice = self.take_in(request)
        for kind in request.kinds:
            self._jobs.run_for_recording(recording.id, kind, partial(_report_jobs, request, kind))
        with self._site.database.read() as session:
            return report_analysis(
                session,
                recording.id,
                self._site.zone,
                request.path,
                request.kinds,
                notice=notice,
                already_analysed=recording.finished_at is not None,
            )

    def _register(self, request: ImportRequest, video: VideoFile) -> tuple[RecordingRow, str | None]:
        claim = Claim(_sha256(request.path), request.camera, request.start)
        with self._site.database.write() as session:
            identity = identify(session, claim, self._site.zone)
            if identity.recording and identity.notice:  # Its events have moved.
                for event in session.exec(
                    select(EventRow).where(EventRow.recording_id == identity.recording.id)
                ):
                    write_sidecar(session, self._site.media, event)
        return identity.recording or self._add_recording(claim, video), identity.notice

    def _add_recording(self, claim: Claim, video: VideoFile) -> RecordingRow:
        start, start_source = claim.start, GIVEN
        if start is None:
            found = find_start(video.path, self._site.zone)
            start, start_source = found.at, found.source
        end = after(start, video.expected_seconds or 0.0)
        with self._site.database.write() as session:
            recording = RecordingRow(
                camera_id=ensure_camera(session, claim.camera or default_camera_name(video.path)).id,
                camera_given=claim.camera is not None,
                sha256=claim.sha256,
                source_path=storable(str(video.path.absolute())),
                media_token=secrets.token_hex(6),
                start_source=start_source,
                start_at=start,
                end_at=end,
                analysed_until=start,
                width=video.width,
                height=video.height,
                imported_at=self._site.clock(),
            )
            session.add(recording)
        return recording

    def _watch(self, request: ImportRequest, video: VideoFile, recording: RecordingRow) -> None:
        """Always from the first frame: what a watcher makes of a moment depends on all that came before."""
        with self._site.database.read() as session:
            config = self._site.config(session.get_one(CameraRow, recording.camera_id).name)
            earlier_ids = from_same_path(session, recording) if request.is_watched else []
        layout = config.layout if config else Layout()
        watcher = self._new_watcher(layout)
        expected_s, report_at_s = video.expected_seconds, 0.0
        with ClipCutter(request.path, layout.privacy) as cutter:
            keeper = EventKeeper(
                self._site, Source(recording, cutter, layout.privacy, earlier_ids), request.kinds
            )
            for frame in video.frames():
                if frame.at_s >= report_at_s:
                    request.progress(Progress(stage="watch", done=frame.at_s, total=expected_s))
                    report_at_s = frame.at_s + PROGRESS_STEP_S
                for activity in watcher.see(frame):
                    keeper.keep(activity)
            for activity in watcher.finish():
                keeper.keep(activity)
        with self._site.database.write() as session:
            row = session.get_one(RecordingRow, recording.id)
            row.end_at = row.analysed_until = after(row.start_at, video.seconds)
            row.warnings = [storable(warning) for warning in video.warnings]
            row.finished_at = self._site.clock()
        request.progress(Progress(stage="watch", done=video.seconds, total=video.seconds))


def _report_jobs(request: ImportRequest, kind: JobKind, done: int, total: int) -> None:
    request.progress(Progress(stage=kind.value, done=done, total=total))


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(storable(f"{path}: {error.strerror}")) from error
