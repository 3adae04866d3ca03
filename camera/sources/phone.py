"""Phones, which cannot be connected to: their pictures are handed in."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from camera.sources import errors
from camera.sources.jpegs import Jpeg
from camera.sources.stills import as_stream
from camera.sources.stream import TIMEOUT_S, Stream

_MOST_WAITING = 4
_PLACE = "the phone"


class Phones:
    """A picture is dropped if its camera is not open, or has fallen behind."""

    def __init__(self) -> None:
        self._waiting: dict[str, queue.Queue[Jpeg]] = {}

    def hand_in(self, key: str, picture: Jpeg) -> None:
        if waiting := self._waiting.get(key):
            with suppress(queue.Full):
                waiting.put_nowait(picture)

    @contextmanager
    def open(self, key: str, timeout_s: float = TIMEOUT_S) -> Iterator[Stream]:
        waiting = self._waiting[key] = queue.Queue(_MOST_WAITING)

        def pictures() -> Iterator[Jpeg]:
            try:
                while True:
                    yield waiting.get(timeout=timeout_s)
            except queue.Empty:
                raise errors.silent(_PLACE, timeout_s) from None

        try:
            with as_stream(pictures(), _PLACE, timeout_s) as stream:
                yield stream
        finally:
            if self._waiting.get(key) is waiting:
                del self._waiting[key]
