"""One cache of experts for all layers, in fixed slots that a few threads fill from the disk."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from metal.cpu.experts import Picks
from vlm_engine import scheduler
from vlm_engine.experts.disk import Bytes, Disk
from vlm_engine.experts.eviction import Slots
from vlm_engine.experts.guessing import Guesser
from vlm_engine.experts.layout import Layout
from vlm_engine.experts.trace import Trace
from vlm_engine.experts.use import ExpertUse, check_cache_size

log = logging.getLogger(__name__)

READERS = 4


def slots_within(layout: Layout, cache_bytes: int) -> int:
    check_cache_size(cache_bytes, layout.count * layout.expert_bytes)
    return min(cache_bytes // layout.expert_bytes, layout.layers * layout.count)


class ExpertCache:
    """A `Supply` of experts. One thread calls it. A slot is handed out only after its read has succeeded."""

    def __init__(self, disk: Disk, arrays: Sequence[Bytes]) -> None:
        """`arrays` has one for each part, with a row for each slot."""
        self.disk = disk
        self.nbytes = sum(each.nbytes for each in arrays)
        self.use = ExpertUse()
        self.trace: Trace | None = None
        self._arrays, self._count = arrays, disk.layout.count
        self._slots = Slots(disk.layout.layers, self._count, len(arrays[0]))
        self._guesser = Guesser()
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._reads: dict[int, Future[None]] = {}  # By slot, until their outcome has been seen.
        self._guessed: dict[int, int] = {}  # The slot of each key that is read for the next layer.
        self._wanted: dict[int, int] = {}  # The key in each slot that is yet to be collected.
        self._layer, self._marked = 0, 0.0

    def request(self, layer: int, picks: Picks, guesses: Picks | None) -> None:
        self._mark("compute" if layer else None)
        scheduler.give_way()  # One step of a streamed model can take many seconds.
        self._layer, self._marked = layer, time.perf_counter()
        keys = dict.fromkeys((picks.ravel() + layer * self._count).tolist())
        self._slots.note(layer, picks)
        self._guesser.learn(keys)
        wasted = sum(not self._call_off(slot) for key, slot in self._guessed.items() if key not in keys)
        self._forget_finished()
        self._wanted = {slot: key for key in keys if (slot := self._slots.find(key)) is not None}
        absent = [key for key in keys if self._slots.find(key) is None]
        prefetched = sum(key in self._guessed for key in self._wanted.values())
        self._guessed, size = {}, self.disk.layout.expert_bytes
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
        self.disk.read(layer, expert, [array[slot] for array in self._arrays])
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
