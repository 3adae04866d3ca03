"""Stores the activities of one recording as events: files first, then all the rows at once."""

import errno
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from sqlmodel import col, func, select

from agent.describe import sentence_from_tracks
from agent.errors import StoreError
from agent.jobs.queue import new_job
from agent.site import Site
from agent.store.activities import Contents, after, write_pictures
from agent.store.alert_tables import ArrivalRow
from agent.store.keeping import PADDING, store_event, sweep_pictures
from agent.store.media import event_folder
from agent.store.pairing import require_media
from agent.store.sidecars import CLIP_NAME
from agent.store.tables import EventRow, JobKind, RecordingRow
from camera.activity import Activity
from camera.layout import Area
from camera.recording.segments import masks_tag
from camera.video import ClipCutter, VideoError

log = logging.getLogger(__name__)

CLIP_PADDING_S = PADDING.total_seconds()
# Another version, or another detector, may draw the edges of the same activity a little differently.
SHARE_THAT_IS_THE_SAME = 0.75


@dataclass(frozen=True, slots=True)
class Source:
    recording: RecordingRow
    cutter: ClipCutter
    privacy: tuple[Area, ...]
    earlier_ids: Sequence[int]
    """Recordings of the same file from before it grew, whose events are not stored again."""


class EventKeeper:
    """Passes over what an earlier, interrupted run has stored."""

    def __init__(self, site: Site, source: Source, kinds: Sequence[JobKind]) -> None:
        self._site = site
        self._recording = source.recording
        self._source = source
        self._kinds = kinds
        with site.database.read() as session:
            require_media(session, site.media)
            stored = select(func.count()).where(EventRow.recording_id == self._recording.id)
            self._num_stored = session.exec(stored).one()
            self._last_earlier_id = session.exec(select(func.max(EventRow.id))).one() or 0

    def keep(self, activity: Activity) -> None:
        origin, media = self._recording.start_at, self._site.media
        start, end = after(origin, activity.start_s), after(origin, activity.end_s)
        if self._stored_earlier(start, end):
            return
        folder = event_folder(start, self._recording.media_token, self._num_stored + 1)
        event = EventRow(
            camera_id=self._recording.camera_id,
            recording_id=self._recording.id,
            start_at=start,
            end_at=end,
            description=sentence_from_tracks(activity.tracks),
            described_by="tracks",
            folder=str(folder),
            kept_since=self._site.clock(),
        )
        with media.filling(folder):
            shots = write_pictures(media.path(folder), activity)
            self._add_clip(event, activity, folder / CLIP_NAME)
        with self._site.database.write() as session:
            store_event(session, media, event, Contents(origin, activity.tracks, shots))
            session.add_all(new_job(event.id, kind, self._site.clock()) for kind in self._kinds)
            session.add(ArrivalRow(event_id=event.id))
            recording = session.get_one(RecordingRow, self._recording.id)
            recording.analysed_until = max(recording.analysed_until, min(end, recording.end_at))
        sweep_pictures(media.path(folder), (shot.name for shot in shots))
        self._num_stored += 1

    def _stored_earlier(self, start: datetime, end: datetime) -> bool:
        with self._site.database.read() as session:
            spans = session.exec(
                select(EventRow.start_at, EventRow.end_at).where(
                    col(EventRow.recording_id).in_([self._recording.id, *self._source.earlier_ids]),
                    EventRow.id <= self._last_earlier_id,
                    EventRow.start_at <= end,
                    EventRow.end_at >= start,
                )
            ).all()
        shared = sum((min(end, until) - max(start, since) for since, until in spans), timedelta())
        return bool(spans) and shared >= (end - start) * SHARE_THAT_IS_THE_SAME

    def _add_clip(self, event: EventRow, activity: Activity, file: PurePosixPath) -> None:
        """Damaged footage costs the event its clip, no more. A full disk stops the run, to be run again."""
        try:
            clip = self._source.cutter.cut(
                activity.start_s - CLIP_PADDING_S,
                activity.end_s + CLIP_PADDING_S,
                self._site.media.path(file),
            )
        except VideoError as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise StoreError(str(error)) from error
            log.warning("The event at %.0f s has no clip: %s", activity.start_s, error)
            return
        event.clip_file = str(file)
        event.clip_masks = masks_tag(self._source.privacy) if self._source.privacy else None
        event.clip_start_at = after(self._recording.start_at, clip.start_s)
        event.clip_end_at = after(self._recording.start_at, clip.end_s)
