"""Finds who should do a command's work: a running `serve` if there is one, or else this process."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from agent.errors import FolderBusy
from gatepost.control.address import find_listener
from gatepost.local import LocalService
from gatepost.requests.base import Service
from gatepost.settings import Settings

RETRY_S = 0.25

log = logging.getLogger(__name__)


@contextmanager
def connect(settings: Settings, *, write: bool = False) -> Iterator[Service]:
    found = _open_or_find_serve(settings, write=write)
    if isinstance(found, LocalService):
        with closing(found):
            yield found
    else:
        from gatepost.control.client import RemoteService

        yield RemoteService(found)


def _open_or_find_serve(settings: Settings, *, write: bool) -> LocalService | Path:
    """The local service, or a running `serve`'s socket.

    A writer waits for the lock. Its holder may be a `serve` that is still starting, so each try looks for
    the socket again.
    """
    announced = False
    while (socket := find_listener(settings.data)) is None:
        try:
            return LocalService(settings, write=write)
        except FolderBusy:
            if not announced:
                log.warning("Another gatepost command is writing to %s. Waiting for it.", settings.data)
            announced = True
            time.sleep(RETRY_S)
    return socket
