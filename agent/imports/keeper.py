"""Stores the activities of one recording as events: files first, then all the rows at once."""

import errno
import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from sqlmodel import func, select

from agent.clock import Clock
from agent.describe import sentence_from_tracks
from agent.errors import StoreError
from agent.jobs.queue import new_job
from agent.store.activities import add_activity, after, write_pictures
from agent.store.database import Database
from agent.store.media import Media, event_folder
from agent.store.tables import EventRow, JobKind, RecordingRow
from camera.activity import Activity
from camera.video import ClipCutter, VideoError

log = logging.getLogger(__name__)

CLIP_PADDING_S = 5.0
# Another version, or another detector, may draw the edges of the same activity a little differently.
SHARE_THAT_IS_THE_SAME = 0.75


class EventKeeper:
    """Passes over what an earlier, interrupted run has stored."""

    def __init__(
        self,
        database: Database,
        media: Media,
        clock: Clock,
        recording: RecordingRow,
        cutter: ClipCutter,
        kinds: Sequence[JobKind],
    ) -> None:
        self._database = database
        self._media = media
        self._clock = clock
        self._recording = recording
        self._cutter = cutter
        self._kinds = kinds
        with database.read() as session:
            stored = select(func.count(), func.max(EventRow.id)).where(EventRow.recording_id == recording.id)
            self._num_stored, last_id = session.exec(stored).one()
        self._last_earlier_id = last_id or 0

    def keep(self, activity: Activity) -> None:
        origin = self._recording.start_at
        start, end = after(origin, activity.start_s), after(origin, activity.end_s)
        if self._stored_earlier(start, end):
            return
        event = EventRow(
            camera_id=self._recording.camera_id,
            recording_id=self._recording.id,
            start_at=start,
            end_at=end,
            description=sentence_from_tracks(activity.tracks),
            described_by="tracks",
        )
        folder = event_folder(start, self._recording.media_token, self._num_stored + 1)
        with self._media.filling(folder):
            write_pictures(self._media, folder, activity)
            self._add_clip(event, activity, folder / "clip.mp4")
        with self._database.write() as session:
            add_activity(session, event, activity, origin, folder)
            session.add_all(new_job(event.id, kind, self._clock()) for kind in self._kinds)
            recording = session.get_one(RecordingRow, self._recording.id)
            recording.analysed_until = max(recording.analysed_until, min(end, recording.end_at))
        self._num_stored += 1

    def _stored_earlier(self, start: datetime, end: datetime) -> bool:
        with self._database.read() as session:
            spans = session.exec(
                select(EventRow.start_at, EventRow.end_at).where(
                    EventRow.recording_id == self._recording.id,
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
            clip = self._cutter.cut(
                activity.start_s - CLIP_PADDING_S, activity.end_s + CLIP_PADDING_S, self._media.path(file)
            )
        except VideoError as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise StoreError(str(error)) from error
            log.warning("The event at %.0f s has no clip: %s", activity.start_s, error)
            return
        event.clip_file = str(file)
        event.clip_start_at = after(self._recording.start_at, clip.start_s)
        event.clip_end_at = after(self._recording.start_at, clip.end_s)
