"""Stores the events of one imported file: the files first, then all the rows in one transaction.

An event that continues from the file before, or into the file after, is merged with that file's event.
"""

import errno
import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath

from sqlmodel import Session, col, delete, func, select, update

from agent.context import AppContext
from agent.db.alert_tables import AlertRow, PendingEventRow, RuleMatchRow
from agent.db.events import (
    CLIP_NAME,
    CLIP_PADDING,
    EventContents,
    add_seconds,
    delete_pending_files,
    delete_unused_images,
    event_files,
    load_event,
    remove_event,
    store_event,
    write_images,
)
from agent.db.media_folder import event_folder
from agent.db.media_marker import require_media
from agent.db.recordings import MAX_JOINED, events_in, recording_after, recording_before
from agent.db.tables import EventRow, JobKind, JobRow, PendingDeleteRow, RecordingRow
from agent.db.vectors import mark_stale
from agent.errors import StoreError
from agent.ingest.related_files import ImportFrames, NeighbourVideo
from agent.jobs.queue import new_job
from agent.vision.captioner import sentence_from_tracks
from camera.events import MAX_JOIN_GAP_S, drop_tracks_outside, join_events, shift_event, trim_event
from camera.layout import Layout
from camera.recording.segments import masks_tag
from camera.types import DetectedEvent
from camera.video import Clip, ClipCutter, VideoError
from camera.video.clips import ClipPart, join_clips
from common.drafts import draft_folder

log = logging.getLogger(__name__)

CLIP_PADDING_S = CLIP_PADDING.total_seconds()
# Another version or detector may give the same event a slightly different start and end.
MIN_DUPLICATE_OVERLAP = 0.75


@dataclass(frozen=True, slots=True)
class _Draft:
    """An event that is about to be stored, with times in seconds after the recording's start."""

    detected: DetectedEvent
    stored: tuple[EventRow, ...]
    """The stored events that it replaces, the earliest first. It keeps the id of the first."""
    unclipped: DetectedEvent | None
    """The part that has no clip yet."""


class ImportWriter:
    """Stores a file's events, and skips those that an earlier, interrupted run has stored.

    It also skips the events of the recordings `earlier_ids`: this file before it grew, and its other streams.
    """

    def __init__(
        self,
        ctx: AppContext,
        recording: RecordingRow,
        frames: ImportFrames,
        cutter: ClipCutter,
        layout: Layout,
        earlier_ids: Sequence[int],
        kinds: Sequence[JobKind],
    ) -> None:
        self._ctx, self._recording, self._frames, self._cutter = ctx, recording, frames, cutter
        self._layout, self._earlier_ids, self._kinds = layout, earlier_ids, kinds
        self.removed_ids: list[int] = []
        """The ids of the events that were merged into an earlier one."""
        with ctx.database.read() as session:
            require_media(session, ctx.media)
            stored = select(func.count()).where(EventRow.recording_id == self._recording.id)
            self._num_stored = session.exec(stored).one()
            self._last_earlier_id = session.exec(select(func.max(EventRow.id))).one() or 0

    def write(self, raw: DetectedEvent) -> None:
        frames = self._frames
        has_context = frames.before or frames.after
        # An event that is wholly in a neighbouring file is stored by that file's import.
        detected = drop_tracks_outside(raw, 0.0, frames.end_s) if has_context else raw
        if detected is None or self._is_already_stored(detected):
            return
        while not self._store(self._joined(_Draft(detected, (), detected), frames.end_s)):
            log.info("An event of a neighbouring file has changed, so it is joined again")

    def join_stored(self) -> None:
        """Merges a moved recording's first and last events with those of its new neighbours."""
        for order in (col(EventRow.start_at), col(EventRow.start_at).desc()):
            with self._ctx.database.read() as session:
                ours = select(EventRow).where(events_in(session, self._recording))
                event = session.exec(ours.order_by(order).limit(1)).first()
                detected = event and self._load(session, event)
            if event and detected:
                draft = self._joined(_Draft(detected, (event,), None), self._seconds(self._recording.end_at))
                if len(draft.stored) > 1:
                    self._store(draft)

    def _seconds(self, at: datetime) -> float:
        return (at - self._recording.start_at).total_seconds()

    def _time_at(self, seconds: float) -> datetime:
        return add_seconds(self._recording.start_at, seconds)

    def _is_already_stored(self, detected: DetectedEvent) -> bool:
        start = self._time_at(max(detected.start_s, 0.0))
        end = self._time_at(min(detected.end_s, self._frames.end_s))
        with self._ctx.database.read() as session:
            overlapping = session.exec(
                select(EventRow).where(
                    events_in(session, self._recording) | col(EventRow.recording_id).in_(self._earlier_ids),
                    EventRow.id <= self._last_earlier_id,
                    EventRow.start_at <= end,
                    EventRow.end_at >= start,
                )
            ).all()
        total = timedelta()
        for event in overlapping:
            total += (shared := min(end, event.end_at) - max(start, event.start_at))
            # Another file's event may be only the beginning of this one, but this file's own is complete.
            is_own = event.recording_id == self._recording.id
            if is_own and shared >= (event.end_at - event.start_at) * MIN_DUPLICATE_OVERLAP:
                return True
        return bool(overlapping) and total >= (end - start) * MIN_DUPLICATE_OVERLAP

    def _joined(self, draft: _Draft, length_s: float) -> _Draft:
        """Returns the draft, merged with the neighbouring files' events that it continues."""
        with self._ctx.database.read() as session:
            if draft.detected.start_s <= MAX_JOIN_GAP_S and (
                other := recording_before(session, self._recording)
            ):
                draft = self._joined_to(session, other, draft, (0.0, math.inf))
            is_at_end = draft.detected.end_s >= length_s - MAX_JOIN_GAP_S
            if is_at_end and (other := recording_after(session, self._recording, self._time_at(length_s))):
                draft = self._joined_to(session, other, draft, (-math.inf, length_s))
        return draft

    def _joined_to(
        self, session: Session, neighbour: RecordingRow, draft: _Draft, own_side: tuple[float, float]
    ) -> _Draft:
        layout, is_before = self._layout, neighbour.start_at < self._recording.start_at
        near = select(EventRow).where(
            events_in(session, neighbour),
            col(EventRow.id).not_in([event.id for event in draft.stored]),
            EventRow.start_at <= self._time_at(draft.detected.end_s + MAX_JOIN_GAP_S),
            EventRow.end_at >= self._time_at(draft.detected.start_s - MAX_JOIN_GAP_S),
        )
        nearest_first = col(EventRow.start_at).desc() if is_before else col(EventRow.start_at)
        for event in session.exec(near.order_by(nearest_first)).all():
            if (other := self._load(session, event)) is None:
                continue
            earlier, later = (other, draft.detected) if is_before else (draft.detected, other)
            if (joined := join_events(earlier, later, layout)) is None:
                continue
            if joined.end_s - joined.start_s > MAX_JOINED.total_seconds():
                # Too long to merge. Trim off the seconds that the other event already has.
                return replace(draft, detected=trim_event(draft.detected, *own_side, layout))
            stored = sorted((*draft.stored, event), key=lambda each: each.start_at)
            draft = _Draft(joined, tuple(stored), draft.unclipped)
        return draft

    def _load(self, session: Session, event: EventRow) -> DetectedEvent | None:
        try:
            return shift_event(load_event(session, self._ctx.media, event.id), self._seconds(event.start_at))
        except FileNotFoundError as error:
            log.warning("Event %d is not joined to the next, because %s is missing", event.id, error.filename)
            return None

    def _store(self, draft: _Draft) -> bool:
        """Stores a draft. Returns False, storing nothing, if an event that it replaces has changed."""
        detected, media = draft.detected, self._ctx.media
        start, end = self._time_at(detected.start_s), self._time_at(detected.end_s)
        folder = self._folder(start, draft.stored)
        with media.writing_folder(folder):
            files = write_images(media.path(folder), detected)
            clip = self._write_clip(draft, media.path(folder / CLIP_NAME))
        with self._ctx.database.write() as session:
            recording = session.get_one(RecordingRow, self._recording.id)
            event = EventRow(
                camera_id=recording.camera_id,
                recording_id=recording.id,
                start_at=start,
                end_at=end,
                description=sentence_from_tracks(detected.tracks),
                described_by="tracks",
            )
            if draft.stored:
                if (first := self._merge_rows(session, draft.stored)) is None:
                    shutil.rmtree(media.path(folder))
                    return False
                first.start_at, first.end_at = start, end
                first.description, first.described_by = event.description, event.described_by
                event = first
            event.folder, event.kept_since = str(folder), max(event.kept_since, self._ctx.clock())
            event.clip_file = str(folder / CLIP_NAME) if clip else None
            event.clip_masks = self._masks_tag(draft.stored) if clip else None
            event.clip_start_at = self._time_at(clip.start_s) if clip else None
            event.clip_end_at = self._time_at(clip.end_s) if clip else None
            store_event(
                session, media, event, EventContents(self._recording.start_at, detected.tracks, files)
            )
            self._renew_jobs(session, event, draft.stored)
            session.add(PendingEventRow(event_id=event.id))
            recording.analysed_until = max(recording.analysed_until, min(end, recording.end_at))
        delete_unused_images(media.path(folder), (image_file.name for image_file in files))
        if draft.stored:
            self.removed_ids += (each.id for each in draft.stored[1:])
            with self._ctx.database.write() as session:
                delete_pending_files(session, media)
        else:
            self._num_stored += 1
        return True

    def _folder(self, start: datetime, stored: Sequence[EventRow]) -> PurePosixPath:
        """Returns the event's folder. A merged event gets a new one, so its parts last until the commit."""
        if not stored:
            return event_folder(start, self._recording.media_token, self._num_stored + 1)
        parts = " ".join([self._recording.media_token, *(str(event.folder) for event in stored)])
        return event_folder(start, hashlib.sha256(parts.encode()).hexdigest()[:12], 1)

    def _merge_rows(self, session: Session, stored: Sequence[EventRow]) -> EventRow | None:
        """Merges the rows into the first, and returns that without its files. None if one has changed."""
        rows = [row for old in stored if (row := session.get(EventRow, old.id)) and row.folder == old.folder]
        if len(rows) < len(stored):
            return None
        first, *others = rows
        # A rule that did not alert on a part is evaluated again. One that did alert must not be.
        of_rows = col(RuleMatchRow.event_id).in_([row.id for row in rows])
        session.exec(delete(RuleMatchRow).where(of_rows, col(RuleMatchRow.alert_id).is_(None)))
        for other in others:
            decided = session.exec(
                select(RuleMatchRow.rule_id).where(RuleMatchRow.event_id == first.id)
            ).all()
            is_new = (col(RuleMatchRow.event_id) == other.id) & col(RuleMatchRow.rule_id).not_in(decided)
            session.exec(update(RuleMatchRow).where(is_new).values(event_id=first.id))
            first.is_protected |= other.is_protected
            session.exec(update(AlertRow).where(col(AlertRow.event_id) == other.id).values(event_id=first.id))
            remove_event(session, other)
        session.add_all(PendingDeleteRow(file=file) for file in event_files(session, first))
        mark_stale(session, first.id)
        return first

    def _renew_jobs(self, session: Session, event: EventRow, stored: Sequence[EventRow]) -> None:
        kinds = set(self._kinds)
        if stored:
            kinds |= set(map(JobKind, session.exec(select(JobRow.kind).where(JobRow.event_id == event.id))))
            session.exec(delete(JobRow).where(col(JobRow.event_id) == event.id))
        session.add_all(new_job(event.id, kind, self._ctx.clock()) for kind in JobKind if kind in kinds)

    def _masks_tag(self, stored: Sequence[EventRow]) -> str | None:
        """Returns the tag of the privacy masks, if every part of the clip has them."""
        privacy = self._layout.privacy
        tag = masks_tag(privacy) if privacy else None
        return tag if all(event.clip_masks == tag for event in stored if event.clip_file) else None

    def _write_clip(self, draft: _Draft, target: Path) -> Clip | None:
        unclipped, frames = draft.unclipped, self._frames
        parts = [
            ClipPart(path, self._seconds(event.clip_start_at), self._seconds(event.clip_end_at))
            for event in draft.stored
            if event.clip_file and event.clip_start_at and event.clip_end_at
            if (path := self._ctx.media.path(event.clip_file)).is_file()
        ]
        others = []
        if frames.before and draft.detected.start_s < min([0.0, *(part.start_s for part in parts)]):
            others.append((frames.before, draft.detected.start_s - CLIP_PADDING_S, 0.0))
        if frames.after and draft.detected.end_s > max([frames.end_s, *(part.end_s for part in parts)]):
            others.append((frames.after, frames.end_s, draft.detected.end_s + CLIP_PADDING_S))
        if unclipped and not (parts or others):
            return _unless_damaged(lambda: self._cut_own(unclipped, target))
        with draft_folder(target.parent) as drafts:
            own = drafts / "own.mp4"
            if unclipped and (clip := _unless_damaged(lambda: self._cut_own(unclipped, own))):
                parts.append(ClipPart(own, clip.start_s, clip.end_s))
            for number, (neighbour, start_s, end_s) in enumerate(others):
                parts += self._cut_neighbour(neighbour, start_s, end_s, drafts / f"{number}.mp4")
            return _unless_damaged(lambda: join_clips(parts, target)) if parts else None

    def _cut_own(self, detected: DetectedEvent, target: Path) -> Clip:
        return self._cutter.cut(detected.start_s - CLIP_PADDING_S, detected.end_s + CLIP_PADDING_S, target)

    def _cut_neighbour(
        self, neighbour: NeighbourVideo, start_s: float, end_s: float, target: Path
    ) -> list[ClipPart]:
        def cut() -> Clip:
            with ClipCutter(neighbour.path, self._layout.privacy) as cutter:
                return cutter.cut(start_s - neighbour.start_s, end_s - neighbour.start_s, target)

        clip = _unless_damaged(cut) if end_s > neighbour.start_s else None
        if clip is None:
            return []
        return [ClipPart(target, neighbour.start_s + clip.start_s, neighbour.start_s + clip.end_s)]


def _unless_damaged(write: Callable[[], Clip]) -> Clip | None:
    """Writes a clip, or returns None if the footage is damaged. A full disk raises and stops the import."""
    try:
        return write()
    except VideoError as error:
        if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise StoreError(str(error)) from error
        log.warning("A clip could not be cut: %s", error)
        return None
