"""An answer that can be read while it is being written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from queue import SimpleQueue

from vlm_engine.generation import Generation
from vlm_engine.scheduler import Job


class Stream:
    """Iterate for pieces of text. Leaving a `with` block, or the loop, cancels what is still to come."""

    def __init__(self, start: Callable[[Callable[[str], None]], Job[Generation]]) -> None:
        # A slow reader never holds up the engine. The answer's own length is the bound.
        pieces: SimpleQueue[str | None] = SimpleQueue()
        self._pieces, self._job = pieces, start(pieces.put)
        self._job.outcome.add_done_callback(lambda _: pieces.put(None))

    def __iter__(self) -> Iterator[str]:
        try:
            while (piece := self._pieces.get()) is not None:
                yield piece
            self._pieces.put(None)  # For a second loop.
            self.result()
        finally:
            self.cancel()

    def result(self) -> Generation:
        """Waits for the whole answer."""
        return self._job.result()

    def cancel(self) -> None:
        """From any thread. Reading on then raises `Cancelled`, unless the answer was already whole."""
        self._job.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
