"""Removes the segments and events that the policy chose, and logs them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice

from sqlmodel import Session, col, select

from agent.footage.index import drop_segment
from agent.retention import usage
from agent.retention.holdings import Item
from agent.retention.messages import RemovalLog
from agent.retention.policy import Reason
from agent.site import Site
from agent.spans import Span
from agent.store.health import add_span
from agent.store.keeping import delete_discards, delete_file, remove_event
from agent.store.pairing import require_media
from agent.store.recordings import reopen_others
from agent.store.tables import DiscardRow, EventRow, RecordingRow, SegmentRow, SpanState
from camera.recording.segments import is_being_written

ITEMS_AT_ONCE = 100
"""Bounds how long a new event can be kept waiting for the database."""
EXPIRED_SEAM = timedelta(days=1)


class Remover:
    def __init__(self, site: Site, log: RemovalLog) -> None:
        self._site, self._log = site, log
        self.deleted_bytes = 0
        """A running total."""
        self.freed_bytes = 0
        """A running total of how far free space rose, measured just around each deletion of files."""
        self.refusals: dict[Item, str] = {}
        """The segments that could not be deleted in this round, each with its path and the cause."""
        self._rows_to_drop: dict[int, Item] = {}

    @property
    def passed_over(self) -> dict[int, Item]:
        """The segments, by id, that have a row and are not to be chosen again."""
        return self._rows_to_drop | {item.id: item for item in self.refusals}

    def remove(self, reason: Reason, choose: Callable[[Session], Iterator[Item]], size_bytes: float) -> None:
        """Remove `size_bytes` of what `choose` lists. One transaction does both, as `protect` may race."""
        items = None
        while size_bytes > 0 and items != []:
            with self._site.database.write() as session:
                require_media(session, self._site.media)
                items = list(_up_to(islice(choose(session), ITEMS_AT_ONCE), size_bytes))
                self.delete_files(reason, items)
                _drop_segments(session, self._rows_to_drop)
                events = [item for item in items if item.file is None]
                for item in events:
                    _expire(session, session.get_one(EventRow, item.id))
            self._rows_to_drop.clear()
            self._count(reason, events)
            self._delete_discards()
            size_bytes -= sum(item.size_bytes for item in items if item not in self.refusals)

    def delete_files(self, reason: Reason, items: Iterable[Item], size_bytes: float = float("inf")) -> None:
        """Delete segments' files. They go before their rows, as a full disk lets nothing be committed."""
        deleted = []
        for item in _up_to(items, size_bytes):
            if item.file is None:
                continue
            path = self._site.media.path(item.file)
            try:
                if is_being_written(path):
                    self.refusals[item] = f"{path}: another program has locked it"
                    continue
                was_there = path.exists()
                with self._measuring():
                    delete_file(path, num_folders=1)
            except OSError as error:
                self.refusals[item] = f"{path}: {error.strerror}"
                continue
            self._rows_to_drop[item.id] = item
            if was_there:
                deleted.append(item)
        self._count(reason, deleted)

    def finish_earlier(self) -> None:
        """Finish the removals that an earlier round could not commit."""
        while ids := list(islice(self._rows_to_drop, ITEMS_AT_ONCE)):
            with self._site.database.write() as session:
                _drop_segments(session, ids)
            for segment_id in ids:
                del self._rows_to_drop[segment_id]
        self._delete_discards()

    def _count(self, reason: Reason, items: list[Item]) -> None:
        self.deleted_bytes += sum(item.size_bytes for item in items)
        self._log.add(reason, items, self._site.clock())

    def _delete_discards(self) -> None:
        with self._site.database.read() as session:
            if session.exec(select(DiscardRow.id).limit(1)).first() is None:
                return
        with self._site.database.write() as session, self._measuring():
            delete_discards(session, self._site.media)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        before = usage.free_bytes(self._site.media) or 0
        yield
        self.freed_bytes += (usage.free_bytes(self._site.media) or 0) - before


def _up_to(items: Iterable[Item], size_bytes: float) -> Iterator[Item]:
    for item in items:
        yield item
        size_bytes -= item.size_bytes
        if size_bytes <= 0:
            return


def _drop_segments(session: Session, ids: Iterable[int]) -> None:
    for row in session.exec(select(SegmentRow).where(col(SegmentRow.id).in_(list(ids)))).all():
        drop_segment(session, row)


def _expire(session: Session, event: EventRow) -> None:
    """Remove an event and leave a gap, or an answer would say that nothing had happened then."""
    add_span(session, event.camera_id, SpanState.EXPIRED, Span(event.start_at, event.end_at), EXPIRED_SEAM)
    if event.recording_id is not None:
        reopen_others(session, event)
        recording = session.get_one(RecordingRow, event.recording_id)
        recording.analysed_until, recording.finished_at = recording.start_at, None
    remove_event(session, event)
