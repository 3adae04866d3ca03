"""Adds, changes and removes cameras, without ever revealing a stored password."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field
from sqlmodel import col, func, select

from agent.auth.schemas import IssuedToken
from agent.auth.service import TokenService, unpair_phone
from agent.cameras.rename import CameraRenamer, find_name, known_names, unknown_camera
from agent.context import AppContext
from agent.db.cameras import camera_names, find_camera, mark_removed, removed_cameras
from agent.db.tables import EventRow
from agent.errors import BadInput, NotFound, StoreError
from agent.schemas import CameraStatus, Result, Timestamp
from agent.status import camera_status
from agent.validation import validate_camera_name
from camera.config import PHONE_URL, CameraConfig
from camera.errors import CameraUrlError, SourceError
from camera.layout import Layout
from camera.names import camera_key, fold, is_plain_text
from camera.sources.certificates import PinStore, refresh_pins
from camera.sources.probe import StreamInfo, preview_camera, probe_camera
from camera.sources.stream import TIMEOUT_S
from camera.sources.url import ONVIF_SCHEMES, CameraUrl, parse_camera_url

log = logging.getLogger(__name__)

_STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")


@dataclass(frozen=True, slots=True, repr=False)
class CameraUpdate:
    """The settings to change. None leaves a setting as it is."""

    url: str | None = None
    user: str | None = None
    password: str | None = None
    substream: str | None = None
    record: Literal["continuous", "events"] | None = None
    audio: bool | None = None
    transport: Literal["tcp", "udp"] | None = None
    mask_recording: bool | None = None

    @property
    def changes_connection(self) -> bool:
        return replace(self, record=None, audio=None, mask_recording=None) != CameraUpdate()

    def applied_to(self, camera: CameraConfig, data: Path) -> list[CameraConfig]:
        """Returns the changed config, once for each way to decode the password, the likeliest first."""
        password = self.password
        mains = _parse_url(self.url, camera.url, self.user, password)
        subs = []
        if self.substream != "":  # An empty string removes the substream, the user or the password.
            subs = _parse_url(self.substream, camera.substream_url, self.user, password)
        stored_user = None if self.user == "" else camera.user
        stored_password = None if password == "" else camera.password
        main = mains[0] if self.url else replace(mains[0], password=mains[0].password or stored_password)
        _validate_urls(main, subs[0] if subs else None, data)
        login = next((found for found in (mains, subs) if found and found[0].password), None)
        options = {name: getattr(self, name) for name in ("record", "audio", "transport", "mask_recording")}
        update = {name: value for name, value in options.items() if value is not None} | {
            "url": mains[0].url,
            "substream_url": subs[0].url if subs else None,
            "user": next((url.user for url in (*mains, *subs) if url.user), stored_user),
        }
        candidates = [url.password for url in login] if login else [stored_password]
        return [camera.model_copy(update=update | {"password": candidate}) for candidate in candidates]


def validate_new_name(name: str) -> str:
    if "://" in name:  # Names are shown everywhere, and a URL may hold a password.
        raise BadInput("that is a URL where the camera's name should be")
    return validate_camera_name(name)


def _parse_url(
    typed: str | None, stored: str | None, user: str | None, password: str | None
) -> list[CameraUrl]:
    if typed is None and stored and "://" not in stored:
        return [CameraUrl(stored)]  # A folder's options can be changed while it is missing.
    text = stored if typed is None else typed
    try:
        return [] if text is None else parse_camera_url(text, user, password)
    except CameraUrlError as error:
        raise BadInput(str(error)) from error


def _validate_urls(main: CameraUrl, sub: CameraUrl | None, data: Path) -> None:
    if main.scheme == "folder" and Path(main.url.removeprefix("folder:")).is_relative_to(data.resolve()):
        raise BadInput("a watched folder cannot be inside the data folder")
    if sub is None:
        return
    if sub.scheme not in _STREAM_SCHEMES or main.scheme not in (*_STREAM_SCHEMES, *ONVIF_SCHEMES):
        raise BadInput("only a network camera can have a substream, and it must be an RTSP or HTTP URL")
    if any(
        one and other and one != other
        for one, other in ((main.user, sub.user), (main.password, sub.password))
    ):
        raise BadInput("the stream and the substream must have the same user and password")


class CameraCertificate(Result):
    """The TLS certificate that is pinned for one of a camera's ports."""

    address: str = Field(description="The host and port.")
    fingerprint: str = Field(description="The SHA-256 of the certificate that is trusted.")
    new_fingerprint: str | None = Field(description="That of a changed certificate, refused until accepted.")


class CameraCertificates(Result):
    certificates: list[CameraCertificate]


class CertificateService:
    """Lists and accepts certificates. It needs no database, and a running recorder sees its changes."""

    def __init__(self, data: Path) -> None:
        self._data = data

    def pinned(self, camera: CameraConfig) -> CameraCertificates:
        """Lists the certificates as they were at the camera's last connection."""
        with _as_store_errors():
            pins = PinStore(self._data).of_camera(camera)
        found = [CameraCertificate.model_validate(pin, from_attributes=True) for pin in pins]
        return CameraCertificates(certificates=found)

    def changed(self, camera: CameraConfig) -> list[CameraCertificate]:
        """Lists the certificates that need accepting. An unreadable file shows in the camera's status."""
        try:
            return [each for each in self.pinned(camera).certificates if each.new_fingerprint]
        except StoreError as error:
            log.warning("The certificates of %s cannot be shown: %s", camera.name, error)
            return []

    def refresh(self, camera: CameraConfig) -> list[str]:
        """Connects to read the camera's current certificates. Returns an error for each port that fails."""
        with _as_store_errors():
            return [str(failure) for failure in refresh_pins(PinStore(self._data), camera, TIMEOUT_S)]

    def trust(self, camera: CameraConfig, fingerprint: str) -> CameraCertificates:
        """Accepts only the certificate that the owner was shown, in case it has changed again since."""
        with _as_store_errors():
            if not PinStore(self._data).accept(camera, fingerprint):
                raise BadInput(f"that is not the fingerprint of the certificate that {camera.name} has now")
        return self.pinned(camera)


@contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise StoreError(str(error)) from error


class Camera(CameraStatus):
    """A camera's settings and status."""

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
    """A camera that is not configured: it is known only from imported files, or has been removed."""

    name: str
    key: str
    removed: bool
    events: int
    last_event: Timestamp | None


class CameraService:
    """Manages cameras. A `camera` argument is a camera's name or its key."""

    def __init__(self, ctx: AppContext, tokens: TokenService) -> None:
        self._ctx, self._tokens = ctx, tokens
        self._renamer = CameraRenamer(ctx)
        self.certificates = CertificateService(ctx.media.data)

    def all(self) -> list[Camera]:
        statuses = {camera_key(status.name): status for status in camera_status(self._ctx)}
        return [
            Camera.model_validate(
                config.model_dump(exclude={"password"})
                | statuses[key].model_dump()
                | {"key": key, "has_password": bool(config.password)}
            )
            for key, config in self._ctx.camera_configs().items()
            if key in statuses
        ]

    def get(self, camera: str) -> Camera:
        key = self.config(camera).key
        if found := next((each for each in self.all() if each.key == key), None):
            return found
        raise NotFound(f"no camera is named {camera}")

    def stored(self) -> list[StoredCamera]:
        """Lists the cameras that are only in the database, in alphabetical order."""
        configs, found = self._ctx.camera_configs(), []
        with self._ctx.database.read() as session:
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
                            last_event=last.astimezone(self._ctx.zone) if last else None,
                        )
                    )
        return found

    def configs(self) -> list[CameraConfig]:
        return list(self._ctx.camera_configs().values())

    def config(self, camera: str) -> CameraConfig:
        configs = self._ctx.camera_configs()
        if found := configs.get(camera) or configs.get(camera_key(camera)):
            return found
        raise unknown_camera(self._ctx, {}, camera)

    def phone(self, name: str) -> CameraConfig | None:
        """Finds the camera of a phone that was paired as `name`, even if it has just been renamed."""
        config = self._ctx.camera_config(self._ctx.registry.history().current_name(name))
        return config if config and config.is_phone else None

    def add(self, name: str, update: CameraUpdate) -> Camera:
        """Adds a camera. If it cannot be reached it is still added, and its `faults` say why."""
        candidates = update.applied_to(self._new_config(name), self._ctx.media.data)
        camera, errors = _probe(candidates, self._ctx.media.data)
        self._ctx.registry.add(camera)
        return self.get(camera.key).model_copy(update={"faults": errors})

    def change(self, camera: str, update: CameraUpdate) -> Camera:
        before = self.config(camera)
        candidates = self._candidates(before, update)
        after, errors = (
            _probe(candidates, self._ctx.media.data) if update.changes_connection else (candidates[0], [])
        )
        self._ctx.registry.apply_changes(before, after)
        changed = self.get(before.key)
        return changed.model_copy(update={"faults": errors}) if update.changes_connection else changed

    def set_layout(
        self, camera: str, layout: Layout, check: Callable[[Layout], None] = lambda _: None
    ) -> Camera:
        """Replaces the zones, lines and masks. `check` gets the old layout under the lock, and may raise."""
        for _, shapes in layout:
            names = [shape.name for shape in shapes]
            if len(set(map(fold, names))) < len(names) or not all(map(is_plain_text, names)):
                raise BadInput("each shape of a kind needs a name of its own, in plain text")

        def with_layout(config: CameraConfig) -> CameraConfig:
            check(config.layout)
            return config.model_copy(update={"layout": layout})

        return self.get(self._ctx.registry.change(self.config(camera).name, with_layout).key)

    def rename(self, camera: str, name: str, *, merge: bool = False) -> str:
        """Renames any camera, or with `merge` adds it to the one called `name`. Returns its new name."""
        return self._renamer.rename(camera, validate_new_name(name), merge=merge)

    def finish_renames(self) -> None:
        """Completes a rename that a kill interrupted. A writer calls it before it stores anything."""
        self._renamer.finish()

    def remove(self, camera: str) -> str:
        """Removes any camera, and returns its name. Its footage and events are kept."""
        configs = self._ctx.camera_configs()
        if config := configs.get(camera) or configs.get(camera_key(camera)):
            name = self._ctx.registry.remove(config.name).name
        else:
            name = self._stored_name(camera)
        self.mark_removed(name)
        return name

    def mark_removed(self, name: str) -> None:
        """Records a camera's removal: revokes its phone's token, and stops reporting it as a gap."""
        with self._ctx.database.write() as session:
            unpair_phone(session, name)
            if stored := find_camera(session, name):
                mark_removed(session, stored.id, self._ctx.clock())

    def pair_phone(self, name: str) -> IssuedToken:
        """Adds a phone camera, or pairs a new phone with an existing one."""
        known = self._ctx.camera_config(name)
        if known is None or not known.is_phone:
            self._ctx.registry.add(known := self._new_config(name).model_copy(update={"url": PHONE_URL}))
        return self._tokens.pair(known.name)

    def preview(self, update: CameraUpdate, seconds: float) -> Generator[StreamInfo | bytes, None, None]:
        """Yields a probe of the URL, then its frames as JPEGs. Nothing is stored."""
        candidates = update.applied_to(CameraConfig(name="The camera", url=""), self._ctx.media.data)
        if candidates[0].is_folder:
            raise BadInput("a folder has no live picture")
        pins = PinStore(self._ctx.media.data, read_only=True)
        probe = probe_camera(candidates, pins)
        try:
            if isinstance(probe.main, SourceError):
                raise probe.main
            yield probe.main
            yield from preview_camera(probe.camera, seconds, pins, probe.main)
        except SourceError as error:
            raise BadInput(str(error)) from error

    def _stored_name(self, camera: str) -> str:
        with self._ctx.database.read() as session:
            names = known_names(self._ctx, session)
            if (stored := find_camera(session, find_name(names, camera) or "")) is None:
                raise unknown_camera(self._ctx, names, camera)
            if stored.id in removed_cameras(session):
                raise NotFound(f"{stored.name} has already been removed")
            return stored.name

    def _new_config(self, name: str) -> CameraConfig:
        if taken := self._ctx.camera_config(name := validate_new_name(name)):
            raise BadInput(f"there is already a camera named {taken.name}")
        return CameraConfig(name=name, url="")

    def _candidates(self, before: CameraConfig, update: CameraUpdate) -> list[CameraConfig]:
        """Returns the configs to try. A stored password is never sent to a new host, which could steal it."""
        if before.is_phone and update.changes_connection:
            raise BadInput("a phone has no address or login to change")
        candidates = update.applied_to(before, self._ctx.media.data)
        if before.password and not _hosts(candidates[0]) <= _hosts(before):
            candidates = update.applied_to(before.model_copy(update={"password": None}), self._ctx.media.data)
            if candidates[0].password is None and update.password is None:
                raise BadInput("give the password again, since the camera's address has changed")
        return candidates


def _hosts(camera: CameraConfig) -> set[tuple[str, str]]:
    return {urlsplit(url)[:2] for url in (camera.url, camera.substream_url) if url and "://" in url}


def _probe(candidates: list[CameraConfig], data: Path) -> tuple[CameraConfig, list[str]]:
    if candidates[0].is_folder:
        return candidates[0], []
    probe = probe_camera(candidates, PinStore(data))
    return probe.camera, [
        str(each) for each in (probe.main, probe.substream) if isinstance(each, SourceError)
    ]
