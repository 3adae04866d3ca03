"""The cache of experts that all layers share, with its eviction and prefetch policies."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from metal.cpu.transformer import Picks
from metal.cpu.weights import Bytes
from vlm_engine import scheduler
from vlm_engine.moe.reader import ExpertLayout, ExpertReader
from vlm_engine.moe.stats import ExpertUse, Trace, check_cache_size

log = logging.getLogger(__name__)

WINDOWS_TOKENS = (1, 16, 32, 200)
"""An expert's score is its share of its layer's picks, summed over moving averages of about these lengths."""
MAX_CHUNK_WEIGHT_TOKENS = 4
"""A chunk of a prompt counts as at most this many tokens, so that one image does not flush the cache."""

_EMPTY = -1

MIN_PRECISION = 0.8
"""A kind of prediction is followed only while at least this share of them prove right."""
_WINDOW = 500
"""The number of recent predictions of one kind that its precision is averaged over."""
_SEVERAL_TOKENS = -1

READER_THREADS = 4


class EvictionPolicy:
    """Assigns experts to slots, evicting the one that its layer has used least often recently.

    LRU would be the worst choice: layers run in a cycle, so the expert used longest ago is in the layer that
    comes next. An expert's key is its layer times the number of experts in a layer, plus its index there.
    """

    def __init__(self, layers: int, count: int, slots: int) -> None:
        self._count = count
        self._shares = np.zeros((layers, len(WINDOWS_TOKENS), count))
        self._tokens = np.zeros(layers)
        self._scores = np.zeros(layers * count + 1)
        self._scores[_EMPTY] = -1
        self._keys = np.full(slots, _EMPTY)
        self._slots: dict[int, int] = {}

    def record(self, layer: int, picks: NDArray[np.int32]) -> None:
        """Updates the scores of a layer's experts. `picks` has a row for each token."""
        shares = np.bincount(picks.ravel(), minlength=self._count) / len(picks)
        tokens = min(len(picks), MAX_CHUNK_WEIGHT_TOKENS)
        self._tokens[layer] += tokens
        # Until a window has filled, it is the plain mean so far.
        rates = np.minimum(tokens / np.minimum(WINDOWS_TOKENS, self._tokens[layer]), 1)[:, None]
        self._shares[layer] += rates * (shares - self._shares[layer])
        self._scores[layer * self._count : (layer + 1) * self._count] = self._shares[layer].sum(axis=0)

    def find(self, key: int) -> int | None:
        """Returns an expert's slot, if it has one."""
        return self._slots.get(key)

    def admit(self, keys: list[int], busy: Collection[int]) -> list[int]:
        """Gives slots to as many of `keys` as it can without taking `busy` ones, and returns them."""
        if not (count := min(len(keys), len(self._keys) - len(busy))):
            return []
        scores = self._scores[self._keys]
        scores[list(busy)] = np.inf
        slots: list[int] = np.argpartition(scores, count - 1)[:count].tolist()
        for key, slot in zip(keys, slots, strict=False):
            self.free(slot)
            self._keys[slot], self._slots[key] = key, slot
        return slots

    def free(self, slot: int) -> None:
        self._slots.pop(int(self._keys[slot]), None)
        self._keys[slot] = _EMPTY


class PrefetchPolicy:
    """Decides which predictions of the next layer's experts are worth reading early.

    A wrong prediction delays reads that are needed. Their accuracy differs by model, so each kind is scored
    as the model runs, whether or not it was followed. A prediction's kind is its rank, unless several tokens
    share it.
    """

    def __init__(self) -> None:
        self._records: dict[int, tuple[int, float]] = {}
        self._pending: dict[int, int] = {}

    def choose(self, keys: NDArray[np.int32], is_absent: Callable[[int], bool]) -> list[int]:
        """Returns the experts to read, the surest first. `keys` has a row for each token, in rank order."""
        for row in keys.tolist():
            for rank, key in enumerate(row):
                if is_absent(key):
                    self._pending[key] = _SEVERAL_TOKENS if key in self._pending else rank
        reliable = (key for key, kind in self._pending.items() if self._precision(kind) >= MIN_PRECISION)
        return sorted(reliable, key=self._pending.__getitem__)

    def record_picks(self, picked: Collection[int]) -> None:
        """Scores the last predictions against what the router then chose."""
        for key, kind in self._pending.items():
            seen, precision = self._records.get(kind, (0, 0.0))
            seen = min(seen + 1, _WINDOW)
            self._records[kind] = seen, precision + ((key in picked) - precision) / seen
        self._pending.clear()

    def _precision(self, kind: int) -> float:
        return self._records.get(kind, (0, 0.0))[1]


def slots_within(layout: ExpertLayout, cache_bytes: int) -> int:
    """The number of experts that a cache of this size holds."""
    check_cache_size(cache_bytes, layout.count * layout.expert_bytes)
    return min(cache_bytes // layout.expert_bytes, layout.layers * layout.count)


class ExpertCache:
    """An `ExpertProvider` with fixed slots, which a few threads fill from the disk.

    Only one thread may call it. A slot is handed out only after its read has succeeded.
    """

    def __init__(self, reader: ExpertReader, arrays: Sequence[Bytes]) -> None:
        """`arrays` has one array for each part of an expert, with a row for each slot."""
        self.reader = reader
        self.nbytes = sum(each.nbytes for each in arrays)
        self.use = ExpertUse()
        self.trace: Trace | None = None
        self._arrays, self._count = arrays, reader.layout.count
        self._slots = EvictionPolicy(reader.layout.layers, self._count, len(arrays[0]))
        self._prefetcher = PrefetchPolicy()
        self._threads = ThreadPoolExecutor(READER_THREADS, "reader")
        self._reads: dict[int, Future[None]] = {}  # By slot, until their result has been checked.
        self._prefetched: dict[int, int] = {}  # The slot of each key that is read for the next layer.
        self._wanted: dict[int, int] = {}  # The key in each slot that is yet to be collected.
        self._layer, self._span_start_s = 0, 0.0

    def request(self, layer: int, picks: Picks, predictions: Picks | None) -> None:
        self._end_span("compute" if layer else None)
        scheduler.preemption_point()  # One step of a streamed model can take many seconds.
        self._layer, self._span_start_s = layer, time.perf_counter()
        keys = dict.fromkeys((picks.ravel() + layer * self._count).tolist())
        self._slots.record(layer, picks)
        self._prefetcher.record_picks(keys)
        wasted = sum(not self._cancel_read(slot) for key, slot in self._prefetched.items() if key not in keys)
        self._drop_finished_reads()
        self._wanted = {slot: key for key in keys if (slot := self._slots.find(key)) is not None}
        absent = [key for key in keys if self._slots.find(key) is None]
        prefetched = sum(key in self._prefetched for key in self._wanted.values())
        self._prefetched, size = {}, self.reader.layout.expert_bytes
        self.use += ExpertUse(
            tokens=0 if layer else len(picks),
            hits=len(self._wanted) - prefetched,
            prefetched=prefetched,
            misses=len(absent),
            read_bytes=size * (len(absent) + prefetched + wasted),
            wasted_bytes=size * wasted,
        )
        self._fetch(absent)
        if predictions is not None:
            self._prefetch(predictions + (layer + 1) * self._count)
        self._end_span("request", tokens=len(picks), absent=len(absent))

    def collect(self) -> list[tuple[int, int]]:
        self._end_span("compute")
        awaited = [self._reads[slot] for slot in self._wanted if slot in self._reads]
        if awaited and len(awaited) == len(self._wanted):
            self._wait_for_any(awaited)
        ready = [slot for slot in self._wanted if slot not in self._reads or self._reads[slot].done()]
        for slot in ready:
            if (read := self._reads.pop(slot, None)) and (error := read.exception()):
                self._slots.free(slot)
                raise error
        return [(self._wanted.pop(slot) % self._count, slot) for slot in ready]

    def collect_all(self) -> Picks:
        """Waits for every picked expert, and returns each expert's slot. Those not picked get slot 0."""
        slots = np.zeros(self._count, np.int32)
        while ready := self.collect():
            for expert, slot in ready:
                slots[expert] = slot
        return slots

    def _fetch(self, keys: list[int]) -> None:
        while True:
            started = self._start(keys, "read", {*self._wanted, *self._reads})
            self._wanted |= {slot: key for key, slot in started.items()}
            if not (keys := keys[len(started) :]):
                return
            # Reads that are no longer needed still hold the other slots.
            self._wait_for_any([read for slot, read in self._reads.items() if slot not in self._wanted])
            self._drop_finished_reads(keep=self._wanted)

    def _prefetch(self, keys: Picks) -> None:
        chosen = self._prefetcher.choose(keys, lambda key: self._slots.find(key) is None)
        held = {slot for key in np.unique(keys).tolist() if (slot := self._slots.find(key)) is not None}
        self._prefetched = self._start(chosen, "prefetch", {*self._wanted, *self._reads, *held})

    def _start(self, keys: list[int], name: str, busy: set[int]) -> dict[int, int]:
        started = dict(zip(keys, self._slots.admit(keys, busy), strict=False))
        for key, slot in started.items():
            self._reads[slot] = self._threads.submit(self._read, key, slot, name, self.trace)
        return started

    def _read(self, key: int, slot: int, name: str, trace: Trace | None) -> None:
        start_s, (layer, expert) = time.perf_counter(), divmod(key, self._count)
        self.reader.read(layer, expert, [array[slot] for array in self._arrays])
        if trace:
            trace.add(name, start_s, time.perf_counter(), layer=layer, expert=expert)

    def _cancel_read(self, slot: int) -> bool:
        return slot in self._reads and self._reads[slot].cancel()

    def _drop_finished_reads(self, keep: Collection[int] = ()) -> None:
        for slot in [slot for slot, read in self._reads.items() if read.done() and slot not in keep]:
            read = self._reads.pop(slot)
            if read.cancelled():
                self._slots.free(slot)
            elif error := read.exception():
                log.debug("A read that nobody was waiting for failed: %s", error)
                self._slots.free(slot)

    def _wait_for_any(self, reads: list[Future[None]]) -> None:
        start_s = time.perf_counter()
        wait(reads, return_when=FIRST_COMPLETED)
        self.use += ExpertUse(stalled_s=time.perf_counter() - start_s)
        self._end_span("stalled")

    def _end_span(self, name: str | None, **details: object) -> None:
        """Adds the time since the last span to the trace, as `name`."""
        start_s, self._span_start_s = self._span_start_s, time.perf_counter()
        if self.trace and name:
            self.trace.add(name, start_s, self._span_start_s, layer=self._layer, **details)
