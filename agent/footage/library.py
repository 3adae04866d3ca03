"""The pictures and video that are shown or handed out. All of it passes the current privacy masks."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from agent.errors import BadInput, NotFound
from agent.footage import cutting
from agent.footage.cache import ClipCache
from agent.footage.exports import Subject, write_export
from agent.results import Export
from agent.site import Site
from agent.spans import Span
from agent.store.cameras import named_camera
from agent.store.events import event_row, snapshot
from agent.store.tables import CameraRow, EventRow
from camera.layout import Area
from camera.names import camera_key
from camera.recording.segments import Segment
from camera.redaction import redact_frame

LONGEST_PLAYED = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class _Camera:
    name: str
    privacy: tuple[Area, ...]


class Library:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._cache = ClipCache(site.media)

    def snapshot_path(self, event_id: int) -> Path:
        _, camera = self._event(event_id)
        with self._site.database.read() as session:
            picture = snapshot(session, event_id)
        if picture is None or not (path := self._site.media.path(picture.file)).is_file():
            raise NotFound(f"event {event_id} has no snapshot")
        if not camera.privacy:
            return path
        return self._cache.get((picture.file, camera), ".jpg", partial(_mask_picture, path, camera.privacy))

    def clip_path(self, event_id: int) -> Path:
        event, camera = self._event(event_id)
        if event.recording_id is None:
            return self._playable(camera, cutting.clip_span(event))
        stored = cutting.stored_clip(self._site.media, event)
        if not cutting.needs_masking(event, camera.privacy):
            return stored
        make = partial(cutting.copy_clip, self._site.media, event, camera.privacy)
        return self._cache.get((event.clip_file, camera), ".mp4", make)

    def span_path(self, name: str, span: Span) -> Path:
        if span.end - span.start > LONGEST_PLAYED:
            raise BadInput("at most an hour can be played at once; `gatepost export` takes longer spans")
        return self._playable(self._camera(name), span)

    def export(self, name: str, span: Span, target: Path, overwrite: bool) -> Export:
        return self._export(self._camera(name), span, None, target, overwrite)

    def export_event(self, event_id: int, target: Path, overwrite: bool) -> Export:
        event, camera = self._event(event_id)
        if event.recording_id is None:
            return self._export(camera, cutting.clip_span(event), event_id, target, overwrite)
        make = partial(cutting.copy_clip, self._site.media, event, camera.privacy)
        return write_export(
            self._site, Subject(camera.name, event_id, camera.privacy), make, target, overwrite
        )

    def _export(
        self, camera: _Camera, span: Span, event_id: int | None, target: Path, overwrite: bool
    ) -> Export:
        segments = self._segments(camera, span)
        make = partial(cutting.cut_segments, segments, span, camera.privacy, for_browser=False)
        return write_export(
            self._site, Subject(camera.name, event_id, camera.privacy), make, target, overwrite
        )

    def _playable(self, camera: _Camera, span: Span) -> Path:
        segments = self._segments(camera, span)
        # A segment that is still growing changes the clip only until it has passed the end.
        reach = [(segment.path.name, min(segment.end_s, span.end.timestamp())) for segment in segments]
        make = partial(cutting.cut_segments, segments, span, camera.privacy, for_browser=True)
        return self._cache.get((camera, span, reach), ".mp4", make)

    def _segments(self, camera: _Camera, span: Span) -> list[Segment]:
        if segments := cutting.find_segments(self._site.media, camera_key(camera.name), span):
            return segments
        start, end = (
            at.astimezone(self._site.zone).isoformat(timespec="seconds") for at in (span.start, span.end)
        )
        raise NotFound(f"{camera.name} has no recording from {start} to {end}")

    def _camera(self, name: str) -> _Camera:
        with self._site.database.read() as session:
            known = self._site.config(name) or named_camera(session, name)
            return _Camera(known.name, cutting.privacy_of(self._site, session, name))

    def _event(self, event_id: int) -> tuple[EventRow, _Camera]:
        with self._site.database.read() as session:
            event = event_row(session, event_id)
            name = session.get_one(CameraRow, event.camera_id).name
            return event, _Camera(name, cutting.privacy_of(self._site, session, name))


def _mask_picture(source: Path, privacy: tuple[Area, ...], target: Path) -> None:
    draft = target.with_suffix(".part")
    draft.write_bytes(redact_frame(source.read_bytes(), privacy))
    draft.replace(target)
