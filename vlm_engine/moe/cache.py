"""The cache of experts that all layers share, with its eviction and prefetch policies."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from metal.cpu.transformer import Picks
from vlm_engine import scheduler
from vlm_engine.moe.reader import Bytes, ExpertLayout, ExpertReader
from vlm_engine.moe.stats import ExpertUse, Trace, check_cache_size

log = logging.getLogger(__name__)

MEMORIES = (1, 16, 32, 200)
"""In tokens. An expert's worth is its share of the picks, averaged over about each of these spans."""
MOST_PROMPT_TOKENS = 4
"""A chunk of a prompt counts as no more, so that one picture does not undo what many answers have taught."""

_EMPTY = -1

MIN_PRECISION = 0.8
_MEMORY = 500
"""In guesses of one kind."""
_SEVERAL_ROWS = -1

READER_THREADS = 4

# MERGED
# Which expert lies in which slot, and which gives its slot up. It is policy only.
#
# Layers run in a cycle, so the expert that was used longest ago is in the layer that comes next: the worst one
# to drop. Here the one goes that its own layer's router has lately picked least.


class EvictionPolicy:
    """An expert's key is its layer times the experts in a layer, plus its number there."""

    def __init__(self, layers: int, count: int, slots: int) -> None:
        self._count = count
        self._shares = np.zeros((layers, len(MEMORIES), count))
        self._tokens = np.zeros(layers)
        self._worth = np.zeros(layers * count + 1)
        self._worth[_EMPTY] = -1
        self._keys = np.full(slots, _EMPTY)
        self._slots: dict[int, int] = {}

    def record(self, layer: int, picks: NDArray[np.int32]) -> None:
        """`picks` has a row for each token."""
        shares = np.bincount(picks.ravel(), minlength=self._count) / len(picks)
        tokens = min(len(picks), MOST_PROMPT_TOKENS)
        self._tokens[layer] += tokens
        # Until a span has passed, it is the plain mean of what there has been.
        rates = np.minimum(tokens / np.minimum(MEMORIES, self._tokens[layer]), 1)[:, None]
        self._shares[layer] += rates * (shares - self._shares[layer])
        self._worth[layer * self._count : (layer + 1) * self._count] = self._shares[layer].sum(axis=0)

    def find(self, key: int) -> int | None:
        return self._slots.get(key)

    def admit(self, keys: list[int], busy: Collection[int]) -> list[int]:
        """Slots for as many of the keys as there are slots that are not `busy`."""
        if not (count := min(len(keys), len(self._keys) - len(busy))):
            return []
        worth = self._worth[self._keys]
        worth[list(busy)] = np.inf
        slots: list[int] = np.argpartition(worth, count - 1)[:count].tolist()
        for key, slot in zip(keys, slots, strict=False):
            self.empty(slot)
            self._keys[slot], self._slots[key] = key, slot
        return slots

    def empty(self, slot: int) -> None:
        self._slots.pop(int(self._keys[slot]), None)
        self._keys[slot] = _EMPTY


# MERGED
# Which guesses at the next layer's experts are worth reading. It is policy only.
#
# A wrong guess takes the disk from a read that is needed. How good guesses are differs by model, so each kind
# of guess is scored as the model runs, whether or not it was followed.


class PrefetchPolicy:
    """A guess's kind is its rank, unless several tokens share it."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[int, float]] = {}
        self._open: dict[int, int] = {}

    def choose(self, keys: NDArray[np.int32], is_absent: Callable[[int], bool]) -> list[int]:
        """Those to read, the surest first. `keys` has a row for each token, with its likeliest first."""
        for row in keys.tolist():
            for rank, key in enumerate(row):
                if is_absent(key):
                    self._open[key] = _SEVERAL_ROWS if key in self._open else rank
        sure = (key for key, kind in self._open.items() if self._precision(kind) >= MIN_PRECISION)
        return sorted(sure, key=self._open.__getitem__)

    def learn(self, picked: Collection[int]) -> None:
        """What the router then chose."""
        for key, kind in self._open.items():
            seen, precision = self._records.get(kind, (0, 0.0))
            seen = min(seen + 1, _MEMORY)
            self._records[kind] = seen, precision + ((key in picked) - precision) / seen
        self._open.clear()

    def _precision(self, kind: int) -> float:
        return self._records.get(kind, (0, 0.0))[1]


# MERGED
# One cache of experts for all layers, in fixed slots that a few threads fill from the disk.


def slots_within(layout: ExpertLayout, cache_bytes: int) -> int:
    check_cache_size(cache_bytes, layout.count * layout.expert_bytes)
    return min(cache_bytes // layout.expert_bytes, layout.layers * layout.count)


class ExpertCache:
    """A `Supply` of experts. One thread calls it. A slot is handed out only after its read has succeeded."""

    def __init__(self, disk: ExpertReader, arrays: Sequence[Bytes]) -> None:
        """`arrays` has one for each part, with a row for each slot."""
        self.reader = disk
        self.nbytes = sum(each.nbytes for each in arrays)
        self.use = ExpertUse()
        self.trace: Trace | None = None
        self._arrays, self._count = arrays, disk.layout.count
        self._slots = EvictionPolicy(disk.layout.layers, self._count, len(arrays[0]))
        self._guesser = PrefetchPolicy()
        self._readers = ThreadPoolExecutor(READER_THREADS, "reader")
        self._reads: dict[int, Future[None]] = {}  # By slot, until their outcome has been seen.
        self._guessed: dict[int, int] = {}  # The slot of each key that is read for the next layer.
        self._wanted: dict[int, int] = {}  # The key in each slot that is yet to be collected.
        self._layer, self._marked = 0, 0.0

    def request(self, layer: int, picks: Picks, guesses: Picks | None) -> None:
        self._mark("compute" if layer else None)
        scheduler.preemption_point()  # One step of a streamed model can take many seconds.
        self._layer, self._marked = layer, time.perf_counter()
        keys = dict.fromkeys((picks.ravel() + layer * self._count).tolist())
        self._slots.record(layer, picks)
        self._guesser.learn(keys)
        wasted = sum(not self._call_off(slot) for key, slot in self._guessed.items() if key not in keys)
        self._forget_finished()
        self._wanted = {slot: key for key in keys if (slot := self._slots.find(key)) is not None}
        absent = [key for key in keys if self._slots.find(key) is None]
        prefetched = sum(key in self._guessed for key in self._wanted.values())
        self._guessed, size = {}, self.reader.layout.expert_bytes
        self.use += ExpertUse(
            tokens=0 if layer else len(picks),
            hits=len(self._wanted) - prefetched,
            prefetched=prefetched,
            misses=len(absent),
            read_bytes=size * (len(absent) + prefetched + wasted),
            wasted_bytes=size * wasted,
        )
        self._fetch(absent)
        if guesses is not None:
            self._prefetch(guesses + (layer + 1) * self._count)
        self._mark("request", tokens=len(picks), absent=len(absent))

    def collect(self) -> list[tuple[int, int]]:
        self._mark("compute")
        awaited = [self._reads[slot] for slot in self._wanted if slot in self._reads]
        if awaited and len(awaited) == len(self._wanted):
            self._stall(awaited)
        ready = [slot for slot in self._wanted if slot not in self._reads or self._reads[slot].done()]
        for slot in ready:
            if (read := self._reads.pop(slot, None)) and (error := read.exception()):
                self._slots.empty(slot)
                raise error
        return [(self._wanted.pop(slot) % self._count, slot) for slot in ready]

    def collect_all(self) -> Picks:
        """The slot of each of the layer's experts. Those that were not picked get any."""
        slots = np.zeros(self._count, np.int32)
        while arrivals := self.collect():
            for expert, slot in arrivals:
                slots[expert] = slot
        return slots

    def _fetch(self, keys: list[int]) -> None:
        while True:
            started = self._start(keys, "read", {*self._wanted, *self._reads})
            self._wanted |= {slot: key for key, slot in started.items()}
            if not (keys := keys[len(started) :]):
                return
            # Reads that nobody wants any more still hold the other slots.
            self._stall([read for slot, read in self._reads.items() if slot not in self._wanted])
            self._forget_finished(keep=self._wanted)

    def _prefetch(self, keys: Picks) -> None:
        chosen = self._guesser.choose(keys, lambda key: self._slots.find(key) is None)
        held = {slot for key in np.unique(keys).tolist() if (slot := self._slots.find(key)) is not None}
        self._guessed = self._start(chosen, "prefetch", {*self._wanted, *self._reads, *held})

    def _start(self, keys: list[int], name: str, busy: set[int]) -> dict[int, int]:
        started = dict(zip(keys, self._slots.admit(keys, busy), strict=False))
        for key, slot in started.items():
            self._reads[slot] = self._readers.submit(self._read, key, slot, name, self.trace)
        return started

    def _read(self, key: int, slot: int, name: str, trace: Trace | None) -> None:
        began, (layer, expert) = time.perf_counter(), divmod(key, self._count)
        self.reader.read(layer, expert, [array[slot] for array in self._arrays])
        if trace:
            trace.add(name, began, time.perf_counter(), layer=layer, expert=expert)

    def _call_off(self, slot: int) -> bool:
        return slot in self._reads and self._reads[slot].cancel()

    def _forget_finished(self, keep: Collection[int] = ()) -> None:
        for slot in [slot for slot, read in self._reads.items() if read.done() and slot not in keep]:
            read = self._reads.pop(slot)
            if read.cancelled():
                self._slots.empty(slot)
            elif error := read.exception():
                log.debug("A read that nobody was waiting for failed: %s", error)
                self._slots.empty(slot)

    def _stall(self, reads: list[Future[None]]) -> None:
        began = time.perf_counter()
        wait(reads, return_when=FIRST_COMPLETED)
        self.use += ExpertUse(stalled_s=time.perf_counter() - began)
        self._mark("stalled")

    def _mark(self, name: str | None, **details: object) -> None:
        """Names the time since the last mark."""
        began, self._marked = self._marked, time.perf_counter()
        if self.trace and name:
            self.trace.add(name, began, self._marked, layer=self._layer, **details)
