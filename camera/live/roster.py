"""The cameras that are set up, kept in one file that any process may read or change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from camera.layout import Area
from camera.live.config import CameraConfig
from camera.live.data_folder import make_private
from camera.live.errors import RosterError
from camera.live.private_files import locked, replace_json
from camera.names import camera_key

__all__ = ["Roster", "RosterError"]

FILE_NAME = "cameras.json"


class _Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    cameras: tuple[CameraConfig, ...]
    last_masks: dict[str, tuple[Area, ...]] = {}
    """Of removed cameras, by key. Their footage is still there to be masked."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if len({camera.key for camera in self.cameras}) < len(self.cameras):
            raise ValueError("two cameras have the same name")
        return self


class Roster:
    """Readers need no lock, because the file is only ever replaced whole."""

    def __init__(self, data: Path) -> None:
        self.path = data / FILE_NAME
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
        with self._editing() as cameras:
            self.check_unused(config.name)
            if (masks := self.last_masks(config.name)) and not config.layout.privacy:
                config = config.model_copy(
                    update={"layout": config.layout.model_copy(update={"privacy": masks})}
                )
            cameras[config.key] = config

    def put(self, config: CameraConfig) -> None:
        """Adds a camera, or replaces the one of that name."""
        with self._editing() as cameras:
            cameras[config.key] = config

    def change(self, name: str, edit: Callable[[CameraConfig], CameraConfig]) -> CameraConfig:
        """Edits a camera without undoing what another process changed meanwhile."""
        with self._editing() as cameras:
            camera = self.get(name)
            edited = cameras[camera.key] = edit(camera)
        return edited

    def carry_over(self, before: CameraConfig, after: CameraConfig) -> None:
        """Stores only what differs between the two, since trying a camera takes long."""
        changes = {field: value for field, value in after if value != getattr(before, field)}
        self.change(before.name, lambda camera: camera.model_copy(update=changes))

    def remove(self, name: str) -> CameraConfig:
        with self._editing() as cameras:
            return cameras.pop(self.get(name).key)

    def _read(self) -> _Document:
        try:
            text = self.path.read_bytes()
        except FileNotFoundError:
            return _Document(cameras=())
        except OSError as error:
            raise RosterError(f"cannot read {self.path}: {error.strerror}") from error
        parsed = self._parsed
        if parsed is None or parsed[0] != text:
            parsed = self._parsed = text, self._parse(text)
        return parsed[1]

    def _parse(self, text: bytes) -> _Document:
        try:
            return _Document.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
        # Raised out here so as not to carry pydantic's error along, which quotes the file, passwords and all.
        cause = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        raise RosterError(f"{self.path} is damaged ({cause}); mend it or move it away")

    @contextmanager
    def _editing(self) -> Iterator[dict[str, CameraConfig]]:
        try:
            make_private(self.path.parent)
            with locked(self.path):
                before = self._read()
                cameras = {camera.key: camera for camera in before.cameras}
                yield cameras
                masks = before.last_masks | {each.key: each.layout.privacy for each in before.cameras}
                gone = {key: areas for key, areas in masks.items() if key not in cameras}
                replace_json(self.path, _Document(cameras=tuple(cameras.values()), last_masks=gone))
        except OSError as error:
            raise RosterError(f"cannot write {self.path}: {error.strerror}") from error
