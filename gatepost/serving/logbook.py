"""Keeps `serve`'s log in the data folder, in files of a bounded size."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from logging.handlers import RotatingFileHandler
from pathlib import Path

from gatepost.printable import printable

FOLDER_NAME = "logs"
LOG_NAME = "gatepost.log"
CONSOLE_NAME = "console.log"
"""Where launchd appends what `serve` prints. It rotates nothing itself."""
MOST_BYTES = 2 * 10**6
OLD_FILES = 4


@contextmanager
def logging_to_files(data: Path) -> Iterator[None]:
    with closing(_Logbook(data / FOLDER_NAME)) as logbook:
        logbook.mark(f"Gatepost {version('gatepost')} is starting")
        logging.getLogger().addHandler(logbook)
        try:
            yield
        except Exception as error:
            logbook.mark(f"Gatepost failed: {error}", logging.ERROR)
            raise
        else:
            logbook.mark("Gatepost has stopped")
        finally:
            logging.getLogger().removeHandler(logbook)


class _Logbook(RotatingFileHandler):
    """A full disk costs lines of the log, and nothing else."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / LOG_NAME, "a", MOST_BYTES, OLD_FILES, encoding="utf-8", delay=True)
        self._folder = folder
        self._has_failed = False

    def mark(self, text: str, level: int = logging.INFO) -> None:
        """Whatever the level of the log, and not on the terminal."""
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
            if (console := self._folder / CONSOLE_NAME).exists() and console.stat().st_size > MOST_BYTES:
                os.truncate(console, 0)
        except OSError:
            self.handleError(record)
        super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        self._complain()

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            self._complain()

    def _complain(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            logging.getLogger(__name__).warning("Lines are missing from %s: %s", LOG_NAME, sys.exception())
