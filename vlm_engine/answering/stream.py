"""An answer that can be read while it is being written."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

from vlm_engine.generation import Generation, TokenScore
from vlm_engine.scheduler import Job


class Stream:
    """Iterate for pieces of text. Leaving a `with` block, or the loop, cancels what is still to come."""

    def __init__(
        self, start: Callable[[Callable[[str], None]], Job[Generation]], scores: Sequence[TokenScore] = ()
    ) -> None:
        self.scores = scores
        """Of the tokens so far, if they were asked for."""
        self._pieces: list[str] = []  # Kept, so that a slow reader never holds up the engine.
        self._changed = threading.Condition()
        self._job = start(self._add)
        self._job.outcome.add_done_callback(lambda _: self._add(""))

    def __iter__(self) -> Iterator[str]:
        try:
            count = 0
            while piece := self._piece(count):
                yield piece
                count += 1
            self.result()
        finally:
            self.cancel()

    @property
    def text(self) -> str:
        """What has been written so far."""
        return "".join(self._pieces)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether it is over."""
        return bool(futures.wait([self._job.outcome], timeout_s).done)

    def wait_for_text(self, known_chars: int, timeout_s: float) -> None:
        """Until there is more than that, or it is over."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.text) > known_chars or self.wait(0), timeout_s)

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

    def _add(self, piece: str) -> None:
        """An empty piece marks the end."""
        with self._changed:
            self._pieces.append(piece)
            self._changed.notify_all()

    def _piece(self, index: int) -> str:
        with self._changed:
            self._changed.wait_for(lambda: index < len(self._pieces))
            return self._pieces[index]
