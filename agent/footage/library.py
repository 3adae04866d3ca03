"""The pictures and video that are shown or handed out. All of it passes the current privacy masks."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from sqlmodel import col, select

from agent.errors import BadInput, NotFound
from agent.footage import cutting
from agent.footage.cache import ClipCache, Origin
from agent.footage.exports import Subject, write_export
from agent.results import Export
from agent.site import Site
from agent.spans import Span
from agent.store.alert_tables import AlertRow
from agent.store.cameras import find_camera, named_camera
from agent.store.events import event_row, snapshot
from agent.store.keeping import PADDING, live_events_near
from agent.store.tables import CameraRow, EventRow
from camera.layout import Area
from camera.names import camera_key
from camera.recording.segments import Segment, masks_tag
from camera.redaction import redact_frame

LONGEST_PLAYED = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class _Camera:
    name: str
    privacy: tuple[Area, ...]

    def origin(self, *event_ids: int) -> Origin:
        return Origin(self.name, masks_tag(self.privacy), event_ids)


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
        make = partial(_mask_picture, path, camera.privacy)
        return self._cache.get((picture.file, camera), ".jpg", make, [camera.origin(event_id)])

    def clip_path(self, event_id: int) -> Path:
        event, camera = self._event(event_id)
        if event.recording_id is None:
            return self._playable(camera, cutting.clip_span(event))
        stored = cutting.stored_clip(self._site.media, event)
        if not cutting.needs_masking(event, camera.privacy):
            return stored
        make = partial(cutting.copy_clip, self._site.media, event, camera.privacy)
        return self._cache.get((event.clip_file, camera), ".mp4", make, [camera.origin(event_id)])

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

    def origin_of_event(self, event_id: int) -> Origin:
        event, camera = self._event(event_id)
        if event.recording_id is not None:
            return camera.origin(event_id)
        return camera.origin(*{event_id, *self._origin(camera, cutting.clip_span(event)).event_ids})

    def origin_of_span(self, name: str, span: Span) -> Origin:
        return self._origin(self._camera(name), span)

    def is_current(self, origin: Origin) -> bool:
        """Whether all of its events are still there, and its camera still has those masks."""
        name = self._site.roster.history().current_name(origin.camera)
        with self._site.database.read() as session:
            left = session.exec(select(EventRow.id).where(col(EventRow.id).in_(origin.event_ids))).all()
            privacy = cutting.privacy_of(self._site, session, name)
        return len(left) == len(origin.event_ids) and masks_tag(privacy) == origin.masks_tag

    def mask_check_picture(self, title: str, jpeg: bytes) -> bytes:
        """Applies the present masks to the live picture that was queued with a standing check's alert."""
        cameras = (
            select(CameraRow.name).join(AlertRow).where(AlertRow.kind == "check", AlertRow.title == title)
        )
        with self._site.database.read() as session:
            names = session.exec(cameras.distinct()).all()
            privacy = tuple(area for name in names for area in cutting.privacy_of(self._site, session, name))
        return redact_frame(jpeg, privacy) if privacy else jpeg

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
        origin = self._origin(camera, span)
        return self._cache.get((origin, span, reach), ".mp4", make, [origin])

    def _origin(self, camera: _Camera, span: Span) -> Origin:
        with self._site.database.read() as session:
            row = find_camera(session, camera.name)
            # A cut begins at the keyframe before its span.
            events = live_events_near(session, row.id, span.start - PADDING, span.end) if row else []
        return camera.origin(*sorted(event.id for event in events))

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
    target.write_bytes(redact_frame(source.read_bytes(), privacy))
