"""The dependencies that every part of the agent shares."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo

from agent.db.database import Database
from agent.db.media_folder import MediaFolder
from agent.errors import StoreError
from agent.schemas import CameraStatus
from agent.times import Clock, ZoneSource
from camera.config import CameraConfig, CameraRegistry
from camera.errors import CameraConfigError
from camera.names import camera_key

log = logging.getLogger(__name__)


@dataclass(slots=True)
class UnstoredStatus:
    """Under `serve`, `read` gives the cameras' state from memory while the store's copy is out of date."""

    read: Callable[[], list[CameraStatus]] = list


@dataclass(frozen=True, slots=True)
class AppContext:
    database: Database
    media: MediaFolder
    registry: CameraRegistry
    get_zone: ZoneSource
    clock: Clock
    unstored_status: UnstoredStatus = field(default_factory=UnstoredStatus)

    @property
    def zone(self) -> tzinfo:
        """The site's time zone now. Do not keep it, since the owner may change it."""
        return self.get_zone()

    def camera_configs(self) -> dict[str, CameraConfig]:
        """The roster, by key."""
        try:
            return {camera.key: camera for camera in self.registry.cameras()}
        except CameraConfigError as error:
            raise StoreError(str(error)) from error

    def events_only_keys(self) -> set[str]:
        """While the roster cannot be read there are none, which keeps more and lets retention go on."""
        try:
            return {key for key, config in self.camera_configs().items() if config.record == "events"}
        except StoreError as error:
            log.debug("Taking every camera for continuous: %s", error)
            return set()

    def camera_config(self, name: str) -> CameraConfig | None:
        return self.camera_configs().get(camera_key(name))
