"""Starts `serve` in the order that gets the cameras recorded soonest, and whatever the store's state."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from agent.clock import system_clock
from agent.errors import FolderBusy, StoreError
from gatepost.control import address
from gatepost.local import LocalService
from gatepost.serving.children import Children
from gatepost.serving.door import Listening, Opening, open_door
from gatepost.serving.heap import share_one_heap
from gatepost.serving.locks import only_serve
from gatepost.serving.logbook import logging_to_files
from gatepost.serving.unattended import preventing_sleep, raise_open_file_limit
from gatepost.settings import Settings

if TYPE_CHECKING:
    from agent.health.monitor import HealthMonitor

FEED_NAME = "feed.sock"
BUSY_RETRY_S = 0.25
BROKEN_RETRY_S = 5.0

log = logging.getLogger(__name__)


def serve(settings: Settings, listening: Listening, on_ready: Callable[[Opening], None]) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    share_one_heap()
    with ExitStack() as stack:
        stack.enter_context(
            only_serve(settings.data, "see gatepost doctor, or give this one another GATEPOST_DATA")
        )
        stack.enter_context(logging_to_files(settings.data))
        raise_open_file_limit()
        stack.enter_context(preventing_sleep())
        # Until the server waits for signals itself, either one unwinds what has been started.
        stack.enter_context(suppress(KeyboardInterrupt))
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        door = stack.enter_context(open_door(listening, settings.data))
        children = Children(settings, stack.enter_context(address.socket_path(settings.data, FEED_NAME)))
        stack.enter_context(children.recording())

        from agent.alerts.faults import FaultAlerts  # These are slow to import, so the recorder goes first.

        faults = stack.enter_context(FaultAlerts(settings.data, settings.timezone, system_clock).running())
        service = stack.enter_context(closing(_open_store(settings, children, faults.monitor)))

        from gatepost.serving.server import run_server

        run_server(service, children, door, on_ready, faults)


def _open_store(settings: Settings, children: Children, monitor: HealthMonitor) -> LocalService:
    """Gives up on a broken store only if there is nothing to record."""
    from gatepost.serving.health import store_wait_problem

    announced, cause = None, "it is still being checked or migrated"
    monitor.set_check("database", lambda: [store_wait_problem(cause)], is_slow=False)  # `live` replaces it.
    while True:
        try:
            return LocalService(settings, write=True, serving=children)
        except FolderBusy:
            cause, pause_s = f"Another gatepost command is writing to {settings.data}", BUSY_RETRY_S
        except StoreError as error:
            if not children.has_cameras():
                raise
            cause, pause_s = str(error), BROKEN_RETRY_S
        if cause != announced:
            log.warning("%s. Waiting for it; meanwhile cameras are recorded but not watched.", cause)
        announced = cause
        time.sleep(pause_s)
