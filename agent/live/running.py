"""Starts and stops the threads that look after live cameras."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from agent.errors import StoreError
from agent.health.monitor import HealthMonitor
from agent.imports.importer import Importer
from agent.live.folders import FolderWatch
from agent.live.health import LiveHealth, refused_file_problems, store_problems
from agent.live.intake import Intake
from agent.live.scribe import Scribe
from agent.periodic import Periodic
from agent.retention.upkeep import Upkeep
from agent.site import Site
from agent.store.pairing import Pairing, require_media
from camera.live.reports import HEARTBEAT_S

log = logging.getLogger(__name__)

STORE_LATE_S = 4 * HEARTBEAT_S
"""With no heartbeat stored for this long, the cameras' state is read from memory."""


@dataclass(frozen=True, slots=True)
class Pace:
    heartbeat_s: float = HEARTBEAT_S
    upkeep_s: float = 20.0
    folder_poll_s: float = 5.0
    folder_settle_s: float = 10.0
    """How long a file in a watched folder must stay the same before it is imported."""


@contextmanager
def run_live(
    site: Site,
    importer: Importer,
    upkeep: Upkeep,
    pace: Pace,
    on_stored: Callable[[], None],
    monitor: HealthMonitor,
) -> Iterator[Intake]:
    _check_media(site)
    stop = threading.Event()
    folders = FolderWatch(site, importer, stop, pace.folder_settle_s)

    def write() -> None:
        scribe.write()
        on_stored()

    writing = Periodic("storing events", write, pace.heartbeat_s)
    intake = Intake(on_activity=writing.wake)
    scribe: Scribe = Scribe(site, intake, folders.faults, pace.heartbeat_s)
    polling = Periodic("watching folders", folders.poll, pace.folder_poll_s)
    retaining = Periodic("retention", upkeep.run, pace.upkeep_s)
    health = LiveHealth(site, intake, scribe, folders.faults)
    monitor.set_cameras(health.cameras)
    monitor.set_check("cameras", health.problems, is_slow=False)
    monitor.set_check("database", lambda: store_problems(writing), is_slow=False)
    monitor.set_check("watched folders", lambda: refused_file_problems(site), is_slow=True)
    monitor.set_check("retention", upkeep.problems, is_slow=False)
    monitor.watch_task(polling, "cameras", "error")
    monitor.watch_task(retaining, "disk", "warning")
    site.unstored_status.read = lambda: health.cameras() if writing.since_success_s > STORE_LATE_S else []
    try:
        with (
            polling.running(stop),
            retaining.running(stop, last=upkeep.close),
            writing.running(stop, last=lambda: scribe.write(is_last=True)),
        ):
            yield intake
    finally:
        site.unstored_status.read = list


def _check_media(site: Site) -> None:
    """Says at once what the owner must see to. Watching goes on regardless."""
    try:
        with site.database.read() as session:
            if require_media(session, site.media) is Pairing.FOREIGN:
                log.warning("%s", Pairing.FOREIGN.explain(site.media))
    except StoreError as error:
        log.warning("%s", error)
