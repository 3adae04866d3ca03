"""The decode loop: continuous batching for all the requests of one model and priority.

A request joins the batch when its prompt is prefilled, and leaves when its answer ends. Each request stays
a job of its own in `vlm_engine.scheduler`, so that it can be cancelled or fail alone. Whichever of these
jobs runs next decodes one token for every sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

from vlm_engine import scheduler
from vlm_engine.backends.base import DecodeBatch, ModelBackend, PrefixReuse
from vlm_engine.generation.sequence import Sequence
from vlm_engine.scheduler import Steps

MAX_BATCH_SIZE = 8
"""A request waits if it would make the batch larger than this. One that runs alone may have more prompts."""


@dataclass(eq=False)
class Slot:
    """One request's place in the queue, and then in the batch."""

    reserved: list[int] = field(default_factory=list)
    """The length, in tokens, that each of its sequences may grow to. It is empty while the request waits."""


class BatchScheduler:
    """Admits requests in order of arrival, and decodes their sequences together.

    Their KV caches add up to at most `max_tokens`, which is what the memory plan allows for one context.
    """

    def __init__(self, backend: ModelBackend, max_tokens: int) -> None:
        self._backend, self._max_tokens = backend, max_tokens
        self._max_size = 1 if backend.prefix_reuse is PrefixReuse.NONE else MAX_BATCH_SIZE
        self._slots: list[Slot] = []  # In order of arrival.
        self._running: list[Sequence] = []
        self._batch: DecodeBatch | None = None
        self._batched: list[Sequence] = []  # The sequences whose caches `_batch` holds.

    @property
    def num_requests(self) -> int:
        """The number of requests that are waiting or running."""
        return len(self._slots)

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        """Puts a request at the back of the queue, and frees its place when it ends."""
        self._slots.append(slot := Slot())
        try:
            yield slot
        finally:
            self._slots.remove(slot)

    def wait_until_first(self, slot: Slot) -> Steps[None]:
        """Waits until every earlier request has been admitted."""
        return _wait_until(lambda: next(each for each in self._slots if not each.reserved) is slot)

    def reserve(self, slot: Slot, lengths: list[int]) -> Steps[None]:
        """Gives up the slot's last reservation, and waits until sequences of these lengths fit."""
        slot.reserved = []
        yield from _wait_until(lambda: self._has_room(lengths))
        slot.reserved = lengths

    def decode(self, sequences: list[Sequence]) -> Steps[None]:
        """Adds one request's sequences to the batch, and runs the batch until they have all finished."""
        self._running += sequences
        try:
            while not all(each.is_finished for each in sequences):
                scheduler.rotate_batch()  # Lets a new request prefill, and a finished one return.
                yield
                if not all(each.is_finished for each in sequences):
                    self._step(serves_others=len(self._running) > len(sequences))
        finally:
            for sequence in sequences:
                self._running.remove(sequence)
                sequence.close()
            if not self._running:
                self._batch, self._batched = None, []
        for sequence in sequences:
            if sequence.error:
                raise sequence.error

    def _has_room(self, lengths: list[int]) -> bool:
        others = [length for slot in self._slots for length in slot.reserved]
        if not others:
            return True
        lengths = lengths + others
        # MLX pads every row of a batch to the longest.
        total = sum(lengths) if self._backend.forks_share_memory else len(lengths) * max(lengths)
        return len(lengths) <= self._max_size and total <= self._max_tokens

    def _step(self, *, serves_others: bool) -> None:
        """Decodes one token for every unfinished sequence."""
        active = [each for each in self._running if not each.is_finished]
        try:
            with _shared_step(active) if serves_others else nullcontext():
                self._decode_next_tokens(active)
        except Exception as error:  # noqa: BLE001 - The job of each sequence raises it.
            self._batch, self._batched = None, []
            for sequence in active:
                sequence.error = error

    def _decode_next_tokens(self, active: list[Sequence]) -> None:
        """Takes each sequence's token from its drafter, from greedy decoding, or from the batch's logits.

        A greedy sequence that is alone needs no logits, so the backend may start on its next token early.
        When another sequence joins, it first collects that token, and enters the batch a step later.
        """
        is_alone = len(active) == 1
        unbatched = [
            each for each in active if each.is_speculating or each.is_ahead or (is_alone and each.is_greedy)
        ]
        self._rebatch([each for each in active if each not in unbatched])
        for sequence in unbatched:
            with _failing_alone(sequence):
                if sequence.is_speculating:
                    sequence.append_speculated()
                else:
                    sequence.append_greedy(may_look_ahead=is_alone)
        if self._batch:
            logits = self._batch.advance([[each.last_token] for each in self._batched])
            for sequence, row in zip(self._batched, logits, strict=True):
                with _failing_alone(sequence):
                    sequence.sample(row)
            if any(each.is_finished for each in self._batched):
                self._rebatch([])

    def _rebatch(self, sequences: list[Sequence]) -> None:
        """Makes the batch hold exactly these sequences. On MLX, each change copies their caches."""
        if sequences == self._batched:
            return
        if self._batch:
            for sequence, cache in zip(self._batched, self._batch.close(), strict=True):
                sequence.cache = cache
        caches = [each.cache for each in sequences if each.cache]  # Only a speculating sequence has none.
        self._batch = self._backend.batch(caches) if caches else None
        self._batched = sequences


@contextmanager
def _shared_step(sequences: list[Sequence]) -> Iterator[None]:
    """For a step that serves several requests: it counts for each, and cancelling one does not stop it."""
    with scheduler.shielded(), ExitStack() as meters:
        for sequence in sequences:
            meters.enter_context(sequence.meter.running())
        yield


@contextmanager
def _failing_alone(sequence: Sequence) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - Its own job raises it, and the other sequences go on.
        sequence.error = error


def _wait_until(is_ready: Callable[[], bool]) -> Steps[None]:
    while not is_ready():
        scheduler.rotate_batch()
        yield
