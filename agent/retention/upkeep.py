"""One round of looking after the disk: index what is new, and remove what the policy chooses."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import islice

from sqlmodel import Session, col, func, select

from agent.footage.cache import ClipCache
from agent.footage.index import Indexer, drop_segment
from agent.footage.reindex import complete_events, restore_newer_events
from agent.retention.holdings import Holds, read_holdings, spent_segments
from agent.retention.policy import GB, Item, Retention, choose
from agent.site import Site
from agent.spans import Span
from agent.store.cameras import camera_names
from agent.store.health import add_span
from agent.store.keeping import delete_discards, delete_file, remove_event
from agent.store.media import Media
from agent.store.notes import RETENTION_FAULT, read_note, write_note
from agent.store.pairing import Pairing, require_media
from agent.store.sketches import tidy_sketches
from agent.store.tables import EPOCH, DiscardRow, EventRow, RecordingRow, SegmentRow, SpanState
from agent.store.turns import forget_old_turns
from camera.names import camera_key
from camera.recording.segments import is_being_written, recordings_folder

log = logging.getLogger(__name__)

ITEMS_AT_ONCE = 100
"""Bounds how long a new event can be kept waiting for the database."""
SPENT_LOOKBACK = timedelta(hours=1)
EXPIRED_SEAM = timedelta(days=1)

Chooser = Callable[[Session, Holds, int], Iterator[Item]]


def used_bytes(session: Session) -> int:
    return sum(
        int(session.exec(select(func.sum(table.size_bytes))).one() or 0) for table in (SegmentRow, EventRow)
    )


def free_bytes(media: Media) -> int | None:
    folders = (recordings_folder(media.data), media.root, media.data)
    return next((shutil.disk_usage(folder).free for folder in folders if folder.is_dir()), None)


class Upkeep:
    def __init__(self, site: Site, retention: Retention) -> None:
        self._site = site
        self._retention = retention
        self._indexer = Indexer(site)
        self._cache = ClipCache(site.media)
        self._is_first = True
        self._one_at_a_time = threading.Lock()
        self._undeletable: dict[int, str] = {}

    def run(self) -> None:
        with self._one_at_a_time:
            self._run()

    def _run(self) -> None:
        """Space is freed first, because a full disk may not let the index be written."""
        with self._site.database.read() as session:
            pairing = require_media(session, self._site.media)
        self._cache.trim()
        if self._is_first and pairing is Pairing.SOUND:
            restore_newer_events(self._site)
        self._undeletable.clear()
        self._remove(self._chosen, self._excess_bytes())
        self._indexer.catch_up(pairing)
        self._remove(self._spent, 0)
        self._note_fault(self._remove(self._chosen, self._excess_bytes()))
        with self._site.database.write() as session:
            tidy_sketches(session)
            forget_old_turns(session, self._site.clock())
        if self._is_first:
            complete_events(self._site, col(EventRow.size_bytes) == 0)
            self._is_first = False

    def _excess_bytes(self) -> int:
        with self._site.database.read() as session:
            used = 0 if self._retention.max_bytes is None else used_bytes(session)
        free = free_bytes(self._site.media)
        return self._retention.excess_bytes(used, self._retention.min_free_bytes if free is None else free)

    def _chosen(self, session: Session, holds: Holds, excess_bytes: int) -> Iterator[Item]:
        holdings = read_holdings(session, holds, self._undeletable)
        return choose(holdings, self._retention, self._site.clock(), excess_bytes)

    def _spent(self, session: Session, holds: Holds, _: int) -> Iterator[Item]:
        keys = self._site.events_only_keys()
        ids = {camera_id for camera_id, name in camera_names(session).items() if camera_key(name) in keys}
        since = EPOCH if self._is_first else self._site.clock() - SPENT_LOOKBACK
        return (
            item for item in spent_segments(session, holds, ids, since) if item.id not in self._undeletable
        )

    def _remove(self, chooser: Chooser, excess_bytes: int) -> int:
        """Returns the excess that is left. One transaction chooses and removes, as `protect` may race."""
        while True:
            with self._site.database.write() as session:
                require_media(session, self._site.media)
                items = list(islice(chooser(session, Holds.read(session), excess_bytes), ITEMS_AT_ONCE))
                for item in items:
                    if item.is_event:
                        _expire(session, session.get_one(EventRow, item.id))
                    if item.is_event or self._delete_segment(session, session.get_one(SegmentRow, item.id)):
                        excess_bytes -= item.size_bytes
                has_discards = session.exec(select(DiscardRow.id).limit(1)).first() is not None
            if has_discards:
                with self._site.database.write() as session:
                    delete_discards(session, self._site.media)
            if not items:
                return excess_bytes

    def _delete_segment(self, session: Session, segment: SegmentRow) -> bool:
        """The file goes before its row: on a full disk, nothing can be committed until there is room."""
        path = self._site.media.path(segment.file)
        try:
            if is_being_written(path):
                self._undeletable[segment.id] = f"{path} is in use"
                return False
            delete_file(path, num_folders=1)
        except OSError as error:
            self._undeletable[segment.id] = f"cannot delete {path}: {error.strerror}"
            return False
        drop_segment(session, segment)
        return True

    def _note_fault(self, excess_bytes: int) -> None:
        fault = next(iter(self._undeletable.values()), None)
        if fault is None and excess_bytes > 0:
            fault = (
                f"storage is over its limit (size cap {_gb(self._retention.max_bytes)}, free space "
                f"{_gb(self._retention.min_free_bytes)}) and nothing more can be freed: what is left is "
                "protected, new or not Gatepost's. Make room on the disk, or change the limits"
            )
        with self._site.database.write() as session:
            if fault != read_note(session, RETENTION_FAULT):
                write_note(session, RETENTION_FAULT, fault)
                if fault:
                    log.warning("%s", fault)


def _expire(session: Session, event: EventRow) -> None:
    """Leaves a gap behind, or an answer would say that nothing had happened then."""
    add_span(session, event.camera_id, SpanState.EXPIRED, Span(event.start_at, event.end_at), EXPIRED_SEAM)
    if event.recording_id is not None:
        recording = session.get_one(RecordingRow, event.recording_id)
        recording.analysed_until, recording.finished_at = recording.start_at, None
    remove_event(session, event)


def _gb(num_bytes: int | None) -> str:
    return "none" if num_bytes is None else f"{num_bytes / GB:g} GB"
