"""Adds, changes and removes cameras for a caller who may never learn a stored password."""

from collections.abc import Generator
from typing import Literal
from urllib.parse import urlsplit

from agent.access.keys import Keys
from agent.access.results import NewKey
from agent.cameras.choices import Choices, read_name
from agent.errors import BadInput, NotFound
from agent.results import CameraStatus
from agent.site import Site
from agent.status import camera_status
from camera.layout import Layout
from camera.live.config import PHONE_URL, CameraConfig
from camera.names import camera_key, fold, is_plain_text
from camera.sources.errors import SourceError
from camera.sources.trial import Findings, try_camera, watch_camera


class Camera(CameraStatus):
    """Its set-up and its health."""

    key: str
    url: str
    substream_url: str | None
    user: str | None
    has_password: bool
    transport: Literal["tcp", "udp"]
    record: Literal["continuous", "events"]
    audio: bool
    mask_recording: bool
    layout: Layout

    @property
    def kind(self) -> str:
        return self.url.partition(":")[0]


class CameraSetup:
    """A camera is found by its name or its key."""

    def __init__(self, site: Site, keys: Keys) -> None:
        self._site, self._keys = site, keys

    def all(self) -> list[Camera]:
        statuses = {camera_key(status.name): status for status in camera_status(self._site)}
        return [
            Camera.model_validate(
                config.model_dump(exclude={"password"})
                | statuses[key].model_dump()
                | {"key": key, "has_password": bool(config.password)}
            )
            for key, config in self._site.configs().items()
            if key in statuses
        ]

    def get(self, camera: str) -> Camera:
        key = self.config(camera).key
        if found := next((each for each in self.all() if each.key == key), None):
            return found
        raise NotFound(f"no camera is named {camera}")

    def configs(self) -> list[CameraConfig]:
        return list(self._site.configs().values())

    def config(self, camera: str) -> CameraConfig:
        configs = self._site.configs()
        if found := configs.get(camera) or configs.get(camera_key(camera)):
            return found
        raise NotFound(f"no camera is named {camera}")

    def add(self, name: str, chosen: Choices) -> Camera:
        """One that does not answer now is stored all the same, and its faults say why."""
        spellings = chosen.applied_to(self._unused(name), self._site.media.data)
        camera, faults = _tried(spellings)
        self._site.roster.add(camera)
        return self.get(camera.key).model_copy(update={"faults": faults})

    def change(self, camera: str, chosen: Choices) -> Camera:
        before = self.config(camera)
        spellings = self._spellings(before, chosen)
        after, faults = _tried(spellings) if chosen.changes_connection else (spellings[0], [])
        self._site.roster.carry_over(before, after)
        changed = self.get(before.key)
        return changed.model_copy(update={"faults": faults}) if chosen.changes_connection else changed

    def draw(self, camera: str, layout: Layout) -> Camera:
        for _, shapes in layout:
            names = [shape.name for shape in shapes]
            if len(set(map(fold, names))) < len(names) or not all(map(is_plain_text, names)):
                raise BadInput("each shape of a kind needs a name of its own, in plain text")
        name = self.config(camera).name
        return self.get(self._site.roster.change(name, lambda c: c.model_copy(update={"layout": layout})).key)

    def remove(self, camera: str) -> None:
        """Its footage and events are kept."""
        self._keys.unpair(self._site.roster.remove(self.config(camera).name).name)

    def pair_phone(self, name: str) -> NewKey:
        """Adds the camera, or gives one that is there a new phone."""
        known = self._site.config(name)
        if known is None or not known.is_phone:
            self._site.roster.add(known := self._unused(name).model_copy(update={"url": PHONE_URL}))
        return self._keys.pair(known.name)

    def preview(self, chosen: Choices, seconds: float) -> Generator[Findings | bytes, None, None]:
        """What an address sends, and then its pictures as JPEGs. Nothing is stored."""
        spellings = chosen.applied_to(CameraConfig(name="The camera", url=""), self._site.media.data)
        if spellings[0].is_folder:
            raise BadInput("a folder has no live picture")
        trial = try_camera(spellings)
        try:
            if isinstance(trial.main, SourceError):
                raise trial.main
            yield trial.main
            yield from watch_camera(trial.camera, seconds)
        except SourceError as error:
            raise BadInput(str(error)) from error

    def _unused(self, name: str) -> CameraConfig:
        if taken := self._site.config(name := read_name(name)):
            raise BadInput(f"there is already a camera named {taken.name}")
        return CameraConfig(name=name, url="")

    def _spellings(self, before: CameraConfig, chosen: Choices) -> list[CameraConfig]:
        """A stored password goes to no new host, which could be the caller's own."""
        if before.is_phone and chosen.changes_connection:
            raise BadInput("a phone has no address or login to change")
        spellings = chosen.applied_to(before, self._site.media.data)
        if before.password and not _hosts(spellings[0]) <= _hosts(before):
            spellings = chosen.applied_to(before.model_copy(update={"password": None}), self._site.media.data)
            if spellings[0].password is None and chosen.password is None:
                raise BadInput("give the password again, since the camera's address has changed")
        return spellings


def _hosts(camera: CameraConfig) -> set[tuple[str, str]]:
    return {urlsplit(url)[:2] for url in (camera.url, camera.substream_url) if url and "://" in url}


def _tried(spellings: list[CameraConfig]) -> tuple[CameraConfig, list[str]]:
    if spellings[0].is_folder:
        return spellings[0], []
    trial = try_camera(spellings)
    return trial.camera, [
        str(each) for each in (trial.main, trial.substream) if isinstance(each, SourceError)
    ]
