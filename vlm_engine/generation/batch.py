"""Writes the replies of one priority in one batch, which each joins as it arrives and leaves as it ends.

Every request stays a job of its own. Whichever has the turn takes the whole batch one token further.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vlm_engine import scheduler
from vlm_engine.backends.base import DecodeBatch, KVCache, Logits, ModelBackend, PrefixReuse
from vlm_engine.scheduler import Steps

MOST_ROWS = 8


@dataclass(eq=False)
class Slot:
    tokens: int = 0
    """The most that its context will grow to. It is 0 while it waits for room."""


@dataclass(eq=False)
class _Row:
    context: KVCache
    take: Callable[[Logits], int | None]
    token: int | None
    failure: Exception | None = None


class BatchScheduler:
    """Its contexts add up to no more than `most_tokens`, which is what a memory plan allows one of them."""

    def __init__(self, backend: ModelBackend, most_tokens: int) -> None:
        self._backend, self._most_tokens = backend, most_tokens
        self._most_rows = 1 if backend.reuse is PrefixReuse.NOTHING else MOST_ROWS
        self._seats: list[Slot] = []  # In order of arrival.
        self._rows: list[_Row] = []
        self._batched: list[_Row] = []
        self._batch: DecodeBatch | None = None

    @contextmanager
    def seat(self) -> Iterator[Slot]:
        self._seats.append(seat := Slot())
        try:
            yield seat
        finally:
            self._seats.remove(seat)

    def wait_in_line(self, seat: Slot) -> Steps[None]:
        """Only the first in line may decode its pictures, which bounds their memory."""
        return _until(lambda: next(each for each in self._seats if not each.tokens) is seat)

    def wait_for_room(self, seat: Slot, tokens: int) -> Steps[None]:
        yield from _until(lambda: self._has_room(tokens))
        seat.tokens = tokens

    def write(self, context: KVCache, logits: Logits, take: Callable[[Logits], int | None]) -> Steps[int]:
        """Returns the bytes that its context had at the end."""
        self._rows.append(row := _Row(context, take, take(logits)))
        try:
            while row.token is not None:
                scheduler.requeue()  # So that a newcomer's prompt is read, and an ended answer handed over.
                yield
                if row.token is not None:
                    self._advance()
        finally:
            self._rows.remove(row)
            if not self._rows:
                self._batch, self._batched = None, []
        if row.failure:
            raise row.failure
        return row.context.nbytes

    def _has_room(self, tokens: int) -> bool:
        sizes = [tokens, *(each.tokens for each in self._seats if each.tokens)]
        total = sum(sizes) if self._backend.forks_share else len(sizes) * max(sizes)  # MLX pads its rows.
        return len(sizes) == 1 or (len(sizes) <= self._most_rows and total <= self._most_tokens)

    def _advance(self) -> None:
        going = [row for row in self._rows if row.token is not None]
        try:
            if going != self._batched:
                self._disband()
                self._batch, self._batched = self._backend.batch([row.context for row in going]), going
            assert self._batch
            with scheduler.shielded():
                scores = self._batch.advance([[row.token or 0] for row in going])
            for row, logits in zip(going, scores, strict=True):
                _take(row, logits)
            if any(row.token is None for row in going):
                self._disband()
        except Exception as error:  # noqa: BLE001 - Each of their jobs raises it.
            self._batch, self._batched = None, []
            for row in going:
                row.token, row.failure = None, error

    def _disband(self) -> None:
        for row, context in zip(self._batched, self._batch.close() if self._batch else [], strict=True):
            row.context = context
        self._batch, self._batched = None, []


def _take(row: _Row, logits: Logits) -> None:
    try:
        row.token = row.take(logits)
    except Exception as error:  # noqa: BLE001 - Its own job raises it, and the others go on.
        row.token, row.failure = None, error


def _until(is_ready: Callable[[], bool]) -> Steps[None]:
    while not is_ready():
        scheduler.requeue()
        yield
