"""Serves snapshots, clips and exports, all under the current privacy masks."""

import hashlib
import logging
import unicodedata
import uuid
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from sqlmodel import col, select

from agent.context import AppContext
from agent.db.alert_tables import AlertRow
from agent.db.cameras import find_camera, require_camera
from agent.db.events import CLIP_PADDING, event_row, live_events_near, snapshot_row
from agent.db.tables import CameraRow, EventRow
from agent.errors import BadInput, NotFound
from agent.media import clips
from agent.media.cache import CacheOrigin, ClipCache
from agent.media.clips import CutResult
from agent.schemas import Export, Result, Window
from agent.times import Span
from agent.validation import sanitize_text, validate_span
from camera.layout import Area
from camera.names import camera_key
from camera.recording.segments import Segment, masks_tag
from camera.snapshots import redact_frame
from common.files import atomic_write, fsync_path

log = logging.getLogger(__name__)

MAX_PLAYBACK = timedelta(hours=1)

MAX_DOWNLOAD_EVENTS = 50
MAX_DOWNLOAD_LENGTH = timedelta(hours=1)

WriteExport = Callable[[Path], Export]


@dataclass(frozen=True, slots=True)
class _Camera:
    name: str
    privacy: tuple[Area, ...]

    def origin(self, *event_ids: int) -> CacheOrigin:
        return CacheOrigin(self.name, masks_tag(self.privacy), event_ids)


def _write_export(
    ctx: AppContext,
    camera: _Camera,
    event_id: int | None,
    make: Callable[[Path], CutResult],
    target: Path,
    overwrite: bool,
) -> Export:
    """Calls `make` to write the video, then moves it and its record to `target`."""
    target, zone = target.absolute(), ctx.zone
    try:
        _check_target(ctx, target, overwrite)
        with (
            atomic_write(target, linked_from=ctx.media.data) as video,
            atomic_write(_record_path(target), linked_from=ctx.media.data) as record,
        ):
            cut = make(video)
            export = Export(
                file=sanitize_text(str(target)),
                record_file=sanitize_text(str(_record_path(target))),
                sha256=_sha256(video),
                camera=camera.name,
                start=cut.span.start.astimezone(zone),
                end=cut.span.end.astimezone(zone),
                gaps=[
                    Window(start=gap.start.astimezone(zone), end=gap.end.astimezone(zone)) for gap in cut.gaps
                ],
                event_id=event_id,
                privacy_masks=[area.name for area in camera.privacy],
            )
            record.write_text(export.model_dump_json(indent=2) + "\n", encoding="utf-8")
            fsync_path(video)  # Now, so that the check and both renames follow each other at once.
            # Check again, because making the video may have taken minutes.
            _check_target(ctx, target, overwrite)
    except OSError as error:
        raise BadInput(sanitize_text(f"cannot write {target}: {error.strerror}")) from error
    return export


def _record_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.json")


def _check_target(ctx: AppContext, target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise BadInput(sanitize_text(f"{target} is a folder; name the file to write"))
    if target.suffix.lower() != ".mp4":
        raise BadInput(sanitize_text(f"{target}: the name of an export must end in .mp4"))
    if not target.parent.is_dir():
        raise BadInput(sanitize_text(f"cannot write {target}: there is no folder {target.parent}"))
    if target.parent.resolve().is_relative_to(ctx.media.root.resolve()):
        raise BadInput(sanitize_text(f"cannot write {target}: that folder is Gatepost's own"))
    for path in (target, _record_path(target)):
        if not overwrite and (path.exists() or path.is_symlink()):
            raise BadInput(sanitize_text(f"{path} exists; choose another name, or add --overwrite"))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class MediaService:
    """Returns snapshots, clips and exports. Files that must be made are kept in the clip cache."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self._cache = ClipCache(ctx.media)

    def snapshot_path(self, event_id: int) -> Path:
        _, camera = self._event(event_id)
        with self._ctx.database.read() as session:
            image = snapshot_row(session, event_id)
        if image is None or not (path := self._ctx.media.path(image.file)).is_file():
            raise NotFound(f"event {event_id} has no snapshot")
        if not camera.privacy:
            return path
        make = partial(_mask_image, path, camera.privacy)
        return self._cache.get((image.file, camera), ".jpg", make, [camera.origin(event_id)])

    def clip_path(self, event_id: int) -> Path:
        event, camera = self._event(event_id)
        if event.recording_id is None:
            return self._playable(camera, clips.clip_span(event))
        stored = clips.stored_clip(self._ctx.media, event)
        if not clips.needs_masking(event, camera.privacy):
            return stored
        make = partial(clips.copy_clip, self._ctx.media, event, camera.privacy)
        return self._cache.get((event.clip_file, camera), ".mp4", make, [camera.origin(event_id)])

    def span_path(self, name: str, span: Span) -> Path:
        if span.end - span.start > MAX_PLAYBACK:
            raise BadInput("at most an hour can be played at once; `gatepost export` takes longer spans")
        return self._playable(self._camera(name), span)

    def export(self, name: str, span: Span, target: Path, overwrite: bool) -> Export:
        return self._export(self._camera(name), span, None, target, overwrite)

    def export_event(self, event_id: int, target: Path, overwrite: bool) -> Export:
        event, camera = self._event(event_id)
        if event.recording_id is None:
            return self._export(camera, clips.clip_span(event), event_id, target, overwrite)
        make = partial(clips.copy_clip, self._ctx.media, event, camera.privacy)
        return _write_export(self._ctx, camera, event_id, make, target, overwrite)

    def origin_of_event(self, event_id: int) -> CacheOrigin:
        event, camera = self._event(event_id)
        if event.recording_id is not None:
            return camera.origin(event_id)
        return camera.origin(*{event_id, *self._origin(camera, clips.clip_span(event)).event_ids})

    def origin_of_span(self, name: str, span: Span) -> CacheOrigin:
        return self._origin(self._camera(name), span)

    def is_current(self, origin: CacheOrigin) -> bool:
        """Returns whether all of the origin's events still exist, and its camera still has those masks."""
        name = self._ctx.registry.history().current_name(origin.camera)
        with self._ctx.database.read() as session:
            existing = session.exec(select(EventRow.id).where(col(EventRow.id).in_(origin.event_ids))).all()
            privacy = clips.privacy_masks(self._ctx, session, name)
        return len(existing) == len(origin.event_ids) and masks_tag(privacy) == origin.masks_tag

    def mask_check_image(self, title: str, jpeg: bytes) -> bytes:
        """Applies the current masks to the live image that was queued with a periodic check's alert."""
        cameras = (
            select(CameraRow.name).join(AlertRow).where(AlertRow.kind == "check", AlertRow.title == title)
        )
        with self._ctx.database.read() as session:
            names = session.exec(cameras.distinct()).all()
            privacy = tuple(area for name in names for area in clips.privacy_masks(self._ctx, session, name))
        return redact_frame(jpeg, privacy) if privacy else jpeg

    def _export(
        self, camera: _Camera, span: Span, event_id: int | None, target: Path, overwrite: bool
    ) -> Export:
        segments = self._segments(camera, span)
        make = partial(clips.cut_segments, segments, span, camera.privacy, for_browser=False)
        return _write_export(self._ctx, camera, event_id, make, target, overwrite)

    def _playable(self, camera: _Camera, span: Span) -> Path:
        segments = self._segments(camera, span)
        # A growing segment changes the cache key only until it reaches the end of the span.
        extents = [(segment.path.name, min(segment.end_s, span.end.timestamp())) for segment in segments]
        make = partial(clips.cut_segments, segments, span, camera.privacy, for_browser=True)
        origin = self._origin(camera, span)
        return self._cache.get((origin, span, extents), ".mp4", make, [origin])

    def _origin(self, camera: _Camera, span: Span) -> CacheOrigin:
        with self._ctx.database.read() as session:
            row = find_camera(session, camera.name)
            # A cut begins at the keyframe before its span.
            events = live_events_near(session, row.id, span.start - CLIP_PADDING, span.end) if row else []
        return camera.origin(*sorted(event.id for event in events))

    def _segments(self, camera: _Camera, span: Span) -> list[Segment]:
        if segments := clips.find_segments(self._ctx.media, camera_key(camera.name), span):
            return segments
        start, end = (
            at.astimezone(self._ctx.zone).isoformat(timespec="seconds") for at in (span.start, span.end)
        )
        raise NotFound(f"{camera.name} has no recording from {start} to {end}")

    def _camera(self, name: str) -> _Camera:
        with self._ctx.database.read() as session:
            known = self._ctx.camera_config(name) or require_camera(session, name)
            return _Camera(known.name, clips.privacy_masks(self._ctx, session, name))

    def _event(self, event_id: int) -> tuple[EventRow, _Camera]:
        with self._ctx.database.read() as session:
            event = event_row(session, event_id)
            name = session.get_one(CameraRow, event.camera_id).name
            return event, _Camera(name, clips.privacy_masks(self._ctx, session, name))


def _mask_image(source: Path, privacy: tuple[Area, ...], target: Path) -> None:
    target.write_bytes(redact_frame(source.read_bytes(), privacy))


class ExportDownload(Result):
    """An export that is ready to be downloaded."""

    id: str
    name: str
    """The file name to download it as."""
    exports: list[Export]


class ExportCache:
    """Keeps exports in the clip cache until they are downloaded.

    A single video is an MP4. Several videos, or one with `records`, are a ZIP that has each one's record.
    """

    def __init__(self, ctx: AppContext, media: MediaService) -> None:
        self._ctx, self._media, self._cache = ctx, media, ClipCache(ctx.media)

    def export_events(self, ids: Sequence[int], *, records: bool) -> ExportDownload:
        if not 0 < len(ids) <= MAX_DOWNLOAD_EVENTS:
            raise BadInput(f"from 1 to {MAX_DOWNLOAD_EVENTS} events can be exported at once")
        writes = [partial(self._media.export_event, key, overwrite=True) for key in dict.fromkeys(ids)]
        return self._pack(writes, [self._media.origin_of_event(key) for key in dict.fromkeys(ids)], records)

    def export_span(self, camera: str, start: datetime, end: datetime, *, records: bool) -> ExportDownload:
        span = validate_span(start, end, self._ctx.zone)
        if span.end - span.start > MAX_DOWNLOAD_LENGTH:
            raise BadInput("at most an hour can be downloaded at once; `gatepost export` takes longer spans")
        write = partial(self._media.export, camera, span, overwrite=True)
        return self._pack([write], [self._media.origin_of_span(camera, span)], records)

    def path(self, download_id: str) -> Path:
        """Returns an export's file. Raises `NotFound` once an event in it is deleted or its masks change."""
        path = self._cache.path(("parcel", download_id), ".zip" if download_id.endswith(".zip") else ".mp4")
        origins = self._cache.origins(path)
        if origins is None or not path.exists() or not all(map(self._media.is_current, origins)):
            self._cache.remove(path)
            raise NotFound("that export is no longer kept: make it again")
        return self._cache.touch(path)

    def _pack(
        self, writes: Sequence[WriteExport], origins: Sequence[CacheOrigin], records: bool
    ) -> ExportDownload:
        suffix, exports = ".zip" if records or len(writes) > 1 else ".mp4", list[Export]()

        def make(target: Path) -> None:
            exports.extend(
                [_write_download(writes[0], target)] if suffix == ".mp4" else _write_zip(writes, target)
            )

        self._cache.get(("parcel", key := uuid.uuid4().hex + suffix), suffix, make, origins)
        name = f"{len(exports)} events" if len(exports) > 1 else exports[0].file.removesuffix(".mp4")
        return ExportDownload(id=key, name=name + suffix, exports=exports)


def _write_zip(writes: Sequence[WriteExport], target: Path) -> list[Export]:
    exports, video = [], target.with_suffix(".mp4")
    with zipfile.ZipFile(target, "w") as archive:
        for write in writes:
            exports.append(export := _write_download(write, video))
            archive.write(video, export.file)
            archive.writestr(export.record_file, export.model_dump_json(indent=2) + "\n")
    return exports


def _write_download(write: WriteExport, target: Path) -> Export:
    """Writes one export. Its record gets the download's file name, and no path of this machine."""
    export = write(target)
    Path(export.record_file).unlink(missing_ok=True)
    camera = _safe_file_name(export.camera)[:50] or "camera"
    event = f" event {export.event_id}" if export.event_id else ""
    name = f"{camera} {export.start:%Y-%m-%d %H.%M.%S}{event}.mp4"
    return export.model_copy(update={"file": name, "record_file": f"{name}.json"})


def _safe_file_name(name: str) -> str:
    """Keeps only what every file system allows in a name: letters and digits, with their accents."""
    composed = unicodedata.normalize("NFC", name).replace("\N{VARIATION SELECTOR-16}", "")
    kept = (each if each in "-_" or unicodedata.category(each)[0] in "LMN" else " " for each in composed)
    return " ".join("".join(kept).split())
