"""The part of the facade that needs no model and starts no thread: what is stored, and its footage."""

from datetime import datetime, tzinfo
from pathlib import Path
from typing import Self

from sqlmodel import col

from agent import status
from agent.browsing.browser import Browser
from agent.clock import Clock
from agent.footage.library import Library
from agent.footage.parcels import Parcels
from agent.footage.reindex import reindex
from agent.jobs import queue
from agent.limits import (
    checked_limit,
    checked_moment,
    checked_span,
)
from agent.results import (
    Backlog,
    CameraStatus,
    Event,
    Export,
    Gap,
    NamedThing,
    Reindexed,
    Storage,
)
from agent.retention.policy import Retention
from agent.retention.report import StorageReport, WaitingDeletion, approve_deletion, storage_report
from agent.search import named_things
from agent.site import Site
from agent.store.cameras import camera_names, find_camera
from agent.store.database import Database
from agent.store.events import event_row, newest_events, older_than
from agent.store.media import Media
from agent.store.sidecars import write_sidecar
from agent.store.tables import EventRow
from camera.live.roster import Roster


class Archive:
    """Safe to share between threads. Results are in `zone`, and so is any time given without an offset.

    With `write=True` it takes the data folder's lock (or raises `FolderBusy`), makes the folder and
    migrates the store. Without, it needs no lock, and a fresh folder reads as empty.
    """

    def __init__(
        self, data: Path, zone: tzinfo, clock: Clock, *, write: bool, database_url: str | None
    ) -> None:
        self._zone, self._clock = zone, clock
        self._database = Database(data, write=write, url=database_url)
        self._site = Site(self._database, Media(data), Roster(data), zone, clock)
        self._library = Library(self._site)
        self.browser = Browser(self._site)
        self.parcels = Parcels(self._site, self._library)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store and lets go of the lock."""
        self._database.close()

    def cameras(self) -> list[str]:
        with self._database.read() as session:
            return list(camera_names(session).values())

    def events(
        self, *, camera: str | None = None, limit: int | None = None, before: int | None = None
    ) -> list[Event]:
        """Newest first. `before` is the id of the last event of the previous page."""
        limit = None if limit is None else checked_limit(limit)
        with self._database.read() as session:
            conditions = [] if before is None else [older_than(event_row(session, before))]
            if camera is not None:
                if (found := find_camera(session, camera)) is None:
                    return []
                conditions.append(col(EventRow.camera_id) == found.id)
            return newest_events(session, self._zone, *conditions, limit=limit)

    def event(self, event_id: int) -> Event:
        """Raises `NotFound`, as do `snapshot_path` and `clip_path`."""
        with self._database.read() as session:
            return newest_events(session, self._zone, col(EventRow.id) == event_row(session, event_id).id)[0]

    def snapshot_path(self, event_id: int) -> Path:
        return self._library.snapshot_path(event_id)

    def clip_path(self, event_id: int) -> Path:
        """A live event's clip is made on demand. It begins at the event's `clip.start`."""
        return self._library.clip_path(event_id)

    def span_path(self, camera: str, start: datetime, end: datetime) -> Path:
        """Up to an hour of a live camera's recording, as a browser plays it. `NotFound` if there is none."""
        return self._library.span_path(camera, checked_span(start, end, self._zone))

    def export(
        self, camera: str, start: datetime, end: datetime, target: Path, *, overwrite: bool = False
    ) -> Export:
        return self._library.export(camera, checked_span(start, end, self._zone), target, overwrite)

    def export_event(self, event_id: int, target: Path, *, overwrite: bool = False) -> Export:
        return self._library.export_event(event_id, target, overwrite)

    def protect(self, event_id: int, on: bool) -> Event:
        """Retention never removes a protected event, or its footage."""
        with self._database.write() as session:
            event = event_row(session, event_id)
            event.is_protected = on
            write_sidecar(session, self._site.media, event)
        return self.event(event_id)

    def reindex(self, *, forget_missing: bool = False) -> Reindexed:
        """Refuses a media folder that looks unmounted, unless told to forget what it held."""
        return reindex(self._site, forget_missing=forget_missing)

    def camera_status(self) -> list[CameraStatus]:
        return status.camera_status(self._site)

    def gaps(
        self, *, camera: str | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> list[Gap]:
        """Oldest first. Of every camera that has been live, unless one is named."""
        start, end = (at and checked_moment(at, self._zone) for at in (start, end))
        return status.list_gaps(self._site, camera, start, end)

    def storage(self) -> Storage:
        return status.storage(self._site)

    def storage_report(self, limits: Retention | None = None) -> StorageReport:
        """How long footage fits, what waits and what was removed. `limits` default to the last applied."""
        return storage_report(self._site, limits)

    def approve_deletion(self, waiting_id: str | None = None) -> WaitingDeletion:
        """Raises `BadInput` if nothing waits, or if what waits no longer has this id."""
        return approve_deletion(self._site, waiting_id)

    def names(self) -> list[NamedThing]:
        with self._database.read() as session:
            return named_things.list_names(session)

    def give_name(self, name: str, event_id: int, track: int | None = None) -> NamedThing:
        """`track` counts from 1, in the order of the event's tracks."""
        return named_things.give_name(self._site, name, event_id, track)

    def forget_name(self, name: str) -> None:
        with self._database.write() as session:
            named_things.forget_name(session, name)

    def backlog(self) -> Backlog:
        with self._database.read() as session:
            return queue.backlog(session)
