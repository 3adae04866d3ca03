"""Imports the videos that are uploaded to the dashboard. They wait on disk, so a restart loses none."""

import logging
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from pydantic import Field

from agent.context import AppContext
from agent.db.tables import JobKind
from agent.errors import BadInput, NotFound, StoreError
from agent.ingest.importer import Importer, ImportRequest, ImportStopped
from agent.ingest.path_hints import find_hints
from agent.periodic import WorkerLoop
from agent.retention.policy import RetentionLimits
from agent.schemas import Progress, Result, Timestamp
from agent.validation import sanitize_text, validate_camera_name, validate_time
from camera.config import RenameHistory
from camera.video.path_times import DateOrder
from common.files import fsync_path, write_private
from common.text import GB, format_size

log = logging.getLogger(__name__)

MAX_UPLOAD_BYTES = 16 * GB
TOO_LARGE = f"an uploaded video may have at most {format_size(MAX_UPLOAD_BYTES)}"
MAX_WAITING = MAX_FINISHED = 50
RETRY_S = 60.0
MAX_PATH_CHARS = 500
MAX_SIBLINGS = 20
METADATA_NAME = ".upload.json"
"""It is written last, so a folder without it holds an incomplete upload."""


class Upload(Result):
    """An uploaded video, and the progress of its import."""

    id: str
    name: str
    camera: str | None
    start: Timestamp | None = None
    path: str | None = None
    """Its path as it was sent. It is used only to guess the camera and the time."""
    date_order: DateOrder | None = None
    siblings: list[str] = Field(default_factory=list)
    """The paths of some of the files that were sent with it."""
    num_renames: int = 0
    """The number of camera renames before it was sent. Later renames apply to `camera`."""
    state: Literal["waiting", "watching", "done", "failed"] = "waiting"
    fraction: float = 0
    event_ids: list[int] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    """Why it failed or is delayed, or what was wrong with the file."""


class UploadService:
    """Receives uploads, and imports them one at a time in a thread."""

    def __init__(self, ctx: AppContext, importer: Importer) -> None:
        self._ctx, self._importer = ctx, importer
        self._folder = ctx.media.data / "uploads"
        self._uploads: dict[str, Upload] = {}
        self._arriving: dict[Path, int] = {}
        """The full size of each upload that is still being received."""
        self._space_lock = threading.Lock()
        self._get_limits: Callable[[], RetentionLimits] = RetentionLimits
        self._stop, self._state_lock = threading.Event(), threading.Lock()
        self._worker = WorkerLoop("importing uploads", self._import_waiting, RETRY_S, abandon_on_stop=True)

    def all(self) -> list[Upload]:
        """Lists the uploads, newest first. Finished ones are forgotten at a restart."""
        return sorted(self._uploads.values(), key=lambda upload: upload.id, reverse=True)

    def new(
        self,
        name: str,
        camera: str | None,
        start: datetime | None,
        date_order: DateOrder | None = None,
        siblings: Sequence[str] = (),
    ) -> Upload:
        """Validates and describes an upload. Nothing is stored until it has been received."""
        if len(siblings) > MAX_SIBLINGS:
            raise BadInput(f"an upload may name at most {MAX_SIBLINGS} other files")
        return Upload(
            id=f"{time.time_ns()}-{uuid.uuid4().hex[:8]}",
            name=re.sub(r"[^\w .+()-]", "_", name).encode()[-200:].decode(errors="ignore").strip(". ")
            or "video",
            camera=None if camera is None else validate_camera_name(camera),
            start=start and validate_time(start, self._ctx.zone).astimezone(self._ctx.zone),
            path=sanitize_text(name[-MAX_PATH_CHARS:]),
            date_order=date_order,
            siblings=[sanitize_text(sibling[-MAX_PATH_CHARS:]) for sibling in siblings],
            num_renames=len(self._ctx.registry.history().renames),
        )

    @contextmanager
    def receiving(
        self, upload: Upload, size_bytes: int, modified: datetime | None = None
    ) -> Iterator[BinaryIO]:
        """Checks that there is room, and yields the file to write.

        If the block fails, the file is deleted.
        """
        modified = modified and validate_time(modified, self._ctx.zone)
        with self._reserving_space(upload, size_bytes):
            with self._writing(upload, modified) as file:
                yield file
            self._uploads[upload.id] = upload
        self._worker.wake()

    def cancel(self, upload_id: str) -> None:
        """Cancels a waiting upload. One that keeps being delayed would otherwise be retried for ever."""
        with self._state_lock:
            if (upload := self._uploads.get(upload_id)) is None:
                raise NotFound("there is no such upload")
            if upload.state != "waiting":
                raise BadInput(f"{upload.name} is no longer waiting")
            del self._uploads[upload_id]
        shutil.rmtree(self._path(upload).parent)

    @contextmanager
    def importing(self, get_limits: Callable[[], RetentionLimits] = RetentionLimits) -> Iterator[None]:
        """Imports waiting uploads in a thread, also those from before a restart, until the block ends."""
        self._get_limits = get_limits
        for folder in self._folder.glob("[0-9]*-*/"):
            try:
                self._uploads[folder.name] = Upload.model_validate_json((folder / METADATA_NAME).read_bytes())
            except FileNotFoundError:
                shutil.rmtree(folder, ignore_errors=True)
            except (OSError, ValueError) as error:
                log.warning("Leaving the upload in %s, which cannot be read: %s", folder, error)
        self._stop.clear()
        with self._worker.running(self._stop):
            yield

    @contextmanager
    def _reserving_space(self, upload: Upload, size_bytes: int) -> Iterator[None]:
        if size_bytes > MAX_UPLOAD_BYTES:
            raise BadInput(TOO_LARGE)
        with self._space_lock:
            if len(self._arriving) + sum(each.state == "waiting" for each in self.all()) >= MAX_WAITING:
                raise BadInput(f"{MAX_WAITING} videos are waiting already")
            reserved_bytes = sum(size - _size_so_far(path) for path, size in self._arriving.items())
            free_bytes = shutil.disk_usage(self._ctx.media.data).free - reserved_bytes
            if free_bytes - size_bytes < self._get_limits().min_free_bytes:
                others = " and the other uploads" if self._arriving else ""
                raise BadInput(f"there is no room for that video on the disk, beside the recordings{others}")
            self._arriving[self._path(upload)] = size_bytes
        try:
            yield
        finally:
            with self._space_lock:
                del self._arriving[self._path(upload)]

    @contextmanager
    def _writing(self, upload: Upload, modified: datetime | None) -> Iterator[BinaryIO]:
        path = self._path(upload)
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir()
            with path.open("wb") as file:
                yield file
            if modified:
                os.utime(path, (time.time(), modified.timestamp()))
            fsync_path(path)
            write_private(path.with_name(METADATA_NAME), upload.model_dump_json().encode())
        except BaseException as error:
            shutil.rmtree(path.parent, ignore_errors=True)
            if isinstance(error, OSError):
                raise StoreError(f"cannot write to {self._folder}: {error.strerror}") from error
            raise

    def _import_waiting(self) -> None:
        for upload in reversed(self.all()):
            with self._state_lock:
                if upload.state != "waiting" or upload.id not in self._uploads or self._stop.is_set():
                    continue
                self._uploads[upload.id] = upload.model_copy(update={"state": "watching"})
            self._import(upload)
        for old in [each for each in self.all() if each.state in ("done", "failed")][MAX_FINISHED:]:
            del self._uploads[old.id]

    def _import(self, upload: Upload) -> None:
        path = self._path(upload)

        def update(**changes: object) -> None:
            self._uploads[upload.id] = upload.model_copy(update=changes)

        def on_progress(progress: Progress) -> None:
            if self._stop.is_set():
                raise ImportStopped
            update(state="watching", notes=[], fraction=min(progress.done / (progress.total or 1e9), 1))

        original = PurePosixPath("/", upload.path or upload.name)
        others = [*upload.siblings, *(each.path or each.name for each in self.all())]
        try:
            beside = (PurePosixPath("/", other) for other in others)
            hints = find_hints([original], beside, date_order=upload.date_order)[original]
            since_sent = RenameHistory(self._ctx.registry.history().renames[upload.num_renames :])
            camera = upload.camera and since_sent.current_name(upload.camera, -math.inf)
            imported = self._importer.store(
                ImportRequest(path, camera, upload.start, tuple(JobKind), on_progress, False, hints, original)
            )
            result = self._importer.result(imported, path)
        except ImportStopped:
            update()
            return
        except BadInput as error:
            update(state="failed", notes=[str(error).replace(str(path), upload.name)])
        except Exception as error:  # A missing model or a full disk is not the file's fault.
            log.warning("Importing %s failed, and will be tried again: %s", upload.name, error)
            log.debug("Traceback of that failure", exc_info=True)
            update(notes=[f"It will be tried again: {error}"])
            return
        else:
            ids, recorded = [event.id for event in result.events], result.recording
            notes = [*recorded.warnings, *filter(None, [recorded.start_note])]
            update(state="done", fraction=1, camera=recorded.camera, event_ids=ids, notes=notes)
        shutil.rmtree(path.parent)

    def _path(self, upload: Upload) -> Path:
        return self._folder / upload.id / upload.name


def _size_so_far(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # It is about to be made, or has just failed.
        return 0
