"""Writes what the intake holds to the store: events at once, and all cameras' health once a heartbeat."""

import logging
import math
import time
from collections.abc import Mapping
from datetime import datetime

from sqlalchemy.exc import DataError, IntegrityError
from sqlmodel import Session

from agent.clock import from_unix
from agent.errors import StoreError
from agent.live.events import close_abandoned, store_update
from agent.live.intake import Intake, Update
from agent.live.timeline import Timeline
from agent.site import Site
from agent.spans import Span
from agent.store.cameras import camera_names, ensure_current_camera
from agent.store.health import add_span, live_cameras
from agent.store.tables import LiveCameraRow, SpanState
from camera.live.config import CameraConfig
from camera.names import camera_key

log = logging.getLogger(__name__)


class Scribe:
    """`folder_faults` is kept by the watcher of folders: by camera key, why one cannot be imported from."""

    def __init__(
        self, site: Site, intake: Intake, folder_faults: Mapping[str, str], heartbeat_s: float
    ) -> None:
        self._site = site
        self._intake = intake
        self._folder_faults = folder_faults
        self._heartbeat_s = heartbeat_s
        self._beat_s = -math.inf
        self._configs: dict[str, CameraConfig] | None = None
        self.roster_fault: str | None = None
        self._names: dict[str, str] = {}
        self._has_stored_names = self._has_had_cameras = False

    def cameras(self) -> list[CameraConfig]:
        """As they were when the roster could last be read."""
        return list((self._configs or {}).values())

    def write(self, *, is_last: bool = False) -> None:
        updates, timelines = self._intake.unstored()
        self._follow_roster()
        # Events go first: time must not read as watched while what was seen in it is still missing.
        for update in updates:
            self._store(update)
        if is_last or time.monotonic() - self._beat_s >= self._heartbeat_s:
            with self._site.database.write() as session:
                self._follow_roster()  # A rename may have been stored while this waited.
                close_abandoned(self._site, session, () if is_last else self._intake.open_folders())
                self._store_health(session, timelines, is_last)
            self._intake.release_timelines(timelines, set(self._configs or timelines))
            self._beat_s = time.monotonic()

    def _follow_roster(self) -> None:
        try:
            self._configs, self.roster_fault = self._site.configs(), None
        except StoreError as error:
            if str(error) != self.roster_fault:
                log.warning("Going on with the cameras as they were: %s", error)
            self.roster_fault = str(error)
        else:
            self._has_had_cameras |= bool(self._configs)
            # Removing the last camera leaves the file, so the owner may not know of this.
            if self._has_had_cameras and not self._configs and not self._site.roster.path.exists():
                self.roster_fault = f"no camera is recorded, because {self._site.roster.path} is gone"
        if not self._has_stored_names:
            with self._site.database.read() as session:
                self._names = {camera_key(name): name for name in camera_names(session).values()}
            self._has_stored_names = True
        self._names |= {key: config.name for key, config in (self._configs or {}).items()}

    def _store(self, update: Update) -> None:
        key = update.report.camera
        try:
            store_update(self._site, self._names.get(key, key), update)
        except Exception as error:
            is_refused = isinstance(error.__cause__, IntegrityError | DataError)
            if isinstance(error, StoreError | OSError) and not is_refused:
                raise
            # The report itself is at fault, and must not hold up those behind it for ever.
            log.exception("An event on %s cannot be stored", key)
            self._intake.release(update, is_lost=True)
        else:
            self._intake.release(update)

    def _store_health(self, session: Session, timelines: Mapping[str, Timeline], is_last: bool) -> None:
        rows, configs = live_cameras(session), self._configs or {}
        for key in sorted({*configs, *timelines} & set(self._names)):
            camera_id = ensure_current_camera(session, self._site.roster, self._names[key]).id
            timeline = timelines.get(key, Timeline())
            for state, span in timeline.unstored:
                add_span(session, camera_id, state, span)
            if config := configs.get(key):
                row = rows.pop(camera_id, None)
                row = row or LiveCameraRow(camera_id=camera_id, heard_at=self._now(timeline))
                self._describe(session, row, config, timeline)
                if is_last:
                    row.state, row.is_recording = "down", False
                session.add(row)
        if self._configs is not None:
            for row in rows.values():
                row.state, row.is_recording, row.removed_at = "down", False, row.heard_at

    def _now(self, timeline: Timeline) -> datetime:
        return self._site.clock() if timeline.first_link_s is None else from_unix(timeline.first_link_s)

    def _describe(
        self, session: Session, row: LiveCameraRow, config: CameraConfig, timeline: Timeline
    ) -> None:
        if timeline.first_link_s is not None or config.is_folder:
            resumed_at = self._now(timeline)
            if row.heard_at < resumed_at and not row.removed_at and not config.is_folder:
                add_span(session, row.camera_id, SpanState.DOWN, Span(row.heard_at, resumed_at))
            row.removed_at = None
        row.privacy = [area.model_dump(mode="json") for area in config.layout.privacy]
        if config.is_folder:
            fault = self._folder_faults.get(config.key)
            row.state, row.faults = ("offline", [fault]) if fault else ("watching", [])
            row.heard_at = self._site.clock()
            return
        row.state, link, sight = timeline.state, timeline.link, timeline.current_sight
        row.is_recording, row.faults = timeline.is_recording, timeline.faults
        row.decoding = sight.decoding if sight else None
        if link:
            row.heard_at = from_unix(link.at_s)
            row.seen_at = from_unix(link.received_until_s) if link.received_until_s else row.seen_at
