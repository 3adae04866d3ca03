"""What every part of the agent works with."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo

from agent.clock import Clock
from agent.errors import StoreError
from agent.results import CameraStatus
from agent.store.database import Database
from agent.store.media import Media
from camera.live.config import CameraConfig
from camera.live.roster import Roster, RosterError
from camera.names import camera_key

log = logging.getLogger(__name__)


@dataclass(slots=True)
class UnstoredStatus:
    """Under `serve`, `read` gives the cameras' state from memory while the store's copy is out of date."""

    read: Callable[[], list[CameraStatus]] = list


@dataclass(frozen=True, slots=True)
class Site:
    database: Database
    media: Media
    roster: Roster
    zone: tzinfo
    clock: Clock
    unstored_status: UnstoredStatus = field(default_factory=UnstoredStatus)

    def configs(self) -> dict[str, CameraConfig]:
        """The roster, by key."""
        try:
            return {camera.key: camera for camera in self.roster.cameras()}
        except RosterError as error:
            raise StoreError(str(error)) from error

    def events_only_keys(self) -> set[str]:
        """While the roster cannot be read there are none, which keeps more and lets retention go on."""
        try:
            return {key for key, config in self.configs().items() if config.record == "events"}
        except StoreError as error:
            log.debug("Taking every camera for continuous: %s", error)
            return set()

    def config(self, name: str) -> CameraConfig | None:
        return self.configs().get(camera_key(name))
