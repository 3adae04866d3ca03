"""The cameras that are set up, and `cameras.json`, which stores them and their renames."""

import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from camera.errors import CameraConfigError
from camera.layout import Area, Layout, Line
from camera.names import camera_key, fold
from common.files import make_private_folder
from common.json_file import JsonFile

log = logging.getLogger(__name__)

PHONE_URL = "phone:"
FILE_NAME = "cameras.json"


class CameraConfig(BaseModel):
    """One camera, as its owner set it up."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    url: str
    """Never holds a password, so it is safe to show."""
    substream_url: str | None = None
    """A smaller stream of the same view, which is analysed instead of the recorded one."""
    user: str | None = None
    password: str | None = Field(default=None, repr=False)
    """Not percent-encoded."""
    transport: Literal["tcp", "udp"] = "tcp"
    record: Literal["continuous", "events"] = "continuous"
    audio: bool = False
    mask_recording: bool = False
    """Re-encode the recording, so that the privacy masks are blacked out of it too."""
    layout: Layout = Layout()

    @field_validator("name")
    @classmethod
    def _is_not_empty(cls, name: str) -> str:
        if not name.strip():
            raise ValueError("the camera's name is empty")
        return name

    @property
    def key(self) -> str:
        return camera_key(self.name)

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder that video files arrive in. Those are imported, not recorded."""
        return self.url.startswith("folder:")

    @property
    def folder(self) -> Path:
        """The folder's path, if `is_folder`."""
        return Path(self.url.removeprefix("folder:"))

    @property
    def is_phone(self) -> bool:
        """Whether it is a browser that sends its frames to the dashboard."""
        return self.url == PHONE_URL


class Rename(BaseModel):
    """One camera got a new name, or was merged into the camera that had it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    old: str
    new: str
    reused_at_s: float | None = None
    """When `old` was next given to a camera, in Unix time. Later recordings under it are that camera's."""


@dataclass(frozen=True, slots=True)
class RecordingFolder:
    """The part of one folder of recordings that belongs to one camera."""

    key: str
    since_s: float
    until_s: float

    def holds(self, start_s: float) -> bool:
        return self.since_s <= start_s < self.until_s


@dataclass(frozen=True, slots=True)
class RenameHistory:
    """Says which camera owns the recordings in each folder.

    A recording never moves: it stays in the folder of the name under which it was made.
    """

    renames: tuple[Rename, ...] = ()
    """Oldest first."""

    def current_name(self, name: str, at_s: float = math.inf) -> str:
        """Returns the current name of the camera that was called `name` at `at_s`, or most recently."""
        key = camera_key(name)
        for rename, owner in self._with_owners():
            if camera_key(rename.old) == key and (rename.reused_at_s is None or at_s < rename.reused_at_s):
                return owner
        return name

    def former_names(self, name: str) -> list[str]:
        """Returns the camera's earlier names, and those of the cameras that were merged into it."""
        key = camera_key(name)
        return [rename.old for rename, owner in self._with_owners() if camera_key(owner) == key]

    def folders(self, key: str) -> list[RecordingFolder]:
        """Returns every place that may hold recordings of the camera whose key is now `key`."""
        found, free_since_s = [], dict[str, float]()
        for rename, owner in self._with_owners():
            folder = camera_key(rename.old)
            since_s = free_since_s.get(folder, -math.inf)
            until_s = math.inf if rename.reused_at_s is None else rename.reused_at_s
            free_since_s[folder] = max(since_s, until_s)
            if camera_key(owner) == key:
                found.append(RecordingFolder(folder, since_s, until_s))
        return [RecordingFolder(key, free_since_s.get(key, -math.inf), math.inf), *found]

    def reusing(self, keys: Collection[str], at_s: float) -> "RenameHistory":
        """Returns the history in which the names with these keys are in use again from `at_s`."""
        return RenameHistory(
            tuple(
                rename.model_copy(update={"reused_at_s": at_s})
                if rename.reused_at_s is None and camera_key(rename.old) in keys
                else rename
                for rename in self.renames
            )
        )

    def _with_owners(self) -> Iterator[tuple[Rename, str]]:
        """Yields each rename with the name that its camera has now, oldest first."""
        later: dict[str, str] = {}
        owners = []
        for rename in reversed(self.renames):
            owners.append(later.get(camera_key(rename.new), rename.new))
            later[camera_key(rename.old)] = owners[-1]
        return zip(self.renames, reversed(owners), strict=True)


class _Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    cameras: tuple[CameraConfig, ...]
    last_masks: dict[str, tuple[Area, ...]] = {}
    """The privacy masks of removed cameras, by key. Their recordings still need masking."""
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


class CameraRegistry:
    """Reads and changes `cameras.json`. Any process may do so."""

    def __init__(self, data: Path) -> None:
        self.path = data / FILE_NAME
        self._file = JsonFile(self.path, _Document, CameraConfigError)
        self._parsed: tuple[bytes, _Document] | None = None
        self._live: dict[str, CameraConfig] = {}
        self._warning: str | None = None

    def cameras(self) -> list[CameraConfig]:
        """Returns the cameras in the order they were added. An unchanged file is not parsed again."""
        return list(self._read().cameras)

    def live_cameras(self) -> dict[str, CameraConfig]:
        """Returns the cameras that stream, by key. While the file is damaged, they are those last read."""
        try:
            self._live = {camera.key: camera for camera in self.cameras() if not camera.is_folder}
            self._warning = None
        except CameraConfigError as error:
            if str(error) != self._warning:
                log.warning("Using the cameras as they were last set up, because %s", error)
            self._warning = str(error)
        return self._live

    def last_masks(self, name: str) -> tuple[Area, ...] | None:
        """Returns the privacy masks of a removed camera, or None for any other name."""
        return self._read().last_masks.get(camera_key(name))

    def find(self, name: str) -> CameraConfig | None:
        key = camera_key(name)
        return next((camera for camera in self.cameras() if camera.key == key), None)

    def get(self, name: str) -> CameraConfig:
        if camera := self.find(name):
            return camera
        names = ", ".join(camera.name for camera in self.cameras())
        raise CameraConfigError(f"no camera is named {name}" + (f"; there are: {names}" if names else ""))

    def check_unused(self, name: str) -> None:
        if taken := self.find(name):
            raise CameraConfigError(f"there is already a camera named {taken.name}")

    def add(self, config: CameraConfig) -> None:
        """Adds a camera. With a removed camera's name, it inherits its recordings and privacy masks."""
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

    def apply_changes(self, before: CameraConfig, after: CameraConfig) -> None:
        """Stores only the fields that differ, since others may have changed while the camera was tested."""
        changes = {field: value for field, value in after if value != getattr(before, field)}
        self.change(before.name, lambda camera: camera.model_copy(update=changes))

    def remove(self, name: str) -> CameraConfig:
        with self._editing() as draft:
            return draft.cameras.pop(self.get(name).key)

    def rename(self, old: str, new: str, masks: tuple[Area, ...], at_s: float) -> Rename:
        """Renames a camera, whether or not it is set up. If `new` is set up, it keeps its own settings.

        The result has the privacy masks of both, and also `masks`. The old name keeps its masks until
        `forget_former_masks`, because the store may still use that name.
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
        except CameraConfigError as error:
            log.debug("Using the camera renames that were last read: %s", error)
            return RenameHistory(self._parsed[1].renames if self._parsed else ())

    def _read(self) -> _Document:
        try:
            with self.path.open("rb") as file:
                text, changed_at_s = file.read(), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return _Document(cameras=())
        except OSError as error:
            raise CameraConfigError(f"cannot read {self.path}: {error.strerror}") from error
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
            raise CameraConfigError(f"cannot write {self.path}: {error.strerror}") from error


def _with_missing(kept: tuple[Area | Line, ...], others: tuple[Area | Line, ...]) -> tuple[Area | Line, ...]:
    """Adds the shapes whose names `kept` lacks, since rules may name them."""
    names = {fold(shape.name) for shape in kept}
    return (*kept, *(shape for shape in others if fold(shape.name) not in names))


def _joined_masks(first: tuple[Area, ...], *others: tuple[Area, ...]) -> tuple[Area, ...]:
    """Merges lists of masks, keeping every outline. A mask whose name is taken gets a number."""
    joined = list(first)
    for mask in (mask for masks in others for mask in masks):
        if all(mask.corners != each.corners for each in joined):
            names = (mask.name, *(f"{mask.name[:90]} {number}" for number in range(2, len(joined) + 2)))
            taken = {fold(each.name) for each in joined}
            joined.append(Area(name=next(n for n in names if fold(n) not in taken), corners=mask.corners))
    return tuple(joined)
