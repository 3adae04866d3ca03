"""Writes an export: one MP4, and beside it a record of its SHA-256 and times."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent.errors import BadInput
from agent.footage.cutting import Cut
from agent.limits import storable
from agent.results import Export, Window
from agent.site import Site
from camera.layout import Area
from common.files import atomic_write, fsync_path

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Subject:
    camera: str
    event_id: int | None
    privacy: tuple[Area, ...]


def write_export(
    site: Site, subject: Subject, make: Callable[[Path], Cut], target: Path, overwrite: bool
) -> Export:
    target = target.absolute()
    try:
        _check_target(site, target, overwrite)
        with (
            atomic_write(target, linked_from=site.media.data) as video,
            atomic_write(_record_of(target), linked_from=site.media.data) as record,
        ):
            export = _describe(site, subject, make(video), video, target)
            record.write_text(export.model_dump_json(indent=2) + "\n", encoding="utf-8")
            fsync_path(video)  # Now, so that the check and both renames follow each other at once.
            _check_target(site, target, overwrite)  # Again, for that may have taken minutes.
    except OSError as error:
        raise BadInput(storable(f"cannot write {target}: {error.strerror}")) from error
    return export


def _record_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.json")


def _check_target(site: Site, target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise BadInput(storable(f"{target} is a folder; name the file to write"))
    if target.suffix.lower() != ".mp4":
        raise BadInput(storable(f"{target}: the name of an export must end in .mp4"))
    if not target.parent.is_dir():
        raise BadInput(storable(f"cannot write {target}: there is no folder {target.parent}"))
    if target.parent.resolve().is_relative_to(site.media.root.resolve()):
        raise BadInput(storable(f"cannot write {target}: that folder is Gatepost's own"))
    for path in (target, _record_of(target)):
        if not overwrite and (path.exists() or path.is_symlink()):
            raise BadInput(storable(f"{path} exists; choose another name, or add --overwrite"))


def _describe(site: Site, subject: Subject, cut: Cut, video: Path, target: Path) -> Export:
    with video.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    zone = site.zone
    return Export(
        file=storable(str(target)),
        record_file=storable(str(_record_of(target))),
        sha256=sha256,
        camera=subject.camera,
        start=cut.span.start.astimezone(zone),
        end=cut.span.end.astimezone(zone),
        gaps=[Window(start=gap.start.astimezone(zone), end=gap.end.astimezone(zone)) for gap in cut.gaps],
        event_id=subject.event_id,
        privacy_masks=[area.name for area in subject.privacy],
    )
