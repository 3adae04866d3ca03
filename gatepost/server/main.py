"""Starts `serve`, and writes its log."""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING

from agent.errors import FolderBusy, StoreError
from agent.times import system_clock
from common.text import printable
from gatepost import instance
from gatepost.app import App
from gatepost.instance import serve_lock
from gatepost.process import limit_malloc_arenas, preventing_sleep, raise_open_file_limit
from gatepost.server.children import ProcessGroup
from gatepost.server.listener import BindOptions, StartupInfo, open_listener
from gatepost.settings import Settings, SettingsStore
from gatepost.settings.file import SettingsFile

if TYPE_CHECKING:
    from agent.health.report import HealthMonitor


FEED_NAME = "feed.sock"
BUSY_RETRY_S = 0.25
DAMAGED_RETRY_S = 5.0

LOG_FOLDER_NAME = "logs"
LOG_NAME = "gatepost.log"
CONSOLE_NAME = "console.log"
"""Where launchd appends what `serve` prints. launchd does not rotate it."""
MAX_BYTES = 2 * 10**6
MAX_OLD_FILES = 4

log = logging.getLogger(__name__)


def serve(settings: Settings, options: BindOptions, on_ready: Callable[[StartupInfo], None]) -> None:
    """Runs `gatepost serve` until SIGTERM or Ctrl-C.

    The recorder starts first, so that cameras are recorded as soon as possible, whatever the store's state.
    """
    limit_malloc_arenas()
    with ExitStack() as stack:
        stack.enter_context(
            serve_lock(settings.data, "see gatepost doctor, or give this one another GATEPOST_DATA")
        )
        stack.enter_context(logging_to_files(settings.data))
        SettingsFile(settings.data).migrate_model_files()
        raise_open_file_limit()
        stack.enter_context(preventing_sleep())
        # Until the server waits for signals itself, either one unwinds what has been started.
        stack.enter_context(suppress(KeyboardInterrupt))
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        listener = stack.enter_context(open_listener(options, settings.data))
        children = ProcessGroup(settings, stack.enter_context(instance.socket_path(settings.data, FEED_NAME)))
        stack.enter_context(children.recording())

        from agent.alerts.faults import FaultAlerts  # These are slow to import, so the recorder goes first.

        store = SettingsStore(settings)
        faults = stack.enter_context(
            FaultAlerts(settings.data, lambda: store.current.timezone, system_clock).running()
        )
        app = stack.enter_context(closing(_open_store(settings, children, faults.monitor)))

        from gatepost.server.http import run_server

        run_server(app, children, listener, on_ready, faults)


def _open_store(settings: Settings, children: ProcessGroup, monitor: HealthMonitor) -> App:
    """Waits until the store can be opened. It gives up on a damaged one only if there is no camera."""
    from gatepost.server.system import store_wait_problem

    logged_cause, cause = None, "it is still being checked or migrated"
    monitor.set_check("database", lambda: [store_wait_problem(cause)], is_slow=False)  # `live` replaces it.
    while True:
        try:
            return App(settings, write=True, children=children)
        except FolderBusy:
            cause, pause_s = f"Another gatepost command is writing to {settings.data}", BUSY_RETRY_S
        except StoreError as error:
            if not children.has_cameras():
                raise
            cause, pause_s = str(error), DAMAGED_RETRY_S
        if cause != logged_cause:
            log.warning("%s. Waiting for it; meanwhile cameras are recorded but not watched.", cause)
        logged_cause = cause
        time.sleep(pause_s)


@contextmanager
def logging_to_files(data: Path) -> Iterator[None]:
    """Copies the log to rotating files in the data folder."""
    with closing(_LogFileHandler(data / LOG_FOLDER_NAME)) as handler:
        handler.write_line(f"Gatepost {version('gatepost')} is starting")
        logging.getLogger().addHandler(handler)
        try:
            yield
        except Exception as error:
            handler.write_line(f"Gatepost failed: {error}", logging.ERROR)
            raise
        else:
            handler.write_line("Gatepost has stopped")
        finally:
            logging.getLogger().removeHandler(handler)


class _LogFileHandler(RotatingFileHandler):
    """Writes the log files. If the disk is full it drops lines, and warns once."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / LOG_NAME, "a", MAX_BYTES, MAX_OLD_FILES, encoding="utf-8", delay=True)
        self._folder = folder
        self._has_failed = False

    def write_line(self, text: str, level: int = logging.INFO) -> None:
        """Writes a line to the file only, whatever the log level."""
        self.handle(logging.LogRecord(__name__, level, "", 0, text, None, None))

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.exc_info and not logging.getLogger().isEnabledFor(logging.DEBUG):
            text = f"{record.getMessage()}: {record.exc_info[1]}"
        at = datetime.fromtimestamp(record.created, UTC)
        # Indented, so that no text from outside can pass for a line of its own.
        return f"{at:%Y-%m-%dT%H:%M:%SZ} {record.levelname.lower()}: " + printable(text).replace("\n", "\n  ")

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if (console := self._folder / CONSOLE_NAME).exists() and console.stat().st_size > MAX_BYTES:
                os.truncate(console, 0)
        except OSError:
            self.handleError(record)
        super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        self._warn_once()

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            self._warn_once()

    def _warn_once(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            logging.getLogger(__name__).warning("Lines are missing from %s: %s", LOG_NAME, sys.exception())
