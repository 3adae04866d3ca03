"""Frees caches and idle models when the machine is short of memory, before it has to swap."""

import ctypes
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import psutil

from vlm_engine.planning import host

# MERGED
# Keeps a long-running process on a model that works, and within the memory that is free.


# MERGED
# Gives memory back when the machine runs short, before it has to swap.


log = logging.getLogger(__name__)

MIN_IDLE_S = 10.0
"""A model that was used more lately than this is likely to be wanted again at once."""


class MemoryPressure(IntEnum):
    NONE = 0
    LOW = 1
    """Caches go."""
    CRITICAL = 2
    """Idle models go too."""


@dataclass(frozen=True)
class _Mark:
    share: float
    most_bytes: int


_MARKS = {MemoryPressure.CRITICAL: _Mark(0.05, 750 * 10**6), MemoryPressure.LOW: _Mark(0.10, 1500 * 10**6)}
_MAC_LEVELS = {2: MemoryPressure.LOW, 4: MemoryPressure.CRITICAL}
"""DISPATCH_MEMORYPRESSURE_WARN and _CRITICAL."""


class Evictable(Protocol):
    model: str

    @property
    def idle_s(self) -> float | None:
        """None while it is not loaded."""

    def drop_caches(self) -> None: ...

    def unload(self) -> None: ...


def pressure_level(spare_bytes: int, total_bytes: int) -> MemoryPressure:
    past = (level for level, m in _MARKS.items() if spare_bytes < min(m.share * total_bytes, m.most_bytes))
    return next(past, MemoryPressure.NONE)


def read_pressure() -> MemoryPressure:
    memory = psutil.virtual_memory()
    levels = [pressure_level(each.spare_bytes, each.limit_bytes) for each in host.cgroup_limits()]
    return max(pressure_level(memory.available, memory.total), _mac_pressure(), *levels)


class MemoryMonitor:
    """Call `look` every second or so."""

    def __init__(
        self, holders: Callable[[], Sequence[Evictable]], read: Callable[[], MemoryPressure] = read_pressure
    ) -> None:
        self._holders = holders
        self._read = read
        self._is_short = False

    def check(self) -> None:
        loaded = [holder for holder in self._holders() if holder.idle_s is not None]
        pressure = self._read() if loaded else MemoryPressure.NONE
        if pressure and not self._is_short:
            log.warning("The machine is short of memory, so the engine is giving up its caches")
        self._is_short = bool(pressure)
        if not pressure:
            return
        for holder in loaded:
            holder.drop_caches()
        # One at a time, the longest idle first, since that may be enough.
        idlest = max(loaded, key=lambda holder: holder.idle_s or 0)
        if pressure is MemoryPressure.CRITICAL and (idlest.idle_s or 0) >= MIN_IDLE_S:
            log.warning("The machine is very short of memory, so %s is unloaded until needed", idlest.model)
            idlest.unload()
        trim_heap()


def trim_heap() -> None:
    """glibc keeps what was freed in the middle of its heaps, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _mac_pressure() -> MemoryPressure:
    """macOS compresses memory before it swaps, and the free bytes do not show that."""
    if sys.platform != "darwin":
        return MemoryPressure.NONE
    level, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    name = b"kern.memorystatus_vm_pressure_level"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0))
    return _MAC_LEVELS.get(level.value, MemoryPressure.NONE)
