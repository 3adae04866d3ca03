"""The owner's second, larger model. It is loaded when it is asked for, and let go when it is not."""

import logging
import threading
import time
from collections.abc import Callable

from vlm_engine import Cancelled, Engine, EngineBusy, ModelError
from vlm_engine.options import Candidate
from vlm_engine.upkeep.selection import first_sound

MOST_IDLE_S = 600.0
RETRY_AFTER_S = 600.0

log = logging.getLogger(__name__)


class LargeVlm:
    def __init__(self, candidate: Candidate, clock: Callable[[], float] = time.monotonic) -> None:
        self.candidate = candidate
        self.current: Engine | None = None
        self.failure: ModelError | None = None
        """Why it could not be used at the last try."""
        self._clock = clock
        self._failed_s: float | None = None
        self._loading = threading.Lock()  # Its own, so that nobody who wants the usual model waits.

    def engine(self, priority: int) -> Engine | None:
        """None while it cannot be used, as when its disk is unplugged."""
        with self._loading:
            if self._failed_s is not None and self._clock() - self._failed_s < RETRY_AFTER_S:
                return None
            try:
                self.current = self.current or first_sound([self.candidate], priority)
                self.current.load(priority)
                self.failure = None
            except (Cancelled, EngineBusy):
                raise
            except ModelError as error:
                log.warning("%s. The usual model answers instead.", error)
                self.current, self._failed_s = None, self._clock()
                self.failure = type(error)(str(error))  # A copy, which holds no frames.
            return self.current

    def rest(self) -> None:
        """Call it now and then."""
        if (engine := self.current) and (engine.idle_s or 0) >= MOST_IDLE_S:
            log.info("Unloading %s until it is next needed", engine.model)
            engine.unload()

    def close(self) -> None:
        """Its answers are cancelled, since the next plan has no room for them and may not wait for them."""
        if self.current:
            self.current.cancel_all()
            self.current.unload()
