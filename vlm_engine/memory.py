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

log = logging.getLogger(__name__)

MIN_IDLE_S = 10.0
"""A model that was used more recently than this is kept, since it is likely to be needed again at once."""


class MemoryPressure(IntEnum):
    NONE = 0
    LOW = 1
    """Caches are dropped."""
    CRITICAL = 2
    """Idle models are unloaded too."""


@dataclass(frozen=True)
class _Threshold:
    """A level is reached when free memory is below both this share of the total, and `max_bytes`."""

    share: float
    max_bytes: int


_THRESHOLDS = {
    MemoryPressure.CRITICAL: _Threshold(0.05, 750 * 10**6),
    MemoryPressure.LOW: _Threshold(0.10, 1500 * 10**6),
}
_MAC_LEVELS = {2: MemoryPressure.LOW, 4: MemoryPressure.CRITICAL}
"""DISPATCH_MEMORYPRESSURE_WARN and _CRITICAL."""


class Evictable(Protocol):
    """A model whose memory can be freed."""

    model: str

    @property
    def idle_s(self) -> float | None:
        """The time since it was last used. None while it is not loaded."""

    def drop_caches(self) -> None: ...

    def unload(self) -> None: ...


def pressure_level(spare_bytes: int, total_bytes: int) -> MemoryPressure:
    reached = (
        level for level, m in _THRESHOLDS.items() if spare_bytes < min(m.share * total_bytes, m.max_bytes)
    )
    return next(reached, MemoryPressure.NONE)


def read_pressure() -> MemoryPressure:
    """Returns the worst pressure on the machine or on any of its cgroups."""
    memory = psutil.virtual_memory()
    levels = [pressure_level(each.spare_bytes, each.limit_bytes) for each in host.cgroup_limits()]
    return max(pressure_level(memory.available, memory.total), _mac_pressure(), *levels)


class MemoryMonitor:
    """Frees memory when it is short. Call `check` about once a second."""

    def __init__(
        self, models: Callable[[], Sequence[Evictable]], read: Callable[[], MemoryPressure] = read_pressure
    ) -> None:
        self._models = models
        self._read_pressure = read
        self._is_short = False

    def check(self) -> None:
        loaded = [model for model in self._models() if model.idle_s is not None]
        pressure = self._read_pressure() if loaded else MemoryPressure.NONE
        if pressure and not self._is_short:
            log.warning("The machine is short of memory, so the engine is giving up its caches")
        self._is_short = bool(pressure)
        if not pressure:
            return
        for model in loaded:
            model.drop_caches()
        # One at a time, the longest idle first, since that may be enough.
        most_idle = max(loaded, key=lambda model: model.idle_s or 0)
        if pressure is MemoryPressure.CRITICAL and (most_idle.idle_s or 0) >= MIN_IDLE_S:
            log.warning(
                "The machine is very short of memory, so %s is unloaded until needed", most_idle.model
            )
            most_idle.unload()
        trim_heap()


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc keeps it unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _mac_pressure() -> MemoryPressure:
    """Reads macOS's own level. It compresses memory before it swaps, which the free bytes do not show."""
    if sys.platform != "darwin":
        return MemoryPressure.NONE
    level, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    name = b"kern.memorystatus_vm_pressure_level"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0))
    return _MAC_LEVELS.get(level.value, MemoryPressure.NONE)
