"""The file beside an event's pictures from which its rows can be made again."""

import logging
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel
from sqlmodel import Session

from agent.store.activities import Contents, load_contents
from agent.store.media import Media
from agent.store.tables import CameraRow, EventRow, RecordingRow
from common.files import write_private

log = logging.getLogger(__name__)

SIDECAR_NAME = "event.json"
CLIP_NAME = "clip.mp4"


class Sidecar(BaseModel):
    version: Literal[1] = 1
    camera: str
    protected: bool
    start: AwareDatetime
    end: AwareDatetime
    description: str
    described_by: str
    clip_start: AwareDatetime | None
    clip_end: AwareDatetime | None
    clip_masks: str | None
    recording: dict[str, Any] | None
    """The row of the file that it was imported from."""
    contents: Contents


def write_sidecar(session: Session, media: Media, event: EventRow) -> None:
    """Called inside the transaction that changes the event, so that two writers cannot cross.

    The rows matter more, so a failure is only a warning. `reindex` makes up for it.
    """
    if event.folder is None:
        return
    recording = None if event.recording_id is None else session.get_one(RecordingRow, event.recording_id)
    sidecar = Sidecar(
        camera=session.get_one(CameraRow, event.camera_id).name,
        protected=event.is_protected,
        start=event.start_at,
        end=event.end_at,
        description=event.description,
        described_by=event.described_by,
        clip_start=event.clip_start_at,
        clip_end=event.clip_end_at,
        clip_masks=event.clip_masks,
        recording=recording.model_dump(exclude={"id", "camera_id"}) if recording else None,
        contents=load_contents(session, event),
    )
    path, text = media.path(event.folder) / SIDECAR_NAME, sidecar.model_dump_json()
    try:
        if not path.is_file() or path.read_bytes() != text.encode():
            write_private(path, text.encode())
    except OSError as error:
        log.warning("Event %d would not survive losing the database: %s: %s", event.id, path, error.strerror)
