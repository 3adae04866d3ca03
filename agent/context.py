"""The dependencies that every part of the agent shares."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import tzinfo

from agent.db.database import Database
from agent.db.media_folder import MediaFolder
from agent.errors import StoreError
from agent.query.calendar import Calendar
from agent.schemas import CameraStatus
from agent.times import Clock, ZoneSource
from camera.config import CameraConfig, CameraRegistry
from camera.errors import CameraConfigError
from camera.names import camera_key

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class AppContext:
    """The database, media folder, camera settings, time zone and clock. `Agent` creates the only one."""

    database: Database
    media: MediaFolder
    registry: CameraRegistry
    get_zone: ZoneSource
    clock: Clock
    buffered_status: Callable[[], list[CameraStatus]] = list
    """Under `serve`, returns the cameras' status from memory while the stored status is out of date."""
    get_calendar: Callable[[], Calendar] | None = None
    """If None, the site has no location and no opening hours."""

    @property
    def zone(self) -> tzinfo:
        """The current time zone. Do not keep it, because the owner may change it."""
        return self.get_zone()

    @property
    def calendar(self) -> Calendar:
        """The current time zone, location and opening hours. Do not keep it, because they may change."""
        return self.get_calendar() if self.get_calendar else Calendar(self.zone)

    def camera_configs(self) -> dict[str, CameraConfig]:
        """Returns the cameras in `cameras.json`, by key."""
        try:
            return {camera.key: camera for camera in self.registry.cameras()}
        except CameraConfigError as error:
            raise StoreError(str(error)) from error

    def events_only_keys(self) -> set[str]:
        """Returns the cameras that keep only events.

        If the file is unreadable there are none, which keeps more.
        """
        try:
            return {key for key, config in self.camera_configs().items() if config.record == "events"}
        except StoreError as error:
            log.debug("Treating every camera as recording continuously: %s", error)
            return set()

    def camera_config(self, name: str) -> CameraConfig | None:
        return self.camera_configs().get(camera_key(name))
