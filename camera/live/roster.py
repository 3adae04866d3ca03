"""The cameras that are set up, kept in one file that any process may read or change."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from camera.layout import Area, Layout, Line
from camera.live.config import CameraConfig
from camera.live.errors import RosterError
from camera.live.renames import Rename, RenameHistory
from camera.names import camera_key, fold
from common.files import make_private_folder
from common.json_file import JsonFile

__all__ = ["Roster", "RosterError"]

FILE_NAME = "cameras.json"

log = logging.getLogger(__name__)


class _Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    cameras: tuple[CameraConfig, ...]
    last_masks: dict[str, tuple[Area, ...]] = {}
    """Of removed cameras, by key. Their footage is still there to be masked."""
    renames: tuple[Rename, ...] = ()

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        keys = [camera.key for camera in self.cameras]
        if twice := [camera.name for camera in self.cameras if keys.count(camera.key) > 1]:
            raise ValueError(f"two cameras have the same name, {twice[0]}")
        return self


@dataclass(slots=True)
class _Draft:
    """The file's content while it is being changed. Both mappings are by key."""

    cameras: dict[str, CameraConfig]
    masks: dict[str, tuple[Area, ...]]
    history: RenameHistory


class Roster:
    """Readers need no lock, because the file is only ever replaced whole."""

    def __init__(self, data: Path) -> None:
        self.path = data / FILE_NAME
        self._file = JsonFile(self.path, _Document, RosterError)
        self._parsed: tuple[bytes, _Document] | None = None

    def cameras(self) -> list[CameraConfig]:
        """In the order they were added. Cheap enough to poll: an unchanged file is not parsed again."""
        return list(self._read().cameras)

    def last_masks(self, name: str) -> tuple[Area, ...] | None:
        """None unless that camera has been removed."""
        return self._read().last_masks.get(camera_key(name))

    def find(self, name: str) -> CameraConfig | None:
        key = camera_key(name)
        return next((camera for camera in self.cameras() if camera.key == key), None)

    def get(self, name: str) -> CameraConfig:
        if camera := self.find(name):
            return camera
        names = ", ".join(camera.name for camera in self.cameras())
        raise RosterError(f"no camera is named {name}" + (f"; there are: {names}" if names else ""))

    def check_unused(self, name: str) -> None:
        if taken := self.find(name):
            raise RosterError(f"there is already a camera named {taken.name}")

    def add(self, config: CameraConfig) -> None:
        """With a removed camera's name it gets that one's footage, and so its privacy masks too."""
        with self._editing() as draft:
            self.check_unused(config.name)
            if (masks := self.last_masks(config.name)) and not config.layout.privacy:
                config = config.model_copy(
                    update={"layout": config.layout.model_copy(update={"privacy": masks})}
                )
            draft.cameras[config.key] = config

    def put(self, config: CameraConfig) -> None:
        """Adds a camera, or replaces the one of that name."""
        with self._editing() as draft:
            draft.cameras[config.key] = config

    def change(self, name: str, edit: Callable[[CameraConfig], CameraConfig]) -> CameraConfig:
        """Edits a camera without undoing what another process changed meanwhile."""
        with self._editing() as draft:
            camera = self.get(name)
            edited = draft.cameras[camera.key] = edit(camera)
        return edited

    def carry_over(self, before: CameraConfig, after: CameraConfig) -> None:
        """Stores only what differs between the two, since trying a camera takes long."""
        changes = {field: value for field, value in after if value != getattr(before, field)}
        self.change(before.name, lambda camera: camera.model_copy(update=changes))

    def remove(self, name: str) -> CameraConfig:
        with self._editing() as draft:
            return draft.cameras.pop(self.get(name).key)

    def rename(self, old: str, new: str, masks: tuple[Area, ...], at_s: float) -> Rename:
        """Renames a camera, set up or not. One that is set up as `new` keeps its own settings.

        The result has the privacy masks of both, and `masks`, which the caller knows from elsewhere.
        The old name keeps its masks until `forget_former_masks`, since the store may still use it.
        """
        old_key, new_key = camera_key(old), camera_key(new)
        rename = Rename(id=secrets.token_hex(6), old=old, new=new)
        with self._editing() as draft:
            masks = _joined_masks(draft.masks.get(new_key, ()), draft.masks.get(old_key, ()), masks)
            source = draft.cameras.get(old_key)
            if kept := draft.cameras.get(new_key, source):
                drawn = source.layout if source else Layout()
                layout = kept.layout.model_copy(
                    update={
                        "zones": _with_missing(kept.layout.zones, drawn.zones),
                        "lines": _with_missing(kept.layout.lines, drawn.lines),
                        "privacy": masks,
                    }
                )
                renamed = kept.model_copy(update={"name": new, "layout": layout})
                cameras = (renamed if each is kept else each for each in draft.cameras.values())
                draft.cameras = {each.key: each for each in cameras if each is not source}
            elif masks:
                draft.masks[new_key] = masks
            earlier = draft.history.reusing({old_key}, at_s).renames
            draft.history = RenameHistory((*earlier, rename)).reusing({new_key}, at_s)
        return rename

    def forget_former_masks(self) -> None:
        """Drops the masks that renames left under old names, so that no new camera inherits them."""
        document = self._read()
        former = {camera_key(rename.old) for rename in document.renames if rename.reused_at_s is None}
        if former & document.last_masks.keys():
            with self._editing() as draft:
                draft.masks = {key: areas for key, areas in draft.masks.items() if key not in former}

    def history(self) -> RenameHistory:
        """Returns the renames so far. While the file is damaged, they are those that were last read."""
        try:
            return RenameHistory(self._read().renames)
        except RosterError as error:
            log.debug("Using the renames as they were: %s", error)
            return RenameHistory(self._parsed[1].renames if self._parsed else ())

    def _read(self) -> _Document:
        try:
            with self.path.open("rb") as file:
                text, changed_at_s = file.read(), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return _Document(cameras=())
        except OSError as error:
            raise RosterError(f"cannot read {self.path}: {error.strerror}") from error
        parsed = self._parsed
        if parsed is None or parsed[0] != text:
            parsed = self._parsed = text, self._parse(text, changed_at_s)
        return parsed[1]

    def _parse(self, text: bytes, changed_at_s: float) -> _Document:
        document = self._file.parse(text)
        # An owner may have given a camera a former name by editing the file.
        history = RenameHistory(document.renames).reusing({c.key for c in document.cameras}, changed_at_s)
        return document.model_copy(update={"renames": history.renames})

    @contextmanager
    def _editing(self) -> Iterator[_Draft]:
        try:
            make_private_folder(self.path.parent)
            with self._file.locked():
                before = self._read()
                draft = _Draft(
                    {camera.key: camera for camera in before.cameras},
                    before.last_masks | {camera.key: camera.layout.privacy for camera in before.cameras},
                    RenameHistory(before.renames),
                )
                yield draft
                after = _Document(
                    cameras=tuple(draft.cameras.values()),
                    last_masks={key: areas for key, areas in draft.masks.items() if key not in draft.cameras},
                    renames=draft.history.reusing(draft.cameras, time.time()).renames,
                )
                self._file.write(after)
        except OSError as error:
            raise RosterError(f"cannot write {self.path}: {error.strerror}") from error


def _with_missing(kept: tuple[Area | Line, ...], others: tuple[Area | Line, ...]) -> tuple[Area | Line, ...]:
    """Adds the shapes whose names `kept` lacks, since rules may name them."""
    names = {fold(shape.name) for shape in kept}
    return (*kept, *(shape for shape in others if fold(shape.name) not in names))


def _joined_masks(first: tuple[Area, ...], *others: tuple[Area, ...]) -> tuple[Area, ...]:
    """Keeps every outline. One whose name is taken gets a number."""
    joined = list(first)
    for mask in (mask for masks in others for mask in masks):
        if all(mask.corners != each.corners for each in joined):
            names = (mask.name, *(f"{mask.name[:90]} {number}" for number in range(2, len(joined) + 2)))
            taken = {fold(each.name) for each in joined}
            joined.append(Area(name=next(n for n in names if fold(n) not in taken), corners=mask.corners))
    return tuple(joined)
