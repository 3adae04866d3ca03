"""Adds, changes, renames and removes cameras for a caller who may never learn a stored password."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from sqlmodel import col, func, select

from agent.access.keys import Keys, unpair
from agent.access.results import NewKey
from agent.cameras.certificates import CertificateService
from agent.cameras.choices import Choices, read_name
from agent.cameras.renaming import CameraRenamer, find_name, known_names, unknown_camera
from agent.errors import BadInput, NotFound
from agent.results import CameraStatus, Moment, Result
from agent.site import Site
from agent.status import camera_status
from agent.store.cameras import camera_names, find_camera, mark_removed, removed_cameras
from agent.store.tables import EventRow
from camera.layout import Layout
from camera.live.config import PHONE_URL, CameraConfig
from camera.names import camera_key, fold, is_plain_text
from camera.sources.certificates import PinStore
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


class StoredCamera(Result):
    """A camera that is not set up: it is known only from imported files, or has been removed."""

    name: str
    key: str
    removed: bool
    events: int
    last_event: Moment | None


class CameraSetup:
    """A camera is found by its name or its key."""

    def __init__(self, site: Site, keys: Keys) -> None:
        self._site, self._keys = site, keys
        self._renamer = CameraRenamer(site)
        self.certificates = CertificateService(site.media.data)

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

    def stored(self) -> list[StoredCamera]:
        """Lists the cameras that only the store knows, in alphabetical order."""
        configs, found = self._site.configs(), []
        with self._site.database.read() as session:
            removed = removed_cameras(session)
            for camera_id, name in camera_names(session).items():
                if camera_key(name) not in configs:
                    events = select(func.count(), func.max(col(EventRow.start_at)))
                    count, last = session.exec(events.where(EventRow.camera_id == camera_id)).one()
                    found.append(
                        StoredCamera(
                            name=name,
                            key=camera_key(name),
                            removed=camera_id in removed,
                            events=count,
                            last_event=last.astimezone(self._site.zone) if last else None,
                        )
                    )
        return found

    def configs(self) -> list[CameraConfig]:
        return list(self._site.configs().values())

    def config(self, camera: str) -> CameraConfig:
        configs = self._site.configs()
        if found := configs.get(camera) or configs.get(camera_key(camera)):
            return found
        raise unknown_camera(self._site, {}, camera)

    def phone(self, name: str) -> CameraConfig | None:
        """Finds the camera of a phone that was paired as `name`, which may have been renamed this moment."""
        config = self._site.config(self._site.roster.history().current_name(name))
        return config if config and config.is_phone else None

    def add(self, name: str, chosen: Choices) -> Camera:
        """One that does not answer now is stored all the same, and its faults say why."""
        spellings = chosen.applied_to(self._unused(name), self._site.media.data)
        camera, faults = _tried(spellings, self._site.media.data)
        self._site.roster.add(camera)
        return self.get(camera.key).model_copy(update={"faults": faults})

    def change(self, camera: str, chosen: Choices) -> Camera:
        before = self.config(camera)
        spellings = self._spellings(before, chosen)
        after, faults = (
            _tried(spellings, self._site.media.data) if chosen.changes_connection else (spellings[0], [])
        )
        self._site.roster.carry_over(before, after)
        changed = self.get(before.key)
        return changed.model_copy(update={"faults": faults}) if chosen.changes_connection else changed

    def draw(self, camera: str, layout: Layout, check: Callable[[Layout], None] = lambda _: None) -> Camera:
        """`check` gets the layout that would be replaced, under the file's lock, and may raise to keep it."""
        for _, shapes in layout:
            names = [shape.name for shape in shapes]
            if len(set(map(fold, names))) < len(names) or not all(map(is_plain_text, names)):
                raise BadInput("each shape of a kind needs a name of its own, in plain text")

        def redrawn(config: CameraConfig) -> CameraConfig:
            check(config.layout)
            return config.model_copy(update={"layout": layout})

        return self.get(self._site.roster.change(self.config(camera).name, redrawn).key)

    def rename(self, camera: str, name: str, *, merge: bool = False) -> str:
        """Renames any camera, or with `merge` adds it to the one called `name`. Returns its new name."""
        return self._renamer.rename(camera, read_name(name), merge=merge)

    def finish_renames(self) -> None:
        """Completes a rename that a kill cut short. A writer calls it before it stores anything."""
        self._renamer.finish()

    def remove(self, camera: str) -> str:
        """Removes any camera, and returns its name. Its footage and events are kept."""
        configs = self._site.configs()
        if config := configs.get(camera) or configs.get(camera_key(camera)):
            name = self._site.roster.remove(config.name).name
        else:
            name = self._imported(camera)
        self.note_removal(name)
        return name

    def note_removal(self, name: str) -> None:
        """Tells the store that a camera is gone: its phone is shut out, and it is no gap in answers."""
        with self._site.database.write() as session:
            unpair(session, name)
            if stored := find_camera(session, name):
                mark_removed(session, stored.id, self._site.clock())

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
        pins = PinStore(self._site.media.data, read_only=True)
        trial = try_camera(spellings, pins)
        try:
            if isinstance(trial.main, SourceError):
                raise trial.main
            yield trial.main
            yield from watch_camera(trial.camera, seconds, pins, trial.main)
        except SourceError as error:
            raise BadInput(str(error)) from error

    def _imported(self, camera: str) -> str:
        with self._site.database.read() as session:
            names = known_names(self._site, session)
            if (stored := find_camera(session, find_name(names, camera) or "")) is None:
                raise unknown_camera(self._site, names, camera)
            if stored.id in removed_cameras(session):
                raise NotFound(f"{stored.name} has already been removed")
            return stored.name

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


def _tried(spellings: list[CameraConfig], data: Path) -> tuple[CameraConfig, list[str]]:
    if spellings[0].is_folder:
        return spellings[0], []
    trial = try_camera(spellings, PinStore(data))
    return trial.camera, [
        str(each) for each in (trial.main, trial.substream) if isinstance(each, SourceError)
    ]
