"""Imports the videos that turn up in watched folders. It only ever reads them."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from sqlmodel import Session, col, delete, select

from agent.errors import BadInput
from agent.imports.hints import Hints, find_hints
from agent.imports.importer import Importer, ImportRequest
from agent.limits import storable
from agent.results import Progress
from agent.site import Site
from agent.store.cameras import ensure_current_camera, find_camera
from agent.store.tables import FolderFileRow, JobKind
from camera.live.config import CameraConfig
from camera.video import VideoError, find_videos

log = logging.getLogger(__name__)

RETRY_AFTER_S = 300.0


class _Stopped(Exception):
    """Gatepost is stopping, in the middle of an import."""


@dataclass(frozen=True, slots=True)
class _Version:
    """What can be told of a file's content without reading it."""

    content: str
    access: str
    """Also changes when the file is made readable, which may mend one that was refused."""

    @classmethod
    def of(cls, path: Path) -> "_Version | None":
        try:
            found = path.stat()
        except OSError as error:
            log.debug("Passing over %s: %s", path, error.strerror)
            return None
        content = f"{found.st_size}:{found.st_mtime_ns}"
        return cls(content, f"{content}:{found.st_mode}:{found.st_uid}:{found.st_gid}")


class FolderWatch:
    def __init__(self, site: Site, importer: Importer, stop: threading.Event, settle_s: float) -> None:
        self.faults: dict[str, str] = {}
        self._site = site
        self._importer = importer
        self._stop = stop
        self._settle_s = settle_s
        self._unchanged_since: dict[str, dict[tuple[Path, _Version], float]] = {}
        self._retry_at: dict[tuple[str, Path], float] = {}

    def poll(self) -> None:
        for config in self._site.configs().values():
            if config.is_folder:
                try:
                    self._poll(config)
                except _Stopped:
                    return

    def _poll(self, config: CameraConfig) -> None:
        try:
            found = find_videos(config.folder)
        except VideoError as error:
            self._complain(config, str(error))
            return
        now_s = time.monotonic()
        self._retry_at = {entry: at_s for entry, at_s in self._retry_at.items() if at_s > now_s}
        if not any(key == config.key for key, _ in self._retry_at):
            self.faults.pop(config.key, None)
        earlier = self._unchanged_since.get(config.key, {})
        waiting = {entry: earlier.get(entry, now_s) for entry in self._unknown(config, found)}
        self._unchanged_since[config.key] = waiting
        due = {
            path: version
            for (path, version), since_s in waiting.items()
            if now_s - since_s > self._settle_s and (config.key, path) not in self._retry_at
        }
        hints = find_hints(list(due), found, on_disk=True) if due else {}
        for path, version in due.items():
            # The imports before this one may have taken minutes.
            if self._site.config(config.name) is None:
                return
            if _Version.of(path) == version:
                self._import(config, path, version, hints[path])

    def _unknown(self, config: CameraConfig, found: list[Path]) -> list[tuple[Path, _Version]]:
        with self._site.database.read() as session:
            camera = find_camera(session, config.name)
            columns = select(FolderFileRow.path, FolderFileRow.version, FolderFileRow.fault)
            rows = session.exec(columns.where(FolderFileRow.camera_id == camera.id)).all() if camera else []
        present = {
            os.fsencode(path): path for path in found if not path.is_relative_to(self._site.media.data)
        }
        # Good files stay known, for an empty folder may only be a disk that is not mounted.
        if camera and (gone := [name for name, _, fault in rows if fault and name not in present]):
            with self._site.database.write() as session:
                for name in gone:
                    self._forget(session, camera.id, name)
        known = {name: version for name, version, _ in rows}
        return [
            (path, version)
            for name, path in present.items()
            if (version := _Version.of(path)) and known.get(name) not in (version.content, version.access)
        ]

    def _import(self, config: CameraConfig, path: Path, version: _Version, hints: Hints) -> None:
        fault = None
        try:
            self._check_stop()
            request = ImportRequest(
                path, config.name, None, tuple(JobKind), self._check_stop, is_watched=True, hints=hints
            )
            self._importer.take_in(request)
        except BadInput as error:
            fault = str(error)
            log.warning("Camera %s: %s", config.name, fault)
        except _Stopped:
            raise
        except Exception as error:
            # A missing model or a full disk is not the file's fault, so it gets another try.
            log.debug("Importing %s failed", path, exc_info=True)
            self._retry_at[config.key, path] = time.monotonic() + RETRY_AFTER_S
            self._complain(config, " ".join(f"importing is held up: {error}".split()))
            return
        with self._site.database.write() as session:
            camera_id, name = (
                ensure_current_camera(session, self._site.roster, config.name).id,
                os.fsencode(path),
            )
            self._forget(session, camera_id, name)
            known_as = version.access if fault else version.content
            session.add(FolderFileRow(camera_id=camera_id, path=name, version=known_as, fault=fault))

    @staticmethod
    def _forget(session: Session, camera_id: int, name: bytes) -> None:
        ours = (col(FolderFileRow.camera_id) == camera_id) & (col(FolderFileRow.path) == name)
        session.exec(delete(FolderFileRow).where(ours))

    def _check_stop(self, _: Progress | None = None) -> None:
        if self._stop.is_set():
            raise _Stopped

    def _complain(self, config: CameraConfig, fault: str) -> None:
        if self.faults.get(config.key) != storable(fault):
            log.warning("Camera %s: %s", config.name, fault)
        self.faults[config.key] = storable(fault)
