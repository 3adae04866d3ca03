"""Starts `serve` in the order that gets the cameras recorded soonest, and whatever the store's state."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from agent.errors import FolderBusy, StoreError
from camera.live.data_folder import make_private
from gatepost.control import address
from gatepost.errors import CommandError
from gatepost.local import LocalService
from gatepost.serving.children import Children
from gatepost.serving.door import Listening, Opening, open_door
from gatepost.serving.locks import holding
from gatepost.settings import Settings

LOCK_NAME = "serve.lock"
FEED_NAME = "feed.sock"
DYING_S = 2.0
"""How long a `serve` that was just killed may still hold its lock."""
BUSY_RETRY_S = 0.25
BROKEN_RETRY_S = 5.0

log = logging.getLogger(__name__)


def serve(settings: Settings, listening: Listening, on_ready: Callable[[Opening], None]) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    with ExitStack() as stack:
        stack.enter_context(_only_serve(settings.data))
        door = stack.enter_context(open_door(listening, settings.data))
        children = Children(settings, stack.enter_context(address.socket_path(settings.data, FEED_NAME)))
        stack.enter_context(children.recording())
        service = stack.enter_context(closing(_open_store(settings, children)))

        from gatepost.serving.server import run_server  # Slow to import, so the recorder goes first.

        run_server(service, children, door, on_ready)


@contextmanager
def _only_serve(data: Path) -> Iterator[None]:
    """The store's own lock will not do, since an import may hold that for hours."""
    deadline = time.monotonic() + DYING_S
    with ExitStack() as stack:
        try:
            make_private(data)
            is_held = stack.enter_context(holding(data / LOCK_NAME, lambda: time.monotonic() > deadline))
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise CommandError(f"cannot use {data} as the data folder: {cause}") from error
        if not is_held:
            raise CommandError(f"gatepost serve is already running for {data}")
        yield


def _open_store(settings: Settings, children: Children) -> LocalService:
    """Gives up on a broken store only if there is nothing to record."""
    announced = None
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
