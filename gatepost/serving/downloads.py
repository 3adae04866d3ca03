"""Downloads models one after another, on a thread, and says how far each has come."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from gatepost.errors import explain
from vlm_engine import hub
from web.host import Download

if TYPE_CHECKING:
    from vlm_engine.hub.remote import Listing

log = logging.getLogger(__name__)


class Downloads:
    def __init__(self) -> None:
        self._states: dict[str, Download] = {}
        self._listings: dict[str, Listing] = {}
        self._queue: list[tuple[str, Callable[[], None]]] = []
        self._lock = threading.Lock()

    def all(self) -> list[Download]:
        return [self._measured(each) for each in list(self._states.values())]

    def start(self, model: str, then: Callable[[], None] | None = None) -> None:
        """`then` runs once the model is here."""
        with self._lock:
            if not any(queued == model for queued, _ in self._queue):
                self._states[model] = Download(model=model)
            elif then is None:
                return
            self._queue.append((model, then or (lambda: None)))
            if len(self._queue) == 1:
                # A daemon, so that stopping waits for no download. The next goes on from where it was.
                threading.Thread(target=self._work, name="downloads", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._fetch(*self._queue[0])
            with self._lock:
                del self._queue[0]
                if not self._queue:
                    return

    def _fetch(self, model: str, then: Callable[[], None]) -> None:
        from vlm_engine.hub.remote import list_files  # Slow to import.

        try:
            if not hub.is_cached(model):
                self._states[model] = Download(model=model, state="downloading")
                self._listings[model] = list_files(model)
                hub.fetch(model)
            then()
            self._states[model] = Download(model=model, state="ready")
        except Exception as error:  # noqa: BLE001 - It is shown, and logged.
            log.warning("Getting %s failed: %s", model, error)
            self._states[model] = Download(model=model, state="failed", fault=str(explain(error)))

    def _measured(self, download: Download) -> Download:
        if download.state != "downloading" or (listing := self._listings.get(download.model)) is None:
            return download
        from vlm_engine.hub.download import missing_bytes

        total = sum(file.size for file in listing.files)
        return download.model_copy(
            update={"done_bytes": total - missing_bytes(listing), "total_bytes": total}
        )
